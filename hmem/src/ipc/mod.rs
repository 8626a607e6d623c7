//! Copies straight from another process's GPU memory.
//!
//! The sender calls [`Copier::export`] and sends the bytes of each [`Export`]. The receiver calls
//! [`Copier::import`] and [`Copier::copy_from_peer`], and tells the sender when its ids are
//! reported. If exporting or importing fails, the message is staged through the host instead.

mod cache;
mod export;
mod policy;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

pub(crate) use cache::Mapping;
use cache::{Cache, Key};
pub use export::{Export, process_token};
use foldhash::HashMap;
pub use policy::{Traffic, prefers_ipc};

use crate::copy_stream::CopyStream;
use crate::counters::Path;
use crate::driver::{self, Allocation, Driver, Handle, IpcMethod, Place, Transfer};
use crate::range::AddrRange;
use crate::{Copier, Error, Iface, Registration, Result};

/// Handles are cheap to make again, so they are all forgotten when there are this many.
const HANDLE_LIMIT: usize = 1024;

/// A copier's part in sharing memory.
pub(crate) struct IpcState {
    process: u64,
    imports: Cache,
    /// The handles of our own allocations, by id.
    handles: HashMap<(Iface, u64), Handle>,
    /// The reasons for staging that have been logged.
    logged: Vec<Error>,
}

impl IpcState {
    pub fn new(cache_limit: usize) -> IpcState {
        IpcState {
            process: process_token(),
            imports: Cache::new(cache_limit),
            handles: HashMap::default(),
            logged: Vec::new(),
        }
    }

    pub fn mappings(&self) -> usize {
        self.imports.count()
    }

    pub fn cached_bytes(&self) -> usize {
        self.imports.bytes()
    }

    fn handle(&mut self, driver: &dyn Driver, iface: Iface, of: &Allocation) -> Result<Handle> {
        if of.method == IpcMethod::Pointer {
            return Err(Error::Unsupported("the memory was not allocated as shareable"));
        }
        if let Some(handle) = self.handles.get(&(iface, of.id)) {
            return Ok(*handle);
        }
        if self.handles.len() >= HANDLE_LIMIT {
            self.handles.clear();
        }
        Ok(*self.handles.entry((iface, of.id)).or_insert(driver.handle(of)?))
    }
}

/// The bytes of an [`Export`], readable here. It keeps them mapped, so drop it when done.
#[derive(Clone, Debug)]
pub struct Import {
    range: AddrRange,
    place: Place,
    /// `None` for memory of this process.
    mapping: Option<Arc<Mapping>>,
}

impl Copier {
    /// Describes a range of `memory` to a peer: one export for each allocation it spans, in order.
    ///
    /// `peer_process` is the peer's [`process_token`], or any other number if it is not known.
    /// Within one process even memory that cannot be shared is exported. Queued copies into the
    /// range complete before this returns. An error is counted and logged once; stage instead.
    pub fn export(
        &mut self,
        memory: &Registration,
        address: usize,
        len: usize,
        peer_process: u64,
    ) -> Result<Vec<Export>> {
        memory.check(address, len)?;
        let exports = self.export_pieces(memory, AddrRange::new(address, len), peer_process);
        let exports = exports.inspect_err(|error| self.note_fallback(error))?;
        for stream in &mut self.streams {
            if stream.will_write(AddrRange::new(address, len)) {
                stream.wait();
            }
        }
        Ok(exports)
    }

