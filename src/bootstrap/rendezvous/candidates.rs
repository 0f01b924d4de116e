//! The hosts of a job, when its launcher does not say which of them has rank 0.

use std::fmt;

use crate::bootstrap::address::Address;

/// All have the same port.
#[derive(Clone, Debug)]
pub struct Candidates {
    pub first: Address,
    pub others: Vec<Address>,
    /// Whether rank 0 is on the first host as a rule.
    pub is_first_likely: bool,
}

impl Candidates {
    /// Those of the others that a client calls on one try, after the first.
    ///
    /// While rank 0 is merely late, every rank calling every host would flood a large cluster's name server.
    pub fn others_for(&self, attempt: usize) -> &[Address] {
        match self.others.len() {
            count @ 1.. if self.is_first_likely => &self.others[attempt % count..][..1],
            _ => &self.others,
        }
    }
}

impl fmt::Display for Candidates {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} or another of the job's hosts", self.first)
    }
}
