//! One situation to a test.

use weft_fabric::{Action, Buffer, Cause, CompletionLevel, Header, RmaIov};

use super::network::FaultModel;
use super::world::{Medium, World};
use super::{fuzz, pattern};
use crate::packet::{Body, Features, Form, Message, Sender};
use crate::protocol::Rules;

const LIMIT: usize = 1 << 20;

fn pair(rules: Rules) -> World {
    World::simulated(2, FaultModel::default(), rules, LIMIT, 1)
}

fn send(world: &mut World, len: usize, seed: u64) -> usize {
    let memory = world.memory(pattern(seed, len));
    let buffer = world.buffer(memory);
    world.post(
        0,
        1,
        Action::Send { header: Header::default(), level: CompletionLevel::Inject },
        buffer,
    )
}

fn expect(world: &mut World, len: usize, seed: u64) {
    let memory = world.memory(vec![0; len]);
    let buffer = world.buffer(memory);
    let context = world.receive(0, 1, None, buffer);
    world.finish([context]);
    assert!(
        world.ended[&context].1.is_ok() && world.bytes(memory) == pattern(seed, len),
        "message {seed}"
    );
}

/// Starts a write or a read of `len` bytes, to a new region with key 1.
fn access(world: &mut World, len: usize, writes: bool) -> usize {
    let [region, local] =
        [1, 2].map(|seed| world.memory(pattern(seed, len))).map(|memory| world.buffer(memory));
    world.open_region(region, 1);
    let rma_iovs = [RmaIov::new(0, len, 1)].into();
    world.post(
        0,
        1,
        if writes { Action::Write { rma_iovs, data: None } } else { Action::Read { rma_iovs } },
        local,
    )
}

fn flood(world: &mut World) {
    (0..5000).for_each(|seed| _ = send(world, 2000, seed));
    (0..20_000).for_each(|_| world.step(10));
}

#[test]
fn a_flood_stays_under_the_limit_while_writes_go_on() {
    for mut world in
        [pair(Rules::default()), World::over_udp(2, 1500, 0, Rules::default(), LIMIT, 1)]
    {
        flood(&mut world);
        let write = access(&mut world, 100_000, true);
        world.finish([write]);
        assert!((LIMIT / 2..=LIMIT).contains(&(world.counter(1, "unexpected_peak") as usize)));
        (0..5000).for_each(|seed| expect(&mut world, 2000, seed));
    }
}

#[test]
fn a_peer_that_knows_no_credits_is_held_back_as_not_ready() {
    let mut world = pair(Rules { withheld: Features::WEFT, ..Rules::default() });
    flood(&mut world);
    assert!((LIMIT..LIMIT + LIMIT / 8).contains(&(world.counter(1, "unexpected_peak") as usize)));
    // Without a back-off there would be a refusal for every few steps.
    assert!((1..1000).contains(&world.counter(0, "efa_not_ready")));
    (0..5000).for_each(|seed| expect(&mut world, 2000, seed));
}

#[test]
fn a_receive_behind_the_flood_of_such_a_peer_gets_its_message() {
    let mut world = pair(Rules { withheld: Features::WEFT, ..Rules::default() });
    flood(&mut world);
    let (header, level) = (Header { tag: Some(77), data: None }, CompletionLevel::Inject);
    world.post(0, 1, Action::Send { header, level }, Buffer::default());
    let received = world.receive(0, 1, Some(77), Buffer::default());
    world.finish([received]);
    assert_eq!(world.ended[&received].1, Ok(()));
}

#[test]
fn closing_a_region_fails_what_is_under_way() {
    let mut without_reads = Rules::default();
    without_reads.host.min_read_write = usize::MAX;
    for (rules, writes) in [(Rules::default(), true), (without_reads, true), (without_reads, false)]
    {
        let mut world = World::over_udp(2, 1500, 0, rules, LIMIT, 1);
        let greeting = send(&mut world, 8, 0);
        expect(&mut world, 8, 0);
        world.finish([greeting]);
        let context = access(&mut world, 8 << 20, writes);
        (0..20).for_each(|_| world.step(10));
        world.close_region(1);
        world.finish([context]);
        assert_eq!(world.ended[&context].1, Err(Cause::Denied));
        send(&mut world, 100_000, 1);
        expect(&mut world, 100_000, 1);
    }
}

fn forge(world: &mut World, connid: u32, msg_id: u32, form: Form) {
    let (header, mut packet) = (Header::default(), Vec::new());
    let message = Message { msg_id, header, form, receipt_when_held: false, after_nack: false };
    Body::Message(message).encode(Sender::Connid(connid), 0, &mut packet);
    let Medium::Simulated(network) = &world.medium else { unreachable!() };
    network.lock().unwrap().forge(0, 1, &packet);
    world.poll(1);
}

#[test]
fn a_packet_with_another_connection_id_touches_nothing() {
    let mut world = pair(Rules::default());
    send(&mut world, 8, 0);
    expect(&mut world, 8, 0);
    forge(&mut world, 999, 1, Form::Eager { receipt: None });
    send(&mut world, 8, 1);
    expect(&mut world, 8, 1);
}

#[test]
fn a_peer_that_repeats_an_id_or_claims_too_much_is_cut_off() {
    for (msg_id, form) in [
        (0, Form::Eager { receipt: None }),
        (1, Form::Medium { len: 1 << 40, offset: 0, receipt: None }),
    ] {
        let mut world = pair(Rules::default());
        send(&mut world, 8, 0);
        expect(&mut world, 8, 0);
        let directed = world.receive(0, 1, Some(1), Default::default());
        forge(&mut world, 100, msg_id, form);
        world.finish([directed]);
        assert_eq!(world.ended[&directed].1, Err(Cause::Protocol));
    }
}

#[test]
fn a_datagram_without_the_secret_is_ignored() {
    let mut world = World::over_udp(2, 1500, 0, Rules::default(), LIMIT, 1);
    let Medium::Udp(relay) = &world.medium else { unreachable!() };
    // A packet with the first sequence number. If it were taken, the real one would be a repeat.
    let mut datagram = [0; 40];
    datagram[1] = 1;
    relay.sign(0, 1, &mut datagram);
    datagram[8] ^= 1;
    relay.deliver(1, &datagram);
    world.poll(1);
    send(&mut world, 8, 0);
    expect(&mut world, 8, 0);
}

/// A poll may probe every link, so one that read only a few datagrams would fall ever further behind.
#[test]
fn a_busy_pass_reads_all_the_short_datagrams_that_wait() {
    const COUNT: u64 = 50;
    let mut world = World::over_udp(2, 1500, 0, Rules::default(), LIMIT, 1);
    for seed in 0..COUNT {
        send(&mut world, 8, seed);
        world.poll(0);
        world.wait(0);
    }
    // The first poll after silence takes one.
    world.poll(1);
    world.poll(1);
    assert_eq!(world.counter(1, "efa_bytes_received"), 8 * COUNT);
}

#[test]
fn the_fuzz_targets_take_noise() {
    for seed in 0..50 {
        let noise: Vec<u8> =
            pattern(seed, 500).into_iter().map(|byte| byte >> (seed % 8)).collect();
        fuzz::packets(&noise);
        fuzz::datagrams(&noise);
    }
}
