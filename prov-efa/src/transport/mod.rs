//! The transport: joins the core, the protocol and a device, and decides when each is polled.

mod control_plane;
#[cfg(any(test, feature = "simulation"))]
pub mod driven;
mod links;

use std::net::SocketAddr;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use weft_fabric::address::Address;
use weft_fabric::pinning::Adapter;
use weft_fabric::settings::{EfaDevice, Settings};
use weft_fabric::transport::{
    Busy, Cancel, Core, CounterNames, Descriptors, Link, Origin, PeerId, Progress, Reach,
    SendReceipt, Traffic, TransferId, Transport,
};
use weft_fabric::{Cause, Error, Header, INJECT_LIMIT, Result};
use weft_os::{PollInterval, Poller};
use weft_prov_util::auth::Identity;
use weft_prov_util::batch::{Burst, HeldSend};
use weft_prov_util::release;
use weft_prov_util::stream::{self, ACCEPTOR};

use crate::address::RawAddress;
use crate::device::card::{self, Card};
use crate::device::udp::Udp;
use crate::device::{Device, Event};
use crate::protocol::{Context, Peer, Protocol, Rules};

use control_plane::ControlPlane;

const NO_CARD: Error = Error::Unsupported("this host has no EFA card");

/// The token of the device's descriptor. Links have those below it.
const DEVICE: u64 = ACCEPTOR - 1;

/// Polls between calls to epoll. The progress thread serves the TCP connections anyway.
const POLLS_PER_EPOLL: u32 = 1024;

/// The most polls that empty the device before a link ends.
const DRAIN_LIMIT: usize = 4096;

/// The most posts in a batch. A longer one would leave the receiver idle.
const BATCH_LIMIT: u32 = 32;

/// While the application polls, it drives the timers. This alarm is in case it stops.
const SPARE_ALARM: Duration = Duration::from_millis(10);

/// The time between probes of a peer with a raw address, which are how its death shows.
const PROBE_PERIOD: Duration = Duration::from_millis(400);

/// The EFA RDM protocol, on a card or over UDP.
pub struct Efa {
    protocol: Protocol,
    device: Box<dyn Device>,
    inbox: Box<[u8]>,
    poller: Poller,
    /// When a poll calls epoll.
    epoll: PollInterval,
    /// Absent if peers come by raw address.
    control_plane: Option<ControlPlane>,
    burst: Burst,
    /// The link of the last post. Over UDP, only posts to one link can share a system call.
    burst_link: u32,
    is_on_card: bool,
    /// The posts of the present burst or, after a poll, of the last.
    burst_posts: u32,
    /// Whether the application has made a call since the last full poll.
    is_polled: bool,
    is_exiting: bool,
    next_keepalive: Instant,
    release_timer: release::Timer,
    timeout: Duration,
}

impl Efa {
    /// Listens at `socket_addr`, and gives `identity` the port that this got.
    pub fn open(
        identity: &mut Identity,
        socket_addr: SocketAddr,
        settings: &Settings,
    ) -> Result<Box<Self>> {
        let card = match settings.efa_device {
            EfaDevice::Udp => None,
            EfaDevice::Auto if settings.efa_card.is_none() => {
                Card::open(settings).unwrap_or_else(|error| {
                    static ANNOUNCED: Once = Once::new();
                    log::warn!("no EFA card opens: {error}");
                    ANNOUNCED
                        .call_once(|| weft_os::announce("UDP is used in place of an EFA card"));
                    None
                })
            }
            _ => Some(Card::open(settings)?.ok_or(NO_CARD)?),
        };
        Self::listen(card, identity, socket_addr, settings)
    }

    #[inline(never)]
    fn listen(
        card: Option<Box<Card>>,
        identity: &mut Identity,
        mut socket_addr: SocketAddr,
        settings: &Settings,
    ) -> Result<Box<Self>> {
        let poller = Poller::new()?;
        let mut control_plane = ControlPlane::open(identity, socket_addr, &poller, settings)?;
        socket_addr.set_port(identity.address().socket_addr().port());
        let device: Box<dyn Device> = match card {
            Some(card) => card,
            None => Box::new(control_plane.acceptor.lend_udp_port(|| Udp::open(socket_addr))?),
        };
        if let Some(socket) = device.descriptor() {
            weft_prov_util::stream::set_dscp(socket, identity.dscp);
        }
        let seed = u64::from_ne_bytes(weft_os::random()?);
        Self::new(device, poller, Some(control_plane), Rules::default(), settings, seed)
    }

