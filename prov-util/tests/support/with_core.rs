//! Lends a transport's unit test a real core. Each transport includes this file.
#![allow(unsafe_code)]

#[path = "../../../fabric/tests/support/mock_transport.rs"]
mod mock_transport;

use std::sync::{Arc, Mutex, mpsc};

use mock_transport::{MockState, MockTransport};
use weft_fabric::address::{Address, InstanceId};
use weft_fabric::domain::{Bindings, Domain};
use weft_fabric::handle::QueueHandle;
use weft_fabric::settings::Settings;
use weft_fabric::transport::*;
use weft_fabric::{Access, Buffer, EndpointSpec, Key, RegionSpec, RmaIov};

/// The length of the transfer's buffer.
pub const LEN: usize = 100;

/// Calls `test` with a core, a peer that has network link 0, and a transfer on that link.
pub fn with_core(test: impl FnOnce(&mut Core, PeerId, TransferId) + Send + 'static) {
    let (mut bytes, (done, has_run)) = ([0u8; LEN], mpsc::channel());
    let test = move |core: &mut Core| {
        let name = Address::full(([127, 0, 0, 1], 1).into(), InstanceId::MIN, [0; 16]);
        let origin = Origin { link: Link::network(0), handle: 0 };
        let peer = core.link_opened(name, origin.link);
        let transfer =
            core.open_rma_target(peer, origin, &[RmaIov::new(0, LEN, 1)], Access::WRITE, None);
        test(core, peer, transfer.unwrap());
        done.send(()).unwrap();
    };
    let (domain, queue) = (Domain::new(Settings::default(), false), QueueHandle::open());
    // SAFETY: the bytes outlive the domain, and are not touched meanwhile.
    let memory = unsafe { Buffer::host(bytes.as_mut_ptr(), LEN) };
    let spec = RegionSpec::new(memory, 0, Access::WRITE, Key::Chosen(1));
    domain.open_region(spec).unwrap();
    let state = MockState { on_poll: Some(Box::new(test)), ..Default::default() };
    let transport = MockTransport(Arc::new(Mutex::new(state)));
    let bindings = Bindings::new(&Arc::default(), &queue);
    domain.open_endpoint(EndpointSpec::default(), bindings, transport).unwrap();
    queue.read(1, drop).unwrap();
    has_run.try_recv().unwrap();
}
