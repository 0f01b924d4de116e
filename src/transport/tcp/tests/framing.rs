//! The reader and the writer, over streams that are cut anywhere.

use std::{
    collections::VecDeque,
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read},
    net::Ipv4Addr,
    os::fd::BorrowedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use super::*;
use crate::{
    memory::Span,
    sync::lock,
    transport::{
        Capabilities, Connection, Link, SHORTEST_VECTOR, Submitted, Watcher,
        tcp::{
            reader::Reader,
            writer::{Sink, Writer},
            *,
        },
    },
    wire::MAX_HEADER,
};

/// The framing, written out apart from the code under test.
fn encode(frames: &[Frame]) -> Vec<u8> {
    let one = |(header, payload): &Frame| {
        [&(payload.len() as u32).to_le_bytes()[..], &[header.len() as u8], header, payload].concat()
    };
    frames.iter().flat_map(one).collect()
}

/// A nonblocking stream that holds what has arrived so far.
#[derive(Default)]
struct Incoming {
    arrived: VecDeque<u8>,
    closed: bool,
}

impl Read for Incoming {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(into)])
    }

    fn read_vectored(&mut self, slices: &mut [IoSliceMut]) -> io::Result<usize> {
        if self.arrived.is_empty() && !self.closed {
            return Err(ErrorKind::WouldBlock.into());
        }
        let read = (&*self.arrived.make_contiguous()).read_vectored(slices)?;
        self.arrived.drain(..read);
        Ok(read)
    }
}

/// Lets `pieces` arrive one by one. Polls only while the stream is readable, as a descriptor would have it.
fn receive<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> io::Result<Log> {
    let (mut reader, mut stream, mut log) = (Reader::default(), Incoming::default(), Log::default());
    for piece in pieces {
        stream.arrived.extend(piece);
        while !stream.arrived.is_empty() {
            let before = stream.arrived.len();
            let moved = reader.poll(&mut stream, &mut log)?;
            assert!(moved > 0 && moved == before - stream.arrived.len());
        }
        assert_eq!(reader.poll(&mut stream, &mut log)?, 0);
    }
    Ok(log)
}

/// Reads a stream that is closed after `bytes`, up to the error that ends it.
fn receive_to_end(bytes: &[u8]) -> (Vec<Frame>, ErrorKind) {
    let (mut reader, mut log) = (Reader::default(), Log::default());
    let mut stream = Incoming { arrived: bytes.to_vec().into(), closed: true };
    let error = (0..STEPS).find_map(|_| reader.poll(&mut stream, &mut log).err()).expect("the stream ends");
    (log.frames, error.kind())
}

#[test]
fn small_frames_are_the_same_wherever_the_stream_is_cut() {
    let frames =
        [frame(UNPLACED, 1, 0), frame(UNPLACED, 30, 1), frame(UNPLACED, MAX_HEADER, 200), frame(UNPLACED, 9, 0)];
    let bytes = encode(&frames);
    for cut in 1..bytes.len() {
        assert_eq!(receive([&bytes[..cut], &bytes[cut..]]).unwrap().frames, frames, "cut at {cut}");
        assert_eq!(receive(bytes.chunks(cut)).unwrap().frames, frames, "cut every {cut}");
    }
}

#[test]
fn fragments_land_in_place_wherever_the_stream_is_cut() {
    // The first is longer than the reader looks ahead, so it never arrives whole.
    let frames = [frame(PLACED, 17, 9000), frame(PLACED, 17, 300), frame(UNPLACED, 9, 3), frame(PLACED, 17, 1)];
    let bytes = encode(&frames);
    for cut in 1..bytes.len() {
        let log = receive([&bytes[..cut], &bytes[cut..]]).unwrap();
        assert!(log.frames == frames, "cut at {cut}");
        assert!(log.landed > 0 || cut < PREFIX + 17, "cut at {cut}");
    }
    let log = receive(bytes.chunks(1)).unwrap();
    assert!(log.frames == frames);
    assert_eq!(log.landed, 3);
}