    /// Opens an endpoint that is named by its card's raw address, as those of libfabric's `efa`
    /// are. It reaches only such endpoints, and accepts whoever has its address.
    pub fn open_raw(settings: &Settings) -> Result<(Box<Self>, Address)> {
        if settings.encrypt {
            return Err(stream::Config::cannot_encrypt());
        }
        let card = Card::open(settings)?.ok_or(NO_CARD)?;
        let (address, seed) = (card.profile().address, u64::from_ne_bytes(weft_os::random()?));
        Ok((
            Self::new(card, Poller::new()?, None, Rules::default(), settings, seed)?,
            address.into(),
        ))
    }

    /// Whether this host has an EFA card that the settings allow and that can be opened.
    pub fn has_card(settings: &Settings) -> bool {
        !card::usable_cards(settings).is_empty()
    }

    #[inline(never)]
    fn new(
        device: Box<dyn Device>,
        poller: Poller,
        control_plane: Option<ControlPlane>,
        rules: Rules,
        settings: &Settings,
        seed: u64,
    ) -> Result<Box<Self>> {
        if let Some(descriptor) = device.descriptor() {
            poller.watch_traffic(descriptor, DEVICE, false)?;
        }
        let now = Instant::now();
        Ok(Box::new(Self {
            protocol: Protocol::new(device.profile(), rules, control_plane.is_none(), seed),
            inbox: vec![0; device.profile().inbox].into(),
            is_on_card: device.adapter().is_some(),
            device,
            poller,
            epoll: PollInterval::default(),
            control_plane,
            burst: Burst::new(BATCH_LIMIT),
            burst_link: 0,
            burst_posts: 0,
            is_polled: false,
            is_exiting: false,
            next_keepalive: now,
            release_timer: release::Timer::default(),
            timeout: settings.timeout,
        }))
    }

    #[inline]
    fn with<T>(
        &mut self,
        core: &mut Core,
        index: u32,
        call: impl FnOnce(&mut Peer, &mut Context) -> T,
    ) -> T {
        self.protocol.with(core, &mut *self.device, index, call)
    }

    #[inline]
    fn handle(&mut self, core: &mut Core, event: Event) {
        if let Err((index, cause)) =
            self.protocol.handle(core, &mut *self.device, event, &self.inbox)
        {
            self.disconnect(core, index, cause);
        }
    }

    #[cold]
    fn disconnect(&mut self, core: &mut Core, index: u32, cause: Cause) {
        if let Some(control_plane) = &mut self.control_plane {
            control_plane.forget(index, &self.poller);
        }
        self.protocol.close(core, &mut *self.device, index, cause);
    }

    #[inline]
    fn progress_once(&mut self, core: &mut Core) -> Progress {
        let mut progress = Progress::empty();
        while let Some(event) = self.device.poll(core, &mut self.inbox) {
            progress = Progress::WORKED;
            self.handle(core, event);
        }
        self.burst.end();
        progress |= self.protocol.advance(core, &mut *self.device);
        progress | self.protocol.flush(core, &mut *self.device)
    }

    /// Polls until nothing is found, at most `most` times.
    fn drain(&mut self, core: &mut Core, most: usize) -> Progress {
        let (mut last, mut worked) = (Progress::empty(), Progress::empty());
        for _ in 0..most {
            last = self.progress_once(core);
            if !last.contains(Progress::WORKED) {
                break;
            }
            worked = Progress::WORKED;
        }
        last | worked
    }

    /// Lets the coming post share a doorbell with those that its caller has announced.
    #[inline]
    fn expect_more(&mut self) {
        if self.is_on_card && !self.burst.is_on() {
            self.burst_posts = 0;
            self.burst.flushed(Instant::now());
        }
    }

