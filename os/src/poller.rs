//! A transport's sockets and its next deadline, behind the descriptors that the domain watches.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

use crate::Fd;

const BATCH: usize = 64;
const ALARM: u64 = u64::MAX;

/// The descriptors on which a transport's events show, as readability.
#[derive(Clone, Default)]
pub struct Descriptors {
    /// Rare events that must be served even if the application does not poll: new connections,
    /// hang-ups and deadlines.
    pub control: Vec<Arc<Fd>>,
    /// Every event, once the transport is armed for sleep.
    pub wake: Vec<Arc<Fd>>,
}

/// What happened to a socket.
#[derive(Clone, Copy, Debug)]
pub struct Readiness {
    /// The number it was watched under.
    pub token: u64,
    /// The other end has closed, or the connection has failed.
    pub hung_up: bool,
}

/// Two level-triggered sets: every event, and the rare ones that are served even when the
/// application does not poll. Closing a socket removes it from both.
pub struct Poller {
    all: Arc<Fd>,
    control: Arc<Fd>,
    timer: Fd,
    alarm: Option<Instant>,
}

impl Poller {
    /// Watches nothing yet.
    pub fn new() -> io::Result<Self> {
        let set = || epoll::create(CreateFlags::CLOEXEC).map(|fd| Arc::new(Fd::new(fd)));
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = Fd::new(rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?);
        let poller = Self { all: set()?, control: set()?, timer, alarm: None };
        poller.watch_setup(&poller.timer, ALARM, false)?;
        Ok(poller)
    }

    /// Its two sets.
    pub fn descriptors(&self) -> Descriptors {
        Descriptors { control: vec![self.control.clone()], wake: vec![self.all.clone()] }
    }

    /// Watches a listener or a socket in its handshake, whose every event is a control event.
    pub fn watch_setup(&self, socket: impl AsFd, token: u64, writable: bool) -> io::Result<()> {
        watch(&self.all, &socket, token, interest(true, writable))?;
        watch(&self.control, &socket, token, interest(true, writable))
    }

    /// Watches a socket that carries traffic, of which only the hang-up is a control event.
    pub fn watch_traffic(&self, socket: impl AsFd, token: u64, writable: bool) -> io::Result<()> {
        watch(&self.all, &socket, token, interest(true, writable))?;
        watch(&self.control, &socket, token, interest(false, false))
    }

    /// Watches a socket only for room to send, because nothing can be read from it for now.
    pub fn watch_room(&self, socket: impl AsFd, token: u64) -> io::Result<()> {
        let _ = epoll::delete(&self.control, &socket);
        watch(&self.all, &socket, token, EventFlags::OUT)
    }

    /// Stops watching a socket that stays open.
    pub fn ignore(&self, socket: impl AsFd) {
        let _ = epoll::delete(&self.all, &socket);
        let _ = epoll::delete(&self.control, &socket);
    }

    /// Asks for the alarm after `delay`, unless it is set to go off sooner.
    pub fn set_alarm(&mut self, delay: Duration) {
        let due = Instant::now() + delay;
        if self.alarm.is_none_or(|alarm| due < alarm) {
            self.alarm = Some(due);
            let it_value = delay.max(Duration::from_nanos(1)).try_into().unwrap_or_default();
            let time = Itimerspec { it_interval: Timespec::default(), it_value };
            let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time);
        }
    }

    /// The sockets that are ready, and whether the alarm has gone off. Does not wait.
    pub fn poll(&mut self) -> (ArrayVec<Readiness, BATCH>, bool) {
        let mut events = [MaybeUninit::uninit(); BATCH];
        let (mut ready, mut alarmed) = (ArrayVec::new(), false);
        let Ok((events, _)) = epoll::wait(&self.all, &mut events, Some(&Timespec::default()))
        else {
            return (ready, alarmed);
        };
        for &mut epoll::Event { flags, data, .. } in events {
            if data.u64() == ALARM {
                let _ = rustix::io::read(&self.timer, &mut [0; 8]);
                (self.alarm, alarmed) = (None, true);
            } else {
                let hung_up =
                    flags.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
                ready.push(Readiness { token: data.u64(), hung_up });
            }
        }
        (ready, alarmed)
    }
}

fn interest(readable: bool, writable: bool) -> EventFlags {
    let mut flags = EventFlags::RDHUP;
    flags.set(EventFlags::IN, readable);
    flags.set(EventFlags::OUT, writable);
    flags
}

fn watch(set: &Fd, socket: impl AsFd, token: u64, flags: EventFlags) -> io::Result<()> {
    let data = EventData::new_u64(token);
    match epoll::modify(set, &socket, data, flags) {
        Err(rustix::io::Errno::NOENT) => Ok(epoll::add(set, &socket, data, flags)?),
        result => Ok(result?),
    }
}
