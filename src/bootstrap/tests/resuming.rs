//! A link whose new connections are cut while they are set up.

use std::sync::Mutex;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
    select,
    sync::Notify,
};

use super::{linking::redirect, recorder::stop_all, *};
use crate::sync::lock;

#[derive(Default)]
struct Proxy {
    /// The next connection is reset after so many bytes to the acceptor, or to the dialler.
    cut: Mutex<Option<[usize; 2]>>,
    cuts_made: Mutex<usize>,
    reset: Notify,
}

impl Proxy {
    async fn serve(self: Arc<Self>, listener: TcpListener, target: SocketAddr) {
        while let Ok((near, _)) = listener.accept().await {
            let limits = lock(&self.cut).take().unwrap_or([usize::MAX; 2]);
            tokio::spawn(self.clone().relay([near, TcpStream::connect(target).await.unwrap()], limits));
        }
    }

    async fn relay(self: Arc<Self>, mut ends: [TcpStream; 2], limits: [usize; 2]) {
        for end in &ends {
            end.set_nodelay(true).and(end.set_zero_linger()).unwrap();
        }
        let [(from_near, to_near), (from_far, to_far)] = ends.each_mut().map(TcpStream::split);
        let copy = async |from, mut to: tokio::net::tcp::WriteHalf<'_>, limit| {
            let copied = tokio::io::copy(&mut AsyncReadExt::take(from, limit as u64), &mut to).await;
            *lock(&self.cuts_made) += usize::from(copied.is_ok_and(|bytes| bytes == limit as u64));
            // Dropping both ends resets them.
            let _ = to.flush().await;
        };
        select! {
            () = copy(from_near, to_far, limits[0]) => {}
            () = copy(from_far, to_near, limits[1]) => {}
            () = self.reset.notified() => {}
        }
    }
}

async fn cut_at_every_byte(adapt: fn(Builder) -> Builder, least_bytes: usize) {
    let (site, proxy) = (Site::new(2), Arc::new(Proxy::default()));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let (address, serving) = (listener.local_addr().unwrap().to_string(), proxy.clone());
    let builder = |rank| adapt(site.builder(rank).transports(["tcp"]));
    let through_proxy = launch_altered(builder(0), move |job| {
        tokio::spawn(serving.serve(listener, tcp_address(job, 1)));
        redirect(job, 1, "tcp", &address);
    });
    // Bound and never accepted from, so that only rank 0's dials get anywhere.
    let silent = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let nowhere = silent.local_addr().unwrap().to_string();
    let ranks = joined([through_proxy, launch_altered(builder(1), move |job| redirect(job, 0, "tcp", &nowhere))]).await;

    for direction in 0..2 {
        let mut bytes = 0;
        // The last connection is set up and carries a frame, and is still not cut.
        loop {
            let (mut limits, before) = ([usize::MAX; 2], *lock(&proxy.cuts_made));
            ranks[0].send_frame_to(&ranks[1]).await;
            limits[direction] = bytes;
            *lock(&proxy.cut) = Some(limits);
            proxy.reset.notify_waiters();
            tokio::task::yield_now().await;
            ranks[direction].send_frame_to(&ranks[1 - direction]).await;
            if *lock(&proxy.cuts_made) == before {
                break;
            }
            bytes += 1;
        }
        assert!(bytes > least_bytes, "only {bytes} bytes were cut");
    }
    assert!(ranks.iter().all(|rank| rank.record().unreachable.is_empty()));
    stop_all(ranks).await;
}

#[tokio::test(flavor = "local")]
async fn a_link_resumes_wherever_its_new_connection_is_cut() {
    cut_at_every_byte(|builder| builder, 100).await;
}

#[tokio::test(flavor = "local")]
async fn a_link_resumes_wherever_its_new_encrypted_connection_is_cut() {
    cut_at_every_byte(Builder::encrypting_loopback, 400).await;
}
