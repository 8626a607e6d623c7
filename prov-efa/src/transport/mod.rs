//! The transport: passes between the core, the protocol and a device, and their timing.

mod admission;
mod burst;
#[cfg(any(test, feature = "simulation"))]
pub mod driven;

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use weft_fabric::address::Address;
use weft_fabric::settings::{EfaDevice, Settings};
use weft_fabric::transport::{
    Busy, Core, Descriptors, Link, Origin, PeerId, Progress, TransferId, Transport,
};
use weft_fabric::{Cause, Error, Header, INJECT_LIMIT, Result};
use weft_os::{PollInterval, Poller};
use weft_prov_util::auth::Identity;
use weft_prov_util::stream::{self, ACCEPTOR};

use crate::address::RawAddress;
use crate::device::card::{self, Card};
use crate::device::udp::Udp;
use crate::device::{Device, Event};
use crate::protocol::{Context, Peer, Protocol, Rules};
use admission::Admission;
use burst::Burst;

const NO_CARD: Error = Error::Unsupported("this host has no EFA card, or no libefa for it");

/// The token of the device's descriptor. Links have those below it.
const DEVICE: u64 = ACCEPTOR - 1;

/// Passes between looks at the TCP connections, whose events the progress thread serves anyway.
const POLLS_PER_EPOLL: u32 = 1024;

/// The most passes in a row for a visit of the progress thread, or to empty the device before a link ends.
const PASSES_PER_VISIT: usize = 4096;

/// While the application polls, timers need no alarm but one in case it stops.
const SPARE_ALARM: Duration = Duration::from_millis(10);

/// The time between probes of a peer with a raw address, which are how its death shows.
const PROBE_PERIOD: Duration = Duration::from_millis(400);

/// The EFA RDM protocol, on a card or over UDP.
pub struct Efa {
    protocol: Protocol,
    device: Box<dyn Device>,
    inbox: Box<[u8]>,
    poller: Poller,
    /// When a pass looks at the poller.
    look: PollInterval,
    /// Absent if peers come by raw address.
    admission: Option<Admission>,
    burst: Burst,
    /// Whether the application has made a call since the progress thread's last visit.
    is_polled: bool,
    next_keepalive: Instant,
    timeout: Duration,
}

impl Efa {
    /// Listens at `socket_addr`, and settles `identity` at the port that this got.
    pub fn open(
        identity: &mut Identity,
        socket_addr: SocketAddr,
        settings: &Settings,
    ) -> Result<Self> {
        let poller = Poller::new()?;
        let admission = Admission::open(identity, socket_addr, &poller, settings.timeout)?;
        let socket_addr =
            SocketAddr::new(socket_addr.ip(), identity.address().socket_addr().port());
        let device: Box<dyn Device> = match settings.efa_device {
            EfaDevice::Udp => Box::new(Udp::open(socket_addr)?),
            EfaDevice::Card => Box::new(Card::open()?.ok_or(NO_CARD)?),
            EfaDevice::Auto => match Card::open()
                .inspect_err(|error| log::warn!("UDP is used in place of the EFA card: {error}"))
            {
                Ok(Some(card)) => Box::new(card),
                _ => Box::new(Udp::open(socket_addr)?),
            },
        };
        let seed = u64::from_ne_bytes(weft_os::random()?);
        Self::new(device, poller, Some(admission), Rules::default(), settings, seed)
    }

    /// Opens an endpoint that is named by its card's raw address, as those of libfabric's `efa`
    /// are. It reaches only such endpoints, and admits whoever has its address.
    pub fn open_raw(settings: &Settings) -> Result<(Self, Address)> {
        let card = Box::new(Card::open()?.ok_or(NO_CARD)?);
        let (address, seed) = (card.profile().address, u64::from_ne_bytes(weft_os::random()?));
        Ok((
            Self::new(card, Poller::new()?, None, Rules::default(), settings, seed)?,
            address.into(),
        ))
    }

    /// Whether this host has an EFA card.
    pub fn has_card() -> bool {
        card::has_card()
    }

    fn new(
        device: Box<dyn Device>,
        poller: Poller,
        admission: Option<Admission>,
        rules: Rules,
        settings: &Settings,
        seed: u64,
    ) -> Result<Self> {
        if let Some(descriptor) = device.descriptor() {
            poller.watch_traffic(descriptor, DEVICE, false)?;
        }
        let now = Instant::now();
        Ok(Self {
            protocol: Protocol::new(device.profile(), rules, admission.is_none(), seed),
            inbox: vec![0; device.profile().inbox].into(),
            device,
            poller,
            look: PollInterval::default(),
            admission,
            burst: Burst::new(now),
            is_polled: false,
            next_keepalive: now,
            timeout: settings.timeout,
        })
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
        if let Some(admission) = &mut self.admission {
            admission.forget(index, &self.poller);
        }
        self.protocol.close(core, &mut *self.device, index, cause);
    }

    #[inline]
    fn pass(&mut self, core: &mut Core) -> Progress {
        let mut progress = Progress::empty();
        while let Some(event) = self.device.poll(core, &mut self.inbox) {
            progress = Progress::WORKED;
            self.handle(core, event);
        }
        self.burst.end();
        progress | self.protocol.advance(core, &mut *self.device) | self.device.flush(core)
    }

