//! Answers the ranks that dial this one.

use std::{io, mem, sync::Arc};

use futures::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    select,
};

use super::{Links, Peer, Verdict, visit::VISITOR};
use crate::{
    Error, Rank,
    bootstrap::{
        clock::before,
        door::{Caller, Door, Knock},
    },
    error::{explain, is_out_of_descriptors},
    progress::Switchboard,
    protocol::Denial,
    transport::Transport,
    wire::Wire,
};

/// Follows a successful `admit` with `abandoned`, however accepting ends, unless the link opened.
struct Admission<'a> {
    board: &'a dyn Switchboard,
    rank: Rank,
    peer: &'a Peer,
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        if !self.peer.opened.initialized() {
            self.board.abandoned(self.rank);
        }
    }
}

impl Links<'_> {
    /// Accepts on every backend. Ends only if descriptors run out while this rank is joining.
    pub async fn accept_all(&self) -> Error {
        let listeners = self.job.backends.iter().cloned().map(|backend| {
            let accept_one = |backend: Arc<dyn Transport>| async {
                Some((backend.accept().await.map(|connection| (backend.name(), connection)), backend))
            };
            stream::unfold(backend, accept_one).boxed()
        });
        let mut door =
            Door::new(stream::select_all(listeners.chain(self.open_peephole())).boxed(), self.identity.clone());
        let mut accepts = FuturesUnordered::new();
        let mut warned = false;
        loop {
            let fault = select! {
                           knock = door.next() => match knock {
                               Knock::Proved(caller) => {
                                   accepts.push(self.answer(caller));
                                   warned = false;
                                   continue;
                               }
                               Knock::Mismatched(mismatch) => io::Error::other(mismatch),
                               Knock::Exhausted(error) => error,
                           },
                           Some(outcome) = accepts.next() => match outcome {
                               Ok(()) => continue,
            Err(error) => error,
                           },
                       };
            if !is_out_of_descriptors(&fault) {
                tracing::debug!(%fault, "a caller got no link");
            } else if self.join_deadline.get().is_some() {
                return Error::io("accept a link", &fault);
            } else if !mem::replace(&mut warned, true) {
                // No operation waits on this rank's side, so there is none to fail. The dialler waits in the backlog.
                tracing::error!("cannot accept a link: {}", explain(&fault));
            }
        }
    }

    async fn answer(&self, caller: Caller) -> io::Result<()> {
        if caller.hello.rank == VISITOR {
            return self.receive_visitor(caller.connection).await;
        }
        before(self.expiry(), self.accept(caller)).await.unwrap_or_else(|| Err(io::ErrorKind::TimedOut.into()))
    }

    async fn accept(&self, Caller { hello, backend, mut connection }: Caller) -> io::Result<()> {
        let peer = self.recognise(&hello).map_err(io::Error::other)?;
        let _turn = peer.turn.lock().await;
        let verdict = if peer.opened.initialized() {
            Verdict::Crossed
        } else {
            match self.board.admit(hello.rank) {
                Ok(()) => Verdict::Welcome,
                Err(Denial::Leaving) => Verdict::Left,
                Err(Denial::Departed) => Verdict::CutOff,
                Err(Denial::Expelled) => Verdict::Expelled,
            }
        };
        if verdict != Verdict::Welcome {
            return connection.write_all(&verdict.to_bytes()).await;
        }
        let _admission = Admission { board: self.board, rank: hello.rank, peer };
        connection.write_all(&verdict.to_bytes()).await?;
        connection.read_u8().await?;
        self.open(peer, &hello, backend, connection.into_link(hello.rank).await?);
        Ok(())
    }
}
