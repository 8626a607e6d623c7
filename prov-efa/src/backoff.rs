//! How long to leave a receiver alone that is not ready.

use std::time::{Duration, Instant};

/// The first pause, in microseconds. It is random, so that many senders do not return together.
const FIRST: std::ops::Range<u64> = 40..120;
const LONGEST: Duration = Duration::from_secs(1);

/// Pauses that double until a packet gets through.
#[derive(Debug, Default)]
pub struct Backoff {
    pause: Duration,
    until: Option<Instant>,
}

impl Backoff {
    /// Begins a pause, unless one is under way.
    pub fn begin(&mut self, now: Instant, random: &mut fastrand::Rng) {
        if self.until.is_none() {
            self.pause = match self.pause {
                Duration::ZERO => Duration::from_micros(random.u64(FIRST)),
                pause => LONGEST.min(2 * pause),
            };
            self.until = Some(now + self.pause);
        }
    }

    /// The end of the pause under way.
    #[inline]
    pub fn until(&self) -> Option<Instant> {
        self.until
    }

    /// Ends the pause if its time is up. True if there is none now.
    pub fn expire(&mut self, now: Instant) -> bool {
        self.until.take_if(|until| *until <= now);
        self.until.is_none()
    }

    /// A packet has got through, so the next pause is a first one.
    pub fn reset(&mut self) {
        self.pause = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_second_and_start_over_after_success() {
        let (mut backoff, mut now) = (Backoff::default(), Instant::now());
        let mut random = fastrand::Rng::with_seed(1);
        let mut pause = |backoff: &mut Backoff| {
            backoff.begin(now, &mut random);
            backoff.begin(now, &mut random);
            assert!(!backoff.expire(now));
            let pause = backoff.until().unwrap() - now;
            now += pause;
            assert!(backoff.expire(now));
            pause
        };
        let pauses: Vec<_> = (0..17).map(|_| pause(&mut backoff)).collect();
        assert!(FIRST.contains(&(pauses[0].as_micros() as u64)));
        assert_eq!((pauses[1], pauses[16]), (2 * pauses[0], LONGEST));
        backoff.reset();
        assert!(FIRST.contains(&(pause(&mut backoff).as_micros() as u64)));
    }
}
