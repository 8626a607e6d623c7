//! The transport: its links, and which of them are polled.

use std::net::SocketAddr;
use std::time::Instant;

use slab::Slab;
use weft_fabric::settings::Settings;
use weft_fabric::transport::{
    self, Busy, Cancel, Core, CounterNames, Descriptors, Origin, PeerId, Progress, Reach,
    SendReceipt, SmallRma, Traffic, TransferId, Transport,
};
use weft_fabric::{Cause, Header, Result};
use weft_os::{PollInterval, Poller, Readiness};
use weft_prov_util::auth::Identity;
use weft_prov_util::batch::HeldSend;
use weft_prov_util::channel::Channel;
use weft_prov_util::release;
use weft_prov_util::session::linger::{self, Linger};
use weft_prov_util::stream::{
    self, ACCEPTOR, Accepted, Acceptor, Connector, Established, LinkState, Service,
};

use crate::lanes::Budget;
use crate::link::{self, CONNECTOR, FAILOVER_PERIOD, Link, Reads, Shared, THREADS};
use crate::pipe::{MAIN, SessionPipe, Totals};
use crate::reader::SCRATCH;

/// Names the layout of every record.
const SERVICE: Service = Service::Data(*b"weft tcp v2\0");

/// Polls that read only the hot socket, between those that ask epoll: with other sockets, and without.
const EPOLL_SKIP: u32 = 3;
const EPOLL_SKIP_ALONE: u32 = 64;

enum Slot {
    Connecting(PeerId, Box<Connector>),
    Open(Box<Link>),
}

/// TCP, for peers anywhere.
pub struct Tcp {
    links: Slab<Slot>,
    /// The link whose main connection spoke last. Reading that directly saves the call to epoll.
    hot: Option<u32>,
    epoll: PollInterval,
    /// The links that have something to send.
    active: Vec<u32>,
    shared: Shared,
    acceptor: Acceptor,
    /// When all links are checked next, and when those that can fail over.
    next_keepalive: Instant,
    next_failover: Instant,
    release_timer: release::Timer,
    /// The traffic of closed links.
    closed_totals: Totals,
}

impl Tcp {
    /// Listens at `socket_addr`, and gives `identity` the port that this got.
    #[inline(never)]
    pub fn open(
        identity: &mut Identity,
        socket_addr: SocketAddr,
        settings: &Settings,
    ) -> Result<Box<Self>> {
        let poller = Poller::new()?;
        let acceptor = Acceptor::open(SERVICE, identity, socket_addr, settings, &poller)?;
        let shared = Shared {
            poller,
            config: acceptor.config.clone(),
            scratch: vec![0; SCRATCH].into(),
            budget: Budget::new(),
            wanted_threads: settings.tcp_threads.unwrap_or(0),
            threads: None,
            lanes_opened: 0,
        };
        Ok(Box::new(Self {
            links: Slab::new(),
            hot: None,
            epoll: PollInterval::default(),
            active: Vec::new(),
            shared,
            acceptor,
            next_keepalive: Instant::now(),
            next_failover: Instant::now(),
            release_timer: release::Timer::default(),
            closed_totals: Default::default(),
        }))
    }

    /// Runs a call on an open link, and sees to it that what the call wrote leaves.
    #[inline]
    fn post(
        &mut self,
        core: &mut Core,
        transport::Link { index, .. }: transport::Link,
        has_completion: bool,
        call: impl FnOnce(&mut Channel<SessionPipe>, &mut Core) -> bool,
    ) -> bool {
        let Slot::Open(link) = &mut self.links[index as usize] else { return false };
        let accepted = link.protocol.post(core, has_completion, call);
        if !std::mem::replace(&mut link.is_active, true) {
            self.active.push(index);
        }
        accepted
    }

    /// Runs a step of a link that is open, and closes the link if that fails. Returns whether
    /// anything has happened.
    #[inline]
    fn with_link(
        &mut self,
        core: &mut Core,
        index: u32,
        step: impl FnOnce(&mut Link, &mut Core, &mut Shared) -> Result<bool, Cause>,
    ) -> bool {
        let Some(Slot::Open(link)) = self.links.get_mut(index as usize) else { return false };
        match step(link, core, &mut self.shared) {
            Ok(false) => return false,
            Ok(true) if link.is_active || !link.has_work() => {}
            Ok(true) => {
                link.is_active = true;
                self.active.push(index);
            }
            Err(cause) => self.disconnect(core, index, cause),
        }
        true
    }

