//! Whether a source's GPU buffers come in batches.
//!
//! One launch copies a batch, so even short buffers in one are best fetched by IPC. The first
//! buffers of a burst cannot show how many will follow, so the earlier bursts count too.

use weft_fabric::transport::{Core, TransferId, TransferMark};

/// Staging this many blocks takes about as long as the GPU does to switch between processes.
const BATCH: usize = 32;

#[derive(Default)]
pub struct Burst {
    /// A burst goes on for as long as each transfer begins before the last has completed.
    last: Option<TransferMark>,
    /// The blocks of this burst.
    blocks: usize,
    /// Those of the longest earlier burst, halved for each one since.
    earlier: usize,
}

impl Burst {
    /// Counts the blocks of a transfer, and says whether they are part of a batch.
    pub fn add(&mut self, core: &Core, transfer: TransferId) -> bool {
        if !self.last.replace(core.mark(transfer)).is_some_and(|last| core.is_open(last)) {
            self.earlier = std::mem::take(&mut self.blocks).max(self.earlier / 2).min(8 * BATCH);
        }
        self.blocks += core.buffer(transfer).scattered().map_or(1, <[_]>::len);
        self.blocks.max(self.earlier) >= BATCH
    }
}
