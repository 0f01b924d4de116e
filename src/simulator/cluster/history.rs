//! Holds all that the members report to one history.

use std::{collections::BTreeMap, rc::Rc};

use super::{process::Process, world::Net};
use crate::{Epoch, Member};

/// What the steps so far have come to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct State {
    pub steps: u64,
    pub hash: u64,
}

#[derive(Default)]
pub struct History {
    /// The state after each step that has committed anywhere.
    states: Vec<u64>,
    epochs: BTreeMap<u64, Vec<Member>>,
    /// Those that hold the state in the latest epoch, with its number.
    holders: (u64, Vec<Rc<Process>>),
    /// How often every holder has died, and the history with them.
    pub losses: usize,
    /// How many steps have failed, and how many requests.
    pub failed_steps: usize,
    pub failed_requests: usize,
}

impl History {
    pub fn steps(&self) -> usize {
        self.states.len()
    }

    pub fn latest_epoch(&self) -> (u64, &[Member]) {
        self.epochs.last_key_value().map_or((0, &[]), |(&number, members)| (number, members))
    }

    /// The history goes on otherwise than before, which only the death or leaving of all that held it can excuse.
    fn forget(&mut self, what: &str) {
        let alive = self.holders.1.iter().filter(|holder| holder.is_alive() && !holder.is_to_leave.get());
        let alive = Vec::from_iter(alive.map(|holder| &holder.name));
        assert!(alive.is_empty(), "there are two histories: {what}, though {alive:?} hold the state");
        (self.losses, self.holders.0) = (self.losses + 1, 0);
    }

    pub fn commit(&mut self, by: &Process, State { steps, hash }: State) {
        let index = steps as usize - 1;
        if self.states.get(index).is_some_and(|&known| known != hash) {
            self.forget(&format!("{} commits another step {steps}", by.name));
            self.states.truncate(index);
        }
        assert!(index <= self.states.len(), "{} has skipped a step", by.name);
        self.states.extend((index == self.states.len()).then_some(hash));
    }

    pub fn enter(&mut self, net: &Net, by: &Process, epoch: &Epoch) {
        if self.epochs.get(&epoch.number).is_some_and(|known| known[..] != epoch.members[..]) {
            self.forget(&format!("{} is in another epoch {}", by.name, epoch.number));
            self.epochs.split_off(&epoch.number);
        }
        if epoch.newcomers.len() == epoch.members.len() && epoch.number > self.holders.0 && self.steps() > 0 {
            self.forget(&format!("all in epoch {} are newcomers", epoch.number));
            (self.holders, self.states) = ((epoch.number, Vec::new()), Vec::new());
        }
        self.epochs.insert(epoch.number, epoch.members.to_vec());
        assert_eq!(&*epoch.members[epoch.world.rank()].name, by.name);
        let holders = &epoch.world.members()[..epoch.members.len() - epoch.newcomers.len()];
        let holders = Vec::from_iter(holders.iter().filter_map(|&rank| net.process_that_had(rank)));
        // Until a step has committed, newcomers that have outlived all holders hold nothing.
        if (epoch.number, holders.len()) > (self.holders.0, self.holders.1.len()) && !holders.is_empty() {
            self.holders = (epoch.number, holders);
        }
    }
}
