//! The loops of the built-in operators, written so that the compiler vectorises them.
//!
//! All of this must be inlined into a caller in `dispatch`, whose instruction set it then uses.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};

/// The bytes of `out = left ∘ right`: equally long, whole elements, at any alignment.
#[derive(Debug)]
pub struct Operands<'a> {
    pub out: &'a mut [u8],
    /// `None` if `out` holds the left operand.
    pub left: Option<&'a [u8]>,
    pub right: &'a [u8],
}

impl Operands<'_> {
    #[inline(always)]
    pub fn split_at(self, bytes: usize) -> (Self, Self) {
        let out = self.out.split_at_mut(bytes);
        let left = self.left.map(|left| left.split_at(bytes)).unzip();
        let right = self.right.split_at(bytes);
        (Self { out: out.0, left: left.0, right: right.0 }, Self { out: out.1, left: left.1, right: right.1 })
    }

    /// Applies `f` to each pair of values of type `V`. Returns what is too short for another pair.
    #[inline(always)]
    pub fn each<V: Pod>(self, f: impl Fn(V, V) -> V) -> Self {
        let (size, len) = (size_of::<V>(), self.out.len());
        let (whole, rest) = self.split_at(len - len % size);
        let pairs = whole.out.chunks_exact_mut(size).zip(whole.right.chunks_exact(size));
        match whole.left {
            None => {
                for (out, right) in pairs {
                    let value = f(pod_read_unaligned(out), pod_read_unaligned(right));
                    out.copy_from_slice(bytes_of(&value));
                }
            }
            Some(left) => {
                for ((out, right), left) in pairs.zip(left.chunks_exact(size)) {
                    let value = f(pod_read_unaligned(left), pod_read_unaligned(right));
                    out.copy_from_slice(bytes_of(&value));
                }
            }
        }
        rest
    }
}
