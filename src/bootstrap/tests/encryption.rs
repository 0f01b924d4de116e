//! What an onlooker sees of a job that has only a secret. `tests/clusters` does the same between hosts.

use std::sync::Mutex;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener,
        tcp::{ReadHalf, WriteHalf},
    },
};

use super::{
    queues::{NOTE, Queues},
    recorder::stop_all,
    *,
};
use crate::{Inspector, op};

type Setting = fn(Builder) -> Builder;

const DEFAULT: Setting = |builder| builder;
/// As a rank that sees its peers on other hosts.
const REMOTE: Setting = Builder::encrypting_loopback;
const OFF: Setting = |builder| builder.encryption(false);

/// Keeps a copy of all that passes through its proxies.
#[derive(Clone, Default)]
struct Onlooker(Arc<Mutex<Vec<u8>>>);

impl Onlooker {
    fn proxy_to(&self, target: SocketAddr) -> String {
        let listener = crate::transport::tcp_listen((Ipv4Addr::LOCALHOST, 0).into(), None).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        tokio::spawn(self.clone().serve(listener, target));
        address
    }

    async fn serve(self, listener: TcpListener, target: SocketAddr) {
        while let Ok((mut near, _)) = listener.accept().await {
            let this = self.clone();
            tokio::spawn(async move {
                let Ok(mut far) = crate::transport::tcp_connect(target, None).await else { return };
                let ((from_near, to_near), (from_far, to_far)) = (near.split(), far.split());
                tokio::join!(this.relay(from_near, to_far), this.relay(from_far, to_near));
            });
        }
    }

    async fn relay(&self, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) {
        let mut bytes = vec![0; 1 << 16];
        while let Ok(len @ 1..) = from.read(&mut bytes).await {
            self.0.lock().unwrap().extend(&bytes[..len]);
            if to.write_all(&bytes[..len]).await.is_err() {
                break;
            }
        }
        _ = to.shutdown().await;
    }

    fn has_read(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.0.lock().unwrap()).contains(text)
    }
}

/// Two ranks whose every connection passes the onlooker.
async fn overheard_job(builder: impl Fn(Builder) -> Builder, settings: [Setting; 2]) -> (Onlooker, Vec<Arc<Recorder>>) {
    let (site, onlooker) = (Site::new(2), Onlooker::default());
    let start = |rank: Rank| {
        let (builder, onlooker) = (settings[rank](builder(site.builder(rank))), onlooker.clone());
        let builder = if rank == 0 { builder } else { builder.rendezvous(onlooker.proxy_to(site.address)) };
        launch_altered(builder, move |job| {
            let address = &mut job.table[1 - rank].endpoints[0].address;
            *address = onlooker.proxy_to(str::from_utf8(address).unwrap().parse().unwrap()).into();
        })
    };
    let ranks = joined([0, 1].map(start)).await;
    (onlooker, ranks)
}

/// Only one end sees a remote peer if the other is behind a proxy on its own host.
const CASES: [([Setting; 2], bool); 5] = [
    ([REMOTE, REMOTE], false),
    ([REMOTE, DEFAULT], false),
    ([DEFAULT, REMOTE], false),
    ([DEFAULT, DEFAULT], true),
    ([OFF, OFF], true),
];

#[tokio::test(flavor = "local")]
async fn the_rendezvous_and_links_are_encrypted_if_either_end_sees_another_host() {
    for (settings, is_legible) in CASES {
        let (onlooker, ranks) = overheard_job(|builder| builder.transports(["tcp"]), settings).await;
        ranks[0].send_frame_to(&ranks[1]).await;
        ranks[1].send_frame_to(&ranks[0]).await;
        assert_eq!(["127.0.0.1:", "hello"].map(|text| onlooker.has_read(text)), [is_legible; 2]);
        stop_all(ranks).await;
    }
}

#[tokio::test(flavor = "local")]
async fn so_is_the_meeting_of_a_custom_backend() {
    for (settings, is_legible) in CASES {
        let queues = Queues::named("queues");
        let (onlooker, ranks) = overheard_job(|it| it.backend(queues.clone()).transports(["queues"]), settings).await;
        ranks[0].send_frame_to(&ranks[1]).await;
        assert_eq!(onlooker.has_read(NOTE), is_legible);
        stop_all(ranks).await;
    }
}

#[tokio::test(flavor = "local")]
async fn so_is_inspecting_which_needs_the_jobs_setting() {
    for (job, inspector, is_legible) in [(REMOTE, DEFAULT, Some(false)), (OFF, OFF, Some(true)), (OFF, DEFAULT, None)] {
        let (site, onlooker, (tell, told)) = (Site::new(2), Onlooker::default(), tokio::sync::oneshot::channel());
        let first = launch_altered(job(site.builder(0)), |job| tell.send(tcp_address(job, 1)).unwrap());
        let ranks = joined([first, launch(job(site.builder(1)))]).await;
        let inspector = Inspector::new().credentials(&inspector(site.builder(0))).unwrap();
        let inspector = inspector.address(onlooker.proxy_to(told.await.unwrap()));
        match within(tokio::task::spawn_blocking(move || inspector.diagnose())).await.unwrap() {
            Ok(_) => {
                let host = String::from_utf8(crate::wire::Wire::to_bytes(&crate::sys::host::name())).unwrap();
                assert_eq!(Some(onlooker.has_read(&host)), is_legible);
            }
            Err(error) => {
                assert_eq!(is_legible, None, "{error}");
                assert_error(&error, ErrorKind::Refused, &["ALLHANDS_ENCRYPTION"]);
            }
        }
        stop_all(ranks).await;
    }
}

#[tokio::test]
async fn ranks_that_disagree_are_told_so_on_loopback_too() {
    for (ours, theirs) in [(DEFAULT, OFF), (OFF, DEFAULT), (REMOTE, OFF), (OFF, REMOTE)] {
        let site = Site::new(2);
        let server = launch(ours(site.builder(0)));
        let error = failure(launch(theirs(site.builder(1)))).await;
        assert_error(&error, ErrorKind::Refused, &["encryption turned off", "ALLHANDS_ENCRYPTION"]);
        stop_all(joined([server, launch(ours(site.builder(1)))]).await).await;
    }
}

#[tokio::test]
async fn encryption_lets_in_no_other_secret() {
    let site = Site::new(2);
    let server = launch(REMOTE(site.builder(0)));
    assert_error(&failure(launch(site.builder(1).secret("guess"))).await, ErrorKind::Refused, &["different secrets"]);
    stop_all(joined([server, site.launch(1)]).await).await;
}

#[tokio::test]
async fn a_whole_job_computes_and_leaves_over_encrypted_connections() {
    let builder = REMOTE(Builder::new());
    #[cfg(feature = "ofi")]
    let fabric = Some(builder.clone().transports(["ofi"]));
    #[cfg(not(feature = "ofi"))]
    let fabric = None;
    let others = [builder.clone().transports(["tcp"]), builder.backend(Queues::named("queues"))];
    for builder in others.into_iter().chain(fabric) {
        let job = within(builder.local(3)).await.unwrap();
        let sums = within(join_all(job.iter().map(|it| it.allreduce(vec![it.rank() as u64; 50_000], op::Sum)))).await;
        assert!(sums.into_iter().all(|sum| *sum.unwrap() == [3; 50_000]));
        within(join_all(job.iter().map(|it| it.shutdown()))).await.into_iter().for_each(Result::unwrap);
    }
}
