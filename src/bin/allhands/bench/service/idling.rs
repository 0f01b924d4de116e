//! What a rank takes from the rest of its service: the CPU while it waits, and its runtime's thread while it works.

use std::{
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use allhands::Communicator;
use rustix::time::{ClockId, clock_gettime};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::{Result, Row, TURNS, worst};

const PAUSE: Duration = Duration::from_millis(1);
const MESSAGES: usize = 100;
/// Within a link's credit, so that none has to wait.
const SMALL_SENDS: usize = 10_000;
const TAG: u64 = 0;

pub async fn rows(world: &Communicator, bulk: usize) -> Result<Vec<Row>> {
    let (mut cpu, mut holds, bytes) = ([[0.0; 2]; TURNS], [[0.0; 2]; TURNS], vec![1; bulk / 16]);
    let mut socket = connect_within_rank(world).await?;
    for (cpu, holds) in cpu.iter_mut().zip(&mut holds) {
        *cpu = [cpu_with_socket(world, &mut socket).await?, cpu_with_messages(world).await?];
        *holds = [hold_in_sends(world).await?, hold_in_stream(world, &bytes).await?];
    }
    Ok(vec![
        Row::median_of("CPU at a message each ms: allhands instead of a socket", "%", cpu),
        Row::median_of("longest hold of the thread: write_all instead of sends", "µs", holds),
    ])
}

/// Both ends are on rank 1, so that the ranks may be on different hosts.
async fn connect_within_rank(world: &Communicator) -> Result<Option<(std::net::TcpStream, TcpStream)>> {
    if world.rank() == 0 {
        return Ok(None);
    }
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let near = std::net::TcpStream::connect(listener.local_addr()?)?;
    near.set_nodelay(true)?;
    Ok(Some((near, listener.accept().await?.0)))
}

fn cpu_time(clock: ClockId) -> Duration {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default()
}

/// The percent of a core that `clock` counts during `work`.
async fn cpu_during(clock: ClockId, work: impl Future<Output = Result<()>>) -> Result<f64> {
    let (start, before) = (Instant::now(), cpu_time(clock));
    work.await?;
    Ok(100.0 * (cpu_time(clock) - before).div_duration_f64(start.elapsed()))
}

async fn cpu_with_socket(world: &Communicator, ends: &mut Option<(std::net::TcpStream, TcpStream)>) -> Result<f64> {
    let Some((near, far)) = ends else { return worst(world, 0.0).await };
    let mut near = near.try_clone()?;
    let write = move |_| {
        std::thread::sleep(PAUSE);
        std::io::Write::write_all(&mut near, &[0; 8])
    };
    let writer = std::thread::spawn(move || (0..MESSAGES).try_for_each(write));
    let read = async {
        for _ in 0..MESSAGES {
            far.read_u64().await?;
        }
        Ok(())
    };
    let percent = cpu_during(ClockId::ThreadCPUTime, read).await?;
    writer.join().map_err(|_| "the socket's writer panicked")??;
    worst(world, percent).await
}

async fn cpu_with_messages(world: &Communicator) -> Result<f64> {
    let exchange = async |messages| {
        for _ in 0..messages {
            if world.rank() == 0 {
                std::thread::sleep(PAUSE);
                world.send(1, TAG, 0u64).await?;
            } else {
                world.recv_into(0, TAG, [0u64]).await?;
            }
        }
        Ok(())
    };
    // The figure is of a rank that has got used to the rate.
    exchange(MESSAGES / 10).await?;
    let percent = cpu_during(ClockId::ProcessCPUTime, exchange(MESSAGES)).await?;
    worst(world, if world.rank() == 1 { percent } else { 0.0 }).await
}

/// The most µs of CPU that pass during `work`, on either rank, before the runtime sees to its timers and sockets again.
/// Time in which the thread is preempted is not its doing.
async fn longest_hold(world: &Communicator, work: impl Future<Output = Result<()>>) -> Result<f64> {
    let is_over = Arc::new(AtomicBool::new(false));
    let watch = |is_over: Arc<AtomicBool>| async move {
        let (mut last, mut longest) = (cpu_time(ClockId::ThreadCPUTime), Duration::ZERO);
        while !is_over.load(Ordering::Relaxed) {
            // This ends only once the runtime has seen to them.
            tokio::task::yield_now().await;
            let now = cpu_time(ClockId::ThreadCPUTime);
            (last, longest) = (now, longest.max(now - last));
        }
        longest
    };
    let watcher = tokio::spawn(watch(is_over.clone()));
    tokio::task::yield_now().await;
    work.await?;
    is_over.store(true, Ordering::Relaxed);
    worst(world, watcher.await?.as_secs_f64() * 1e6).await
}

async fn hold_in_sends(world: &Communicator) -> Result<f64> {
    let exchange = async {
        for _ in 0..SMALL_SENDS {
            match world.rank() {
                0 => world.send(1, TAG, 0u64).await?,
                _ => drop(world.recv_into(0, TAG, [0u64]).await?),
            }
        }
        Ok(())
    };
    longest_hold(world, exchange).await
}

async fn hold_in_stream(world: &Communicator, bytes: &[u8]) -> Result<f64> {
    let transfer = async {
        if world.rank() == 1 {
            return Ok(tokio::io::copy_buf(&mut world.reader(0, TAG), &mut tokio::io::sink()).await.map(drop)?);
        }
        let mut writer = world.writer(1, TAG);
        writer.write_all(bytes).await?;
        Ok(writer.shutdown().await?)
    };
    longest_hold(world, transfer).await
}