    /// Gives a connection to its link, which it opens if that is new or is still connecting.
    fn attach(&mut self, core: &mut Core, index: u32, peer: PeerId, established: Box<Established>) {
        if !matches!(self.links.get(index as usize), Some(Slot::Open(_))) {
            let open = Slot::Open(Link::new(&established, peer, index, &self.shared.config));
            match self.links.get_mut(index as usize) {
                Some(slot) => {
                    if let Slot::Connecting(_, connector) = std::mem::replace(slot, open) {
                        self.acceptor.forget(connector.ticket());
                    }
                }
                None => drop(self.links.insert(open)),
            }
            self.acceptor.remember(&established.ticket, index);
            let period = stream::keepalive_period(self.shared.config.timeout);
            self.shared.poller.set_alarm(period.min(FAILOVER_PERIOD));
        }
        self.with_link(core, index, |link, core, shared| {
            link.attach(core, shared, established).map(|()| true)
        });
    }

    #[cold]
    fn disconnect(&mut self, core: &mut Core, index: u32, cause: Cause) {
        self.hot.take_if(|hot| *hot == index);
        self.active.retain(|&other| other != index);
        match self.links.remove(index as usize) {
            Slot::Connecting(peer, connector) => {
                self.acceptor.forget(connector.ticket());
                core.link_closed(peer, transport::Link::network(index), cause)
            }
            Slot::Open(mut link) => {
                self.acceptor.forget(link.session.ticket());
                link.close(core, &mut self.shared, cause);
                self.closed_totals += link.protocol.channel.pipe.totals;
            }
        }
    }

    /// Goes on with the first connection of a link. False if the link is past that.
    fn advance_connector(&mut self, core: &mut Core, index: u32) -> bool {
        let Some(&mut Slot::Connecting(peer, ref mut connector)) =
            self.links.get_mut(index as usize)
        else {
            return false;
        };
        match connector.advance(Some(&mut self.shared.poller), &self.shared.config) {
            Ok(Some(established)) => {
                established
                    .peer
                    .instance_id()
                    .inspect(|&instance_id| core.identify(peer, instance_id));
                self.attach(core, index, peer, established);
            }
            Ok(None) => {}
            Err(cause) => self.disconnect(core, index, cause),
        }
        true
    }

    fn accept_next(&mut self, core: &mut Core) -> Option<Accepted> {
        let state_of = |index| match &self.links[index as usize] {
            &Slot::Connecting(peer, ref connector) => {
                LinkState::Connecting { peer, may_be_accepted: connector.may_be_accepted() }
            }
            Slot::Open(link) => LinkState::Open {
                peer: link.protocol.channel.peer(),
                rank: link.session.rank(),
                takes_lanes: self.shared.budget.has_room() && link.session.lane_plan().1 > 0,
            },
        };
        self.acceptor.accept_authenticated(core, state_of, self.links.vacant_key() as u32)
    }

    #[inline(never)]
    fn on_alarm(&mut self, core: &mut Core) {
        self.acceptor.expire(&mut self.shared.poller);
        let now = Instant::now();
        let is_due = |next: &mut Instant, period| {
            let is_due = now >= *next;
            *next = if is_due { now + period } else { *next };
            is_due
        };
        let is_keepalive =
            is_due(&mut self.next_keepalive, stream::keepalive_period(self.shared.config.timeout));
        let is_failover = is_due(&mut self.next_failover, FAILOVER_PERIOD);
        let mut next = self.next_keepalive;
        for index in self.links.iter().map(|(index, _)| index as u32).collect::<Vec<_>>() {
            if self.advance_connector(core, index) {
                continue;
            }
            let next_failover = self.next_failover;
            self.with_link(core, index, |link, core, shared| {
                link.on_alarm(core, shared, is_keepalive || (is_failover && link.can_fail_over()))?;
                next = if link.can_fail_over() { next.min(next_failover) } else { next };
                Ok(true)
            });
        }
        if !self.links.is_empty() {
            self.shared.poller.set_alarm(next - now);
        }
        if self.release_timer.is_due(&mut self.shared.poller) {
            self.on_release_timer(core);
        }
    }

    fn on_release_timer(&mut self, core: &mut Core) {
        let (timer, poller) = (&mut self.release_timer, &mut self.shared.poller);
        for (index, slot) in &mut self.links {
            match slot {
                &mut Slot::Connecting(peer, _) if core.is_removed(peer) => timer.start(poller),
                Slot::Connecting(..) => {}
                Slot::Open(link) => {
                    if link.protocol.channel.on_release_timer(core, timer, poller)
                        && !std::mem::replace(&mut link.is_active, true)
                    {
                        self.active.push(index as u32);
                    }
                }
            }
        }
    }

