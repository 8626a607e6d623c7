//! Packets that are well formed, and disagree with what came before.

use weft_fabric::{Access, Action, Cause, CompletionLevel, Header, RmaIov};

use super::network::{FaultModel, Network};
use super::world::{Medium, World};
use crate::packet::{Body, Features, Form, Message, Sender};
use crate::protocol::Rules;

/// Node 0's flows, by their ids.
const READ: u32 = 1;
const SEND: u32 = 2;
const WRITE: u32 = 3;

/// Node 0 has a read of 100 bytes, a long send and a long write under way, and `script` speaks for
/// node 1. Says whether that ends the link.
fn ends_link(features: Features, script: &[(Body, usize)]) -> bool {
    let mut world = World::simulated(2, FaultModel::default(), Rules::default(), 1 << 20, 0);
    let forge = |world: &mut World, body: &Body, payload: usize| {
        let mut packet = Vec::new();
        body.encode(Sender::Connid(Network::address(1).connid), payload, &mut packet);
        packet.resize(packet.len() + payload, 0);
        let Medium::Simulated(network) = &world.medium else { unreachable!() };
        network.lock().unwrap().forge(1, 0, &packet);
        world.poll(0);
    };
    let directed = world.receive(1, 0, Some(9), Default::default());
    forge(&mut world, &Body::Handshake { features, device_version: 0 }, 0);
    let rma_iovs = |len| [RmaIov::new(0, len, 1)].into();
    for (action, len) in [
        (Action::Read { rma_iovs: rma_iovs(100) }, 100),
        (Action::Send { header: Header::default(), level: CompletionLevel::Inject }, 100_000),
        (Action::Write { rma_iovs: rma_iovs(20_000), data: None }, 20_000),
    ] {
        let buffer = world.holding(vec![0; len]);
        world.post(0, 1, action, buffer);
    }
    script.iter().for_each(|(body, payload)| forge(&mut world, body, *payload));
    let outcome = world.ended.get(&directed).map(|(_, outcome)| *outcome);
    assert!(matches!(outcome, None | Some(Err(Cause::Protocol))), "{outcome:?}");
    outcome.is_some()
}

fn message(msg_id: u32, form: Form, after_nack: bool) -> Body {
    let header = Header::default();
    Body::Message(Message { msg_id, header, form, receipt_when_held: false, after_nack })
}

#[test]
fn a_packet_out_of_turn_ends_the_link() {
    let response = |len| (Body::ReadResponse { send_id: 7, recv_id: READ }, len);
    let data = |recv_id, offset, len| (Body::Data { recv_id, offset }, len);
    let cts = |send_id| (Body::Cts { send_id, recv_id: 7, window: 8, of_read: false }, 0);
    let receipt = |send_id| (Body::Receipt { send_id, msg_id: 0 }, 0);
    let long = |after_nack| {
        (message(0, Form::LongCts { len: 99, send_id: 7, receipt: false }, after_nack), 0)
    };
    let medium = |len| (message(0, Form::Medium { len, offset: 0, receipt: None }, false), 0);
    let (access, rma_iovs) = (Access::WRITE, [RmaIov::new(0, 8, 1)].into());
    let accessed = Body::Accessed { send_id: 7, access, rma_iovs, serial: 1, data: Some(1) };
    let weft = Features::WEFT;
    assert!(!ends_link(
        weft,
        &[response(60), data(READ, 60, 40), cts(SEND), cts(WRITE), long(false)]
    ));
    for (what, script) in [
        ("a response that is too long", vec![response(101)]),
        ("a second response", vec![response(10), response(10)]),
        ("data past the end", vec![response(10), data(READ, 95, 10)]),
        ("more data than there is", vec![response(60), data(READ, 0, 60)]),
        ("data for a source", vec![data(SEND, 0, 1)]),
        ("a CTS for a sink", vec![cts(READ)]),
        (
            "a key that was not asked for",
            vec![(Body::KeyResponse { key: 1, region: Default::default(), may_keep: true }, 0)],
        ),
        ("an access to a region that was not shared", vec![(accessed, 0)]),
        ("a receipt that was not asked for", vec![receipt(SEND)]),
        ("a receipt for bytes that have not left", vec![receipt(WRITE)]),
        (
            "a refusal to read what was not exposed",
            vec![(Body::ReadNack { send_id: SEND, recv_id: 7 }, 0)],
        ),
        ("going on with a message that was not declined", vec![long(false), long(true)]),
        ("a message without credit", vec![medium(1 << 20)]),
    ] {
        assert!(ends_link(weft, &script), "{what}");
    }
    let plain = Features::DELIVERY_COMPLETE;
    assert!(!ends_link(plain, &[medium(1 << 20)]) && ends_link(plain, &[medium((64 << 20) + 1)]));
}

#[test]
fn what_a_peer_leaves_open_is_bounded() {
    let read = (Body::Read { rma_iovs: Default::default(), recv_id: 7, window: 0, short: true }, 0);
    assert!(!ends_link(Features::WEFT, &vec![read.clone(); 256]));
    assert!(ends_link(Features::WEFT, &vec![read; 4096]), "reads whose answers are not taken");
    let early = |msg_id| (message(msg_id, Form::Eager { receipt: None }, false), 8000);
    assert!(ends_link(Features::WEFT, &(1..9000).map(early).collect::<Vec<_>>()), "early messages");
}
