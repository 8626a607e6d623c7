//! The sockets of one session: watching them, and replacing those that are lost.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weft_fabric::Cause;
use weft_fabric::transport::{self, Core, PeerId, Progress};
use weft_os::Poller;
use weft_prov_util::session::Session;
use weft_prov_util::session::linger::Linger;
use weft_prov_util::stream::{ACCEPTOR, Config, Established, Loss, Purpose, Stream};

use crate::connection::Connection;
use crate::lanes::{Budget, LANE_LIMIT, Lanes};
use crate::pipe::{COPY_AFTER, MAIN};
use crate::protocol::Protocol;
use crate::reader::{Failure, Read};
use crate::threads::{Helper, Threads};

/// The slot in the token of an attempt to make a main connection.
pub const CONNECTOR: usize = 255;

/// The token of the descriptor on which threads say that a job is over.
pub const THREADS: u64 = ACCEPTOR - 1;

/// How often a link is checked that has other connections to turn to.
pub const FAILOVER_PERIOD: Duration = Duration::from_millis(200);

/// The most reads that empty a connection before it is dropped.
const DRAIN_LIMIT: usize = 4096;

pub fn token(index: u32, slot: usize) -> u64 {
    (slot as u64) << 32 | u64::from(index)
}

/// The link and the slot of a token.
pub fn split_token(token: u64) -> (u32, usize) {
    (token as u32, (token >> 32) as usize)
}

/// What the links of an endpoint share.
pub struct Shared {
    pub poller: Poller,
    pub config: Arc<Config>,
    pub scratch: Box<[u8]>,
    pub budget: Budget,
    /// How many threads are still to be started, and those that have been.
    pub wanted_threads: usize,
    pub threads: Option<Threads>,
    pub lanes_opened: u64,
}

impl Shared {
    fn helper(&mut self, core: &mut Core, stream: &Arc<Stream>) -> Option<Helper> {
        if let count @ 1.. = std::mem::take(&mut self.wanted_threads) {
            let started = Threads::start(count).and_then(|threads| {
                self.poller.watch_traffic(&*threads.finished, THREADS, false).map(|()| threads)
            });
            self.threads =
                started.map_err(|error| core.fell_back("fallback_no_threads", error)).ok();
        }
        self.threads.as_mut().map(|threads| threads.helper(stream.clone()))
    }
}

/// What the poller reports of a socket.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Interest {
    reads: bool,
    writes: bool,
}

const USUAL: Interest = Interest { reads: true, writes: false };
const NONE: Interest = Interest { reads: false, writes: false };

pub struct Link {
    pub protocol: Protocol,
    pub session: Session,
    lanes: Lanes,
    index: u32,
    /// By slot.
    interests: [Interest; LANE_LIMIT + 1],
    /// Whether any of them may not be the usual one.
    has_odd_interest: bool,
    /// Whether it is on the transport's list of those to advance.
    pub is_active: bool,
    /// While it lingers: when to check its connections next, and why it has ended.
    next_check: Instant,
    failure: Option<Cause>,
}

impl Link {
    /// A link without a connection, which is to [attach](Self::attach) `first`.
    #[inline(never)]
    pub fn new(first: &Established, peer: PeerId, index: u32, config: &Config) -> Box<Self> {
        Box::new(Self {
            protocol: Protocol::new(peer, transport::Link::network(index)),
            session: Session::new(first, config, token(index, CONNECTOR)),
            lanes: Lanes::new(),
            index,
            interests: [USUAL; _],
            has_odd_interest: false,
            is_active: false,
            next_check: Instant::now(),
            failure: None,
        })
    }

    #[inline]
    pub fn has_lanes(&self) -> bool {
        self.lanes.are_in_use()
    }

    /// Whether it is to be checked at every [`FAILOVER_PERIOD`].
    pub fn can_fail_over(&self) -> bool {
        self.has_lanes() || self.session.lane_plan().0 > 1 || self.session.is_interrupted()
    }

    fn stream(&self, slot: usize) -> Option<&Arc<Stream>> {
        if slot == MAIN { self.session.stream() } else { self.lanes.stream(slot) }
    }

    #[inline]
    fn slots(&self) -> std::ops::Range<usize> {
        MAIN..self.lanes.slots().end
    }

