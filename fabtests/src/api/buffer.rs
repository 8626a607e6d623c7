//! The buffers that every case and benchmark uses, in any kind of memory.

use std::ffi::c_void;
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use libfabric_sys::*;
use weft_hmem::testing::Buffer as GpuBuffer;

use super::error::Result;
use super::handle::Handle;
use super::memory::Allocation;
use super::{Domain, Memory, Region, Window};

/// What a fresh buffer holds.
pub const POISON: u8 = 0xa5;

/// The poisoned bytes on each side of an allocation, which show an overrun.
const GUARD: usize = 64;

/// `len` bytes that differ with the seed and do not repeat, so that misplaced bytes show.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mut bytes = vec![0; len.next_multiple_of(8)];
    let mut state = seed.wrapping_add(1).wrapping_mul(ODD).rotate_left(23);
    for word in bytes.as_chunks_mut().0 {
        state = state.wrapping_add(ODD);
        let mixed = (state ^ state >> 31).wrapping_mul(ODD);
        *word = (mixed ^ mixed >> 32).to_le_bytes();
    }
    bytes.truncate(len);
    bytes
}

#[derive(Clone)]
struct Piece {
    region: Option<Region>,
    allocation: Arc<Allocation>,
    /// Whether to register it as system memory, whatever it is.
    is_mislabelled: bool,
    offset: usize,
    len: usize,
}

/// Bytes in one piece or several, which clones and slices share. The default has no piece.
#[derive(Clone, Default)]
pub struct Buffer {
    pieces: Vec<Piece>,
}

/// The flags of a registration, and a change to its attributes.
type Extras<'a> = (u64, &'a dyn Fn(&mut fi_mr_attr));

impl Domain {
    /// Registers `buffer` under a key that no other region of this process has.
    pub fn register(&self, buffer: &Buffer, access: u64) -> Result<Region> {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0x1000);
        self.register_as(buffer, access, NEXT_KEY.fetch_add(1, Ordering::Relaxed))
    }

    /// Registers `buffer`, asking for `key`. Host memory goes through the simplest call that fits.
    pub fn register_as(&self, buffer: &Buffer, access: u64, key: u64) -> Result<Region> {
        self.register_by(buffer, access, key, None)
    }

    /// The same through `fi_mr_regattr`, with `flags`. Pointers that `change` sets must be valid.
    pub fn register_changed(
        &self,
        buffer: &Buffer,
        (access, key, flags): (u64, u64, u64),
        change: impl Fn(&mut fi_mr_attr),
    ) -> Result<Region> {
        self.register_by(buffer, access, key, Some((flags, &change)))
    }

    fn register_by(
        &self,
        buffer: &Buffer,
        access: u64,
        key: u64,
        extras: Option<Extras>,
    ) -> Result<Region> {
        let (domain, fid, iov, none) =
            (self.handle.raw(), self.handle.fid(), buffer.iov(), null_mut());
        let (iface, device) = buffer.label();
        let mut attr = fi_mr_attr {
            mr_iov: iov.as_ptr(),
            iov_count: iov.len(),
            access,
            requested_key: key,
            iface,
            device,
            ..Default::default()
        };
        let flags = extras.map(|(flags, change)| {
            change(&mut attr);
            flags
        });
        // SAFETY: the region keeps the buffer alive.
        let handle = Handle::open("fi_mr_reg", (self.clone(), buffer.clone()), |out| unsafe {
            match iov[..] {
                _ if iface != FI_HMEM_SYSTEM || flags.is_some() => {
                    call!(domain, mr.regattr(fid, &attr, flags.unwrap_or(0), out))
                }
                [one] => call!(
                    domain,
                    mr.reg(fid, one.iov_base, one.iov_len, access, 0, key, 0, out, none)
                ),
                _ => call!(
                    domain,
                    mr.regv(fid, iov.as_ptr(), iov.len(), access, 0, key, 0, out, none)
                ),
            }
        })?;
        let by_address = self.info.domain().mr_mode & FI_MR_VIRT_ADDR != 0;
        let addr = if by_address { buffer.address() as u64 } else { 0 };
        // SAFETY: the region is open.
        let key = unsafe { (*handle.raw()).key };
        Ok(Region { handle, window: Window { addr, len: buffer.len(), key } })
    }

    /// Allocates `len` poisoned bytes, and registers them if the domain's modes call for it.
    pub fn buffer(&self, memory: Memory, len: usize) -> Result<Buffer> {
        let allocation = Arc::new(Allocation::new(memory, GUARD + len + GUARD, POISON));
        let piece = Piece { region: None, allocation, is_mislabelled: false, offset: GUARD, len };
        let needed = if memory.is_host() { FI_MR_LOCAL } else { FI_MR_LOCAL | FI_MR_HMEM };
        // A provider that wants pages to stay can do more with a registration, even if it needs none.
        let needed = if len > 4096 && memory.is_host() { needed | FI_MR_ALLOCATED } else { needed };
        let mut region = None;
        if self.info.domain().mr_mode & needed != 0 {
            // A byte more, because not every provider registers an empty range.
            let range = Buffer { pieces: vec![Piece { len: len + 1, ..piece.clone() }] };
            region = Some(self.register(&range, FI_SEND | FI_RECV | FI_READ | FI_WRITE)?);
        }
        Ok(Buffer { pieces: vec![Piece { region, ..piece }] })
    }
}

impl FromIterator<Buffer> for Buffer {
    fn from_iter<T: IntoIterator<Item = Buffer>>(parts: T) -> Buffer {
        Buffer { pieces: parts.into_iter().flat_map(|part| part.pieces).collect() }
    }
}

