//! An outgoing connection, from the first attempt until it is accepted or given up.
//!
//! Attempts go on, over each path in turn, until the peer has proved to be gone or the outage has
//! outlasted the timeout. A peer whose host accepts the connection is waited for, however long.

use std::io;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use socket2::SockRef;
use weft_fabric::Cause;
use weft_fabric::address::Address;
use weft_os::Poller;

use super::config::Config;
use super::handshake::{
    Call, ClientHandshake, Established, HandshakeSocket, Outcome, Purpose, Ticket,
};
use super::health::{self, Health};
use super::paths::Path;
use super::probe::{Answer, Probe};
use super::socket;
use crate::interface::needs_scope;

/// The longest pause between attempts, and between looks at one. It is also how long the peer's own
/// connection is awaited before ours is declared failed.
const GRACE: Duration = Duration::from_millis(100);
const FIRST_PAUSE: Duration = Duration::from_millis(2);

/// How long the attempts of successive rounds wait for the peer's host. The short ones find a path
/// that works quickly, and the long ones suit a slow network.
const ATTEMPT_MILLIS: [u64; 4] = [250, 500, 1000, 1900];

/// A peer is dead if it refuses connections, and for so long leaves so many probes unanswered.
const UNANSWERED_FOR: Duration = Duration::from_millis(600);
const UNANSWERED_PROBES: u32 = 4;

/// A server cannot prove that it has no such instance or session, and says the same of a hello that
/// was damaged on the way. So it is believed only after this many attempts in a row.
const STALE_ANSWERS: u32 = 3;

/// What has become of the connection that is to be replaced.
#[derive(Clone, Copy)]
pub struct Outage {
    /// The latest time at which it can have begun.
    pub began: Instant,
    /// Whether the other end closed the connection.
    pub was_closed: bool,
}

/// The attempts to make one connection.
pub struct Connector {
    call: Call,
    paths: Vec<Attempted>,
    token: u64,
    was_closed: bool,
    /// Whether this endpoint still takes what the peer sends.
    receives: bool,
    /// When the outage will have lasted for the timeout.
    deadline: Instant,
    attempts: usize,
    /// How many have begun since the deadline.
    late_attempts: usize,
    /// When to ask next whether what ignores the handshake is the peer at all.
    next_probe: Instant,
    may_be_accepted: bool,
    stage: Stage,
}

struct Attempted {
    path: Path,
    probe: Option<Probe>,
    refusals: Option<Refusals>,
    /// How many attempts in a row have been told that the instance or the session is gone.
    stale_answers: u32,
}

/// Attempts in a row that the peer's host, or something on the way, has reset.
struct Refusals {
    first: Instant,
    /// Whether there has been a second, which means that every other path has been tried since.
    is_repeated: bool,
    last_question: Instant,
    /// When the peer last answered a probe, or else the first refusal, and the probes since then.
    last_answer: Instant,
    unanswered: u32,
}

enum Stage {
    /// The next attempt begins then.
    Pausing(Instant),
    /// The attempt is abandoned then.
    Connecting(Box<HandshakeSocket>, Instant),
    Handshaking(Box<Handshaking>),
    /// The connector fails then.
    Failing(Instant, Cause),
}

struct Handshaking {
    socket: HandshakeSocket,
    handshake: ClientHandshake,
    health: Health,
    began: Instant,
}

/// Why an attempt has ended.
enum Failure {
    /// It was reset at once.
    Refused,
    /// It did not get through.
    Lost,
    /// The server says that the instance or the session is gone.
    Stale,
    LostTieBreak,
    Other(Cause),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::CONNREFUSED) => Self::Refused,
            // An interface can lose its address while it is down, and a route can be a blackhole.
            Some(Errno::ADDRNOTAVAIL | Errno::INVAL) => Self::Lost,
            Some(Errno::AFNOSUPPORT) => Self::Other(Cause::Unreachable),
            _ if Cause::of_io(&error) == Cause::Resources => Self::Other(Cause::Resources),
            _ => Self::Lost,
        }
    }
}

impl From<Cause> for Failure {
    fn from(cause: Cause) -> Self {
        match cause {
            Cause::Disconnected => Self::Lost,
            Cause::Unreachable => Self::Stale,
            _ => Self::Other(cause),
        }
    }
}

