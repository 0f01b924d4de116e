//! What the processes of a cluster tell each other about who belongs to it.
//!
//! A [`Vote`] travels in frames. All else goes over connections of its own, as a [`Request`] and its [`Reply`], since it
//! must also pass between processes that have no link, or have cut it.

use std::{fmt, sync::Arc};

use super::{AddressRecord, Departure, GroupId, wire_enum, wire_struct};
use crate::Rank;

wire_struct! {
    /// Drawn at the founding.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ClusterId {
        pub number: u64,
    }
}

impl fmt::Display for ClusterId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "cluster {:016x}", self.number)
    }
}

wire_struct! {
    /// Names one call of `join_cluster`. Earlier ones sort first, as far as clocks agree.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct ProcessId {
        /// Nanoseconds since 1970.
        pub started: u64,
        pub nonce: u64,
    }
}

wire_struct! {
    /// A member, or a process that asks to be one.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct MemberRecord {
        pub name: String,
        pub process: ProcessId,
        pub incarnation: u64,
        /// The number by which links and frames know it. It is drawn at random, and never used again once its links have
        /// been cut. So nothing that is said of it can be taken for a later member.
        pub rank: Rank,
        /// `ip:port`, where it takes requests.
        pub address: String,
        pub links: AddressRecord,
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct FormerMember {
        pub name: String,
        pub incarnation: u64,
    }
}

wire_struct! {
    /// An epoch, as it began.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct EpochRecord {
        pub cluster: ClusterId,
        pub number: u64,
        /// Every group of an earlier epoch has a lower id, and every other group of this one a higher.
        pub group: GroupId,
        /// Whether the step that ended the epoch before has committed.
        pub committed: bool,
        pub members: Vec<Arc<MemberRecord>>,
        /// So many of the first members have committed a step. The rest are newcomers.
        pub holders: usize,
        pub departed: Vec<FormerMember>,
        /// Those that called `leave` in that step.
        pub leavers: Vec<Rank>,
    }
}

impl EpochRecord {
    pub fn member(&self, process: ProcessId) -> Option<&Arc<MemberRecord>> {
        self.members.iter().find(|member| member.process == process)
    }

    pub fn member_named(&self, name: &str) -> Option<&Arc<MemberRecord>> {
        self.members.iter().find(|member| member.name == name)
    }
}

wire_struct! {
    /// A step of a cluster's history. It is also all that there is to know about how the one before has ended.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Position {
        pub epoch: Arc<EpochRecord>,
        /// How many steps have committed in that epoch.
        pub step: u64,
    }
}

impl Position {
    pub fn id(&self) -> StepId {
        StepId { epoch: self.epoch.number, step: self.step }
    }

    /// How many of the first members have committed a step.
    pub fn holders(&self) -> usize {
        if self.step > 0 { self.epoch.members.len() } else { self.epoch.holders.min(self.epoch.members.len()) }
    }

    /// Who has gone since the last step that committed.
    pub fn departed(&self) -> &[FormerMember] {
        if self.step > 0 { &[] } else { &self.epoch.departed }
    }
}

wire_struct! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
    pub struct StepId {
        pub epoch: u64,
        pub step: u64,
    }
}

wire_struct! {
    /// What some members bring to an `advance`, combined.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Vote {
        pub ok: bool,
        /// The epoch's collectives have ended, so there is to be a new one in any case.
        pub renews: bool,
        /// The id of the proposal that all of them hold, or zero.
        pub proposal: u64,
        /// The most group ids that any has used in this epoch.
        pub groups: u64,
    }
}

impl Vote {
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        Self {
            ok: self.ok && other.ok,
            renews: self.renews || other.renews,
            proposal: if self.proposal == other.proposal { self.proposal } else { 0 },
            groups: self.groups.max(other.groups),
        }
    }
}

wire_struct! {
    /// The members that an epoch will have if these arrivals are admitted.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Proposal {
        pub id: u64,
        pub by: Rank,
        /// The number of the epoch in which it was made.
        pub epoch: u64,
        pub members: Vec<Arc<MemberRecord>>,
        pub arrivals: Vec<Arc<MemberRecord>>,
    }
}

