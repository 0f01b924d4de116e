//! Who may join over TLS, and what an onlooker sees. `tests/conformance` runs every operation over it.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::PathBuf,
    sync::Arc,
};

use allhands::{Builder, Communicator, ErrorKind, Rank};
use futures::future::{try_join, try_join_all};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    task::JoinHandle,
    time::timeout,
};

use crate::{DEADLINE, assert_mentions, script};

/// An authority, and a certificate that it has issued, in PEM files.
struct Papers(TempDir);

impl Papers {
    fn new() -> Self {
        Self::issue("allhands", |_| {})
    }

    fn issue(name: &str, adjust: fn(&mut CertificateParams)) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let (mut subject, key) = (CertificateParams::new([name.into()]).unwrap(), KeyPair::generate().unwrap());
        adjust(&mut subject);
        let cert = subject.signed_by(&key, &authority).unwrap();
        let papers = Self(TempDir::new().unwrap());
        for (file, pem) in [("ca", authority.pem()), ("cert", cert.pem()), ("key", key.serialize_pem())] {
            fs::write(papers.path(file), pem).unwrap();
        }
        papers
    }

    /// Puts these files of `newer` in place of its own.
    fn renew(&self, newer: &Self, files: &[&str]) {
        for file in files {
            fs::copy(newer.path(file), self.path(file)).unwrap();
        }
    }

    fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    fn builder(&self) -> Builder {
        Builder::new().tls_ca(self.path("ca")).tls_cert(self.path("cert")).tls_key(self.path("key"))
    }

    /// Its client offers no certificate, and its server asks for none.
    fn one_sided(&self) -> Builder {
        let [ca, cert] = ["ca", "cert"].map(|file| CertificateDer::from_pem_file(self.path(file)).unwrap());
        let key = PrivateKeyDer::from_pem_file(self.path("key")).unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(ca).unwrap();
        #[expect(deprecated, reason = "it is the provider that the crate builds")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let client = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
        let client = client.unwrap().with_root_certificates(roots).with_no_client_auth();
        let server = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let server = server.unwrap().with_no_client_auth().with_single_cert(vec![cert], key).unwrap();
        Builder::new().tls_configs(Arc::new(client), Arc::new(server))
    }
}

async fn within<F: IntoFuture>(future: F) -> F::Output {
    timeout(DEADLINE, future).await.expect("the test's deadline passed")
}

fn one_of_two(builder: Builder, rank: Rank) -> Builder {
    builder.rank(rank).size(2).secret(script::SECRET).transports(["tcp"])
}

/// Starts rank 0, and returns its address.
fn host(builder: Builder) -> (String, JoinHandle<allhands::Result<Communicator>>) {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    (listener.local_addr().unwrap().to_string(), tokio::spawn(one_of_two(builder, 0).listener(listener).join()))
}

async fn assert_refused(address: &str, guest: Builder, words: &[&str]) {
    let error = within(one_of_two(guest, 1).rendezvous(address).join()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Refused, "{error}");
    assert_mentions(&error.to_string(), words);
}

#[tokio::test]
async fn a_rank_with_the_wrong_papers_is_told_why_and_the_job_still_forms() {
    let (ours, theirs) = (Papers::new(), Papers::new());
    let (address, host) = host(ours.builder());
    for (guest, words) in [
        (theirs.builder(), &["TLS failed", "invalid peer certificate", "authority"][..]),
        (theirs.builder().tls_ca(ours.path("ca")), &["TLS failed", "received fatal alert", "authority"]),
        (ours.one_sided(), &["TLS failed", "CertificateRequired"]),
        (ours.builder().tls_name("other"), &["not valid for name \"other\"", "ALLHANDS_TLS_NAME"]),
        (Builder::new(), &["only one of the two ends uses TLS"]),
    ] {
        assert_refused(&address, guest, words).await;
    }
    let guest = || one_of_two(ours.builder(), 1).rendezvous(&address);
    assert_mentions(&within(guest().secret("guess").join()).await.unwrap_err().to_string(), &["different secrets"]);
    assert_eq!(within(guest().join()).await.unwrap().size(), 2);
    within(host).await.unwrap().unwrap();
}

