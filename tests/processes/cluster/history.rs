//! Holds all processes to one history of committed steps.

use std::collections::{BTreeMap, HashMap};

/// A step that has committed, as one member reports it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Step {
    /// Drawn at the founding, and handed on with the state.
    pub origin: u64,
    pub number: u64,
    pub hash: u64,
    pub previous: u64,
    pub epoch: u64,
}

/// What one process has reported so far.
#[derive(Default)]
pub struct Witness {
    /// The names in its epoch.
    members: Vec<String>,
    /// How often it has been in an epoch as a newcomer after it had committed a step.
    pub returns: usize,
    /// Since it last was a newcomer.
    pub last: Option<Step>,
}

#[derive(Default)]
pub struct History {
    /// By origin and number.
    steps: BTreeMap<u64, BTreeMap<u64, Step>>,
    /// By origin and epoch.
    members: HashMap<(u64, u64), Vec<String>>,
}

impl History {
    /// Takes in a line of a process's output. Returns whether it was a step.
    pub fn note(&mut self, witness: &mut Witness, line: &str) -> bool {
        match Vec::from_iter(line.split(' '))[..] {
            ["epoch", _, names, role] => {
                witness.members = names.split(',').map(String::from).collect();
                witness.returns += usize::from(witness.last.take_if(|_| role == "newcomer").is_some());
                false
            }
            ["step", origin, number, hash, previous, epoch] => {
                let [origin, number, hash, previous, epoch] =
                    [origin, number, hash, previous, epoch].map(|field| field.parse().unwrap());
                self.add(witness, Step { origin, number, hash, previous, epoch });
                true
            }
            _ => false,
        }
    }

    fn add(&mut self, witness: &mut Witness, step: Step) {
        let known = self.steps.entry(step.origin).or_default().entry(step.number).or_insert(step);
        assert_eq!(*known, step, "two steps have committed under one number");
        let members = self.members.entry((step.origin, step.epoch)).or_insert_with(|| witness.members.clone());
        assert_eq!(*members, witness.members, "two epochs have the number {}", step.epoch);
        if let Some(last) = witness.last.replace(step) {
            assert_eq!((last.origin, last.number + 1), (step.origin, step.number), "a holder has missed a step");
        }
    }

    /// The number of the latest step that anyone has reported, by origin.
    pub fn lengths(&self) -> HashMap<u64, u64> {
        self.steps.iter().filter_map(|(&origin, steps)| Some((origin, *steps.last_key_value()?.0))).collect()
    }

    pub fn members_in(&self, step: Step) -> &[String] {
        &self.members[&(step.origin, step.epoch)]
    }

    /// To be called once all output has been noted.
    pub fn check(&self, clusters: usize) {
        assert_eq!(self.steps.len(), clusters, "the number of states that have begun afresh");
        for steps in self.steps.values() {
            let (mut hash, mut epoch) = (0, 0);
            for (step, number) in steps.values().zip(1..) {
                assert_eq!((step.number, step.previous), (number, hash), "the chain breaks at {step:?}");
                assert!(step.epoch >= epoch, "{step:?} follows one of epoch {epoch}");
                (hash, epoch) = (step.hash, step.epoch);
            }
        }
    }
}
