//! The bytes of the handshake and of the segment, as `docs/wire-formats.md` gives them.

use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::net::{self, RecvFlags, SendFlags};
use weft_fabric::{Buffer, Cause, Header};
use weft_os::Fd;
use weft_prov_util::auth::Identity;
use weft_prov_util::channel::{Fields, Frame};

use crate::cma::{Cma, Policy};
use crate::handshake::{Handshake, HandshakeError, Reply};
use crate::ring::{Budget, Consumer, Producer};
use crate::segment::Segment;
use crate::sync::{Sleeper, WakeFor};

const HALF: u64 = 320 << 10;
const RING: u64 = 384;

fn bytes_at<const N: usize>(file: &File, offset: u64) -> [u8; N] {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

fn handshake() -> Handshake {
    let socket_addr = SocketAddr::from(([127, 0, 0, 1], 1));
    let identity = Identity::new(socket_addr, false, Vec::new()).unwrap();
    Handshake { identity, any_user: false, alone: true, folder: None }
}

/// The two sockets of a connection from `client` to `server`, with the hello still unread.
fn connect(client: &Handshake, server: &Handshake) -> (Fd, Fd) {
    let listener = server.bind(server.identity.address()).unwrap();
    net::listen(&listener, 1).unwrap();
    let (socket, _) = client.connect(server.identity.address()).unwrap();
    (socket, Fd::new(net::accept_with(&listener, net::SocketFlags::NONBLOCK).unwrap()))
}

fn receive(socket: &Fd) -> Vec<u8> {
    let mut bytes = [0; 256];
    let (len, _) = net::recv(socket, &mut bytes, RecvFlags::empty()).unwrap();
    bytes[..len].to_vec()
}

#[test]
fn hello() {
    let (client, server) = (handshake(), handshake());
    let protocol = b"weft shm v2\0\0\0\0\0";
    let from = client.identity.address().without_token().to_bytes();
    let to = server.identity.instance_id().get().to_le_bytes();
    let secret = client.identity.secret_for(server.identity.address());
    let proof = secret.prove(&[protocol, &from, &to]);
    assert_eq!(receive(&connect(&client, &server).1), [&protocol[..], &from, &to, &proof].concat());
}

#[test]
fn version_1_is_told_that_it_has_another_version() {
    let server = handshake();
    let (near, far) = connect(&handshake(), &server);
    let mut hello = receive(&far);
    hello[..11].copy_from_slice(b"weft shm v1");
    net::send(&near, &hello, SendFlags::empty()).unwrap();
    let Err(HandshakeError::Failed(cause)) = server.accept(&far) else { panic!("not refused") };
    Reply::Refused(cause).send(&far);
    assert_eq!(receive(&near), b"V");
}

#[test]
fn replies() {
    let replies = [
        (b"A", Reply::Accepted),
        (b"L", Reply::TryAgain),
        (b"R", Reply::Refused(Cause::Rejected)),
        (b"V", Reply::Refused(Cause::Version)),
        (b"F", Reply::Refused(Cause::Resources)),
    ];
    for (byte, reply) in replies {
        let (near, far) = connect(&handshake(), &handshake());
        receive(&far);
        assert_eq!(Reply::receive(&near), None);
        assert!(reply.send(&far) && reply.send(&far));
        assert_eq!((Reply::receive(&near), &receive(&near)[..]), (Some(reply), &byte[..]));
        drop(far);
        assert_eq!(Reply::receive(&near), Some(Reply::Refused(Cause::Disconnected)));
    }
}

#[test]
fn frames_and_jumps() {
    let (creator, file) = Segment::create().unwrap();
    let (attached, file) = (Segment::attach(&file).unwrap(), File::from(file));
    assert_eq!(file.metadata().unwrap().len(), 2 * HALF);
    let mut producer = Producer::new(attached.ours, Arc::new(Budget::new(0).unwrap()));
    let mut consumer = Consumer::new(creator.theirs);
    let mut pass = |payload: &[u8]| {
        let header = Header { tag: Some(0x0a0b), data: Some(0x0c0d) };
        producer
            .write(Frame::new(Fields::Eager(header), payload.len()), [&[], payload], 0)
            .unwrap();
        while consumer.read(|_, _| Ok(())).unwrap() > 0 {}
        consumer.release();
    };

    pass(b"abc");
    let frame = b"\x01\0\0\0\x31\x03\0\0\x0b\x0a\0\0\0\0\0\0\x0d\x0c\0\0\0\0\0\0abc";
    assert_eq!(&bytes_at(&file, HALF + RING), frame);
    assert_eq!(bytes_at(&file, HALF), (RING + 64).to_le_bytes());

    // The second frame takes up 64 lines. The third does not fit behind it, so a jump goes there.
    pass(&[0; 4072]);
    pass(&[0; 4000]);
    let jump = b"\x03\0\0\0\xff\xff\xff\xff\x80\x01\0\0\0\0\0\0";
    assert_eq!(&bytes_at(&file, HALF + RING + 65 * 64), jump);
    assert_eq!(&bytes_at(&file, HALF + RING), b"\x04\0\0\0\x31\xa0\x0f\0");
}

#[test]
fn control_block_and_slots() {
    let (segment, file) = Segment::create().unwrap();
    let (file, flags, cma) = (File::from(file), segment.ours.flags(), segment.ours.cma());
    flags.sleep.accept_barriers();
    assert!(Sleeper::new(false).arm([(&flags.sleep, WakeFor::Frames)].into_iter(), || true));
    (0..3).for_each(|_| flags.invalidations.invalidate());
    flags.cannot_read.store(4, Relaxed);
    assert_eq!(bytes_at::<16>(&file, 128), [2, 1, 3, 4].map(u32::to_le_bytes).concat()[..]);

    let words = [&cma.cookie, &cma.finished];
    words.into_iter().zip([1, 4]).for_each(|(word, value)| word.store(value, Relaxed));
    cma.address.store(2, Relaxed);
    cma.gate.store(3, Relaxed);
    assert_eq!(bytes_at::<32>(&file, 256), [1, 2, 3, 4].map(u64::to_le_bytes).concat()[..]);

    let slot = &segment.ours.slots()[1];
    slot.open(7, 9);
    slot.claim_front(7, 0..9, 2);
    slot.claim_back(7);
    slot.report(false);
    assert_eq!(&bytes_at(&file, HALF - 4096 + 64), b"\x08\0\x02\0\x07\0\0\0\x01\0\0\0\x01\0\0\0");
}

#[test]
#[allow(unsafe_code)]
fn remote_descriptor() {
    let ((segment, _), bytes) = (Segment::create().unwrap(), [0; 5]);
    segment.ours.flags().invalidations.invalidate();
    segment.ours.flags().invalidations.invalidate();
    // SAFETY: the bytes outlive the buffer, and are not touched.
    let buffer = unsafe { Buffer::host(bytes.as_ptr(), 5) };
    let descriptor =
        Cma::new(&segment, 1, Policy::From(0)).source.remote_descriptor(&segment, &buffer);
    let expected = [1, 2, bytes.as_ptr().addr() as u64, 5].map(u64::to_le_bytes).concat();
    assert_eq!(descriptor.unwrap()[..], expected);
}

/// Either would let the peer turn our next access into a `SIGBUS`.
#[test]
fn a_segment_that_is_short_or_can_shrink_is_refused() {
    let unsealed = rustix::fs::memfd_create("weft", rustix::fs::MemfdFlags::ALLOW_SEALING).unwrap();
    rustix::fs::ftruncate(&unsealed, 2 * HALF).unwrap();
    for file in [unsealed, crate::segment::sealed_file(2 * HALF as usize - 4096).unwrap()] {
        assert_eq!(
            Segment::attach(file).err().map(|error| error.kind()),
            Some(std::io::ErrorKind::InvalidData)
        );
    }
}

#[test]
fn a_put_request_must_name_a_slot_and_a_length_that_can_exist() {
    let (segment, _) = Segment::create().unwrap();
    let mut cma = Cma::new(&segment, 1, Policy::From(0));
    for (slot, len, is_taken) in [(63, 8, true), (64, 8, false), (0, u64::MAX, false)] {
        let payload = [1, len, 4096, 8].map(u64::to_le_bytes).concat();
        let frame = Frame::new(Fields::Transport { key: 0, value: slot }, payload.len());
        assert_eq!(cma.source.receive_put_request(frame, &payload).is_ok(), is_taken);
    }
}

#[test]
fn only_a_jump_to_a_line_of_the_ring_is_followed() {
    let too_long = 0xff_ff00 << 8 | 1;
    for (descriptor, to, is_followed) in [
        (u32::MAX, RING + 64, true),
        (too_long, RING + 64, false),
        (u32::MAX, RING + 8, false),
        (u32::MAX, RING - 64, false),
        (u32::MAX, HALF - 4096, false),
    ] {
        let (segment, file) = Segment::create().unwrap();
        let words = [u64::from(descriptor) << 32 | 1, to].map(u64::to_le_bytes);
        File::from(file).write_all_at(&words.concat(), HALF + RING).unwrap();
        let read = Consumer::new(segment.theirs).read(|_, _| panic!("it is no frame"));
        assert_eq!(read.is_ok(), is_followed, "{descriptor:#x} to {to}");
    }
}
