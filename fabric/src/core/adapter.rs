//! What a transport needs to have a network adapter reach the application's memory.

use std::sync::Arc;

use super::Core;
use crate::context::transfer::AccessRecord;
use crate::link::{PeerId, TransferId};
use crate::pinning::{Adapter, PinError, PinnedIov};
use crate::{Access, CompletionFlags, RemoteRegion, RmaIov};

impl Core<'_> {
    /// The pieces of a transfer's buffer, if `adapter` reaches all through the registrations that it names.
    pub fn pinned(&self, id: TransferId, adapter: &Arc<dyn Adapter>) -> Option<Vec<PinnedIov>> {
        let buffer = self.buffer(id);
        if !buffer.is_host() && !self.allows_peer_to_peer() {
            return None;
        }
        let reach = |iov| buffer.pinnables().iter().find_map(|known| known.reach(&iov, adapter));
        buffer.iovs(0, buffer.len()).map(reach).collect()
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

    /// Reports a read or write that an adapter has allowed and carried out. It succeeds even if the
    /// region with `serial` has closed since, and then no region counts it.
    pub fn report_adapter_access(
        &mut self,
        peer: PeerId,
        (rma_iovs, serial): (&[RmaIov], u64),
        access: Access,
        data: Option<u64>,
    ) {
        let regions = &mut self.endpoint.regions;
        let mut ranges = rma_iovs.iter().filter(|rma_iov| rma_iov.len != 0);
        let is_open = ranges.all(|rma_iov| regions.has_serial(rma_iov.key.get(), serial));
        let memory = is_open.then(|| regions.resolve(rma_iovs, access).ok()).flatten();
        let counting = if memory.is_some() { rma_iovs } else { &[] };
        let record =
            AccessRecord::new(CompletionFlags::RMA, counting, access == Access::WRITE, data);
        let len = RmaIov::total(rma_iovs).unwrap_or(0);
        self.report_access(peer, (memory.map_or(0, |memory| memory.address()), len), &record);
    }
}
