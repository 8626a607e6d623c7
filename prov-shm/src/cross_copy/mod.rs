//! Copies large host buffers straight from one process to the other, with both at work.
//!
//! The source offers its addresses. The sink reads, and sends its own addresses so that the source
//! can write too. A source that is busy elsewhere claims nothing and stalls nothing. Whatever goes
//! wrong, the sink can still have the bytes sent through the ring.

mod claims;
mod remote;
mod sink;
mod source;
mod syscalls;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use weft_fabric::settings::Settings;

use sink::Take;
use source::Help;
pub use syscalls::Credentials;

use crate::segment::Segment;

pub struct CrossCopy {
    pid: i32,
    threshold: usize,
    may_read: bool,
    may_write: bool,
    /// A bit for each free slot, once their page is reserved.
    free_slots: Option<u64>,
    generation: u32,
    takes: VecDeque<Take>,
    helps: VecDeque<Help>,
    pub bytes_copied: u64,
}

/// The least length that is copied between the processes, if any is.
pub fn threshold(settings: &Settings) -> Option<usize> {
    // The ring moves each line between two cores, and the kernel pins each page. On AMD's
    // processors the first is cheap and the second dear.
    let usual = if is_amd() { 80 << 10 } else { 6 << 10 };
    settings.cross_copy.then(|| settings.cross_copy_from.unwrap_or(usual))
}

fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl CrossCopy {
    pub fn new(segment: &Segment, pid: i32, threshold: Option<usize>) -> Self {
        let possible = threshold.is_some() && pid != 0;
        segment.ours.notices().cannot_read.store((!possible).into(), Relaxed);
        Self {
            pid,
            threshold: threshold.unwrap_or(usize::MAX),
            may_read: possible,
            may_write: possible,
            free_slots: None,
            generation: 0,
            takes: VecDeque::new(),
            helps: VecDeque::new(),
            bytes_copied: 0,
        }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.takes.is_empty() && self.helps.is_empty()
    }

    /// Ends the peer's access to the buffer of the flow with `key`, or with `None` of every flow.
    pub fn withdraw(&mut self, segment: &Segment, key: Option<u64>, peer_is_gone: bool) {
        if !key.is_some_and(|key| self.is_taking(key)) {
            source::withdraw_offers(segment);
        }
        self.abandon_takes(segment, key, peer_is_gone);
    }
}
