use std::collections::BTreeSet;

use proptest::{collection::vec, option, prelude::*, sample::select, strategy::ValueTree, test_runner::RngSeed};

use super::*;
use crate::memory::{Access, ElementType};

fn config() -> ProptestConfig {
    ProptestConfig { cases: 2048, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

fn scope() -> impl Strategy<Value = ScopeId> {
    any::<(u64, u64)>().prop_map(|(low, high)| ScopeId { low, high })
}

fn call() -> impl Strategy<Value = CallId> {
    (scope(), any::<u64>()).prop_map(|(scope, order)| CallId { scope, order })
}

fn collective() -> impl Strategy<Value = Collective> {
    (0..=19u8, any::<(u32, usize)>(), 0..=7u8).prop_map(|(number, (root, bytes), operator)| {
        let operator = OperatorName::from_bytes(&[operator]).unwrap();
        match number {
            2 => Collective::AllgatherInPlace { bytes },
            3 => Collective::Broadcast { root },
            4 => Collective::BroadcastInPlace { root, bytes },
            5 => Collective::Gather { root },
            6 => Collective::Scatter { root },
            8 => Collective::AlltoallInto { bytes },
            9 => Collective::Allreduce { bytes, operator },
            10 => Collective::Reduce { root, bytes, operator },
            11 => Collective::ReduceScatter { bytes, operator },
            12 => Collective::Scan { bytes, operator },
            13 => Collective::ExclusiveScan { bytes, operator },
            bare => Collective::from_bytes(&[bare]).unwrap(),
        }
    })
}

fn element() -> impl Strategy<Value = ElementType> {
    any::<u32>().prop_map(ElementType)
}

fn role() -> impl Strategy<Value = Role> {
    let verb = select(&[
        Verb::Get,
        Verb::Put,
        Verb::Accumulate { operator: OperatorName::Max },
        Verb::FetchAdd,
        Verb::CompareAndSwap,
    ]);
    prop_oneof![
        select(&[
            Role::Message,
            Role::Reply,
            Role::Answer { verdict: super::Answer::Given },
            Role::Answer { verdict: super::Answer::WrongElements },
            Role::Reject { why: Rejection::NoWindow },
            Role::Reject { why: Rejection::Unsuitable }
        ]),
        collective().prop_map(|collective| Role::Step { collective }),
        (verb, any::<usize>()).prop_map(|(verb, offset)| Role::Request { verb, offset }),
        any::<usize>().prop_map(|len| Role::Reject { why: Rejection::OutOfBounds { len } }),
    ]
}

fn envelope() -> impl Strategy<Value = Envelope> {
    (scope(), any::<u64>(), element(), role()).prop_map(|(scope, tag, element, role)| Envelope {
        scope,
        tag,
        element,
        role,
    })
}

fn extent() -> impl Strategy<Value = Extent> {
    any::<(usize, usize)>().prop_map(|(start, end)| Extent { start, end })
}

fn location() -> impl Strategy<Value = Location> {
    any::<(usize, Option<usize>)>().prop_map(|(address, arena_offset)| Location { address, arena_offset })
}

fn refusal() -> impl Strategy<Value = Refusal> {
    prop_oneof![
        Just(Refusal::Leaving),
        Just(Refusal::TooLarge),
        Just(Refusal::Rejected),
        any::<GroupId>().prop_map(|group| Refusal::Revoked { group }),
        any::<GroupId>().prop_map(|group| Refusal::Broken { group })
    ]
}

fn departure() -> impl Strategy<Value = Departure> {
    select(&[Departure::Left, Departure::Failed, Departure::CutOff])
}

fn ballot() -> impl Strategy<Value = Ballot> {
    any::<([bool; 3], GroupId, Option<u32>)>().prop_map(|([vote, agrees, shrinks], fresh_id, accepted)| Ballot {
        vote,
        agrees,
        shrinks,
        fresh_id,
        accepted,
    })
}

fn outcome() -> impl Strategy<Value = Outcome> {
    prop_oneof![
        ballot().prop_map(|ballot| Outcome::Decided { ballot }),
        any::<usize>().prop_map(|rank| Outcome::NoMajority { rank }),
        any::<usize>().prop_map(|rank| Outcome::Leaving { rank }),
        any::<usize>().prop_map(|rank| Outcome::Local { rank }),
    ]
}

fn party() -> impl Strategy<Value = Party> {
    (any::<usize>(), collective(), element())
        .prop_map(|(rank, collective, element)| Party { rank, signature: Signature { collective, element } })
}

fn cause() -> impl Strategy<Value = Cause> {
    prop_oneof![
        (any::<usize>(), departure()).prop_map(|(rank, how)| Cause::Departed { rank, how }),
        (any::<u64>(), party(), party()).prop_map(|(order, first, second)| Cause::Mismatch { order, first, second }),
        any::<usize>().prop_map(|rank| Cause::TooLarge { rank }),
        any::<usize>().prop_map(|rank| Cause::Local { rank }),
        any::<usize>().prop_map(|rank| Cause::Revoked { rank }),
    ]
}

fn frame() -> impl Strategy<Value = Frame> {
    let id = any::<TransferId>;
    prop_oneof![
        envelope().prop_map(|envelope| Frame::Eager { envelope }),
        (
            envelope(),
            id(),
            any::<usize>(),
            option::of(location()),
            select(&[Access::Copy, Access::Read, Access::Write]),
            any::<bool>()
        )
            .prop_map(|(envelope, id, len, source, access, zero_copy)| Frame::Offer {
                envelope,
                offer: Offer { id, len, source, access, zero_copy }
            }),
        (id(), extent(), option::of(location())).prop_map(|(id, extent, destination)| Frame::Request {
            id,
            extent,
            destination
        }),
        (id(), any::<u8>(), location(), any::<bool>()).prop_map(|(id, slot, destination, push)| Frame::Share {
            id,
            slot,
            destination,
            push
        }),
        (id(), any::<usize>()).prop_map(|(id, offset)| Frame::Fragment { id, offset }),
        (id(), extent(), any::<bool>()).prop_map(|(id, extent, mapped)| Frame::Placed { id, extent, mapped }),
        (id(), any::<Option<u16>>()).prop_map(|(id, lease)| Frame::Done { id, lease }),
        (id(), refusal()).prop_map(|(id, why)| Frame::Refuse { id, why }),
        any::<usize>().prop_map(|bytes| Frame::Credit { bytes }),
        (id(), extent(), any::<u64>()).prop_map(|(id, extent, buffer)| Frame::Ready { id, extent, buffer }),
        (envelope(), any::<usize>()).prop_map(|(envelope, len)| Frame::CompressedEager { envelope, len }),
        (id(), any::<(usize, usize)>()).prop_map(|(id, (offset, len))| Frame::CompressedFragment { id, offset, len }),
        id().prop_map(|id| Frame::ZeroCopyAck { id }),
        Just(Frame::RttProbe),
        Just(Frame::RttReply),
        Just(Frame::Leaving),
        Just(Frame::Goodbye),
        (any::<usize>(), departure()).prop_map(|(rank, how)| Frame::Departed { rank, how }),
        (any::<GroupId>(), cause()).prop_map(|(group, cause)| Frame::Broken { group, cause }),
        (call(), any::<bool>()).prop_map(|(call, is_repeat)| Frame::Ask { call, is_repeat }),
        any::<(bool, [u64; 2])>().prop_map(|(asks, times)| {
            let [stamp, echo] = times.map(std::time::Duration::from_nanos);
            Frame::Heartbeat { asks, stamp, echo }
        }),
        (call(), any::<(u32, [u8; 8], u8)>(), ballot()).prop_map(|(call, (departed, hash, step), ballot)| {
            Frame::AgreeStep { call, view: View { departed, hash }, step, ballot }
        }),
        call().prop_map(|call| Frame::Await { call }),
        (call(), outcome()).prop_map(|(call, outcome)| Frame::AgreeDone { call, outcome }),
        any::<(GroupId, usize)>().prop_map(|(group, by)| Frame::Revoke { group, by }),
        call().prop_map(|call| Frame::CancelRequest { scope: call.scope, id: call.order }),
        (call(), any::<u64>()).prop_map(|(call, number)| Frame::Note { scope: call.scope, tag: call.order, number }),
        (call(), any::<(bool, u64)>()).prop_map(|(call, (is_repeat, round))| Frame::RollCall {
            call,
            is_repeat,
            round
        }),
        (call(), any::<(u64, usize)>()).prop_map(|(call, (round, rank))| Frame::Missing { call, round, rank }),
        (call(), any::<bool>()).prop_map(|(call, called)| Frame::Answer { call, called }),
    ]
}

/// Mostly small numbers: uniform bytes would seldom get past a variant's number or a flag.
fn noise() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![4 => 0..2u8, 2 => 0..16u8, 1 => any::<u8>()], 0..2 * MAX_HEADER)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn every_frame_decodes_to_itself(frame in frame()) {
        prop_assert_eq!(Frame::from_bytes(&frame.to_bytes()), Ok(frame));
    }

    #[test]
    fn the_short_way_for_eager_frames_agrees_with_the_general_one(frame in frame()) {
        let envelope = if let Frame::Eager { envelope } = frame { Some(envelope) } else { None };
        prop_assert_eq!(Frame::read_eager(&frame.header()), envelope);
        if let Some(envelope) = envelope {
            prop_assert_eq!(&*Frame::eager_header(&envelope), &*frame.header());
        }
    }

    #[test]
    fn every_frame_fits_a_header(frame in frame()) {
        let bytes = frame.to_bytes();
        prop_assert!(bytes.len() <= MAX_HEADER);
        prop_assert_eq!(&*frame.header(), bytes);
    }

    #[test]
    fn every_strict_prefix_of_a_frame_is_malformed(frame in frame()) {
        let bytes = frame.to_bytes();
        for len in 0..bytes.len() {
            prop_assert_eq!(Frame::from_bytes(&bytes[..len]), Err(Malformed));
        }
    }

    #[test]
    fn a_frame_with_a_byte_to_spare_is_malformed(frame in frame(), extra: u8) {
        prop_assert_eq!(Frame::from_bytes(&[frame.to_bytes(), vec![extra]].concat()), Err(Malformed));
    }

    #[test]
    fn arbitrary_bytes_are_malformed_or_the_one_encoding_of_a_frame(bytes in noise()) {
        let mut rest = &bytes[..];
        match Frame::read(&mut rest) {
            Ok(frame) => prop_assert_eq!([&frame.to_bytes(), rest].concat(), &bytes[..]),
            Err(Malformed) => prop_assert_eq!(Frame::from_bytes(&bytes), Err(Malformed)),
        }
    }

    #[test]
    fn lists_of_text_decode_to_themselves(texts: Vec<Option<String>>) {
        prop_assert_eq!(Wire::from_bytes(&texts.to_bytes()), Ok(texts));
    }
}