impl Connector {
    /// For a new session with `to`. Its socket will be watched under `token`, and the first
    /// [`Self::advance`] starts it.
    pub fn open(config: &Config, to: Address, token: u64) -> Result<Box<Self>, Cause> {
        let hosts: Vec<_> = [to.socket_addr().ip()].into_iter().chain(to.alternates()).collect();
        let paths = config.paths(to.socket_addr(), &hosts);
        let ticket = Ticket::new(&config.identity, &to)?;
        let outage = Outage { began: Instant::now(), was_closed: false };
        Ok(Self::new(
            config,
            Call { to, ticket, purpose: Purpose::Open, rank: 0 },
            paths,
            outage,
            token,
        ))
    }

    /// For a new main connection of a session whose highest rank is `rank`.
    pub fn resume(
        config: &Config,
        (to, ticket, rank): (Address, Ticket, u64),
        paths: Vec<Path>,
        outage: Outage,
        token: u64,
    ) -> Box<Self> {
        Self::new(config, Call { to, ticket, purpose: Purpose::Resume, rank }, paths, outage, token)
    }

    /// For a lane. It makes one attempt.
    pub fn lane(
        config: &Config,
        (to, ticket): (Address, Ticket),
        (number, path): (u8, Path),
        token: u64,
    ) -> Box<Self> {
        let call = Call { to, ticket, purpose: Purpose::Lane(number), rank: 0 };
        let outage = Outage { began: Instant::now(), was_closed: false };
        Self::new(config, call, vec![path], outage, token)
    }

    fn new(config: &Config, call: Call, paths: Vec<Path>, outage: Outage, token: u64) -> Box<Self> {
        let attempted = |path| Attempted { path, probe: None, refusals: None, stale_answers: 0 };
        Box::new(Self {
            receives: call.purpose != Purpose::Open,
            call,
            paths: paths.into_iter().map(attempted).collect(),
            token,
            was_closed: outage.was_closed,
            deadline: outage.began + config.timeout,
            attempts: 0,
            late_attempts: 0,
            next_probe: Instant::now() + config.timeout,
            may_be_accepted: false,
            stage: Stage::Pausing(Instant::now()),
        })
    }

    /// Its session.
    pub fn ticket(&self) -> &Ticket {
        &self.call.ticket
    }

    /// Whether the peer may accept one of its attempts, or has done so and the reply was lost.
    pub fn may_be_accepted(&self) -> bool {
        self.may_be_accepted
    }

    /// Whether the peer's host has accepted the present attempt.
    pub fn is_handshaking(&self) -> bool {
        matches!(self.stage, Stage::Handshaking(_))
    }

    /// This endpoint is closing, so a peer that is doing the same counts as gone.
    pub fn stop_receiving(&mut self) {
        self.receives = false;
    }

    /// Call it when the token is ready and at every alarm, or without a `poller` again and again.
    /// The first call neither succeeds nor fails.
    pub fn advance(
        &mut self,
        mut poller: Option<&mut Poller>,
        config: &Config,
    ) -> Result<Option<Box<Established>>, Cause> {
        let now = Instant::now();
        let stepped = match std::mem::replace(&mut self.stage, Stage::Pausing(now)) {
            Stage::Failing(at, cause) if now >= at => return Err(cause),
            Stage::Pausing(until) if now >= until => self.begin(poller.as_deref(), config, now),
            Stage::Connecting(socket, until) => {
                self.greet(*socket, until, poller.as_deref(), config, now)
            }
            Stage::Handshaking(attempt) => match self.shake_hands(attempt, config, now) {
                Ok(established @ Some(_)) => return Ok(established),
                other => other.map(drop),
            },
            waiting => {
                self.stage = waiting;
                Ok(())
            }
        };
        if let Err(failure) = stepped {
            self.stage = self.after(failure, config, now);
        }
        // An attempt on a silent path takes long, and the probes on the others go on meanwhile.
        if matches!(self.stage, Stage::Connecting(..)) && self.is_dead_elsewhere(config, now) {
            self.stage = Stage::Failing(now, self.gone());
        }
        let next = match self.stage {
            Stage::Connecting(_, at) if self.paths.iter().any(|it| it.refusals.is_some()) => {
                at.min(now + GRACE)
            }
            Stage::Pausing(at) | Stage::Connecting(_, at) | Stage::Failing(at, _) => at,
            Stage::Handshaking(_) => now + GRACE,
        };
        poller.iter_mut().for_each(|poller| poller.set_alarm(next.saturating_duration_since(now)));
        Ok(None)
    }

