//! One link's share of the endpoint: its packets in order, and what else has completed for it.
//!
//! A packet is the receiver's token, a sequence number, the header's length, the header and the payload.

use std::{collections::VecDeque, io};

use rustc_hash::FxHashMap;

use super::endpoint::{Address, Key, Packet};
use crate::{
    Rank,
    memory::{Region, View},
    transport::{Ticket, corrupt},
};

/// A random number that a rank gives to one peer. It names their link, and keeps strangers off it.
pub type Token = u64;

/// The bytes of a packet before its frame, which begins with the header's length.
pub const STAMP: usize = size_of::<Token>() + size_of::<u32>();

pub fn read_stamp(packet: &[u8]) -> Option<(Token, u32)> {
    let (token, rest) = packet.split_first_chunk()?;
    Some((Token::from_le_bytes(*token), u32::from_le_bytes(*rest.first_chunk()?)))
}

/// What has completed for a link. A packet that had overtaken another is `Copied`.
pub enum Event {
    Packet { packet: Packet, len: usize },
    Copied(Vec<u8>),
    Landed { header: Vec<u8>, destination: Region },
    Completed(Ticket),
}

#[derive(Default)]
pub struct Route {
    pub peer: Rank,
    /// Where its packets go, and with which token. Known once the ranks have been introduced.
    pub far_end: Option<(Address, Token)>,
    pub far_name: Option<Vec<u8>>,
    pub packets_sent: u32,
    next_due: u32,
    /// Copies, so that the buffers are posted again for the packets that these overtook.
    early: FxHashMap<u32, Vec<u8>>,
    pub events: VecDeque<Event>,
    /// Unfinished sends of packets and of fragments, and the buffers that still await a fragment.
    pub packets_out: usize,
    pub fragments_out: usize,
    pub posted_buffers: Vec<Key>,
    pub failure: Option<io::Error>,
    /// The executor is to poll its link.
    pub is_listed: bool,
    /// Its link is set up.
    pub is_open: bool,
}

impl Route {
    pub fn new(peer: Rank) -> Self {
        Self { peer, ..Self::default() }
    }

    /// Writes the next packet, which `bytes` fits exactly.
    pub fn write_packet(&self, token: Token, header: &[u8], payload: &View, mut bytes: &mut [u8]) {
        for part in [&token.to_le_bytes()[..], &self.packets_sent.to_le_bytes(), &[header.len() as u8], header] {
            bytes.split_off_mut(..part.len()).expect("it fits").copy_from_slice(part);
        }
        payload.pack_into(bytes);
    }

    /// Queues a packet, or keeps a copy until its turn and hands it back. Completions come in any order.
    pub fn take_in(&mut self, number: u32, packet: Packet, len: usize) -> Option<Packet> {
        if number != self.next_due {
            let is_ahead = (number.wrapping_sub(self.next_due) as i32) > 0;
            if !is_ahead || self.early.insert(number, packet.bytes[..len].into()).is_some() {
                self.failure.get_or_insert(corrupt("a packet of its came twice"));
            }
            return Some(packet);
        }
        let mut next = Some(Event::Packet { packet, len });
        while let Some(event) = next {
            self.events.push_back(event);
            self.next_due = self.next_due.wrapping_add(1);
            next = self.early.remove(&self.next_due).map(Event::Copied);
        }
        None
    }

    /// Whether the provider holds memory that belongs to the user.
    pub fn has_lent_memory(&self) -> bool {
        self.fragments_out > 0 || !self.posted_buffers.is_empty()
    }

    pub fn is_sending(&self) -> bool {
        self.packets_out + self.fragments_out > 0
    }

    pub fn has_news(&self) -> bool {
        !self.events.is_empty() || self.failure.is_some()
    }
}