    /// Takes a connection that belongs to its session.
    #[inline(never)]
    #[allow(clippy::boxed_local, reason = "the box keeps the callers' stack frames small")]
    pub fn attach(
        &mut self,
        core: &mut Core,
        shared: &mut Shared,
        established: Box<Established>,
    ) -> Result<(), Cause> {
        let slot = match established.purpose {
            Purpose::Lane(number) if usize::from(number) > LANE_LIMIT => {
                return Err(Cause::Protocol);
            }
            Purpose::Lane(number) => number.into(),
            Purpose::Open | Purpose::Resume => MAIN,
        };
        self.drop_connection(core, shared, slot)?;
        if slot == MAIN {
            if self.session.is_resumed() {
                core.link_reconnected(self.protocol.channel.peer());
            }
            self.adopt(*established);
        } else {
            let stream = Arc::new(established.stream);
            self.session.prove_path(&stream);
            let (is_alike, helper) =
                (self.session.lane_plan().0 <= 1, shared.helper(core, &stream));
            self.protocol.attach(slot, Connection::new(stream.clone(), is_alike, helper));
            self.lanes.insert(slot, stream, shared.budget.take());
            shared.lanes_opened += 1;
            shared.poller.set_alarm(FAILOVER_PERIOD);
        }
        self.interests[slot] = NONE;
        self.watch(shared, slot, USUAL)
    }

    fn adopt(&mut self, established: Established) {
        let stream = self.session.adopt(established);
        self.protocol.attach(MAIN, Connection::new(stream, true, None));
        self.protocol.channel.pipe.expects_lanes = self.lanes.are_expected(&self.session);
    }

    fn watch(&mut self, shared: &Shared, slot: usize, interest: Interest) -> Result<(), Cause> {
        self.has_odd_interest |= interest != USUAL;
        let is_new = std::mem::replace(&mut self.interests[slot], interest) != interest;
        let Some(socket) = self.stream(slot).filter(|_| is_new).map(|it| it.socket()) else {
            return Ok(());
        };
        let (poller, token) = (&shared.poller, token(self.index, slot));
        let watched = match interest {
            Interest { reads: true, writes } => poller.watch_traffic(socket, token, writes),
            Interest { writes: true, .. } => poller.watch_room(socket, token),
            NONE => {
                poller.ignore(socket);
                Ok(())
            }
        };
        watched.map_err(|_| Cause::Resources)
    }

    /// Reads a connection until it is empty, at most `reads` times. True if anything came.
    #[inline]
    pub fn read(
        &mut self,
        core: &mut Core,
        shared: &mut Shared,
        slot: usize,
        reads: Reads,
    ) -> Result<bool, Cause> {
        let mut worked = false;
        for _ in 0..reads.most {
            match self.protocol.read(core, slot, &mut shared.scratch) {
                Ok(Read::Nothing) => break,
                Ok(Read::All) if !reads.to_the_end => return Ok(true),
                Ok(_) => worked = true,
                Err(Failure::Lost(loss)) => return self.lose(shared, slot, loss).map(|()| true),
                Err(Failure::Fatal(cause)) => return Err(cause),
            }
        }
        Ok(worked)
    }

    /// The other end of a connection has gone. If that cannot be read yet, it must not wake anybody.
    pub fn note_hang_up(&mut self, shared: &Shared, slot: usize) -> Result<(), Cause> {
        if self.protocol.can_read(slot) { Ok(()) } else { self.watch(shared, slot, NONE) }
    }

    /// Takes what has arrived on a connection. It may be all that is left of a sender that has ended.
    fn drain(&mut self, core: &mut Core, shared: &mut Shared, slot: usize) -> Result<(), Cause> {
        let Some(connection) = self.protocol.channel.pipe.connection_mut(slot) else {
            return Ok(());
        };
        connection.helper = None;
        connection.receiving.iter().for_each(|(_, job)| _ = job.stop());
        for _ in 0..DRAIN_LIMIT {
            match self.protocol.read(core, slot, &mut shared.scratch) {
                Ok(Read::Nothing) | Err(Failure::Lost(_)) => break,
                Ok(_) => {}
                Err(Failure::Fatal(cause)) => return Err(cause),
            }
        }
        Ok(())
    }

    fn drop_connection(
        &mut self,
        core: &mut Core,
        shared: &mut Shared,
        slot: usize,
    ) -> Result<(), Cause> {
        self.drain(core, shared, slot)?;
        self.stream(slot).inspect(|stream| stream.reset_on_close());
        self.forget(Some(&shared.poller), slot);
        Ok(())
    }