    /// The path of the latest attempt.
    fn current_index(&self) -> usize {
        (self.attempts - 1) % self.paths.len()
    }

    fn current(&mut self) -> &mut Attempted {
        let index = self.current_index();
        &mut self.paths[index]
    }

    /// What it fails with if the peer is dead.
    fn gone(&self) -> Cause {
        if self.call.purpose == Purpose::Open { Cause::Unreachable } else { Cause::Disconnected }
    }

    #[inline(never)]
    fn begin(
        &mut self,
        poller: Option<&Poller>,
        config: &Config,
        now: Instant,
    ) -> Result<(), Failure> {
        let round = match self.call.purpose {
            Purpose::Lane(_) => ATTEMPT_MILLIS.len() - 1,
            _ => self.attempts / self.paths.len() % ATTEMPT_MILLIS.len(),
        };
        self.attempts += 1;
        // Each path gets one attempt that begins when the timeout is over.
        let until = if now < self.deadline {
            self.deadline.min(now + Duration::from_millis(ATTEMPT_MILLIS[round]))
        } else {
            self.late_attempts += 1;
            now + health::last_chance(config.timeout)
        };
        let Path { source, destination, .. } = self.current().path;
        if matches!(destination, SocketAddr::V6(it) if needs_scope(destination.ip()) && it.scope_id() == 0)
        {
            return Err(Failure::Other(Cause::Unreachable));
        }
        let fd = socket::connect(source, destination, config.identity.dscp)?;
        socket::configure(&fd, health::probe_interval(config.timeout))?;
        poller.map(|poller| poller.watch_setup(&fd, self.token, true)).transpose()?;
        self.greet(HandshakeSocket::new(fd, config.protocol), until, poller, config, now)
    }

    #[inline(never)]
    fn greet(
        &mut self,
        socket: HandshakeSocket,
        until: Instant,
        poller: Option<&Poller>,
        config: &Config,
        now: Instant,
    ) -> Result<(), Failure> {
        let fd = socket.stream.socket();
        if let Some(error) = SockRef::from(fd).take_error()? {
            return Err(if socket::has_icmp_error(fd) { Failure::Lost } else { error.into() });
        }
        match socket::ends(fd) {
            None if now < until => self.stage = Stage::Connecting(Box::new(socket), until),
            None => return Err(Failure::Lost),
            // The kernel can give a connection the very port at which nothing listens any more.
            Some((near, far)) if near == far => return Err(Failure::Refused),
            Some((_, far)) => {
                // Otherwise a passing ICMP error would end the connection.
                socket::list_icmp_errors(fd, far, false);
                poller.map(|poller| poller.watch_setup(fd, self.token, false)).transpose()?;
                let handshake = ClientHandshake::begin(&socket, config, &self.call)?;
                self.may_be_accepted = true;
                let attempt =
                    Handshaking { socket, handshake, health: Health::default(), began: now };
                self.stage = Stage::Handshaking(Box::new(attempt));
            }
        }
        Ok(())
    }

    fn shake_hands(
        &mut self,
        mut attempt: Box<Handshaking>,
        config: &Config,
        now: Instant,
    ) -> Result<Option<Box<Established>>, Failure> {
        match attempt.handshake.advance(&mut attempt.socket, config)? {
            Some(Outcome::Accepted(admission)) => {
                return Ok(Some(Box::new(admission.establish(attempt.socket, &self.call))));
            }
            Some(Outcome::LostTieBreak) => return Err(Failure::LostTieBreak),
            None => {}
        }
        if attempt.health.check(attempt.socket.stream.socket(), config.timeout).is_some() {
            return Err(Failure::Lost);
        }
        // The host still answers, so there is no outage. The peer is stopped, or is not there.
        if now - attempt.began >= Duration::from_secs(1).min(config.timeout / 2) {
            (self.deadline, self.late_attempts) = (now + config.timeout, 0);
        }
        if self.current().probe.as_ref().and_then(Probe::answer) == Some(Answer::Gone) {
            return Err(Failure::Other(Cause::TimedOut));
        }
        if now >= self.next_probe {
            self.next_probe = now + health::keepalive_period(config.timeout).max(GRACE);
            self.ask(self.current_index());
        }
        self.stage = Stage::Handshaking(attempt);
        Ok(None)
    }

