//! Operations that every rank calls.

use std::sync::atomic::Ordering;

use super::{
    Communicator, Operation, element_type,
    operation::{self, Output},
    timeout::Purpose,
};
use crate::{
    Data, Error, ErrorKind, Payload, Result, Target,
    collective::{self, Barrier, Call, Ring, SmallAllgather},
    memory::{ElementType, Region},
    protocol::{Completion, Content, Rounds, Schedule},
    wire::{CallId, Collective, Signature},
};

/// Collectives pair up by scope and by the order of their calls. One that fails on any rank, for a bad argument too,
/// ends the collectives of the job on every rank; messages go on.
impl Communicator {
    /// Resolves once every rank has called it.
    pub fn barrier(&self) -> Operation<()> {
        let signature = Signature { collective: Collective::Barrier, element: ElementType::default() };
        self.call_in_rounds(signature, Region::default(), operation::unit, Barrier::new(self.ring()))
    }

    /// Gives every rank the parts of all ranks, in rank order.
    ///
    /// Parts may differ in length, and no rank needs to know another's. A part from [`alloc`](Self::alloc) reaches the
    /// ranks on this host without a copy.
    pub fn allgather<P: Payload>(&self, part: P) -> Operation<Vec<Data<P::Item>>> {
        let signature =
            element_type::<P::Item>().map(|element| Signature { collective: Collective::Allgather, element });
        let output = |done: Completion| match (done.error, done.content) {
            (Some(error), _) => Err(error),
            (None, Content::Parts(parts)) => parts.into_iter().map(Data::from_span).collect(),
            (None, _) => unreachable!("an allgather ends with its parts"),
        };
        let part = self.keep(part);
        self.call(signature, None, output, |call, _| async move {
            match collective::allgather(&call, part).await {
                Ok(parts) => Completion::of(Content::Parts(parts)),
                Err(error) => Completion::failed(error, Content::Nothing),
            }
        })
    }

    /// Fills `buffer` with the parts of all ranks. It holds one part for each, all of one length, and this rank's is
    /// already in its place.
    ///
    /// # Errors
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if the length is not a multiple of the size, and
    /// [`Mismatch`](ErrorKind::Mismatch) if it differs between ranks.
    pub fn allgather_in_place<B: Target>(&self, buffer: B) -> Operation<B> {
        let buffer = B::into_region(buffer);
        let bytes = buffer.len();
        let signature = element_type::<B::Item>().and_then(|element| {
            self.check_divides(bytes / size_of::<B::Item>())?;
            Ok(Signature { collective: Collective::AllgatherInPlace { bytes }, element })
        });
        let output = |done: Completion| operation::target(done.error, done.content);
        if let (Ok(signature), Some(rounds)) = (&signature, SmallAllgather::new(self.ring(), bytes)) {
            return self.call_in_rounds(*signature, buffer, output, rounds);
        }
        self.call(signature, Some(buffer), output, |call, mut buffer| async move {
            let error = collective::allgather_in_place(&call, &mut buffer).await.err();
            Completion { error, ..Completion::of(buffer.map_or(Content::Nothing, Content::Target)) }
        })
    }

    fn check_divides(&self, len: usize) -> Result<()> {
        let size = self.size();
        if len.is_multiple_of(size) {
            return Ok(());
        }
        let message = format!("a buffer of {len} elements does not divide among {size} ranks; give each an equal part");
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }

    #[inline]
    fn ring(&self) -> Ring {
        Ring { rank: self.rank(), size: self.size() }
    }

    #[inline]
    fn next_call(&self) -> CallId {
        CallId { scope: self.scope, order: self.calls.fetch_add(1, Ordering::Relaxed) }
    }

    #[inline]
    fn call_in_rounds<T>(
        &self,
        signature: Signature,
        buffer: Region,
        output: Output<T>,
        rounds: impl Rounds + 'static,
    ) -> Operation<T> {
        let call = self.next_call();
        match self.engine().call_in_rounds(Schedule::new(call, signature, buffer, rounds)) {
            Ok(op) => self.wait_for(op, None, Purpose::Collective { call, signature }, output),
            Err((error, buffer)) => self.ended(Err(error), Content::Target(buffer), output),
        }
    }

    /// Starts `algorithm` on `buffer`, unless the arguments gave no signature.
    #[inline]
    fn call<T, F: Future<Output = Completion> + Send + 'static>(
        &self,
        signature: Result<Signature>,
        mut buffer: Option<Region>,
        output: Output<T>,
        algorithm: impl FnOnce(Call, Option<Region>) -> F,
    ) -> Operation<T> {
        let engine = self.engine();
        let id = self.next_call();
        // The other ranks would wait for this one for ever.
        let signature = signature.inspect_err(|error| drop(engine.intervene(|core| core.protocol.break_for(error))));
        let started = signature.and_then(|signature| {
            let call = |op| Call { engine: engine.clone(), op, id, signature };
            let op = engine.call(id, |op| Box::pin(algorithm(call(op), buffer.take())))?;
            Ok(self.wait_for(op, None, Purpose::Collective { call: id, signature }, output))
        });
        started.unwrap_or_else(|error| self.ended(Err(error), buffer.map_or(Content::Nothing, Content::Target), output))
    }
}
