//! Two ends of a link, whose connections break at chosen bytes.

use std::{collections::VecDeque, io, mem};

use fastrand::Rng;

use super::*;
use crate::{
    memory::Span,
    sync::lock,
    transport::{
        Link, Submitted, Transfer,
        tcp::{
            BULK, Demand, IDLE, ORDERED, Route, TcpLink,
            simulated::{Break, Connections, Damage, NoWatcher},
            writer::MOST_UNACKNOWLEDGED,
        },
    },
};

const PATIENCE: u32 = 5;
const LOCAL: Route = Route {
    is_lower_rank: true,
    is_remote: false,
    keeps_idle_connection: false,
    has_zero_copy: true,
    quiet_ticks: PATIENCE,
    longest_break_ticks: 5 * PATIENCE,
};
const REMOTE: Route = Route { is_remote: true, keeps_idle_connection: true, ..LOCAL };
const DAMAGES: [Damage; 3] = [Damage::Reset, Damage::HalfReset, Damage::Silence];

struct Pair {
    connections: Connections,
    links: [TcpLink; 2],
    logs: [Log; 2],
    /// What each end has yet to send, and has sent.
    unsent: [VecDeque<Frame>; 2],
    sent: [Vec<Frame>; 2],
    /// Those of the next connections.
    fates: VecDeque<Break>,
    ticks: u32,
    /// What every fragment is a part of.
    transfer: Transfer,
}

impl Pair {
    fn new(seed: u64, route: Route) -> Self {
        Self::over(Connections::new(Rng::with_seed(seed), [1; 2]), route)
    }

    fn over(connections: Connections, route: Route) -> Self {
        let mut links = [0, 1].map(|end| connections.link(end, Route { is_lower_rank: end == 0, ..route }));
        links.iter_mut().for_each(|link| link.attach(Box::new(NoWatcher)));
        let (logs, unsent, sent, fates) = Default::default();
        Self {
            connections,
            links,
            logs,
            unsent,
            sent,
            fates,
            ticks: 0,
            transfer: Transfer { len: usize::MAX, ..Transfer::default() },
        }
    }

    fn connect(&mut self, dialler: usize, stream: usize) {
        let arrivals = self.connections.dial(dialler, stream, self.fates.pop_front());
        arrivals.into_iter().for_each(|arrival| self.connections.offer(arrival));
    }

    /// Does what an executor would, polling only what is ready. Says whether anything happened.
    fn turn(&mut self, end: usize) -> io::Result<bool> {
        let (link, log, mut moved) = (&mut self.links[end], &mut self.logs[end], 0);
        while let Some((header, payload)) = self.unsent[end].front() {
            let ticket = Ticket(self.sent[end].len() as u64);
            match match header[0] {
                PLACED => link.submit_part(header, Span::copy_of(payload), ticket, self.transfer),
                _ => link.inject(header, payload, Some(ticket)),
            } {
                Submitted::Busy => break,
                Submitted::Done => log.completed(ticket),
                Submitted::Later => {}
            }
            self.sent[end].extend(self.unsent[end].pop_front());
            moved += 1;
        }
        moved += link.flush(log);
        link.arm();
        if self.connections.is_ready(end) {
            link.signalled();
            moved += 1 + link.poll(log)?;
        }
        Ok(moved > 0)
    }

    /// Runs until nothing moves without a tick.
    fn settle(&mut self, dials: bool) {
        for _ in 0..STEPS {
            if self.turn(0).unwrap() | self.turn(1).unwrap() {
                continue;
            }
            let Some((end, stream)) = dials.then(|| self.connections.next_wanted()).flatten() else { return };
            self.connect(end, stream);
            self.connections.dialled(end, stream);
        }
        panic!("the link never comes to rest");
    }

    fn tick(&mut self, dials: bool) {
        self.ticks += 1;
        self.connections.sessions.iter().for_each(|session| session.tick());
        self.settle(dials);
    }

    /// Runs until each end has had every frame of the other's once, those in order that have one.
    fn finish(&mut self) {
        self.settle(true);
        let is_done = |pair: &Self, end: usize| {
            let count = pair.sent[end].len() + pair.unsent[end].len();
            pair.logs[end].tickets.len() >= count && pair.logs[1 - end].frames.len() >= count
        };
        for _ in 0..10 * PATIENCE {
            if !(is_done(self, 0) && is_done(self, 1)) {
                self.tick(true);
            }
        }
        for end in 0..2 {
            let by_kind = |frames: &[Frame]| {
                let (mut placed, ordered): (Vec<_>, Vec<_>) = frames.iter().cloned().partition(|it| it.0[0] == PLACED);
                placed.sort_unstable();
                (placed, ordered)
            };
            assert!(self.unsent[end].is_empty() && by_kind(&self.sent[end]) == by_kind(&self.logs[1 - end].frames));
            self.logs[end].tickets.sort_unstable();
            assert_eq!(self.logs[end].tickets, Vec::from_iter(0..self.sent[end].len() as u64));
        }
    }

