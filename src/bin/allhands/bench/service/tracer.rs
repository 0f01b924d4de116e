//! Counts one thread's system calls, from a child process that traces it.

use std::{
    env,
    fs::File,
    io::{self, Read, Write},
    process::{Child, Command, Stdio},
    thread,
};

use nix::{
    sys::{
        ptrace,
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd,
};
use rustix::{
    fs::{MemfdFlags, memfd_create},
    process::{PTracer, Pid, set_ptracer},
};

use super::Result;
use crate::Outcome;

pub struct Tracer {
    child: Child,
    /// The child adds a byte whenever the thread enters or leaves a call.
    stops: File,
    readings: u64,
}

impl Tracer {
    /// For this thread. `None` if the host forbids tracing, which the child has then said.
    pub fn attach() -> Result<Option<Self>> {
        let stops = File::from(memfd_create("stops", MemfdFlags::CLOEXEC)?);
        let child = Command::new(env::current_exe()?)
            .args(["trace", &rustix::thread::gettid().as_raw_nonzero().to_string()])
            .stdin(Stdio::piped())
            .stdout(stops.try_clone()?)
            .spawn()?;
        let mut tracer = Self { child, stops, readings: 0 };
        // Only a host with Yama knows this call, or needs it.
        let _ = set_ptracer(PTracer::ProcessID(Pid::from_child(&tracer.child)));
        drop(tracer.child.stdin.take());
        while tracer.stops.metadata()?.len() == 0 {
            if tracer.child.try_wait()?.is_some() {
                return Ok(None);
            }
            thread::yield_now();
        }
        Ok(Some(tracer))
    }

    /// The calls so far, less those of this function.
    pub fn count(&mut self) -> Result<f64> {
        self.readings += 1;
        Ok((self.stops.metadata()?.len() / 2) as f64 - self.readings as f64)
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// The child, which begins at the end of its input and runs until it is killed.
pub fn trace(thread: i32) -> Outcome {
    let (thread, mut stops) = (unistd::Pid::from_raw(thread), io::stdout().lock());
    io::stdin().read_to_end(&mut Vec::new())?;
    ptrace::seize(thread, ptrace::Options::PTRACE_O_TRACESYSGOOD)
        .and_then(|()| ptrace::interrupt(thread))
        .map_err(|error| format!("cannot count system calls, which needs ptrace: {error}"))?;
    loop {
        let signal = match waitpid(thread, Some(WaitPidFlag::__WALL))? {
            WaitStatus::Stopped(_, signal) => Some(signal),
            WaitStatus::PtraceSyscall(_) => stops.write_all(&[0]).and_then(|()| stops.flush()).map(|()| None)?,
            WaitStatus::PtraceEvent(..) => None,
            _ => return Ok(std::process::ExitCode::SUCCESS),
        };
        ptrace::syscall(thread, signal)?;
    }
}