#[test]
fn the_longest_inline_frame_and_a_fragment_of_several_polls_arrive_whole() {
    let Capabilities { inline_size, fragment_size, .. } = CAPABILITIES;
    let frames =
        [frame(UNPLACED, MAX_HEADER, inline_size), frame(PLACED, 17, 3 * fragment_size), frame(UNPLACED, 1, 0)];
    let bytes = encode(&frames);
    for piece in [1000, 65_537, bytes.len()] {
        let log = receive(bytes.chunks(piece)).unwrap();
        assert!(log.frames == frames && log.landed == 1, "cut every {piece}");
    }
}

#[test]
fn a_long_frame_that_belongs_nowhere_is_invalid_data() {
    let frames = [frame(UNPLACED, 9, 3), frame(UNPLACED, 17, CAPABILITIES.inline_size + 1)];
    assert_eq!(receive_to_end(&encode(&frames)), (frames[..1].to_vec(), ErrorKind::InvalidData));
    assert_eq!(receive_to_end(&[0xff, 0xff, 0xff, 0xff, 1, UNPLACED]), (vec![], ErrorKind::InvalidData));
}

#[test]
fn the_end_of_the_stream_is_reported_after_every_whole_frame_and_no_other() {
    let frames = [frame(UNPLACED, 9, 3), frame(PLACED, 17, 9000), frame(UNPLACED, 1, 0)];
    let (bytes, ends) = (encode(&frames), [1, 2, 3].map(|count| encode(&frames[..count]).len()));
    for len in 0..=bytes.len() {
        let whole = ends.iter().filter(|&&end| end <= len).count();
        let (delivered, error) = receive_to_end(&bytes[..len]);
        assert!(delivered == frames[..whole] && error == ErrorKind::UnexpectedEof, "closed after {len}");
    }
}

/// A nonblocking stream that takes `room` more bytes, and then fails with `error`.
struct Outgoing {
    taken: Vec<u8>,
    room: usize,
    error: i32,
}

impl Outgoing {
    fn with_room(room: usize) -> Self {
        Self { taken: Vec::new(), room, error: libc::EAGAIN }
    }
}

impl Sink for Outgoing {
    fn write(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        if self.room == 0 {
            return Err(io::Error::from_raw_os_error(self.error));
        }
        let before = self.room;
        for slice in slices {
            let len = slice.len().min(self.room);
            self.taken.extend_from_slice(&slice[..len]);
            self.room -= len;
        }
        Ok(before - self.room)
    }
}

/// Writes `frames` to a stream that blocks after every `step` bytes, and checks the bytes and each ticket's timing.
/// That of a long fragment waits for the peer's acknowledgement too.
fn write_in_steps(frames: &[Frame], step: usize) {
    let (mut writer, mut stream, mut log) = (Writer::default(), Outgoing::with_room(step), Log::default());
    let mut ends = Vec::new();
    for (number, (header, payload)) in (0..).zip(frames) {
        ends.push(ends.last().unwrap_or(&0) + PREFIX + header.len() + payload.len());
        let outcome = match header[0] {
            PLACED => {
                writer.submit(header, Span::copy_of(payload), Ticket(number), true);
                Submitted::Later
            }
            _ => writer.inject(Some(&mut stream), header, payload, Some(Ticket(number))),
        };
        assert!(writer.takes_frames());
        if outcome == Submitted::Done {
            log.tickets.push(number);
        }
    }
    for _ in 0..STEPS {
        let before = stream.taken.len();
        assert_eq!(writer.flush(&mut stream, &mut log), stream.taken.len() - before);
        let written = (0..).zip(&ends).filter(|&(_, &end)| end <= stream.taken.len()).map(|(number, _)| number);
        let is_due = |&it: &u64| {
            frames[it as usize].0[0] != PLACED
                || frames[it as usize].1.len() < SHORTEST_VECTOR
                || ends[it as usize] as u64 <= writer.acknowledged()
        };
        log.tickets.sort_unstable();
        assert_eq!(log.tickets, Vec::from_iter(written.clone().filter(is_due)), "steps of {step}");
        writer.acknowledge(stream.taken.len() as u64, &mut log).unwrap();
        log.tickets.sort_unstable();
        assert_eq!(log.tickets, Vec::from_iter(written), "steps of {step}");
        if writer.is_flushed() {
            break;
        }
        if stream.room == 0 {
            assert_eq!(writer.flush(&mut stream, &mut log), 0);
            stream.room = step;
        }
    }
    assert!(writer.is_flushed() && stream.taken == encode(frames), "steps of {step}");
}

