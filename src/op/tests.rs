use std::{
    any::type_name,
    panic::panic_any,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, pod_collect_to_vec, zeroed_vec};
use fastrand::Rng;

use super::{
    dispatch::{Level, Operands},
    *,
};
use crate::{
    Element, ErrorKind,
    wire::{OperatorName, Wire},
};

const FILLER: u8 = 0xa5;

/// A copy of some bytes that begins `offset` bytes past a multiple of 256, between bytes that must not change.
struct Placed {
    memory: Vec<u8>,
    range: std::ops::Range<usize>,
}

impl Placed {
    fn new(bytes: &[u8], offset: usize) -> Self {
        let mut memory = vec![FILLER; bytes.len() + 384];
        let start = memory.as_ptr().addr().wrapping_neg() % 256 + offset;
        let range = start..start + bytes.len();
        memory[range.clone()].copy_from_slice(bytes);
        Self { memory, range }
    }

    fn bytes(&mut self) -> &mut [u8] {
        &mut self.memory[self.range.clone()]
    }

    fn holds(&self, expected: &[u8]) -> bool {
        let mut around = self.memory[..self.range.start].iter().chain(&self.memory[self.range.end..]);
        self.memory[self.range.clone()] == *expected && around.all(|byte| *byte == FILLER)
    }
}

fn random<T: Pod>(len: usize, rng: &mut Rng) -> Vec<T> {
    let mut values = zeroed_vec(len);
    rng.fill(cast_slice_mut(&mut values));
    values
}

fn naive<T: Pod>(left: &[T], right: &[T], reference: impl Fn(T, T) -> T) -> Vec<u8> {
    pod_collect_to_vec(&left.iter().zip(right).map(|(a, b)| reference(*a, *b)).collect::<Vec<_>>())
}

