use std::{cell::Cell, rc::Rc};

use futures::{FutureExt, StreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::{recorder::stop_all, *};
use crate::{
    bootstrap::{
        listener::{Incoming, Listener, MAX_HANDSHAKES},
        rendezvous::NO_JOB,
    },
    transport::Connection,
};

/// HTTP text, a huge length, and 100 connections that say nothing.
async fn pester(address: SocketAddr) -> Vec<TcpStream> {
    let talk: [&[u8]; 2] = [b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\n\r\n", &[0xff; 64]];
    let mut streams = Vec::new();
    for bytes in talk.into_iter().chain([&[][..]; 100]) {
        let mut stream = within(TcpStream::connect(address)).await.unwrap();
        within(stream.write_all(bytes)).await.unwrap();
        streams.push(stream);
    }
    for talker in &mut streams[..2] {
        assert!(within(talker.read_u8()).await.is_err(), "a stranger got an answer");
    }
    streams
}

#[tokio::test(flavor = "local")]
async fn strangers_hold_up_neither_the_rendezvous_nor_links() {
    let (site, address) = (Site::new(6), Rc::new(Cell::new(None)));
    let builder = |rank| site.builder(rank).transports(["tcp"]);
    let note = address.clone();
    let server = launch_altered(builder(0), move |job| note.set(Some(tcp_address(job, 0))));
    site.call().await;
    let at_the_rendezvous = pester(site.address).await;
    let ranks = joined([server].into_iter().chain((1..6).map(|rank| launch(builder(rank))))).await;
    drop(at_the_rendezvous);
    let _at_the_backend = pester(address.get().unwrap()).await;
    ranks[3].dial(0);
    ranks[0].link_to(3).await;
    stop_all(ranks).await;
}

#[tokio::test]
async fn a_huge_length_after_the_handshake_is_ignored() {
    let site = Site::new(2);
    let server = site.launch(0);
    let mut stream = site.call().await;
    within(site.identity(1, NO_JOB).dial(&mut stream)).await.unwrap();
    within(stream.write_u64_le(u64::MAX)).await.unwrap();
    assert!(within(stream.read_u8()).await.is_err());
    stop_all(joined([server, site.launch(1)]).await).await;
}

#[tokio::test]
async fn a_rendezvous_that_is_another_service_is_an_error() {
    let service = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let client = launch(Site::new(2).builder(1).rendezvous(service.local_addr().unwrap().to_string()));
    let (mut stream, _) = within(service.accept()).await.unwrap();
    within(stream.write_all(b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n")).await.unwrap();
    assert_error(&failure(client).await, ErrorKind::Refused, &["not an allhands job", "ALLHANDS_RENDEZVOUS"]);
}

/// A connection in memory, so that hundreds take no descriptors.
#[async_trait::async_trait]
impl Connection for tokio::io::DuplexStream {
    async fn into_link(self: Box<Self>, _: Rank, _: Rank) -> std::io::Result<Box<dyn crate::transport::Link>> {
        Err(std::io::ErrorKind::Unsupported.into())
    }
}

#[tokio::test]
async fn a_full_listener_evicts_the_oldest_stranger_to_let_a_rank_in() {
    let identity = Site::new(2).identity(1, NO_JOB);
    let (mut callers, ends): (Vec<_>, Vec<_>) = (0..MAX_HANDSHAKES + 50).map(|_| tokio::io::duplex(256)).unzip();
    let arrivals = stream::iter(ends).map(|end| Ok(("memory", Box::new(end) as Box<dyn Connection>)));
    let own = || identity.clone();
    let mut listener = Listener::new(arrivals, &own);
    let mut rank = callers.pop().unwrap();
    let (incoming, dialled) = within(async { tokio::join!(listener.next(), identity.dial(&mut rank)) }).await;
    assert!(matches!(incoming, Incoming::Authenticated(_)) && dialled.is_ok());
    let mut waiting = 0;
    for (age, caller) in callers.iter_mut().enumerate() {
        if tokio::task::coop::unconstrained(caller.read_u8()).now_or_never().is_none() {
            assert!(age >= 50, "an old stranger outlasted the limit");
            waiting += 1;
        }
    }
    assert!(waiting <= MAX_HANDSHAKES);
}
