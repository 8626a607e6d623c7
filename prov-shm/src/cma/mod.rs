//! Copies large host buffers straight from one process to the other, with both at work.
//!
//! The source offers its addresses. The sink reads, and sends its own addresses so that the source
//! can write too. A source that is busy elsewhere claims nothing and stalls nothing. Whatever goes
//! wrong, the sink can still have the bytes sent through the ring.

mod claims;
mod estimator;
mod remote;
mod sink;
mod source;
mod syscalls;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use weft_fabric::settings::Settings;

pub use estimator::MID_SIZE;
use estimator::ThresholdEstimator;
use sink::Get;
use source::CooperativePut;
pub use syscalls::Credentials;

use crate::segment::Segment;

pub struct Cma {
    pid: i32,
    policy: Policy,
    pub estimator: ThresholdEstimator,
    may_read: bool,
    may_write: bool,
    /// A bit for each free slot, once their page is reserved.
    free_slots: Option<u64>,
    generation: u32,
    gets: VecDeque<Get>,
    puts: VecDeque<CooperativePut>,
    pub bytes_copied: u64,
}

/// Which buffers are copied between the processes.
#[derive(Clone, Copy)]
pub enum Policy {
    Never,
    /// Those of this length or more.
    From(usize),
    /// Those for which that is quicker.
    Estimated,
}

impl Policy {
    pub fn of(settings: &Settings) -> Self {
        match settings.cross_copy {
            true => settings.cross_copy_from.map_or(Self::Estimated, Self::From),
            false => Self::Never,
        }
    }
}

impl Cma {
    pub fn new(segment: &Segment, pid: i32, policy: Policy) -> Self {
        let possible = !matches!(policy, Policy::Never) && pid != 0;
        segment.ours.flags().cannot_read.store((!possible).into(), Relaxed);
        Self {
            pid,
            policy,
            estimator: ThresholdEstimator::default(),
            may_read: possible,
            may_write: possible,
            free_slots: None,
            generation: 0,
            gets: VecDeque::new(),
            puts: VecDeque::new(),
            bytes_copied: 0,
        }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.gets.is_empty() && self.puts.is_empty()
    }

    /// Ends the peer's access to the buffer of the flow with `key`, or with `None` of every flow.
    pub fn invalidate(&mut self, segment: &Segment, key: Option<u64>, peer_is_gone: bool) {
        if !key.is_some_and(|key| self.is_getting(key)) {
            source::invalidate_descriptors(segment);
        }
        self.cancel_gets(segment, key, peer_is_gone);
    }
}
