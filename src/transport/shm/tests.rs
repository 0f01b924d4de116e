//! Leases between the two ends of a real link, after one or both have shut down.

use std::{
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    path::PathBuf,
    process::Command,
    time::Duration,
};

use rustix::process::Pid;

use super::{bond::Bond, *};
use crate::{
    memory::{Access, Close, OUTGROWS_CACHES, Span},
    transport::{Link, Submitted, Ticket, Transfer},
    trial::SAMPLES_PER_WAY,
    wire::Location,
};

const LEN: usize = 1 << 20;

struct End {
    arena: Arc<Arena>,
    link: Box<dyn Link>,
}

async fn linked() -> (End, End) {
    linked_with(&Semaphore::new(0).into()).await
}

async fn linked_with(long_laps: &Arc<Semaphore>) -> (End, End) {
    let end = async |stream| {
        let arena = Arc::new(Arena::new(LEN));
        let (cma_failure_reported, long_laps) = (Arc::default(), long_laps.clone());
        let backend = Resources { arena: arena.clone(), cma: false, cma_failure_reported, long_laps };
        End { arena, link: Box::new(Unlinked { stream, backend }).into_link(0, 1).await.unwrap() }
    };
    let (near, far) = UnixStream::pair().unwrap();
    tokio::time::timeout(Duration::from_secs(60), futures::future::join(end(near), end(far))).await.unwrap()
}

/// The lender's whole arena, full of sevens: its own span, and the borrower's.
fn lend(lender: &End, borrower: &End) -> (Span, Span) {
    let own = lender.arena.copy_of(&vec![7; LEN][..].into()).unwrap();
    let location = Location { address: own.address(), arena_offset: lender.arena.offset_of(own.address()) };
    let (borrowed, number) = borrower.link.peer_memory().unwrap().borrow(location, LEN, 1, Access::Read).unwrap();
    own.lend(lender.link.peer_memory().unwrap().lease(number, 1).unwrap());
    (own, borrowed)
}

/// Returns a test of whether this very file is still open, whatever other tests open meanwhile.
fn watch(file: BorrowedFd) -> impl Fn() -> bool + use<> {
    let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    let identity = move || path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let before = identity().unwrap();
    move || identity() == Some(before)
}

#[tokio::test]
async fn closed_arenas_hold_no_descriptor_and_what_was_lent_stays_readable() {
    let (lender, borrower) = linked().await;
    let (own, borrowed) = lend(&lender, &borrower);
    let mut watched = Vec::new();
    let arenas = [lender, borrower].map(|End { arena, link }| {
        let (file, socket) = (arena.file().unwrap(), link.descriptor().unwrap());
        watched.extend([file.as_fd(), socket].map(watch));
        arena
    });
    assert!(watched.iter().all(|is_open| is_open()));
    arenas.iter().for_each(|arena| arena.close());
    assert!(!watched.iter().any(|is_open| is_open()));

    drop(own.thaw().unwrap_err());
    for arena in arenas {
        let mut fresh = arena.allocate(LEN, 1).unwrap();
        assert_eq!(arena.offset_of(fresh.address()), None);
        fresh.fill(0);
    }
    assert!(*borrowed == vec![7; LEN]);
}

#[tokio::test]
async fn a_borrower_that_has_shut_down_keeps_its_lease_until_it_drops_the_data() {
    let (mut lender, borrower) = linked().await;
    let (_, borrowed) = lend(&lender, &borrower);
    drop(borrower.link);
    borrower.arena.close();
    // Once for the byte that closes the link, and once for the end of the stream.
    (0..2).for_each(|_| lender.link.signalled());
    drop(lender.link);
    lender.arena.sweep();
    assert!(lender.arena.allocate_shared(LEN).is_none());
    drop(borrowed);
    assert!(lender.arena.allocate_shared(LEN).is_some());
}

#[tokio::test]
async fn a_link_that_closes_leaves_its_long_lap_to_a_later_one() {
    let long_laps = Arc::new(Semaphore::new(2));
    for _ in 0..3 {
        let (long, short) = (linked_with(&long_laps).await, linked_with(&long_laps).await);
        drop(short);
        assert_eq!(long_laps.available_permits(), 0);
        drop(long);
        assert_eq!(long_laps.available_permits(), 2);
    }
}

#[tokio::test]
async fn both_ends_keep_to_the_shorter_of_their_rings() {
    for (long_laps, fragment_size) in [(0, 64 << 10), (1, 64 << 10), (2, 256 << 10)] {
        let (near, far) = linked_with(&Semaphore::new(long_laps).into()).await;
        assert_eq!([near, far].map(|end| end.link.capabilities().fragment_size), [fragment_size; 2]);
    }
}

#[tokio::test]
async fn fragments_of_the_longest_transfers_are_tried_past_the_caches_and_arrive_whole() {
    cov_mark::check_count!(ring_bypass, 3);
    let (mut sender, mut receiver) = linked().await;
    for len in [OUTGROWS_CACHES - 1, OUTGROWS_CACHES] {
        for number in 0..2 * SAMPLES_PER_WAY {
            let bytes = Vec::from_iter((0..SHORTEST_FRAGMENT + 70).map(|index| (index % 251) as u8 ^ number as u8));
            let (payload, transfer) =
                (Span::copy_of(&bytes).slice(3..bytes.len()), Transfer { len, ..Transfer::default() });
            assert_eq!(sender.link.submit_part(b"h", payload, Ticket(0), transfer), Submitted::Done);
            let mut arrived = Vec::new();
            receiver.link.take_next(b"h", 1, &mut |payload| arrived = payload.to_vec());
            assert!(arrived == bytes[3..]);
        }
    }
}

#[test]
fn a_borrower_that_has_shut_down_is_known_to_be_dead_by_its_pid() {
    let mut process = Command::new("sleep").arg("60").spawn().unwrap();
    let [ours, theirs] = [(); 2].map(|()| Segment::create(Lap::Short).unwrap().0);
    let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
    let borrower = Bond::new(theirs.clone(), ours.clone(), far.into(), None, None);
    let lender = Bond::new(ours, theirs, near.into(), Some(Pid::from_child(&process)), None);
    borrower.close();
    lender.link_closed();
    lender.refresh();
    let has_ended_early = lender.has_ended();
    process.kill().and_then(|()| process.wait()).unwrap();
    lender.refresh();
    assert!(!has_ended_early && lender.has_ended());
}
