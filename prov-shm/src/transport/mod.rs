//! The transport: an endpoint's connections, and how they are polled.

mod inline;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use weft_fabric::settings::Settings;
use weft_fabric::transport::{
    Busy, Cancel, Core, CounterNames, Delivery, Descriptors, InlineGrant, InlineLink, Link,
    NeedsProgress, Origin, PeerId, Progress, Reach, Served, SmallRma, Traffic, TransferId,
    Transport,
};
use weft_fabric::{Cause, Error, Header, Result, SendForm};
use weft_os::{Fd, PollInterval, Poller, RawBytes};
use weft_prov_util::auth::Identity;
use weft_prov_util::release;

use crate::acceptor::{ACCEPTOR, Acceptor};
use crate::active_set::ActiveSet;
use crate::cma::Policy;
use crate::connection::{Connection, FRAMES_PER_POLL};
use crate::connector::{CONNECTOR, Connector};
use crate::folder::Folder;
use crate::handshake::{Established, Handshake, Reply};
use crate::ring::Budget;
use crate::sync::Sleeper;
use crate::{barrier, gpu};

/// Polls between checks of all connections, and unless there is traffic that a system call would
/// delay, of the descriptors. The progress thread and full polls serve those meanwhile.
const POLLS_PER_SWEEP: u32 = 4096;

/// How often a sleeper checks its rings when it cannot count on the doorbell.
const RECHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The poller's token for the timer that has rings trimmed.
const TRIM_TIMER: u64 = ACCEPTOR + 1;

/// Shared memory, for the peers on this host.
pub struct Shm {
    connections: ActiveSet<Connection>,
    sweep_interval: PollInterval,
    poller: Poller,
    acceptor: Acceptor,
    connector: Connector,
    release_timer: release::Timer,
    sleeper: Sleeper,
    /// Whether the barriers of peers reach this process.
    gets_barriers: bool,
    policy: Policy,
    budget: Arc<Budget>,
    /// The bytes that were copied by CMA on connections that have closed.
    closed_cross_copied: u64,
}

impl Shm {
    /// Listens as `identity`, whose socket address a network transport has bound.
    pub fn beside_network(identity: &Identity, settings: &Settings) -> Result<Self> {
        Self::open(identity, settings, false)
    }

    /// Listens as `identity`. If that is public and has no port, it is given one.
    pub fn alone(identity: &mut Identity, settings: &Settings) -> Result<Self> {
        let socket_addr = identity.address().socket_addr();
        let needs_port = identity.is_public() && socket_addr.port() == 0;
        let mut attempts = 0..100;
        loop {
            if needs_port {
                let port = u16::from_ne_bytes(weft_os::random()?) | 0x8000;
                identity.set_socket_addr(SocketAddr::new(socket_addr.ip(), port));
            }
            match Self::open(identity, settings, true) {
                Err(Error::Os(error))
                    if needs_port
                        && error.kind() == io::ErrorKind::AddrInUse
                        && attempts.next().is_some() => {}
                result => return result,
            }
        }
    }

    fn open(identity: &Identity, settings: &Settings, alone: bool) -> Result<Self> {
        let poller = Poller::new()?;
        let budget = Arc::new(Budget::new(settings.shm_budget)?);
        poller.watch_setup(&budget, TRIM_TIMER, false)?;
        let folder = settings.shm_dir.as_deref().map(Folder::open).transpose()?;
        let handshake =
            Handshake { identity: identity.clone(), any_user: settings.any_user, alone, folder };
        Ok(Self {
            acceptor: Acceptor::new(handshake, settings, &poller)?,
            connector: Connector::new(settings.timeout),
            release_timer: release::Timer::default(),
            connections: ActiveSet::default(),
            sweep_interval: PollInterval::default(),
            poller,
            gets_barriers: barrier::register(),
            sleeper: Sleeper::new(barrier::run()),
            policy: Policy::of(settings),
            budget,
            closed_cross_copied: 0,
        })
    }

    /// How many links are open.
    #[inline]
    pub fn link_count(&self) -> usize {
        self.connections.len()
    }

