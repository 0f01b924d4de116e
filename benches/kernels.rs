//! The built-in operators, each beside the plain loop that a program would have without them.
//!
//! The compiler may vectorise a plain loop too, but only for the instruction set of the build. The plain loops leave
//! NaN and the sign of zero to the processor, so they do less. Throughput counts the bytes of one operand.

#![allow(missing_docs, reason = "criterion's macros make a public function")]

use std::hint::black_box;

use allhands::op::{BitXor, Max, Min, Product, Reduce, Sum};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

fn compare<T: Copy>(criterion: &mut Criterion, name: &str, operator: impl Reduce<T>, one: T, f: impl Fn(T, T) -> T) {
    let mut group = criterion.benchmark_group(name);
    // Two elements show the cost of the dispatch. The rest fill a cache line, the level 1 cache, and more than level 2.
    for bytes in [2 * size_of::<T>(), 64, 16 << 10, 4 << 20] {
        let mut left = vec![one; bytes / size_of::<T>()];
        let right = left.clone();
        group.throughput(Throughput::Bytes(bytes as u64));
        group.bench_function(BenchmarkId::new("built in", bytes), |bencher| {
            bencher.iter(|| operator.combine(black_box(&mut left), black_box(&right)));
        });
        group.bench_function(BenchmarkId::new("plain loop", bytes), |bencher| {
            bencher.iter(|| plain_loop(black_box(&mut left), black_box(&right), &f));
        });
    }
}

fn plain_loop<T: Copy>(left: &mut [T], right: &[T], f: impl Fn(T, T) -> T) {
    for (left, right) in left.iter_mut().zip(right) {
        *left = f(*left, *right);
    }
}

fn kernels(criterion: &mut Criterion) {
    compare(criterion, "Sum of f32", Sum, 1.0f32, |a, b| a + b);
    compare(criterion, "Max of f64", Max, 1.0f64, f64::max);
    compare(criterion, "Min of i64", Min, 1i64, i64::min);
    compare(criterion, "Product of u32", Product, 1u32, u32::wrapping_mul);
    compare(criterion, "BitXor of u8", BitXor, 1u8, |a, b| a ^ b);
    #[cfg(feature = "half")]
    {
        compare(criterion, "Sum of f16", Sum, half::f16::ONE, |a, b| a + b);
        compare(criterion, "Sum of bf16", Sum, half::bf16::ONE, |a, b| a + b);
    }
}

criterion_group!(benches, kernels);
criterion_main!(benches);