#[tokio::test]
async fn a_rank_with_tls_never_settles_for_less() {
    let (papers, expired) =
        (Papers::new(), Papers::issue("allhands", |it| it.not_after = rcgen::date_time_ymd(2001, 1, 1)));
    for (rank_0, guest, word) in [
        (Builder::new(), papers.builder(), "only one of the two ends uses TLS"),
        (papers.one_sided(), papers.builder(), "no certificates"),
        (expired.builder(), expired.builder(), "expired"),
    ] {
        assert_refused(&host(rank_0).0, guest, &[word]).await;
    }
}

#[tokio::test]
async fn unfit_settings_are_named_and_no_key_is_shown() {
    let (papers, other) = (Papers::new(), Papers::new());
    let key = fs::read_to_string(papers.path("key")).unwrap();
    for (builder, words) in [
        (Builder::new().tls_ca(papers.path("ca")), &["ALLHANDS_TLS_CERT, ALLHANDS_TLS_KEY"][..]),
        (Builder::new().tls_name("job"), &["partly", "ALLHANDS_TLS_CA"]),
        (papers.builder().tls_ca(papers.path("absent")), &["ALLHANDS_TLS_CA", "No such file"]),
        (papers.builder().tls_cert(papers.path("key")), &["ALLHANDS_TLS_CERT", "no certificates"]),
        (papers.builder().tls_key(papers.path("cert")), &["ALLHANDS_TLS_KEY", "no unencrypted private key"]),
        (papers.builder().tls_key(other.path("key")), &["not a certificate and its key"]),
        (papers.builder().tls_key(&key), &["ALLHANDS_TLS_KEY", "cannot be read"]),
        (papers.builder().encryption(false), &["ALLHANDS_ENCRYPTION", "certificates"]),
        (papers.builder().tls_name("a b"), &["ALLHANDS_TLS_NAME is `a b`"]),
    ] {
        let error = within(builder.clone().local(2)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
        assert_mentions(&error.to_string(), words);
        assert!(!format!("{builder:?} {error:?}").contains(key.lines().nth(1).unwrap()));
    }
}

/// Passes on what comes until it ends, and returns a copy.
async fn relay(mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> Vec<u8> {
    let (mut seen, mut passed) = (Vec::new(), 0);
    while from.read_buf(&mut seen).await.is_ok_and(|read| read > 0) && to.write_all(&seen[passed..]).await.is_ok() {
        passed = seen.len();
    }
    _ = to.shutdown().await;
    seen
}

/// All that passes between two ranks at their rendezvous.
async fn overheard(builder: Builder) -> Vec<u8> {
    let (address, host) = host(builder.clone());
    let middle = tokio::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let guest = tokio::spawn(one_of_two(builder, 1).rendezvous(middle.local_addr().unwrap().to_string()).join());
    let (mut near, mut far) = (middle.accept().await.unwrap().0, TcpStream::connect(address).await.unwrap());
    let ((from_guest, to_guest), (from_host, to_host)) = (near.split(), far.split());
    let (up, down) = tokio::join!(relay(from_guest, to_host), relay(from_host, to_guest));
    let (host, guest) = try_join(host, guest).await.unwrap();
    assert_eq!((host.unwrap().rank(), guest.unwrap().rank()), (0, 1));
    [up, down].concat()
}

#[tokio::test]
async fn certificates_encrypt_on_loopback_too() {
    let papers = Papers::issue("job.example", |_| {});
    for (builder, is_legible) in [(Builder::new(), true), (papers.builder().tls_name("job.example"), false)] {
        assert_eq!(String::from_utf8_lossy(&within(overheard(builder)).await).contains("127.0.0.1:"), is_legible);
    }
}

#[test]
fn the_variables_name_files_that_may_have_windows_line_endings() {
    let papers = Papers::new();
    let directory = papers.0.path().display();
    let log = script::run(&format!(
        "sed -i 's/$/\\r/' {directory}/*
        export ALLHANDS_TLS_CA={directory}/ca ALLHANDS_TLS_CERT={directory}/cert ALLHANDS_TLS_KEY={directory}/key
        ALLHANDS_TLS_NAME=' AllHands ' ALLHANDS_TRANSPORTS=tcp allhands run -n 3 -- rank ALLHANDS_RANK"
    ));
    log.assert_jobs(1, 3, "allhands");
    assert_eq!(log.count(&["joining", "tls=true"]), 3);
}

#[tokio::test]
async fn pem_files_may_have_byte_order_marks_and_be_in_utf_16() {
    let (ours, theirs) = (Papers::new(), Papers::new());
    let marked = |papers: &Papers, file| format!("\u{feff}{}", fs::read_to_string(papers.path(file)).unwrap());
    // As from `cat`, which leaves a mark in the middle. Each rank needs the other's authority.
    let bundle = marked(&ours, "ca") + &marked(&theirs, "ca");
    for file in ["ca", "cert", "key"] {
        let text = |papers| if file == "ca" { bundle.clone() } else { marked(papers, file) };
        fs::write(ours.path(file), text(&ours)).unwrap();
        fs::write(theirs.path(file), Vec::from_iter(text(&theirs).encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    }
    let (address, host) = host(ours.builder());
    let guest = one_of_two(theirs.builder(), 1).rendezvous(address).join();
    let (host, guest) = within(try_join(async { host.await.unwrap() }, guest)).await.unwrap();
    assert_eq!((host.rank(), guest.rank()), (0, 1));
}

const ALL: [&str; 3] = ["ca", "cert", "key"];

/// Whether rank 0 gets through TLS with a caller that has these papers. It then turns the caller away for its secret.
async fn accepts(address: &str, papers: &Papers) -> bool {
    let error = within(one_of_two(papers.builder(), 1).secret("guess").rendezvous(address).join()).await.unwrap_err();
    let has_passed = error.to_string().contains("different secrets");
    assert!(has_passed || error.to_string().contains("TLS failed"), "{error}");
    has_passed
}

#[tokio::test]
async fn renewed_files_are_used_once_they_are_all_whole() {
    let (live, old, new) = (Papers::new(), Papers::new(), Papers::new());
    live.renew(&old, &ALL);
    let (address, _host) = host(live.builder());
    let takes = async || [accepts(&address, &old).await, accepts(&address, &new).await];
    assert_eq!(takes().await, [true, false]);

    let cert = fs::read(new.path("cert")).unwrap();
    let steps: [&dyn Fn(); 5] = [
        &|| fs::remove_file(live.path("cert")).unwrap(),
        &|| fs::write(live.path("cert"), "").unwrap(),
        &|| fs::write(live.path("cert"), &cert[..cert.len() / 2]).unwrap(),
        &|| live.renew(&new, &["cert"]),
        &|| live.renew(&new, &["key"]),
    ];
    for (index, step) in steps.into_iter().enumerate() {
        step();
        assert_eq!(takes().await, [true, false], "after step {index}");
    }
    live.renew(&new, &["ca"]);
    assert_eq!(takes().await, [false, true]);
    fs::remove_file(live.path("key")).unwrap();
    assert_eq!(takes().await, [false, true]);
}

#[tokio::test]
async fn a_running_job_opens_links_with_renewed_files() {
    let (live, old, new) = (Papers::new(), Papers::new(), Papers::new());
    live.renew(&old, &ALL);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let address = listener.local_addr().unwrap();
    let rank = |rank| one_of_two(live.builder(), rank).size(6).rendezvous(address.to_string());
    let first = rank(0).listener(listener).port(address.port());
    let job = within(try_join_all([first].into_iter().chain((1..6).map(rank)).map(Builder::join))).await.unwrap();
    assert!(job[0].links().iter().all(|link| link.peer != 3));

    live.renew(&new, &ALL);
    // Only a rank that shows the new certificate, and that takes it, gets along with rank 0 from now on.
    let takes = async |papers| accepts(&address.to_string(), papers).await;
    assert_eq!([takes(&old).await, takes(&new).await], [false, true]);
    let (_, message) = within(try_join(job[3].send(0, 0, vec![7u8]), job[0].recv(3, 0))).await.unwrap();
    assert_eq!(*message.data, [7]);
    within(try_join_all(job.iter().map(Communicator::shutdown))).await.unwrap();
}
