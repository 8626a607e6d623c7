//! The memory that an operation reads or fills. Only here are its addresses dereferenced.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::{ptr, slice};

use smallvec::SmallVec;
use weft_hmem::{Copier, Direction};
use weft_os::RawBytes;

use crate::iov::Iov;
use crate::pinning::{LEAST_HOST_LEN, Pinnable};

/// Memory on loan to an operation: one or more pieces, read as a single run of bytes.
#[derive(Debug, Default)]
pub struct Buffer {
    address: usize,
    len: usize,
    /// `None` for one borrowed run of host memory. The manual drop lets that case stay in
    /// registers, which compiler-made drop code would prevent.
    layout: ManuallyDrop<Option<Box<Layout>>>,
}

#[derive(Debug)]
enum Layout {
    Iovs(SmallVec<[Iov; 2]>, Pinnables),
    /// One borrowed run of host memory, at the buffer's address.
    Registered(Pinnables),
    /// One run of host memory, at the buffer's address.
    Owned(SmallVec<[u8; 56]>),
}

type Pinnables = SmallVec<[Arc<Pinnable>; 1]>;

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn free(_: Box<Layout>) {}
        if let Some(layout) = self.layout.take() {
            free(layout);
        }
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
        Self::laid_out(address.expose_provenance(), len, None)
    }

    /// Several runs of any kind, whose lengths add up without overflow.
    ///
    /// # Safety
    ///
    /// As for [`Self::host`], and each piece's registration must describe it.
    pub unsafe fn from_iovs(iovs: impl IntoIterator<Item = Iov>) -> Self {
        Self::of_pieces(iovs.into_iter().filter(|iov| iov.len > 0).collect())
    }

    /// Of pieces that are on loan, and none of which is empty.
    fn of_pieces(iovs: SmallVec<[Iov; 2]>) -> Self {
        match iovs[..] {
            [] => Self::default(),
            [Iov { address, len, device: None }] => Self::laid_out(address, len, None),
            [Iov { address, .. }, ..] => {
                let len = iovs.iter().map(|iov| iov.len).sum();
                Self::laid_out(address, len, Some(Box::new(Layout::Iovs(iovs, Pinnables::new()))))
            }
        }
    }

    /// Adds the pieces of `other` at its end. Both are GPU memory.
    pub(crate) fn append(&mut self, mut other: Self) {
        let (Some(Layout::Iovs(iovs, _)), Some(Layout::Iovs(more, _))) =
            (self.layout.as_deref_mut(), other.layout.as_deref_mut())
        else {
            unreachable!("GPU memory is always in pieces");
        };
        iovs.append(more);
        self.len += other.len;
        self.add_pinnables(other.pinnables());
    }

    /// Names registrations through which an adapter may reach it.
    pub fn add_pinnables(&mut self, added: &[Arc<Pinnable>]) {
        for pinnable in added {
            if self.layout.is_none() && self.len >= LEAST_HOST_LEN {
                *self.layout = Some(Box::new(Layout::Registered(Pinnables::new())));
            }
            if let Some(Layout::Iovs(_, known) | Layout::Registered(known)) =
                self.layout.as_deref_mut()
                && !known.iter().any(|known| Arc::ptr_eq(known, pinnable))
            {
                known.push(pinnable.clone());
            }
        }
    }

    pub(crate) fn pinnables(&self) -> &[Arc<Pinnable>] {
        match self.layout.as_deref() {
            Some(Layout::Iovs(_, known) | Layout::Registered(known)) => known,
            _ => &[],
        }
    }

    /// `len` zeros that belong to the buffer itself.
    pub(crate) fn owned(len: usize) -> Self {
        let mut layout = Box::new(Layout::Owned(smallvec::smallvec![0; len]));
        let Layout::Owned(bytes) = &mut *layout else { unreachable!() };
        Self::laid_out(bytes.as_mut_ptr().expose_provenance(), len, Some(layout))
    }

    #[inline(always)]
    fn laid_out(address: usize, len: usize, layout: Option<Box<Layout>>) -> Self {
        Self { address, len, layout: ManuallyDrop::new(layout) }
    }

    /// The pieces, unless it is one run of host memory.
    #[inline(always)]
    pub fn scattered(&self) -> Option<&[Iov]> {
        match self.layout.as_deref() {
            Some(Layout::Iovs(iovs, _)) => Some(iovs),
            _ => None,
        }
    }

    /// The length in bytes.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the CPU may copy all of it.
    #[inline]
    pub fn is_host(&self) -> bool {
        self.scattered().is_none_or(|iovs| iovs.iter().all(|iov| iov.device.is_none()))
    }

    /// The address of the first byte.
    #[inline]
    pub fn address(&self) -> usize {
        self.address
    }

    /// The rest of the piece that holds byte `offset`.
    #[inline]
    pub fn iov_at(&self, mut offset: usize) -> Option<Iov> {
        let rest = |address: usize, len: usize, device: &Option<_>, offset: usize| {
            let len = len.checked_sub(offset).filter(|&len| len > 0)?;
            Some(Iov { address: address + offset, len, device: device.clone() })
        };
        match self.scattered() {
            None => rest(self.address, self.len, &None, offset),
            Some(iovs) => iovs.iter().find_map(|iov| {
                let found = rest(iov.address, iov.len, &iov.device, offset);
                offset = offset.saturating_sub(iov.len);
                found
            }),
        }
    }

    /// The pieces of `len` bytes from `offset`, or of as many as there are.
    pub fn iovs(&self, mut offset: usize, mut len: usize) -> impl Iterator<Item = Iov> {
        let mut pieces = self.scattered().map(<[Iov]>::iter);
        std::iter::from_fn(move || {
            while len > 0 {
                let (address, size, device) = match &mut pieces {
                    Some(pieces) => pieces.next().map(|iov| (iov.address, iov.len, &iov.device))?,
                    None => (self.address, self.len, &None),
                };
                pieces.get_or_insert_default();
                let skipped = offset.min(size);
                let taken = len.min(size - skipped);
                (offset, len) = (offset - skipped, len - taken);
                if taken > 0 {
                    return Some(Iov {
                        address: address + skipped,
                        len: taken,
                        device: device.clone(),
                    });
                }
            }
            None
        })
    }

    /// How many of `len` bytes from `offset` are GPU memory, up to the first that is not.
    pub(crate) fn device_len(&self, offset: usize, len: usize) -> usize {
        self.iovs(offset, len).take_while(|iov| iov.device.is_some()).map(|iov| iov.len).sum()
    }

    /// Up to `len` bytes from `offset` of a borrowed buffer, on loan for as long as that is.
    #[inline(always)]
    pub(crate) fn part(&self, offset: usize, len: usize) -> Self {
        match self.len.checked_sub(offset).filter(|_| self.layout.is_none()) {
            Some(rest) => Self::laid_out(self.address + offset, len.min(rest), None),
            // Even an empty part has a place, which its completion names.
            None if len == 0 => {
                Self::laid_out(self.iov_at(offset).map_or(0, |iov| iov.address), 0, None)
            }
            None => Self::join(std::iter::once((self, offset, len))),
        }
    }

    /// Parts of borrowed buffers, on loan for as long as those are.
    pub(crate) fn join<'a>(parts: impl Iterator<Item = (&'a Self, usize, usize)>) -> Self {
        // The lender's promise covers every part. A multi-receive buffer is released only after its
        // parts, and closing a region takes its parts back.
        let mut iovs = SmallVec::with_capacity(parts.size_hint().1.unwrap_or(0));
        let mut pinnables = SmallVec::<[_; 4]>::new();
        for (buffer, offset, len) in parts {
            if !buffer.pinnables().is_empty() {
                pinnables.push(buffer.pinnables());
            }
            if !matches!(buffer.layout.as_deref(), Some(Layout::Owned(_))) {
                buffer.iovs(offset, len).for_each(|iov| iovs.push(iov));
            }
        }
        let mut joined = Self::of_pieces(iovs);
        pinnables.into_iter().for_each(|added| joined.add_pinnables(added));
        joined
    }

    /// All of it, if it is one run of host memory.
    #[inline]
    pub fn as_bytes(&self) -> Option<&[u8]> {
        self.scattered().is_none().then(|| self.bytes_at(0, self.len).unwrap_or_default())
    }

    /// Up to `len` bytes from `offset`, if that byte is in host memory.
    #[inline]
    pub fn bytes_at(&self, offset: usize, len: usize) -> Option<&[u8]> {
        let iov = self.iov_at(offset).filter(|iov| iov.device.is_none())?;
        let start = ptr::with_exposed_provenance(iov.address);
        // SAFETY: the piece is host memory within what the lender promised.
        Some(unsafe { slice::from_raw_parts(start, iov.len.min(len)) })
    }

    /// Up to `len` bytes from `offset` to be filled, if that byte is in host memory.
    pub(crate) fn bytes_at_mut(&mut self, offset: usize, len: usize) -> Option<&mut [u8]> {
        let iov = self.iov_at(offset).filter(|iov| iov.device.is_none())?;
        let start = ptr::with_exposed_provenance_mut(iov.address);
        // SAFETY: the piece is host memory that the lender has left to us alone.
        Some(unsafe { slice::from_raw_parts_mut(start, iov.len.min(len)) })
    }

    /// Whether this is one borrowed run of host memory with room for `len` bytes.
    #[inline(always)]
    pub(crate) fn can_copy_in(&self, len: usize) -> bool {
        self.layout.is_none() && len <= self.len
    }

    /// Copies in a whole message, if the buffer [takes it at once](Self::can_copy_in).
    #[inline(always)]
    pub(crate) fn copy_in(&self, bytes: RawBytes) {
        if self.can_copy_in(bytes.len()) {
            // SAFETY: the lender has left this much host memory to us alone.
            unsafe { bytes.copy_to(ptr::with_exposed_provenance_mut(self.address)) };
        }
    }

    /// Copies between `host` and the bytes from `offset`, and waits until that is done.
    pub(crate) fn copy_now(
        &self,
        copier: &mut Copier,
        direction: Direction,
        offset: usize,
        mut host: &mut [u8],
    ) -> Result<(), weft_hmem::Error> {
        for Iov { address, len, device } in self.iovs(offset, host.len()) {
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
}
