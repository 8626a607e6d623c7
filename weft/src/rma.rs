//! Regions, and reading and writing those of peers.
#![allow(unsafe_code)]

use std::ops::Range;
use std::{fmt, ptr};

use weft_fabric::hmem::cudarc::driver::{CudaSlice, CudaView, CudaViewMut};
use weft_fabric::{Action, Key, OpFlags, Operation, RegionSpec, RmaIov, RmaIovs};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::requests::{Entry, Request};
use crate::{Buffer, BufferMut, Endpoint, Error, Failed, Message, Peer, Pending};

/// What peers may do to a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Read it.
    Read,
    /// Write it.
    Write,
    /// Both, which atomics need.
    ReadWrite,
}

/// A buffer that peers can reach. Since they may write at any moment, it lends out no reference.
///
/// Dropping it closes it at the endpoint's next call.
#[must_use = "dropping it closes the region"]
pub struct Region<B: BufferMut> {
    pub(crate) request: Request<B>,
    key: u64,
    addresses: Range<usize>,
}

impl<B: BufferMut> Region<B> {
    /// The random number by which peers name it. Whoever knows it has access.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// Where `len` bytes from `offset` are, if they are within it.
    fn locate(&self, offset: usize, len: usize) -> Result<usize, Error> {
        let size = self.addresses.len();
        match offset.checked_add(len) {
            Some(end) if end <= size => Ok(self.addresses.start + offset),
            _ => Err(Error::Invalid(format!(
                "{len} bytes at offset {offset} are not within a region of {size} bytes"
            ))),
        }
    }
}

/// Kernels may use a GPU region while it is open. Weft orders nothing between them and peers: finish
/// a kernel before you tell a peer to read, and launch one after you learn that a write is complete.
impl<T: FromBytes + IntoBytes + Immutable + 'static> Region<CudaSlice<T>> {
    /// The memory, for a kernel or a copy to read.
    pub fn view(&self) -> CudaView<'_, T> {
        self.request.buffer().as_view()
    }

    /// The memory, for a kernel or a copy to write.
    pub fn view_mut(&mut self) -> CudaViewMut<'_, T> {
        // A view can neither free the slice nor replace it.
        self.request.buffer_mut().as_view_mut()
    }
}

impl<B: BufferMut> fmt::Debug for Region<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("len", &self.addresses.len()).finish_non_exhaustive()
    }
}

/// A place in a peer's region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The region's owner.
    pub peer: Peer,
    /// Its [key](Region::key).
    pub key: u64,
    /// Bytes from its start. For a libfabric peer under `FI_MR_VIRT_ADDR`, the virtual address.
    pub offset: u64,
}

impl Endpoint {
    /// Lets peers reach `buffer`. Their accesses are served while this endpoint makes progress.
    pub fn open_region<B: BufferMut>(
        &mut self,
        buffer: B,
        access: Access,
    ) -> Result<Region<B>, Failed<B>> {
        let access = match access {
            Access::Read => weft_fabric::Access::READ,
            Access::Write => weft_fabric::Access::WRITE,
            Access::ReadWrite => weft_fabric::Access::all(),
        };
        let (mut key, mut addresses) = (0, 0..0);
        let request = self.lend(Entry::Transfer, buffer, |this, memory, _| {
            addresses = memory.address()..memory.address() + memory.len();
            key = this.domain.open_region(RegionSpec::new(memory, 0, access, Key::Random))?;
            Ok(())
        })?;
        self.requests.replace(&request, Entry::Region { key });
        Ok(Region { request, key, addresses })
    }

    /// Takes a region's buffer back. Accesses that are under way fail.
    pub fn close_region<B: BufferMut>(&mut self, region: Region<B>) -> B {
        self.requests.assert_owns(&region.request);
        // This fails only in a forked child, whose copy of the buffer no peer can reach.
        let _ = self.domain.close_region(region.key);
        self.requests.close(region.request).1
    }

