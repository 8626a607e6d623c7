//! What each end of a GPU copy refuses to hear from the other.

use std::os::unix::net::UnixStream;

use weft_fabric::Cause;
use weft_fabric::hmem::{Export, Iface, process_token};
use weft_fabric::transport::Link;
use weft_os::Fd;
use weft_prov_util::channel::{Channel, Frame, Limits, Pipe};

use super::control::{Control, Method};
use super::descriptors::{self, DescriptorQueue, WINDOW};
use super::pipe::SegmentPipe;
use super::sink::{Peer, Sink};
use super::source::Source;
use crate::connection::TxHalf;
use crate::segment::{Segment, sealed_file};
use crate::with_core::{LEN, with_core};

/// Takes every frame, and drops it.
struct Drain(Segment, Fd);

impl Pipe for Drain {
    const LIMITS: Limits = TxHalf::LIMITS;

    fn write(&mut self, _: Frame, _: [&[u8]; 2]) -> bool {
        true
    }
}

impl SegmentPipe for Drain {
    fn segment(&self) -> &Segment {
        &self.0
    }

    fn socket(&self) -> &Fd {
        &self.1
    }

    fn is_same_process(&self) -> bool {
        false
    }
}

fn sockets() -> [Fd; 2] {
    <[_; 2]>::from(UnixStream::pair().unwrap()).map(|socket| Fd::new(socket.into()))
}

/// One byte of `process`, under a count of invalidations that keeps it from being imported.
fn export_of(process: u64) -> Control {
    let mut bytes = [0; Export::LEN];
    bytes[..2].copy_from_slice(&[1, Iface::Cuda as u8]);
    for (at, word) in [(8, process), (32, 1), (48, 1)] {
        bytes[at..at + 8].copy_from_slice(&word.to_le_bytes());
    }
    Control::Iov {
        export: Export::from_bytes(&bytes).unwrap(),
        has_descriptor: false,
        invalidations: 1,
    }
}

/// Has a sink ask for a flow. It must take every message of `script` but the last.
fn assert_sink_refuses_last(by_ipc: bool, script: Vec<Control>) {
    with_core(move |core, id, transfer| {
        let [socket, _] = sockets();
        let drain = Drain(Segment::create().unwrap().0, socket);
        let (mut channel, mut sink) = (Channel::new(drain, id, Link::network(0)), Sink::default());
        assert!(sink.get((0, transfer), LEN, by_ipc));
        sink.advance(&mut channel, core);
        let peer = Peer { id, is_same_process: false, invalidations: &Default::default() };
        for (position, control) in script.iter().enumerate() {
            let arena = || sealed_file(super::arena::SLOTS * super::arena::SLOT).ok().map(Fd::new);
            let descriptor = matches!(control, Control::Arena).then(arena);
            let expected = if position + 1 == script.len() { Err(Cause::Protocol) } else { Ok(()) };
            assert_eq!(
                sink.receive(core, &peer, 0, control.clone(), descriptor),
                expected,
                "{control:?}"
            );
        }
    });
}

#[test]
fn a_sink_takes_one_arena_and_no_more_than_it_asked_for() {
    let chunk = |slot, len| Control::Chunk { slot, len };
    assert_sink_refuses_last(false, vec![Control::Arena, Control::Arena]);
    assert_sink_refuses_last(false, vec![Control::Arena, chunk(0, 1), chunk(0, 1)]);
    assert_sink_refuses_last(false, vec![Control::Arena, chunk(0, LEN), chunk(1, 1)]);
    assert_sink_refuses_last(false, vec![export_of(1)]);
}

#[test]
fn another_process_cannot_have_a_sink_read_its_own_memory() {
    assert_sink_refuses_last(true, vec![export_of(1), export_of(process_token())]);
}

#[test]
fn a_source_takes_each_request_once_and_back_only_what_it_has_lent() {
    let mut source = Source::default();
    assert_eq!(source.on_request(0, 1, Method::Staged), Ok(()));
    assert_eq!(source.on_request(0, 1, Method::Staged), Err(Cause::Protocol));
    assert_eq!(source.on_release(0, 0), Ok(()));
    assert_eq!([source.on_release(1, 0), source.on_release(0, 1)], [Err(Cause::Protocol); 2]);
}

#[test]
fn a_peer_cannot_fill_the_table_of_descriptors() {
    let ([ours, theirs], mut queue) = (sockets(), DescriptorQueue::default());
    let file = sealed_file(1).unwrap();
    for count in 0..=WINDOW {
        descriptors::send(&theirs, &file).unwrap();
        assert_eq!(queue.read_byte(&ours).is_ok(), count < WINDOW);
    }
}
