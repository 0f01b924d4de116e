//! Yama, the security module that may keep a process from attaching to another.

use std::fs;

use rustix::thread::{CapabilitySet, capabilities};

/// Why ranks that are started as this process was cannot copy between their heaps, if Yama forbids that.
///
/// The backend's own probe cannot tell: it attaches to its own process, which Yama always allows.
pub fn objection() -> Option<String> {
    let scope: u8 = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok()?.trim().parse().ok()?;
    let is_privileged = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_PTRACE));
    let remedy = match scope {
        0 => return None,
        1 | 2 if is_privileged => return None,
        1 | 2 => "`sysctl kernel.yama.ptrace_scope=0` allows it",
        _ => "only a reboot can lower that",
    };
    Some(format!("Yama forbids cross-memory attach, since kernel.yama.ptrace_scope is {scope};\n  {remedy}"))
}
