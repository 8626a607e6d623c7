//! Lends a transport's unit test a real core. Each transport includes this file.
#![allow(unsafe_code)]

use std::sync::{Arc, mpsc};

use weft_fabric::address::{Address, InstanceId};
use weft_fabric::domain::{Bindings, Domain};
use weft_fabric::handle::QueueHandle;
use weft_fabric::settings::Settings;
use weft_fabric::transport::*;
use weft_fabric::{Access, Buffer, Cause, EndpointSpec, Header, Key, RegionSpec, RmaIov};

/// The length of the transfer's buffer.
pub const LEN: usize = 100;

type Test = Box<dyn FnOnce(&mut Core) + Send>;

/// Runs the test in the first poll of the test's own thread.
struct Runner(Option<Test>, std::thread::ThreadId);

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
    let runner = Runner(Some(Box::new(test)), std::thread::current().id());
    let bindings = Bindings::new(&Arc::default(), &queue);
    domain.open_endpoint(EndpointSpec::default(), bindings, runner).unwrap();
    queue.read(1, drop).unwrap();
    has_run.try_recv().unwrap();
}

impl Transport for Runner {
    fn connect(&mut self, _: &mut Core, _: PeerId) -> Result<Link, Cause> {
        Err(Cause::Unreachable)
    }

    fn inject(&mut self, _: &mut Core, _: Link, _: &Header, _: &[u8]) -> bool {
        false
    }

    fn start(&mut self, _: &mut Core, _: Link, _: TransferId) -> Result<(), Busy> {
        Err(Busy)
    }

    fn resume(&mut self, _: &mut Core, _: Origin) {}

    fn revoke(&mut self, _: &mut Core, _: Origin) {}

    fn progress(&mut self, core: &mut Core) -> Progress {
        if let Some(test) = self.0.take_if(|_| std::thread::current().id() == self.1) {
            test(core);
        }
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