    fn forget(&mut self, poller: Option<&Poller>, slot: usize) {
        if let Some((poller, stream)) = poller.zip(self.stream(slot)) {
            poller.ignore(stream.socket());
        }
        self.interests[slot] = USUAL;
        self.protocol.detach(slot);
        if slot != MAIN {
            self.lanes.close(slot);
        }
    }

    #[cold]
    fn lose(&mut self, shared: &mut Shared, slot: usize, loss: Loss) -> Result<(), Cause> {
        self.forget(Some(&shared.poller), slot);
        if slot != MAIN {
            return Ok(());
        }
        self.session.lose(loss);
        // A peer that is closing stays until its bytes have come, unless its connection is reset.
        let channel = &self.protocol.channel;
        if channel.has_peer_closed() && (loss == Loss::Closed || !channel.awaits_bytes()) {
            return Err(Cause::Disconnected);
        }
        shared.poller.set_alarm(Duration::ZERO);
        Ok(())
    }

    /// Acts on a token whose slot is being connected. False if it is not.
    pub fn advance_connector(
        &mut self,
        core: &mut Core,
        shared: &mut Shared,
        slot: usize,
    ) -> Result<bool, Cause> {
        let established = match slot {
            CONNECTOR => self.session.advance(Some(&mut shared.poller), &shared.config)?,
            _ if self.stream(slot).is_some() || slot == MAIN => return Ok(false),
            _ => self.lanes.advance(slot, &shared.config, &mut shared.poller),
        };
        established.map(|established| self.attach(core, shared, established)).transpose()?;
        Ok(true)
    }

    /// Whether [`Self::advance`] has anything to try.
    #[inline]
    pub fn has_work(&self) -> bool {
        let is_read_elsewhere =
            |slot| self.lanes.stream(slot).is_some() && !self.protocol.can_read(slot);
        self.protocol.has_work()
            || self.protocol.is_unsettled()
            || self.has_odd_interest
            || self.slots().any(|slot| self.protocol.is_read_due(slot))
            || self.lanes.slots().any(is_read_elsewhere)
    }

    /// Takes what no socket announces, and sends all that is waiting.
    #[inline]
    pub fn advance(&mut self, core: &mut Core, shared: &mut Shared) -> Result<Progress, Cause> {
        let mut progress = Progress::empty();
        for slot in self.slots() {
            if self.protocol.is_read_due(slot)
                && self.read(core, shared, slot, Reads::in_poll(slot))?
            {
                progress = Progress::WORKED;
            }
        }
        progress |= self.protocol.advance(core)?;
        let pipe = &mut self.protocol.channel.pipe;
        if std::mem::take(&mut pipe.wants_alarm) {
            shared.poller.set_alarm(COPY_AFTER);
        }
        if self.lanes.note_bulk(pipe.totals.bulk) {
            self.open_lanes(shared);
        }
        if self.has_odd_interest {
            self.relax_interests(shared)?;
        }
        Ok(progress)
    }

    fn open_lanes(&mut self, Shared { config, poller, budget, .. }: &mut Shared) {
        self.lanes.open(&self.session, (config, poller, budget), |slot| token(self.index, slot));
        self.protocol.channel.pipe.expects_lanes = self.lanes.are_expected(&self.session);
    }

    /// What a sleeper must be woken for.
    fn interest(&self, slot: usize) -> Interest {
        let pipe = &self.protocol.channel.pipe;
        let Some(connection) = pipe.connection(slot) else { return USUAL };
        let awaits = connection.is_blocked() || (slot == MAIN && pipe.awaits_kernel());
        Interest {
            reads: self.protocol.can_read(slot),
            writes: awaits && !connection.refusals.are_ongoing(),
        }
    }

    /// Goes back to the usual interests, as far as the reasons for others are gone.
    fn relax_interests(&mut self, shared: &Shared) -> Result<(), Cause> {
        self.has_odd_interest = false;
        for slot in self.slots() {
            let (present, wanted) = (self.interests[slot], self.interest(slot));
            let relaxed = Interest {
                reads: present.reads || wanted.reads,
                writes: present.writes && wanted.writes,
            };
            self.watch(shared, slot, relaxed)?;
        }
        Ok(())
    }

    /// Prepares for sleep. False if there is work to do first.
    pub fn arm(&mut self, shared: &Shared) -> bool {
        self.slots().all(|slot| {
            let (interest, pipe) = (self.interest(slot), &self.protocol.channel.pipe);
            let is_prepared = match self.stream(slot).zip(pipe.connection(slot)) {
                Some((stream, connection)) if interest.writes && slot == MAIN => {
                    stream.set_writable_when_sent(!connection.is_blocked()).is_ok()
                }
                _ => true,
            };
            is_prepared
                && self.watch(shared, slot, interest).is_ok()
                && !self.protocol.is_read_due(slot)
        })
    }

