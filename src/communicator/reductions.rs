//! Collectives that combine the ranks' elements.

use super::{
    Communicator, Operation,
    calls::{self, signature},
    operation::Output,
};
use crate::{
    Data, Payload, Rank, Target,
    collective::{self, Prefix, Share, SmallAllreduce, SmallScan, Star},
    op::{Operator, Reduce},
    protocol::Content,
    wire::Collective,
};

/// Reductions combine the elements at each position of all ranks' operands, which are equally long. The result has the
/// same bits on every rank, and in every run with the same ranks, hosts and settings. See [`op`](crate::op).
impl Communicator {
    /// Replaces every rank's `buffer` with the reduction of them all.
    ///
    /// The ranks of one host read each other's [`Buffer`](crate::Buffer)s in place.
    ///
    /// ```
    /// # async fn example(world: allhands::Communicator) -> allhands::Result<()> {
    /// let ranks = world.allreduce(1u32, allhands::op::Sum).await?;
    /// assert_eq!(ranks as usize, world.size());
    /// # Ok(()) }
    /// ```
    pub fn allreduce<B: Target>(&self, buffer: B, op: impl Reduce<B::Item>) -> Operation<B> {
        let ((buffer, checked), operator) = (self.take(buffer), Operator::new(op));
        let bytes = buffer.len();
        let collective = Collective::Allreduce { bytes, operator: operator.name() };
        let signature = match checked.and_then(|()| signature::<B::Item>(collective)) {
            Ok(signature) => signature,
            Err(error) => return self.refuse(error, Some(buffer), calls::buffer),
        };
        if Star::suits(self.roster(), bytes) && operator.is_builtin() {
            return self.call_in_star(signature, buffer, calls::buffer, Share::Operand(operator));
        }
        if let Some(rounds) = SmallAllreduce::widened(self.roster(), &buffer, &operator) {
            return self.call_in_rounds(signature, buffer, calls::buffer, rounds);
        }
        match SmallAllreduce::chosen(self.roster(), bytes, operator) {
            Ok(rounds) => self.call_in_rounds(signature, buffer, calls::buffer, rounds),
            Err(operator) => self.call_in(signature, buffer, calls::buffer, |call, mut buffer| async move {
                let outcome = collective::allreduce(&call, &mut buffer, &operator).await;
                call.end_in(buffer, bytes, outcome).await
            }),
        }
    }

    /// Gives the root the reduction of all ranks' `data`, and the others `None`.
    pub fn reduce<P: Payload>(
        &self,
        root: Rank,
        data: P,
        op: impl Reduce<P::Item>,
    ) -> Operation<Option<Data<P::Item>>> {
        let operator = Operator::new(op);
        let name = operator.name();
        let collective = |bytes| self.check_root(root).map(|root| Collective::Reduce { root, bytes, operator: name });
        self.call_with(data, collective, calls::data_if_any, |call, data| async move {
            let result = collective::reduce(&call, root, data, &operator).await;
            call.end(result.map(|result| result.map_or(Content::Nothing, Content::Data))).await
        })
    }

    /// Reduces all ranks' `data`, and gives each rank a slice of the result, in rank order.
    ///
    /// Each rank gets `len / size` elements, and the first `len % size` ranks one more.
    pub fn reduce_scatter<P: Payload>(&self, data: P, op: impl Reduce<P::Item>) -> Operation<Data<P::Item>> {
        let operator = Operator::new(op);
        let name = operator.name();
        let collective = |bytes| Ok(Collective::ReduceScatter { bytes, operator: name });
        self.call_with(data, collective, calls::data, |call, data| async move {
            call.end(collective::reduce_scatter(&call, data, &operator).await.map(Content::Data)).await
        })
    }

    /// Replaces each rank's `buffer` with the reduction of those of all ranks up to and including it.
    pub fn scan<B: Target>(&self, buffer: B, op: impl Reduce<B::Item>) -> Operation<B> {
        self.scan_as(Prefix::Inclusive, buffer, Operator::new(op), calls::buffer)
    }

    /// As [`scan`](Self::scan), without each rank's own buffer. Rank 0 gets `None`.
    pub fn exclusive_scan<B: Target>(&self, buffer: B, op: impl Reduce<B::Item>) -> Operation<Option<B>> {
        let output: Output<_> = match self.rank() {
            0 => |done| calls::buffer::<B>(done).map(|_| None),
            _ => |done| calls::buffer(done).map(Some),
        };
        self.scan_as(Prefix::Exclusive, buffer, Operator::new(op), output)
    }

    fn scan_as<B: Target, T: Send>(&self, prefix: Prefix, buffer: B, op: Operator, output: Output<T>) -> Operation<T> {
        let (buffer, checked) = self.take(buffer);
        let bytes = buffer.len();
        let collective = match prefix {
            Prefix::Inclusive => Collective::Scan { bytes, operator: op.name() },
            Prefix::Exclusive => Collective::ExclusiveScan { bytes, operator: op.name() },
        };
        let signature = match checked.and_then(|()| signature::<B::Item>(collective)) {
            Ok(signature) => signature,
            Err(error) => return self.refuse(error, Some(buffer), output),
        };
        if let Some(rounds) = SmallScan::widened(self.roster(), &buffer, &op, prefix) {
            return self.call_in_rounds(signature, buffer, output, rounds);
        }
        match SmallScan::chosen(self.roster(), &buffer, op, prefix) {
            Ok(rounds) => self.call_in_rounds(signature, buffer, output, rounds),
            Err(op) => self.call_in(signature, buffer, output, |call, mut buffer| async move {
                let outcome = collective::scan(&call, &mut buffer, &op, prefix).await;
                call.end_in(buffer, bytes, outcome).await
            }),
        }
    }
}
