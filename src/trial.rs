//! Choosing between two ways to move bytes by timing both.
//!
//! Which is quicker depends on the processor, and on whether two cores share a cache. A virtual machine is not told
//! that, and it changes as the machine is moved. So the way that is not in use is tried again now and then.

/// Each way is judged by its best of so many samples. The first finds cold caches, and an interrupt may spoil one.
pub const SAMPLES_PER_WAY: u16 = 3;
/// The samples between two trials. They double for as long as the same way wins.
pub const SHORTEST_REST: u16 = 8;
pub const LONGEST_REST: u16 = 256;

/// The two ways are `false` and `true`.
pub struct Trial {
    leader: bool,
    /// The last samples before a verdict are timed: first those of the leader, and then those of the other way.
    samples_left: u16,
    last_rest: u16,
    /// The fewest seconds a byte in those samples, by way.
    best: [f32; 2],
}

impl Trial {
    /// One that keeps to `leader` for `rest` samples before it times any.
    pub fn after(rest: u16, leader: bool) -> Self {
        Self { leader, samples_left: rest + 2 * SAMPLES_PER_WAY, last_rest: rest, best: [f32::INFINITY; 2] }
    }

    /// The way of the next sample.
    pub fn way(&self) -> bool {
        self.leader != (self.samples_left <= SAMPLES_PER_WAY)
    }

    /// That sample took `pace` seconds a byte. A `conclusive` one of the other way ends the trial.
    pub fn record(&mut self, pace: f32, conclusive: bool) {
        if self.samples_left <= 2 * SAMPLES_PER_WAY {
            let best = &mut self.best[usize::from(self.way())];
            *best = best.min(pace);
        }
        self.samples_left = if conclusive && self.samples_left <= SAMPLES_PER_WAY { 0 } else { self.samples_left - 1 };
        if self.samples_left == 0 {
            let winner = self.best[1] < self.best[0];
            let doubled = if winner == self.leader { 2 * self.last_rest } else { 0 };
            *self = Self::after(doubled.clamp(SHORTEST_REST, LONGEST_REST), winner);
        }
    }
}
