//! A real endpoint on the mock transport.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};

use weft_fabric::address::{Address, InstanceId};
use weft_fabric::domain::{Bindings, Domain};
use weft_fabric::handle::{EndpointHandle, QueueHandle};
use weft_fabric::settings::Settings;
use weft_fabric::transport::*;
use weft_fabric::{Cause, Completion, EndpointSpec, Polled};

use crate::mock_transport::{MockState, MockTransport};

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
        self.mock_state().on_poll = Some(Box::new(move |core| sender.send(call(core)).unwrap()));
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
