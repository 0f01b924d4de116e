//! Shares the CPUs out among the ranks.

use std::collections::BTreeMap;

use crate::{Rank, sys::host};

type Cpu = usize;

/// Moves this thread from share to share, for each rank to inherit its own.
pub struct Binding {
    allowed: Vec<Cpu>,
    shares: Vec<Vec<Cpu>>,
}

/// Dropping it moves the thread back.
pub struct Bound<'a>(&'a Binding);

impl Binding {
    /// `None` if the ranks do not fit, or the CPUs are unknown.
    pub fn plan(ranks: usize) -> Option<Self> {
        let (allowed, mut cores) = (host::allowed_cpus(), BTreeMap::<_, Vec<Cpu>>::new());
        allowed.iter().for_each(|&cpu| cores.entry(host::core_of(cpu)).or_default().push(cpu));
        Some(Self { allowed, shares: share_out(&Vec::from_iter(cores.into_values()), ranks)? })
    }

    pub fn enter(&self, rank: Rank) -> Bound<'_> {
        // Binding only buys speed, so a sandbox that forbids it should not fail the job.
        if let Err(error) = host::set_allowed_cpus(&self.shares[rank]) {
            tracing::warn!("cannot bind rank {rank} to CPUs {:?}: {error}", self.shares[rank]);
        }
        Bound(self)
    }
}

impl Drop for Bound<'_> {
    fn drop(&mut self) {
        _ = host::set_allowed_cpus(&self.0.allowed);
    }
}

/// Whole cores if they go round, else hardware threads. The remainder stays idle: a collective runs at the pace of
/// its slowest rank.
fn share_out(cores: &[Vec<Cpu>], ranks: usize) -> Option<Vec<Vec<Cpu>>> {
    if ranks <= cores.len() {
        return Some(cores.chunks(cores.len() / ranks).take(ranks).map(<[_]>::concat).collect());
    }
    let cpus = cores.concat();
    (ranks <= cpus.len()).then(|| cpus.chunks(cpus.len() / ranks).take(ranks).map(<[_]>::to_vec).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_split_only_when_there_are_too_few() {
        let cores = [vec![0, 4], vec![1, 5], vec![2, 6], vec![3, 7]];
        assert_eq!(share_out(&cores, 2).unwrap(), [[0, 4, 1, 5], [2, 6, 3, 7]]);
        assert_eq!(share_out(&cores, 3).unwrap(), [[0, 4], [1, 5], [2, 6]]);
        assert_eq!(share_out(&cores, 5).unwrap(), [[0], [4], [1], [5], [2]]);
        assert_eq!(share_out(&cores, 9), None);
    }
}