    fn exchange(&mut self, frames: &[Frame]) {
        self.unsent.iter_mut().for_each(|unsent| unsent.extend(frames.iter().cloned()));
        self.finish();
    }

    /// The stream of each connection that is open, with the bytes that end 1 has read from it.
    fn open(&self) -> Vec<(usize, usize)> {
        let all = self.connections.all.iter().map(|connection| lock(connection));
        let mut open = Vec::from_iter(all.filter(|it| it.is_closed != [true; 2]).map(|it| (it.stream, it.read[1])));
        open.sort_unstable();
        open
    }

    fn damage(&self, stream: usize, damage: Damage) {
        let all = self.connections.all.iter().map(|connection| lock(connection));
        all.filter(|connection| connection.stream == stream).for_each(|mut it| it.suffer(1, damage));
    }
}

/// Small frames round a fragment that is long enough to be held, and not copied.
fn mixed() -> [Frame; 4] {
    [frame(UNPLACED, 30, 50), frame(PLACED, 17, 2100), frame(UNPLACED, 1, 0), frame(PLACED, 17, 9)]
}

#[test]
fn a_break_at_any_byte_of_any_frame_loses_doubles_and_reorders_nothing() {
    let len: usize = 8 + mixed().iter().map(|(header, payload)| 5 + header.len() + payload.len()).sum::<usize>();
    for (after, damage) in (0..len).flat_map(|after| DAMAGES.map(|damage| (after, damage))) {
        let mut pair = Pair::new(after as u64, LOCAL);
        pair.connections.capacity = [40, 1 << 16][after % 2];
        pair.fates.push_back(Break { end: after / 2 % 2, after, damage });
        pair.connect(0, ORDERED);
        pair.exchange(&mixed());
        // Only the acknowledgement of the last fragment waits for a tick, since no `Done` follows it here.
        let most_ticks = if damage == Damage::Silence { PATIENCE + 3 } else { 1 };
        assert!(pair.ticks <= most_ticks, "{damage:?} after {after} bytes took {} ticks", pair.ticks);
        assert!(after < 8 || pair.logs[after / 2 % 2].reconnections == 1, "{damage:?} after {after} bytes");
    }
}

#[test]
fn a_break_at_any_byte_of_resuming_and_of_what_is_sent_again_does_no_more_harm() {
    for (second, third) in (0..40).flat_map(|second| (0..10).map(move |third| (second, third))) {
        for (number, damage) in DAMAGES.into_iter().enumerate() {
            let mut pair = Pair::new((second * 10 + third) as u64, LOCAL);
            let ends = [1, number % 2, third % 2];
            pair.fates.extend([70, second, third].into_iter().zip(ends).map(|(after, end)| Break {
                end,
                after,
                damage,
            }));
            pair.connect(0, ORDERED);
            pair.exchange(&mixed());
        }
    }
}

#[test]
fn dials_that_cross_settle_on_one_connection_in_whatever_order_they_arrive() {
    for seed in 0..200 {
        let (mut pair, mut random) = (Pair::new(seed, LOCAL), Rng::with_seed(seed));
        pair.fates.push_back(Break { end: 1, after: 100, damage: Damage::Reset });
        pair.connect(0, ORDERED);
        pair.unsent = [mixed().into(), mixed().into()];
        pair.settle(false);
        let mut arrivals =
            Vec::from_iter([0, 1].map(|end| pair.connections.dial(end, ORDERED, None)).into_iter().flatten());
        random.shuffle(&mut arrivals);
        for arrival in arrivals {
            pair.connections.offer(arrival);
            for _ in 0..random.usize(..4) {
                pair.turn(random.usize(..2)).unwrap();
            }
        }
        pair.settle(false);
        assert_eq!(pair.open().len(), 1);
        assert_eq!(pair.connections.next_wanted(), None, "both have the lower rank's, and it works");
        pair.finish();
    }
}

#[test]
fn a_stale_connection_that_turns_up_late_is_closed_and_disturbs_nothing() {
    for (stale_dialler, next_dialler) in [(0, 0), (1, 0), (1, 1)] {
        let mut pair = Pair::new(0, LOCAL);
        let stale = pair.connections.dial(stale_dialler, ORDERED, None);
        pair.connect(next_dialler, ORDERED);
        pair.exchange(&mixed());
        stale.into_iter().for_each(|arrival| pair.connections.offer(arrival));
        pair.exchange(&mixed());
        assert_eq!((pair.open().len(), pair.logs.each_ref().map(|log| log.reconnections)), (1, [0; 2]));
    }
}