    /// True if anything came.
    #[inline]
    fn read(&mut self, core: &mut Core, index: u32, slot: usize, reads: Reads) -> bool {
        let worked =
            self.with_link(core, index, |link, core, shared| link.read(core, shared, slot, reads));
        if worked && slot == MAIN {
            self.hot = Some(index);
        } else if worked {
            self.epoll.skip(0);
        }
        worked
    }

    /// Acts on a socket of a link. True if anything has happened.
    fn serve(
        &mut self,
        core: &mut Core,
        Readiness { token, hung_up }: Readiness,
        is_full: bool,
    ) -> bool {
        let (index, slot) = link::split_token(token);
        if slot == CONNECTOR && self.advance_connector(core, index) {
            return true;
        }
        if slot != MAIN
            && self.with_link(core, index, |link, core, shared| {
                link.advance_connector(core, shared, slot)
            })
        {
            return true;
        }
        let reads = if is_full || hung_up { Reads::IN_FULL_POLL } else { Reads::in_poll(slot) };
        let worked = self.read(core, index, slot, reads);
        if hung_up {
            self.with_link(core, index, |link, _, shared| {
                link.note_hang_up(shared, slot).map(|()| true)
            });
        }
        worked
    }

    fn poll_descriptors(&mut self, core: &mut Core, is_full: bool) -> bool {
        let is_alone = self.links.len() == 1
            && !self.acceptor.has_pending()
            && matches!(self.hot.and_then(|hot| self.links.get(hot as usize)),
                Some(Slot::Open(link)) if !link.has_lanes() && !link.session.is_interrupted());
        self.epoll.skip(if is_alone { EPOLL_SKIP_ALONE } else { EPOLL_SKIP });
        let (ready, alarmed) = self.shared.poller.poll();
        let (before, mut worked) = (self.links.len(), false);
        for &ready in &ready {
            match ready.token {
                THREADS => {}
                ACCEPTOR.. => {
                    self.acceptor.serve(ready.token, &mut self.shared.poller);
                    worked = true;
                }
                _ => worked |= self.serve(core, ready, is_full),
            }
        }
        if alarmed {
            self.on_alarm(core);
        }
        while self.acceptor.has_pending()
            && let Some(Accepted { index, peer, established }) = self.accept_next(core)
        {
            self.attach(core, index, peer, established);
            worked = true;
        }
        // An alarm may have left work, which is found here without counting as any.
        if alarmed {
            worked |= self.advance_active(core).contains(Progress::WORKED);
        }
        worked || self.links.len() != before
    }

    #[inline]
    fn advance_active(&mut self, core: &mut Core) -> Progress {
        let (mut progress, mut position) = (Progress::empty(), 0);
        while let Some(&index) = self.active.get(position) {
            let Slot::Open(link) = &mut self.links[index as usize] else {
                unreachable!("only open links are active")
            };
            match link.advance(core, &mut self.shared) {
                Ok(advanced) => {
                    progress |= advanced;
                    link.is_active = link.has_work();
                    match link.is_active {
                        true => position += 1,
                        false => _ = self.active.swap_remove(position),
                    }
                }
                Err(cause) => {
                    self.disconnect(core, index, cause);
                    progress |= Progress::WORKED;
                }
            }
        }
        progress
    }

    fn progress_with(
        &mut self,
        core: &mut Core,
        read: impl FnOnce(&mut Self, &mut Core) -> bool,
    ) -> Progress {
        let mut progress = self.advance_active(core);
        if read(self, core) {
            progress = Progress::WORKED | self.advance_active(core);
        }
        progress
    }
}

impl Transport for Tcp {
    fn connect(&mut self, core: &mut Core, peer: PeerId) -> Result<transport::Link, Cause> {
        let (index, Shared { config, poller, .. }) =
            (self.links.vacant_key() as u32, &mut self.shared);
        let mut connector =
            Connector::open(config, core.address(peer), link::token(index, CONNECTOR))?;
        connector.advance(Some(poller), config)?;
        self.acceptor.remember(connector.ticket(), index);
        self.links.insert(Slot::Connecting(peer, connector));
        self.epoll.skip(0);
        Ok(transport::Link::network(index))
    }

    #[inline]
    fn inject(
        &mut self,
        core: &mut Core,
        link: transport::Link,
        &header: &Header,
        payload: &[u8],
    ) -> bool {
        self.post(core, link, false, |channel, _| channel.inject(header, payload))
    }

