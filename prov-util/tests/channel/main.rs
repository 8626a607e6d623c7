//! The protocol over a pipe, with two channels stepped against each other.

mod pair;
mod pipe;

use pair::{KEY, Pair, Posted, REGION_LEN, Side, UNEXPECTED_LIMIT, pattern};
use pipe::Shape;
use weft_fabric::CompletionLevel::{Delivery, Inject, Match};
use weft_fabric::atomic::{Atomic, Datatype, Op};
use weft_fabric::{Action, Cause, Header, IOV_LIMIT, RmaIov, RmaIovs};
use weft_prov_util::channel::{Fields, Frame, Kind};

const ROOMY: Shape = Shape { capacity: usize::MAX, read_len: usize::MAX };
/// It holds one frame at a time.
const TINY: Shape = Shape { capacity: 1, read_len: 1021 };
const SHAPES: [Shape; 4] =
    [ROOMY, TINY, Shape { capacity: 97, read_len: 19 }, Shape { capacity: 20_011, read_len: 4099 }];

/// On both sides of one frame, and of what is sent before a match.
const SIZES: [usize; 7] = [0, 1, 8192, 8193, 65_536, 65_537, 100_000];
/// On both sides of what needs no flow.
const RMA_SIZES: [usize; 5] = [0, 8, 4096, 4097, 90_001];

fn on_every_pipe(test: impl Fn(&mut Pair)) {
    for shape in SHAPES {
        println!("{shape:?}");
        test(&mut Pair::new(shape));
    }
}

fn range(address: u64, len: usize, key: u64) -> RmaIovs {
    [RmaIov::new(address, len, key)].into()
}

fn write(side: &mut Side, len: usize, key: u64) -> Posted {
    side.post(Action::Write { rma_iovs: range(3, len, key), data: None }, pattern(len, len))
}

fn read(side: &mut Side, len: usize, key: u64) -> Posted {
    side.post(Action::Read { rma_iovs: range(3, len, key) }, vec![0; len])
}

/// Adds 1 to the first byte of the region.
fn add(side: &mut Side, fetch: bool, key: u64) -> Posted {
    let (atomic, operands) = (Atomic::new(Datatype::U8, Op::Sum, fetch).unwrap(), [1].into());
    let action = Action::Atomic { rma_iovs: range(0, 1, key), atomic, operands, data: None };
    side.post(action, vec![0; usize::from(fetch)])
}

#[test]
fn messages_cross_in_order_whether_expected_or_not() {
    on_every_pipe(|pair| {
        for is_expected in [true, false] {
            let send = |side: &mut Side| SIZES.map(|len| side.send(1, len, Inject));
            let sent = [&mut pair.a, &mut pair.b].map(send);
            if !is_expected {
                pair.settle();
            }
            let receive = |side: &mut Side| SIZES.map(|len| side.receive(1, len));
            let received = [&mut pair.a, &mut pair.b].map(receive);
            pair.settle();
            for (index, side) in [&pair.a, &pair.b].into_iter().enumerate() {
                for (at, len) in SIZES.into_iter().enumerate() {
                    side.assert_done(sent[index][at], &pattern(1, len));
                    side.assert_done(received[index][at], &pattern(1, len));
                }
            }
        }
    });
}

#[test]
fn an_eager_message_is_one_frame_and_has_no_reply() {
    let mut pair = Pair::new(ROOMY);
    pair.a.send(1, 8192, Inject);
    pair.settle();
    assert_eq!(pair.a.stream().count(Kind::Eager), 1);
    assert_eq!([&pair.a, &pair.b].map(|side| side.stream().frames.len()), [1, 0]);
}

#[test]
fn only_a_long_send_or_a_match_level_waits_for_the_receive() {
    on_every_pipe(|pair| {
        let sends = [(65_536, Inject), (65_536, Delivery), (65_537, Inject), (1, Match)];
        let sent = sends.map(|(len, level)| pair.a.send(1, len, level));
        pair.settle();
        assert_eq!(sent.map(|sent| pair.a.outcome(sent).is_some()), [true, true, false, false]);
        sends.into_iter().for_each(|(len, _)| _ = pair.b.receive(1, len));
        pair.settle();
        assert_eq!(sent.map(|sent| pair.a.outcome(sent)), [Some(Ok(())); 4]);
    });
}