    fn next_link(&self) -> Link {
        Link { reach: Reach::Local, index: self.connections.next_index() }
    }

    fn add(&mut self, socket: Fd, established: Established, peer: PeerId) {
        let link = self.next_link();
        self.connector.forget(peer);
        let watched = self.poller.watch_traffic(&socket, link.index.into(), false);
        if self.gets_barriers {
            established.segment.theirs.flags().sleep.accept_barriers();
        }
        let mut connection =
            Connection::new(socket, established, peer, link, self.policy, self.budget.clone());
        connection.channel.pipe.failure = watched.err().map(|_| Cause::Resources);
        self.sleeper.add(connection.sleep_flags());
        self.connections.add(connection);
    }

    /// True if that opened a connection.
    fn accept_pending(&mut self, core: &mut Core) -> bool {
        let before = self.connections.len();
        for (name, socket, established) in self.acceptor.accept(core, &mut self.poller) {
            // If both sides connect at once, the connection from the lower instance id is kept.
            let is_lower =
                Some(self.acceptor.handshake.identity.instance_id()) < name.instance_id();
            let is_calling = |peer| self.connector.awaits_reply(peer);
            if is_lower && core.peer_named(&name).is_some_and(is_calling) {
                Reply::TryAgain.send(&socket);
            } else if Reply::Accepted.send(&socket) {
                let peer = core.link_opened(name, self.next_link());
                self.add(socket, established, peer);
            }
        }
        self.connections.len() > before
    }

    #[inline(never)]
    fn poll_descriptors(&mut self, core: &mut Core) -> Progress {
        let (ready, alarmed) = self.poller.poll();
        // A reply may refer us to the peer's own connection, and a hang-up frees a descriptor.
        let may_accept = alarmed
            || ready
                .iter()
                .any(|ready| ready.token == ACCEPTOR || ready.token >= CONNECTOR || ready.hung_up);
        let mut worked = may_accept && self.accept_pending(core);
        for token in ready.iter().map(|ready| ready.token).filter(|&token| token >= CONNECTOR) {
            worked = true;
            if let Some((peer, socket, established)) =
                self.connector.read_reply(core, token, &self.poller)
            {
                core.link_connected(peer, self.next_link());
                core.release_peer(peer);
                if core.is_removed(peer) {
                    self.release_links();
                }
                self.add(socket, established, peer);
            }
        }
        if alarmed {
            self.clean_up_gpu(core);
            if self.release_timer.is_due(&mut self.poller) {
                self.on_release_timer(core);
            }
        }
        if ready.iter().any(|ready| ready.token == TRIM_TIMER) {
            self.connections.iter_mut().for_each(Connection::trim);
            self.budget.restart_timer();
        }
        for index in ready.iter().filter_map(|ready| u32::try_from(ready.token).ok()) {
            worked = true;
            if let Err(cause) = self.connections.use_any(index).drain_doorbell() {
                self.drain_and_disconnect(core, index, cause);
            }
        }
        if worked { Progress::WORKED } else { Progress::empty() }
    }

    #[cold]
    fn on_release_timer(&mut self, core: &mut Core) {
        for Connection { channel, .. } in self.connections.iter_mut() {
            if channel.on_release_timer(core, &mut self.release_timer, &mut self.poller) {
                // A caller wakes the peer's progress thread, even if its application makes no call.
                let _ = self.acceptor.handshake.reach(&core.address(channel.peer()));
            }
        }
        self.connections.activate_all(Connection::has_work);
    }

    /// Lets go of GPU memory that is no longer shared, and comes back while any is.
    #[cold]
    fn clean_up_gpu(&mut self, core: &mut Core) {
        let mut shares = core.tidy_gpu();
        for connection in self.connections.iter_mut() {
            shares |= connection.channel.pipe.gpu.invalidate_unused(core);
        }
        self.connections.activate_all(|connection| connection.channel.pipe.gpu.has_work());
        if shares {
            self.poller.set_alarm(gpu::CLEANUP_INTERVAL);
        }
    }

