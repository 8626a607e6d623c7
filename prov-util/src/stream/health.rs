//! Telling from the kernel's figures that a peer's host has stopped answering on a connection.
//!
//! `TCP_USER_TIMEOUT` would not do: it also ends a connection whose peer answers but does not read.

use std::time::{Duration, Instant};

use weft_os::Fd;

use super::socket::{self, TcpInfo};

/// A connection counts as silent after this long without an answer, and four round trips more.
const SILENCE: Duration = Duration::from_millis(350);

/// How often to [check](Health::check) a connection.
pub fn keepalive_period(timeout: Duration) -> Duration {
    Duration::from_secs(1).min(timeout / 8)
}

/// How long a connection is idle before the kernel sends a probe. It takes only whole seconds.
pub(super) fn probe_interval(timeout: Duration) -> Duration {
    Duration::from_secs((timeout.as_secs() / 10).clamp(1, 120))
}

/// How long the attempt to connect may take that begins when an outage has lasted for `timeout`.
pub fn last_chance(timeout: Duration) -> Duration {
    (timeout / 20).clamp(Duration::from_millis(100), Duration::from_millis(1500))
}

/// Watches one connection.
#[derive(Default)]
pub struct Health(Option<Unanswered>);

#[derive(Clone, Copy)]
struct Unanswered {
    noticed: Instant,
    /// The outage, if this is one, began no later.
    began: Instant,
}

impl Health {
    /// If the connection is silent: the latest time at which the outage can have begun.
    pub fn check(&mut self, socket: &Fd, timeout: Duration) -> Option<Instant> {
        self.judge(&socket::tcp_info(socket), Instant::now(), timeout)
    }

    fn judge(&mut self, info: &TcpInfo, now: Instant, timeout: Duration) -> Option<Instant> {
        let quiet =
            Duration::from_millis(info.last_ack_received.min(info.last_data_received).into());
        if !awaits_answer(info) {
            self.0 = None;
            return None;
        }
        let earlier = self.0.filter(|earlier| now - earlier.noticed <= quiet);
        let unanswered = self.0.insert(earlier.unwrap_or_else(|| {
            // A probe went unanswered one interval after the last answer, at the latest.
            let interval = probe_interval(timeout).min(timeout / 4);
            let age = quiet.saturating_sub(interval).min(interval + keepalive_period(timeout));
            Unanswered { noticed: now, began: now.checked_sub(age).unwrap_or(now) }
        }));
        let limit = SILENCE + 4 * Duration::from_micros(info.rtt_micros.into());
        (now - unanswered.noticed >= limit).then_some(unanswered.began)
    }
}

fn awaits_answer(info: &TcpInfo) -> bool {
    let has_bytes = info.unacked > 0 || info.unsent_bytes > 0;
    if info.send_window > 0 || !has_bytes {
        return has_bytes || info.probes > 0;
    }
    // A host whose process does not read answers seldom, and may skip a probe.
    info.probes > 1 || (info.retransmits > 0 && info.last_data_sent < info.last_ack_received)
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    /// When the outage is said to have begun, at each check. Each has its time, the time since the
    /// last answer, and the probes that are unanswered.
    fn verdicts(
        send_window: u32,
        unsent_bytes: u32,
        checks: &[(u32, u32, u8)],
    ) -> Vec<Option<u128>> {
        let (mut health, start) = (Health::default(), Instant::now());
        let judge = |&(millis, quiet, probes): &(u32, u32, u8)| {
            let mut info = TcpInfo::new_zeroed();
            (info.send_window, info.unsent_bytes, info.probes) =
                (send_window, unsent_bytes, probes);
            (info.last_ack_received, info.last_data_received) = (quiet, quiet);
            let now = start + Duration::from_millis(millis.into());
            Some((health.judge(&info, now, Duration::from_secs(30))? - start).as_millis())
        };
        checks.iter().map(judge).collect()
    }

    #[test]
    fn an_idle_connection_is_silent_from_its_first_unanswered_probe() {
        let checks = [(2500, 2500, 0), (3500, 3500, 1), (4500, 4500, 1), (5500, 100, 0)];
        assert_eq!(verdicts(1, 0, &checks), [None, None, Some(3000), None]);
    }

    #[test]
    fn a_busy_connection_is_silent_only_if_nothing_answers_between_checks() {
        let checks = [(0, 1, 0), (400, 1, 0), (600, 201, 0), (800, 401, 0)];
        assert_eq!(verdicts(1, 9, &checks), [None, None, None, Some(400)]);
    }

    #[test]
    fn a_peer_that_does_not_read_is_not_silent() {
        assert_eq!(verdicts(0, 9, &[(0, 9000, 1), (5000, 14_000, 1)]), [None, None]);
    }
}
