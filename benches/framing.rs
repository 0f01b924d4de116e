//! What a frame costs on each link: its header, its way through the link, and its match. One thread drives both ends.

#![allow(missing_docs, reason = "criterion's macros make a public function")]

use std::mem;

use allhands::{Builder, Data};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use futures::{executor::block_on, future::try_join};

fn framing(criterion: &mut Criterion) {
    for backend in ["shm", "tcp"] {
        let mut group = criterion.benchmark_group(format!("frames on {backend}"));
        // The last is split into a thousand fragments.
        for (len, max_msg_size) in [(8, 4096), (1024, 4096), (1 << 20, 1024)] {
            let job =
                block_on(Builder::new().transports([backend]).cma(false).max_msg_size(max_msg_size).local(2)).unwrap();
            let (source, mut target) = (Data::from(vec![1u8; len]), vec![0u8; len]);
            group.throughput(Throughput::Elements(len.div_ceil(max_msg_size) as u64));
            group.bench_function(BenchmarkId::from_parameter(len), |bencher| {
                bencher.iter(|| {
                    let receive = job[1].recv_into(0, 0, mem::take(&mut target));
                    ((), (target, _)) = block_on(try_join(job[0].send(1, 0, &source), receive)).unwrap();
                });
            });
        }
    }
}

criterion_group!(benches, framing);
criterion_main!(benches);
