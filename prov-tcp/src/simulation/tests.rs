//! Whatever happens to the connections, everything is applied once and in order.

use std::time::Instant;

use fastrand::Rng;
use weft_fabric::transport::Link;
use weft_fabric::{Cause, Header, OpFlags};
use weft_prov_util::channel::{Fields, Frame, Pipe};
use zerocopy::IntoBytes;

use super::pair::{KEY, Pair, Posted};
use super::wire::Cable;
use crate::chunks::Arrived;
use crate::connection::Connection;
use crate::pipe::{COPY_AFTER, MAIN, REPLAY_LIMIT, SessionPipe};
use crate::protocol::Protocol;
use crate::reader::{Failure, Read, SCRATCH};
use crate::record::{ChunkHead, Head};
use crate::with_core::with_core;

const SHORTEST_CHUNK: usize = SessionPipe::COPY_LIMIT + 1;
/// A chunk this long does not stay on the main connection if there is a lane.
const LANE_CHUNK: usize = (128 << 10) + 1;

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: Vec<u8> =
        (0..251).map(|at| ((seed * 31 + at) % 251) as u8 ^ (seed >> 8) as u8).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

/// Runs `round` for each of the `places`, with the connection in `slot` cut after that many of the
/// bytes that `side` sends in the round. It ends with the first round that is too short for its cut,
/// and returns that place.
fn sweep(
    pair: &mut Pair,
    (slot, side): (usize, usize),
    places: impl Iterator<Item = usize>,
    mut round: impl FnMut(&mut Pair, usize),
) -> usize {
    for place in places {
        let before = pair.reconnections;
        pair.cables[slot].state().directions[side].cut_after = Some(place);
        round(pair, place);
        (0..2).for_each(|_| pair.step());
        if pair.reconnections == before {
            pair.cables[slot].state().directions[side].cut_after = None;
            return place;
        }
    }
    unreachable!("the places have no end")
}

#[test]
fn frames_survive_a_cut_at_every_byte() {
    let (pair, mut counted) = (&mut Pair::new(0), 0u64);
    for side in 0..2 {
        let bytes = sweep(pair, (MAIN, side), 0.., |pair, seed| {
            let [a, b] = &mut pair.sides;
            let received = [8, 300].map(|len| b.receive(len));
            let first = [a.send(pattern(seed, 8)), a.write(8, pattern(seed, 40), OpFlags::empty())];
            let (count, read, second) = (a.count(), a.read(8, 40), a.send(pattern(seed + 1, 300)));
            pair.settle();

            let [a, b] = &mut pair.sides;
            assert_eq!(
                received.map(|it| b.take(it)),
                [pattern(seed, 8), pattern(seed + 1, 300)].map(Ok)
            );
            assert_eq!(a.take(count), Ok(counted.to_ne_bytes().into()));
            assert_eq!(a.take(read), Ok(pattern(seed, 40)));
            assert!(first.into_iter().chain([second]).all(|sent| a.take(sent).is_ok()));
            counted += 1;
        });
        assert!(bytes > [500, 80][side], "only {bytes} bytes were swept");
    }
}

fn one_long_message(len: usize) -> impl FnMut(&mut Pair, usize) {
    move |pair, seed| {
        let [a, b] = &mut pair.sides;
        let (received, sent) = (b.receive(len), a.send(pattern(seed, len)));
        pair.settle();
        assert!(pair.sides[1].take(received) == pair.sides[0].take(sent), "cut at {seed}");
    }
}

#[test]
fn a_chunk_on_the_main_connection_survives_a_cut_at_every_byte() {
    let pair = &mut Pair::new(0);
    assert!(sweep(pair, (MAIN, 0), 0.., one_long_message(SHORTEST_CHUNK)) > SHORTEST_CHUNK);
    assert!(sweep(pair, (MAIN, 1), 0.., one_long_message(SHORTEST_CHUNK)) >= Head::LEN);
}

/// The middle of the payload is read as on the main connection, and is only sampled.
#[test]
fn a_chunk_on_a_lane_survives_a_cut_of_either_connection() {
    let pair = &mut Pair::new(1);
    let places = (0..200).chain((200..LANE_CHUNK - 200).step_by(1009)).chain(LANE_CHUNK - 200..);
    assert!(
        sweep(pair, (1, 0), places, one_long_message(LANE_CHUNK)) >= ChunkHead::LEN + LANE_CHUNK
    );
    for side in 0..2 {
        assert!(sweep(pair, (MAIN, side), 0.., one_long_message(LANE_CHUNK)) >= Head::LEN);
    }
}

