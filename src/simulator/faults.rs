//! What befalls a simulated job, and when.

use fastrand::Rng;

use crate::{Rank, progress::Hosts};

/// In ticks, of which a peer timeout has twenty.
pub const TIMEOUT: usize = 20;
/// Outlasts whatever the others do about it.
pub const LONG: usize = 8 * TIMEOUT;

#[derive(Clone, Debug)]
pub enum Fault {
    Crash(Rank),
    /// These crash all at once.
    Outage(Vec<Rank>),
    /// Each of these lasts so many ticks.
    Stop(Vec<Rank>, usize),
    /// These ranks on one side, and all others on the other.
    Partition(Vec<Rank>, usize),
    /// Likewise, but connections end and dials are refused. Of four ends of links that resume, so many take their peer
    /// for crashed, as the ends of all other links do.
    Firewall(Vec<Rank>, usize, u8),
}

/// Faults in their order, each with the steps that pass before it.
pub type Schedule = Vec<(usize, Fault)>;

/// Splits each host that a partition would divide: the network lies between hosts.
pub fn fit_hosts(mut hosts: Hosts, schedule: &Schedule) -> Hosts {
    for (_, fault) in schedule {
        if let Fault::Partition(side, _) | Fault::Firewall(side, ..) = fault {
            let places =
                Vec::from_iter(hosts.of_rank.iter().enumerate().map(|(rank, &host)| (host, side.contains(&rank))));
            hosts.of_rank = places.iter().map(|place| places.iter().position(|it| it == place).unwrap()).collect();
        }
    }
    hosts
}

/// Up to three faults of any kind and length, the later ones perhaps amid the recovery from the earlier.
pub fn random_schedule(size: usize, random: &mut Rng) -> Schedule {
    let fault = |_| {
        let rank = if random.u8(..4) == 0 { 0 } else { random.usize(..size) };
        let ticks = [random.usize(1..TIMEOUT), random.usize(TIMEOUT - 4..TIMEOUT + 4), LONG][random.usize(..3)];
        let side = (0..size).filter(|&other| other == rank || random.u8(..3) == 0).collect();
        let fault = match random.u8(..5) {
            0 => Fault::Stop(vec![rank], ticks),
            1 => Fault::Partition(side, ticks),
            2 => Fault::Firewall(side, ticks, random.u8(..=4)),
            _ => Fault::Crash(rank),
        };
        let longest_wait = [10, 40, 150][random.usize(..3)] * size;
        (random.usize(1..longest_wait), fault)
    };
    Vec::from_iter((0..3).map(fault))[..random.usize(1..=3)].into()
}
