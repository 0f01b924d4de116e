//! What a small message asks of the kernel.

use std::{
    mem,
    sync::{
        Arc,
        atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use allhands::Builder;

use crate::{allocations::finish, job::block_on};

/// Counts this thread's system calls from now on. The kernel holds each until another thread has counted it.
fn count_system_calls() -> Arc<AtomicUsize> {
    let (count, listener) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicI32::new(-1)));
    let (counted, shared) = (count.clone(), listener.clone());
    thread::spawn(move || {
        while shared.load(SeqCst) < 0 {
            thread::yield_now();
        }
        let mut wait = libc::pollfd { fd: shared.load(SeqCst), events: libc::POLLIN, revents: 0 };
        // SAFETY: each call is given the structure that it fills or reads, and zeros are a valid one.
        unsafe {
            while libc::poll(&mut wait, 1, -1) < 0 || wait.revents == libc::POLLIN {
                let mut call: libc::seccomp_notif = mem::zeroed();
                libc::ioctl(wait.fd, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call);
                counted.fetch_add(1, SeqCst);
                let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
                let mut answer = libc::seccomp_notif_resp { id: call.id, val: 0, error: 0, flags };
                libc::ioctl(wait.fd, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer);
            }
        }
    });
    let mut notify = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: libc::SECCOMP_RET_USER_NOTIF };
    let program = libc::sock_fprog { len: 1, filter: &mut notify };
    // SAFETY: both affect only this thread, and the program outlives the call.
    let descriptor = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
        libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
            &program,
        )
    };
    assert!(descriptor >= 0, "{}", std::io::Error::last_os_error());
    listener.store(descriptor as i32, SeqCst);
    count
}

/// A thread that loses its core for a millisecond is rightly rung for, so the test is of its longest quiet stretch.
fn longest_stretch_without_a_call(transport: &str) -> usize {
    let job = block_on(Builder::new().transports([transport]).local(2)).unwrap();
    let count = count_system_calls();
    let (mut target, mut stretch, mut longest) = (vec![0], 0, 0);
    for round in 0..if transport == "shm" { 200_000 } else { 100 } {
        let (from, before) = (round % 2, count.load(SeqCst));
        let receive = job[1 - from].recv_into(from, 0, target);
        finish(job[from].send(1 - from, 0, round));
        target = finish(receive).0;
        assert_eq!(target, [round]);
        stretch = if count.load(SeqCst) == before { stretch + 1 } else { 0 };
        longest = longest.max(stretch);
    }
    longest
}

#[test]
fn small_messages_make_no_system_call_on_shared_memory() {
    let [shm, tcp] =
        ["shm", "tcp"].map(|name| thread::spawn(move || longest_stretch_without_a_call(name)).join().unwrap());
    assert!(shm >= 500, "{shm} messages in a row");
    assert_eq!(tcp, 0);
}
