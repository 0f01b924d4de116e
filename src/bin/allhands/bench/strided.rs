//! A ping-pong of every other block of a buffer, at both ends.

use std::mem;

use allhands::{Communicator, Data, Layout};

use super::{
    Result, Workload,
    case::{BLOCK, Case},
    contents::Contents,
};

pub struct Strided {
    world: Communicator,
    layout: Layout,
    contents: Contents,
    source: Data,
    target: Vec<u8>,
}

impl Strided {
    pub fn new(world: &Communicator, case: Case) -> Result<Self> {
        // Refuses at once a size that the host cannot hold, where filling a `Vec` would get the process killed.
        world.alloc::<u8>(case.bytes.saturating_mul(4))?;
        let (layout, heap) = (Layout::vector(0, case.bytes / BLOCK, BLOCK, 2 * BLOCK)?, || vec![1; 2 * case.bytes]);
        Ok(Self { world: world.clone(), layout, contents: Contents::new(case), source: heap().into(), target: heap() })
    }
}

impl Workload for Strided {
    async fn call(&mut self) -> Result<()> {
        let Self { world, layout, source, target, .. } = self;
        for from in [0, 1] {
            if world.rank() == from {
                world.send(1 - from, 0, layout.over(&*source)).await?;
            } else if world.rank() == 1 - from {
                *target = world.recv_into(from, 0, layout.over(mem::take(target))).await?.0.into_inner();
            }
        }
        Ok(())
    }

    async fn check(&mut self) -> Result<()> {
        self.contents.checking = true;
        let (mut packed, mut source) = (vec![0; self.layout.len()], vec![0; self.source.len()]);
        self.contents.write(self.world.rank(), &mut packed);
        self.layout.unpack(&packed, &mut source)?;
        self.source = source.into();
        self.call().await?;
        let received = Vec::from_iter(self.target.chunks(BLOCK).step_by(2).flatten().copied());
        1usize.checked_sub(self.world.rank()).map_or(Ok(()), |from| self.contents.read(from, &received))
    }
}
