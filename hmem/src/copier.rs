//! An endpoint's copies between registered memory and the host.

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

use crate::config::Config;
use crate::counters::{Counters, Path};
use crate::driver::{self, Transfer};
use crate::error::{Error, Result};
use crate::ipc::{self, Export, Exporter, Import, Importer, Source};
use crate::kind::{Direction, Iface, Kind};
use crate::pinned::Pinned;
use crate::range::AddrRange;
use crate::registration::{GPU_CALLS_FORBIDDEN, Registration};
use crate::stream::{CopyStream, Route};
use crate::streams::Streams;

/// How far [`Copier::copy`] got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Copied {
    /// The bytes are in place, and the id will not be reported.
    Done,
    /// [`Copier::poll`] will report the id, once.
    Queued,
}

/// Makes one endpoint's copies, on streams of its own, from whichever thread holds it.
///
/// Copies on one device take effect, and are reported, in the order in which they were asked for.
/// Dropping the copier waits for those still queued and then closes its imports; it never waits
/// for a peer.
pub struct Copier {
    // Copy streams come first so that they drop first.
    streams: Streams,
    pub(crate) importer: Importer,
    exporter: Exporter,
    counters: Counters,
    unreported: usize,

    expects_more: bool,
    config: Config,
    /// The reasons for staging that have been logged.
    logged: Vec<Error>,
}

impl Copier {
    /// Touches no GPU, unless [`Config::early_setup`] is set and the thread has chosen one.
    pub fn new(config: &Config) -> Copier {
        let mut copier = Copier {
            streams: Streams::new(config),
            importer: Importer::new(config.ipc_cache_limit),
            exporter: Exporter::default(),
            counters: Counters::default(),
            unreported: 0,
            expects_more: false,
            config: config.clone(),
            logged: Vec::new(),
        };
        if config.early_setup {
            for place in driver::all().filter_map(|driver| driver.current_place()) {
                if let Err(error) = copier.streams.get(place) {
                    log::warn!("GPU set-up is put off until first use: {error}");
                }
            }
        }
        copier
    }

    /// From now on gdrcopy makes copies of any size, and all else that needs a GPU is an error.
    pub fn forbid_gpu_calls(&mut self) {
        self.streams.gpu_calls_permitted = false;
        GPU_CALLS_FORBIDDEN.store(true, Ordering::Relaxed);
    }

    /// Says whether more copies will follow the next ones, and returns what was said before. If so,
    /// those wait for a full batch, a flush, or a third of a millisecond.
    #[inline]
    pub fn expect_more(&mut self, more: bool) -> bool {
        std::mem::replace(&mut self.expects_more, more)
    }

    /// Whether copies may call the GPU library.
    pub fn may_call_gpu(&self) -> bool {
        self.streams.gpu_calls_permitted
    }

    /// Copies `len` bytes between `device`, which lies in `memory`, and `host`.
    ///
    /// After an error nothing is queued. A queued copy reports its own failure with its id.
    ///
    /// # Safety
    /// Both ranges stay valid, and `host` stays pinned if it is, until the copy is done or its
    /// id is reported.
    pub unsafe fn copy(
        &mut self,
        memory: &Registration,
        direction: Direction,
        device: usize,
        host: *mut u8,
        len: usize,
        id: u64,
    ) -> Result<Copied> {
        // SAFETY: the caller's promise.
        unsafe { self.dispatch(memory, direction, device, host, len, Some(id)) }
    }

