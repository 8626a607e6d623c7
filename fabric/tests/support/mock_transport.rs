//! A transport that does only what the test tells it to.

use std::sync::{Arc, Mutex};

use weft_fabric::transport::*;
use weft_fabric::{Action, Cause, Header};

type OnPoll = Box<dyn FnOnce(&mut Core) + Send>;

/// What the core has asked of the transport, and whether there is room.
#[derive(Default)]
pub struct MockState {
    pub is_busy: bool,
    /// Each send with its data.
    pub started: Vec<(u64, TransferId)>,
    /// The handles of the messages that got their buffers late.
    pub resumed: Vec<u64>,
    /// What the next poll by the application does.
    pub on_poll: Option<OnPoll>,
}

pub struct MockTransport(pub Arc<Mutex<MockState>>);

impl Transport for MockTransport {
    fn connect(&mut self, _: &mut Core, _: PeerId) -> Result<Link, Cause> {
        panic!("every peer has called, and one that was lost must not be called back")
    }

    fn inject(&mut self, _: &mut Core, _: Link, _: &Header, _: &[u8]) -> bool {
        false
    }

    fn start(&mut self, core: &mut Core, _: Link, transfer: TransferId) -> Result<(), Busy> {
        let mut mock_state = self.0.lock().unwrap();
        let Action::Send { header, .. } = core.action(transfer) else { unreachable!() };
        (!mock_state.is_busy)
            .then(|| mock_state.started.push((header.data.unwrap(), transfer)))
            .ok_or(Busy)
    }

    fn resume(&mut self, _: &mut Core, origin: Origin) {
        self.0.lock().unwrap().resumed.push(origin.handle);
    }

    fn revoke(&mut self, _: &mut Core, _: Origin) {
        unreachable!("no region is closed")
    }

    fn progress(&mut self, core: &mut Core) -> Progress {
        let on_poll = self.0.lock().unwrap().on_poll.take();
        on_poll.into_iter().for_each(|call| call(core));
        Progress::empty()
    }

    fn full_poll(&mut self, _: &mut Core) -> Progress {
        Progress::empty()
    }

    fn arm(&mut self, _: &mut Core) -> bool {
        true
    }

    fn descriptors(&self) -> Descriptors {
        Descriptors::default()
    }

    fn counters(&self, _: &mut dyn FnMut(&'static str, u64)) {}

    fn close(&mut self, _: &mut Core) {}
}
