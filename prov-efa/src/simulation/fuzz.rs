//! What the fuzz targets do: play a peer that has been admitted, and says anything at all.

use weft_fabric::atomic::{Atomic, Datatype, Op};
use weft_fabric::{Action, Header, Level, Span};

use super::network::Weather;
use super::pattern;
use super::world::{Medium, World};
use crate::packet::{Body, Features, Packet, Sender};
use crate::protocol::Rules;

const GUARD: usize = 64;

/// Gives an endpoint the packets in `input`, each of which follows a byte with its length.
pub fn packets(input: &[u8]) {
    pieces(input).for_each(survives_encoding);
    // An endpoint costs far more than parsing, and would only drop these.
    if pieces(input).all(|piece| Packet::parse(piece).is_none()) {
        return;
    }
    let world = World::simulated(2, Weather::default(), rules(), 1 << 20, 0);
    let forge = |world: &mut World, packet: &[u8]| {
        if let Medium::Simulated(network) = &world.medium {
            network.lock().expect("nothing has panicked").forge(1, 0, packet);
        }
    };
    assail(world, input, forge);
}

/// Gives an endpoint's UDP device the datagrams in `input`, in the same form, with its secret.
pub fn datagrams(input: &[u8]) {
    assail(World::over_udp(2, 1500, 0, rules(), 1 << 20, 0), input, |world, datagram| {
        if let Medium::Udp(relay) = &world.medium {
            let mut datagram = datagram.to_vec();
            relay.sign(1, 0, &mut datagram);
            relay.deliver(0, &datagram);
        }
    });
}

/// Sizes that a few short packets reach.
fn rules() -> Rules {
    let mut rules = Rules::default();
    (rules.host.min_read, rules.host.min_read_write) = (30_000, 30_000);
    rules
}

fn pieces(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&len, rest) = input.split_first()?;
        let piece;
        (piece, input) = rest.split_at(rest.len().min(len.into()));
        Some(piece)
    })
}

/// What parses must encode to something that parses to the same.
fn survives_encoding(bytes: &[u8]) {
    let Some(packet) = Packet::parse(bytes) else { return };
    let mut again = Vec::new();
    packet.body.encode(packet.from, packet.payload.len(), &mut again);
    again.extend_from_slice(packet.payload);
    assert_eq!(format!("{:?}", Packet::parse(&again)), format!("{:?}", Some(packet)));
}

/// Node 0 has one of everything under way, and node 1 never polls: `say` speaks for it.
fn assail(mut world: World, input: &[u8], say: impl Fn(&mut World, &[u8])) {
    let mut guarded = Vec::new();
    let mut buffer = |world: &mut World, len: usize| {
        let mut memory = world.memory(pattern(0, len + GUARD));
        guarded.push(memory);
        memory.len = len;
        world.buffer(memory)
    };
    let region = buffer(&mut world, 300);
    world.open_region(region, 1);
    for (tag, len) in [(None, 0), (None, 100), (Some(0), 200)] {
        let buffer = buffer(&mut world, len);
        world.receive(1, 0, tag, buffer);
    }
    let mut greeting = Vec::new();
    if let Medium::Udp(_) = world.medium {
        greeting = [1, 1].into_iter().chain([0; 30]).collect();
    }
    let mut handshake = Vec::new();
    let features =
        Features::from_bits_truncate(if input.len().is_multiple_of(2) { u64::MAX } else { 0x5b });
    Body::Handshake { features, device_version: 0 }.encode(Sender::Connid(101), 0, &mut handshake);
    say(&mut world, &[greeting, handshake].concat());
    world.poll(0);

    let spans = |len| [Span::new(0, len, 1)].into();
    let send = |level| Action::Send { header: Header::default(), level };
    let atomic = Atomic::new(Datatype::U64, Op::Sum, true).expect("it is defined");
    for (action, len) in [
        (Action::Read { spans: spans(100) }, 100),
        (Action::Atomic { spans: spans(8), atomic, operands: [1; 8].into(), data: None }, 8),
        (Action::Write { spans: spans(10_000), data: None }, 10_000),
        (send(Level::Match), 8),
        (send(Level::Inject), 30_000),
    ] {
        let buffer = buffer(&mut world, len);
        world.post(0, 1, action, buffer);
    }
    for piece in pieces(input) {
        match piece {
            [0] => world.close_region(1),
            [1] => {
                let buffer = buffer(&mut world, 50);
                world.receive(1, 0, None, buffer);
            }
            _ => say(&mut world, piece),
        }
        world.wait(1000);
        world.poll(0);
    }
    for memory in guarded {
        let start = memory.len - GUARD;
        assert!(
            world.bytes(memory)[start..] == pattern(0, memory.len)[start..],
            "bytes past a buffer have changed"
        );
    }
}