/// Checks all three forms, with each slice aligned and misaligned.
fn check_erased(operator: &Operator, left: &[u8], right: &[u8], expected: &[u8]) {
    for offsets @ [at_out, at_left, at_right] in [[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [3, 5, 7], [16, 32, 48]] {
        let case = format!("{} on {} bytes at {offsets:?}", operator.name(), left.len());
        let place = || (Placed::new(left, at_left), Placed::new(right, at_right));

        let (mut a, mut b) = place();
        let mut out = Placed::new(&vec![FILLER; left.len()], at_out);
        operator.combine_to(out.bytes(), a.bytes(), b.bytes()).unwrap();
        assert!(out.holds(expected), "combine_to, {case}");
        operator.combine(a.bytes(), b.bytes()).unwrap();
        assert!(a.holds(expected), "combine, {case}");

        let (mut a, mut b) = place();
        operator.combine_into_right(a.bytes(), b.bytes()).unwrap();
        assert!(b.holds(expected), "combine_into_right, {case}");
    }
}

/// Checks both kernels on every instruction set, with the operands both ways round.
fn check_levels(builtin: reduce::Erased, left: &[u8], right: &[u8], expected: &[u8], case: &str) {
    for level in Level::available() {
        for (left, right) in [(left, right), (right, left)] {
            for (mut out, left) in [(left.to_vec(), None), (vec![FILLER; left.len()], Some(left))] {
                (builtin.run)(level, Operands { out: &mut out, left, right });
                assert!(out == expected, "{case}, {} bytes, {level:?}", out.len());
            }
        }
    }
}

/// Compares bits with `reference`, on random values and on `edges`.
fn check<T: Element>(operator: impl Builtin<T> + Copy, edges: &[T], reference: impl Fn(T, T) -> T) {
    check_dyn(&operator, Operator::new(operator), edges, &reference);
}

/// Compiled once for each type, and not for each operator too.
fn check_dyn<T: Element>(operator: &dyn Reduce<T>, erased: Operator, edges: &[T], reference: &dyn Fn(T, T) -> T) {
    let builtin = operator.as_builtin().unwrap();
    let case = format!("{} of {}", builtin.name, type_name::<T>());
    let mut rng = Rng::with_seed(1);

    let mixed = |len| {
        let mut values = random::<T>(len, &mut rng);
        values.iter_mut().for_each(|value| *value = *rng.choice(edges).filter(|_| rng.bool()).unwrap_or(value));
        values
    };
    let operands: Vec<_> = (0..=130).chain([2047, 2048, 5001]).flat_map(|len| [len, len]).map(mixed).collect();
    for [left, right] in operands.as_chunks().0 {
        let expected = naive(left, right, reference);
        let mut result = left.clone();
        operator.combine(&mut result, right);
        assert!(cast_slice::<T, u8>(&result) == expected, "{case}, {} elements", left.len());
        check_levels(builtin, cast_slice(left), cast_slice(right), &expected, &case);
        check_erased(&erased, cast_slice(left), cast_slice(right), &expected);
    }

    // Every pair of edges passes through every position of the wide loop, the narrow one and the scalar tail.
    const LEN: usize = 255;
    let pairs = edges.iter().flat_map(|a| edges.iter().map(move |b| (*a, *b)));
    let (left, right): (Vec<T>, Vec<T>) = pairs.cycle().take(edges.len().pow(2) + LEN).unzip();
    for (left, right) in left.windows(LEN).zip(right.windows(LEN)) {
        check_levels(builtin, cast_slice(left), cast_slice(right), &naive(left, right, reference), &case);
    }
}

macro_rules! integers {
    ($($test:ident: $type:ty,)*) => { $(
        #[test]
        fn $test() {
            let (min, max) = (<$type>::MIN, <$type>::MAX);
            let edges = [0, 1, 2, !0, min, min + 1, max / 2, max / 2 + 1, max - 1, max];
            check(Sum, &edges, |a, b| (a as i128 + b as i128) as $type);
            check(Product, &edges, |a, b| (a as i128).wrapping_mul(b as i128) as $type);
            check(Min, &edges, |a, b| if a < b { a } else { b });
            check(Max, &edges, |a, b| if a < b { b } else { a });
            check(BitAnd, &edges, |a, b| a & b);
            check(BitOr, &edges, |a, b| a | b);
            check(BitXor, &edges, |a, b| a ^ b);
        }
    )* };
}

integers! {
    u8_matches_the_reference: u8,
    u16_matches_the_reference: u16,
    u32_matches_the_reference: u32,
    u64_matches_the_reference: u64,
    usize_matches_the_reference: usize,
    i8_matches_the_reference: i8,
    i16_matches_the_reference: i16,
    i32_matches_the_reference: i32,
    i64_matches_the_reference: i64,
}

// The operators of `half` compute in `f32` and round once, so they serve as the reference too.
macro_rules! floats {
    ($($test:ident: $type:ty, $nan:literal;)*) => { $(
        #[test]
        fn $test() {
            let (infinity, nan) = (<$type>::INFINITY, <$type>::from_bits($nan));
            let nans = [$nan, $nan + 1, infinity.to_bits() + 1, $nan | ($nan - 1)].map(<$type>::from_bits);
            let tiny = [0, 1, 3].map(<$type>::from_bits);
            let normal = [<$type>::MIN_POSITIVE, <$type>::EPSILON, <$type>::from(1u8), <$type>::from(3u8), <$type>::MAX];
            let edges: Vec<_> = [&nans[..], &tiny, &normal, &[infinity]].concat().iter().flat_map(|x| [*x, -*x]).collect();

            let canonical = |x: $type| <$type>::from_bits(if x.is_nan() { $nan } else { x.to_bits() });
            let sorted = |a: $type, b: $type| match a.total_cmp(&b) {
                _ if a.is_nan() || b.is_nan() => [nan, nan],
                std::cmp::Ordering::Less => [a, b],
                _ => [b, a],
            };
            check(Sum, &edges, |a, b| canonical(a + b));
            check(Product, &edges, |a, b| canonical(a * b));
            check(Min, &edges, |a, b| sorted(a, b)[0]);
            check(Max, &edges, |a, b| sorted(a, b)[1]);
        }
    )* };
}

floats! {
    f32_matches_the_reference: f32, 0x7fc0_0000;
    f64_matches_the_reference: f64, 0x7ff8_0000_0000_0000;
}

#[cfg(feature = "half")]
floats! {
    f16_matches_the_reference: half::f16, 0x7e00;
    bf16_matches_the_reference: half::bf16, 0x7fc0;
}

#[cfg(feature = "half")]
#[test]
fn half_precision_ties_round_to_even() {
    use half::{bf16, f16};

    let mut sums = [2048.0, 2050.0, 65504.0].map(f16::from_f32);
    Sum.combine(&mut sums, &[1.0, 1.0, 16.0].map(f16::from_f32));
    assert_eq!(sums.map(f16::to_f32), [2048.0, 2052.0, f32::INFINITY]);

    let mut sums = [256.0, 258.0].map(bf16::from_f32);
    Sum.combine(&mut sums, &[bf16::ONE; 2]);
    assert_eq!(sums.map(bf16::to_f32), [256.0, 260.0]);
}

#[test]
fn negative_zero_is_smaller_than_positive_zero() {
    let [mut min, mut max] = [[0.0f32, -0.0]; 2];
    Min.combine(&mut min, &[-0.0, 0.0]);
    Max.combine(&mut max, &[-0.0, 0.0]);
    assert_eq!([min, max].map(|zeros| zeros.map(f32::to_bits)), [[1 << 31; 2], [0; 2]]);
}

#[test]
fn unequal_slices_combine_their_common_prefix() {
    for operator in [&Sum as &dyn Reduce<u32>, &from_fn(|a: u32, b| a + b)] {
        let mut left = [1, 2, 3];
        operator.combine(&mut left, &[10, 20]);
        operator.combine(&mut left[..1], &[100, 200]);
        operator.combine(&mut left, &[]);
        assert_eq!(left, [111, 22, 3]);
    }
}

#[test]
fn only_built_in_operators_have_names_and_commute() {
    struct LikeSum;
    impl Reduce<u16> for LikeSum {
        fn combine(&self, left: &mut [u16], right: &[u16]) {
            Sum.combine(left, right);
        }
    }

    let operators = [
        (Operator::new(LikeSum), "a custom operator"),
        (Operator::new::<u16, _>(Sum), "Sum"),
        (Operator::new::<u16, _>(Product), "Product"),
        (Operator::new::<u16, _>(Min), "Min"),
        (Operator::new::<u16, _>(Max), "Max"),
        (Operator::new::<u16, _>(BitAnd), "BitAnd"),
        (Operator::new::<u16, _>(BitOr), "BitOr"),
        (Operator::new::<u16, _>(BitXor), "BitXor"),
    ];
    for (number, (operator, name)) in (0..).zip(operators) {
        assert_eq!(operator.name().to_string(), name);
        assert_eq!(operator.name().to_bytes(), [number]);
        assert_eq!(operator.is_builtin(), operator.name() != OperatorName::default());
    }
}

/// Checks an operator that does not commute, on elements of type `T`.
fn check_custom<T: Element>(lens: &[usize]) {
    struct Mix;
    impl<T: Element> Reduce<T> for Mix {
        fn combine(&self, left: &mut [T], right: &[T]) {
            assert!(left.as_ptr().is_aligned() && right.as_ptr().is_aligned());
            assert!(left.len() == right.len() && !left.is_empty());
            for (a, b) in cast_slice_mut::<T, u8>(left).iter_mut().zip(cast_slice(right)) {
                *a = a.wrapping_sub(*b);
            }
        }
    }

    let (operator, mut rng) = (Operator::new::<T, _>(Mix), Rng::with_seed(2));
    assert_eq!((operator.element_size(), operator.element_align()), (size_of::<T>(), align_of::<T>()));
    for len in lens {
        let [left, right] = [(); 2].map(|()| random(len * size_of::<T>(), &mut rng));
        check_erased(&operator, &left, &right, &naive(&left, &right, u8::wrapping_sub));
    }
}

#[test]
fn a_custom_operator_sees_its_operands_in_order() {
    check_custom::<u64>(&[0, 1, 2, 511, 512, 513, 2000]);
    check_custom::<[u32; 3]>(&[0, 1, 341, 342, 1000]);
}

#[test]
fn custom_elements_may_be_over_aligned_empty_or_larger_than_the_stack() {
    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C, align(256))]
    struct Aligned([u8; 256]);

    check_custom::<Aligned>(&[0, 1, 16, 17, 40]);
    check_custom::<[u64; 0]>(&[0, 3]);
    check_custom::<[u64; 513]>(&[1, 3]);
    check_custom::<[u64; 1 << 19]>(&[1]);
}