#[test]
fn a_short_buffer_truncates_one_message_only() {
    on_every_pipe(|pair| {
        for (len, room) in [(100, 10), (20_000, 9000), (100_000, 0), (100_000, 70_000)] {
            let (sent, _) = (pair.a.send(1, len, Inject), pair.a.send(2, 8, Inject));
            let (cut, next) = (pair.b.receive(1, room), pair.b.receive(2, 8));
            pair.settle();
            assert_eq!(pair.a.outcome(sent), Some(Ok(())));
            assert_eq!(pair.b.outcome(cut), Some(Err(Cause::Truncated)));
            assert!(pair.b.bytes(cut) == pattern(1, room));
            pair.b.assert_done(next, &pattern(2, 8));
        }
    });
}

#[test]
fn what_is_written_is_read_back() {
    on_every_pipe(|pair| {
        for len in RMA_SIZES {
            let written = write(&mut pair.a, len, KEY);
            pair.settle();
            assert_eq!(pair.a.outcome(written), Some(Ok(())));
            assert!(pair.b.region[3..][..len] == pattern(len, len));
            assert!(pair.b.region[3 + len..] == pattern(0, REGION_LEN)[3 + len..]);
            let back = read(&mut pair.a, len, KEY);
            pair.settle();
            pair.a.assert_done(back, &pattern(len, len));
        }
    });
}

/// There are more of them than may be under way at once.
#[test]
fn atomics_apply_once_each_and_in_order() {
    on_every_pipe(|pair| {
        let sums: Vec<_> = (0..1500).map(|count| add(&mut pair.a, count % 3 == 0, KEY)).collect();
        pair.settle();
        for (count, sum) in sums.into_iter().enumerate() {
            pair.a.assert_done(sum, &[count as u8][..usize::from(count % 3 == 0)]);
        }
        assert_eq!(pair.b.region[0], 1500_u32 as u8);
    });
}

#[test]
fn a_refusal_fails_that_operation_alone() {
    on_every_pipe(|pair| {
        let mut posted = Vec::new();
        for (len, key) in RMA_SIZES[1..].iter().flat_map(|&len| [(len, KEY + 1), (len, KEY)]) {
            let a = &mut pair.a;
            let all =
                [write(a, len, key), read(a, len, key), add(a, true, key), add(a, false, key)];
            posted.extend(all.map(|posted| (posted, key)));
        }
        pair.settle();
        for (posted, key) in posted {
            let expected = if key == KEY { Ok(()) } else { Err(Cause::Denied) };
            assert_eq!(pair.a.outcome(posted), Some(expected));
        }
    });
}

#[test]
fn a_region_that_closes_under_a_write_is_left_alone() {
    let mut pair = Pair::new(TINY);
    let written = write(&mut pair.a, 90_001, KEY);
    while pair.b.region == pattern(0, REGION_LEN) {
        pair.a.poll();
        pair.b.poll();
    }
    pair.b.domain.close_region(KEY).unwrap();
    let before = pair.b.region.clone();
    pair.settle();
    assert_eq!(pair.a.outcome(written), Some(Err(Cause::Denied)));
    assert!(pair.b.region == before);
}

#[test]
fn credit_holds_a_flood_at_the_limit_and_lets_rma_pass() {
    for shape in [ROOMY, TINY] {
        let mut pair = Pair::new(shape);
        let sent: Vec<_> = (0..4000).map(|_| pair.a.send(1, 400, Inject)).collect();
        let written = write(&mut pair.a, 90_001, KEY);
        pair.settle();
        assert_eq!((pair.a.outcome(sent[3999]), pair.a.outcome(written)), (None, Some(Ok(()))));
        assert!((UNEXPECTED_LIMIT / 2..=UNEXPECTED_LIMIT).contains(&pair.b.unexpected_peak()));

        let received: Vec<_> = sent.iter().map(|_| pair.b.receive(1, 400)).collect();
        pair.settle();
        received.into_iter().for_each(|received| pair.b.assert_done(received, &pattern(1, 400)));
    }
}

