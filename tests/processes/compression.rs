//! Compression between processes: with different settings and builds, at great size, and on a slow network.

use std::{env, time::Duration};

use allhands::{Builder, Compression};

use crate::{
    ALLHANDS, DEADLINE, MIB, Process, assert_contains, command,
    hosts::{Network, on_hosts},
    job::{Job, rank},
};

#[test]
fn each_rank_compresses_by_its_own_setting_unless_the_other_is_off() {
    use Compression::{Auto, Level, Off};
    for (settings, rank_0_compresses) in [([Level(3), Auto], true), ([Level(3), Off], false)] {
        Job::of(2).over("tcp").run_unjoined(async || {
            let world = Builder::from_env().unwrap().compression(settings[rank()]).join().await.unwrap();
            let other = 1 - rank();
            assert!(world.sendrecv(other, other, 0, vec![rank() as u8; MIB]).await.unwrap() == vec![other as u8; MIB]);
            let due = if rank() == 1 && rank_0_compresses { MIB } else { 0 };
            assert_eq!(world.links()[0].decompressed, due as u64);
            world.shutdown().await.unwrap();
        });
    }
}

#[test]
#[ignore = "needs 5 GiB of memory"]
fn five_gibibytes_of_zeros_arrive_whole_in_a_thousandth_of_their_size() {
    const LEN: usize = 5 << 30;
    Job::of(2).over("tcp").with("ALLHANDS_COMPRESSION", 1).on_huge_pages().deadline(Duration::from_secs(600)).run(
        async |world| {
            if world.rank() == 0 {
                return world.send(1, 0, vec![0u8; LEN]).await.unwrap();
            }
            let (bytes, _) = world.recv_into(0, 0, vec![1u8; LEN]).await.unwrap();
            assert!(bytes.chunks(4096).all(|page| page == [0; 4096]));
            let link = &world.links()[0];
            assert!(link.decompressed == LEN as u64 && link.compressed < link.decompressed / 1000, "{link:?}");
        },
    );
}

#[test]
#[ignore = "needs root and iproute2, to make network namespaces"]
fn on_a_slow_network_text_is_compressed_unasked_and_noise_is_not() {
    const LEN: usize = 24 * MIB;
    on_hosts(Network { hosts: &[0, 1], rate: Some("100mbit") }, async |world| {
        let text = Vec::from_iter((0u64..).flat_map(|id| format!("{{\"id\":{id}}}\n").into_bytes()).take(LEN));
        let mut noise = vec![0; LEN / 4];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        for (from, message, due) in [(0, &text, LEN / 2..LEN), (1, &noise, 0..1)] {
            if world.rank() == from {
                world.send(1 - from, 0, message).await.unwrap();
            } else {
                assert!(world.recv(from, 0).await.unwrap().data == *message);
                assert!(due.contains(&(world.links()[0].decompressed as usize)), "{:?}", world.links());
            }
        }
    });
}

#[test]
#[ignore = "needs LEAN_ALLHANDS, the path of the program as built with `--no-default-features --features cli`"]
fn ranks_built_with_and_without_zstd_work_together() {
    let lean = env::var_os("LEAN_ALLHANDS").expect("LEAN_ALLHANDS must name a build of the program without zstd");

    // The benchmark checks what it receives. Rank 1 is the lean one.
    let script = r#"[ $ALLHANDS_RANK = 1 ] && exec "$1" bench "$2"; ALLHANDS_COMPRESSION=3 exec "$0" bench "$2""#;
    let mut job = command(ALLHANDS);
    job.args(["run", "-n", "3", "--no-bind", "--", "sh", "-c", script, ALLHANDS]).arg(&lean).arg("allgather:300000");
    assert_contains(
        &Process::start(job.env("ALLHANDS_TRANSPORTS", "tcp")).finish(DEADLINE).with_status(0).stdout,
        "allgather",
    );

    for (variable, value, remedy) in [("COMPRESSION", "3", "--features zstd"), ("TRANSPORTS", "ofi", "--features ofi")]
    {
        let mut alone = command(&lean);
        alone.args(["bench", "barrier"]).env("ALLHANDS_SIZE", "1").env(format!("ALLHANDS_{variable}"), value);
        assert_contains(&Process::start(&mut alone).finish(DEADLINE).stderr, remedy);
    }
}
