//! The speed of `auto` over that of `off`, for text and noise, on loopback and on a network of 1 Gbit/s.
//!
//! The two ranks are threads, each in a network namespace of its own. That needs root and iproute2.

use std::{
    process::Command,
    sync::{Barrier, OnceLock},
    thread,
    time::{Duration, Instant},
};

use allhands::{Builder, Communicator, Compression, Rank};
use futures::executor::block_on;
use rustix::thread::{Pid, UnshareFlags, gettid, unshare_unsafe};

const ROUNDS: usize = 5;
const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Network {
    Loopback,
    /// A virtual cable at its own speed, on which `auto` has to find out that it is fast.
    Unshaped,
    Gigabit,
}

/// Log records, which zstd shrinks to about a fifth.
fn text(len: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(1);
    let record = |id: u64| {
        let (user, path) = (random.u32(..100_000), random.choice(["cart", "search", "login", "items"]).unwrap());
        let (status, millis) = (random.choice([200, 200, 200, 404, 500]).unwrap(), random.f32() * 100.0);
        format!(r#"{{"id":{id},"user":"u{user}","path":"/api/v2/{path}","status":{status},"millis":{millis:.2}}}"#)
    };
    (0..).map(record).flat_map(|record| record.into_bytes().into_iter().chain(*b"\n")).take(len).collect()
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn run(command: &str) {
    let mut words = command.split(' ');
    assert!(Command::new(words.next().unwrap()).args(words).status().unwrap().success(), "`{command}` failed");
}

/// Moves this thread to a host of its own, with a cable to the other's.
fn enter_host(rank: Rank, network: Network, other_thread: &OnceLock<Pid>, both: &Barrier) {
    // SAFETY: a network namespace of its own changes nothing about the thread's memory or descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("making a network namespace needs root");
    match rank {
        0 => run(&format!("ip link add eth0 type veth peer name eth0 netns {}", other_thread.wait().as_raw_pid())),
        _ => other_thread.set(gettid()).unwrap(),
    }
    both.wait();
    run(&format!("ip address add 10.0.0.{}/24 dev eth0", rank + 1));
    run("ip link set eth0 up");
    if network == Network::Gigabit {
        run("tc qdisc add dev eth0 root tbf rate 1gbit burst 256kb latency 50ms");
    }
    both.wait();
}

fn builder(compression: Compression) -> Builder {
    Builder::new().transports(["tcp"]).compression(compression)
}

/// How long rank 0 takes to get `total` bytes to rank 1 in a new job, in messages of `len`. Learning is included.
async fn transfer(world: &Communicator, data: &allhands::Data, len: usize, total: usize) -> allhands::Result<Duration> {
    let mut target = vec![1u8; len];
    world.barrier().await?;
    let start = Instant::now();
    for at in (0..total).step_by(len).map(|at| at % data.len()) {
        match world.rank() {
            0 => world.send(1, 0, data.slice(at..at + len)).await?,
            _ => target = world.recv_into(0, 0, target).await?.0,
        }
    }
    world.barrier().await?;
    let time = start.elapsed();
    assert!(world.rank() == 0 || target == data[data.len() - len..], "the last message is wrong");
    world.shutdown().await.map(|()| time)
}

fn measure(network: Network, compression: Compression, data: &allhands::Data, len: usize, total: usize) -> Duration {
    let local = (network == Network::Loopback).then(|| block_on(builder(compression).local(2)).unwrap());
    let (other_thread, both) = (OnceLock::new(), Barrier::new(2));
    let rank_main = |rank: Rank| {
        let world = local.as_ref().map_or_else(
            || {
                enter_host(rank, network, &other_thread, &both);
                let builder = builder(compression).rank(rank).size(2).rendezvous("10.0.0.1:7400").no_secret(true);
                block_on(builder.join()).unwrap()
            },
            |job| job[rank].clone(),
        );
        block_on(transfer(&world, data, len, total)).unwrap()
    };
    thread::scope(|scope| {
        [0, 1].map(|rank| scope.spawn(move || rank_main(rank))).map(|thread| thread.join().unwrap())[0]
    })
}

fn main() {
    println!("{:<10}{:<7}{:>10}{:>11}{:>11}{:>10}", "network", "data", "message", "off MB/s", "auto MB/s", "speed-up");
    let contents = [("text", text(64 * MIB).into()), ("noise", noise(64 * MIB).into())];
    for (name, network, total) in [
        ("1 Gbit/s", Network::Gigabit, 128 * MIB),
        ("unshaped", Network::Unshaped, 1024 * MIB),
        ("loopback", Network::Loopback, 1024 * MIB),
    ] {
        for ((kind, data), len) in contents.iter().flat_map(|content| [64 * KIB, 64 * MIB].map(|len| (content, len))) {
            // The two take turns, so that they meet the same noise.
            let round = |_| [Compression::Off, Compression::Auto].map(|mode| measure(network, mode, data, len, total));
            let rounds: Vec<_> =
                (0..if network == Network::Gigabit { ROUNDS } else { 3 * ROUNDS }).map(round).collect();
            let [off, auto] = [0, 1].map(|mode| {
                let mut times: Vec<_> = rounds.iter().map(|round| round[mode]).collect();
                times.sort();
                total as f64 / times[times.len() / 2].as_secs_f64() / 1e6
            });
            println!("{name:<10}{kind:<7}{:>6} KiB{off:>11.0}{auto:>11.0}{:>9.2}x", len / KIB, auto / off);
        }
    }
}
