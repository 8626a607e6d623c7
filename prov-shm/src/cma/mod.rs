//! Cross-memory attach (CMA): copying large host buffers straight from one process to the other.
//!
//! The source sends a remote descriptor, with which the sink *gets* chunks from the front. The sink
//! also sends a put request, with which the source *puts* chunks from the back. A source that is
//! busy elsewhere claims nothing and stalls nothing. Whatever goes wrong, the sink can still have
//! the bytes sent through the ring.
//!
//! Either side can take its buffer back at any time. The source voids what the sink has read, and
//! the sink closes the [gate] that every put must pass.

mod chunking;
mod estimator;
mod gate;
mod policy;
mod remote;
mod sink;
mod source;
mod syscalls;
#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::Relaxed;

use weft_os::Fd;

pub use estimator::MID_SIZE;
pub use policy::Policy;
use sink::Sink;
use source::Source;
pub use syscalls::Credentials;

use crate::segment::Segment;

/// One connection's copies, in both directions.
pub struct Cma {
    pub source: Source,
    pub sink: Sink,
}

impl Cma {
    /// `pid` is the peer's, or 0 if it has none in this PID namespace.
    pub fn new(segment: &Segment, pid: i32, policy: Policy) -> Self {
        let has_cookie = weft_os::random().map(|bytes| segment.ours.cma().publish(bytes)).is_ok();
        let policy = if has_cookie { policy } else { Policy::Never };
        let is_possible = !matches!(policy, Policy::Never) && pid != 0;
        segment.ours.flags().cannot_read.store((!is_possible).into(), Relaxed);
        Self { source: Source::new(pid, is_possible, policy), sink: Sink::new(pid, is_possible) }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.sink.is_idle() && self.source.is_idle()
    }

    pub fn bytes_copied(&self) -> u64 {
        self.sink.bytes_read + self.source.bytes_written
    }

    /// Ends the peer's access to the buffer of the flow with `key`, or with `None` of every flow.
    pub fn invalidate(&mut self, segment: &Segment, socket: &Fd, key: Option<u64>) {
        if !key.is_some_and(|key| self.sink.is_getting(key)) {
            // This voids the descriptors of other flows too, which then go through the ring.
            segment.ours.flags().invalidations.invalidate();
        }
        self.sink.cancel(segment, socket, key);
    }
}