    /// The same copy, waited for. `host` may be pageable. Other ids are left for `poll`.
    ///
    /// # Safety
    /// Both ranges are valid.
    pub unsafe fn copy_now(
        &mut self,
        memory: &Registration,
        direction: Direction,
        device: usize,
        host: *mut u8,
        len: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.dispatch(memory, direction, device, host, len, None) }.map(|_| ())
    }

    /// The one place that chooses between the CPU, gdrcopy, a copy call and a batch for the kernel.
    ///
    /// # Safety
    /// As for [`Self::copy`] with an `id`, and as for [`Self::copy_now`] without.
    unsafe fn dispatch(
        &mut self,
        memory: &Registration,
        direction: Direction,
        device: usize,
        host: *mut u8,
        len: usize,
        id: Option<u64>,
    ) -> Result<Copied> {
        if len == 0 {
            return Ok(Copied::Done);
        }
        memory.check(device, len)?;
        let (to, from, gdrcopy_limit) = match direction {
            Direction::ToDevice => (device, host as usize, self.config.gdrcopy_to_device_limit),
            Direction::FromDevice => (host as usize, device, self.config.gdrcopy_from_device_limit),
        };
        let is_upload = direction == Direction::ToDevice
            && memory.is_resident()
            && !self.streams.will_write(AddrRange::new(from, len));
        let transfer = Transfer { to, from, len, is_upload };

        if memory.is_host() {
            // SAFETY: the caller's promise, and the CPU may touch both ranges.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, len) };
            return Ok(Copied::Done);
        }
        if let Some(gdrcopy) = memory.gdrcopy()
            && (len <= gdrcopy_limit || !self.streams.gpu_calls_permitted)
            && !self.streams.conflict_with(&transfer)
        {
            // SAFETY: the caller's promise.
            unsafe { gdrcopy.copy(direction, device, host, len) }?;
            self.counters.count(Path::Gdrcopy, len);
            return Ok(Copied::Done);
        }
        let stream = self.streams.get(memory.place())?;
        let copied = if let Some(id) = id {
            let is_alone = stream.is_idle() && !self.expects_more;
            let route = match memory.kind() {
                Kind::VmmHost => Route::OwnCall,
                _ if is_alone => Route::Calls,
                _ => Route::Staging,
            };
            stream.hold(self.expects_more);
            // SAFETY: the caller's promise.
            unsafe { stream.push(transfer, route, id, None) };
            if is_alone {
                stream.flush();
            }
            self.unreported += 1;
            Copied::Queued
        } else {
            // SAFETY: the caller's promise.
            stream.copy_now(|driver, stream| unsafe { driver.copy(stream, &transfer) })?;
            Copied::Done
        };
        self.counters
            .count(if memory.iface() == Iface::Cuda { Path::Cuda } else { Path::Rocm }, len);
        Ok(copied)
    }

    /// Whether nothing is queued or waiting to be reported.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.unreported == 0
    }

    /// Starts the copies gathered since the last call, and reports those that have completed.
    pub fn poll(&mut self, done: impl FnMut(u64, Result<()>)) {
        self.report_after(CopyStream::advance, done);
    }

    /// Starts the copies gathered since the last call.
    pub fn flush(&mut self) {
        self.streams.iter_mut().for_each(CopyStream::release);
    }

    /// Waits for every queued copy, and reports them all.
    pub fn drain(&mut self, done: impl FnMut(u64, Result<()>)) {
        self.report_after(CopyStream::wait, done);
    }

    fn report_after(&mut self, step: fn(&mut CopyStream), mut done: impl FnMut(u64, Result<()>)) {
        for stream in self.streams.iter_mut() {
            step(stream);
            self.unreported -= stream.report(&mut done);
        }
    }

    /// Page-locks host memory, private or shared, for the GPU behind `near`.
    ///
    /// # Safety
    /// The range stays mapped until the result is dropped.
    pub unsafe fn pin(&mut self, near: &Registration, host: *mut u8, len: usize) -> Result<Pinned> {
        let context = self.streams.context(near.place())?;
        let range = AddrRange::new(host as usize, len);
        // SAFETY: the caller's promise.
        unsafe { Pinned::new(context, range) }
    }

    /// Each counter's name and value: `copies_` and `bytes_` for each of `gdrcopy`, `cuda`, `rocm`
    /// and `ipc`, and for the part of those that the `kernel` has made; `kernel_launches`;
    /// `kernel_revocations`; `copies_through_host`; `ipc_opens`; `ipc_fallbacks`; and, as they are
    /// now, `ipc_mappings` and `gpu_streams`.
    pub fn counters(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let now = [
            ("ipc_opens", self.importer.opens),
            ("ipc_mappings", self.importer.cache.count()),
            ("gpu_streams", self.streams.count()),
        ];
        let now = now.map(|(name, count)| (name, count as u64));
        self.counters.iter().chain(self.streams.kernel_counters()).chain(now)
    }
}

/// Copies straight from the GPU memory of a peer on this host.
impl Copier {
    /// Describes a range of `memory` to a peer: one export for each allocation it spans, in order.
    ///
    /// `peer_process` is the peer's [`process_token`](crate::process_token), or any other number
    /// if it is not known. Within one process even memory that cannot be shared is exported. Queued
    /// copies into the range complete before this returns. An error is counted and logged once;
    /// stage instead.
    pub fn export(
        &mut self,
        memory: &Registration,
        address: usize,
        len: usize,
        peer_process: u64,
    ) -> Result<Vec<Export>> {
        memory.check(address, len)?;
        let range = AddrRange::new(address, len);
        let exports = self.exporter.export(&mut self.streams, memory, range, peer_process);
        let exports = exports.inspect_err(|error| self.note_fallback(error))?;
        self.wait_for_writes(address, len);
        Ok(exports)
    }

