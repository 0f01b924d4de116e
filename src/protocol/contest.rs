//! Whether a peer's long heap messages come quicker [relayed](super::relay) or by the kernel's copy.
//!
//! That depends on the processor, the size of the pages, which cores share a cache, and whether the data was just written.
//! Either way can take several times as long as the other. So a receiver times both now and then, and keeps the quicker.

use std::time::Instant;

use rustc_hash::FxHashMap;

/// Each way is judged by its best of so many spells. The first finds the caches cold, and an interrupt may spoil another.
const HEATS: u16 = 3;
/// The spells between two trials. They double for as long as the same way wins.
const SHORTEST_REST: u16 = 8;
const LONGEST_REST: u16 = 256;
/// The kernel's copy must be this much quicker. It leaves lines in the other core's cache, which costs time afterwards.
const HANDICAP: f32 = 1.125;
/// A spell ends after this many bytes, even if the peer never pauses.
const LONGEST_SPELL: usize = 64 << 20;

/// Transfers that are alike enough to be compared.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Kind {
    is_exchange: bool,
    has_mapped_destination: bool,
    /// The length, to within a factor of four.
    magnitude: u8,
}

impl Kind {
    pub fn new(len: usize, is_exchange: bool, has_mapped_destination: bool) -> Self {
        Self { is_exchange, has_mapped_destination, magnitude: (len.ilog2() / 2) as u8 }
    }
}

struct Contest {
    relay_leads: bool,
    /// The last spells before a verdict are the heats of the leader, and then those of the other way.
    spells_left: u16,
    last_rest: u16,
    /// The fewest seconds a byte in those heats, without and with the relay.
    best: [f32; 2],
}

impl Default for Contest {
    fn default() -> Self {
        Self { relay_leads: false, spells_left: 2 * HEATS, last_rest: 0, best: [f32::INFINITY; 2] }
    }
}

impl Contest {
    fn relays(&self) -> bool {
        self.relay_leads != (self.spells_left <= HEATS)
    }

    fn record(&mut self, pace: f32) {
        if self.spells_left <= 2 * HEATS {
            let best = &mut self.best[usize::from(self.relays())];
            *best = best.min(pace);
        }
        self.spells_left -= 1;
        if self.spells_left == 0 {
            let [direct, relayed] = self.best;
            let relay_leads = relayed < direct * HANDICAP;
            let doubled = if relay_leads == self.relay_leads { 2 * self.last_rest } else { 0 };
            let rest = doubled.clamp(SHORTEST_REST, LONGEST_REST);
            *self = Self { relay_leads, spells_left: rest + 2 * HEATS, last_rest: rest, ..Self::default() };
        }
    }
}

/// A stretch in which transfers from the peer are under way. They slow each other, so they are timed together.
struct Spell {
    /// That of its first transfer.
    kind: Kind,
    began: Instant,
    transfers: usize,
    bytes: usize,
}

#[derive(Default)]
pub struct Contests {
    by_kind: FxHashMap<Kind, Contest>,
    spell: Option<Spell>,
}

impl Contests {
    /// Begins to time a transfer, and says whether it is to be relayed.
    pub fn enter(&mut self, kind: Kind, now: Instant) -> bool {
        let spell = self.spell.get_or_insert(Spell { kind, began: now, transfers: 0, bytes: 0 });
        spell.transfers += 1;
        self.by_kind.entry(spell.kind).or_default().relays()
    }

    /// A transfer of `len` bytes that had entered has ended.
    pub fn leave(&mut self, len: usize, now: Instant) {
        let Some(spell) = &mut self.spell else { return };
        (spell.transfers, spell.bytes) = (spell.transfers - 1, spell.bytes + len);
        if spell.transfers == 0 || spell.bytes >= LONGEST_SPELL {
            let pace = (now - spell.began).as_secs_f32() / spell.bytes as f32;
            self.by_kind.entry(spell.kind).or_default().record(pace);
            (spell.began, spell.bytes) = (now, 0);
            self.spell.take_if(|spell| spell.transfers == 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const LEN: usize = 1 << 20;

    /// How many of `count` transfers are relayed, if `micros` gives the time of each by its number and its way.
    fn relayed(contests: &mut Contests, len: usize, count: usize, micros: impl Fn(usize, bool) -> u64) -> usize {
        let now = Instant::now();
        let transfer = |&number: &usize| {
            let relays = contests.enter(Kind::new(len, false, false), now);
            contests.leave(len, now + Duration::from_micros(micros(number, relays)));
            relays
        };
        (0..count).filter(transfer).count()
    }

    fn taking(direct: u64, relayed: u64) -> impl Fn(usize, bool) -> u64 {
        move |_, relays| if relays { relayed } else { direct }
    }

    #[test]
    fn the_slower_way_is_only_tried_ever_more_seldom() {
        let of_1000 = |(direct, relay)| relayed(&mut Contests::default(), LEN, 1000, taking(direct, relay));
        // Eight trials, after rests of 0, 8, 16, 32, 64, 128, 256 and 256 spells.
        assert_eq!([(100, 150), (100, 110), (600, 140)].map(of_1000), [24, 976, 976]);
    }

    #[test]
    fn a_change_is_noticed_within_one_rest_and_spoilt_heats_are_not_taken_for_one() {
        let contests = &mut Contests::default();
        relayed(contests, LEN, 1000, taking(100, 50));
        relayed(contests, LEN, usize::from(LONGEST_REST + 4 * HEATS), taking(100, 150));
        let mostly_interrupted = |number, relays| if number % 3 > 0 { 9000 } else { taking(100, 150)(number, relays) };
        assert!(relayed(contests, LEN, 1000, mostly_interrupted) <= 24);
    }

    #[test]
    fn each_size_has_a_verdict_of_its_own() {
        let contests = &mut Contests::default();
        relayed(contests, LEN, 6, taking(100, 50));
        relayed(contests, 16 * LEN, 6, taking(1000, 2000));
        assert_eq!([LEN, 16 * LEN].map(|len| relayed(contests, len, 8, taking(1, 1))), [8, 0]);
    }

    #[test]
    fn a_peer_that_never_pauses_is_judged_too() {
        let (mut contests, kind, mut now) = (Contests::default(), Kind::new(LEN, false, false), Instant::now());
        let mut relays = contests.enter(kind, now);
        let overlapping = |_: &usize| {
            now += Duration::from_micros(if relays { 50 } else { 100 });
            relays = contests.enter(kind, now);
            contests.leave(LEN, now);
            relays
        };
        let per_spell = LONGEST_SPELL / LEN;
        assert_eq!((0..14 * per_spell).filter(overlapping).count(), 11 * per_spell);
    }
}
