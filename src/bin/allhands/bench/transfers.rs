//! The operations that move bytes unchanged.

use std::mem;

use allhands::{Communicator, Data, Operation, Rank, Status};

use super::{
    Buffers, Result, Workload,
    case::{Case, Op, WINDOW},
    contents::Contents,
};

const DATA: u64 = 0;
const ACKNOWLEDGEMENT: u64 = 1;

pub struct Transfers {
    world: Communicator,
    buffers: Buffers,
    contents: Contents,
    /// With heap buffers, one of each for every message that is under way at once.
    sources: Vec<Data>,
    targets: Vec<Vec<u8>>,
}

enum Receive {
    Into(Operation<(Vec<u8>, Status)>),
    AsData(Operation<allhands::Message>),
}

impl Workload for Transfers {
    async fn check(&mut self) -> Result<()> {
        self.contents.checking = true;
        self.call().await
    }

    async fn call(&mut self) -> Result<()> {
        let (rank, size) = (self.world.rank(), self.world.size());
        match (self.contents.case.op, rank) {
            (Op::Pingpong | Op::Handoff, 0) => {
                self.send(1, 0)?.await?;
                let receive = self.receive(1);
                self.finish(receive).await?;
            }
            (Op::Pingpong | Op::Handoff, 1) => {
                let receive = self.receive(0);
                self.finish(receive).await?;
                self.send(0, 0)?.await?;
            }
            (Op::Stream, 0) => {
                for send in (0..WINDOW).map(|slot| self.send(1, slot)).collect::<Result<Vec<_>>>()? {
                    send.await?;
                }
                self.world.recv(1, ACKNOWLEDGEMENT).await?;
            }
            (Op::Stream, 1) => {
                for receive in (0..WINDOW).map(|_| self.receive(0)).collect::<Vec<_>>() {
                    self.finish(receive).await?;
                }
                self.world.send(0, ACKNOWLEDGEMENT, "").await?;
            }
            (Op::Pingpong | Op::Handoff | Op::Stream, _) => {}
            (Op::Sendrecv, _) => {
                let send = self.send((rank + 1) % size, 0)?;
                let receive = self.receive((rank + size - 1) % size);
                self.finish(receive).await?;
                send.await?;
            }
            (Op::Barrier, _) => self.world.barrier().await?,
            (Op::Broadcast, _) => {
                for root in 0..size {
                    self.broadcast(root).await?;
                }
            }
            (Op::Allgather | Op::Allhandoff, _) => self.allgather().await?,
            (Op::Alltoall, _) => self.alltoall().await?,
            (
                Op::Allreduce
                | Op::ReduceScatter
                | Op::Strided
                | Op::Get
                | Op::Put
                | Op::Writer
                | Op::BroadcastWriter
                | Op::Shuffle,
                _,
            ) => {
                unreachable!("these have workloads of their own")
            }
        }
        Ok(())
    }
}

impl Transfers {
    pub fn new(world: &Communicator, case: Case, buffers: Buffers) -> Result<Self> {
        let len = case.bytes.saturating_mul(if case.op.gathers() { world.size() } else { 1 });
        let (sources, targets) = match case.op {
            Op::Stream => (WINDOW, WINDOW),
            Op::Broadcast => (0, 2),
            Op::Allgather | Op::Allhandoff => (0, 1),
            _ => (1, 1),
        };
        // Refuses at once a size that the host cannot hold, where filling a `Vec` would get the process killed.
        world.alloc::<u8>(len.saturating_mul(sources + targets))?;
        // Not zeros, so that every page is really there.
        let heap = |count| (0..count).filter(|_| buffers == Buffers::Heap).map(|_| vec![1; len]);
        let (sources, targets) = (heap(sources).map(Data::from).collect(), heap(targets).collect());
        Ok(Self { world: world.clone(), buffers, contents: Contents::new(case), sources, targets })
    }

    pub fn pingpong(world: &Communicator, bytes: usize) -> Result<Self> {
        Self::new(world, Case { op: Op::Pingpong, bytes }, Buffers::Heap)
    }

