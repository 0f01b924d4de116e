//! How fast a layout of every other block is packed and unpacked, beside a plain loop over its blocks.

#![allow(missing_docs, reason = "criterion's macros make a public function")]

use std::{hint::black_box, mem};

use allhands::{Data, Layout};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use futures::{executor::block_on, future::try_join};

const PACKED: usize = 256 << 10;

fn packing(criterion: &mut Criterion) {
    let world = block_on(allhands::local(1)).unwrap().remove(0);
    let (mut packed, mut spread, source) =
        (vec![1u8; PACKED], vec![1u8; 2 * PACKED], Data::from(vec![1u8; 2 * PACKED]));
    let mut group = criterion.benchmark_group("every other block");
    group.throughput(Throughput::Bytes(PACKED as u64));
    for block in [1, 8, 64, 4096] {
        let layout = Layout::vector(0, PACKED / block, block, 2 * block).unwrap();
        group.bench_function(BenchmarkId::new("pack, by a send to self", block), |bencher| {
            bencher.iter(|| {
                let receive = world.recv_into(0, 0, mem::take(&mut packed));
                ((), (packed, _)) = block_on(try_join(world.send(0, 0, layout.over(&source)), receive)).unwrap();
            });
        });
        group.bench_function(BenchmarkId::new("unpack", block), |bencher| {
            bencher.iter(|| layout.unpack(&packed, black_box(&mut spread)).unwrap());
        });
        group.bench_function(BenchmarkId::new("unpack, by a plain loop", block), |bencher| {
            bencher.iter(|| {
                for (to, from) in black_box(&mut spread).chunks_mut(2 * block).zip(packed.chunks(block)) {
                    to[..block].copy_from_slice(from);
                }
            });
        });
    }
}

criterion_group!(benches, packing);
criterion_main!(benches);
