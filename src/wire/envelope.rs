//! What a message says about itself, for a receive to match.

use std::fmt;

use super::{wire_enum, wire_struct};
use crate::{Tag, memory::ElementType};

wire_struct! {
    /// Names a scope alike on every rank: 128 bits of a hash of its keys, so that two never collide by chance.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct ScopeId {
        pub low: u64,
        pub high: u64,
    }
}

wire_struct! {
    /// The place of a collective, by which the calls of different ranks pair up.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct CallId {
        pub scope: ScopeId,
        pub order: u64,
    }
}

wire_enum! {
    /// Which collective was called, with the arguments that all ranks must agree on.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Collective {
        0 => Barrier,
        1 => Allgather,
        2 => AllgatherInPlace { bytes: usize },
    }
}

wire_struct! {
    /// A collective call, as ranks compare it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Signature {
        pub collective: Collective,
        pub element: ElementType,
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.collective {
            Collective::Barrier => write!(f, "barrier"),
            Collective::Allgather => write!(f, "allgather of {}", self.element),
            Collective::AllgatherInPlace { bytes } => {
                write!(f, "allgather_in_place on {bytes} bytes of {}", self.element)
            }
        }
    }
}

wire_struct! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Envelope {
        pub scope: ScopeId,
        /// For a message of a collective, the order of its call.
        pub tag: Tag,
        pub element: ElementType,
        /// Messages of collectives never match the user's receives.
        pub collective: Option<Collective>,
    }
}

impl Envelope {
    /// The envelope of every message of one collective call.
    pub fn of_call(call: CallId, signature: Signature) -> Self {
        Self { scope: call.scope, tag: call.order, element: signature.element, collective: Some(signature.collective) }
    }

    pub fn call(&self) -> Option<CallId> {
        self.collective.map(|_| CallId { scope: self.scope, order: self.tag })
    }

    pub fn signature(&self) -> Option<Signature> {
        self.collective.map(|collective| Signature { collective, element: self.element })
    }
}