#[test]
fn short_writes_of_every_length_resume_and_complete_each_ticket_at_its_last_byte() {
    // Injected frames, and fragments both short enough to be copied and long enough to be held.
    let frames = [frame(UNPLACED, 30, 50), frame(PLACED, 17, 4200), frame(UNPLACED, 1, 0), frame(PLACED, 17, 100)];
    (1..=encode(&frames).len()).for_each(|step| write_in_steps(&frames, step));
}

#[test]
fn more_chunks_than_one_write_has_vectors_go_out_in_order() {
    let frames = Vec::from_iter((0..40).map(|number| frame(number % 2, 17, 5000 + usize::from(number))));
    [999, 70_000, usize::MAX].into_iter().for_each(|step| write_in_steps(&frames, step));
}

#[test]
fn a_zero_copy_payload_keeps_its_place_among_copied_frames() {
    let frames =
        [frame(PLACED, 17, 70_000), frame(UNPLACED, 9, 20), frame(PLACED, 17, 80_000), frame(PLACED, 17, 5000)];
    [7, 22, 70_022, 70_023, usize::MAX].into_iter().for_each(|step| write_in_steps(&frames, step));
}

#[test]
fn a_frame_injected_during_a_partial_write_follows_it() {
    let frames = [frame(UNPLACED, 9, 20), frame(UNPLACED, 9, 21)];
    let (mut writer, mut stream, mut log) = (Writer::default(), Outgoing::with_room(3), Log::default());
    for (header, payload) in &frames {
        assert_eq!(writer.inject(Some(&mut stream), header, payload, None), Submitted::Later);
        stream.room = 7;
        assert_eq!(writer.flush(&mut stream, &mut log), 7);
        stream.room = usize::MAX;
    }
    writer.flush(&mut stream, &mut log);
    assert_eq!(stream.taken, encode(&frames));
}

#[test]
fn a_blocked_stream_refuses_fragments_before_it_refuses_small_frames() {
    let (mut writer, mut stream) = (Writer::default(), Outgoing::with_room(0));
    let fragment = Span::copy_of(&vec![0; CAPABILITIES.fragment_size]);
    assert!(writer.takes_fragments());
    writer.submit(&[PLACED], fragment, Ticket(0), false);
    assert!(!writer.takes_fragments());
    let refused = (0..STEPS).position(|_| {
        writer.inject(Some(&mut stream), &[UNPLACED], &[0; 1000], None);
        !writer.takes_frames()
    });
    assert!(refused.is_some_and(|accepted| accepted > 0));
}

#[test]
fn writing_resumes_after_a_passing_error_and_never_after_a_fatal_one() {
    for (error, resumes) in [(libc::EINTR, true), (libc::ENOBUFS, true), (libc::EPIPE, false)] {
        let (mut writer, mut log) = (Writer::default(), Log::default());
        let mut stream = Outgoing { error, ..Outgoing::with_room(0) };
        assert_eq!(writer.inject(Some(&mut stream), &[UNPLACED], &[], Some(Ticket(0))), Submitted::Later);
        stream.room = usize::MAX;
        writer.flush(&mut stream, &mut log);
        assert_eq!((writer.is_flushed(), log.tickets == [0]), (resumes, resumes), "error {error}");
    }
}

