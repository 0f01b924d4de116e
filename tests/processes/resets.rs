//! Connections are reset, dropped and lost with their proxy, and no operation notices.

use std::{
    collections::BTreeMap,
    fs,
    os::fd::BorrowedFd,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use allhands::{Builder, Communicator, Data, ErrorKind::PeerFailed, Rank, Window, op};
use futures::{StreamExt, future::join};
use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    DEADLINE, MIB, MIB_OF_WORDS, Process,
    allocations::{UNTIL_LINKS_REST, heap_in_use},
    assert_blames, assert_contains, assert_words, command,
    hosts::{Network, bytes_into_host, enter_host, run},
    job::{Job, kill, mark, meet, rank, wait_for_end, wait_for_first_bytes, wait_for_mark},
    within, words,
};

/// A connection is replaced after a second of silence.
const TIMEOUT: Duration = Duration::from_secs(4);

fn job(size: usize) -> Job {
    Job::of(size).over("tcp").with("ALLHANDS_PEER_TIMEOUT", humantime::format_duration(TIMEOUT))
}

fn builder_on(network: Network) -> Builder {
    enter_host(network);
    Builder::from_env().unwrap().rendezvous("10.0.0.1:7400")
}

async fn join_on(hosts: &'static [Rank]) -> Communicator {
    builder_on(Network { hosts, rate: None }).join().await.unwrap()
}

/// Copies of this process's TCP sockets that are connected.
fn connections() -> Vec<Socket> {
    let numbers = fs::read_dir("/proc/self/fd").unwrap().filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    // SAFETY: the number is only duplicated, which fails or gives whatever is open under it by then.
    let copy = |number| unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok().map(Socket::from);
    let with_ends = |it: Socket| Some(([it.local_addr().ok()?.as_socket()?, it.peer_addr().ok()?.as_socket()?], it));
    // A copy may take a number that was listed and has been closed since, and so be copied again.
    BTreeMap::from_iter(Vec::from_iter(numbers).into_iter().filter_map(copy).filter_map(with_ends))
        .into_values()
        .collect()
}

/// Both ends find it reset, and what was on its way is lost.
fn reset(connection: &Socket) -> bool {
    rustix::net::connect_unspec(connection).is_ok()
}

fn reconnections(world: &Communicator) -> u64 {
    world.links().iter().map(|link| link.reconnections).sum()
}

/// One of each kind of operation, with every byte checked. Each rank adds 1 to the next rank's counter.
async fn take_step(world: &Communicator, window: &Window<u64>, step: usize) {
    let (rank, size) = (world.rank(), world.size());
    let stride = 1 + step % (size - 1);
    let (next, previous) = ((rank + stride) % size, (rank + size - stride) % size);
    let len = [1, 1000, 12_000, 40_000, 140_000][step % 5];
    let part = || words(rank, step, len);

    // Now and then one is long enough to be spread over several connections.
    let other_len = if step % 7 == 3 { 4 * MIB_OF_WORDS } else { 2 };
    let sends = [world.send(next, 0, part()), world.send(next, 0, words(rank, step + 1, other_len))];
    assert_words(&world.recv_as(previous, 0).await.unwrap().data, previous, step, len);
    assert_words(&world.recv_as(previous, 0).await.unwrap().data, previous, step + 1, other_len);
    futures::future::try_join_all(sends).await.unwrap();

    let parts = world.allgather(words(rank, step, len / size)).await.unwrap();
    parts.iter().enumerate().for_each(|(from, part)| assert_words(part, from, step, len / size));

    assert_eq!(window.fetch_add((rank + 1) % size, 0, 1).await.unwrap(), step as u64, "an atomic is applied once");
    window.put((rank + 1) % size, 1, part()).await.unwrap();
    assert_words(&window.get((rank + 1) % size, 1, len).await.unwrap(), rank, step, len);

    let (mut writer, mut reader, mut found) = (world.writer(next, 1), world.reader(previous, 1), Vec::new());
    let bytes = Data::from(part()).into_bytes();
    let write = async { writer.write_all(&bytes).await.and(writer.shutdown().await) };
    futures::try_join!(write, reader.read_to_end(&mut found)).unwrap();
    assert_words(&Data::from(found).cast().unwrap(), previous, step, len);

    let echo = world.requests::<u64>(2).take(1).for_each(async |(request, answer)| answer.reply(request.data));
    assert_words(&join(echo, world.request(next, 2, part())).await.1.unwrap(), rank, step, len);
}

