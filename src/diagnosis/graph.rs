//! Who waits for whom. A collective is a node between the ranks that are in it and those that are not, so the graph
//! stays as small as the reports.

use std::collections::{BTreeMap, VecDeque};

use super::job_state::JobState;
use crate::{Rank, wire::report::Pending};

/// The shortest cycle is sought through this many nodes. Where more lie on cycles, a longer one may be shown.
const MOST_STARTS: usize = 512;

pub struct Graph<'a> {
    size: usize,
    /// By node: ranks, and then collectives. An edge from a rank bears the oldest operation that makes it.
    pub edges: Vec<BTreeMap<usize, Option<&'a Pending>>>,
    waiters: Vec<Vec<usize>>,
}

impl<'a> Graph<'a> {
    pub fn new(job: &JobState<'a>) -> Self {
        let size = job.size();
        let node_of: BTreeMap<_, _> = job.absent.keys().zip(size..).collect();
        let mut edges = vec![BTreeMap::new(); size];
        edges.extend(job.absent.values().map(|absent| absent.iter().map(|&rank| (rank, None)).collect()));
        for (rank, edges) in edges.iter_mut().enumerate().take(size) {
            for pending in job.stuck(rank) {
                if let Some(node) = pending.call().map(|call| node_of[&call]).or(job.peer(pending)) {
                    edges.entry(node).or_insert(Some(pending));
                }
            }
        }
        let mut waiters = vec![Vec::new(); edges.len()];
        for (node, edges) in edges.iter().enumerate() {
            edges.keys().for_each(|&awaited| waiters[awaited].push(node));
        }
        Self { size, edges, waiters }
    }

    /// The ranks that are waited for, and wait for nobody in particular.
    pub fn roots(&self) -> impl Iterator<Item = Rank> {
        (0..self.size).filter(|&rank| self.edges[rank].is_empty() && !self.waiters[rank].is_empty())
    }

    /// An operation of another rank's that waits for `rank` itself, with that rank.
    pub fn a_wait_for(&self, rank: Rank) -> Option<(Rank, &'a Pending)> {
        // The last is a collective, if any is.
        let node = *self.waiters[rank].last()?;
        let (waiter, awaited) = if node < self.size { (node, rank) } else { (*self.waiters[node].first()?, node) };
        Some((waiter, self.edges[waiter][&awaited]?))
    }

    /// The other ranks that wait for any of `ranks`, directly or through others, in ascending order.
    pub fn waiting_for(&self, ranks: &[Rank]) -> Vec<Rank> {
        let (mut is_reached, mut frontier) = (vec![false; self.edges.len()], ranks.to_vec());
        while let Some(node) = frontier.pop() {
            frontier
                .extend(self.waiters[node].iter().filter(|&&waiter| !std::mem::replace(&mut is_reached[waiter], true)));
        }
        ranks.iter().for_each(|&rank| is_reached[rank] = false);
        (0..self.size).filter(|&rank| is_reached[rank]).collect()
    }

    /// Each rank of a short cycle, with the operation in which it waits for the next.
    pub fn cycle(&self) -> Option<Vec<(Rank, &'a Pending)>> {
        let starts = self.cyclic_part().into_iter().take(MOST_STARTS);
        let nodes = starts.filter_map(|start| self.cycle_through(start)).min_by_key(Vec::len)?;
        let hops = nodes.iter().zip(nodes.iter().cycle().skip(1));
        Some(hops.filter_map(|(&node, next)| Some((node, self.edges[node][next]?))).collect())
    }

    /// The ranks that are left when nodes that nobody waits for are taken away, again and again.
    fn cyclic_part(&self) -> Vec<Rank> {
        let mut waiters = Vec::from_iter(self.waiters.iter().map(Vec::len));
        let mut free = Vec::from_iter((0..waiters.len()).filter(|&node| waiters[node] == 0));
        while let Some(node) = free.pop() {
            for &awaited in self.edges[node].keys() {
                waiters[awaited] -= 1;
                free.extend((waiters[awaited] == 0).then_some(awaited));
            }
        }
        (0..self.size).filter(|&rank| waiters[rank] > 0 && !self.edges[rank].is_empty()).collect()
    }

    fn cycle_through(&self, start: Rank) -> Option<Vec<usize>> {
        let (mut came_from, mut frontier) = (vec![None; self.edges.len()], VecDeque::from([start]));
        while came_from[start].is_none() {
            let node = frontier.pop_front()?;
            for &next in self.edges[node].keys() {
                if came_from[next].is_none() {
                    came_from[next] = Some(node);
                    frontier.push_back(next);
                }
            }
        }
        let mut nodes =
            Vec::from_iter(std::iter::successors(came_from[start], |&node| came_from[node].filter(|_| node != start)));
        nodes.reverse();
        Some(nodes)
    }
}
