//! Collectives that move data unchanged.

use std::mem;

use super::{
    Communicator, Operation,
    calls::{self, signature},
    operation,
};
use crate::{
    Data, Element, Error, ErrorKind, Payload, Rank, Result, Target,
    collective::{self, Barrier, Share, SmallAllgather, SmallAlltoall, SmallBroadcast, Star},
    memory::{ElementType, Region, SealedPayload, Span},
    protocol::{Completion, Content},
    wire::{Collective, Signature},
};

/// Collectives pair up by scope and by the order of their calls, and none resolves before every rank has called it.
///
/// Ranks that disagree on a call's kind, root, element type, operator or fixed length all get
/// [`Mismatch`](ErrorKind::Mismatch). A collective that fails on any rank, for a bad argument too, ends the collectives
/// of this communicator and its scopes on every rank. Messages go on, and so do other groups.
impl Communicator {
    /// Resolves once every rank has called it.
    pub fn barrier(&self) -> Operation<()> {
        self.barrier_as(Signature { collective: Collective::Barrier, element: ElementType::default() })
    }

    /// A barrier in which the ranks compare `signature`.
    #[inline]
    pub(super) fn barrier_as(&self, signature: Signature) -> Operation<()> {
        if Star::suits(self.roster(), 0) {
            return self.call_in_star(signature, Region::default(), operation::unit, Share::Part);
        }
        match Barrier::chosen(self.roster()) {
            Some(rounds) => self.call_in_rounds(signature, Region::default(), operation::unit, rounds),
            None => self.barrier_across_hosts(signature),
        }
    }

    #[inline(never)]
    fn barrier_across_hosts(&self, signature: Signature) -> Operation<()> {
        self.call(Ok(signature), operation::unit, |call| async move {
            call.end(collective::barrier(&call).await.map(|()| Content::Nothing)).await
        })
    }

    /// Gives every rank the root's data. No other rank needs to know its length, and what they pass is ignored.
    /// To send a layout, [pack](crate::Layout::pack) it.
    ///
    /// The ranks of one host read a large message in place, from at most one copy.
    ///
    /// # Errors
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if the root passes `None`.
    pub fn broadcast<T: Element>(&self, root: Rank, data: Option<Data<T>>) -> Operation<Data<T>> {
        let signature = self.check_root(root).and_then(|narrow_root| {
            self.check_given(root, data.is_some(), "data")?;
            signature::<T>(Collective::Broadcast { root: narrow_root })
        });
        let data = data.unwrap_or_default().into_span();
        self.call(signature, calls::data, |call| async move {
            call.end(collective::broadcast(&call, root, data).await.map(Content::Data)).await
        })
    }

    /// Fills every rank's `buffer` with the root's. All are equally long.
    pub fn broadcast_in_place<B: Target>(&self, root: Rank, buffer: B) -> Operation<B> {
        let (buffer, checked) = self.take(buffer);
        let bytes = buffer.len();
        let checked = checked
            .and_then(|()| self.check_root(root))
            .and_then(|root| signature::<B::Item>(Collective::BroadcastInPlace { root, bytes }));
        let signature = match checked {
            Ok(signature) => signature,
            Err(error) => return self.refuse(error, Some(buffer), calls::buffer),
        };
        if Star::suits(self.roster(), bytes) {
            return self.call_in_star(signature, buffer, calls::buffer, Share::OnlyFrom(root));
        }
        if let Some(rounds) = SmallBroadcast::chosen(self.roster(), root, bytes) {
            return self.call_in_rounds(signature, buffer, calls::buffer, rounds);
        }
        self.call_in(signature, buffer, calls::buffer, |call, mut buffer| async move {
            let outcome = collective::broadcast_in_place(&call, root, &mut buffer).await;
            call.end_in(buffer, bytes, outcome).await
        })
    }

    /// Gives the root the parts of all ranks, in rank order, and the others `None`. Parts may differ in length.
    pub fn gather<P: Payload>(&self, root: Rank, part: P) -> Operation<Option<Vec<Data<P::Item>>>> {
        let collective = |_| self.check_root(root).map(|root| Collective::Gather { root });
        self.call_with(part, collective, calls::parts_if_any, |call, part| async move {
            let parts = collective::gather(&call, root, part).await;
            call.end(parts.map(|parts| parts.map_or(Content::Nothing, Content::Parts))).await
        })
    }

