//! What a transport needs to copy straight from the GPU memory of a peer on this host.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use weft_hmem::{Copier, Error, Export, GpuUuid, Import, Traffic, prefers_ipc};

use super::Core;
use super::staging::WITHOUT_BLOCK;

use crate::context::transfer::Role;
use crate::link::TransferId;
use crate::{Action, Iov};

/// Traffic is a stream once this much has come in with nothing going out. Staging it has then
/// cost about as much as one wrong guess would.
const STREAM: usize = 4 << 20;

/// A range in an allocation of a peer's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// The [id](Export::allocation) of the allocation.
    pub allocation: u64,
    /// Bytes from its start.
    pub offset: usize,
    /// The length in bytes.
    pub len: usize,
}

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
        let memory = self.buffer(id).scattered()?.first()?.device.as_deref()?;
        let may_call_gpu = self.endpoint.staging.copier.may_call_gpu();
        (memory.is_resident() && may_call_gpu && self.allows_peer_to_peer())
            .then(|| memory.gpu_uuid())?
    }

    /// Whether a transfer is a read or a write, at either end.
    pub fn is_rma(&self, id: TransferId) -> bool {
        let role = &self.endpoint.transfers[id.index()].role;
        !matches!(role, Role::Message(_) | Role::Initiator { action: Action::Send { .. }, .. })
    }

    /// The copier, and the pieces of a transfer's buffer unless that is one run of host memory.
    pub fn copier_and_iovs(&mut self, id: TransferId) -> (&mut Copier, &[Iov]) {
        let iovs = self.endpoint.transfers[id.index()].buffer.scattered().unwrap_or_default();
        (&mut self.endpoint.staging.copier, iovs)
    }

    /// A GPU buffer is being offered to a peer, so the traffic is an exchange.
    pub fn note_gpu_offer(&mut self) {
        self.endpoint.staging.inflow = 0;
    }

    /// Whether `len` bytes on a peer's `gpu` are best fetched into `sink` by IPC. They are if they
    /// are `in_batch` with many others, which share the cost of a launch.
    pub fn choose_ipc(
        &mut self,
        sink: TransferId,
        gpu: GpuUuid,
        len: usize,
        in_batch: bool,
    ) -> bool {
        let Some(ours) = self.gpu_of(sink) else { return false };
        let inflow = &mut self.endpoint.staging.inflow;
        let traffic = if *inflow >= STREAM { Traffic::Stream } else { Traffic::Exchange };
        *inflow = inflow.saturating_add(len);
        (in_batch || prefers_ipc(len, ours == gpu, traffic))
            && self.buffer(sink).scattered().into_iter().flatten().all(|iov| iov.device.is_some())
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
        let transfer = &mut self.endpoint.transfers[id.index()];
        let (copier, mut done) = (&mut self.endpoint.staging.copier, 0);
        for iov in transfer.buffer.iovs(offset, export.size()) {
            let import = copier.import(peer, export, descriptor, iov.device.as_deref())?;
            queue_copy(copier, id, (&import, done), (&iov, 0), iov.len)?;
            transfer.copies += 1;
            done += iov.len;
        }
        Ok(())
    }

    /// Starts filling the first `len` bytes of a transfer's buffer from `extents`, in allocations
    /// that earlier fetches from this peer have left mapped. False if one is not mapped, or if the
    /// extents have too few bytes. Some of the copies may have started then.
    pub fn fetch_mapped(
        &mut self,
        id: TransferId,
        mut len: usize,
        peer: u64,
        extents: impl Iterator<Item = Extent>,
    ) -> bool {
        let transfer = &mut self.endpoint.transfers[id.index()];
        let copier = &mut self.endpoint.staging.copier;
        let (mut iovs, mut filled) = (transfer.buffer.scattered().unwrap_or_default(), 0);
        // The last import, with its allocation and the registration that it was found for.
        let mut last = None;
        for Extent { allocation, mut offset, len: mut left } in extents {
            while left.min(len) > 0 {
                let [iov @ Iov { device: Some(near), .. }, rest @ ..] = iovs else { return false };
                let wanted = (allocation, Arc::as_ptr(near));
                let known = last.take().filter(|(found_for, _)| *found_for == wanted);
                let found =
                    known.or_else(|| Some((wanted, copier.find_import(peer, allocation, near)?)));
                let Some(found) = found else { return false };
                let (_, import) = last.insert(found);

                let part = left.min(len).min(iov.len - filled);
                if queue_copy(copier, id, (import, offset), (iov, filled), part).is_err() {
                    return false;
                }
                transfer.copies += 1;
                (offset, left, len, filled) =
                    (offset + part, left - part, len - part, filled + part);
                if filled == iov.len {
                    (iovs, filled) = (rest, 0);
                }
            }
        }
        len == 0
    }

    /// Unmaps and unpins what is no longer wanted, as far as that waits for no kernel. True if it
    /// should be called again later.
    pub fn tidy_gpu(&mut self) -> bool {
        self.endpoint.staging.copier.tidy() | self.endpoint.staging.release_arenas()
    }
}

/// Queues a copy of `len` bytes from an offset in an import to one in a piece of the buffer of `id`.
/// Unless it fails, count it among that transfer's copies.
fn queue_copy(
    copier: &mut Copier,
    id: TransferId,
    (import, from): (&Import, usize),
    (iov, to): (&Iov, usize),
    len: usize,
) -> Result<(), Error> {
    let (into, context) = (iov.device.as_deref(), WITHOUT_BLOCK + id.index() as u64);
    // SAFETY: no operation completes under a queued copy.
    unsafe { copier.copy_from_peer(import, from, into, iov.address + to, len, context) }
}
