//! Messages of every size, from and into every kind of memory.

use std::{fmt::Debug, sync::Arc};

use allhands::{Communicator, Data, ErrorKind, Operation, Payload, Result, Target};
use bytemuck::{Pod, Zeroable, cast_slice, pod_collect_to_vec};
use bytes::{Bytes, BytesMut};

use crate::harness::{KIB, LARGE, MIB, SMALL, Setup, allocated, check, deliver, fails, pattern};

over_every_setup![
    every_size_arrives_as_data,
    every_size_arrives_in_a_vec,
    every_size_arrives_in_a_buffer,
    every_length_around_a_small_frame_arrives,
    every_payload_type_can_be_sent,
    every_target_type_can_be_filled,
    every_number_is_a_payload_and_a_target,
    a_custom_element_arrives_whole_and_aligned,
    slices_and_pieces_of_one_allocation_travel_separately,
];

/// Each size at which a message changes its path, from the heap and from `alloc`, with the send that carries it.
fn sends_of_every_size(sender: &Communicator) -> impl Iterator<Item = (usize, usize, Operation<()>)> {
    let thresholds = [1, 8 * KIB, 16 * KIB, 64 * KIB, 128 * KIB, 512 * KIB, 1024 * KIB];
    let sizes = thresholds.into_iter().flat_map(|size| size - 1..=size + 1).chain([2 * MIB + 13]);
    sizes.flat_map(|len| [(len, false), (len, true)]).enumerate().map(|(message, (len, shared))| {
        let send = if shared {
            sender.send(1, 7, allocated(sender, message, len))
        } else {
            sender.send(1, 7, pattern(0, message, len))
        };
        (message, len, send)
    })
}

async fn every_size_arrives_as_data(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    for (message, len, send) in sends_of_every_size(&sender) {
        let received = deliver(send, receiver.recv(0, 7)).await?;
        assert_eq!((received.source, received.tag), (0, 7));
        check(&received.data, 0, message, len);
    }
    Ok(())
}

async fn every_size_arrives_in<B>(setup: Setup, target: fn(&Communicator, usize) -> B) -> Result<()>
where
    B: Target<Item = u8> + AsRef<[u8]>,
{
    let [sender, receiver] = setup.job().await?;
    for (message, len, send) in sends_of_every_size(&sender) {
        // Each kind of source meets both an exact fit and room to spare.
        let room = len + message / 2 % 2 * 100;
        let (filled, status) = deliver(send, receiver.recv_into(0, 7, target(&receiver, room))).await?;
        assert_eq!((status.source, status.tag, status.bytes), (0, 7, len));
        let (front, spare) = filled.as_ref().split_at(len);
        check(front, 0, message, len);
        assert_eq!(spare, &pattern(1, 0, room)[len..], "the room behind {len} bytes");
    }
    Ok(())
}

async fn every_size_arrives_in_a_vec(setup: Setup) -> Result<()> {
    every_size_arrives_in(setup, |_, room| pattern(1, 0, room)).await
}

async fn every_size_arrives_in_a_buffer(setup: Setup) -> Result<()> {
    every_size_arrives_in(setup, |world, room| allocated(world, 0, room)).await
}

async fn every_length_around_a_small_frame_arrives(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let sends: Vec<_> = (0..300).map(|len| sender.send(1, 0, pattern(0, len, len))).collect();
    let receives: Vec<_> = sends.iter().map(|_| receiver.recv(0, 0)).collect();
    for (len, (send, receive)) in sends.into_iter().zip(receives).enumerate() {
        check(&deliver(send, receive).await?.data, 0, len, len);
    }
    Ok(())
}

async fn arrives<P: Payload>([sender, receiver]: &[Communicator; 2], payload: P, expected: &[P::Item]) -> Result<()> {
    let received = deliver(sender.send(1, 0, payload), receiver.recv_as::<P::Item>(0, 0)).await?;
    assert!(cast_slice::<_, u8>(&received.data) == cast_slice::<_, u8>(expected), "{}", std::any::type_name::<P>());
    Ok(())
}

async fn every_payload_type_can_be_sent(setup: Setup) -> Result<()> {
    let job = &setup.job().await?;
    for len in [0, 5, 9001] {
        let words: Vec<u32> = pod_collect_to_vec(&pattern(0, 0, 4 * len));
        let mut buffer = job[0].alloc(len)?;
        buffer.copy_from_slice(&words);
        arrives(job, words.clone(), &words).await?;
        arrives(job, words.clone().into_boxed_slice(), &words).await?;
        arrives(job, Arc::<[u32]>::from(&words[..]), &words).await?;
        arrives(job, Arc::new(words.clone()), &words).await?;
        arrives(job, Data::from(words.clone()), &words).await?;
        arrives(job, &Data::from(words.clone()), &words).await?;
        arrives(job, &words, &words).await?;
        arrives(job, &words[..], &words).await?;
        arrives(job, &mut words.clone(), &words).await?;
        arrives(job, &mut words.clone()[..], &words).await?;
        arrives(job, &buffer, &words).await?;
        arrives(job, buffer, &words).await?;

        let text: String = pattern(0, 1, len).into_iter().map(char::from).collect();
        let bytes = text.as_bytes();
        arrives(job, Bytes::copy_from_slice(bytes), bytes).await?;
        arrives(job, &Bytes::copy_from_slice(bytes), bytes).await?;
        arrives(job, BytesMut::from(bytes), bytes).await?;
        arrives(job, text.clone(), bytes).await?;
        arrives(job, &text, bytes).await?;
        arrives(job, text.as_str(), bytes).await?;
    }
    let array = [3i16, -1, 4];
    arrives(job, array, &array).await?;
    arrives::<&[i16; 3]>(job, &array, &array).await
}

