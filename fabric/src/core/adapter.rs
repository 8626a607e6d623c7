//! What a transport needs to have a network adapter reach the application's memory.

use std::sync::Arc;

use super::Core;
use crate::link::TransferId;
use crate::pinning::{Adapter, PinError, PinnedIov};
use crate::{Access, RemoteRegion};

impl Core<'_> {
    /// The pieces of a transfer's buffer, if all lie in registered memory that `adapter` reaches.
    pub fn pinned(&self, id: TransferId, adapter: &Arc<dyn Adapter>) -> Option<Vec<PinnedIov>> {
        let (buffer, pins) = (self.buffer(id), self.endpoint.regions.pins());
        if !buffer.is_host() && !self.allows_peer_to_peer() {
            return None;
        }
        buffer.iovs(0, buffer.len()).map(|iov| pins.find(&iov, adapter)).collect()
    }

    /// How a peer can reach the region with `key` through `adapter`. The answer stops working when
    /// the region closes, or when it no longer holds.
    pub fn share_region(
        &mut self,
        key: u64,
        adapter: &Arc<dyn Adapter>,
    ) -> Result<RemoteRegion, PinError> {
        let allows_gpu = self.allows_peer_to_peer();
        let mut region = self.endpoint.regions.share(key, adapter, allows_gpu)?;
        let rx = &self.endpoint.rx;
        if rx.remote_read_counter.is_some() {
            region.counted |= Access::READ;
        }
        if rx.remote_write_counter.is_some() {
            region.counted |= Access::WRITE;
        }
        Ok(region)
    }
}