#[test]
fn a_connection_that_only_one_end_got_is_overtaken() {
    for (dialler, receiver) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let mut pair = Pair::new(0, LOCAL);
        pair.connect(0, ORDERED);
        pair.exchange(&mixed());
        // The other end does not know how high its next attempt has to be.
        let mut arrivals = Vec::from_iter((0..5).flat_map(|_| pair.connections.dial(dialler, ORDERED, None)));
        pair.connections.offer(arrivals.extract_if(.., |arrival| arrival.end == receiver).last().unwrap());
        pair.exchange(&mixed());
    }
}

#[test]
fn a_slow_peer_keeps_its_connection_and_an_idle_link_sends_nothing() {
    let mut pair = Pair::new(0, LOCAL);
    pair.connect(0, ORDERED);
    pair.exchange(&mixed());
    pair.links[0].inject(&[UNPLACED], &[], None);
    for _ in 0..=PATIENCE {
        pair.connections.sessions[0].tick();
        pair.turn(0).unwrap();
    }
    assert_eq!(pair.connections.sessions[0].demand(ORDERED), Demand::Needed);
    (0..2).for_each(|_| pair.tick(false));
    let before = pair.open();
    (0..100).for_each(|_| pair.tick(true));
    assert_eq!((pair.open(), pair.logs[0].reconnections), (before, 0));
}

#[test]
fn what_is_kept_for_replay_is_bounded_and_a_steady_sender_never_waits_for_a_tick() {
    let (mut pair, message) = (Pair::new(0, LOCAL), frame(UNPLACED, 9, 100_000));
    pair.connections.capacity = usize::MAX;
    pair.connect(0, ORDERED);
    pair.settle(true);
    pair.unsent[0].extend(vec![message; 2 * MOST_UNACKNOWLEDGED / 100_000]);
    while pair.turn(0).unwrap() {}
    assert_eq!(pair.sent[0].len(), MOST_UNACKNOWLEDGED / 100_014 + 1);
    pair.finish();
    assert_eq!(pair.ticks, 0);
}

fn bulk(count: usize) -> Vec<Frame> {
    Vec::from_iter((0..count).map(|number| frame(PLACED, 17, 20_000 + number)))
}

#[test]
fn bulk_connections_are_open_only_while_bulk_data_flows() {
    let streams = |pair: &Pair| Vec::from_iter(pair.open().into_iter().map(|(stream, _)| stream));
    let mut local = Pair::new(0, LOCAL);
    local.connect(0, ORDERED);
    local.exchange(&mixed());
    assert_eq!(streams(&local), [ORDERED]);
    local.exchange(&bulk(8));
    assert_eq!(streams(&local), [ORDERED, BULK.start, BULK.start + 1], "one for each direction");

    let mut pair = Pair::new(0, REMOTE);
    pair.connect(0, ORDERED);
    pair.exchange(&mixed());
    assert_eq!(streams(&pair), [ORDERED, IDLE]);
    pair.exchange(&bulk(1));
    let before = pair.open();
    pair.exchange(&bulk(40));
    for ((stream, after), (_, before)) in pair.open().into_iter().zip(before) {
        let expected = if BULK.contains(&stream) { 100_000..400_000 } else { 0..1000 };
        assert!(expected.contains(&(after - before)), "stream {stream} carried {} bytes", after - before);
    }
    assert_eq!(pair.open().len(), BULK.end);
    (0..45).for_each(|_| pair.tick(true));
    assert_eq!(streams(&pair), [ORDERED, IDLE]);
    pair.exchange(&bulk(1));
    pair.exchange(&bulk(8));
    assert_eq!((pair.open().len(), pair.logs[0].reconnections), (BULK.end, 0));
}

#[test]
fn short_messages_keep_to_one_bulk_connection_until_they_have_gone_on_for_long() {
    let (mut pair, piece) = (Pair::new(0, REMOTE), frame(PLACED, 17, 1 << 19));
    pair.transfer.len = 1 << 19;
    pair.connect(0, ORDERED);
    for _ in 0..5 {
        pair.unsent[0].extend(vec![piece.clone(); 7]);
        pair.finish();
    }
    assert_eq!(pair.open().len(), 3);
    pair.unsent[0].extend(vec![piece; 35]);
    pair.finish();
    assert_eq!(pair.open().len(), BULK.end);
}

