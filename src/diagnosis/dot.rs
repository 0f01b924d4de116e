//! The graph of who waits for whom, for Graphviz.

use std::fmt;

use super::{graph::Graph, scene::Scene};
use crate::wire::report::Answer;

pub struct Dot<'a>(pub &'a Scene<'a>);

/// In a label, DOT gives a meaning to these three and to nothing else.
fn quoted(text: impl fmt::Display) -> String {
    format!("\"{}\"", text.to_string().replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;"))
}

impl fmt::Display for Dot<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (scene, graph) = (self.0, Graph::new(self.0));
        let cycle = graph.cycle().unwrap_or_default();
        let mut is_cause = vec![false; scene.size()];
        graph.roots().chain(cycle.iter().map(|&(rank, _)| rank)).for_each(|rank| is_cause[rank] = true);

        writeln!(f, "digraph waits {{")?;
        for (rank, answer) in scene.answers.iter().enumerate() {
            let (note, style) = match answer {
                Answer::Reported { .. } => ("", if is_cause[rank] { ", color=red" } else { "" }),
                Answer::Silent { .. } => (": no answer", ", color=red, style=dashed"),
                Answer::Departed { .. } => (": gone", ", color=gray"),
            };
            writeln!(f, "  {rank} [label=\"rank {rank}{note}\"{style}];")?;
        }
        let mut is_drawn = vec![false; graph.edges.len()];
        for (node, edges) in graph.edges.iter().enumerate() {
            for (&awaited, pending) in edges {
                match pending.map(|pending| quoted(scene.describe(pending))) {
                    None => writeln!(f, "  {node} -> {awaited} [label=\"not called by\"];")?,
                    Some(label) if awaited < scene.size() => writeln!(f, "  {node} -> {awaited} [label={label}];")?,
                    Some(label) => {
                        if !std::mem::replace(&mut is_drawn[awaited], true) {
                            writeln!(f, "  {awaited} [label={label}, shape=box];")?;
                        }
                        writeln!(f, "  {node} -> {awaited};")?;
                    }
                }
            }
        }
        write!(f, "}}")
    }
}