    fn ask(&mut self, index: usize) {
        let (instance_id, receives) = (self.call.to.instance_id(), self.receives);
        let Attempted { path, probe, .. } = &mut self.paths[index];
        if probe.is_none() {
            *probe = Probe::open(path.source, path.destination, instance_id).ok();
        }
        probe.iter().for_each(|probe| probe.ask(receives));
    }

    /// What follows an attempt that has failed.
    #[inline(never)]
    fn after(&mut self, failure: Failure, config: &Config, now: Instant) -> Stage {
        let (purpose, gone) = (self.call.purpose, self.gone());
        let Attempted { path, probe, refusals, stale_answers } = self.current();
        if !matches!(failure, Failure::Refused) {
            (*probe, *refusals) = (None, None);
        }
        *stale_answers = if matches!(failure, Failure::Stale) { *stale_answers + 1 } else { 0 };
        let is_proven = path.is_proven;
        let failure = match *stale_answers {
            STALE_ANSWERS.. => Failure::Other(Cause::Unreachable),
            _ => failure,
        };
        match (failure, purpose) {
            (_, Purpose::Lane(_)) => return Stage::Failing(now, Cause::Unreachable),
            (Failure::LostTieBreak, _) => {
                (self.deadline, self.late_attempts) = (now + config.timeout, 0);
                self.may_be_accepted = false;
                return Stage::Pausing(now + GRACE);
            }
            _ if !is_proven => {}
            (Failure::Refused, _) if self.note_refusal(config, now) => {
                return Stage::Failing(now, gone);
            }
            (Failure::Other(cause), Purpose::Open) => return Stage::Failing(now + GRACE, cause),
            (Failure::Other(Cause::Unreachable), _) => return Stage::Failing(now, gone),
            (Failure::Other(cause @ Cause::TimedOut), _) => return Stage::Failing(now, cause),
            // A session has met its peer, so anything else may be damage on the way, and may pass.
            _ => {}
        }
        if self.late_attempts >= self.paths.len() {
            return Stage::Failing(now, Cause::TimedOut);
        }
        let pause = FIRST_PAUSE * (1 << (self.attempts / self.paths.len()).min(6));
        Stage::Pausing(self.deadline.clamp(now, now + pause.min(GRACE)))
    }

    /// The present attempt has been refused. True if the peer is dead.
    fn note_refusal(&mut self, config: &Config, now: Instant) -> bool {
        match &mut self.current().refusals {
            Some(refusals) => refusals.is_repeated = true,
            none => {
                *none = Some(Refusals {
                    first: now,
                    is_repeated: false,
                    last_question: now,
                    last_answer: now,
                    unanswered: 0,
                })
            }
        }
        self.is_dead(self.current_index(), config, now)
    }

    /// Whether the probes on any path but the present one show that the peer is dead.
    fn is_dead_elsewhere(&mut self, config: &Config, now: Instant) -> bool {
        let is_due = |it: &Refusals| it.is_repeated && now - it.last_question >= GRACE;
        (0..self.paths.len()).any(|index| {
            index != self.current_index()
                && self.paths[index].refusals.as_ref().is_some_and(is_due)
                && self.is_dead(index, config, now)
        })
    }

    /// Judges the peer by the probes on a path that refuses, and sends the next.
    fn is_dead(&mut self, index: usize, config: &Config, now: Instant) -> bool {
        let Attempted { probe, refusals: Some(refusals), .. } = &mut self.paths[index] else {
            return false;
        };
        let is_dead = match probe.as_ref().and_then(Probe::answer) {
            Some(Answer::Gone) => {
                self.was_closed || now - refusals.first >= GRACE.min(config.timeout / 2)
            }
            Some(Answer::Alive) => {
                (refusals.last_answer, refusals.unanswered) = (now, 0);
                false
            }
            // A firewall drops UDP, or the host limits its ICMP messages.
            None => {
                (config.expects_answers || self.was_closed)
                    && refusals.unanswered >= UNANSWERED_PROBES
                    && now - refusals.last_answer >= UNANSWERED_FOR
            }
        };
        (refusals.last_question, refusals.unanswered) = (now, refusals.unanswered + 1);
        if !is_dead {
            self.ask(index);
        }
        is_dead
    }
}
