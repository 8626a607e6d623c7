use weft_fabric::atomic::{Datatype, Op};
use weft_fabric::{Header, RmaIov};

use super::*;

fn rma_iovs(len: usize) -> RmaIovs {
    [RmaIov::new(1, len, 2)].into()
}

fn message(tag: Option<u64>, form: Form) -> Body {
    let header = Header { tag, data: None };
    Body::Message(Message { msg_id: 5, header, form, receipt_when_held: false, after_nack: false })
}

fn encode(body: &Body, from: Sender, payload: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    body.encode(from, payload, &mut bytes);
    bytes.resize(bytes.len() + payload, 7);
    bytes
}

/// Each body with its number, the size of its headers and that of its payload.
fn catalogue() -> Vec<(Body, u8, usize, usize)> {
    let (send_id, recv_id, len, receipt) = (3, 4, 16, Some(3));
    let atomic = |op, fetches, reply_to| {
        let atomic = Atomic::new(Datatype::U64, op, fetches).unwrap();
        Body::Atomic { msg_id: 5, rma_iovs: rma_iovs(8), data: None, atomic, reply_to }
    };
    let write = |form| Body::Write { rma_iovs: rma_iovs(len), data: None, form };
    let long_read = Form::LongRead { len, send_id, sources: rma_iovs(len) };
    let (access, counted) = (Access::all(), Access::WRITE);
    let region = RemoteRegion {
        base: 5,
        takes_offsets: true,
        len,
        access,
        counted,
        address: 6,
        rkey: 7,
        serial: 8,
    };
    let mut all = vec![
        (Body::Cts { send_id, recv_id, window: 9, of_read: true }, 3, 24, 0),
        (Body::Data { recv_id, offset: 9 }, 4, 24, 8),
        (Body::ReadResponse { send_id, recv_id }, 5, 24, 8),
        (Body::EndOfRead { send_id, recv_id }, 7, 16, 0),
        (Body::AtomicResponse { recv_id }, 8, 24, 8),
        (Body::Handshake { features: Features::all(), device_version: 0xEFA1 }, 9, 24, 0),
        (Body::Receipt { send_id, msg_id: 5 }, 10, 16, 0),
        (Body::ReadNack { send_id, recv_id }, 11, 16, 0),
        (Body::PeerError { id: 3, errno: 13 }, 12, 20, 0),
        (
            Body::Accessed {
                send_id,
                access: Access::WRITE,
                rma_iovs: rma_iovs(len),
                serial: 8,
                data: Some(1),
            },
            58,
            56,
            0,
        ),
        (
            Body::Accessed {
                send_id,
                access: Access::READ,
                rma_iovs: rma_iovs(len),
                serial: 8,
                data: None,
            },
            58,
            56,
            0,
        ),
        (Body::KeyRequest { key: 1 }, 59, 16, 0),
        (Body::KeyResponse { key: 1, region, may_keep: true }, 60, 54, 0),
        (Body::Matched { send_id: 1 }, 61, 12, 0),
        (Body::Cancel { msg_id: 1, of: 2, is_final: true }, 62, 20, 0),
        (Body::Credit(Grant { bytes: 1, window: 2, congested: true }), 63, 20, 0),
        (write(Form::Eager { receipt: None }), 70, 32, len),
        (write(Form::Eager { receipt }), 139, 40, len),
        (write(Form::LongCts { len, send_id, receipt: false }), 71, 48, 8),
        (write(Form::LongCts { len, send_id, receipt: true }), 140, 48, 8),
        (write(long_read.clone()), 130, 72, 0),
        (Body::Read { rma_iovs: rma_iovs(len), recv_id, window: 16, short: true }, 72, 48, 0),
        (Body::Read { rma_iovs: rma_iovs(len), recv_id, window: 8, short: false }, 73, 48, 0),
        (atomic(Op::Sum, false, None), 74, 48, 8),
        (atomic(Op::Sum, true, receipt), 75, 48, 8),
        (atomic(Op::SwapIfEqual, true, receipt), 76, 48, 16),
        (atomic(Op::Sum, false, receipt), 141, 48, 8),
    ];
    for (form, kind, size, payload) in [
        (Form::Eager { receipt: None }, 64, 8, 8),
        (Form::Medium { len, offset: 8, receipt: None }, 66, 24, 8),
        (Form::LongCts { len, send_id, receipt: false }, 68, 24, 8),
        (long_read, 128, 48, 0),
        (Form::Eager { receipt }, 133, 16, 8),
        (Form::Medium { len, offset: 8, receipt }, 135, 32, 8),
        (Form::LongCts { len, send_id, receipt: true }, 137, 24, 8),
        (Form::RuntRead { len, send_id, sources: rma_iovs(len), offset: 4, runt: 12 }, 145, 64, 8),
    ] {
        all.push((message(None, form.clone()), kind, size, payload));
        all.push((message(Some(6), form), kind + 1, size + 8, payload));
    }
    all
}

