//! Jobs as they are deployed: under other launchers, in pods, on awkward hosts and networks, with secrets in files, and over TLS.

mod capture;
mod firewalls;
mod hosts;
mod interruptions;
mod kubernetes;
mod launchers;
mod networks;
mod script;
mod secrets;
mod stateful_set;
#[cfg(feature = "tls")]
mod tls;

use std::time::Duration;

/// Only a hang takes this long, even on a loaded machine.
const DEADLINE: Duration = Duration::from_secs(120);

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "one of {parts:?} is missing from:\n{text}");
}
