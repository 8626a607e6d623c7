//! A real endpoint on a transport that does only what the test tells it to.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};

use weft_fabric::address::{Address, InstanceId};
use weft_fabric::domain::{Bindings, Domain};
use weft_fabric::handle::{EndpointHandle, QueueHandle};
use weft_fabric::settings::Settings;
use weft_fabric::transport::*;
use weft_fabric::{Action, Cause, Completion, EndpointSpec, Header, Polled};

type Errand = Box<dyn FnOnce(&mut Core) + Send>;

/// What the core has asked of the transport, and whether there is room.
#[derive(Default)]
pub struct MockState {
    pub is_busy: bool,
    /// Each send with its data.
    pub started: Vec<(u64, TransferId)>,
    /// The handles of the messages that got their buffers late.
    pub resumed: Vec<u64>,
    errand: Option<Errand>,
}

pub struct MockTransport(Arc<Mutex<MockState>>);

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
        unreachable!("there is no region")
    }

    fn progress(&mut self, core: &mut Core) -> Progress {
        let errand = self.0.lock().unwrap().errand.take();
        errand.into_iter().for_each(|errand| errand(core));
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

pub fn link(peer: usize) -> Link {
    Link { reach: Reach::Network, index: peer as u32 }
}

/// A completion, why it failed, and the bytes that did not fit.
pub type Entry = (Completion, Option<Cause>, usize);

pub struct Stage {
    domain: Domain<MockTransport>,
    pub endpoint: EndpointHandle<MockTransport>,
    queue: QueueHandle<MockTransport>,
    mock_state: Arc<Mutex<MockState>>,
    read: Vec<Entry>,
    /// By their number in the address vector.
    pub peers: Vec<PeerId>,
}

impl Stage {
    pub fn new(peers: usize) -> Self {
        let domain = Domain::new(Settings::default(), false);
        let (queue, av) = (QueueHandle::open(), Arc::default());
        let mock_state = Arc::<Mutex<MockState>>::default();
        let (bindings, transport) = (Bindings::new(&av, &queue), MockTransport(mock_state.clone()));
        let endpoint = domain.open_endpoint(EndpointSpec::default(), bindings, transport).unwrap();
        let mut stage =
            Self { domain, endpoint, queue, mock_state, read: Vec::new(), peers: Vec::new() };
        for number in 0..peers {
            let socket_addr = SocketAddr::from(([127, 0, 0, 1], number as u16 + 1));
            let name =
                Address::full(socket_addr, InstanceId::MIN.saturating_add(number as u64), [0; 16]);
            stage.domain.insert_address(&av, name).unwrap();
            let peer = stage.as_transport(move |core| core.link_opened(name, link(number)));
            stage.peers.push(peer);
        }
        stage
    }

    pub fn mock_state(&self) -> MutexGuard<'_, MockState> {
        self.mock_state.lock().unwrap()
    }

    pub fn as_transport<T: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut Core) -> T + Send + 'static,
    ) -> T {
        let (sender, result) = mpsc::channel();
        self.mock_state().errand = Some(Box::new(move |core| sender.send(call(core)).unwrap()));
        self.read = self.entries();
        result.try_recv().unwrap()
    }

    /// Makes progress, and takes all that has completed.
    pub fn entries(&mut self) -> Vec<Entry> {
        let mut entries = std::mem::take(&mut self.read);
        loop {
            match self.queue.read(usize::MAX, |done| entries.push((done, None, 0))).unwrap() {
                Polled::Read(0) => return entries,
                Polled::Read(_) => {}
                Polled::Error => {
                    let entry = self.queue.take_error().unwrap().unwrap();
                    entries.push((entry.completion, Some(entry.cause), entry.excess));
                }
            }
        }
    }
}
