//! Where one algorithm gives way to another. `docs/algorithms.md` has the measurements.

/// The same on every rank. Only tests use other values than the default, to force each algorithm.
#[derive(Clone, Copy, Debug)]
pub struct CutOvers {
    /// Up to here, sending to every rank takes at most one message more than log P rounds do.
    pub few_ranks: usize,
    /// Up to here, a rank can afford a link to every other.
    pub linked_whole: usize,
    /// Up to here, leaders send their short messages straight to each other. More take rounds of that radix.
    pub few_hosts: usize,
    /// Up to here, a leader can afford a link to every other for long data.
    pub linked_hosts: usize,
    /// A part up to this long costs less to copy in each round than to send by itself.
    pub small_part: usize,
    /// A message up to this long costs less to send whole in each round than to divide.
    pub small_message: usize,
    /// What a pipeline moves at a time. A piece of each operand fits a level 2 cache.
    pub piece: usize,
    /// What the backend between hosts would rather be given at a time, if that is more.
    pub backend_piece: usize,
}

impl Default for CutOvers {
    fn default() -> Self {
        Self {
            few_ranks: 4,
            linked_whole: 16,
            few_hosts: 8,
            linked_hosts: 128,
            small_part: 4 << 10,
            small_message: 16 << 10,
            piece: 256 << 10,
            backend_piece: 0,
        }
    }
}

impl CutOvers {
    /// Whether `ranks` reduce `len` bytes fastest in log P rounds.
    pub(super) fn reduces_whole(&self, len: usize, ranks: usize) -> bool {
        // The alternatives, slices and a chain, take a step for each rank.
        len <= self.longest_doubled(ranks).max((ranks * self.small_part).min(4 * self.piece))
    }

    /// The longest operand that goes whole however few `ranks` there are. Between two, slices save no bytes.
    #[inline]
    pub(super) fn longest_doubled(&self, ranks: usize) -> usize {
        if ranks == 2 { 2 * self.small_message } else { self.small_message }
    }

    /// The longest part that two ranks swap as a round: what a link in memory sends at once.
    #[inline]
    pub(super) fn longest_swapped(&self) -> usize {
        4 * self.small_message
    }

    /// Up to here, an algorithm among `ranks` may work on its whole buffer at once, so that must be contiguous.
    #[inline]
    pub fn longest_whole(&self, ranks: usize) -> usize {
        self.longest_doubled(ranks).max(ranks * self.small_part)
    }

    /// The piece of a slice on one host. Through a socket, each costs three control frames and their system calls.
    pub(super) fn slice_piece(&self, in_memory: bool) -> usize {
        if in_memory { self.piece } else { self.offered_piece() }
    }

    /// The most that is copied to the arena at once, for ranks that copy it out again: some 100 µs.
    pub(super) fn longest_staged(&self) -> usize {
        4 * self.piece
    }

    /// The piece of a chain through `ranks`: short enough that filling the chain takes no longer than the rest.
    pub(super) fn chain_piece(&self, len: usize, ranks: usize) -> usize {
        (len / ranks).max(self.small_message).min(self.piece)
    }

    // Across hosts.

    /// Between two hosts, slices would save no bytes.
    pub(super) fn reduces_whole_across(&self, len: usize, hosts: usize) -> bool {
        let longest = if hosts == 2 { usize::MAX } else { hosts * self.small_part };
        len <= longest.min(self.eager_piece()).max(self.small_message)
    }

    /// The longest broadcast that goes whole with the first messages. One host sends several copies of those.
    pub(super) fn longest_carried(&self, hosts: usize) -> usize {
        4 * self.small_message / (hosts.min(self.few_hosts) / 2)
    }

    /// Whether a chain of `hosts` fills soon enough. Its links carry one flow each, where those of the trees carry two.
    pub(super) fn broadcasts_by_chain(&self, len: usize, hosts: usize) -> bool {
        hosts == 2 || len / self.eager_piece() >= hosts
    }

    /// The most that TCP sends at once, with no round trip before it.
    fn eager_piece(&self) -> usize {
        self.piece.div_ceil(2)
    }

    /// The usual piece on a link between hosts.
    fn link_piece(&self) -> usize {
        self.eager_piece().max(self.backend_piece)
    }

    /// One that is worth the frames of an offer.
    fn offered_piece(&self) -> usize {
        self.backend_piece.max(2 * self.piece)
    }

    /// The piece of a part that goes straight to its reader, from a rank with so many `peers`. To a single one, a long
    /// part goes without a copy and over several connections. To more, that would make so many flows that TCP collapses.
    pub(super) fn piece_of_part(&self, len: usize, peers: usize) -> usize {
        if peers == 1 && len >= 16 * self.piece { 16 * self.piece } else { self.link_piece() }
    }

    /// The piece of `len` bytes that pass over so many links in a row: short enough that filling those takes a quarter
    /// of the time at most. Only a run long enough for several connections is offered.
    pub(super) fn piece_across(&self, len: usize, hops: usize) -> usize {
        match len / hops {
            run if run >= 64 * self.piece => self.offered_piece(),
            _ if hops == 1 => self.link_piece(),
            run => (run / 4).max(self.small_part).min(self.link_piece()),
        }
    }

    /// The piece of a host's slice. A leader holds a few from each host, and one from each is 64 usual pieces at most:
    /// 8 MiB over TCP.
    pub(super) fn piece_of_slice(&self, len: usize, hosts: usize, hops: usize) -> usize {
        self.piece_across(len, hops).min((32 * self.piece).max(64 * self.backend_piece).div_ceil(hosts))
    }
}
