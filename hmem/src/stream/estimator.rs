//! Whether a batch is done sooner by the kernel or by copy calls.
//!
//! A launch can wait behind the application's kernels, or for the GPU to switch from another
//! process, while the copy engines start at once. Only trying shows whether it does.

use std::time::Duration;

/// How much longer than a batch of copy calls a launch takes on an idle GPU.
const LAUNCH_COST: Duration = Duration::from_micros(8);

/// The kernel is tried again once it could have saved this many times its last wait.
const RETRY_FACTOR: u32 = 32;

#[derive(Default)]
pub(super) struct Estimator {
    /// Of the last two launches. The first of two may pay for a switch that the second is spared.
    waits: [Duration; 2],
    /// What the kernel would have saved since it was last used, had it not had to wait.
    forgone: Duration,
}

impl Estimator {
    pub fn record_wait(&mut self, wait: Duration) {
        self.waits = [self.waits[1], wait];
        self.forgone = Duration::ZERO;
    }

    /// Decides for a batch whose copy calls would take `cost`.
    pub fn choose_kernel(&mut self, cost: Duration) -> bool {
        let (gain, wait) = (cost.saturating_sub(LAUNCH_COST), self.waits[0].min(self.waits[1]));
        if gain > wait {
            return true;
        }
        self.forgone += gain;
        if self.forgone > RETRY_FACTOR * wait {
            *self = Estimator::default();
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BATCH: Duration = Duration::from_micros(28);
    const SWITCH: Duration = Duration::from_micros(140);

    #[test]
    fn a_short_batch_never_takes_the_kernel() {
        assert!(!Estimator::default().choose_kernel(LAUNCH_COST));
    }

    #[test]
    fn two_long_waits_suspend_the_kernel_for_a_while() {
        let mut estimator = Estimator::default();
        for _ in 0..2 {
            assert!(estimator.choose_kernel(BATCH));
            estimator.record_wait(SWITCH);
        }
        assert!(estimator.choose_kernel(2 * SWITCH), "this batch repays a switch");
        assert_eq!((0..1000).position(|_| estimator.choose_kernel(BATCH)), Some(225));
    }
}
