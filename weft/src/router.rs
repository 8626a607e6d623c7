//! The transports of one endpoint: shared memory where it connects, and the network for the rest.

use std::sync::Arc;

use weft_fabric::pinning::Adapter;
use weft_fabric::transport::{
    Busy, Cancel, Core, CounterNames, Delivery, Descriptors, InlineGrant, InlineLink, Link,
    NeedsProgress, Origin, PeerId, Progress, Reach, SendReceipt, Served, SmallRma, Traffic,
    TransferId, Transport,
};
use weft_fabric::{Cause, Header, IOV_LIMIT, SendForm};
use weft_os::{PollInterval, RawBytes};
use weft_shm::Shm;

/// The most polls between those of a network that has been silent for long.
const LONGEST_SKIP: u32 = 1024;

/// Gives each call to the transport that it concerns.
///
/// Shared memory is called statically, since a call through a table would be much of its cost.
pub struct Router {
    shm: Option<Shm>,
    network: Option<Box<dyn Transport>>,
    /// Polling the network is a system call, so beside shared memory it gets rarer the longer the
    /// network is silent.
    network_interval: PollInterval,
    silent_polls: u32,
}

/// Calls the transport that a link belongs to.
macro_rules! routed {
    ($self:ident, $link:expr, $method:ident($($argument:expr),*)) => {
        match (&mut $self.shm, $link.reach) {
            (Some(shm), Reach::Local) => shm.$method($($argument),*),
            _ => $self.use_network().expect("a link has a transport").$method($($argument),*),
        }
    };
}

/// Says, once in a process, that peers on this host will be much slower than the user expects.
pub(crate) fn announce_fallback(reason: &str) {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        weft_os::announce(format_args!("using the network for local peers, because {reason}"))
    });
}

impl Router {
    /// A router over at least one of the two.
    pub fn new(shm: Option<Shm>, network: Option<Box<dyn Transport>>) -> Self {
        Self { shm, network, network_interval: PollInterval::default(), silent_polls: 0 }
    }

    #[inline]
    fn use_network(&mut self) -> Option<&mut dyn Transport> {
        self.silent_polls = 0;
        self.network_interval.skip(0);
        self.network.as_deref_mut()
    }

    #[inline(never)]
    fn poll_network(&mut self, core: &mut Core) -> Progress {
        let progress = self.network.as_mut().map(|network| network.progress(core));
        self.silent_polls = match progress {
            Some(progress) if !progress.is_empty() || self.shm.is_none() => 0,
            _ => LONGEST_SKIP.min(self.silent_polls + 1),
        };
        // Without links it only listens, which the progress thread and full polls see to. In a
        // collective, one rank's needless system call would delay them all.
        let only_listens = self.silent_polls == LONGEST_SKIP && !self.has_network_links(core);
        let skip =
            if only_listens { u32::MAX } else { LONGEST_SKIP.min((self.silent_polls / 8).pow(2)) };
        self.network_interval.skip(skip);
        progress.unwrap_or_default()
    }

    #[inline]
    fn has_network_links(&self, core: &Core) -> bool {
        core.link_count() > self.shm.as_ref().map_or(0, Shm::link_count)
    }

    fn all(&self) -> impl Iterator<Item = &dyn Transport> {
        self.shm.iter().map(|shm| shm as _).chain(self.network.as_deref())
    }

    fn all_mut(&mut self) -> impl Iterator<Item = &mut dyn Transport> {
        self.shm.iter_mut().map(|shm| shm as _).chain(self.network.as_deref_mut())
    }
}

impl Transport for Router {
    fn connect(&mut self, core: &mut Core, peer: PeerId) -> Result<Link, Cause> {
        let local =
            self.shm.as_mut().map_or(Err(Cause::Unreachable), |shm| shm.connect(core, peer));
        local.or_else(|cause| {
            let network = self.use_network().ok_or(cause)?;
            if cause != Cause::Unreachable {
                let reason = format!("shared memory did not connect: {cause}");
                announce_fallback(&reason);
                core.fell_back("fallback_network", reason);
            }
            network.connect(core, peer)
        })
    }

    #[inline(always)]
    fn inject(&mut self, core: &mut Core, link: Link, header: &Header, payload: &[u8]) -> bool {
        routed!(self, link, inject(core, link, header, payload))
    }

    #[inline(always)]
    fn send(
        &mut self,
        core: &mut Core,
        link: Link,
        header: &Header,
        payload: &[u8],
        receipt: SendReceipt,
    ) -> bool {
        routed!(self, link, send(core, link, header, payload, receipt))
    }

    #[inline(always)]
    fn start_small(&mut self, core: &mut Core, link: Link, rma: SmallRma) -> bool {
        routed!(self, link, start_small(core, link, rma))
    }

    fn start(&mut self, core: &mut Core, link: Link, transfer: TransferId) -> Result<(), Busy> {
        routed!(self, link, start(core, link, transfer))
    }

