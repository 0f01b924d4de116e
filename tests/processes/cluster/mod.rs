//! Clusters whose members are real processes. All run one [`program`], and every test holds them to one [`history`].

mod admission;
mod chaos;
mod deaths;
mod endurance;
mod growth;
mod history;
mod leaving;
mod network;
mod partitions;
mod pauses;
mod program;
mod refusals;
mod restarts;
mod site;

/// For tests that wait it out. The others keep the default, and never get near it.
const SHORT_TIMEOUT: (&str, &str) = ("ALLHANDS_PEER_TIMEOUT", "2s");
/// For what a backend has no part in.
const SHM_AND_TCP: &[&str] = &["shm", "tcp"];