    /// The id that [exports](Export::allocation) give the allocation under `address`, and its
    /// addresses. With those, a peer that has mapped it can [find](Self::find_import) a range.
    pub fn allocation(
        &mut self,
        memory: &Registration,
        address: usize,
    ) -> Result<(u64, Range<usize>)> {
        let context = self.streams.get(memory.place())?.context();
        let allocation = context.with(|driver| driver.allocation(address))?;
        Ok((allocation.id, allocation.range.start..allocation.range.end()))
    }

    /// Waits for the queued copies into a range that a peer is about to read.
    #[inline]
    pub fn wait_for_writes(&mut self, address: usize, len: usize) {
        if !self.is_idle() {
            self.streams.wait_for_writes(AddrRange::new(address, len));
        }
    }

    /// A new descriptor for one of our own exports that [has one](Export::has_descriptor).
    /// It keeps the memory alive, so close it once it is sent.
    pub fn descriptor(&mut self, export: &Export) -> Result<OwnedFd> {
        ipc::descriptor(&mut self.streams, export).inspect_err(|error| self.note_fallback(error))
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
        let import = self.importer.import(&mut self.streams, peer, export, descriptor, near);
        import.inspect_err(|error| {
            if *error != Error::NeedsDescriptor {
                self.note_fallback(error);
            }
        })
    }

    /// All of an allocation of `peer`, if an earlier [import](Self::import) has left it mapped for
    /// the GPU of `near`.
    pub fn find_import(
        &mut self,
        peer: u64,
        allocation: u64,
        near: &Registration,
    ) -> Option<Import> {
        self.importer.find(&mut self.streams, peer, allocation, near)
    }

    /// Queues a copy of `len` bytes from `offset` in `import` to `address`, which lies in `into`,
    /// or in host memory if that is `None`. It starts with the next poll or flush, and the import
    /// may be dropped at once. Memory of this process has been read by the time this returns.
    ///
    /// After an error nothing is queued; have the peer stage instead.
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
        let route = |is_local| match into {
            Some(memory) if memory.is_resident() && is_local => Route::WithinGpu,
            Some(memory) if memory.is_resident() => Route::BetweenGpus,
            _ => Route::Staging,
        };
        let stream = self.streams.get(import.place)?;
        let here = stream.context().place();
        // SAFETY: the caller vouches for the destination. The copy stream keeps a peer's memory
        // mapped, and memory of this process, which nothing keeps alive, is read at once.
        unsafe {
            match &import.source {
                Source::Peer(mapping) => {
                    stream.push(transfer, route(mapping.is_local), id, Some(mapping));
                }
                Source::Own(home) if home.place().device == here.device => {
                    stream.push(transfer, route(true), id, None);
                    stream.wait();
                }
                Source::Own(home) => {
                    let places = [here, home.place()];
                    let copied = stream
                        .copy_now(|driver, stream| driver.copy_between(stream, &transfer, places));
                    if let Err(error) = copied {
                        self.note_fallback(&error);
                        return Err(error);
                    }
                    stream.push(Transfer { len: 0, ..transfer }, Route::Calls, id, None);
                }
            }
        }
        self.unreported += 1;
        self.counters.count(Path::Ipc, len);
        Ok(())
    }

    /// Leaves an allocation that its owner has deregistered to [`Self::tidy`].
    pub fn forget_allocation(&mut self, peer: u64, allocation: u64) {
        self.importer.cache.retire(|key, _| key.peer == peer && key.allocation == allocation);
    }

    /// Leaves everything of a peer that has closed or died to [`Self::tidy`].
    pub fn forget_peer(&mut self, peer: u64) {
        self.importer.cache.retire(|key, _| key.peer == peer);
    }

    /// Unmaps what was forgotten or did not fit the cache, unless a copy still reads it or that
    /// would wait for a running kernel. True while anything at all is mapped.
    pub fn tidy(&mut self) -> bool {
        self.importer.cache.close_retired();
        self.importer.cache.count() > 0
    }

    fn note_fallback(&mut self, reason: &Error) {
        self.counters.ipc_fallbacks += 1;
        if !self.logged.contains(reason) {
            log::warn!("staging GPU memory through the host, which is slower than IPC: {reason}");
            self.logged.push(reason.clone());
        }
    }
}