    /// As [`allgather_into`](Self::allgather_into), for the root alone. Any other rank gets its buffer back as it was,
    /// which may be empty, and no offsets.
    pub fn gather_into<B: Target>(
        &self,
        root: Rank,
        part: impl Payload<Item = B::Item>,
        buffer: B,
    ) -> Operation<(B, Vec<usize>)> {
        self.fill_with_parts(Some(root), part, buffer)
    }

    /// Gives each rank its one of the root's `parts`, which may differ in length. What other ranks pass is ignored.
    ///
    /// # Errors
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) unless the root passes one part for each rank.
    pub fn scatter<T: Element>(&self, root: Rank, parts: Option<Vec<Data<T>>>) -> Operation<Data<T>> {
        let parts = parts.filter(|_| self.rank() == root);
        let signature = self.check_root(root).and_then(|narrow_root| {
            self.check_given(root, parts.is_some(), "parts")?;
            parts.as_ref().map_or(Ok(()), |parts| self.check_part_count(parts.len(), true))?;
            signature::<T>(Collective::Scatter { root: narrow_root })
        });
        let parts = parts.into_iter().flatten().map(Data::into_span).collect();
        self.call(signature, calls::data, |call| async move {
            call.end(collective::scatter(&call, root, parts).await.map(Content::Data)).await
        })
    }

    /// Gives every rank the parts of all ranks, in rank order.
    ///
    /// Parts may differ in length, and no rank needs to know another's. A part from [`alloc`](Self::alloc) reaches the
    /// ranks on this host without a copy.
    pub fn allgather<P: Payload>(&self, part: P) -> Operation<Vec<Data<P::Item>>> {
        let collective = |_| Ok(Collective::Allgather);
        self.call_with(part, collective, calls::parts, |call, part| async move {
            call.end(collective::allgather(&call, part).await.map(Content::Parts)).await
        })
    }

    /// Lays the parts of all ranks end to end in the front of `buffer`. They may differ in length, and no rank needs to know
    /// another's.
    ///
    /// It resolves to the buffer and `size + 1` offsets: rank `r`'s elements are at `offsets[r]..offsets[r + 1]`.
    ///
    /// # Errors
    /// [`TooLarge`](ErrorKind::TooLarge) if the parts do not fit. As any failure does, that ends this communicator's collectives.
    pub fn allgather_into<B: Target>(
        &self,
        part: impl Payload<Item = B::Item>,
        buffer: B,
    ) -> Operation<(B, Vec<usize>)> {
        self.fill_with_parts(None, part, buffer)
    }

    /// That of the `root`, or else of every rank.
    fn fill_with_parts<B: Target>(
        &self,
        root: Option<Rank>,
        part: impl Payload,
        buffer: B,
    ) -> Operation<(B, Vec<usize>)> {
        let (buffer, checked) = self.take(buffer);
        let checked = checked.and_then(|()| {
            let root = root.map(|root| self.check_root(root)).transpose()?;
            let collective = root.map_or(Collective::AllgatherInto, |root| Collective::GatherInto { root });
            Ok((signature::<B::Item>(collective)?, self.keep(part)?))
        });
        let (signature, part) = match checked {
            Ok(checked) => checked,
            Err(error) => return self.refuse(error, Some(buffer), buffer_and_offsets),
        };
        self.call_in(signature, buffer, buffer_and_offsets, move |call, mut buffer| async move {
            let bytes = buffer.len();
            let lens = match root {
                Some(root) => collective::gather_into(&call, root, part, &mut buffer).await,
                None => collective::allgather_into(&call, part, &mut buffer).await,
            };
            let mut done = call.end_in(buffer, bytes, lens.as_ref().map(drop).map_err(Error::clone)).await;
            if let (Content::Target(buffer), Ok(lens)) = (&mut done.content, lens) {
                done.content = Content::Value(Box::new((mem::take(buffer), lens)));
            }
            done
        })
    }

    /// Fills `buffer` with the parts of all ranks. It holds one part for each, all of one length, and this rank's is
    /// already in its place.
    ///
    /// # Errors
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if the length is not a multiple of the size.
    pub fn allgather_in_place<B: Target>(&self, buffer: B) -> Operation<B> {
        let (buffer, checked) = self.take(buffer);
        let bytes = buffer.len();
        let checked = checked
            .and_then(|()| self.check_divides::<B::Item>(bytes))
            .and_then(|()| signature::<B::Item>(Collective::AllgatherInPlace { bytes }));
        let signature = match checked {
            Ok(signature) => signature,
            Err(error) => return self.refuse(error, Some(buffer), calls::buffer),
        };
        if Star::suits(self.roster(), bytes) {
            return self.call_in_star(signature, buffer, calls::buffer, Share::Part);
        }
        if let Some(rounds) = SmallAllgather::chosen(self.roster(), &buffer) {
            return self.call_in_rounds(signature, buffer, calls::buffer, rounds);
        }
        self.call_in(signature, buffer, calls::buffer, |call, mut buffer| async move {
            let outcome = collective::allgather_in_place(&call, &mut buffer).await;
            call.end_in(buffer, bytes, outcome).await
        })
    }

    /// Sends each rank its one of `parts`, and returns the part from each, both in rank order. Parts may differ in
    /// length.
    ///
    /// # Errors
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) unless there is one part for each rank.
    pub fn alltoall<P: Payload>(&self, parts: impl IntoIterator<Item = P>) -> Operation<Vec<Data<P::Item>>> {
        // The iterator may be endless.
        let parts: Vec<Span> = match parts.into_iter().take(self.size() + 1).map(|part| self.keep(part)).collect() {
            Ok(parts) => parts,
            Err(error) => return self.refuse(error, None, calls::parts),
        };
        let counted = self.check_part_count(parts.len(), parts.len() <= self.size());
        self.call(counted.and_then(|()| signature::<P::Item>(Collective::Alltoall)), calls::parts, |call| async move {
            call.end(collective::alltoall(&call, parts).await.map(Content::Parts)).await
        })
    }

    /// As [`alltoall`](Self::alltoall), for equal parts that lie end to end, in `parts` and in `buffer`.
    ///
    /// # Errors
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) unless the two have one length, a multiple of the size.
    pub fn alltoall_into<B: Target>(&self, parts: impl Payload<Item = B::Item>, buffer: B) -> Operation<B> {
        let (mut buffer, checked) = self.take(buffer);
        let bytes = buffer.len();
        let checked = checked.and_then(|()| {
            let signature = signature::<B::Item>(Collective::AlltoallInto { bytes })?;
            check_same_len(size_of::<B::Item>(), SealedPayload::view(&parts)?.len(), bytes)?;
            self.check_divides::<B::Item>(bytes).map(|()| signature)
        });
        let signature = match checked {
            Ok(signature) => signature,
            Err(error) => return self.refuse(error, Some(buffer), calls::buffer),
        };
        if let Some(rounds) =
            SealedPayload::view(&parts).ok().and_then(|parts| SmallAlltoall::chosen(self.roster(), &parts, &mut buffer))
        {
            return self.call_in_rounds(signature, buffer, calls::buffer, rounds);
        }
        let parts = match self.keep(parts) {
            Ok(parts) => parts,
            Err(error) => return self.refuse(error, Some(buffer), calls::buffer),
        };
        self.call_in(signature, buffer, calls::buffer, |call, mut buffer| async move {
            let outcome = collective::alltoall_into(&call, parts, &mut buffer).await;
            call.end_in(buffer, bytes, outcome).await
        })
    }

    fn check_given(&self, root: Rank, is_given: bool, what: &str) -> Result<()> {
        if is_given || self.rank() != root {
            return Ok(());
        }
        let message = format!("rank {root} is the root, but passed `None`; the root must pass `Some({what})`");
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }

    fn check_part_count(&self, count: usize, is_exact: bool) -> Result<()> {
        let size = self.size();
        if count == size {
            return Ok(());
        }
        let count = if is_exact { count.to_string() } else { format!("more than {size}") };
        let message =
            format!("the number of parts is {count}, for {size} ranks; give one for each rank, empty if need be");
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }
}

fn buffer_and_offsets<B: Target>(Completion { error, content, .. }: Completion) -> Result<(B, Vec<usize>)> {
    let (content, lens) = match content {
        content @ Content::Value(_) => {
            let (buffer, lens): (Region, Vec<usize>) = content.into_value().expect("that is what it makes");
            (Content::Target(buffer), lens)
        }
        content => (content, Vec::new()),
    };
    let mut offsets = Vec::from_iter(lens.first().map(|_| 0));
    lens.iter().for_each(|len| offsets.push(offsets[offsets.len() - 1] + len / size_of::<B::Item>()));
    Ok((operation::target(error, content)?, offsets))
}

fn check_same_len(element: usize, parts_bytes: usize, buffer_bytes: usize) -> Result<()> {
    if parts_bytes == buffer_bytes {
        return Ok(());
    }
    let (parts, buffer) = (parts_bytes / element, buffer_bytes / element);
    let message = format!("the parts have {parts} elements in all, and the buffer {buffer}; make them equally long");
    Err(Error::new(ErrorKind::InvalidArgument, message))
}
