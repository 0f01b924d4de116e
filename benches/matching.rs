//! What a match costs beside other waiting receives and messages. It should not depend on their number.

#![allow(missing_docs, reason = "criterion's macros make a public function")]

use std::hint::black_box;

use allhands::Any;
use criterion::{BenchmarkId, Criterion, criterion_group, criterion_main};
use futures::executor::block_on;

fn matching(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("send to self and receive");
    for bystanders in [0, 100, 10_000] {
        let world = block_on(allhands::Builder::new().local(1)).unwrap().remove(0);
        let _receives: Vec<_> = (1..=bystanders).map(|tag| world.recv(0, tag)).collect();
        let _messages: Vec<_> = (1..=bystanders).map(|tag| world.send(0, bystanders + tag, tag)).collect();
        group.bench_function(BenchmarkId::new("receive first", bystanders), |bencher| {
            bencher.iter(|| {
                let (receive, send) = (world.recv(0, 0), world.send(0, 0, 7u64));
                black_box(block_on(async { send.await.and(receive.await) }).unwrap())
            });
        });
        group.bench_function(BenchmarkId::new("message first, from any rank", bystanders), |bencher| {
            bencher.iter(|| {
                let (send, receive) = (world.send(0, 0, 7u64), world.recv(Any, 0));
                black_box(block_on(async { send.await.and(receive.await) }).unwrap())
            });
        });
    }
}

criterion_group!(benches, matching);
criterion_main!(benches);
