//! What the fuzz targets do: play a peer that has been authenticated, and says anything at all.

use weft_fabric::atomic::{Atomic, Datatype, Op};
use weft_fabric::{Action, CompletionLevel, Header, RmaIov};
use zerocopy::IntoBytes;

use super::network::{FaultModel, Network};
use super::world::{Medium, World};
use crate::device::udp::wire;
use crate::packet::{Body, Features, Packet, Sender};
use crate::protocol::Rules;

/// What follows each buffer, and must stay as it is.
const GUARD: [u8; 64] = [0xa5; _];

/// What libfabric's `efa` offers.
const PLAIN_FEATURES: Features = Features::RDMA_READ
    .union(Features::DELIVERY_COMPLETE)
    .union(Features::CONNID)
    .union(Features::RUNT)
    .union(Features::READ_NACK);

/// Gives an endpoint the packets in `input`, each of which follows a byte with its length.
pub fn packets(input: &[u8]) {
    iovs(input).for_each(survives_encoding);
    // An endpoint costs far more than parsing, and would only drop these.
    if iovs(input).all(|iov| Packet::parse(iov).is_none()) {
        return;
    }
    let world = World::simulated(2, FaultModel::default(), rules(), 1 << 20, 0);
    let forge = |world: &mut World, packet: &[u8]| {
        if let Medium::Simulated(network) = &world.medium {
            network.lock().expect("nothing has panicked").forge(1, 0, packet);
        }
    };
    send_forgeries(world, input, forge);
}

/// Gives an endpoint's UDP device the datagrams in `input`, in the same form, with its secret.
pub fn datagrams(input: &[u8]) {
    send_forgeries(World::over_udp(2, 1500, 0, rules(), 1 << 20, 0), input, |world, datagram| {
        if let Medium::Udp(relay) = &world.medium {
            let mut datagram = spell_out(datagram);
            relay.sign(1, 0, &mut datagram);
            relay.deliver(0, &datagram);
        }
    });
}

/// A piece that starts with a small kind has one byte for each field of the header that is the
/// sender's choice, so that a short input gets past it. Any other is a datagram as it stands.
fn spell_out(iov: &[u8]) -> Vec<u8> {
    let &[kind @ ..0x80, flags, sequence, stamp, ack, echo, ref content @ ..] = iov else {
        return iov.into();
    };
    let [sequence, stamp, ack, echo] =
        [sequence, stamp, ack, echo].map(|field| u32::from(field).into());
    let header = wire::Header { kind, flags, sequence, stamp, ack, echo, ..Default::default() };
    [header.as_bytes(), content].concat()
}

/// Sizes that a few short packets reach.
fn rules() -> Rules {
    let mut rules = Rules::default();
    (rules.host.min_read, rules.host.min_read_write) = (30_000, 30_000);
    rules
}

fn iovs(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (&len, rest) = input.split_first()?;
        let iov;
        (iov, input) = rest.split_at(rest.len().min(len.into()));
        Some(iov)
    })
}

/// What parses must encode to something that parses to the same.
fn survives_encoding(bytes: &[u8]) {
    let Some(packet) = Packet::parse(bytes) else { return };
    let mut again = Vec::new();
    packet.body.encode(packet.from, packet.payload.len(), &mut again);
    again.extend_from_slice(packet.payload);
    assert_eq!(Packet::parse(&again), Some(packet));
}

/// Node 0 has one of everything under way, and node 1 never polls: `forward` speaks for it. The pieces
/// `[0]` and `[1]` are calls of node 0's program instead.
fn send_forgeries(mut world: World, input: &[u8], forward: impl Fn(&mut World, &[u8])) {
    let mut guarded = Vec::new();
    let mut buffer = |world: &mut World, len: usize| {
        let mut memory = world.memory([&vec![0; len][..], &GUARD].concat());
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
    let features = if input.len().is_multiple_of(2) { Features::all() } else { PLAIN_FEATURES };
    let (from, mut handshake) = (Sender::Connid(Network::address(1).connid), Vec::new());
    Body::Handshake { features, device_version: 0 }.encode(from, 0, &mut handshake);
    if let Medium::Udp(_) = world.medium {
        handshake.splice(..0, [wire::Kind::Packet as u8, 0, 0, 0, 0, 0]);
    }
    forward(&mut world, &handshake);
    world.poll(0);

    let rma_iovs = |len| [RmaIov::new(0, len, 1)].into();
    let send = |level| Action::Send { header: Header::default(), level };
    let atomic = Atomic::new(Datatype::U64, Op::Sum, true).expect("it is defined");
    for (action, len) in [
        (Action::Read { rma_iovs: rma_iovs(100) }, 100),
        (Action::Atomic { rma_iovs: rma_iovs(8), atomic, operands: [1; 8].into(), data: None }, 8),
        (Action::Write { rma_iovs: rma_iovs(10_000), data: None }, 10_000),
        (send(CompletionLevel::Match), 8),
        (send(CompletionLevel::Inject), 30_000),
    ] {
        let buffer = buffer(&mut world, len);
        world.post(0, 1, action, buffer);
    }
    for iov in iovs(input) {
        match iov {
            [0] => world.close_region(1),
            [1] => {
                let buffer = buffer(&mut world, 50);
                world.receive(1, 0, None, buffer);
            }
            _ => forward(&mut world, iov),
        }
        world.wait(1000);
        world.poll(0);
    }
    for memory in guarded {
        assert!(world.bytes(memory).ends_with(&GUARD), "bytes past a buffer have changed");
    }
}