#[test]
fn a_rank_without_descriptors_to_spare_sends_bulk_data_on_its_one_connection() {
    let mut pair = Pair::over(Connections::new(Rng::with_seed(0), [0; 2]), REMOTE);
    pair.connect(0, ORDERED);
    pair.exchange(&bulk(8));
    assert_eq!(pair.open().len(), 2);
}

#[test]
fn a_small_frame_passes_bulk_data_that_is_stuck_and_that_then_resumes() {
    for damage in DAMAGES {
        let mut pair = Pair::new(0, REMOTE);
        pair.connect(0, ORDERED);
        pair.exchange(&bulk(1));
        BULK.for_each(|stream| pair.damage(stream, Damage::Silence));
        pair.unsent[0].extend(bulk(4).into_iter().chain([frame(UNPLACED, 9, 3)]));
        pair.settle(true);
        assert!(pair.logs[1].frames[1..] == [frame(UNPLACED, 9, 3)]);
        BULK.for_each(|stream| pair.damage(stream, damage));
        pair.finish();
        assert_eq!(pair.logs[0].reconnections, BULK.len());
    }
}

#[test]
fn a_stream_whose_connections_all_open_and_carry_nothing_becomes_overdue() {
    let mut pair = Pair::new(0, REMOTE);
    pair.connect(0, ORDERED);
    pair.exchange(&bulk(1));
    BULK.for_each(|stream| pair.damage(stream, Damage::Silence));
    pair.fates.extend([Break { end: 1, after: 8, damage: Damage::Silence }; 100]);
    pair.unsent[0].extend(bulk(1));
    pair.settle(true);
    let is_overdue =
        |pair: &Pair| BULK.into_iter().any(|it| pair.connections.sessions[0].demand(it) == Demand::Overdue);
    for _ in 0..5 * PATIENCE {
        pair.tick(true);
        assert!(!is_overdue(&pair));
    }
    pair.tick(false);
    assert!(is_overdue(&pair) && pair.logs[0].reconnections > 2);
}

#[test]
fn only_an_orderly_end_looks_like_a_crash_and_a_link_that_is_closed_says_so() {
    let mut pair = Pair::new(0, REMOTE);
    pair.connect(0, ORDERED);
    pair.exchange(&mixed());
    let signs = |pair: &Pair| (pair.connections.sessions[1].is_down(), pair.connections.sessions[1].was_hung_up_on());
    [ORDERED, IDLE].into_iter().for_each(|stream| pair.damage(stream, Damage::Reset));
    pair.settle(false);
    assert_eq!(signs(&pair), (true, false));
    pair.exchange(&mixed());

    // A process that dies resets a connection that has unread bytes.
    pair.damage(ORDERED, Damage::Reset);
    pair.connections.all.iter().for_each(|connection| lock(connection).is_closed[0] = true);
    while pair.turn(1).unwrap() {}
    assert_eq!(signs(&pair), (true, true));

    let mut pair = Pair::new(0, LOCAL);
    pair.connect(0, ORDERED);
    pair.exchange(&mixed());
    pair.links[0].inject(&[UNPLACED], b"last", None);
    drop(mem::replace(&mut pair.links[0], Connections::new(Rng::new(), [0; 2]).link(0, LOCAL)));
    let error = (0..STEPS).find_map(|_| pair.turn(1).err()).expect("the link ends");
    assert_eq!((error.kind(), &*pair.logs[1].frames.last().unwrap().1), (io::ErrorKind::UnexpectedEof, &b"last"[..]));
}

#[test]
fn a_peer_that_claims_bytes_which_were_never_sent_or_forgets_some_breaks_the_protocol() {
    let mut pair = Pair::new(0, LOCAL);
    pair.connect(0, ORDERED);
    pair.exchange(&mixed());
    pair.links[0].inject(&[], &u64::MAX.to_le_bytes(), None);
    let error = (0..STEPS).find_map(|_| pair.turn(0).and_then(|_| pair.turn(1)).err()).expect("it is found out");
    assert_eq!(error.kind(), io::ErrorKind::InvalidData);

    let mut pair = Pair::new(0, LOCAL);
    pair.connect(0, ORDERED);
    pair.exchange(&mixed());
    let forgetful = pair.connections.link(0, LOCAL);
    mem::forget(mem::replace(&mut pair.links[0], forgetful));
    pair.links[0].attach(Box::new(NoWatcher));
    pair.connect(0, ORDERED);
    let error = (0..STEPS).find_map(|_| pair.turn(1).and_then(|_| pair.turn(0)).err()).expect("it is found out");
    assert_eq!(error.kind(), io::ErrorKind::InvalidData);
}