#[test]
fn the_properties_see_every_frame_that_the_decoder_knows() {
    let (mut runner, frames) = (proptest::test_runner::TestRunner::new(config()), frame());
    let generated: BTreeSet<_> =
        (0..1000).map(|_| frames.new_tree(&mut runner).unwrap().current().header()[0]).collect();
    // Zeros are a value of every field.
    let decodes = |&number: &u8| Frame::read(&mut &[&[number][..], &[0; MAX_HEADER]].concat()[..]).is_ok();
    assert_eq!(generated, (0..=u8::MAX).filter(decodes).collect());
}

/// No address space holds these counts, so reserving room for one would panic or abort.
#[test]
fn a_false_count_reserves_no_memory() {
    for count in [1 << 58, 1 << 62, u64::MAX] {
        let bytes = [count.to_bytes(), 7u64.to_bytes()].concat();
        assert_eq!(Vec::<u64>::from_bytes(&bytes), Err(Malformed));
        assert_eq!(String::from_bytes(&bytes), Err(Malformed));
    }
}

#[test]
fn flags_above_one_and_text_that_is_not_utf8_are_malformed() {
    assert_eq!(bool::from_bytes(&[2]), Err(Malformed));
    assert_eq!(Option::<u8>::from_bytes(&[2, 0]), Err(Malformed));
    assert_eq!(String::from_bytes(&vec![0xffu8].to_bytes()), Err(Malformed));
}

