//! What a peer that never reads can make a channel hold.

use weft_fabric::{Cause, CompletionLevel};
use weft_prov_util::channel::{Channel, Fields, Frame, Limits, Pipe};

use crate::mock::{Stage, link};

struct FullPipe;

impl Pipe for FullPipe {
    const LIMITS: Limits = Limits {
        eager: 8 << 10,
        chunk: 8 << 10,
        eager_len: 8 << 10,
        window: 1 << 20,
        receipt_from: CompletionLevel::Transmit,
    };

    fn write(&mut self, _: Frame, _: [&[u8]; 2]) -> bool {
        false
    }
}

#[test]
fn answers_to_writes_with_no_range_do_not_pile_up() {
    let mut stage = Stage::new(1);
    let peer = stage.peers[0];
    let outcome = stage.as_transport(move |core| {
        let mut channel = Channel::new(FullPipe, peer, link(0));
        (0..4096u64).try_for_each(|number| {
            // A key, then no bytes, offer or RMA iov, and a receipt on delivery.
            let request = [&(2 * number).to_le_bytes()[..], &[0; 19], &[1]].concat();
            let frame = Frame::new(Fields::Write { data: None }, request.len());
            channel.receive(core, frame, &request).map_err(|cause| (number, cause))
        })
    });
    // Twice the 1,024 that a peer may have under way are tolerated.
    assert_eq!(outcome, Err((2049, Cause::Protocol)));
}
