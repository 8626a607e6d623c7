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
    cwnd: usize,
    ssthresh: usize,
    /// The cost of a full datagram.
    datagram_cost: usize,
    /// What the receiver's socket holds.
    limit: usize,
    bytes_acked: usize,
}

impl Congestion {
    pub fn new(datagram: usize, limit: usize) -> Self {
        let datagram_cost = datagram + OVERHEAD;
        let limit = limit.max(datagram_cost);
        Self {
            cwnd: limit.min((10 * datagram_cost).max(64 << 10)),
            ssthresh: limit,
            datagram_cost,
            limit,
            bytes_acked: 0,
        }
    }

    #[inline]
    pub fn window(&self) -> usize {
        self.cwnd
    }

    #[inline]
    pub fn on_ack(&mut self, bytes: usize) {
        if self.cwnd < self.ssthresh {
            self.cwnd = self.limit.min(self.cwnd + bytes);
        } else if self.cwnd < self.limit {
            self.bytes_acked += bytes;
            if self.bytes_acked >= self.cwnd {
                self.bytes_acked -= self.cwnd;
                self.cwnd = self.limit.min(self.cwnd + self.datagram_cost);
            }
        }
    }

    pub fn on_loss(&mut self) {
        self.cwnd = (self.cwnd / 10 * 7).max(self.limit.min(4 * self.datagram_cost));
        (self.ssthresh, self.bytes_acked) = (self.cwnd, 0);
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
    pub fn probe_timeout(&self, probes: u32) -> Duration {
        let expected = self.smoothed.unwrap_or_default() + 4 * self.variation;
        LONGEST_PROBE
            .min(expected.clamp(*FIRST_PROBE.start(), *FIRST_PROBE.end()) * (1 << probes.min(10)))
    }
}