#[test]
fn every_packet_has_the_number_and_size_of_version_4() {
    for (body, kind, size, payload) in catalogue() {
        let bytes = encode(&body, Sender::Unnamed, payload);
        assert_eq!((bytes[0], bytes[1], bytes.len()), (kind, 4, size + payload), "{body:?}");
    }
}

#[test]
fn every_packet_parses_to_what_was_encoded() {
    let address = RawAddress { connid: 9, ..RawAddress::default() };
    for (body, _, _, payload) in catalogue() {
        for from in [Sender::Unnamed, Sender::Connid(9), Sender::Address(address)] {
            let bytes = encode(&body, from, payload);
            let parsed = Packet::parse(&bytes).unwrap_or_else(|| panic!("{body:?}"));
            assert_eq!(parsed.body, body);
            assert_eq!((parsed.from.connid(), parsed.payload.len()), (from.connid(), payload));
            assert!(
                (0..bytes.len() - payload).all(|cut| Packet::parse(&bytes[..cut]).is_none()),
                "{body:?}"
            );
        }
    }
}

#[test]
fn a_packet_that_disagrees_with_itself_is_refused() {
    let five_spans = std::iter::repeat_n(RmaIov::new(0, 1, 0), 5).collect();
    let eager = Form::Eager { receipt: None };
    let sum = Atomic::new(Datatype::U64, Op::Sum, false).unwrap();
    for (body, payload) in [
        (message(None, Form::Medium { len: 16, offset: 9, receipt: None }), 8),
        (message(None, Form::Medium { len: 16, offset: usize::MAX, receipt: None }), 8),
        (message(None, Form::LongCts { len: 7, send_id: 0, receipt: false }), 8),
        (message(None, Form::LongRead { len: 16, send_id: 0, sources: rma_iovs(15) }), 0),
        (
            message(
                None,
                Form::RuntRead { len: 16, send_id: 0, sources: rma_iovs(16), offset: 0, runt: 17 },
            ),
            8,
        ),
        (Body::Write { rma_iovs: rma_iovs(9), data: None, form: eager.clone() }, 8),
        (Body::Write { rma_iovs: five_spans, data: None, form: eager }, 5),
        (Body::Read { rma_iovs: rma_iovs(8), recv_id: 0, window: 0, short: true }, 0),
        (
            Body::Atomic {
                msg_id: 0,
                rma_iovs: rma_iovs(8),
                data: None,
                atomic: sum,
                reply_to: None,
            },
            16,
        ),
        (Body::Cts { send_id: 0, recv_id: 0, window: 0, of_read: false }, 0),
    ] {
        assert!(Packet::parse(&encode(&body, Sender::Unnamed, payload)).is_none(), "{body:?}");
    }
}

#[test]
fn a_packet_with_a_field_or_its_length_changed_is_refused() {
    let bytes_of = |kind| {
        let (body, _, _, payload) = catalogue().into_iter().find(|entry| entry.1 == kind).unwrap();
        encode(&body, Sender::Unnamed, payload)
    };
    for (what, kind, at, byte) in [
        ("another version", kind::EAGER, 1, VERSION + 1),
        ("data of another length", kind::CTS_DATA, 8, 9),
        ("a response of another length", kind::READ_RESPONSE, 16, 9),
        ("a read of more than its ranges", kind::SHORT_READ, 8, 17),
        ("a swap that is not sent as one", kind::COMPARE_ATOMIC, 0, kind::FETCH_ATOMIC),
        ("an error with another kind of reference", kind::PEER_ERROR, 8, 1),
    ] {
        let mut bytes = bytes_of(kind);
        bytes[at] = byte;
        assert_eq!(Packet::parse(&bytes), None, "{what}");
    }
}

#[test]
fn a_peer_whose_card_misses_its_gpus_is_not_accessed_by_rdma() {
    let features = Features::RDMA_READ | Features::RDMA_WRITE;
    let with_peer_to_peer = |is_supported: u64| {
        let mut bytes =
            encode(&Body::Handshake { features, device_version: 0 }, Sender::Unnamed, 0);
        bytes[2] |= (flag::SECOND_QP | flag::PEER_TO_PEER) as u8;
        bytes.extend([u64::MAX, is_supported].into_iter().flat_map(u64::to_le_bytes));
        Packet::parse(&bytes).unwrap().body
    };
    let expected = [Features::READS_SOURCES, features];
    let handshake = |features| Body::Handshake { features, device_version: 0 };
    assert_eq!([0, 1].map(with_peer_to_peer), expected.map(handshake));
}