/// Takes steps until `is_done` holds on every rank, and then one more.
async fn work_until(world: &Communicator, is_done: impl Fn() -> bool) {
    let (window, mut step) = (world.window::<u64>(140_001).await.unwrap(), 0);
    loop {
        let all_are_done = world.allreduce([u8::from(is_done())], op::Min).await.unwrap() == [1];
        take_step(world, &window, step).await;
        step += 1;
        if all_are_done {
            return world.barrier().await.unwrap();
        }
    }
}

/// Keeps the job at work while `trouble` runs on a thread of its own.
async fn work_during(world: &Communicator, trouble: impl FnOnce() + Send + 'static) {
    let trouble = thread::spawn(trouble);
    work_until(world, || trouble.is_finished()).await;
    trouble.join().unwrap();
}

/// Each rank resets `count` of its connections, those that are being set up included.
async fn work_through_resets(world: &Communicator, count: u64) {
    static IS_AT_WORK: AtomicBool = AtomicBool::new(false);
    static RESETS: AtomicU64 = AtomicU64::new(0);
    RESETS.store(0, Relaxed);
    IS_AT_WORK.store(true, Relaxed);
    let resetting = thread::spawn(move || {
        while IS_AT_WORK.load(Relaxed) && RESETS.load(Relaxed) < count {
            RESETS.fetch_add(fastrand::choice(&connections()).is_some_and(reset).into(), Relaxed);
            thread::sleep(Duration::from_millis(fastrand::u64(..16)));
        }
    });
    work_until(world, || RESETS.load(Relaxed) >= count).await;
    IS_AT_WORK.store(false, Relaxed);
    resetting.join().unwrap();
}

#[test]
fn nobody_notices_resets_on_one_host_and_links_count_them() {
    Job::of(6).over("tcp").run(async |world| {
        work_through_resets(world, 60).await;
        assert!(reconnections(world) > 0);
    });
}