    /// Sends what a call has queued, unless it is short and more is likely to follow.
    #[inline]
    fn after_post(&mut self, core: &mut Core, index: u32, len: usize, has_completion: bool) {
        self.is_polled = true;
        let is_same_link = std::mem::replace(&mut self.burst_link, index) == index;
        if self.is_on_card {
            // A program that has sent a whole window will send another, whose first post can wait too.
            if !self.burst.is_on() && std::mem::take(&mut self.burst_posts) >= BATCH_LIMIT {
                self.burst.flushed(Instant::now());
            }
            self.burst_posts = self.burst_posts.saturating_add(1);
        }
        if (is_same_link || self.is_on_card)
            && len <= INJECT_LIMIT
            && self.burst.holds(Instant::now(), has_completion)
        {
            core.schedule_progress();
        } else {
            self.flush(core);
            self.burst.flushed(Instant::now());
        }
    }

    #[inline]
    fn flush(&mut self, core: &mut Core) {
        if self.protocol.flush(core, &mut *self.device).contains(Progress::TX_PENDING) {
            core.schedule_progress();
        }
        self.poller.set_alarm(SPARE_ALARM);
    }

    /// Serves the TCP connections and the alarm. True if anything happened.
    #[inline(never)]
    fn poll_descriptors(&mut self, core: &mut Core) -> bool {
        let is_idle = self.control_plane.as_ref().is_none_or(ControlPlane::is_idle);
        self.epoll.skip(if is_idle { POLLS_PER_EPOLL } else { 0 });
        let (mut ready, alarmed) = self.poller.poll();
        ready.retain(|ready| ready.token != DEVICE);
        let mut worked = !ready.is_empty();
        ready.iter().for_each(|ready| self.serve(core, ready.token));
        if alarmed {
            worked |= self.advance_connections(core);
            self.keep_alive(core);
            if self.release_timer.is_due(&mut self.poller) {
                self.on_release_timer(core);
            }
        }
        worked | self.accept_pending(core)
    }

    fn keepalive_period(&self) -> Duration {
        if self.control_plane.is_some() {
            stream::keepalive_period(self.timeout)
        } else {
            PROBE_PERIOD
        }
    }

    fn keep_alive(&mut self, core: &mut Core) {
        let now = Instant::now();
        if now >= self.next_keepalive {
            self.next_keepalive = now + self.keepalive_period();
            self.device.check_timeouts(now);
            for index in self.protocol.links() {
                match self.control_plane {
                    Some(_) => self.check_control(core, index, now),
                    None => self.with(core, index, Peer::probe),
                }
            }
        }
        if self.protocol.has_links() {
            self.poller.set_alarm(self.next_keepalive - now);
        }
    }

    fn deadline(&self) -> Option<Instant> {
        self.device.deadline().into_iter().chain(self.protocol.deadline()).min()
    }

    /// Resends what the peers may lack, over the control connections where there are any.
    fn flush_before_closing(&mut self) {
        self.protocol.resend_refused(&mut *self.device);
        self.device.wait_for_sends();
        if let Some(control_plane) = &mut self.control_plane {
            control_plane.forward_unacknowledged(&mut *self.device);
        }
    }
}

impl Transport for Efa {
    fn connect(&mut self, core: &mut Core, peer: PeerId) -> Result<Link, Cause> {
        let address = core.address(peer);
        let index = match (&mut self.control_plane, RawAddress::of(&address)) {
            (Some(control_plane), None) => {
                control_plane.connect(self.protocol.vacant(), peer, address, &mut self.poller)?;
                self.epoll.skip(0);
                self.protocol.add(peer)
            }
            (None, Some(raw)) => self.protocol.open_raw(&mut *self.device, raw, |_| peer)?,
            _ => return Err(Cause::Unreachable),
        };
        self.poller.set_alarm(self.keepalive_period());
        Ok(Link::network(index))
    }

    #[inline]
    fn inject(&mut self, core: &mut Core, link: Link, &header: &Header, payload: &[u8]) -> bool {
        let sent = self.with(core, link.index, |peer, cx| peer.inject(cx, header, payload));
        if sent {
            self.after_post(core, link.index, payload.len(), false);
        }
        sent
    }

