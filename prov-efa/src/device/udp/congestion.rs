//! How much may be in flight, and how long an answer may take.

use std::time::Duration;

/// What a datagram takes up in the receiver's socket besides its bytes.
pub const OVERHEAD: usize = 768;

/// How long after the last sign of progress the first probe may go.
const FIRST_PROBE: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_millis(250);
const LONGEST_PROBE: Duration = Duration::from_secs(1);

/// A window that grows by a datagram per round trip and shrinks by 30% on loss, as in RFC 9438's
/// Reno-friendly region, after a slow start.
pub struct Congestion {
    window: usize,
    threshold: usize,
    /// The cost of a full datagram.
    unit: usize,
    /// What the receiver's socket holds.
    limit: usize,
    acknowledged: usize,
}

impl Congestion {
    pub fn new(datagram: usize, limit: usize) -> Self {
        let unit = datagram + OVERHEAD;
        let limit = limit.max(unit);
        Self {
            window: limit.min((10 * unit).max(64 << 10)),
            threshold: limit,
            unit,
            limit,
            acknowledged: 0,
        }
    }

    #[inline]
    pub fn window(&self) -> usize {
        self.window
    }

    #[inline]
    pub fn on_delivery(&mut self, bytes: usize) {
        if self.window < self.threshold {
            self.window = self.limit.min(self.window + bytes);
        } else if self.window < self.limit {
            self.acknowledged += bytes;
            if self.acknowledged >= self.window {
                self.acknowledged -= self.window;
                self.window = self.limit.min(self.window + self.unit);
            }
        }
    }

    pub fn on_loss(&mut self) {
        self.window = (self.window / 10 * 7).max(self.limit.min(4 * self.unit));
        (self.threshold, self.acknowledged) = (self.window, 0);
    }
}

/// The round trip, smoothed as in RFC 6298.
#[derive(Default)]
pub struct RoundTrip {
    smoothed: Option<Duration>,
    variation: Duration,
}

impl RoundTrip {
    pub fn sample(&mut self, time: Duration) {
        let smoothed = self.smoothed.unwrap_or(time);
        self.variation = (3 * self.variation + smoothed.abs_diff(time)) / 4;
        self.smoothed = Some((7 * smoothed + time) / 8);
    }

    /// How long to wait for an answer, after `probes` that had none.
    #[inline]
    pub fn patience(&self, probes: u32) -> Duration {
        let expected = self.smoothed.unwrap_or_default() + 4 * self.variation;
        LONGEST_PROBE
            .min(expected.clamp(*FIRST_PROBE.start(), *FIRST_PROBE.end()) * (1 << probes.min(10)))
    }
}
