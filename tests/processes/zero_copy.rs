//! Over TCP, the kernel takes a long message without a copy, and reads its pages only when the receiver does.

use allhands::{Data, ErrorKind::PeerFailed};
use libc::{EPERM, SYS_pipe2, SYS_splice, SYS_vmsplice};
use rustix::process::Signal;
use seccompiler::SeccompAction;

use crate::{
    MIB_OF_WORDS, assert_blames, assert_words,
    cma::{forbid, intercept},
    failing::endless_message,
    job::{Job, kill, mark, meet, signal, stop, wait_for_first_bytes, wait_for_mark},
    silence::{assert_put_out, impatient},
    words,
};

/// The sender dies at its first `vmsplice`.
#[test]
fn the_kernel_is_given_the_pages_of_a_mebibyte_and_of_nothing_shorter() {
    extern "C" fn die(_: libc::c_int) {
        kill(0);
    }
    Job::of(2).over("tcp").losing(&[0]).run(async |world| {
        if world.rank() == 0 {
            // SAFETY: only that system call raises the signal, so the handler interrupts no other code.
            unsafe { libc::signal(libc::SIGSYS, die as *const () as libc::sighandler_t) };
            intercept(&[SYS_vmsplice], SeccompAction::Trap);
            world.send(1, 0, words(0, 0, MIB_OF_WORDS - 1)).await.unwrap();
            world.send(1, 0, words(0, 1, MIB_OF_WORDS)).await.unwrap();
        } else {
            assert_words(&world.recv_as(0, 0).await.unwrap().data, 0, 0, MIB_OF_WORDS - 1);
            assert_blames(&world.recv(0, 0).await.unwrap_err(), PeerFailed, 0);
        }
    });
}

#[test]
fn memory_that_is_reused_after_a_failed_send_never_passes_for_the_message() {
    impatient(3).over("tcp").with("ALLHANDS_SOCKET_BUFFER", "4MiB").run(async |world| {
        // These open the socket's window until it holds the whole message.
        for _ in 0..8 {
            match world.rank() {
                0 => world.send(1, 0, vec![0u64; 8 * MIB_OF_WORDS]).await.unwrap(),
                1 => drop(world.recv(0, 0).await.unwrap()),
                _ => {}
            }
        }
        match world.rank() {
            0 => {
                let data = Data::from(words(0, 0, MIB_OF_WORDS));
                assert_blames(&world.send(1, 0, &data).await.unwrap_err(), PeerFailed, 1);
                let mut reused = data.into_buffer();
                reused.fill(7);
                signal(1, Signal::CONT);
                wait_for_mark("ended", 1);
            }
            1 => {
                world.probe(0, 0).await.unwrap();
                stop(0);
                let receive = world.recv(0, 0);
                mark("asked");
                wait_for_mark("continued", 2);
                assert_put_out(&receive.await.unwrap_err());
                mark("ended");
            }
            _ => {
                wait_for_mark("asked", 1);
                stop(1);
                signal(0, Signal::CONT);
                mark("continued");
            }
        }
    });
}

#[test]
fn a_message_arrives_whole_when_seccomp_begins_to_refuse_the_pipe() {
    const LEN: usize = 24 * MIB_OF_WORDS + 13;
    for call in [SYS_pipe2, SYS_vmsplice, SYS_splice] {
        Job::of(2).over("tcp").run(async |world| {
            let other = 1 - world.rank();
            for round in 0..2 {
                let message = words(world.rank(), round, LEN);
                meet(&format!("round {round}"));
                let exchange = world.sendrecv(other, other, 0, message);
                wait_for_first_bytes(&exchange);
                forbid(&[call], EPERM);
                assert_words(&exchange.await.unwrap(), other, round, LEN);
            }
        });
    }
}

#[test]
fn a_receiver_that_dies_raises_no_sigpipe_in_its_sender() {
    Job::of(2).over("tcp").losing(&[1]).run(async |world| {
        // SAFETY: the default action needs no handler.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        if world.rank() == 1 {
            wait_for_first_bytes(&world.recv(0, 0));
            kill(1);
        }
        assert_blames(&world.send(1, 0, endless_message(0)).await.unwrap_err(), PeerFailed, 1);
    });
}