    fn send(
        &mut self,
        core: &mut Core,
        link: transport::Link,
        &header: &Header,
        payload: &[u8],
        receipt: SendReceipt,
    ) -> bool {
        let is_observed = core.is_observed(receipt);
        self.post(core, link, is_observed, |channel, core| {
            let sent = channel.inject(header, payload);
            if sent && is_observed {
                core.defer_send(receipt);
                channel.pipe.hold(HeldSend::Deferred(receipt));
            }
            sent
        })
    }

    fn start_small(&mut self, core: &mut Core, link: transport::Link, rma: SmallRma) -> bool {
        let is_observed = core.is_rma_observed(&rma.receipt);
        self.post(core, link, is_observed, |channel, _| channel.start_small(rma))
    }

    fn start(
        &mut self,
        core: &mut Core,
        link: transport::Link,
        transfer: TransferId,
    ) -> Result<(), Busy> {
        let is_observed = core.is_transfer_observed(transfer);
        let started = self
            .post(core, link, is_observed, |channel, core| channel.start(core, transfer).is_ok());
        started.then_some(()).ok_or(Busy)
    }

    fn resume(&mut self, core: &mut Core, Origin { link, handle }: Origin) {
        self.post(core, link, true, |channel, core| {
            channel.resume(core, handle);
            true
        });
    }

    fn cancel(&mut self, core: &mut Core, Origin { link, handle }: Origin, step: Cancel) -> bool {
        self.post(core, link, true, |channel, core| channel.cancel(core, handle, step))
    }

    fn revoke(&mut self, core: &mut Core, Origin { link, handle }: Origin) {
        self.post(core, link, true, |channel, core| {
            channel.revoke(core, handle);
            true
        });
    }

    fn release_links(&mut self) {
        self.release_timer.start(&mut self.shared.poller);
    }

    fn progress(&mut self, core: &mut Core) -> Progress {
        self.progress_with(core, |tcp, core| match tcp.hot {
            Some(hot) if !tcp.epoll.is_due() => tcp.read(core, hot, MAIN, Reads::in_poll(MAIN)),
            _ => tcp.poll_descriptors(core, false),
        })
    }

    fn full_poll(&mut self, core: &mut Core) -> Progress {
        self.progress_with(core, |tcp, core| tcp.poll_descriptors(core, true))
    }

    fn arm(&mut self, _core: &mut Core) -> bool {
        self.epoll.skip(0);
        self.shared.threads.iter().for_each(|threads| threads.finished.arm());
        self.active.iter().all(|&index| match &mut self.links[index as usize] {
            Slot::Open(link) => link.arm(&self.shared),
            Slot::Connecting(..) => true,
        })
    }

    fn descriptors(&self) -> Descriptors {
        self.shared.poller.descriptors()
    }

    fn counter_names(&self, reach: Reach) -> Option<CounterNames> {
        (reach == Reach::Network).then_some(weft_fabric::counter_names!("tcp"))
    }

    fn link_traffic(&self, report: &mut dyn FnMut(PeerId, Reach, Traffic)) {
        for (_, slot) in &self.links {
            if let Slot::Open(link) = slot {
                let channel = &link.protocol.channel;
                report(channel.peer(), Reach::Network, channel.traffic);
            }
        }
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let mut totals = self.closed_totals;
        for (_, slot) in &self.links {
            if let Slot::Open(link) = slot {
                totals += link.protocol.channel.pipe.totals;
            }
        }
        report("tcp_lanes_opened", self.shared.lanes_opened);
        report("tcp_bytes_on_lanes", totals.on_lanes);
        report("tcp_bytes_by_threads", totals.by_threads);
    }

    fn flush_at_exit(&mut self) -> bool {
        let mut is_done = true;
        for (index, slot) in &mut self.links {
            let Slot::Open(link) = slot else { continue };
            is_done &= link.deliver(&self.shared.config);
            if !std::mem::replace(&mut link.is_active, true) {
                self.active.push(index as u32);
            }
        }
        is_done
    }

    fn close(&mut self, core: &mut Core) {
        let open = self.links.drain().filter_map(|slot| match slot {
            Slot::Open(link) => Some(link),
            Slot::Connecting(..) => None,
        });
        let mut links: Vec<_> = open.collect();
        for link in &mut links {
            link.protocol.channel.pipe.fail_held(core, Cause::Canceled);
            link.protocol.channel.cancel_short(core);
            link.protocol.say_closing();
        }
        linger::close(links, &mut self.acceptor);
    }
}
