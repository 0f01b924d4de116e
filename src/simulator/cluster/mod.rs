//! Runs a cluster on one thread: the real verbs, executor, protocol and agents, over simulated links and calls.
//!
//! Unlike in a simulated job, processes start at any time, and time passes with every move. So the agents' timers race with
//! all that the members do.

mod connector;
mod history;
mod member;
mod process;
mod tests;
mod world;
