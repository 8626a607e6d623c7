//! The memory that an operation reads or fills. Only here are its addresses dereferenced.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::{ptr, slice};

use smallvec::SmallVec;
use weft_hmem::{Copied, Copier, Direction, Registration};

/// A run of memory of one kind.
#[derive(Clone, Debug)]
pub struct Piece {
    /// Where it starts.
    pub address: usize,
    /// Its length in bytes.
    pub len: usize,
    /// Its registration, if the CPU may not simply copy it.
    pub device: Option<Arc<Registration>>,
}

/// Memory on loan to an operation: one or more pieces, read as a single run of bytes.
#[derive(Debug)]
pub struct Buffer(Layout);

#[derive(Debug)]
enum Layout {
    Host { address: usize, len: usize },
    Pieces(Box<[Piece]>),
    Owned(Box<[u8]>),
}

impl Default for Buffer {
    fn default() -> Self {
        Self::empty_at(0)
    }
}

impl From<Vec<u8>> for Buffer {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Layout::Owned(bytes.into()))
    }
}

impl Buffer {
    /// One run of host memory.
    ///
    /// # Safety
    ///
    /// The memory must stay valid until the operation completes, or the region or endpoint
    /// closes. Until then the caller must not write to it, nor read it if it is being filled.
    #[inline]
    pub unsafe fn host(address: *const u8, len: usize) -> Self {
        Self(Layout::Host { address: address.expose_provenance(), len })
    }

    /// Several runs of any kind, whose lengths add up without overflow.
    ///
    /// # Safety
    ///
    /// As for [`Self::host`], and each piece's registration must describe it.
    pub unsafe fn from_pieces(pieces: impl IntoIterator<Item = Piece>) -> Self {
        let pieces: SmallVec<[Piece; 4]> = pieces.into_iter().filter(|p| p.len > 0).collect();
        match pieces[..] {
            [] => Self::default(),
            [Piece { address, len, device: None }] => Self(Layout::Host { address, len }),
            _ => Self(Layout::Pieces(pieces.into_boxed_slice())),
        }
    }

