//! The calls that differ between GPU vendors. Everything built from them exists once, above.

use std::cell::OnceCell;
use std::ffi::CStr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread::JoinHandle;

use crate::error::{Error, Result};
use crate::kind::{GpuUuid, Iface, Kind};
use crate::range::AddrRange;

/// Where calls about some memory are made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub iface: Iface,
    pub device: u32,
    /// The CUDA context or HIP runtime that owns the memory, or 0 if any on the device will do.
    pub context: usize,
}

/// What a driver knows about an address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Class {
    pub kind: Kind,
    pub place: Place,
    /// Whether the CPU should simply load and store.
    pub is_host: bool,
}

/// How another process can map an allocation. The values are part of an export.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IpcMethod {
    /// It cannot; only this process can use it, by its address.
    Pointer = 0,
    /// By a handle.
    Legacy = 1,
    /// By the allocation's descriptor.
    Vmm = 2,
    /// By the pool's descriptor and a handle.
    Pool = 3,
}

/// One allocation of this process.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allocation {
    /// Never reused within the process, unlike the address.
    pub id: u64,
    pub range: AddrRange,
    pub method: IpcMethod,
}

/// The opaque bytes that name an allocation to another process.
pub(crate) type Handle = [u8; 64];

/// Memory that a driver mapped or allocated, with what it needs to undo that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mapped {
    pub range: AddrRange,
    /// The CUDA pool that the memory is from, or 0.
    pub pool: usize,
}

impl Mapped {
    pub fn new(start: usize, len: usize) -> Mapped {
        Mapped { range: AddrRange::new(start, len), pool: 0 }
    }
}

/// A live stream: only a driver makes one, and destroying it consumes it.
#[derive(Debug)]
pub(crate) struct Stream {
    pub raw: usize,
    /// Made for CUDA's first one-byte upload, if it can be.
    pub byte_table: OnceCell<Option<ByteTable>>,
}

/// Two mappings of one table of every byte value: one that is open to the CPU, and one that is not.
#[derive(Debug)]
pub(crate) struct ByteTable {
    pub open: AddrRange,
    pub closed: AddrRange,
}

impl Stream {
    pub fn new(raw: usize) -> Stream {
        Stream { raw, byte_table: OnceCell::new() }
    }
}

/// A live event, on the same terms as a [`Stream`].
#[derive(Debug)]
pub(crate) struct Event(pub usize);

/// The most copies that [`Driver::copy_batch`] takes.
pub(crate) const BATCH_LIMIT: usize = 64;

/// One copy.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transfer {
    pub to: usize,
    pub from: usize,
    pub len: usize,
    /// From host memory that no queued copy writes, into a GPU's own memory. A driver may read
    /// the source at once.
    pub is_upload: bool,
}

impl Transfer {
    pub fn written(&self) -> AddrRange {
        AddrRange::new(self.to, self.len)
    }

    pub fn read(&self) -> AddrRange {
        AddrRange::new(self.from, self.len)
    }

    /// Whether one of the two reads what the other writes.
    pub fn reads_or_is_read(&self, other: &Transfer) -> bool {
        self.written().overlaps(other.read()) || self.read().overlaps(other.written())
    }

    /// Whether it matters which of the two runs first.
    pub fn conflicts_with(&self, other: &Transfer) -> bool {
        self.written().overlaps(other.written()) || self.reads_or_is_read(other)
    }
}

pub(crate) const NO_DESCRIPTOR: Error = Error::Unsupported("this memory has no descriptor");
const NO_SIGNALS: Error = Error::Unsupported("streams cannot signal the host");

/// The PCI address that a driver has written into `text`, as Linux spells it.
pub(crate) fn pci_address_from(text: &[u8]) -> String {
    CStr::from_bytes_until_nul(text).unwrap_or_default().to_string_lossy().to_lowercase()
}

/// A GPU library. The methods below `leave` act on the place that the thread has entered.
pub(crate) trait Driver: Sync {
    /// Runs `calls` once, where they cannot disturb the caller's last error.
    fn isolate(&self, calls: &mut dyn FnMut()) {
        calls();
    }
    fn version(&self) -> String;
    /// The visible devices, by ordinal.
    fn uuids(&self) -> &[GpuUuid];
    fn pci_address(&self, device: u32) -> Result<String>;
    /// What memory starts at `range`; `None` if it is not this library's. Makes no context.
    fn classify(&self, range: AddrRange) -> Result<Option<Class>>;
    /// The place that the calling thread has chosen, if any.
    fn current_place(&self) -> Option<Place>;
    /// Resolves `place` to a context, and says whether that must be [released](Driver::release).
    fn retain(&self, place: Place) -> Result<(Place, bool)>;
    fn release(&self, place: Place) -> Result<()>;
    /// Makes `place` current, and returns what [`leave`](Driver::leave) needs to undo that.
    fn enter(&self, place: Place) -> Result<usize>;
    fn leave(&self, previous: usize) -> Result<()>;