#[tokio::test]
async fn a_long_fragment_crosses_sockets_with_the_smallest_buffers() {
    const DEADLINE: Duration = Duration::from_secs(60);
    // The kernel raises this to its minimum.
    let buffer = Some(1);
    let listener = listen((Ipv4Addr::LOCALHOST, 0).into(), buffer).unwrap();
    let both = async { tokio::try_join!(connect(listener.local_addr()?, buffer), listener.accept()) };
    let (near, (far, _)) = tokio::time::timeout(DEADLINE, both).await.unwrap().unwrap();
    let awaits_room = AwaitsRoom::default();
    let [mut sender, mut receiver] =
        [(near, awaits_room.clone()), (far, AwaitsRoom::default())].map(|(end, watcher)| {
            let session = Session::new(Arc::new(tokio::sync::Semaphore::new(0)), |_| panic!("nothing breaks"));
            let connection = NewConnection { pipe: Box::new(end).into_pipe().unwrap(), is_direct: true };
            session.offer(ORDERED, Attempt { number: 1, is_by_lower_rank: true }, connection);
            let route = Route {
                is_lower_rank: true,
                is_remote: false,
                keeps_idle_connection: false,
                has_zero_copy: true,
                quiet_ticks: 5,
                longest_break_ticks: 24,
            };
            let mut link = TcpLink::new(session, route);
            link.attach(Box::new(watcher));
            link
        });

    let frames = [frame(PLACED, 17, 200 << 10), frame(UNPLACED, 9, 3)];
    assert_eq!(sender.submit(&frames[0].0, Span::copy_of(&frames[0].1), Ticket(0)), Submitted::Later);
    assert_eq!(sender.inject(&frames[1].0, &frames[1].1, Some(Ticket(1))), Submitted::Later);
    let (mut log, began, mut has_awaited_room) = (Log::default(), Instant::now(), false);
    while log.tickets.len() < frames.len() {
        assert!(began.elapsed() < DEADLINE, "the transfer stalled");
        let moved = [&mut sender, &mut receiver].map(|link| link.flush(&mut log) + link.poll(&mut log).unwrap());
        sender.arm();
        has_awaited_room |= *lock(&awaits_room.0);
        if log.frames == frames {
            receiver.inject(&[UNPLACED], &[], None);
        } else if moved == [0; 2] {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
    assert!(log.frames[..2] == frames && has_awaited_room);
    assert_eq!((log.landed, log.tickets, *lock(&awaits_room.0)), (1, vec![1, 0], false));
}

#[tokio::test]
async fn a_reset_whose_news_a_write_has_taken_is_not_mistaken_for_a_fin() {
    for is_reset in [false, true] {
        let listener = listen((Ipv4Addr::LOCALHOST, 0).into(), None).unwrap();
        let both = async { tokio::try_join!(connect(listener.local_addr()?, None), listener.accept()) };
        let (near, (far, _)) = tokio::time::timeout(Duration::from_secs(60), both).await.unwrap().unwrap();
        let mut far = Box::new(far).into_pipe().unwrap();
        is_reset.then(|| far.abort());
        drop(far);
        tokio::time::timeout(Duration::from_secs(60), near.readable()).await.unwrap().unwrap();
        assert_eq!(near.take_error().unwrap().is_some(), is_reset);
        let mut near = Box::new(near).into_pipe().unwrap();
        let error = near.deliver(&mut Reader::default(), &mut Log::default()).unwrap_err();
        assert_eq!((error.kind(), near.is_half_closed()), (ErrorKind::UnexpectedEof, !is_reset));
    }
}

#[derive(Clone, Default)]
struct AwaitsRoom(Arc<std::sync::Mutex<bool>>);

impl Watcher for AwaitsRoom {
    fn add(&self, _: BorrowedFd) -> io::Result<()> {
        Ok(())
    }

    fn await_room(&self, _: BorrowedFd, awaits_room: bool) {
        *lock(&self.0) = awaits_room;
    }

    fn remove(&self, _: BorrowedFd) {}
}
