//! When a session has lanes: from its first bulk traffic, until that has been over for a while.
//!
//! The side that opened the session opens its lanes too, whichever way the traffic goes, because it
//! is known to reach the other.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use weft_os::Poller;
use weft_prov_util::session::Session;
use weft_prov_util::stream::{Config, Connector, Established, Health, Stream};

/// The most lanes of one session.
pub const LANE_LIMIT: usize = 32;

/// Lanes open after this many bytes of chunks, and are expected until there have been so many.
const OPEN_AFTER: u64 = 2 << 20;
const EXPECTED_UNTIL: u64 = 8 << 20;

/// They close when there has been none for this long.
const IDLE: Duration = Duration::from_secs(5);

/// How long after a failure a lane is tried again.
const RETRY: Duration = Duration::from_millis(500);

/// Bounds the descriptors that the lanes of an endpoint take, which a large job needs for its peers.
pub struct Budget {
    permits: Arc<()>,
    limit: usize,
}

/// The right to one lane.
pub struct Permit(#[allow(dead_code, reason = "it is only counted")] Arc<()>);

impl Budget {
    pub fn new() -> Self {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Self { permits: Arc::new(()), limit: (descriptors / 16).min(256) as usize }
    }

    pub fn has_room(&self) -> bool {
        Arc::strong_count(&self.permits) <= self.limit
    }

    pub fn take(&self) -> Permit {
        Permit(self.permits.clone())
    }
}

#[allow(dead_code, reason = "the permits are only held")]
enum Lane {
    /// It may be tried from then on.
    Closed(Instant),
    Connecting(Box<Connector>, Permit),
    Open(Arc<Stream>, Health, Permit),
}

/// The lanes of one session. Each has the slot of its number, which begins at one.
pub struct Lanes {
    lanes: Vec<Lane>,
    /// The session's total of bulk bytes: when last seen, and when the present traffic began.
    seen: u64,
    start: u64,
    last_bulk: Instant,
}

impl Lanes {
    pub fn new() -> Self {
        Self { lanes: Vec::new(), seen: 0, start: 0, last_bulk: Instant::now() }
    }

    /// Whether any is open, or is being opened or awaited.
    #[inline]
    pub fn are_in_use(&self) -> bool {
        !self.lanes.is_empty()
    }

    /// The slots that may have a lane.
    #[inline]
    pub fn slots(&self) -> std::ops::Range<usize> {
        1..1 + self.lanes.len()
    }

    pub fn stream(&self, slot: usize) -> Option<&Arc<Stream>> {
        match self.lanes.get(slot - 1)? {
            Lane::Open(stream, ..) => Some(stream),
            _ => None,
        }
    }

    fn count(session: &Session) -> usize {
        let (paths, each) = session.lane_plan();
        (paths.max(1) * each).min(LANE_LIMIT)
    }

    /// Whether the main connection should leave bulk traffic to lanes that are about to open.
    pub fn are_expected(&self, session: &Session) -> bool {
        Self::count(session) > 0 && self.seen - self.start < EXPECTED_UNTIL
    }

    /// Takes the session's `total` of bulk bytes. True if that has grown.
    #[inline]
    pub fn note_bulk(&mut self, total: u64) -> bool {
        let has_grown = std::mem::replace(&mut self.seen, total) != total;
        if has_grown {
            self.last_bulk = Instant::now();
        }
        has_grown
    }

    /// Begins to open the lanes that are wanted and due. `token` is that of each slot.
    pub fn open(
        &mut self,
        session: &Session,
        (config, poller, budget): (&Config, &mut Poller, &Budget),
        token: impl Fn(usize) -> u64,
    ) {
        if self.seen - self.start < OPEN_AFTER || !session.ticket().is_opener() {
            return;
        }
        let now = Instant::now();
        self.lanes.resize_with(Self::count(session), || Lane::Closed(now));
        for (slot, lane) in (1..).zip(&mut self.lanes) {
            if matches!(lane, Lane::Closed(due) if *due <= now) && budget.has_room() {
                let mut connector = session.connect_lane(config, slot as u8, token(slot));
                // A first step neither succeeds nor fails.
                let _ = connector.advance(Some(poller), config);
                *lane = Lane::Connecting(connector, budget.take());
            }
        }
    }

    /// Goes on opening a lane, and returns it once it is open.
    pub fn advance(
        &mut self,
        slot: usize,
        config: &Config,
        poller: &mut Poller,
    ) -> Option<Box<Established>> {
        let Lane::Connecting(connector, _) = self.lanes.get_mut(slot - 1)? else { return None };
        let advanced = connector.advance(Some(poller), config);
        if !matches!(advanced, Ok(None)) {
            self.close(slot);
        }
        advanced.ok().flatten()
    }

    pub fn insert(&mut self, slot: usize, stream: Arc<Stream>, permit: Permit) {
        self.last_bulk = Instant::now();
        self.lanes.resize_with(self.lanes.len().max(slot), || Lane::Closed(self.last_bulk));
        self.lanes[slot - 1] = Lane::Open(stream, Health::default(), permit);
    }

    pub fn close(&mut self, slot: usize) {
        if let Some(lane) = self.lanes.get_mut(slot - 1) {
            *lane = Lane::Closed(Instant::now() + RETRY);
        }
    }

    /// Whether the peer's host has stopped answering on a lane.
    pub fn is_silent(&mut self, slot: usize, config: &Config) -> bool {
        let Lane::Open(stream, health, _) = &mut self.lanes[slot - 1] else { return false };
        health.check(stream.socket(), config.timeout).is_some()
    }

    /// Whether bulk traffic has been over for long enough to close them all.
    pub fn are_idle(&self) -> bool {
        self.last_bulk.elapsed() >= IDLE
    }

    /// Forgets the past traffic, once all are closed.
    pub fn reset(&mut self) {
        (self.lanes, self.start) = (Vec::new(), self.seen);
    }
}