#[test]
fn traffic_flows_again_after_a_single_reset_without_waiting_for_any_timer() {
    // A tick is a quarter of a second, and the quiet time a quarter of an hour.
    Job::of(2).over("tcp").with("ALLHANDS_PEER_TIMEOUT", "1h").run(async |world| {
        let mut longest = Duration::ZERO;
        for round in 0..20 {
            world.barrier().await.unwrap();
            let began = Instant::now();
            if rank() == round % 2 {
                assert!(connections().iter().filter(|connection| reset(connection)).count() > 0);
            }
            assert_words(
                &world.sendrecv(1 - rank(), 1 - rank(), 0, words(rank(), 0, 3)).await.unwrap(),
                1 - rank(),
                0,
                3,
            );
            longest = longest.max(began.elapsed());
        }
        eprintln!("the longest exchange across a reset took {longest:.1?}");
        assert_eq!(reconnections(world), 20);
    });
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn eight_ranks_go_through_ten_thousand_resets_with_flat_memory_and_descriptors() {
    const HOSTS: [Rank; 8] = [0, 0, 2, 2, 4, 4, 6, 6];
    Job::of(8).over("tcp").deadline(3 * DEADLINE).run_unjoined(async || {
        let world = join_on(&HOSTS).await;
        let count = |name| fs::read_dir(format!("/proc/self/{name}")).unwrap().count();
        let unconnected = count("fd") - connections().len();
        let mut heaps = Vec::new();
        for resets in [250, 1000] {
            work_through_resets(&world, resets).await;
            // One to the rank of this host, and at most six to each other.
            let is_tidy = || connections().len() <= 1 + 6 * 6 && count("fd") <= unconnected + connections().len();
            assert!(within(DEADLINE, is_tidy), "{} descriptors", count("fd"));
            thread::sleep(UNTIL_LINKS_REST);
            heaps.push(heap_in_use());
            meet(&format!("counted {resets}"));
        }
        eprintln!("{} reconnections; MiB of heap after a fifth and at the end: {heaps:.1?}", reconnections(&world));
        assert!(heaps[1] - heaps[0] < 4.0);
        world.shutdown().await.unwrap();
    });
}

#[test]
#[ignore = "needs root, iproute2 and 9 GiB of memory"]
fn a_transfer_of_four_gibibytes_goes_on_from_where_it_was() {
    const LEN: usize = 4096 * MIB_OF_WORDS + 1;
    Job::of(2).over("tcp").deadline(3 * DEADLINE).run_unjoined(async || {
        let world = builder_on(Network { hosts: &[0, 1], rate: None }).compression(allhands::Compression::Off);
        let world = world.join().await.unwrap();
        if rank() == 0 {
            world.send(1, 0, words(0, 0, LEN)).await.unwrap();
        } else {
            let receive = world.recv_into(0, 0, vec![0u64; LEN]);
            for gibibytes in 1..4 {
                assert!(within(DEADLINE, || receive.progress().done() >= gibibytes << 30));
                assert!(connections().iter().filter(|connection| reset(connection)).count() > 2);
            }
            assert_words(&receive.await.unwrap().0, 0, 0, LEN);
            assert!(reconnections(&world) >= 3);
            // Starting again from any of those points would add a quarter or more.
            assert!(bytes_into_host() < LEN * 9, "{} bytes came", bytes_into_host());
        }
        world.shutdown().await.unwrap();
    });
}

/// Applies nftables `rules` to what comes into this host, and to what leaves it.
fn raise_firewall(rules: [&[&str]; 2]) {
    let chain = |(hook, rules): (&str, &[&str])| {
        format!("chain {hook} {{ type filter hook {hook} priority 0 ; {} ; }} ;", rules.join(" ; "))
    };
    let chains = String::from_iter(["input", "output"].into_iter().zip(rules).filter(|it| !it.1.is_empty()).map(chain));
    run("nft", &format!("add table inet wall {{ {chains} }}"));
}

fn lower_firewall() {
    run("nft", "delete table inet wall");
}

const RESET_BOTH_WAYS: [&[&str]; 2] = [
    &["iifname eth0 tcp flags & rst == 0 reject with tcp reset"],
    &["oifname eth0 tcp flags & rst == 0 reject with tcp reset"],
];

#[test]
#[ignore = "needs root, iproute2 and nftables, to put a firewall between network namespaces"]
fn nobody_notices_a_firewall_that_resets_or_drops_for_less_than_the_timeout() {
    job(3).run_unjoined(async || {
        let world = join_on(&[0, 1, 2]).await;
        let drop_in: [&[&str]; 2] = [&["iifname eth0 drop"], &[]];
        let drop_out: [&[&str]; 2] = [&[], &["oifname eth0 drop"]];
        for (rules, time) in [(RESET_BOTH_WAYS, TIMEOUT / 8), (drop_in, TIMEOUT / 2), (drop_out, TIMEOUT * 7 / 8)] {
            let (before, is_behind_it) = (reconnections(&world), rank() == 2);
            let trouble = move || {
                raise_firewall(rules);
                thread::sleep(time);
                lower_firewall();
            };
            work_during(&world, move || is_behind_it.then(trouble).unwrap_or(())).await;
            assert!(rules != RESET_BOTH_WAYS || reconnections(&world) > before);
        }
        meet("worked");
        assert_eq!(world.shrink().await.unwrap().size(), 3);
        world.shutdown().await.unwrap();
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables, to put a firewall between network namespaces"]
fn connections_that_a_nat_has_forgotten_are_replaced_whether_busy_or_idle() {
    /// Whatever comes by today's connections is dropped for good.
    fn forget_connections() {
        let port = |address: std::io::Result<socket2::SockAddr>| Some(address.ok()?.as_socket()?.port());
        let rule = |it: &Socket| {
            Some(format!("tcp sport {} tcp dport {} drop", port(it.peer_addr())?, port(it.local_addr())?))
        };
        let rules = Vec::from_iter(connections().iter().filter_map(rule));
        raise_firewall([&Vec::from_iter(rules.iter().map(String::as_str)), &[]]);
    }
    // Ranks 0 and 3 are no neighbours, so their link has no heartbeats while it is idle.
    job(6).run_unjoined(async || {
        let world = join_on(&[0, 1, 1, 1, 1, 1]).await;
        let far = (rank() + 3) % 6;
        let to_far = || world.links().iter().find(|link| link.peer == far).unwrap().reconnections;
        world.sendrecv(far, far, 0, 0u8).await.unwrap();
        meet("linked");
        if rank() == 0 {
            thread::sleep(TIMEOUT / 4);
            forget_connections();
            assert!(within(DEADLINE, || to_far() == 1), "the idle connection is not replaced");
        }
        meet("replaced");
        let (before, is_behind_it) = (reconnections(&world), rank() == 0);
        let trouble = || {
            thread::sleep(TIMEOUT / 8);
            forget_connections();
        };
        work_during(&world, move || is_behind_it.then(trouble).unwrap_or(())).await;
        assert!(rank() != 0 || reconnections(&world) >= before + 5);
        world.shutdown().await.unwrap();
    });
}

#[test]
#[ignore = "needs root, iproute2 and nftables, to put a firewall between network namespaces"]
fn a_firewall_that_resets_for_longer_than_the_timeout_leaves_one_job() {
    job(3).run_unjoined(async || {
        let world = join_on(&[0, 1, 2]).await;
        world.barrier().await.unwrap();
        meet("joined");
        if rank() == 0 {
            raise_firewall(RESET_BOTH_WAYS);
        }
        meet("walled");
        assert_eq!(world.barrier().await.unwrap_err().kind(), PeerFailed);
        match world.shrink().await {
            Ok(survivors) => assert_eq!(survivors.members(), [1, 2]),
            Err(error) => assert_eq!((rank(), error.kind()), (0, PeerFailed), "{error}"),
        }
        world.shutdown().await.unwrap();
    });
}

/// Passes port 7500 of this host's address on to the same port on loopback, as a sidecar does.
fn start_proxy() -> Process {
    let script = include_str!("proxy.py");
    let proxy = Process::start(command("python3").args(["-c", script, &format!("10.0.0.{}", rank() + 1), "7500"]));
    let listens = || fs::read_to_string("/proc/thread-self/net/tcp").unwrap().contains("00000A:1D4C 00000000:0000 0A");
    assert!(within(DEADLINE, listens));
    proxy
}

#[test]
#[ignore = "needs root, iproute2 and Python, to put a proxy between network namespaces"]
fn nobody_notices_a_proxy_that_is_killed_and_restarted() {
    Job::of(2).over("tcp").run_unjoined(async || {
        let builder = builder_on(Network { hosts: &[0, 1], rate: None });
        let mut proxy = Some(start_proxy());
        meet("proxied");
        let behind_proxy = builder.interface("127.0.0.1").advertise([10, 0, 0, rank() as u8 + 1]).port(7500);
        let world = behind_proxy.join().await.unwrap();
        let restarting = thread::spawn(move || {
            for round in 0..2 {
                thread::sleep(Duration::from_millis(300));
                drop(proxy.take());
                meet(&format!("killed {round}"));
                // Longer than it takes to notice a crash, which looks much the same.
                thread::sleep(Duration::from_millis(1200));
                proxy = Some(start_proxy());
            }
            proxy
        });
        work_until(&world, || restarting.is_finished()).await;
        assert!(reconnections(&world) > 0);
        world.shutdown().await.unwrap();
        meet("left");
        drop(restarting.join().unwrap());
    });
}

/// With a timeout of an hour, a crash is noticed by its own signs or not at all.
fn patient(size: usize) -> Job {
    Job::of(size).over("shm,tcp").with("ALLHANDS_PEER_TIMEOUT", "1h")
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn a_crash_on_another_host_is_noticed_at_once_and_counts_until_it_is_declared() {
    patient(2).losing(&[0]).run_unjoined(async || {
        let world = join_on(&[0, 1]).await;
        assert!(within(DEADLINE, || connections().len() == 2), "the link has an idle connection");
        if rank() == 0 {
            return world.recv_into(1, 0, vec![0u8; 1024 * MIB]).await.map(drop).unwrap();
        }
        let send = world.send(0, 0, vec![0u8; 1024 * MIB]);
        wait_for_first_bytes(&send);
        // So that every connection but the idle one has unread bytes, and ends in a reset.
        crate::job::stop(0);
        world.send(0, 1, 0u8).await.unwrap();
        let began = Instant::now();
        kill(0);
        assert_blames(&send.await.unwrap_err(), PeerFailed, 0);
        eprintln!("a crash on another host was noticed after {:.1?}", began.elapsed());
        let error = world.shrink().await.unwrap_err();
        assert_blames(&error, PeerFailed, 0);
        assert_contains(&error.to_string(), "declare_exited");
        world.declare_exited(0);
        assert_eq!(world.shrink().await.unwrap().members(), [1]);
        world.shutdown().await.unwrap();
    });
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn any_number_of_ranks_may_crash_on_a_host_where_one_survives() {
    const VICTIMS: [Rank; 5] = [0, 1, 2, 4, 5];
    for backends in ["shm,tcp", "tcp"] {
        patient(7).over(backends).losing(&VICTIMS).run_unjoined(async || {
            let world = join_on(&[0, 0, 0, 0, 0, 0, 6]).await;
            meet("joined");
            if VICTIMS.contains(&rank()) {
                kill(rank());
            }
            assert_eq!(world.barrier().await.unwrap_err().kind(), PeerFailed);
            VICTIMS.into_iter().for_each(wait_for_end);
            let survivors = world.shrink().await.unwrap();
            assert_eq!(survivors.members(), [3, 6]);
            survivors.barrier().await.unwrap();
            world.shutdown().await.unwrap();
        });
    }
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn bulk_data_opens_connections_of_its_own_and_a_small_message_passes_it() {
    Job::of(2).over("tcp").with("ALLHANDS_COMPRESSION", "off").run_unjoined(async || {
        let world = join_on(&[0, 1]).await;
        world.sendrecv(1 - rank(), 1 - rank(), 0, words(rank(), 0, 1000)).await.unwrap();
        assert!(within(DEADLINE, || connections().len() == 2));
        let ports = |it: &Socket| [it.local_addr(), it.peer_addr()].map(|it| it.unwrap().as_socket().unwrap().port());
        let first = Vec::from_iter(connections().iter().map(ports));
        meet("small");
        for (mebibytes, count) in [(1, 3), (4, 6)] {
            // Connections are asked for only while the data flows, and a loaded machine may take longer to open them.
            while world.allreduce([connections().len()].map(|len| len as u64), op::Min).await.unwrap()[0] < count {
                world.sendrecv(1 - rank(), 1 - rank(), 0, words(rank(), 0, mebibytes * MIB_OF_WORDS)).await.unwrap();
            }
            assert!(within(DEADLINE, || connections().len() as u64 == count));
            meet(&format!("bulk {count}"));
        }
        if rank() == 0 {
            let bulk = world.send(1, 1, words(0, 0, 8 * MIB_OF_WORDS));
            wait_for_mark("stuck", 1);
            world.sendrecv(1, 1, 2, 0u8).await.unwrap();
            bulk.await.unwrap();
        } else {
            let rule = |[ours, theirs]: &[u16; 2]| format!("tcp sport {theirs} tcp dport {ours} accept");
            let rules = Vec::from_iter(first.iter().map(rule).chain(["iifname eth0 drop".into()]));
            raise_firewall([&Vec::from_iter(rules.iter().map(String::as_str)), &[]]);
            let bulk = world.recv_as(0, 1);
            thread::sleep(Duration::from_millis(100));
            mark("stuck");
            world.sendrecv(0, 0, 2, 0u8).await.unwrap();
            assert_eq!(bulk.progress().done(), 0);
            lower_firewall();
            assert_words(&bulk.await.unwrap().data, 0, 0, 8 * MIB_OF_WORDS);
        }
        world.shutdown().await.unwrap();
    });
}