#[test]
fn the_scratch_does_not_grow_with_the_operands() {
    struct Longest(Arc<AtomicUsize>);
    impl Reduce<u32> for Longest {
        fn combine(&self, left: &mut [u32], _: &[u32]) {
            self.0.fetch_max(size_of_val(left), Relaxed);
        }
    }

    let longest = Arc::new(AtomicUsize::new(0));
    let operator = Operator::new(Longest(longest.clone()));
    let [mut out, mut left, mut right] = [(); 3].map(|()| Placed::new(&vec![0; 1 << 20], 1));
    operator.combine(left.bytes(), right.bytes()).unwrap();
    operator.combine_into_right(left.bytes(), right.bytes()).unwrap();
    operator.combine_to(out.bytes(), left.bytes(), right.bytes()).unwrap();
    assert_eq!(longest.load(Relaxed), 4096);
}

#[test]
fn a_panic_becomes_an_error_with_its_text() {
    struct PanicsWhenDropped;
    impl Drop for PanicsWhenDropped {
        fn drop(&mut self) {
            panic!("again");
        }
    }

    let operator = Operator::new(from_fn(|a: u8, b| match a {
        0 => panic!("no zeros"),
        1 => panic!("cannot take {b}"),
        _ => panic_any(PanicsWhenDropped),
    }));
    for (left, text) in [(0, "no zeros"), (1, "cannot take 9"), (2, "(no message)")] {
        let results = [
            operator.combine(&mut [left], &[9]),
            operator.combine_into_right(&[left], &mut [9]),
            operator.combine_to(&mut [0], &[left], &[9]),
        ];
        for error in results.map(Result::unwrap_err) {
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert_eq!(error.to_string(), format!("the reduction's operator panicked: {text}"));
        }
    }
}

#[test]
fn unequal_lengths_and_partial_elements_are_errors() {
    for operator in [Operator::new::<u32, _>(Sum), Operator::new(from_fn(|a: [u32; 3], _| a))] {
        let results = [
            operator.combine(&mut [0; 12], &[0; 24]),
            operator.combine(&mut [0; 13], &[0; 13]),
            operator.combine_into_right(&[0; 12], &mut []),
            operator.combine_to(&mut [0; 12], &[0; 24], &[0; 12]),
        ];
        assert_eq!(results.map(|result| result.unwrap_err().kind()), [ErrorKind::Mismatch; 4]);
    }
}

const _: fn(Operator) -> Box<dyn Send + Sync> = |operator| Box::new(operator);