/// A request under `key` for `len` bytes, `eager_len` of which are sent eagerly, with no RMA iov.
fn request(key: u64, len: u64, eager_len: u64) -> Vec<u8> {
    [&[key, len, eager_len].map(u64::to_le_bytes).concat()[..], &[0, 0, 0, 1]].concat()
}

/// `count` RMA iovs for the first `len` bytes of the region.
fn ranges(count: usize, len: u64) -> Vec<u8> {
    [0, len, KEY].map(u64::to_le_bytes).concat().repeat(count)
}

fn sum(rma_iov_count: u8) -> Fields {
    let atomic = Atomic::new(Datatype::U64, Op::Sum, false).unwrap();
    Fields::Atomic { atomic, rma_iov_count, data: None }
}

/// Has `a` write `frames` past its channel. Returns why `b` then closed, if it did.
fn forge(shape: Shape, frames: impl IntoIterator<Item = (Fields, Vec<u8>)>) -> Option<Cause> {
    let mut pair = Pair::new(shape);
    let waiting = [pair.b.receive(9, 8), pair.b.send(9, 100_000, Inject)];
    for (fields, payload) in frames {
        pair.a.stream().write(Frame::new(fields, payload.len()), [&payload, &[]]);
    }
    while !pair.a.stream().bytes.is_empty() && pair.b.stream().closed_for.is_none() {
        pair.b.poll();
    }
    let cause = pair.b.stream().closed_for;
    assert_eq!(waiting.map(|posted| pair.b.outcome(posted)), [cause.map(Err); 2]);
    cause
}

#[test]
fn a_hostile_frame_ends_the_link_and_all_that_waits_on_it() {
    let (rts, eager) = (Fields::Rts(Header::default()), Fields::Eager(Header::default()));
    let open = || (rts, request(0, 100, 10));
    let data = || (Fields::Data { key: 0, offset: 0 }, vec![0; 6]);
    let cancel = |key| (Fields::Cancel { key }, vec![]);
    let wanted = Header { tag: Some(9), data: None };
    let write_request = || [&request(0, 8, 8)[..26], &[1, 0], &ranges(1, 8)].concat();
    let too_many = IOV_LIMIT + 1;
    assert_eq!(forge(ROOMY, [open(), data()]), None);
    let scripts = [
        ("a key that is in use", vec![open(), open()]),
        ("a key of the other side's", vec![(rts, request(1, 100, 10))]),
        ("more eager bytes than bytes", vec![(rts, request(0, 10, 100))]),
        ("half a request", vec![(rts, vec![0; 27])]),
        (
            "data that was not cleared",
            vec![open(), (Fields::Data { key: 0, offset: 5 }, vec![0; 6])],
        ),
        ("data for a source", vec![(Fields::Data { key: 1, offset: 0 }, vec![0])]),
        (
            "a success that only a sink may report",
            vec![open(), (Fields::Fin { key: 0, status: Ok(()) }, vec![])],
        ),
        ("a CTS past the end", vec![(Fields::Cts { key: 1, end: 100_001 }, vec![])]),
        ("a reply to nothing", vec![(Fields::Applied { count: 1, next: Ok(()) }, vec![])]),
        ("a put without a key", vec![(Fields::Put { address: 0, data: None }, vec![0; 7])]),
        ("a message without credit", vec![(eager, vec![0; 88 << 10])]),
        ("a request without credit", vec![(rts, request(0, 88 << 10, 88 << 10))]),
        (
            "more first bytes than eager bytes",
            vec![(rts, [request(0, 100, 10), vec![0; 11]].concat())],
        ),
        ("the same bytes twice", vec![open(), data(), data()]),
        ("a write of more than its ranges", vec![(Fields::Write { data: None }, request(0, 8, 0))]),
        ("a flow for a short read", vec![(Fields::Read, request(0, 0, 0))]),
        ("a get that is too long", vec![(Fields::Get, ranges(1, 4097))]),
        ("a get of too many ranges", vec![(Fields::Get, ranges(too_many, 1))]),
        (
            "an atomic on too many ranges",
            vec![(sum(too_many as _), [ranges(too_many, 8), vec![0; 8 * too_many]].concat())],
        ),
        ("a CTS for no more than has come", vec![(Fields::Cts { key: 1, end: 0 }, vec![])]),
        (
            "a descriptor for the sender's own flow",
            vec![
                (Fields::Write { data: None }, write_request()),
                (Fields::RemoteDescriptor { key: 0 }, vec![]),
            ],
        ),
        (
            "a failure of nothing",
            vec![(Fields::Applied { count: 0, next: Err(Cause::Denied) }, vec![])],
        ),
        ("a second cancel", vec![(Fields::Rts(wanted), request(0, 100, 5)), cancel(0), cancel(0)]),
        ("a cancel of the other side's send", vec![cancel(1)]),
        ("a match of the sender's own send", vec![open(), (Fields::Matched { key: 0 }, vec![])]),
    ];
    for (what, frames) in scripts {
        assert_eq!(forge(ROOMY, frames), Some(Cause::Protocol), "{what}");
    }
}

