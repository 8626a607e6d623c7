//! What each lane really delivers, and which lane gets the next chunk.
//!
//! A lane's rate is the bytes that the peer has acknowledged, over the time for which it had any to
//! deliver. A chunk goes where it will arrive first, so lanes of any speeds finish together.

use std::time::{Duration, Instant};

/// The estimate covers about this many seconds of work.
const MEMORY: f64 = 0.1;

/// What is assumed of a lane before it has been tried: so many bytes in so many seconds.
const PRIOR: (f64, f64) = (64e3, 100e-6);

/// A lane that has been passed over for this long is tried afresh.
const STALE: Duration = Duration::from_secs(1);

/// What a lane of unknown speed is trusted with. It doubles with each round trip.
const FIRST_WINDOW: usize = 128 << 10;

/// A chunk takes its lane about this many seconds, and is no shorter than this.
const CHUNK_TIME: f64 = 500e-6;
const SHORTEST_CHUNK: usize = 64 << 10;

/// Rather than wait for the best lane to have room, a chunk takes one that is this much later.
const TOLERANCE: f64 = 1.25;

/// One connection's unacknowledged chunks, and its past.
pub struct Load {
    /// The bytes that are unacknowledged.
    pub outstanding: usize,
    delivered: f64,
    busy: f64,
    /// When it last delivered, or got work after having none.
    since: Instant,
    /// How many bytes may be outstanding, unless all lanes share a path and so are alike.
    window: Option<usize>,
}

impl Load {
    pub fn new(is_alike: bool, now: Instant) -> Self {
        let window = (!is_alike).then_some(FIRST_WINDOW);
        Self { outstanding: 0, delivered: 0.0, busy: 0.0, since: now, window }
    }

    /// Forgets an estimate that is too old.
    pub fn refresh(&mut self, now: Instant) {
        if self.outstanding == 0 && now - self.since > STALE {
            *self = Self::new(self.window.is_none(), now);
        }
    }

    pub fn add(&mut self, len: usize, now: Instant) {
        if self.outstanding == 0 {
            self.since = now;
        }
        self.outstanding += len;
    }

    pub fn deliver(&mut self, len: usize, now: Instant) {
        let elapsed = (now - std::mem::replace(&mut self.since, now)).as_secs_f64();
        let weight = (-elapsed / MEMORY).exp();
        self.delivered = self.delivered * weight + len as f64;
        self.busy = self.busy * weight + elapsed;
        self.outstanding -= len;
        self.window = self.window.map(|window| window.saturating_add(len));
    }

    /// Bytes a second. It falls while the lane has work and delivers nothing.
    fn rate(&self, now: Instant) -> f64 {
        let waiting = if self.outstanding > 0 { (now - self.since).as_secs_f64() } else { 0.0 };
        (self.delivered + PRIOR.0) / (self.busy + waiting + PRIOR.1)
    }

    /// The seconds until one more chunk would have arrived.
    pub fn finish(&self, now: Instant) -> f64 {
        (self.outstanding + SHORTEST_CHUNK) as f64 / self.rate(now)
    }

    /// How much of `len` bytes to give this lane, where there are several.
    pub fn chunk_len(&self, len: usize, now: Instant) -> usize {
        // Over a long distance there must be few enough chunks to acknowledge.
        let suited = ((self.rate(now) * CHUNK_TIME) as usize).max(self.outstanding / 16);
        let suited = suited.min(self.window.unwrap_or(usize::MAX) / 2).max(SHORTEST_CHUNK);
        if len < suited + suited / 2 { len } else { suited }
    }
}

/// The lane for the next chunk, or `None` if that is to wait. Each comes with its number, and with
/// whether its socket has room.
pub fn choose<'a>(
    lanes: impl Iterator<Item = (usize, &'a Load, bool)>,
    now: Instant,
) -> Option<usize> {
    let (mut best, mut best_with_room) = (f64::INFINITY, None);
    for (lane, load, has_room) in lanes {
        if load.window.is_some_and(|window| load.outstanding >= window) {
            continue;
        }
        let finish = load.finish(now);
        best = best.min(finish);
        if has_room && best_with_room.is_none_or(|(_, other)| finish < other) {
            best_with_room = Some((lane, finish));
        }
    }
    best_with_room.filter(|&(_, finish)| finish <= best * TOLERANCE).map(|(lane, _)| lane)
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// The share of the sum of `rates` that transfers of `len` bytes get, one after the other, on
    /// simulated time. Each lane's socket holds 4 MiB.
    fn efficiency(rates: &[f64], len: usize) -> f64 {
        let (mut now, rounds) = (Instant::now(), 20);
        let (start, mut loads) = (now, Vec::from_iter(rates.iter().map(|_| Load::new(false, now))));
        let mut queues = vec![VecDeque::<(Instant, usize)>::new(); rates.len()];
        for _ in 0..rounds {
            let mut left = len;
            loop {
                let lanes =
                    loads.iter().enumerate().map(|(at, it)| (at, it, it.outstanding < 4 << 20));
                if let Some(lane) = choose(lanes, now).filter(|_| left > 0) {
                    let chunk = loads[lane].chunk_len(left, now);
                    let free = queues[lane].back().map_or(now, |&(arrival, _)| arrival);
                    queues[lane].push_back((
                        free + Duration::from_secs_f64(chunk as f64 / rates[lane]),
                        chunk,
                    ));
                    loads[lane].add(chunk, now);
                    left -= chunk;
                    continue;
                }
                let busy = (0..rates.len()).filter(|&lane| !queues[lane].is_empty());
                let Some(lane) = busy.min_by_key(|&lane| queues[lane][0]) else { break };
                let chunk;
                (now, chunk) = queues[lane].pop_front().unwrap();
                loads[lane].deliver(chunk, now);
            }
            assert_eq!(left, 0);
        }
        (rounds * len) as f64 / (now - start).as_secs_f64() / rates.iter().sum::<f64>()
    }

    #[test]
    fn lanes_of_any_speeds_finish_together() {
        for rates in [&[125e6, 125e6][..], &[125e6, 500e6], &[12e6, 1200e6, 125e6]] {
            let efficiency = efficiency(rates, 16 << 20);
            assert!(efficiency > 0.93, "{rates:?} get {efficiency}");
        }
    }

    #[test]
    fn a_lane_that_has_stopped_is_passed_over() {
        let start = Instant::now();
        let [mut stopped, mut working] = [(); 2].map(|()| Load::new(true, start));
        stopped.add(1000, start);
        working.add(4 << 20, start);
        let now = start + Duration::from_millis(10);
        working.deliver(2 << 20, now);
        assert_eq!(choose([(1, &stopped, true), (2, &working, true)].into_iter(), now), Some(2));
    }
}