    /// The peer has gone, but what it left in the ring still counts.
    fn drain_and_disconnect(&mut self, core: &mut Core, index: u32, cause: Cause) {
        let connection = &mut self.connections[index];
        connection.channel.pipe.failure = Some(cause);
        // The bound is for a peer that hung up only to go on writing.
        let drained = (0..1024).try_for_each(|_| match connection.has_frames() {
            true => connection.receive(core, FRAMES_PER_POLL).map(drop),
            false => Ok(()),
        });
        self.disconnect(core, index, drained.err().unwrap_or(cause));
    }

    #[cold]
    fn disconnect(&mut self, core: &mut Core, index: u32, cause: Cause) {
        let connection = &mut self.connections.remove(index).connection;
        self.poller.ignore(&connection.channel.pipe.socket);
        connection.channel.close(core, cause);
        if connection.channel.pipe.gpu.close(core) {
            self.poller.set_alarm(Duration::ZERO);
        }
        self.closed_cross_copied += connection.channel.pipe.cma.bytes_copied();
    }

    #[inline(always)]
    fn poll_active(&mut self, core: &mut Core) -> Progress {
        let (mut progress, mut position) = (Progress::empty(), 0);
        while let Some(member) = self.connections.active_mut().get_mut(position) {
            position += 1;
            let (index, connection) = (member.index, &mut member.connection);
            if let Some(most) = connection.poll() {
                progress |= Progress::WORKED;
                member.is_used = true;
                if let Err(cause) = connection.receive(core, most) {
                    self.disconnect(core, index, cause);
                    continue;
                }
            }
            if connection.has_work() {
                progress |= self.advance(core, index);
            }
        }
        progress
    }

    #[inline(never)]
    fn advance(&mut self, core: &mut Core, index: u32) -> Progress {
        let connection = &mut self.connections[index];
        if connection.channel.pipe.gpu.has_work() {
            self.poller.set_alarm(gpu::CLEANUP_INTERVAL);
        }
        connection.advance(core).unwrap_or_else(|cause| {
            self.disconnect(core, index, cause);
            Progress::WORKED
        })
    }

    fn reply_with(
        &mut self,
        core: &mut Core,
        link: Link,
        call: impl FnOnce(&mut Connection, &mut Core),
    ) {
        let connection = self.connections.use_any(link.index);
        call(connection, core);
        if connection.channel.has_tx_pending() {
            core.schedule_progress();
        }
    }
}

impl Transport for Shm {
    fn connect(&mut self, core: &mut Core, peer: PeerId) -> Result<Link, Cause> {
        if self.connector.must_wait(peer, &mut self.poller) {
            return Ok(Link::DEFERRED);
        }
        // The peer may have connected first.
        self.accept_pending(core);
        if let Some(link) = core.route(peer) {
            return Ok(link);
        }
        self.connector.connect(core, peer, &self.acceptor.handshake, &mut self.poller)?;
        Ok(Link::DEFERRED)
    }

    #[inline(always)]
    fn inject(&mut self, _core: &mut Core, link: Link, &header: &Header, payload: &[u8]) -> bool {
        self.connections.use_any(link.index).channel.inject(header, payload)
    }

    #[inline(always)]
    fn start_small(&mut self, _core: &mut Core, link: Link, rma: SmallRma) -> bool {
        self.connections.use_any(link.index).channel.start_small(rma)
    }

    fn start(&mut self, core: &mut Core, link: Link, transfer: TransferId) -> Result<(), Busy> {
        self.connections.use_any(link.index).channel.start(core, transfer)
    }

    fn resume(&mut self, core: &mut Core, Origin { link, handle }: Origin) {
        self.reply_with(core, link, |connection, core| connection.channel.resume(core, handle));
    }

    fn cancel(&mut self, core: &mut Core, Origin { link, handle }: Origin, step: Cancel) -> bool {
        self.connections.use_any(link.index).channel.cancel(core, handle, step)
    }

    fn revoke(&mut self, core: &mut Core, Origin { link, handle }: Origin) {
        self.reply_with(core, link, |connection, core| connection.channel.revoke(core, handle));
    }