impl Buffer {
    /// In bytes.
    pub fn len(&self) -> usize {
        self.pieces.iter().map(|piece| piece.len).sum()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where it starts.
    pub fn address(&self) -> usize {
        self.iov().first().map_or(0, |piece| piece.iov_base.addr())
    }

    /// `len` bytes from `offset`.
    #[track_caller]
    pub fn slice(&self, mut offset: usize, mut len: usize) -> Buffer {
        assert!(offset + len <= self.len(), "{len} bytes at {offset} lie outside the buffer");
        let mut pieces = Vec::new();
        for piece in &self.pieces {
            let skipped = offset.min(piece.len);
            let taken = len.min(piece.len - skipped);
            (offset, len) = (offset - skipped, len - taken);
            if taken > 0 {
                pieces.push(Piece { offset: piece.offset + skipped, len: taken, ..piece.clone() });
            }
        }
        Buffer { pieces }
    }

    /// The same bytes, to be registered as system memory whatever they are.
    pub fn labelled_as_system(mut self) -> Buffer {
        self.pieces.iter_mut().for_each(|piece| piece.is_mislabelled = true);
        self
    }

    /// Overwrites all of it.
    pub fn store(&self, mut bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len());
        for piece in &self.pieces {
            piece.allocation.write(piece.offset, bytes.split_off(..piece.len).unwrap());
        }
    }

    /// Overwrites it with the pattern of `seed`.
    pub fn fill(&self, seed: u64) {
        self.store(&pattern(seed, self.len()));
    }

    /// Overwrites it with [`POISON`].
    pub fn poison(&self) {
        self.store(&vec![POISON; self.len()]);
    }

    /// A copy of its bytes.
    pub fn load(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len()];
        let mut rest = &mut bytes[..];
        for piece in &self.pieces {
            piece.allocation.read(piece.offset, rest.split_off_mut(..piece.len).unwrap());
        }
        bytes
    }

    /// Fails unless it holds the pattern of `seed`.
    #[track_caller]
    pub fn check(&self, seed: u64) {
        self.check_bytes(&pattern(seed, self.len()));
    }

    /// Fails unless nothing has written to it.
    #[track_caller]
    pub fn check_untouched(&self) {
        self.check_bytes(&[]);
    }

    /// Fails unless it starts with `expected`, and the rest and its surroundings are untouched.
    #[track_caller]
    pub fn check_bytes(&self, expected: &[u8]) {
        let found = self.load();
        let (head, tail) = found.split_at(expected.len());
        if head != expected || tail != vec![POISON; tail.len()] {
            let wanted = |at: usize| expected.get(at).copied().unwrap_or(POISON);
            let wrong: Vec<_> = (0..found.len()).filter(|&at| found[at] != wanted(at)).collect();
            let (count, len, at) = (wrong.len(), found.len(), wrong[0]);
            panic!(
                "{count} of {len} bytes are wrong; byte {at} is {:#04x}, not {:#04x}",
                found[at],
                wanted(at)
            );
        }
        for Piece { allocation, .. } in &self.pieces {
            for offset in [0, allocation.len() - GUARD] {
                let mut guard = [0; GUARD];
                allocation.read(offset, &mut guard);
                assert!(guard == [POISON; GUARD], "bytes outside the buffer were written");
            }
        }
    }

    /// Runs `meanwhile` beside a kernel that spins until its last byte, in CUDA memory, is written.
    /// One that `fills_gpu` leaves no room for another kernel.
    pub fn awaited_by_kernel(&self, fills_gpu: bool, meanwhile: impl FnMut()) {
        let Piece { allocation, offset, len, .. } = self.pieces.last().unwrap();
        let Allocation::Gpu { buffer, .. } = &**allocation else { panic!("it is host memory") };
        let spin = if fills_gpu { GpuBuffer::spin_everywhere } else { GpuBuffer::spin };
        spin(buffer, offset + len - 1, POISON, meanwhile).unwrap();
    }

    /// Its first 8 bytes, which must be aligned and in host memory.
    pub fn word(&self) -> &AtomicU64 {
        let Piece { allocation, offset, len, .. } = &self.pieces[0];
        let start = with_exposed_provenance_mut::<u64>(allocation.address() + offset);
        assert!(allocation.label().0 == FI_HMEM_SYSTEM && *len >= 8 && start.is_aligned());
        // SAFETY: just checked, and the buffer keeps the allocation alive.
        unsafe { AtomicU64::from_ptr(start) }
    }

    pub(super) fn pieces(&self) -> usize {
        self.pieces.len()
    }

    pub(super) fn iov(&self) -> Vec<iovec> {
        let start =
            |piece: &Piece| with_exposed_provenance_mut(piece.allocation.address() + piece.offset);
        self.pieces
            .iter()
            .map(|piece| iovec { iov_base: start(piece), iov_len: piece.len })
            .collect()
    }

    pub(super) fn descriptors(&self) -> Vec<*mut c_void> {
        self.pieces
            .iter()
            .map(|piece| piece.region.as_ref().map_or(null_mut(), Region::descriptor))
            .collect()
    }

    /// The `iface` and `device` to register it with.
    pub(super) fn label(&self) -> (fi_hmem_iface, u64) {
        let labelled = self.pieces.first().filter(|piece| !piece.is_mislabelled);
        labelled.map_or((FI_HMEM_SYSTEM, 0), |piece| piece.allocation.label())
    }
}