    /// Makes passes until one finds nothing, or there have been `most`.
    fn drain(&mut self, core: &mut Core, most: usize) -> Progress {
        let (mut last, mut worked) = (Progress::empty(), Progress::empty());
        for _ in 0..most {
            last = self.pass(core);
            if !last.contains(Progress::WORKED) {
                break;
            }
            worked = Progress::WORKED;
        }
        last | worked
    }

    /// Sends what a call has queued, unless it is short and more is likely to follow.
    #[inline]
    fn after_post(&mut self, core: &mut Core, index: u32, len: usize) {
        self.is_polled = true;
        if self.burst.goes_on(index) && len <= INJECT_LIMIT {
            core.schedule_progress()
        } else {
            self.flush(core)
        }
    }

    #[inline]
    fn flush(&mut self, core: &mut Core) {
        if self.device.flush(core).contains(Progress::TX_PENDING) {
            core.schedule_progress();
        }
        self.poller.set_alarm(SPARE_ALARM);
    }

    /// Serves the TCP connections and the alarm. True if anything happened.
    #[inline(never)]
    fn poll_descriptors(&mut self, core: &mut Core) -> bool {
        let is_settled = self.admission.as_ref().is_none_or(Admission::is_settled);
        self.look.skip(if is_settled { POLLS_PER_EPOLL } else { 0 });
        let (mut ready, alarmed) = self.poller.poll();
        ready.retain(|ready| ready.token != DEVICE);
        let mut worked = !ready.is_empty();
        ready.iter().for_each(|ready| self.serve(core, ready.token));
        if alarmed {
            worked |= self.advance_calls(core);
            self.keep_alive(core);
        }
        worked | self.accept_pending(core)
    }

    fn keepalive_period(&self) -> Duration {
        if self.admission.is_some() { stream::keepalive_period(self.timeout) } else { PROBE_PERIOD }
    }

    fn keep_alive(&mut self, core: &mut Core) {
        let now = Instant::now();
        if now >= self.next_keepalive {
            self.next_keepalive = now + self.keepalive_period();
            for index in self.protocol.links() {
                match self.admission {
                    Some(_) => self.check_line(core, index, now),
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

    /// Gives the peers' hosts what they may lack.
    fn take_leave(&mut self) {
        self.protocol.resend_refused(&mut *self.device);
        self.device.settle();
        if let Some(admission) = &mut self.admission {
            admission.say_last_words(&mut *self.device);
        }
    }
}

impl Transport for Efa {
    fn connect(&mut self, core: &mut Core, peer: PeerId) -> Result<Link, Cause> {
        let address = core.address(peer);
        let index = match (&mut self.admission, RawAddress::of(&address)) {
            (Some(admission), None) => {
                admission.connector(self.protocol.vacant(), peer, address, &mut self.poller)?;
                self.look.skip(0);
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
            self.after_post(core, link.index, payload.len());
        }
        sent
    }

    fn start(&mut self, core: &mut Core, link: Link, transfer: TransferId) -> Result<(), Busy> {
        let len = core.buffer(transfer).len();
        self.with(core, link.index, |peer, cx| peer.start(cx, transfer))?;
        self.after_post(core, link.index, len);
        Ok(())
    }

    fn resume(&mut self, core: &mut Core, Origin { link, handle }: Origin) {
        self.with(core, link.index, |peer, cx| peer.resume(cx, handle as u32));
        self.flush(core);
    }

    fn revoke(&mut self, core: &mut Core, Origin { link, handle }: Origin) {
        self.with(core, link.index, |peer, cx| peer.revoke(cx, handle as u32));
        self.flush(core);
    }

    fn progress(&mut self, core: &mut Core) -> Progress {
        self.is_polled = true;
        let looked = self.look.is_due() && self.poll_descriptors(core);
        let progress = self.pass(core);
        if progress.contains(Progress::WORKED) {
            self.poller.set_alarm(SPARE_ALARM);
        }
        if looked { progress | Progress::WORKED } else { progress }
    }

    fn full_poll(&mut self, core: &mut Core) -> Progress {
        let looked = self.poll_descriptors(core);
        let is_polled = std::mem::take(&mut self.is_polled);
        let progress = self.drain(core, if is_polled { 1 } else { 16 });
        if let Some(deadline) = self.deadline() {
            let least = if is_polled { SPARE_ALARM } else { Duration::ZERO };
            self.poller.set_alarm(least.max(deadline.saturating_duration_since(self.device.now())));
        }
        if looked { progress | Progress::WORKED } else { progress }
    }

    fn arm(&mut self, _core: &mut Core) -> bool {
        // The core attends next, which then sets the alarm exactly.
        self.is_polled = false;
        self.look.skip(0);
        self.device.arm()
    }

    fn descriptors(&self) -> Descriptors {
        self.poller.descriptors()
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        self.protocol.counters(report);
        self.device.counters(report);
    }

    fn flush_at_exit(&mut self) {
        self.take_leave();
        if let Some(admission) = &mut self.admission {
            admission.wait_for_delivery();
        }
    }

    fn close(&mut self, core: &mut Core) {
        self.device.flush(core);
        self.take_leave();
        self.protocol.links().into_iter().for_each(|index| self.device.detach(index));
        if let Some(admission) = self.admission.take() {
            admission.close();
        }
    }
}