    #[inline(always)]
    fn progress(&mut self, core: &mut Core) -> Progress {
        if !self.sweep_interval.is_due() {
            self.check_idle_links();
            return self.poll_active(core);
        }
        self.sweep_interval.skip(POLLS_PER_SWEEP);
        let had_traffic = self.connections.active().iter().any(|member| member.is_used);
        self.connections.deactivate_unused(Connection::has_work);
        self.sleeper.tick(self.connections.iter().map(Connection::sleep_flags));
        if !had_traffic {
            return self.full_poll(core);
        }
        self.connections.activate_all(Connection::has_frames);
        self.poll_active(core)
    }

    #[inline(never)]
    fn full_poll(&mut self, core: &mut Core) -> Progress {
        let progress = self.poll_descriptors(core);
        self.connections.activate_all(Connection::has_frames);
        progress | self.poll_active(core)
    }

    fn arm(&mut self, _core: &mut Core) -> bool {
        let flags = self.connections.iter_mut().map(Connection::prepare_sleep);
        if !self.sleeper.arm(flags, barrier::run) {
            // The program has installed a seccomp filter since the endpoint opened.
            self.poller.set_alarm(RECHECK_INTERVAL);
        }
        true
    }

    fn descriptors(&self) -> Descriptors {
        self.poller.descriptors()
    }

    fn counter_names(&self, reach: Reach) -> Option<CounterNames> {
        (reach == Reach::Local).then_some(weft_fabric::counter_names!("shm"))
    }

    fn link_traffic(&self, report: &mut dyn FnMut(PeerId, Reach, Traffic)) {
        for Connection { channel, .. } in self.connections.iter() {
            report(channel.peer(), Reach::Local, channel.traffic);
        }
    }

    fn counters(&self, report: &mut dyn FnMut(&'static str, u64)) {
        let open = self.connections.iter().map(|open| open.channel.pipe.cma.bytes_copied());
        report("shm_bytes_cross_copied", self.closed_cross_copied + open.sum::<u64>());
    }

    fn release_links(&mut self) {
        self.release_timer.start(&mut self.poller);
    }

    fn flush_at_exit(&mut self) -> bool {
        self.acceptor.files.clear();
        true
    }

    fn close(&mut self, core: &mut Core) {
        for connection in self.connections.iter_mut() {
            connection.invalidate_all();
            connection.channel.cancel_short(core);
            connection.channel.say_closing();
        }
    }

    #[inline(always)]
    fn inline_link(&self, Link { index, .. }: Link) -> InlineLink {
        let position = self.connections.position(index);
        position.map_or(InlineLink::NONE, |position| InlineLink { index, position })
    }

    #[inline(always)]
    fn inject_inline(
        &mut self,
        form: SendForm,
        link: InlineLink,
        header: Header,
        payload: &[u8],
    ) -> bool {
        self.inject_at(form, link, header, payload)
    }

    #[inline]
    fn inline_grant(&self, _core: &Core) -> Option<InlineGrant> {
        self.grant()
    }

    #[inline]
    fn count_inline_polls(&mut self, polls: u32) {
        self.sweep_interval.count(polls);
    }

    #[inline(always)]
    fn find_arrival(&self) -> Option<usize> {
        self.last_arrival()
    }

    #[inline(always)]
    fn receive_small(
        &mut self,
        position: usize,
        wants_one: bool,
        deliver: impl FnMut(PeerId, Header, RawBytes) -> bool,
    ) -> bool {
        self.receive_small_at(position, wants_one, deliver)
    }

    #[inline(always)]
    fn check_idle_links(&mut self) {
        if self.connections.check_next_idle(Connection::has_frames) {
            self.connections.activate_all(Connection::has_frames);
        }
    }

    #[inline(always)]
    fn poll_inline(
        &mut self,
        core: &mut Core,
        deliver: impl FnMut(&mut Core, PeerId, Header, RawBytes) -> Delivery,
    ) -> Result<Served, NeedsProgress> {
        self.poll_active_inline(core, deliver)
    }
}
