//! The first message from each end of a connection, from which both work out how they will talk.

use std::{io, ops::RangeInclusive};

use super::random;
use crate::wire::{self, Wire, wire_enum, wire_struct};

const MAGIC: [u8; 8] = *b"allhands";
/// What all releases have in common of the magic.
const FAMILY: &[u8] = b"allh";

/// What one end can speak.
#[derive(Clone, Debug)]
pub struct Abilities {
    pub versions: RangeInclusive<u16>,
    pub features: u64,
}

impl Default for Abilities {
    fn default() -> Self {
        Self { versions: wire::OLDEST_VERSION..=wire::VERSION, features: wire::FEATURES }
    }
}

wire_enum! {
    /// What one end asks of a connection.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Demand {
        /// Its user has turned encryption off.
        0 => Plain,
        /// It sees a peer on its own host. That may be a proxy, so the other end may know better.
        1 => Either,
        2 => Encrypted,
        3 => Certificates,
    }
}

wire_struct! {
    /// How a greeting begins in every version, so that any two can tell whether they have one in common.
    struct Opening {
        pub magic: [u8; 8],
        pub newest: u16,
        pub oldest: u16,
    }
}

wire_struct! {
    struct Offer {
        pub features: u64,
        pub demand: Demand,
        pub nonce: [u8; 21],
    }
}

/// Its length is the same in every version. An end that hung up with bytes unread would send a reset, which might
/// overtake the greeting that says why.
#[derive(Clone, Copy)]
pub struct Greeting(pub [u8; Self::LEN]);

/// What two greetings come to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agreement {
    pub version: u16,
    pub features: u64,
    pub is_encrypted: bool,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Disagreement {
    /// The two of their ranges that are nearest to each other.
    #[error("the two ends speak wire versions {ours} and {theirs}; build every rank with the same allhands release")]
    Version { ours: u16, theirs: u16 },
    #[error("only one of the two ends has encryption turned off; give every rank the same ALLHANDS_ENCRYPTION")]
    Encryption,
    #[error(
        "only one of the two ends uses TLS certificates; give every rank ALLHANDS_TLS_CA, _CERT and _KEY, \
         or give none any"
    )]
    Certificates,
    #[error("the other end's greeting is malformed")]
    Malformed,
}

impl Greeting {
    pub const LEN: usize = 42;

    pub fn new(Abilities { versions, features }: &Abilities, demand: Demand) -> io::Result<Self> {
        let opening = Opening { magic: MAGIC, newest: *versions.end(), oldest: *versions.start() };
        let offer = Offer { features: *features, demand, nonce: random()? };
        Ok(Self([opening.to_bytes(), offer.to_bytes()].concat().try_into().expect("the fields fill it")))
    }

    pub fn is_from_allhands(&self) -> bool {
        self.0.starts_with(FAMILY)
    }

    /// Both ends come to the same.
    pub fn agree_with(&self, theirs: &Self) -> Result<Agreement, Disagreement> {
        let ((ours, our_rest), (theirs, their_rest)) = (self.split(), theirs.split());
        if theirs.newest < ours.oldest {
            return Err(Disagreement::Version { ours: ours.oldest, theirs: theirs.newest });
        }
        if theirs.oldest > ours.newest {
            return Err(Disagreement::Version { ours: ours.newest, theirs: theirs.oldest });
        }
        if theirs.magic != MAGIC || theirs.oldest > theirs.newest {
            return Err(Disagreement::Malformed);
        }
        let version = ours.newest.min(theirs.newest);
        let offer = |bytes| Offer::from_bytes(bytes).map_err(|_| Disagreement::Malformed);
        let (ours, theirs) = (offer(our_rest)?, offer(their_rest)?);
        let is_encrypted = match (ours.demand, theirs.demand) {
            (Demand::Plain, Demand::Plain) | (Demand::Either, Demand::Either) => false,
            (Demand::Certificates, Demand::Certificates) => true,
            (Demand::Certificates, _) | (_, Demand::Certificates) => return Err(Disagreement::Certificates),
            (Demand::Plain, _) | (_, Demand::Plain) => return Err(Disagreement::Encryption),
            (Demand::Encrypted, _) | (_, Demand::Encrypted) => true,
        };
        Ok(Agreement { version, features: ours.features & theirs.features, is_encrypted })
    }

    fn split(&self) -> (Opening, &[u8]) {
        let mut rest = &self.0[..];
        (Opening::read(&mut rest).expect("any twelve bytes are one"), rest)
    }
}

#[cfg(test)]
mod tests {
    use super::{Demand::*, *};

    fn speaking(versions: RangeInclusive<u16>, features: u64) -> Greeting {
        Greeting::new(&Abilities { versions, features }, Either).unwrap()
    }

    #[test]
    fn ends_take_the_newest_common_version_and_the_common_features() {
        for (one, other, version) in [(8..=8, 8..=8, 8), (8..=10, 9..=14, 10), (8..=20, 11..=12, 12), (8..=9, 9..=9, 9)]
        {
            let (one, other) = (speaking(one, 0b0110 | 1 << 63), speaking(other, 0b1100 | 1 << 63));
            let expected = Ok(Agreement { version, features: 0b0100 | 1 << 63, is_encrypted: false });
            assert_eq!([&one.agree_with(&other), &other.agree_with(&one)], [&expected; 2]);
        }
    }

    #[test]
    fn ends_with_no_common_version_name_the_nearest_two() {
        let (older, newer) = (speaking(8..=10, 0), speaking(11..=14, 0));
        assert_eq!(older.agree_with(&newer), Err(Disagreement::Version { ours: 10, theirs: 11 }));
        assert_eq!(newer.agree_with(&older), Err(Disagreement::Version { ours: 11, theirs: 10 }));
    }

    #[test]
    fn a_connection_is_encrypted_if_either_end_asks_and_refused_if_their_settings_differ() {
        for (one, other, expected) in [
            (Plain, Plain, Ok(false)),
            (Either, Either, Ok(false)),
            (Either, Encrypted, Ok(true)),
            (Encrypted, Encrypted, Ok(true)),
            (Certificates, Certificates, Ok(true)),
            (Plain, Either, Err(Disagreement::Encryption)),
            (Plain, Encrypted, Err(Disagreement::Encryption)),
            (Certificates, Plain, Err(Disagreement::Certificates)),
            (Certificates, Either, Err(Disagreement::Certificates)),
            (Certificates, Encrypted, Err(Disagreement::Certificates)),
        ] {
            let [one, other] = [one, other].map(|demand| Greeting::new(&Abilities::default(), demand).unwrap());
            for outcome in [one.agree_with(&other), other.agree_with(&one)] {
                assert_eq!(outcome.map(|agreement| agreement.is_encrypted), expected);
            }
        }
    }
}
