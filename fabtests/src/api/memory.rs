//! Kinds of memory, and allocations of each.

use std::alloc::{self, Layout};
use std::fmt;
use std::ptr::with_exposed_provenance_mut;
use std::str::FromStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use libfabric_sys::*;
use serde::{Deserialize, Serialize};
use weft_hmem::Iface;
use weft_hmem::testing::{self, BufferKind, Gpu};

/// The GPU that buffers go on. `CUDA_VISIBLE_DEVICES` and `HIP_VISIBLE_DEVICES` say which that is.
const DEVICE: u32 = 0;

/// Counts through the GPUs, once buffers are [spread](Memory::spread_from) over them.
static NEXT_DEVICE: OnceLock<AtomicU32> = OnceLock::new();

/// Where a buffer lives: `host`, `cuda`, `rocm`, or a way to allocate such as `cuda-managed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Memory(Option<(Iface, BufferKind)>);

impl Memory {
    /// Ordinary memory.
    pub const HOST: Memory = Memory(None);

    /// Every kind, whether or not this machine has it.
    pub fn all() -> impl Iterator<Item = Memory> {
        let kinds =
            |iface| BufferKind::all(iface).iter().map(move |&kind| Memory(Some((iface, kind))));
        [Memory::HOST].into_iter().chain([Iface::Cuda, Iface::Rocr].into_iter().flat_map(kinds))
    }

    /// Whether this is ordinary memory.
    pub fn is_host(self) -> bool {
        self == Memory::HOST
    }

    /// Its GPU, if it has one that opens. Hold this between buffers: a context is slow to start.
    pub fn gpu(self) -> Option<Gpu> {
        Gpu::open(self.0?.0, DEVICE).ok()
    }

    /// Has this process's buffers go on every GPU in turn, beginning with number `first`. Returns
    /// those that open, to be held.
    pub fn spread_from(self, first: usize) -> Vec<Gpu> {
        NEXT_DEVICE.get_or_init(|| AtomicU32::new(first as u32));
        (0..).map_while(|device| Gpu::open(self.0?.0, device).ok()).collect()
    }

    /// Checks that this machine can allocate it.
    pub fn probe(self) -> weft_hmem::Result<()> {
        self.0.map_or(Ok(()), |(iface, kind)| Gpu::open(iface, DEVICE)?.allocate(kind, 1).map(drop))
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some((iface, kind)) = self.0 else { return f.write_str("host") };
        f.write_str(if iface == Iface::Cuda { "cuda" } else { "rocm" })?;
        if kind == BufferKind::Device { Ok(()) } else { write!(f, "-{}", kind.name()) }
    }
}

impl FromStr for Memory {
    type Err = String;

    fn from_str(name: &str) -> Result<Memory, String> {
        let found = Memory::all().find(|memory| memory.to_string() == name);
        found.ok_or_else(|| {
            format!(
                "the kinds are {}",
                Memory::all().map(String::from).collect::<Vec<_>>().join(", ")
            )
        })
    }
}

impl From<Memory> for String {
    fn from(memory: Memory) -> String {
        memory.to_string()
    }
}

impl TryFrom<String> for Memory {
    type Error = String;

    fn try_from(name: String) -> Result<Memory, String> {
        name.parse()
    }
}

/// Bytes that a provider may be writing, so no reference to them is ever made.
pub(super) enum Allocation {
    Host { address: usize, layout: Layout },
    Gpu { iface: Iface, device: u32, buffer: testing::Buffer },
}

impl Allocation {
    /// `len` bytes, at least one, all equal to `fill`.
    pub fn new(memory: Memory, len: usize, fill: u8) -> Allocation {
        assert!(len > 0);
        if let Memory(Some((iface, kind))) = memory {
            let turn =
                NEXT_DEVICE.get().map_or(DEVICE, |next| next.fetch_add(1, Ordering::Relaxed));
            let device = turn % Gpu::count(iface).unwrap();
            let buffer = Gpu::open(iface, device).and_then(|gpu| gpu.allocate(kind, len)).unwrap();
            buffer.write(0, &vec![fill; len]).unwrap();
            return Allocation::Gpu { iface, device, buffer };
        }
        let layout = Layout::from_size_align(len, 64).unwrap();
        // SAFETY: the layout is not empty.
        let start = unsafe { alloc::alloc(layout) };
        assert!(!start.is_null(), "no memory for a buffer of {len} bytes");
        // SAFETY: these bytes have just been allocated.
        unsafe { start.write_bytes(fill, len) };
        Allocation::Host { address: start.expose_provenance(), layout }
    }

    pub fn address(&self) -> usize {
        match self {
            Allocation::Host { address, .. } => *address,
            Allocation::Gpu { buffer, .. } => buffer.address(),
        }
    }

    pub fn len(&self) -> usize {
        match self {
            Allocation::Host { layout, .. } => layout.size(),
            Allocation::Gpu { buffer, .. } => buffer.size(),
        }
    }

    /// The `iface` and `device` to register it with.
    pub fn label(&self) -> (fi_hmem_iface, u64) {
        match self {
            Allocation::Host { .. } => (FI_HMEM_SYSTEM, 0),
            &Allocation::Gpu { iface: Iface::Cuda, device, .. } => (FI_HMEM_CUDA, device.into()),
            &Allocation::Gpu { device, .. } => (FI_HMEM_ROCR, device.into()),
        }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let start = self.locate(offset, bytes.len());
        match self {
            // SAFETY: `locate` checked the range.
            Allocation::Host { .. } => unsafe { start.copy_from(bytes.as_ptr(), bytes.len()) },
            Allocation::Gpu { buffer, .. } => buffer.write(offset, bytes).unwrap(),
        }
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        let start = self.locate(offset, bytes.len());
        match self {
            // SAFETY: `locate` checked the range.
            Allocation::Host { .. } => unsafe { start.copy_to(bytes.as_mut_ptr(), bytes.len()) },
            Allocation::Gpu { buffer, .. } => {
                bytes.copy_from_slice(&buffer.read(offset, bytes.len()).unwrap())
            }
        }
    }

    fn locate(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len() && len <= self.len() - offset);
        with_exposed_provenance_mut(self.address() + offset)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Allocation::Host { address, layout } = *self {
            // SAFETY: `new` allocated it with this layout.
            unsafe { alloc::dealloc(with_exposed_provenance_mut(address), layout) }
        }
    }
}