    fn export_pieces(
        &mut self,
        memory: &Registration,
        range: AddrRange,
        peer_process: u64,
    ) -> Result<Vec<Export>> {
        let gpu = memory.gpu_uuid().filter(|_| !memory.is_host());
        let gpu = gpu.ok_or(Error::Unsupported("host memory is not shared through the GPU"))?;
        let (iface, process) = (memory.iface(), self.ipc.process);
        let context = self.stream(memory.place())?.context().clone();
        context.with(|driver| {
            let (mut exports, mut next) = (Vec::new(), range.start);
            while next < range.end() {
                let mut allocation = driver.allocation(next)?;
                if !allocation.range.covers(AddrRange::new(next, 1)) {
                    return Err(Error::Unsupported("the driver does not report the allocation"));
                }
                let handle = if peer_process == process {
                    allocation.method = IpcMethod::Pointer;
                    [0; _]
                } else {
                    self.ipc.handle(driver, iface, &allocation)?
                };
                let end = range.end().min(allocation.range.end());
                let piece = AddrRange::new(next - allocation.range.start, end - next);
                exports.push(Export { iface, process, gpu, allocation, handle, piece });
                next = end;
            }
            Ok(exports)
        })
    }

    /// A new descriptor for one of our own exports that [has one](Export::has_descriptor).
    /// It keeps the memory alive, so close it once it is sent.
    pub fn descriptor(&mut self, export: &Export) -> Result<OwnedFd> {
        let descriptor = self.own_allocation(export).and_then(|(place, allocation)| {
            self.stream(place)?.context().with(|driver| driver.descriptor(&allocation))
        });
        descriptor.inspect_err(|error| self.note_fallback(error))
    }

    /// Finds the allocation of this process that `export` names, as the driver knows it now.
    fn own_allocation(&mut self, export: &Export) -> Result<(Place, Allocation)> {
        self.check_permitted()?;
        let base = export.allocation.range.start;
        let gone = Error::Malformed("no such allocation in this process");
        let memory = Registration::detect(base, 1)?;
        let memory = memory.filter(|_| export.process == self.ipc.process).ok_or(gone.clone())?;
        let actual =
            self.stream(memory.place())?.context().with(|driver| driver.allocation(base))?;
        if (actual.id, actual.range) != (export.allocation.id, export.allocation.range) {
            return Err(gone);
        }
        Ok((memory.place(), actual))
    }

    /// Makes a peer's export readable from the GPU of `near`, the memory it will be copied to.
    ///
    /// `peer` is the peer's instance id, never a pid or an address. Without a `descriptor`, the
    /// error [`NeedsDescriptor`](Error::NeedsDescriptor) asks for one. Any other error is counted
    /// and logged once; have the peer stage instead.
    pub fn import(
        &mut self,
        peer: u64,
        export: &Export,
        descriptor: Option<BorrowedFd>,
        near: Option<&Registration>,
    ) -> Result<Import> {
        self.try_import(peer, export, descriptor, near).inspect_err(|error| {
            if *error != Error::NeedsDescriptor {
                self.note_fallback(error);
            }
        })
    }

    fn try_import(
        &mut self,
        peer: u64,
        export: &Export,
        descriptor: Option<BorrowedFd>,
        near: Option<&Registration>,
    ) -> Result<Import> {
        self.check_permitted()?;
        let place = match near.filter(|memory| !memory.is_host()) {
            Some(memory) if memory.iface() == export.iface => memory.place(),
            Some(_) => return Err(Error::Unsupported("the two GPUs are of different makes")),
            None => place_of(export)?,
        };
        let (whole, mapping) = if export.process == self.ipc.process {
            (self.own_allocation(export)?.1.range, None)
        } else {
            let mapping = self.map(peer, export, descriptor, place)?;
            (mapping.mapped.range, Some(mapping))
        };
        if export.piece.end() > whole.len {
            return Err(Error::OutOfBounds);
        }
        let range = AddrRange::new(whole.start + export.piece.start, export.piece.len);
        Ok(Import { range, place, mapping })
    }

