//! What the state machines of all peers share.

use arrayvec::ArrayVec;
use weft_fabric::transport::Core;

use super::choice::Rules;
use super::counters::Counters;
use super::pool::Pool;
use crate::device::{Destination, Device, Profile};
use crate::packet::Features;

/// A batch of copies to the GPU is flushed when it has this many payloads.
const BATCH: usize = 8;

/// What all peers share.
pub struct Common {
    pub profile: Profile,
    pub rules: Rules,
    pub pool: Pool,
    pub copies: DeviceCopies,
    /// The memory of packets that have overtaken others.
    pub early_bytes: usize,
    /// Sends that wait for their receivers to read them.
    pub exposed_sources: usize,
    /// Whether a peer that knows no credits has sent a message.
    pub unmetered: bool,
    pub random: fastrand::Rng,
    pub counters: Counters,
}

/// All that a peer's state machine acts on.
pub struct Context<'a, 'b> {
    pub core: &'a mut Core<'b>,
    pub device: &'a mut dyn Device,
    pub common: &'a mut Common,
}

/// Payloads that wait to be copied to the GPU.
#[derive(Default)]
pub struct DeviceCopies {
    pub batch: ArrayVec<(Destination, Vec<u8>), BATCH>,
    pub slots_taken: usize,
}

/// What a Weft endpoint offers, given whether its device `reads`.
pub fn weft_features(reads: bool) -> Features {
    let reads = if reads { Features::READS_SOURCES } else { Features::empty() };
    let standard =
        Features::DELIVERY_COMPLETE | Features::CONNID | Features::RUNT | Features::READ_NACK;
    standard | reads | Features::WEFT
}

impl Common {
    pub fn features(&self) -> Features {
        weft_features(self.profile.reads) - self.rules.withheld
    }
}