    /// No bytes, but a place for a completion to name.
    pub(crate) fn empty_at(address: usize) -> Self {
        Self(Layout::Host { address, len: 0 })
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Layout::Host { len, .. } => *len,
            Layout::Pieces(pieces) => pieces.iter().map(|piece| piece.len).sum(),
            Layout::Owned(bytes) => bytes.len(),
        }
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the CPU may copy all of it.
    #[inline]
    pub fn is_host(&self) -> bool {
        !matches!(&self.0, Layout::Pieces(pieces) if pieces.iter().any(|p| p.device.is_some()))
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(&self) -> usize {
        match &self.0 {
            Layout::Host { address, .. } => *address,
            _ => self.piece_at(0).map_or(0, |piece| piece.address),
        }
    }

    /// The rest of the piece that holds byte `offset`.
    pub fn piece_at(&self, mut offset: usize) -> Option<Piece> {
        let rest = |address: usize, len: usize, device: &Option<_>, offset: usize| {
            let len = len.checked_sub(offset).filter(|&len| len > 0)?;
            Some(Piece { address: address + offset, len, device: device.clone() })
        };
        match &self.0 {
            Layout::Host { address, len } => rest(*address, *len, &None, offset),
            Layout::Owned(bytes) => {
                rest(bytes.as_ptr().expose_provenance(), bytes.len(), &None, offset)
            }
            Layout::Pieces(pieces) => pieces.iter().find_map(|piece| {
                let found = rest(piece.address, piece.len, &piece.device, offset);
                offset = offset.saturating_sub(piece.len);
                found
            }),
        }
    }

    /// The pieces of `len` bytes from `offset`, or of as many as there are.
    pub fn pieces(&self, mut offset: usize, mut len: usize) -> impl Iterator<Item = Piece> {
        std::iter::from_fn(move || {
            let mut piece = self.piece_at(offset).filter(|_| len > 0)?;
            piece.len = piece.len.min(len);
            offset += piece.len;
            len -= piece.len;
            Some(piece)
        })
    }

    /// Parts of borrowed buffers, on loan for as long as those are.
    pub(crate) fn join<'a>(parts: impl Iterator<Item = (&'a Self, usize, usize)>) -> Self {
        let borrowed = parts.filter(|(buffer, ..)| !matches!(buffer.0, Layout::Owned(_)));
        let pieces = borrowed.flat_map(|(buffer, offset, len)| buffer.pieces(offset, len));
        // SAFETY: the lender's promise covers every part. A multi-receive buffer is released
        // only after its parts, and closing a region takes its parts back.
        unsafe { Self::from_pieces(pieces) }
    }

    /// All of it, if it is one run of host memory.
    #[inline]
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match &self.0 {
            Layout::Host { len: 0, .. } => Some(&[]),
            Layout::Host { address, len } => {
                // SAFETY: the lender promised that the memory is valid and unchanging.
                Some(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(*address), *len) })
            }
            Layout::Owned(bytes) => Some(bytes),
            Layout::Pieces(_) => None,
        }
    }

    /// Up to `len` bytes from `offset`, if that byte is in host memory.
    pub fn bytes_at(&self, offset: usize, len: usize) -> Option<&[u8]> {
        let piece = self.piece_at(offset).filter(|piece| piece.device.is_none())?;
        let start = ptr::with_exposed_provenance(piece.address);
        // SAFETY: the piece is host memory within what the lender promised.
        Some(unsafe { slice::from_raw_parts(start, piece.len.min(len)) })
    }

    /// Up to `len` bytes from `offset` to be filled, if that byte is in host memory.
    pub(crate) fn bytes_at_mut(&mut self, offset: usize, len: usize) -> Option<&mut [u8]> {
        let piece = self.piece_at(offset).filter(|piece| piece.device.is_none())?;
        let len = piece.len.min(len);
        Some(match &mut self.0 {
            Layout::Owned(bytes) => &mut bytes[offset..][..len],
            // SAFETY: the piece is host memory that the lender has left to us alone.
            _ => unsafe {
                slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(piece.address), len)
            },
        })
    }

    /// Copies in a whole message, if this is one run of host memory with room for it.
    #[inline]
    pub(crate) fn try_fill(&self, bytes: &[u8]) -> bool {
        let Layout::Host { address, len } = self.0 else { return false };
        if bytes.len() <= len {
            // SAFETY: the lender has left this much host memory to us alone.
            unsafe { copy_bytes(bytes, ptr::with_exposed_provenance_mut(address)) };
        }
        bytes.len() <= len
    }

    /// Copies between `host` and the bytes from `offset`, and waits until that is done.
    pub(crate) fn copy_now(
        &self,
        copier: &mut Copier,
        direction: Direction,
        offset: usize,
        mut host: &mut [u8],
    ) -> Result<(), weft_hmem::Error> {
        for Piece { address, len, device } in self.pieces(offset, host.len()) {
            let part;
            (part, host) = host.split_at_mut(len);
            let (ours, theirs) = (part.as_mut_ptr(), ptr::with_exposed_provenance_mut(address));
            // SAFETY: both sides are valid for `len` bytes until the copy has finished.
            unsafe {
                match (device, direction) {
                    (Some(memory), _) => copier.copy_now(&memory, direction, address, ours, len)?,
                    (None, Direction::ToDevice) => ptr::copy(ours, theirs, len),
                    (None, Direction::FromDevice) => ptr::copy(theirs, ours, len),
                }
            }
        }
        Ok(())
    }

    /// Starts a copy between `host` and the device piece that holds all `len` bytes from `offset`.
    ///
    /// # Safety
    ///
    /// `host` must be valid for `len` bytes until the copier has reported `ticket`.
    pub(crate) unsafe fn copy_later(
        &self,
        copier: &mut Copier,
        direction: Direction,
        offset: usize,
        (host, len): (*mut u8, usize),
        ticket: u64,
    ) -> Result<Copied, weft_hmem::Error> {
        let piece = self.piece_at(offset).filter(|piece| piece.len >= len);
        let Some(Piece { address, device: Some(memory), .. }) = piece else {
            unreachable!("a queued copy lies within one device piece");
        };
        // SAFETY: the caller vouches for `host`, and no operation completes under a queued copy.
        unsafe { copier.copy(&memory, direction, address, host, len, ticket) }
    }
}

/// `memcpy`, but without the call for the few bytes that latency is measured with.
///
/// # Safety
///
/// `to` must be valid for writing `bytes.len()` bytes that do not overlap `bytes`.
#[inline(always)]
pub unsafe fn copy_bytes(bytes: &[u8], to: *mut u8) {
    let (from, len) = (bytes.as_ptr(), bytes.len());
    let both_ends = |width: usize| {
        // SAFETY: `width <= len`, so both copies lie within the two ranges.
        unsafe {
            ptr::copy_nonoverlapping(from, to, width);
            ptr::copy_nonoverlapping(from.add(len - width), to.add(len - width), width);
        }
    };
    match len {
        8..=16 => both_ends(8),
        4..8 => both_ends(4),
        17..=32 => both_ends(16),
        0 => {}
        // SAFETY: the caller vouches for `to`.
        _ => unsafe { ptr::copy_nonoverlapping(from, to, len) },
    }
}
