//! The operations that move bytes through a stream or a shuffle, a MiB at a time.

use allhands::{Communicator, Data, Reader, Writer};
use futures::{SinkExt, TryStreamExt, future::try_join};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};

use super::{
    Result, Workload,
    case::{Case, Op},
};

const PART: usize = 1 << 20;

pub struct Pipes {
    world: Communicator,
    case: Case,
    /// Each byte is its position, so any piece of it can be checked.
    part: Data,
}

impl Pipes {
    pub fn new(world: &Communicator, case: Case) -> Self {
        Self { world: world.clone(), case, part: (0..PART).map(|index| index as u8).collect() }
    }

    fn parts(&self) -> impl Iterator<Item = Data> {
        (0..self.case.bytes).step_by(PART).map(|start| self.part.slice(0..PART.min(self.case.bytes - start)))
    }

    async fn write(&self, mut writer: Writer) -> Result<()> {
        for part in self.parts() {
            writer.write_all(&part).await?;
        }
        Ok(writer.shutdown().await?)
    }

    async fn read(&self, mut reader: Reader) -> Result<()> {
        let mut done = 0;
        while let bytes @ [_, ..] = reader.fill_buf().await? {
            let len = check(bytes)?;
            reader.consume(len);
            done += len;
        }
        check_total(done, self.case.bytes)
    }

    async fn shuffle(&self) -> Result<()> {
        let ((mut sender, mut receiver), rank, size) = (self.world.shuffle(), self.world.rank(), self.world.size());
        let sending = async {
            for part in self.parts() {
                for distance in 1..size {
                    sender.feed(((rank + distance) % size, part.clone())).await?;
                }
            }
            Ok(sender.close().await?)
        };
        let receiving = async {
            let mut done = 0;
            while let Some((_, data)) = receiver.try_next().await? {
                done += check(&data)?;
            }
            check_total(done, (size - 1) * self.case.bytes)
        };
        try_join(sending, receiving).await.map(drop)
    }
}

impl Workload for Pipes {
    async fn check(&mut self) -> Result<()> {
        self.call().await
    }

    async fn call(&mut self) -> Result<()> {
        match (self.case.op, self.world.rank()) {
            (Op::Writer, 0) => self.write(self.world.writer(1, 0)).await,
            (Op::Writer, 1) => self.read(self.world.reader(0, 0)).await,
            (Op::Writer, _) => Ok(()),
            (Op::BroadcastWriter, 0) => self.write(self.world.broadcast_writer()).await,
            (Op::BroadcastWriter, _) => self.read(self.world.broadcast_reader(0)).await,
            _ => self.shuffle().await,
        }
    }
}

/// Reads every cache line, so that bytes which were only lent cost what their use would. Returns their number.
pub fn check(bytes: &[u8]) -> Result<usize> {
    let wrong = bytes.iter().enumerate().step_by(64).fold(0, |wrong, (index, &byte)| wrong | (byte ^ index as u8));
    if wrong == 0 { Ok(bytes.len()) } else { Err("a part of a stream brought wrong data".into()) }
}

pub fn check_total(done: usize, due: usize) -> Result<()> {
    if done == due { Ok(()) } else { Err(format!("{done} bytes of {due} arrived").into()) }
}