    fn send(
        &mut self,
        core: &mut Core,
        link: Link,
        &header: &Header,
        payload: &[u8],
        receipt: SendReceipt,
    ) -> bool {
        let sent = self.with(core, link.index, |peer, cx| {
            let sent = peer.inject(cx, header, payload);
            if sent && cx.core.is_observed(receipt) {
                cx.core.defer_send(receipt);
                peer.hold(cx, HeldSend::Deferred(receipt));
            }
            sent
        });
        if sent {
            if receipt.expects_more() {
                self.expect_more();
            }
            self.after_post(core, link.index, payload.len(), core.is_observed(receipt));
        }
        sent
    }

    fn rma_iov_limit(&self) -> usize {
        crate::packet::RMA_IOV_LIMIT
    }

    fn start(&mut self, core: &mut Core, link: Link, transfer: TransferId) -> Result<(), Busy> {
        let (len, is_observed) = (core.buffer(transfer).len(), core.is_transfer_observed(transfer));
        let expects_more = core.expects_more(transfer);
        self.with(core, link.index, |peer, cx| peer.start(cx, transfer))?;
        if expects_more {
            self.expect_more();
        }
        self.after_post(core, link.index, len, is_observed);
        Ok(())
    }

    fn resume(&mut self, core: &mut Core, Origin { link, handle }: Origin) {
        self.with(core, link.index, |peer, cx| peer.resume(cx, handle as u32));
        self.flush(core);
    }

    fn cancel(&mut self, core: &mut Core, Origin { link, handle }: Origin, step: Cancel) -> bool {
        let is_taken = self.with(core, link.index, |peer, cx| peer.cancel(cx, handle as u32, step));
        self.flush(core);
        is_taken
    }

    fn revoke(&mut self, core: &mut Core, Origin { link, handle }: Origin) {
        self.with(core, link.index, |peer, cx| peer.revoke(cx, handle as u32));
        self.flush(core);
    }

    fn release_links(&mut self) {
        // A link by raw address holds no descriptor, and its peer may not know how to close one.
        if self.control_plane.is_some() {
            self.release_timer.start(&mut self.poller);
        }
    }

    fn progress(&mut self, core: &mut Core) -> Progress {
        self.is_polled = true;
        let has_events = self.epoll.is_due() && self.poll_descriptors(core);
        let progress = self.progress_once(core);
        if progress.contains(Progress::WORKED) {
            self.poller.set_alarm(SPARE_ALARM);
        }
        if has_events { progress | Progress::WORKED } else { progress }
    }

    fn full_poll(&mut self, core: &mut Core) -> Progress {
        let has_events = self.poll_descriptors(core);
        let is_polled = std::mem::take(&mut self.is_polled);
        let progress = self.drain(core, if is_polled { 1 } else { 16 });
        if let Some(deadline) = self.deadline() {
            let least = if is_polled { SPARE_ALARM } else { Duration::ZERO };
            self.poller.set_alarm(least.max(deadline.saturating_duration_since(self.device.now())));
        }
        if has_events { progress | Progress::WORKED } else { progress }
    }

    fn arm(&mut self, _core: &mut Core) -> bool {
        // A full poll comes next, which then sets the alarm exactly.
        self.is_polled = false;
        self.epoll.skip(0);
        self.device.arm()
    }

    fn adapter(&self) -> Option<Arc<dyn Adapter>> {
        self.device.adapter().cloned()
    }

    fn descriptors(&self) -> Descriptors {
        self.poller.descriptors()
    }

    fn counter_names(&self, reach: Reach) -> Option<CounterNames> {
        (reach == Reach::Network).then_some(weft_fabric::counter_names!("efa"))
    }

    fn link_traffic(&self, report: &mut dyn FnMut(PeerId, Reach, Traffic)) {
        self.protocol.link_traffic(report);
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.protocol.counters(report);
        self.device.counters(report);
    }

    fn flush_at_exit(&mut self) -> bool {
        if !std::mem::replace(&mut self.is_exiting, true) {
            self.flush_before_closing();
        }
        self.control_plane.as_mut().is_none_or(ControlPlane::flush)
    }

    fn close(&mut self, core: &mut Core) {
        self.device.flush(core);
        self.flush_before_closing();
        self.protocol.links().into_iter().for_each(|index| self.device.detach(index));
        if let Some(control_plane) = self.control_plane.take() {
            control_plane.close();
        }
    }
}