/// If one of these has to change, so does [`VERSION`].
#[track_caller]
fn assert_encodes(value: impl Wire, hex: &str) {
    let found: String = value.to_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(found, hex.replace(' ', ""));
}

#[test]
fn numbers_are_little_endian_and_of_fixed_width() {
    assert_encodes(0x0102u16, "0201");
    assert_encodes(0x0102_0304u32, "04030201");
    assert_encodes(0x0102_0304_0506_0708u64, "0807060504030201");
    assert_encodes(1usize, "0100000000000000");
    assert_encodes(String::from("hé"), "0300000000000000 68c3a9");
}

#[test]
fn element_types_keep_their_numbers() {
    assert_encodes(ElementType::of::<u8>(), "00000000");
    assert_encodes(ElementType::of::<f64>(), "0d000000");
    assert_encodes(ElementType::of::<[u32; 3]>(), "0c000088");
}

#[test]
fn frames_are_their_number_and_then_their_fields_in_order() {
    assert_encodes(Frame::Goodbye, "0a");
    assert_encodes(Frame::Fragment { id: 1, offset: 0x0203 }, "04 0100000000000000 0302000000000000");
    assert_encodes(Frame::Done { id: 1, lease: None }, "06 0100000000000000 00");
    assert_encodes(Frame::Done { id: 1, lease: Some(0x0203) }, "06 0100000000000000 01 0302");
    let cause = Cause::Departed { rank: 2, how: Departure::Failed };
    assert_encodes(Frame::Broken { group: 3, cause }, "0c 0300000000000000 00 0200000000000000 01");

    let role = Role::Step { collective: Collective::AllgatherInPlace { bytes: 5 } };
    let envelope = Envelope { scope: ScopeId { low: 1, high: 2 }, tag: 3, element: ElementType(4), role };
    let source = Some(Location { address: 8, arena_offset: Some(9) });
    assert_encodes(
        Frame::Offer { envelope, offer: Offer { id: 6, len: 7, source, access: Access::Read, zero_copy: false } },
        "01 0100000000000000 0200000000000000 0300000000000000 04000000 01 02 0500000000000000 \
         0600000000000000 0700000000000000 01 0800000000000000 01 0900000000000000 01 00",
    );
}