    fn map(
        &mut self,
        peer: u64,
        export: &Export,
        descriptor: Option<BorrowedFd>,
        place: Place,
    ) -> Result<Arc<Mapping>> {
        let context = self.stream(place)?.context().clone();
        let Allocation { id, range, method } = export.allocation;
        let key = Key { peer, allocation: id, place: context.place() };
        if let Some(mapping) = self.ipc.imports.get(&key) {
            return Ok(mapping);
        }
        // The peer has freed whatever it used to have at these addresses. Drivers refuse or hang
        // if that is still mapped, and it stays mapped until the copies from it have completed.
        let is_stale = |old: &Key, origin: AddrRange| {
            old.peer == peer && old.allocation != id && origin.overlaps(range)
        };
        if self.ipc.imports.retire(is_stale) {
            self.close_retired_now()?;
        }
        let open = || {
            let device = place.device;
            context
                .with(|driver| driver.open(method, &export.handle, descriptor, range.len, device))
        };
        let mapped = match open() {
            // Another of the peer's freed allocations may be in the way.
            Err(Error::Call { .. }) if self.ipc.imports.retire(|old, _| old.peer == peer) => {
                self.close_retired_now()?;
                open()?
            }
            other => other?,
        };
        self.counters.ipc_opens += 1;
        let mapping = Arc::new(Mapping { context, method, mapped });
        if self.ipc.imports.insert(key, range, mapping.clone()) {
            self.tidy();
        }
        Ok(mapping)
    }

    fn close_retired_now(&mut self) -> Result<()> {
        self.streams.iter_mut().for_each(CopyStream::wait);
        self.ipc.imports.close_retired().then_some(()).ok_or(Error::Busy)
    }

    /// Queues a copy of `len` bytes from `offset` in `import` to `address`, which lies in `into`,
    /// or in host memory if that is `None`. The import may be dropped at once. Memory of this
    /// process has been read by the time this returns.
    ///
    /// # Safety
    /// The destination stays valid until the id is reported.
    pub unsafe fn copy_from_peer(
        &mut self,
        import: &Import,
        offset: usize,
        into: Option<&Registration>,
        address: usize,
        len: usize,
        id: u64,
    ) -> Result<()> {
        if !AddrRange::new(0, import.range.len).covers(AddrRange::new(offset, len)) {
            return Err(Error::OutOfBounds);
        }
        into.map_or(Ok(()), |memory| memory.check(address, len))?;
        let transfer =
            Transfer { to: address, from: import.range.start + offset, len, is_upload: false };
        let stream = self.stream(import.place)?;
        // SAFETY: the caller vouches for the destination, and the copy stream keeps the source mapped.
        unsafe { stream.push(transfer, id, import.mapping.clone()) };
        // No mapping keeps memory of this process alive once its owner has withdrawn it.
        if import.mapping.is_none() {
            stream.wait();
        }
        self.unreported += 1;
        self.counters.count(Path::Ipc, len);
        Ok(())
    }

    /// Leaves an allocation that its owner has deregistered to [`Self::tidy`].
    pub fn forget_allocation(&mut self, peer: u64, allocation: u64) {
        self.ipc.imports.retire(|key, _| key.peer == peer && key.allocation == allocation);
    }

    /// Leaves everything of a peer that has closed or died to [`Self::tidy`].
    pub fn forget_peer(&mut self, peer: u64) {
        self.ipc.imports.retire(|key, _| key.peer == peer);
    }

    /// Unmaps what was forgotten or did not fit the cache, unless a copy still reads it or that
    /// would wait for a running kernel. True while anything at all is mapped.
    pub fn tidy(&mut self) -> bool {
        self.ipc.imports.close_retired();
        self.ipc.mappings() > 0
    }

    fn note_fallback(&mut self, reason: &Error) {
        self.counters.ipc_fallbacks += 1;
        if !self.ipc.logged.contains(reason) {
            log::warn!("staging GPU memory through the host, which is slower than IPC: {reason}");
            self.ipc.logged.push(reason.clone());
        }
    }
}

/// The exporter's GPU, by the ordinal that it has here.
fn place_of(export: &Export) -> Result<Place> {
    let uuids = driver::load(export.iface).map_err(Error::clone)?.uuids();
    let device = uuids.iter().position(|uuid| *uuid == export.gpu);
    let device = device.ok_or(Error::Unsupported("the peer's GPU is not visible here"))?;
    Ok(Place { iface: export.iface, device: device as u32, context: 0 })
}
