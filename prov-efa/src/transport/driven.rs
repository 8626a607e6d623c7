//! The transport as a simulation needs it: moved by one thread's calls, and by nothing else.

use std::thread::{self, ThreadId};

use weft_fabric::address::Address;
use weft_fabric::settings::Settings;
use weft_fabric::transport::{
    Busy, Core, CounterNames, Descriptors, Link, Origin, PeerId, Progress, Reach, SendReceipt,
    Traffic, TransferId, Transport,
};
use weft_fabric::{Cause, Header};
use weft_os::Poller;

use super::Efa;
use crate::device::{Device, Path};
use crate::protocol::Rules;

/// Ignores the progress thread and the alarm, so that a seed decides all that happens.
pub struct Driven {
    efa: Box<Efa>,
    driver: ThreadId,
    /// Links that the device has open already. The first poll tells the core.
    authenticated: Vec<(Address, Path)>,
}

impl Driven {
    pub fn new(
        device: Box<dyn Device>,
        authenticated: Vec<(Address, Path)>,
        rules: Rules,
        seed: u64,
    ) -> Self {
        let poller = Poller::new().expect("there are descriptors");
        let efa = Efa::new(device, poller, None, rules, &Settings::default(), seed)
            .expect("the device opens");
        Self { efa, driver: thread::current().id(), authenticated }
    }

    fn is_driven(&self) -> bool {
        thread::current().id() == self.driver
    }
}

impl Transport for Driven {
    fn connect(&mut self, core: &mut Core, peer: PeerId) -> Result<Link, Cause> {
        self.efa.connect(core, peer)
    }

    fn inject(&mut self, core: &mut Core, link: Link, header: &Header, payload: &[u8]) -> bool {
        self.efa.burst.end();
        self.efa.inject(core, link, header, payload)
    }

    fn send(
        &mut self,
        core: &mut Core,
        link: Link,
        header: &Header,
        payload: &[u8],
        receipt: SendReceipt,
    ) -> bool {
        self.efa.burst.end();
        self.efa.send(core, link, header, payload, receipt)
    }

    fn start(&mut self, core: &mut Core, link: Link, transfer: TransferId) -> Result<(), Busy> {
        self.efa.burst.end();
        if self.is_driven() { self.efa.start(core, link, transfer) } else { Err(Busy) }
    }

    fn resume(&mut self, core: &mut Core, origin: Origin) {
        self.efa.resume(core, origin);
    }

    fn revoke(&mut self, core: &mut Core, origin: Origin) {
        self.efa.revoke(core, origin);
    }

    fn progress(&mut self, core: &mut Core) -> Progress {
        for (name, path) in self.authenticated.drain(..) {
            let Efa { protocol, device, .. } = &mut *self.efa;
            let index = protocol.add(core.link_opened(name, Link::network(protocol.vacant())));
            protocol.open(index, path, 0, 0);
            protocol.with(core, &mut **device, index, |peer, _| peer.begin(true));
        }
        // A poller that seems idle yields its core, which only slows a simulation down.
        self.efa.progress_once(core) | Progress::WORKED
    }

    fn full_poll(&mut self, _core: &mut Core) -> Progress {
        Progress::empty()
    }

    fn arm(&mut self, _core: &mut Core) -> bool {
        false
    }

    fn descriptors(&self) -> Descriptors {
        Descriptors::default()
    }

    fn counter_names(&self, reach: Reach) -> Option<CounterNames> {
        self.efa.counter_names(reach)
    }

    fn link_traffic(&self, report: &mut dyn FnMut(PeerId, Reach, Traffic)) {
        self.efa.link_traffic(report);
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.efa.counters(report);
    }

    fn close(&mut self, core: &mut Core) {
        self.efa.close(core);
    }
}
