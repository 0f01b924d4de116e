//! A backend of your own: datagrams of at most 1,200 bytes carry a 100 MiB allgather.
//!
//! ```text
//! cargo run --release --example custom_backend
//! ```

use std::{
    error::Error,
    io,
    os::{linux::net::SocketAddrExt, unix::net},
    sync::Arc,
    time::Instant,
};

use allhands::{
    Builder, Rank,
    backend::{Backend, Channel, Meeting},
};
use bytes::Bytes;
use futures::{future::try_join_all, sink, stream};
use tokio::net::UnixDatagram;

const MAX_MSG_SIZE: usize = 1200;
const RANKS: usize = 4;
/// The `u32`s of each rank: 100 MiB in all.
const PART_LEN: usize = (100 << 20) / RANKS / size_of::<u32>();

/// Unix datagrams. Linux neither loses nor reorders them, which is what a channel must promise.
struct Datagrams;

impl Backend for Datagrams {
    fn name(&self) -> &'static str {
        "datagrams"
    }

    async fn connect(&self, meeting: &mut Meeting) -> io::Result<Channel> {
        // An abstract name leaves no file behind.
        let name = allhands::new_secret()?;
        let socket = net::UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(&name)?)?;
        socket.connect_addr(&net::SocketAddr::from_abstract_name(meeting.exchange(name.as_bytes()).await?)?)?;
        socket.set_nonblocking(true)?;
        // Only the peer can send to a connected socket. Drop what a stranger got in before that, and then say so.
        while socket.recv(&mut [0]).is_ok() {}
        meeting.exchange(&[]).await?;

        let socket = Arc::new(UnixDatagram::from_std(socket)?);
        let sink = sink::unfold(socket.clone(), async |socket, frame: Bytes| socket.send(&frame).await.map(|_| socket));
        let source = stream::try_unfold(socket, async |socket| {
            // The kernel would cut a longer datagram short. None comes, whatever the size of the message.
            let mut frame = Vec::with_capacity(MAX_MSG_SIZE);
            socket.recv_buf(&mut frame).await?;
            Ok(Some((frame.into(), socket)))
        });
        Ok(Channel::new(sink, source, MAX_MSG_SIZE))
    }
}

fn part(rank: Rank) -> impl Iterator<Item = u32> {
    (0..PART_LEN).map(move |index| (rank * PART_LEN + index) as u32)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    // These ranks share a process. Under a launcher, each would call `join` in place of `local`.
    let job = Builder::from_env()?.backend(Datagrams).transports(["datagrams"]).local(RANKS).await?;
    let parts: Vec<Vec<u32>> = (0..RANKS).map(|rank| part(rank).collect()).collect();

    let start = Instant::now();
    let results = try_join_all(job.iter().zip(parts).map(|(world, part)| world.allgather(part))).await?;
    let time = start.elapsed();

    for parts in results {
        if !parts.iter().enumerate().all(|(from, found)| found.iter().copied().eq(part(from))) {
            return Err("a rank got a wrong part".into());
        }
    }
    let link = &job[0].links()[0];
    println!(
        "{RANKS} ranks gathered and checked 100 MiB over {}, in frames of at most {} bytes, in {time:.1?}",
        link.backend, link.max_msg_size
    );
    try_join_all(job.iter().map(|world| world.shutdown())).await?;
    Ok(())
}
