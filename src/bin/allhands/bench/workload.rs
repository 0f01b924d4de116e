//! One call of each operation, as a program would write it.

use std::{hint::black_box, mem};

use allhands::{Buffer, Communicator, Data, Operation, Rank, Status};

use super::{
    Result,
    case::{Case, Op, WINDOW},
};

const DATA: u64 = 0;
const ACKNOWLEDGEMENT: u64 = 1;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Buffers {
    /// It starts in ordinary memory, and lands in the caller's own `Vec`
    Heap,
    /// Each message is a new buffer from `alloc`, and is received as `Data`
    Shared,
}

pub struct Workload {
    world: Communicator,
    buffers: Buffers,
    contents: Contents,
    /// With heap buffers, one of each for every message that is under way at once.
    sources: Vec<Data>,
    targets: Vec<Vec<u8>>,
}

/// What is written to messages, and what is done with them when they arrive.
struct Contents {
    case: Case,
    /// Every byte is to tell its rank and position, and to be compared.
    checking: bool,
    fill: u8,
}

fn pattern(rank: Rank, position: usize) -> u8 {
    ((position as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15 + 2 * rank as u64).rotate_left(rank as u32) >> 56) as u8
}

impl Contents {
    fn are_touched(&self) -> bool {
        self.checking || self.case.op.touches_data()
    }

    fn write(&mut self, rank: Rank, bytes: &mut [u8]) {
        if self.checking {
            bytes.iter_mut().enumerate().for_each(|(position, byte)| *byte = pattern(rank, position));
        } else if self.are_touched() {
            self.fill = self.fill.wrapping_add(1);
            bytes.fill(self.fill);
        }
    }

    fn read(&self, from: Rank, bytes: &[u8]) -> Result<()> {
        if self.checking {
            let Case { op, bytes: len } = self.case;
            if !bytes.iter().copied().eq((0..len).map(|position| pattern(from, position))) {
                return Err(format!("{op} of {len} bytes brought wrong data from rank {from}").into());
            }
        } else if self.are_touched() {
            // With the widest vectors there are, as a C program built for this processor would.
            black_box(pulp::Arch::new().dispatch(
                #[inline(always)]
                || bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).fold(0, u64::wrapping_add),
            ));
        }
        Ok(())
    }
}

enum Receive {
    Into(Operation<(Vec<u8>, Status)>),
    AsData(Operation<allhands::Message>),
}

impl Workload {
    pub fn new(world: &Communicator, case: Case, buffers: Buffers) -> Result<Self> {
        let messages = if case.op == Op::Stream { WINDOW } else { 1 };
        let target_len = case.bytes.saturating_mul(if case.op.gathers() { world.size() } else { 1 });
        // Refuses at once a size that the host cannot hold, where filling a `Vec` would get the process killed.
        world.alloc::<u8>(target_len.saturating_add(case.bytes).saturating_mul(messages))?;
        let heap = if buffers == Buffers::Heap { messages } else { 0 };
        // Not zeros, so that every page is really there.
        let sources = (0..heap).filter(|_| !case.op.gathers()).map(|_| vec![1; case.bytes].into()).collect();
        let targets = (0..heap).map(|_| vec![1; target_len]).collect();
        Ok(Self {
            world: world.clone(),
            buffers,
            contents: Contents { case, checking: false, fill: 0 },
            sources,
            targets,
        })
    }

    /// Makes one more call, and compares every byte that it brings.
    pub async fn check(&mut self) -> Result<()> {
        self.contents.checking = true;
        self.call().await
    }

    pub async fn call(&mut self) -> Result<()> {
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
            (Op::Allgather | Op::Allhandoff, _) => self.allgather().await?,
        }
        Ok(())
    }

    fn new_buffer(&mut self) -> Result<Buffer> {
        let mut buffer = self.world.alloc(self.contents.case.bytes)?;
        self.contents.write(self.world.rank(), &mut buffer);
        Ok(buffer)
    }

    fn send(&mut self, to: Rank, slot: usize) -> Result<Operation<()>> {
        if self.buffers == Buffers::Shared {
            let buffer = self.new_buffer()?;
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

    async fn allgather(&mut self) -> Result<()> {
        let Some(mut target) = self.targets.pop() else {
            let part = self.new_buffer()?;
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
