//! The bytes that describe one piece of a GPU buffer to a peer on the same host.

use std::sync::LazyLock;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::driver::{Allocation, Handle, IpcMethod};
use crate::error::{Error, Result};
use crate::kind::{GpuUuid, Iface};
use crate::range::AddrRange;

const VERSION: u8 = 1;

#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable)]
struct Wire {
    version: u8,
    iface: u8,
    method: u8,
    reserved: [u8; 5],
    process: U64,
    allocation: U64,
    base: U64,
    size: U64,
    offset: U64,
    len: U64,
    gpu: GpuUuid,
    handle: Handle,
}

/// A random name for this process. Unlike a pid, it is unique across containers.
pub fn process_token() -> u64 {
    // Without entropy, the address of a static is the best that is left.
    static SEED: LazyLock<u64> =
        LazyLock::new(|| getrandom::u64().unwrap_or(&raw const SEED as u64));
    // A forked child keeps the seed.
    *SEED ^ u64::from(std::process::id())
}

/// The part of a buffer that lies in one allocation, in a form that a peer can import.
#[derive(Clone, Debug)]
pub struct Export {
    pub(super) iface: Iface,
    pub(super) process: u64,
    pub(super) gpu: GpuUuid,
    /// With the exporter's addresses.
    pub(super) allocation: Allocation,
    pub(super) handle: Handle,
    /// The exported bytes, counted from the start of the allocation.
    pub(super) piece: AddrRange,
}

impl Export {
    /// The length of the encoded form.
    pub const LEN: usize = size_of::<Wire>();

    /// The encoded form.
    pub fn to_bytes(&self) -> [u8; Export::LEN] {
        let number = |value: usize| U64::new(value as u64);
        zerocopy::transmute!(Wire {
            version: VERSION,
            iface: self.iface as u8,
            method: self.allocation.method as u8,
            reserved: [0; 5],
            process: self.process.into(),
            allocation: self.allocation.id.into(),
            base: number(self.allocation.range.start),
            size: number(self.allocation.range.len),
            offset: number(self.piece.start),
            len: number(self.piece.len),
            gpu: self.gpu,
            handle: self.handle,
        })
    }

    /// Decodes what a peer sent. Importing checks the range again, against the real mapping.
    pub fn from_bytes(bytes: &[u8]) -> Result<Export> {
        let wire = Wire::read_from_bytes(bytes).map_err(|_| Error::Malformed("wrong length"))?;
        if wire.version != VERSION {
            return Err(Error::Malformed("another version"));
        }
        let iface = [Iface::Cuda, Iface::Rocr].into_iter().find(|&iface| iface as u8 == wire.iface);
        let methods = [IpcMethod::Pointer, IpcMethod::Legacy, IpcMethod::Vmm, IpcMethod::Pool];
        let method = methods.into_iter().find(|&method| method as u8 == wire.method);
        let range = |start: U64, len: U64| {
            let (start, len) = (usize::try_from(start.get()).ok()?, len.get().try_into().ok()?);
            start.checked_add(len).map(|_| AddrRange::new(start, len))
        };
        let (whole, piece) = range(wire.base, wire.size)
            .zip(range(wire.offset, wire.len))
            .filter(|(whole, piece)| piece.len > 0 && piece.end() <= whole.len)
            .ok_or(Error::Malformed("a range outside its allocation"))?;
        let method = method.ok_or(Error::Malformed("an unknown method"))?;
        Ok(Export {
            iface: iface.ok_or(Error::Malformed("an unknown GPU library"))?,
            process: wire.process.get(),
            gpu: wire.gpu,
            allocation: Allocation { id: wire.allocation.get(), range: whole, method },
            handle: wire.handle,
            piece,
        })
    }

    /// How many bytes of the buffer this covers; never 0.
    pub fn size(&self) -> usize {
        self.piece.len
    }

    /// The id of the allocation, which its process never reuses.
    pub fn allocation(&self) -> u64 {
        self.allocation.id
    }

    /// Whether it claims to be of this very process, whose memory is then read by address.
    pub fn is_own(&self) -> bool {
        self.process == process_token()
    }

    /// The GPU that holds the memory.
    pub fn gpu_uuid(&self) -> GpuUuid {
        self.gpu
    }

    /// Whether a peer that does not have the allocation mapped needs its
    /// [descriptor](crate::Copier::descriptor).
    pub fn has_descriptor(&self) -> bool {
        matches!(self.allocation.method, IpcMethod::Vmm | IpcMethod::Pool)
    }
}