#[test]
fn random_traffic_survives_random_cuts_and_delays() {
    for seed in 0..12 {
        let (random, pair) = (&mut Rng::with_seed(seed), &mut Pair::new(seed as usize % 4));
        let mut expected: Vec<(usize, Posted, Vec<u8>)> = Vec::new();
        let (mut counts, mut writes) = ([0u64; 2], Vec::new());
        for number in 0..120 {
            let (side, most) =
                (random.usize(..2), [100, 20_000, 200_000, 1_300_000][random.usize(..4)]);
            let (len, at) = (random.usize(..most), 8 + number * 30_000);
            match random.u8(..5) {
                0 => {
                    expected.push((
                        side,
                        pair.sides[side].count(),
                        counts[side].to_ne_bytes().into(),
                    ));
                    counts[side] += 1;
                }
                1 => {
                    let bytes = pattern(number, len % 30_000);
                    pair.sides[side].write(at, bytes.clone(), OpFlags::empty());
                    writes.push((1 - side, at, bytes));
                }
                2 => {
                    let (len, at) = (len % 500_000, 3_650_000);
                    expected.push((side, pair.sides[side].read(at, len), vec![0; len]));
                }
                _ => {
                    pair.sides[side].send(pattern(number, len));
                    (0..random.u8(..3)).for_each(|_| pair.step());
                    expected.push((
                        1 - side,
                        pair.sides[1 - side].receive(len),
                        pattern(number, len),
                    ));
                }
            }
            for _ in 0..random.u8(..6) {
                let slot = random.usize(..pair.cables.len());
                let direction = &mut pair.cables[slot].state().directions[random.usize(..2)];
                match random.u8(..3) {
                    0 => direction.cut_after = Some(random.usize(..most)),
                    _ => direction.read_len = [0, 7, 5000, usize::MAX][random.usize(..4)],
                }
            }
            pair.step();
        }
        for cable in &pair.cables {
            cable.state().directions.iter_mut().for_each(|it| it.read_len = usize::MAX);
        }
        pair.settle();

        assert!(pair.reconnections > 10, "seed {seed}");
        for (side, posted, bytes) in expected {
            assert!(pair.sides[side].take(posted) == Ok(bytes), "seed {seed}, {posted:?}");
        }
        for (side, at, bytes) in writes {
            assert!(pair.sides[side].region[at..][..bytes.len()] == bytes, "seed {seed}");
        }
    }
}

#[test]
fn what_is_kept_for_a_peer_that_does_not_acknowledge_is_bounded() {
    let pair = &mut Pair::new(0);
    pair.cables[MAIN].state().directions[0].capacity = usize::MAX;
    let pipe = &mut pair.sides[0].protocol().channel.pipe;
    let frame = Frame::new(Fields::Eager(Header::default()), 1000);
    let taken = (0..).take_while(|_| pipe.write(frame, [&[], &[0; 1000]])).count();
    assert_eq!(taken, REPLAY_LIMIT.div_ceil(Head::LEN + 1000));
    let acks = (0..).take_while(|_| pipe.write_ack(0, Arrived::default()).is_ok()).count();
    assert!(acks <= REPLAY_LIMIT / Head::LEN);
}

#[test]
fn a_long_send_is_copied_only_if_its_receiver_does_not_poll() {
    let pair = &mut Pair::new(1);
    one_long_message(1 << 20)(pair, 0);
    let [a, b] = &mut pair.sides;
    let sent = a.send(pattern(1, LANE_CHUNK));
    assert!(a.protocol().channel.pipe.copy_overdue(Instant::now() - COPY_AFTER).is_some());
    (0..3).for_each(|_| a.poll());
    assert!(!a.is_done(sent) && !a.protocol().channel.pipe.has_copies());
    assert_eq!(a.protocol().channel.pipe.copy_overdue(Instant::now() + COPY_AFTER), None);
    a.poll();
    assert!(a.is_done(sent));
    a.overwrite(sent);

    // The copy is what is sent again, and a fenced write waits for it.
    let (received, fenced) = (b.receive(LANE_CHUNK), a.write(8, vec![1], OpFlags::FENCE));
    pair.cables[1].state().directions[0].read_len = 0;
    (0..5).for_each(|_| pair.step());
    assert!(!pair.sides[0].is_done(fenced) && pair.sides[1].region[8] == 0);
    pair.connect(1);
    pair.settle();
    assert!(pair.sides[1].take(received) == Ok(pattern(1, LANE_CHUNK)));
}

#[test]
fn a_long_send_does_not_wait_for_later_ones_that_find_no_room() {
    for lanes in 0..2 {
        let pair = &mut Pair::new(lanes);
        one_long_message(1 << 20)(pair, 0);
        for cable in &pair.cables {
            let direction = &mut cable.state().directions[0];
            (direction.capacity, direction.host_room) = (usize::MAX, 3 * LANE_CHUNK);
        }
        let a = &mut pair.sides[0];
        let sent = [1, 2, 3, 4].map(|seed| a.send(pattern(seed, LANE_CHUNK)));
        a.poll();
        a.protocol().channel.pipe.copy_overdue(Instant::now() + COPY_AFTER);
        a.poll();
        // The heads take the room that the third would need.
        assert_eq!(sent.map(|it| a.is_done(it)), [true, true, false, false], "{lanes} lanes");
    }
}

