//! Rank 0 reads or writes the window of rank 1, which does nothing.

use std::mem;

use allhands::{Communicator, Data, Window};

use super::{
    Result, Workload,
    case::{Case, Op},
    contents::Contents,
};

pub struct OneSided {
    world: Communicator,
    window: Window,
    contents: Contents,
    source: Data,
    target: Vec<u8>,
}

impl OneSided {
    pub async fn new(world: &Communicator, case: Case) -> Result<Self> {
        // Refuses at once a size that the host cannot hold, where filling a `Vec` would get the process killed.
        world.alloc::<u8>(case.bytes.saturating_mul(4))?;
        let window = world.window(if world.rank() == 1 { case.bytes } else { 0 }).await?;
        let heap = || vec![1; if world.rank() == 0 { case.bytes } else { 0 }];
        Ok(Self { world: world.clone(), window, contents: Contents::new(case), source: heap().into(), target: heap() })
    }
}

impl Workload for OneSided {
    async fn call(&mut self) -> Result<()> {
        match (self.contents.case.op, self.world.rank()) {
            (Op::Get, 0) => self.target = self.window.get_into(1, 0, mem::take(&mut self.target)).await?,
            (_, 0) => self.window.put(1, 0, &self.source).await?,
            _ => {}
        }
        Ok(())
    }

    async fn check(&mut self) -> Result<()> {
        self.contents.checking = true;
        if self.world.rank() == 0 {
            let mut source = vec![0; self.source.len()];
            self.contents.write(0, &mut source);
            self.window.put(1, 0, source).await?;
            self.contents.read(0, &self.window.get_into(1, 0, mem::take(&mut self.target)).await?)?;
        }
        Ok(())
    }
}
