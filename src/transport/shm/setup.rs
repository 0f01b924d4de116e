//! Turns a Unix connection whose ends trust each other into a link, by exchanging memory.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use async_trait::async_trait;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use rustix::process::Pid;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, Interest},
    net::UnixStream,
    sync::OwnedSemaphorePermit,
};

use super::{
    Resources,
    bond::Bond,
    cma::{Cma, Fingerprint, Guard},
    link::ShmLink,
    neighbour::Neighbour,
    peer_arena::PeerArena,
    segment::{Lap, Segment},
};
use crate::{
    Rank,
    transport::{Connection, Link, Unlinked, corrupt},
    wire::Wire,
};

/// Room for a segment's descriptor and an arena's.
const ANCILLARY: usize = rustix::cmsg_space!(ScmRights(2));

#[async_trait]
impl Connection for Unlinked<UnixStream, Resources> {
    async fn into_link(self: Box<Self>, _: Rank, _: Rank) -> io::Result<Box<dyn Link>> {
        let Self { mut stream, backend: resources } = *self;
        // Without a guard, the peer does not attach to this rank.
        let guard = resources.cma.then(Guard::new).and_then(Result::ok);
        let (ours, file, long_lap) = create_segment(&resources)?;
        let arena_file = resources.arena.file();
        let files: Vec<_> = [file.as_fd()].into_iter().chain(arena_file.as_deref().map(AsFd::as_fd)).collect();
        let fingerprint = guard.as_ref().map(Guard::fingerprint).unwrap_or_default();
        stream.async_io(Interest::WRITABLE, || send(&stream, fingerprint, &files)).await?;
        drop((file, arena_file));

        let (fingerprint, files) = stream.async_io(Interest::READABLE, || receive(&stream)).await?;
        let mut files = files.into_iter();
        let theirs = Segment::map(files.next().ok_or_else(|| corrupt("it sent no ring"))?)?;
        // Without the peer's arena, as under a limit on address space, its data is copied by other paths.
        let arena = files.next().and_then(|file| PeerArena::map(file, &resources.arena));
        // The kernel gives the PID as this namespace knows it, or zero.
        let pid = stream.peer_cred()?.pid().unwrap_or(0);
        let cma = (resources.cma && fingerprint.address != 0)
            .then(|| Cma::attach(pid, fingerprint, resources.cma_failure_reported));

        // Neither end counts on the link until the other has it too.
        stream.write_u8(0).await?;
        stream.read_u8().await?;
        let socket = Arc::new(stream.into_std()?);
        let bond = Arc::new(Bond::new(ours, theirs, socket.clone(), Pid::from_raw(pid), long_lap));
        resources.arena.close_along(&bond);
        Ok(Box::new(ShmLink::new(socket, Neighbour { bond, arena, cma, next_lease: 0.into() }, guard)))
    }
}

fn create_segment(resources: &Resources) -> io::Result<(Segment, OwnedFd, Option<OwnedSemaphorePermit>)> {
    // A limit on the size of files, or on memory, may allow only the short one.
    if let Ok(permit) = resources.long_laps.clone().try_acquire_owned()
        && let Ok((segment, file)) = Segment::create(Lap::Long)
    {
        return Ok((segment, file, Some(permit)));
    }
    Segment::create(Lap::Short).map(|(segment, file)| (segment, file, None))
}

fn send(stream: &UnixStream, fingerprint: Fingerprint, files: &[BorrowedFd]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); ANCILLARY];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(files));
    // So few bytes travel whole or not at all.
    Ok(rustix::net::sendmsg(stream, &[IoSlice::new(&fingerprint.to_bytes())], &mut ancillary, SendFlags::NOSIGNAL)?)
}

fn receive(stream: &UnixStream) -> io::Result<(Fingerprint, Vec<OwnedFd>)> {
    let mut bytes = Fingerprint::default().to_bytes();
    let mut space = [MaybeUninit::uninit(); ANCILLARY];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let message =
        rustix::net::recvmsg(stream, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
    // The kernel drops the descriptors that this process has no room for.
    if message.flags.contains(ReturnFlags::CTRUNC) {
        return Err(io::Error::from_raw_os_error(libc::EMFILE));
    }
    let fingerprint = Fingerprint::from_bytes(&bytes[..message.bytes]).map_err(|_| io::ErrorKind::UnexpectedEof)?;
    let files = ancillary.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files),
        _ => None,
    });
    Ok((fingerprint, files.flatten().collect()))
}
