//! Turns every rank's report into an account of why a job is stuck.

mod conclusions;
mod dot;
mod fold;
mod graph;
mod job_state;
#[cfg(feature = "cli")]
mod json;
mod listing;
mod names;
mod seats;
#[cfg(test)]
mod tests;

use std::{fmt, sync::Arc};

use self::job_state::JobState;
use crate::wire::report::Survey;

/// What every rank of a job is waiting for. From [`Communicator::diagnose`](crate::Communicator::diagnose) or an
/// [`Inspector`](crate::Inspector).
///
/// It prints as a report that opens with the conclusion. The wording is for people, and may change. Ranks are numbered
/// as in the job, whichever communicator was asked. The members of a cluster go by their names.
#[derive(Clone)]
pub struct Diagnosis(Arc<Survey>);

impl Diagnosis {
    pub(crate) fn new(survey: Survey) -> Self {
        Self(Arc::new(survey))
    }

    /// Who waits for whom, as a graph in Graphviz's DOT language.
    pub fn to_dot(&self) -> String {
        printable(&fmt::from_fn(|f| dot::write(&JobState::new(&self.0), f)).to_string())
    }

    /// All of it, unfolded, as one JSON object. It needs the feature `cli`.
    #[cfg(feature = "cli")]
    pub fn to_json(&self) -> String {
        json::of(&JobState::new(&self.0)).to_string()
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let job = JobState::new(&self.0);
        let mut lines = Vec::from_iter(conclusions::of(&job).into_iter().map(|conclusion| conclusion.text));
        lines.extend(listing::of(&job));
        f.write_str(&printable(&lines.join("\n")))
    }
}

/// A report comes from another process, and must not steer the reader's terminal.
fn printable(text: &str) -> String {
    text.replace(|letter: char| letter.is_control() && letter != '\n', "\u{fffd}")
}

/// As readable as `Display`, since this is what a failed assertion prints.
impl fmt::Debug for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
