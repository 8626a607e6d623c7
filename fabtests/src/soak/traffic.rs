//! What one worker does to another in a round. Both work it out from the round's seed.

use fastrand::Rng;
use libfabric_sys::*;

use super::protocol::Round;
use crate::text::{KIB, MIB};

/// The longest transfer.
pub const MAX_LEN: usize = 2 * MIB;

/// How a message is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReceiveMode {
    /// By its exact tag.
    Exact,
    /// By a receive that any of the round's messages would match, so only order tells them apart.
    InOrder,
    /// The same, with no tag.
    Untagged,
    /// By a peek that claims it.
    Claimed,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// The round in the upper half. It is the seed of the bytes too.
    pub tag: u64,
    pub len: usize,
    /// For `fi_sendmsg`.
    pub flags: u64,
    pub pieces: usize,
    pub mode: ReceiveMode,
}

/// The bit in the tag of a message that is taken in order.
pub const IN_ORDER: u64 = 1 << 31;

/// The tag of a message that no receive takes, and that its sender cancels.
pub const UNWANTED: u64 = 1 << 30;

/// Mostly short, and now and then at a power of two, where protocols tend to change.
pub fn any_len(random: &mut Rng) -> usize {
    let scale =
        1 << if random.u8(..8) == 0 { random.u32(..=MAX_LEN.ilog2()) } else { random.u32(..16) };
    if random.u8(..4) == 0 {
        MAX_LEN.min(scale + random.usize(..3) - 1)
    } else {
        random.usize(..=scale)
    }
}

impl Round {
    pub fn random(&self, from: usize, to: usize) -> Rng {
        Rng::with_seed(self.seed ^ (from << 8 | to) as u64)
    }

    /// In the order in which they are sent.
    pub fn messages(&self, from: usize, to: usize) -> Vec<Message> {
        let mut random = self.random(from, to);
        let count = if random.u8(..40) == 0 { 200 } else { random.u64(..12) };
        let message = |index: u64| {
            let len = any_len(&mut random);
            let modes = [
                ReceiveMode::Exact,
                ReceiveMode::Claimed,
                ReceiveMode::InOrder,
                ReceiveMode::Untagged,
            ];
            // A lost peer may leave a gap, after which order says nothing.
            let mode = modes[random.usize(..if self.fault.separates(from, to) { 2 } else { 4 })];
            let inject = if len <= 4 * KIB { FI_INJECT } else { 0 };
            let levels = [0, 0, inject, FI_MORE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE];
            let order = if mode == ReceiveMode::InOrder { IN_ORDER } else { 0 };
            Message {
                tag: u64::from(self.number) << 32 | order | (from << 24 | to << 16) as u64 | index,
                len,
                flags: levels[random.usize(..levels.len())],
                pieces: if len > 100 { random.usize(1..=3) } else { 1 },
                mode,
            }
        };
        (0..count).map(message).collect()
    }
}