#[test]
fn a_closing_sender_sends_its_copies_again_without_hearing_from_the_peer() {
    for has_untried_lane in [false, true] {
        let pair = &mut Pair::new(0);
        one_long_message(1 << 20)(pair, 0);
        pair.cables[MAIN].state().directions[0].capacity = usize::MAX;
        let a = &mut pair.sides[0];
        let sent = [1, 2, 3].map(|seed| a.send(pattern(seed, 700_000)));
        a.poll();
        a.protocol().channel.pipe.copy_overdue(Instant::now() + COPY_AFTER);
        a.poll();
        assert!(sent.iter().all(|&it| a.is_done(it)));

        let mut protocol = a.protocol();
        for slot in 0..=usize::from(has_untried_lane) {
            let cable = Cable::new();
            cable.state().directions[0].capacity = usize::MAX;
            protocol.attach(slot, Connection::new(cable.end(0), slot == MAIN, None));
        }
        let pipe = &mut protocol.channel.pipe;
        pipe.expects_lanes = true;
        assert!(!pipe.is_delivered());
        pipe.flush_without_loans();
        assert!(pipe.is_delivered(), "with a lane: {has_untried_lane}");
    }
}

#[test]
fn a_region_that_closes_is_not_read_again_for_a_lost_chunk() {
    for is_lane_lost in [false, true] {
        let pair = &mut Pair::new(1);
        pair.cables[1].state().directions[1].read_len = 0;
        let read = pair.sides[0].read(8, 400_000);
        (0..3).for_each(|_| pair.step());
        // Only the lane is left to say anything.
        pair.cables[MAIN].state().directions[1].read_len = 0;
        pair.sides[1].domain.close_region(KEY).unwrap();
        pair.sides[1].region.fill(0xee);
        match is_lane_lost {
            true => pair.connect(1),
            false => pair.cables[1].state().directions[1].read_len = usize::MAX,
        }
        (0..9).for_each(|_| pair.step());
        pair.cables[MAIN].state().directions[1].read_len = usize::MAX;
        pair.settle();
        let outcome = pair.sides[0].take(read);
        assert!(outcome == if is_lane_lost { Err(Cause::Denied) } else { Ok(vec![0; 400_000]) });
        (0..3).for_each(|_| pair.step());
        assert!(!pair.sides[1].protocol().has_chunks());
    }
}

#[test]
fn records_that_the_protocol_forbids_end_the_session() {
    let head = |head: Head| head.as_bytes().to_vec();
    let eager = |len| head(Head::of_frame(Frame::new(Fields::Eager(Header::default()), len)));
    let chunk = |number, after| ChunkHead::new(number, after, (0, 0, 0)).as_bytes().to_vec();
    let resumed = |records: &[Vec<u8>]| [head(Head::resume(0)), records.concat()].concat();
    let limit = SessionPipe::COPY_LIMIT;
    let cases = [
        ("the longest frame", MAIN, resumed(&[eager(limit)]), true),
        ("a longer frame", MAIN, resumed(&[eager(limit + 1)]), false),
        ("a frame before the resume", MAIN, eager(0), false),
        ("a resume that skips", MAIN, head(Head::resume(41)), false),
        ("a resume where the stream ends", MAIN, head(Head::resume(40)), true),
        ("a resume within a frame", MAIN, [head(Head::resume(30)), eager(0)].concat(), false),
        ("a second resume", MAIN, [40, 40].map(|at| head(Head::resume(at))).concat(), false),
        (
            "an ack of unsent bytes",
            MAIN,
            [Head::resume(40), Head::ack(1, 0, 0)].map(head).concat(),
            false,
        ),
        (
            "an ack of an unsent chunk",
            MAIN,
            [Head::resume(40), Head::ack(0, 1, 0)].map(head).concat(),
            false,
        ),
        (
            "an ack of odd length",
            MAIN,
            [head(Head::resume(40)), head(Head::ack(0, 0, 1)), vec![0]].concat(),
            false,
        ),
        ("a chunk ahead of its own connection", MAIN, resumed(&[chunk(0, 41)]), false),
        ("the last chunk of the window", 1, chunk(127, 0), true),
        ("a chunk beyond it", 1, chunk(128, 0), false),
        ("a stream on a lane", 1, resumed(&[]), false),
    ];
    let opening = resumed(&[eager(0), eager(0)]);
    with_core(move |core, peer, _| {
        for (name, slot, bytes, is_allowed) in cases {
            let mut protocol = Protocol::new(peer, Link::network(0));
            let mut feed = |slot, bytes: &[u8]| {
                let cable = Cable::new();
                cable.state().directions[1].bytes.extend(bytes);
                protocol.attach(slot, Connection::new(cable.end(0), true, None));
                while protocol.read(core, slot, &mut vec![0; SCRATCH])? != Read::Nothing {}
                Ok(())
            };
            feed(MAIN, &opening).unwrap();
            let expected = if is_allowed { Ok(()) } else { Err(Failure::Fatal(Cause::Protocol)) };
            assert_eq!(feed(slot, &bytes), expected, "{name}");
        }
    });
}