async fn fills<B: Target>([sender, receiver]: &[Communicator; 2], target: B, elements: &[B::Item]) -> Result<B> {
    let (target, status) = deliver(sender.send(1, 0, elements), receiver.recv_into(0, 0, target)).await?;
    assert_eq!(status.bytes, size_of_val(elements));
    Ok(target)
}

async fn every_target_type_can_be_filled(setup: Setup) -> Result<()> {
    let job = &setup.job().await?;
    for len in [0, 5, 9001] {
        let bytes = pattern(0, 0, 4 * len);
        let words: Vec<u32> = pod_collect_to_vec(&bytes);
        assert!(fills(job, vec![0; len], &words).await? == words);
        assert!(*fills(job, vec![0; len].into_boxed_slice(), &words).await? == *words);
        assert!(*fills(job, job[1].alloc(len)?, &words).await? == *words);
        assert!(fills(job, BytesMut::zeroed(4 * len), &bytes).await? == bytes);
    }
    assert_eq!(fills(job, [9i16; 4], &[3, -1, 4]).await?, [3, -1, 4, 9]);
    check(&fills(job, [0; 20_000], &pattern(0, 1, 20_000)).await?, 0, 1, 20_000);
    Ok(())
}

async fn every_number_is_a_payload_and_a_target(setup: Setup) -> Result<()> {
    async fn travels<T>(job: &[Communicator; 2], number: T) -> Result<()>
    where
        T: Payload<Item = T> + Target<Item = T> + Pod + PartialEq + Debug,
    {
        assert_eq!(deliver(job[0].send(1, 0, number), job[1].recv_into(0, 0, T::zeroed())).await?.0, number);
        Ok(())
    }
    let job = &setup.job().await?;
    macro_rules! numbers {
        ($($type:ty)*) => { $(travels(job, <$type>::MAX / 7 as $type).await?;)* };
    }
    numbers!(u8 u16 u32 u64 usize i8 i16 i32 i64 f32 f64);
    Ok(())
}

/// Its size divides no frame, and its alignment is more than the allocator gives unasked.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(32))]
struct Particle {
    id: u64,
    state: [u32; 22],
}

async fn a_custom_element_arrives_whole_and_aligned(setup: Setup) -> Result<()> {
    let job @ [sender, receiver] = &setup.job().await?;
    for len in [0, 1, 7, 2001] {
        let particles: Vec<Particle> = pod_collect_to_vec(&pattern(0, 0, len * size_of::<Particle>()));
        let received = deliver(sender.send(1, 0, particles.clone()), receiver.recv_as::<Particle>(0, 0)).await?;
        assert!(received.data == particles && received.data.as_ptr().is_aligned());
        assert!(fills(job, vec![Particle::zeroed(); len], &particles).await? == particles);

        let bytes = deliver(sender.send(1, 0, &particles), receiver.recv(0, 0)).await?.data;
        assert!(bytes.cast::<Particle>()? == particles);
    }
    let odd = deliver(sender.send(1, 0, pattern(0, 0, SMALL)), receiver.recv(0, 0)).await?.data;
    fails(odd.cast::<Particle>(), ErrorKind::Mismatch);
    Ok(())
}

async fn slices_and_pieces_of_one_allocation_travel_separately(setup: Setup) -> Result<()> {
    let [sender, receiver] = setup.job().await?;
    let (whole, cut) = (allocated(&sender, 0, LARGE).freeze(), LARGE / 3);
    let mut front = receiver.alloc::<u8>(LARGE)?;
    let back = front.split_off(cut)?;
    let sends = (sender.send(1, 0, whole.slice(..cut)), sender.send(1, 1, whole.slice(cut..)));
    let receives = (receiver.recv_into(0, 0, front), receiver.recv_into(0, 1, back));
    let (mut front, _) = deliver(sends.0, receives.0).await?;
    front.unsplit(deliver(sends.1, receives.1).await?.0);
    check(&front, 0, 0, LARGE);

    let middle = deliver(sender.send(1, 0, whole.slice(1..cut)), receiver.recv(0, 0)).await?;
    assert!(middle.data == whole[1..cut]);
    Ok(())
}
