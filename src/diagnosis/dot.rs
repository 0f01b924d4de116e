//! The graph of who waits for whom, for Graphviz.

use std::{collections::BTreeSet, fmt};

use super::{graph::Graph, job_state::JobState};
use crate::wire::report::Answer;

/// In a label, DOT gives a meaning to these three and to nothing else.
fn quoted(text: impl fmt::Display) -> String {
    format!("\"{}\"", text.to_string().replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;"))
}

pub fn write(job: &JobState, f: &mut fmt::Formatter) -> fmt::Result {
    let graph = Graph::new(job);
    let causes = BTreeSet::from_iter(graph.roots().chain(graph.cycle().into_iter().flatten().map(|(rank, _)| rank)));

    writeln!(f, "digraph waits {{")?;
    if let Some(roll) = job.names.roll {
        writeln!(f, "  label={};", quoted(roll.epoch.map_or("in no epoch".into(), |epoch| format!("epoch {epoch}"))))?;
    }
    for (rank, answer) in job.answers.iter().enumerate() {
        let (note, style) = match answer {
            Answer::Reported { .. } => ("", if causes.contains(&rank) { ", color=red" } else { "" }),
            Answer::Silent { .. } => (": no answer", ", color=red, style=dashed"),
            Answer::Departed { .. } => (": gone", ", color=gray"),
        };
        let name = job.names.bare(rank).map_or_else(|| job.names.one(rank), String::from);
        writeln!(f, "  {rank} [label={}{style}];", quoted(name + note))?;
    }
    let mut drawn = BTreeSet::new();
    for (node, edges) in graph.edges.iter().enumerate() {
        for (&awaited, pending) in edges {
            match pending.map(|pending| quoted(job.describe(pending))) {
                None => writeln!(f, "  {node} -> {awaited} [label=\"not called by\"];")?,
                Some(label) if awaited < job.size() => writeln!(f, "  {node} -> {awaited} [label={label}];")?,
                Some(label) => {
                    if drawn.insert(awaited) {
                        writeln!(f, "  {awaited} [label={label}, shape=box];")?;
                    }
                    writeln!(f, "  {node} -> {awaited};")?;
                }
            }
        }
    }
    write!(f, "}}")
}