    /// The same, with results taken as `Data` whatever the buffers.
    pub fn receiving_data(self) -> Self {
        Self { targets: Vec::new(), ..self }
    }

    fn new_message(&mut self, part: usize) -> Result<Data> {
        if self.buffers == Buffers::Vec {
            return Ok(self.contents.new_vec(part).into());
        }
        let mut buffer = self.world.alloc(self.contents.case.bytes)?;
        self.contents.write(part, &mut buffer);
        Ok(buffer.freeze())
    }

    fn send(&mut self, to: Rank, slot: usize) -> Result<Operation<()>> {
        if self.buffers != Buffers::Heap {
            let buffer = self.new_message(self.world.rank())?;
            return Ok(self.world.send(to, DATA, buffer));
        }
        let source = &mut self.sources[slot];
        if self.contents.are_touched() {
            let mut buffer = mem::take(source).into_buffer();
            self.contents.write(self.world.rank(), &mut buffer);
            *source = buffer.freeze();
        }
        Ok(self.world.send(to, DATA, &*source))
    }

    fn receive(&mut self, from: Rank) -> Receive {
        match self.targets.pop() {
            Some(target) => Receive::Into(self.world.recv_into(from, DATA, target)),
            None => Receive::AsData(self.world.recv(from, DATA)),
        }
    }

    async fn finish(&mut self, receive: Receive) -> Result<()> {
        match receive {
            Receive::Into(receive) => {
                let (target, status) = receive.await?;
                self.contents.read(status.source, &target[..status.bytes])?;
                self.targets.push(target);
                Ok(())
            }
            Receive::AsData(receive) => {
                let message = receive.await?;
                self.contents.read(message.source, &message.data)
            }
        }
    }

    async fn broadcast(&mut self, root: Rank) -> Result<()> {
        let is_root = self.world.rank() == root;
        if self.buffers != Buffers::Heap {
            let data = is_root.then(|| self.new_message(self.world.rank())).transpose()?;
            return self.contents.read(root, &self.world.broadcast(root, data).await?);
        }
        // A rank sends from one buffer, and receives into another.
        let slot = usize::from(is_root);
        if is_root {
            self.contents.write(root, &mut self.targets[slot]);
        }
        self.targets[slot] = self.world.broadcast_in_place(root, mem::take(&mut self.targets[slot])).await?;
        self.contents.read(root, &self.targets[slot])
    }

    async fn alltoall(&mut self) -> Result<()> {
        let (rank, size, len) = (self.world.rank(), self.world.size(), self.contents.case.bytes);
        let name = |from, to| from * size + to;
        let Some(target) = self.targets.pop() else {
            let parts = (0..size).map(|to| self.new_message(name(rank, to))).collect::<Result<Vec<_>>>()?;
            let parts = self.world.alltoall(parts).await?;
            return parts.iter().enumerate().try_for_each(|(from, part)| self.contents.read(name(from, rank), part));
        };
        if self.contents.are_touched() {
            let mut parts = vec![0; size * len];
            (0..size).for_each(|to| self.contents.write(name(rank, to), &mut parts[to * len..][..len]));
            self.sources[0] = parts.into();
        }
        let target = self.world.alltoall_into(&self.sources[0], target).await?;
        (0..size).try_for_each(|from| self.contents.read(name(from, rank), &target[from * len..][..len]))?;
        self.targets.push(target);
        Ok(())
    }

    async fn allgather(&mut self) -> Result<()> {
        let Some(mut target) = self.targets.pop() else {
            let part = self.new_message(self.world.rank())?;
            let parts = self.world.allgather(part).await?;
            return parts.iter().enumerate().try_for_each(|(rank, part)| self.contents.read(rank, part));
        };
        let len = self.contents.case.bytes;
        self.contents.write(self.world.rank(), &mut target[self.world.rank() * len..][..len]);
        let target = self.world.allgather_in_place(target).await?;
        (0..self.world.size()).try_for_each(|rank| self.contents.read(rank, &target[rank * len..][..len]))?;
        self.targets.push(target);
        Ok(())
    }
}