    /// Call it at every alarm, and say whether its connections are due to be checked.
    pub fn on_alarm(
        &mut self,
        core: &mut Core,
        shared: &mut Shared,
        is_check_due: bool,
    ) -> Result<(), Cause> {
        self.failure.map_or(Ok(()), Err)?;
        if is_check_due {
            self.check(core, shared)?;
        }
        if self.session.is_interrupted() {
            self.advance_connector(core, shared, CONNECTOR)?;
        }
        for slot in self.lanes.slots() {
            self.advance_connector(core, shared, slot)?;
        }
        if let Some(delay) = self.protocol.channel.pipe.copy_overdue(Instant::now()) {
            shared.poller.set_alarm(delay);
        }
        Ok(())
    }

    fn check(&mut self, core: &mut Core, shared: &mut Shared) -> Result<(), Cause> {
        self.session.check(&shared.config);
        self.protocol.trim()?;
        let is_idle = self.lanes.are_idle() && !self.protocol.has_chunks();
        for slot in self.slots() {
            self.stream(slot).inspect(|stream| stream.trim());
            if let Some(connection) = self.protocol.channel.pipe.connection(slot) {
                connection.refusals.check(shared.config.timeout)?;
            }
            if slot != MAIN && (is_idle || self.lanes.is_silent(slot, &shared.config)) {
                self.drop_connection(core, shared, slot)?;
            }
        }
        if is_idle {
            self.lanes.reset();
        }
        self.open_lanes(shared);
        Ok(())
    }

    /// Takes what has arrived if the peer is gone, and then fails every operation.
    pub fn close(&mut self, core: &mut Core, shared: &mut Shared, cause: Cause) {
        if matches!(cause, Cause::Disconnected | Cause::TimedOut) {
            let _ = self.lanes.slots().try_for_each(|slot| self.drain(core, shared, slot));
        }
        self.slots().for_each(|slot| self.forget(Some(&shared.poller), slot));
        self.protocol.close(core, cause);
    }

    /// Drops a connection while the link lingers. Closing it removes it from the poller.
    fn abandon(&mut self, slot: usize, loss: Loss) {
        self.forget(None, slot);
        if slot == MAIN {
            self.session.lose(loss);
        }
    }
}

impl Linger for Link {
    fn deliver(&mut self, config: &Config) -> bool {
        let is_free = self.protocol.channel.pipe.flush_without_loans();
        let channel = &self.protocol.channel;
        if channel.pipe.is_delivered() || channel.has_peer_closed() || self.failure.is_some() {
            return true;
        }
        let is_check_due = Instant::now() >= self.next_check;
        if is_check_due {
            self.next_check = Instant::now() + FAILOVER_PERIOD;
            self.session.check(config);
        }
        for slot in self.slots() {
            let is_useless = match slot {
                MAIN => !is_free,
                _ => is_check_due && self.lanes.is_silent(slot, config),
            };
            if is_useless || self.stream(slot).is_some_and(|stream| stream.is_broken()) {
                self.abandon(slot, Loss::Broken);
            }
        }
        self.session.stop_receiving();
        match self.session.advance(None, config) {
            Ok(Some(established)) => {
                self.adopt(*established);
                // If a process that is exiting polls again, that watches the new socket.
                (self.interests[MAIN], self.has_odd_interest) = (NONE, true);
            }
            Ok(None) => {}
            Err(cause) => self.failure = Some(cause),
        }
        self.failure.is_some()
    }

    fn discard_input(&mut self) {
        for slot in self.slots() {
            if let Some(Err(loss)) = self.stream(slot).map(|stream| stream.discard_input()) {
                self.abandon(slot, loss);
            }
        }
    }
}

/// How far a connection is read at a time.
#[derive(Clone, Copy)]
pub struct Reads {
    most: usize,
    /// Whether to go on after a read that did not fill its buffer.
    to_the_end: bool,
}

impl Reads {
    pub const IN_FULL_POLL: Self = Self { most: 256, to_the_end: true };

    /// A lane gets few, since each can take as long as a small message may wait.
    #[inline]
    pub fn in_poll(slot: usize) -> Self {
        Self { most: if slot == MAIN { 16 } else { 3 }, to_the_end: false }
    }
}