    /// A stream that never waits for the application's work.
    fn create_stream(&self) -> Result<Stream>;
    fn destroy_stream(&self, stream: Stream) -> Result<()>;
    fn synchronize(&self, stream: &Stream) -> Result<()>;
    /// Whether the stream's work goes into a graph.
    fn is_capturing(&self, stream: &Stream) -> Result<bool>;
    /// True if all the work on the stream is known to be done. Asking gives the GPU nothing to do.
    fn is_drained(&self, _stream: &Stream) -> Result<bool> {
        Ok(false)
    }
    fn create_event(&self) -> Result<Event>;
    fn destroy_event(&self, event: Event) -> Result<()>;
    fn record(&self, event: &Event, stream: &Stream) -> Result<()>;
    fn query(&self, event: &Event) -> Result<bool>;

    /// Sets up what [`is_busy`](Driver::is_busy) needs, which is safest done early.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }
    /// Whether any stream has work, the application's too. The answer may leave a thread in
    /// `probe`, which the next call needs and which must be joined before the place is released.
    fn is_busy(&self, _probe: &mut Option<JoinHandle<()>>) -> Result<bool> {
        Err(Error::Unsupported("the library cannot tell whether a GPU is idle"))
    }

    /// Host memory that the GPU can write, as [`signal`](Driver::signal) does.
    fn allocate_host(&self, _len: usize) -> Result<Mapped> {
        Err(NO_SIGNALS)
    }
    /// # Safety
    /// No stream has yet to use the memory.
    unsafe fn free_host(&self, _memory: Mapped) -> Result<()> {
        Err(NO_SIGNALS)
    }
    /// Queues a store of `value` to `word`, behind the effects of all that is queued.
    ///
    /// # Safety
    /// The word lives until the stream has passed this point.
    unsafe fn signal(&self, _stream: &Stream, _word: usize, _value: u32) -> Result<()> {
        Err(NO_SIGNALS)
    }

    /// Queues one copy.
    ///
    /// # Safety
    /// Both ranges stay valid until the stream has passed the copy.
    unsafe fn copy(&self, stream: &Stream, transfer: &Transfer) -> Result<()>;
    /// Queues one copy from another GPU of this process. The places are the target's and the source's.
    ///
    /// # Safety
    /// As for [`copy`](Driver::copy).
    unsafe fn copy_between(
        &self,
        stream: &Stream,
        transfer: &Transfer,
        _: [Place; 2],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(stream, transfer) }
    }
    /// Queues copies that do not conflict, in one call. After `false`, queue each by itself.
    ///
    /// # Safety
    /// As for [`copy`](Driver::copy).
    unsafe fn copy_batch(&self, _stream: &Stream, _transfers: &[Transfer]) -> bool {
        false
    }
    /// # Safety
    /// `host` stays mapped until it is unpinned.
    unsafe fn pin(&self, host: AddrRange) -> Result<()>;
    fn unpin(&self, host: AddrRange) -> Result<()>;

    /// The allocation under `address`.
    fn allocation(&self, address: usize) -> Result<Allocation>;
    fn handle(&self, allocation: &Allocation) -> Result<Handle>;
    fn descriptor(&self, _allocation: &Allocation) -> Result<OwnedFd> {
        Err(NO_DESCRIPTOR)
    }
    /// A new dma-buf for whole host pages of GPU memory.
    fn dma_buf(&self, pages: AddrRange) -> Result<OwnedFd>;
    /// Maps another process's allocation. The result has the true length, whatever `len` claims.
    fn open(
        &self,
        method: IpcMethod,
        handle: &Handle,
        descriptor: Option<BorrowedFd>,
        len: usize,
        device: u32,
    ) -> Result<Mapped>;
    /// # Safety
    /// `mapped` came from [`open`](Driver::open) by this method, and nothing uses it any more.
    unsafe fn close(&self, method: IpcMethod, mapped: Mapped) -> Result<()>;
}

impl dyn Driver + '_ {
    /// [`Driver::isolate`] for calls that have a result.
    pub fn isolated<T>(&self, calls: impl FnOnce() -> T) -> T {
        let (mut calls, mut result) = (Some(calls), None);
        self.isolate(&mut || result = calls.take().map(|calls| calls()));
        result.expect("the calls have run")
    }
}