impl Proposal {
    pub fn everyone(&self) -> impl Iterator<Item = &Arc<MemberRecord>> + Clone {
        self.members.iter().chain(&self.arrivals)
    }
}

wire_struct! {
    /// Orders the attempts to decide one step, as a ballot number does in Paxos. The first is the members' own, over links.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
    pub struct Attempt {
        pub number: u64,
        pub by: Rank,
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Accepted {
        pub attempt: Attempt,
        pub next: Position,
    }
}

wire_struct! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Absence {
        pub rank: Rank,
        pub how: Departure,
    }
}

wire_struct! {
    /// Where one member stands in a step that has yet to be decided.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Status {
        /// There once it has called `advance` or `leave`.
        pub vote: Option<Vote>,
        pub leaves: bool,
        pub promised: Attempt,
        pub accepted: Option<Accepted>,
        /// The members that it can have no link to any more.
        pub absent: Vec<Absence>,
        pub evicted: Vec<Rank>,
        pub is_put_out: bool,
        /// The members that it does not count as absent can decide among themselves.
        pub has_majority: bool,
    }
}

wire_enum! {
    /// Each may be made twice. Some wait for what they ask, up to a tenth of the peer timeout.
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub enum Question {
        /// To a seed: are you in a cluster? Answered by `Member`, `Seeking` or `Outside`, by `Wait` if it is pledged to
        /// one, and by `Yes` if it is the sender.
        0 => Find { from: Arc<MemberRecord>, cluster: Option<ClusterId> },
        /// To a leader, or with no `cluster` to a founder. Answered by `At`, `Wait`, `Seeking`, `Renew` or `Refused`.
        1 => Join { from: Arc<MemberRecord>, cluster: Option<ClusterId>, is_returning: bool },
        /// The receiver is to join no other cluster until it knows what has become of this one.
        2 => Pledge { founder: ProcessId, epoch: Arc<EpochRecord> },
        /// Answered by `At`, by `Wait` while the receiver is pledged to it, or else by `No`.
        3 => IsFounded { cluster: ClusterId },
        4 => Propose { cluster: ClusterId, proposal: Arc<Proposal> },
        /// The receiver is to open the links that it will need under that proposal. Answered by `Linked`.
        5 => Link { proposal: u64 },
        /// These three are answered by `Status`, by `At` if the step has been decided, or by `Behind`.
        6 => Poll { cluster: ClusterId, step: StepId, awaits_decision: bool },
        7 => Prepare { cluster: ClusterId, step: StepId, attempt: Attempt, awaits_vote: bool },
        8 => Accept { cluster: ClusterId, step: StepId, accepted: Accepted },
        9 => Learn { position: Position },
        /// From a member that has left. Answered by `Yes` once no request of the receiver's waits for it, or by `Behind`.
        10 => Drain { step: StepId, rank: Rank },
        11 => Ping,
    }
}

wire_struct! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub struct Request {
        /// Another process at that address answers `NotHere`.
        pub to: Option<ProcessId>,
        pub question: Question,
    }
}

wire_enum! {
    #[derive(Clone, Debug, PartialEq, Eq)]
    pub enum Reply {
        0 => Yes,
        1 => No,
        2 => Wait,
        3 => NotHere,
        /// `trouble` says why it has no majority, if it has none.
        4 => Member { cluster: ClusterId, epoch: u64, leader: Arc<MemberRecord>, trouble: Option<String> },
        /// It has never been a member. Of those like it that it knows, `first` started first.
        5 => Seeking { first: Arc<MemberRecord> },
        /// It has been a member, and is none now.
        6 => Outside,
        7 => At { position: Position },
        8 => Behind,
        /// The sender is to draw another rank, and ask again.
        9 => Renew,
        10 => Refused { why: String },
        11 => Linked { failed: Vec<Rank> },
        12 => Status { status: Arc<Status> },
    }
}
