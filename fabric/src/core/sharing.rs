//! What a transport needs to copy straight from the GPU memory of a peer on this host.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;

use weft_hmem::{Copied, Copier, Error, Export, GpuUuid, Traffic, prefers_ipc};

use super::Core;
use crate::context::staging::{Block, BlockMemory};
use crate::link::TransferId;

/// Traffic is a stream once this much has come in with nothing going out. Staging it has then
/// cost about as much as one wrong guess would.
const STREAM: usize = 4 << 20;

impl Core<'_> {
    /// The endpoint's copier, to export and to forget memory. Copies go through the core.
    pub fn copier(&mut self) -> &mut Copier {
        &mut self.endpoint.staging.copier
    }

    /// Whether other processes and network cards may reach GPU buffers directly.
    pub fn allows_peer_to_peer(&self) -> bool {
        self.endpoint.staging.peer_to_peer
    }

    /// The GPU that holds the start of a transfer's buffer, if IPC could serve that memory.
    pub fn gpu_of(&self, id: TransferId) -> Option<GpuUuid> {
        let memory = self.buffer(id).iov_at(0)?.device?;
        let may_call_gpu = self.endpoint.staging.copier.may_call_gpu();
        (memory.is_resident() && may_call_gpu && self.allows_peer_to_peer())
            .then(|| memory.gpu_uuid())?
    }

    /// A GPU buffer is being offered to a peer, so the traffic is an exchange.
    pub fn note_gpu_offer(&mut self) {
        self.endpoint.staging.inflow = 0;
    }

    /// Whether `len` bytes on a peer's `gpu` are best fetched into `sink` by IPC.
    pub fn choose_ipc(&mut self, sink: TransferId, gpu: GpuUuid, len: usize) -> bool {
        let Some(ours) = self.gpu_of(sink) else { return false };
        let inflow = &mut self.endpoint.staging.inflow;
        let traffic = if *inflow >= STREAM { Traffic::Stream } else { Traffic::Exchange };
        *inflow = inflow.saturating_add(len);
        prefers_ipc(len, ours == gpu, traffic)
            && self.buffer(sink).iovs(0, len).all(|iov| iov.device.is_some())
    }

    /// Starts copying what the peer with this instance has exported to `offset`, dropping what
    /// does not fit. An error means that it cannot be imported; a failed copy shows in the outcome.
    pub fn fetch(
        &mut self,
        id: TransferId,
        offset: usize,
        peer: u64,
        (export, descriptor): (&Export, Option<BorrowedFd>),
    ) -> Result<(), Error> {
        let mut done = 0;
        while done < export.size()
            && let Some(iov) = self.buffer(id).iov_at(offset + done)
        {
            let (into, len) = (iov.device.as_deref(), iov.len.min(export.size() - done));
            let staging = &mut self.endpoint.staging;
            let import = staging.copier.import(peer, export, descriptor, into)?;
            let no_memory = BlockMemory::Pageable(Vec::new());
            let key = staging.blocks.insert(Block::new(id, no_memory, 0, false));
            // SAFETY: no operation completes under a queued copy.
            let queued = unsafe {
                staging.copier.copy_from_peer(&import, done, into, iov.address, len, key as u64)
            };
            self.note_copy(key, queued.map(|()| Copied::Queued));
            self.endpoint.staging.free_if_unused(key);
            done += len;
        }
        Ok(())
    }

    /// Unmaps and unpins what is no longer wanted, as far as that waits for no kernel. True if it
    /// should be called again later.
    pub fn tidy_gpu(&mut self) -> bool {
        self.endpoint.staging.copier.tidy() | self.endpoint.staging.release_arenas()
    }
}