    /// Fills `into` from `offset` bytes into a region of this endpoint. A peer's write that is
    /// under way may be seen in part.
    pub fn copy_from_region<T>(
        &mut self,
        region: &Region<Vec<T>>,
        offset: usize,
        into: &mut [T],
    ) -> Result<(), Error>
    where
        T: FromBytes + IntoBytes + Immutable + Send + 'static,
    {
        self.requests.assert_owns(&region.request);
        let into = into.as_mut_bytes();
        let from = ptr::with_exposed_provenance(region.locate(offset, into.len())?);

        // SAFETY: the range is within the region, which this process touches only under the lock.
        let copy = || unsafe { ptr::copy_nonoverlapping(from, into.as_mut_ptr(), into.len()) };
        self.core.while_locked(copy).map_err(Error::refused)
    }

    /// Copies `from` to `offset` bytes into a region of this endpoint.
    pub fn copy_to_region<T>(
        &mut self,
        region: &Region<Vec<T>>,
        offset: usize,
        from: &[T],
    ) -> Result<(), Error>
    where
        T: FromBytes + IntoBytes + Immutable + Send + 'static,
    {
        self.requests.assert_owns(&region.request);
        let from = from.as_bytes();
        let to = ptr::with_exposed_provenance_mut(region.locate(offset, from.len())?);

        // SAFETY: the range is within the region, which this process touches only under the lock.
        let copy = || unsafe { ptr::copy_nonoverlapping(from.as_ptr(), to, from.len()) };
        self.core.while_locked(copy).map_err(Error::refused)
    }

    /// Starts to copy all of `buffer` into a peer's region. It completes once the bytes are there.
    pub fn write<B: Buffer>(&mut self, to: Remote, buffer: B) -> Result<Pending<B>, Failed<B>> {
        self.access(to, buffer, |rma_iovs| Action::Write { rma_iovs, data: None })
    }

    /// Like [`write`](Self::write), and once the bytes are there the peer
    /// [receives](Self::receive_write_data) `data`.
    pub fn write_with_data<B: Buffer>(
        &mut self,
        to: Remote,
        buffer: B,
        data: u64,
    ) -> Result<Pending<B>, Failed<B>> {
        self.access(to, buffer, |rma_iovs| Action::Write { rma_iovs, data: Some(data) })
    }

    /// Starts to receive the completion data of the oldest write that a peer has made with some. It
    /// ends with that, the writer and the number of bytes. The endpoint must have been opened to
    /// [keep such data](crate::Builder::keep_write_data).
    pub fn receive_write_data(&mut self) -> Result<Pending<(), Message>, Failed<()>> {
        if !self.requests.keeps_write_data() {
            let error = Error::Invalid("the endpoint was opened without keep_write_data".into());
            return Err(Failed { error, buffer: () });
        }
        let request = self.lend(Entry::Receive, (), |_, _, _| Ok(()))?;
        self.requests.receive_data(self.requests.context(&request));
        Ok(Pending::of_envelope(request))
    }

    /// Starts to fill all of `buffer` from a peer's region.
    pub fn read<B: BufferMut>(&mut self, from: Remote, buffer: B) -> Result<Pending<B>, Failed<B>> {
        self.access(from, buffer, |rma_iovs| Action::Read { rma_iovs })
    }

    pub(crate) fn access<B: Buffer>(
        &mut self,
        Remote { peer, key, offset }: Remote,
        buffer: B,
        action: impl FnOnce(RmaIovs) -> Action,
    ) -> Result<Pending<B>, Failed<B>> {
        let request = self.lend(Entry::Transfer, buffer, |this, buffer, context| {
            let action = action([RmaIov::new(offset, buffer.len(), key)].into());
            let flags = OpFlags::REPORT;
            this.core.post(Operation { to: peer.0, action, buffer, context, flags })
        });
        request.map(Pending::of_buffer)
    }
}