/// Twice the 1,024 that a peer may have under way are tolerated.
#[test]
fn replies_to_a_peer_that_never_reads_do_not_pile_up() {
    let writes = |count| (0..count).map(|at| (Fields::Write { data: None }, request(2 * at, 0, 0)));
    assert_eq!(forge(TINY, writes(2049)), None);
    assert_eq!(forge(TINY, writes(2050)), Some(Cause::Protocol));
    assert_eq!(forge(TINY, vec![(Fields::Get, ranges(1, 1)); 2060]), Some(Cause::Protocol));
}

#[test]
fn an_atomic_whose_lengths_disagree_changes_nothing() {
    for (len, operands) in [(16, 8), (8, 16), (12, 12), (4104, 4104)] {
        let mut pair = Pair::new(ROOMY);
        let payload = [ranges(1, len), vec![1; operands]].concat();
        pair.a.stream().write(Frame::new(sum(1), payload.len()), [&payload, &[]]);
        pair.b.poll();
        let reply = pair.b.stream().frames.last().and_then(Frame::fields);
        assert!(matches!(reply, Some(Fields::Applied { count: 0, next: Err(_) })), "{reply:?}");
        assert!(pair.b.region == pattern(0, REGION_LEN));
    }
}

#[test]
fn a_reply_of_another_length_than_was_read_ends_the_link() {
    let mut pair = Pair::new(ROOMY);
    let waiting = read(&mut pair.b, 8, KEY);
    let reply = Frame::new(Fields::Applied { count: 1, next: Ok(()) }, 7);
    pair.a.stream().write(reply, [&[0; 7], &[]]);
    pair.b.poll();
    assert_eq!(pair.b.outcome(waiting), Some(Err(Cause::Protocol)));
}

/// Each operation ends exactly once, and what succeeds has the right bytes.
#[test]
fn the_pipe_may_end_at_any_byte() {
    let run = |ends_after| {
        let mut pair = Pair::new(Shape { capacity: 5000, read_len: 4099 });
        pair.a.stream().ends_after = ends_after;
        let (a, b) = (&mut pair.a, &mut pair.b);
        let lens = [10, 8193, 65_537];
        let mut posted =
            vec![add(a, true, KEY), read(a, 8, KEY), write(a, 8, KEY), read(a, 5000, KEY)];
        posted.extend(lens.map(|len| a.send(1, len, Delivery)));
        let received = lens.map(|len| b.receive(1, len));
        pair.settle();

        assert!(posted.iter().all(|&posted| pair.a.outcome(posted).is_some()));
        for ((received, &sent), len) in received.into_iter().zip(&posted[4..]).zip(lens) {
            match (pair.b.outcome(received), pair.a.outcome(sent)) {
                (Some(Ok(())), _) => pair.b.assert_done(received, &pattern(1, len)),
                outcomes => assert_eq!(
                    outcomes,
                    (Some(Err(Cause::Disconnected)), Some(Err(Cause::Disconnected)))
                ),
            }
        }
        pair.a.stream().frames.iter().map(|frame| 20 + frame.payload_len()).sum::<usize>()
    };
    // Every byte of the short frames, and some of the long ones.
    for ends_after in (0..400).chain((400..run(None)).step_by(997)) {
        println!("it ends after {ends_after} bytes");
        run(Some(ends_after));
    }
}
