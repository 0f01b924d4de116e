//! The built-in operators by their names on the wire, one element at a time, for updates of a window.

use super::{
    BitAnd, BitOr, BitXor, Max, Min, Product, Sum,
    dispatch::{Kernel, Level},
    operands::Operands,
};
use crate::{
    memory::{Combiner, ElementType},
    wire::OperatorName,
};

fn run<K: Kernel<T>, T>(out: &mut [u8], right: &[u8]) {
    K::run(Level::Baseline, Operands { out, left: None, right });
}

pub fn combiner(element: ElementType, operator: OperatorName) -> Option<Combiner> {
    macro_rules! table {
        ($operators:tt: $($type:ty)*) => { $(table!(@ $operators $type);)* };
        (@ [$($operator:ident)*] $type:ty) => { $(
            if (element, operator) == (ElementType::of::<$type>(), OperatorName::$operator) {
                return Some(Combiner { size: size_of::<$type>(), run: run::<$operator, $type> });
            }
        )* };
    }
    table!([Sum Product Min Max BitAnd BitOr BitXor]: u8 u16 u32 u64 usize i8 i16 i32 i64);
    table!([Sum Product Min Max]: f32 f64);
    #[cfg(feature = "half")]
    table!([Sum Product Min Max]: half::f16 half::bf16);
    None
}
