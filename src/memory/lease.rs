//! A peer's right to read memory of the arena in place.

pub trait Lease: Send + Sync {
    /// True once the peer has let go or is known to be dead, and from then on.
    /// It makes no system call, since the protocol asks under its lock.
    fn is_released(&self) -> bool;

    /// Asks the kernel whether the peer is dead, for `is_released` to report.
    fn refresh(&self) {}
}

pub(super) type Leases = Vec<Box<dyn Lease>>;

/// Forgets the leases that are known to have ended, and says whether that was all of them.
pub(super) fn all_released(leases: &mut Leases) -> bool {
    leases.retain(|lease| !lease.is_released());
    leases.is_empty()
}

/// As [`all_released`], after a [refresh](Lease::refresh) of each.
pub(super) fn all_released_after_refresh(leases: &mut Leases) -> bool {
    leases.iter().filter(|lease| !lease.is_released()).for_each(|lease| lease.refresh());
    all_released(leases)
}