    fn rma_iov_limit(&self) -> usize {
        self.network.as_ref().map_or(IOV_LIMIT, |network| network.rma_iov_limit())
    }

    fn resume(&mut self, core: &mut Core, origin: Origin) {
        routed!(self, origin.link, resume(core, origin));
    }

    fn cancel(&mut self, core: &mut Core, handle: Origin, step: Cancel) -> bool {
        routed!(self, handle.link, cancel(core, handle, step))
    }

    fn revoke(&mut self, core: &mut Core, origin: Origin) {
        routed!(self, origin.link, revoke(core, origin));
    }

    #[inline(always)]
    fn progress(&mut self, core: &mut Core) -> Progress {
        let progress = self.shm.as_mut().map(|shm| shm.progress(core)).unwrap_or_default();
        if self.network_interval.is_due() { progress | self.poll_network(core) } else { progress }
    }

    fn adapter(&self) -> Option<Arc<dyn Adapter>> {
        self.network.as_ref()?.adapter()
    }

    fn release_links(&mut self) {
        self.all_mut().for_each(Transport::release_links);
    }

    fn full_poll(&mut self, core: &mut Core) -> Progress {
        let mut progress = self.network.iter_mut().map(|network| network.full_poll(core)).collect();
        if progress != Progress::empty() {
            self.use_network();
        }
        progress |= self.shm.as_mut().map(|shm| shm.full_poll(core)).unwrap_or_default();
        progress
    }

    fn arm(&mut self, core: &mut Core) -> bool {
        // Whoever wakes up must find the reason on its first poll.
        self.network_interval.skip(0);
        self.all_mut().all(|transport| transport.arm(core))
    }

    fn descriptors(&self) -> Descriptors {
        let mut all = Descriptors::default();
        for Descriptors { control, wake } in self.all().map(Transport::descriptors) {
            all.control.extend(control);
            all.wake.extend(wake);
        }
        all
    }

    fn counter_names(&self, reach: Reach) -> Option<CounterNames> {
        self.all().find_map(|transport| transport.counter_names(reach))
    }

    fn link_traffic(&self, report: &mut dyn FnMut(PeerId, Reach, Traffic)) {
        self.all().for_each(|transport| transport.link_traffic(report));
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.all().for_each(|transport| transport.counters(report));
    }

    fn flush_at_exit(&mut self) -> bool {
        self.all_mut().fold(true, |is_done, transport| transport.flush_at_exit() & is_done)
    }

    fn close(&mut self, core: &mut Core) {
        self.all_mut().for_each(|transport| transport.close(core));
    }

    #[inline(always)]
    fn inline_link(&self, link: Link) -> InlineLink {
        match (&self.shm, link.reach) {
            (Some(shm), Reach::Local) => shm.inline_link(link),
            _ => InlineLink::NONE,
        }
    }

    #[inline(always)]
    fn inject_inline(
        &mut self,
        form: SendForm,
        link: InlineLink,
        header: Header,
        payload: &[u8],
    ) -> bool {
        let Some(shm) = &mut self.shm else { return false };
        shm.inject_inline(form, link, header, payload)
    }

    #[inline]
    fn inline_grant(&self, core: &Core) -> Option<InlineGrant> {
        let shm = self.shm.as_ref().filter(|_| self.network_interval.left() > 0)?;
        let InlineGrant { polls, has_idle_links } = shm.inline_grant(core)?;
        Some(InlineGrant {
            polls: polls.min(self.network_interval.left()),
            has_idle_links: has_idle_links || self.has_network_links(core),
        })
    }

    #[inline]
    fn count_inline_polls(&mut self, polls: u32) {
        self.network_interval.count(polls);
        self.shm.iter_mut().for_each(|shm| shm.count_inline_polls(polls));
    }

    #[inline(always)]
    fn find_arrival(&self) -> Option<usize> {
        let Some(shm) = &self.shm else { return Some(0) };
        shm.find_arrival()
    }

    #[inline(always)]
    fn receive_small(
        &mut self,
        position: usize,
        wants_one: bool,
        deliver: impl FnMut(PeerId, Header, RawBytes) -> bool,
    ) -> bool {
        let Some(shm) = &mut self.shm else { return false };
        shm.receive_small(position, wants_one, deliver)
    }

    #[inline(always)]
    fn check_idle_links(&mut self) {
        self.shm.iter_mut().for_each(Shm::check_idle_links);
    }

    #[inline(always)]
    fn poll_inline(
        &mut self,
        core: &mut Core,
        deliver: impl FnMut(&mut Core, PeerId, Header, RawBytes) -> Delivery,
    ) -> Result<Served, NeedsProgress> {
        self.shm.as_mut().ok_or(NeedsProgress)?.poll_inline(core, deliver)
    }
}
