//! The operations that add up `f32`. They are timed on zeros, which a sum in place leaves as they are.

use std::{hint::black_box, mem};

use allhands::{Buffer, Communicator, Data, Rank, op::Sum};

use super::{
    Buffers, Result, Workload,
    case::{Case, Op},
};

pub struct Reductions {
    world: Communicator,
    case: Case,
    operand: Operand,
    checking: bool,
}

enum Operand {
    InVec(Vec<f32>),
    InBuffer(Option<Buffer<f32>>),
    Scattered(Data<f32>),
    /// A new buffer of this length for each call.
    ScatteredAnew(usize),
}

/// A whole number so small that every sum is exact.
fn value(rank: Rank, position: usize) -> f32 {
    ((position + 7 * rank) % 251) as f32
}

impl Reductions {
    pub fn new(world: &Communicator, case: Case, buffers: Buffers) -> Result<Self> {
        let len = (case.bytes / size_of::<f32>()).saturating_mul(if case.op.gathers() { world.size() } else { 1 });
        // Refuses at once a size that the host cannot hold, where filling a `Vec` would get the process killed.
        world.alloc::<f32>(len)?;
        // Hidden from the allocator, so that every page is really there.
        let zeros = || Vec::from_iter((0..len).map(|_| black_box(0.0)));
        let operand = match (case.op, buffers) {
            (Op::Allreduce, Buffers::Heap | Buffers::Vec) => Operand::InVec(zeros()),
            (Op::Allreduce, Buffers::Shared) => Operand::InBuffer(Some(world.alloc_zeroed(len)?)),
            (_, Buffers::Heap | Buffers::Vec) => Operand::Scattered(zeros().into()),
            (_, Buffers::Shared) => Operand::ScatteredAnew(len),
        };
        Ok(Self { world: world.clone(), case, operand, checking: false })
    }
}

fn fill(operand: &mut [f32], rank: Rank) {
    operand.iter_mut().enumerate().for_each(|(position, element)| *element = value(rank, position));
}

impl Workload for Reductions {
    async fn call(&mut self) -> Result<()> {
        let Self { world, case: Case { op, bytes }, .. } = self;
        let len = *bytes / size_of::<f32>();
        let slice;
        let (sums, first): (&[f32], _) = match &mut self.operand {
            Operand::InVec(vec) => {
                *vec = world.allreduce(mem::take(vec), Sum).await?;
                (vec, 0)
            }
            Operand::InBuffer(held) => {
                let buffer = held.take().expect("it is put back after each call");
                (held.insert(world.allreduce(buffer, Sum).await?), 0)
            }
            Operand::Scattered(data) => {
                slice = world.reduce_scatter(&*data, Sum).await?;
                (&slice, world.rank() * len)
            }
            Operand::ScatteredAnew(whole) => {
                let mut buffer = world.alloc(*whole)?;
                if self.checking {
                    fill(&mut buffer, world.rank());
                }
                slice = world.reduce_scatter(buffer, Sum).await?;
                (&slice, world.rank() * len)
            }
        };
        let expected =
            (first..first + len).map(|position| (0..world.size()).map(|rank| value(rank, position)).sum::<f32>());
        if self.checking && !sums.iter().copied().eq(expected) {
            return Err(format!("{op} of {bytes} bytes gave wrong sums").into());
        }
        Ok(())
    }

    async fn check(&mut self) -> Result<()> {
        let rank = self.world.rank();
        match &mut self.operand {
            Operand::InVec(vec) => fill(vec, rank),
            Operand::InBuffer(buffer) => buffer.iter_mut().for_each(|buffer| fill(buffer, rank)),
            Operand::Scattered(data) => *data = (0..data.len()).map(|position| value(rank, position)).collect(),
            Operand::ScatteredAnew(_) => {}
        }
        self.checking = true;
        self.call().await
    }
}
