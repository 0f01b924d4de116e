//! Memory that is sent again and again moves onto huge pages, and keeps its bytes.

use std::fs;

use allhands::Data;

use crate::{MIB_OF_WORDS, assert_words, job::Job, words};

/// More than a huge page can cost.
const SENDS: usize = 270;
const LEN: usize = 8 * MIB_OF_WORDS;

fn huge_mebibytes() -> usize {
    let totals = fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = totals.lines().find_map(|line| line.strip_prefix("AnonHugePages:")).unwrap();
    line.split_whitespace().next().unwrap().parse::<usize>().unwrap() >> 10
}

#[test]
#[ignore = "needs Linux 6.1, cross-memory attach, and transparent huge pages that are not `never`"]
fn a_buffer_that_is_sent_often_gets_huge_pages_and_an_untouched_one_takes_no_memory() {
    for backend in ["shm", "tcp"] {
        Job::of(2).over(backend).run(async |world| {
            if world.rank() == 1 {
                let mut target = vec![1u64; LEN];
                for _ in 0..2 * SENDS {
                    target = world.recv_into(0, 0, target).await.unwrap().0;
                }
                return assert_words(&target, 0, 0, LEN);
            }
            let send_often = async |data: Data<u64>| {
                for _ in 0..SENDS {
                    world.send(1, 0, &data).await.unwrap();
                }
                (huge_mebibytes(), data)
            };
            let before = huge_mebibytes();
            let (after_zeros, _zeros) = send_often(vec![0; LEN].into()).await;
            // Under `always`, the kernel may give one to some other memory meanwhile.
            assert!(after_zeros <= before + 2, "from {before} to {after_zeros} MiB");
            let (after, data) = send_often(words(0, 0, LEN).into()).await;
            assert!(after >= after_zeros + 4, "from {after_zeros} to {after} MiB");
            assert_words(&data, 0, 0, LEN);
        });
    }
}
