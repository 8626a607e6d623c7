//! One transport made of two: shared memory where it connects, the network for the rest.

use weft_fabric::transport::{
    Busy, Core, Descriptors, Link, Origin, PeerId, Progress, Put, Reach, TransferId, Transport,
};
use weft_fabric::{Cause, Header};
use weft_os::PollInterval;

/// The most passes between polls of a network that has been silent for long.
const LONGEST_SKIP: u32 = 1024;

pub struct Router<L, N> {
    local: L,
    network: N,
    /// Polling the network is a system call, so the longer it is silent, the rarer that gets.
    poll_interval: PollInterval,
    silent_polls: u32,
}

/// Calls the half that a link belongs to.
macro_rules! routed {
    ($self:ident, $link:expr, $method:ident($($argument:expr),*)) => {
        match $link.reach {
            Reach::Local => $self.local.$method($($argument),*),
            Reach::Network => $self.use_network().$method($($argument),*),
        }
    };
}

impl<L: Transport, N: Transport> Router<L, N> {
    pub fn new(local: L, network: N) -> Self {
        Self { local, network, poll_interval: PollInterval::default(), silent_polls: 0 }
    }

    #[inline]
    fn use_network(&mut self) -> &mut N {
        self.silent_polls = 0;
        self.poll_interval.skip(0);
        &mut self.network
    }

    #[inline(never)]
    fn poll_network(&mut self, core: &mut Core) -> Progress {
        let progress = self.network.progress(core);
        self.silent_polls =
            if progress.is_empty() { LONGEST_SKIP.min(self.silent_polls + 1) } else { 0 };
        self.poll_interval.skip(LONGEST_SKIP.min((self.silent_polls / 8).pow(2)));
        progress
    }
}

impl<L: Transport, N: Transport> Transport for Router<L, N> {
    fn connect(&mut self, core: &mut Core, peer: PeerId) -> Result<Link, Cause> {
        self.local.connect(core, peer).or_else(|cause| {
            if cause != Cause::Unreachable {
                core.fell_back(
                    "fallback_network",
                    format_args!("shared memory did not connect: {cause}"),
                );
            }
            self.use_network().connect(core, peer)
        })
    }

    fn inject(&mut self, core: &mut Core, link: Link, header: &Header, payload: &[u8]) -> bool {
        routed!(self, link, inject(core, link, header, payload))
    }

    fn put(&mut self, core: &mut Core, link: Link, put: &Put) -> bool {
        routed!(self, link, put(core, link, put))
    }

    fn start(&mut self, core: &mut Core, link: Link, transfer: TransferId) -> Result<(), Busy> {
        routed!(self, link, start(core, link, transfer))
    }

    fn resume(&mut self, core: &mut Core, origin: Origin) {
        routed!(self, origin.link, resume(core, origin));
    }

    fn revoke(&mut self, core: &mut Core, origin: Origin) {
        routed!(self, origin.link, revoke(core, origin));
    }

    fn progress(&mut self, core: &mut Core) -> Progress {
        let progress = self.local.progress(core);
        if self.poll_interval.is_due() { progress | self.poll_network(core) } else { progress }
    }

    fn full_poll(&mut self, core: &mut Core) -> Progress {
        let network = self.network.full_poll(core);
        if !network.is_empty() {
            self.use_network();
        }
        network | self.local.full_poll(core)
    }

    fn arm(&mut self, core: &mut Core) -> bool {
        // Whoever wakes up must find the reason on its first pass.
        self.poll_interval.skip(0);
        self.local.arm(core) && self.network.arm(core)
    }

    fn descriptors(&self) -> Descriptors {
        let (mut all, network) = (self.local.descriptors(), self.network.descriptors());
        all.control.extend(network.control);
        all.wake.extend(network.wake);
        all
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.local.counters(report);
        self.network.counters(report);
    }

    fn flush_at_exit(&mut self) {
        self.local.flush_at_exit();
        self.network.flush_at_exit();
    }

    fn close(&mut self, core: &mut Core) {
        self.local.close(core);
        self.network.close(core);
    }
}
