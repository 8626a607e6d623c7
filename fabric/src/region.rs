//! Memory that peers may reach, and the one place where their keys and ranges are checked.

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::domain::CounterId;
use crate::{Buffer, Cause, Error, IOV_LIMIT, Result, RmaIov};

bitflags::bitflags! {
    /// What peers may do to a region.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Read it.
        const READ = 1;
        /// Write it.
        const WRITE = 1 << 1;
    }
}

/// Who chooses a region's key.
#[derive(Clone, Copy, Debug)]
pub enum Key {
    /// The application.
    Chosen(u64),
    /// Weft, at random, so that it cannot be guessed.
    Random,
}

/// A region to open.
#[derive(Debug)]
pub struct RegionSpec {
    /// The memory, on loan until the region closes.
    pub memory: Buffer,
    /// The address by which peers name its first byte.
    pub base: u64,
    /// What peers may do.
    pub access: Access,
    /// Its key.
    pub key: Key,
}

pub(crate) struct Region {
    spec: RegionSpec,
    /// Counts the writes to it.
    pub counter: Option<CounterId>,
}

#[derive(Default)]
pub(crate) struct Regions(HashMap<u64, Region>);

impl Regions {
    pub fn open(&mut self, spec: RegionSpec) -> Result<u64> {
        let key = match spec.key {
            Key::Chosen(key) => key,
            // The top bit stays clear because libfabric keeps all ones for "no key".
            Key::Random => u64::from_ne_bytes(weft_os::random()?) >> 1,
        };
        if self.0.contains_key(&key) {
            return Err(Error::KeyInUse);
        }
        self.0.insert(key, Region { spec, counter: None });
        Ok(key)
    }

    pub fn close(&mut self, key: u64) {
        self.0.remove(&key);
    }

    pub fn get_mut(&mut self, key: u64) -> Option<&mut Region> {
        self.0.get_mut(&key)
    }

    pub fn counts_on(&self, counter: CounterId) -> bool {
        self.0.values().any(|region| region.counter == Some(counter))
    }

    /// The memory behind all of a peer's `rma_iovs`, or none of it.
    #[inline]
    pub fn resolve(&self, rma_iovs: &[RmaIov], access: Access) -> Result<Buffer, Cause> {
        match rma_iovs {
            [rma_iov] if rma_iov.len != 0 => {
                let (memory, offset, len) = self.locate(rma_iov, access).ok_or(Cause::Denied)?;
                Ok(memory.part(offset, len))
            }
            _ => self.resolve_several(rma_iovs, access),
        }
    }

    fn resolve_several(&self, rma_iovs: &[RmaIov], access: Access) -> Result<Buffer, Cause> {
        if rma_iovs.len() > IOV_LIMIT || RmaIov::total(rma_iovs).is_none() {
            return Err(Cause::Denied);
        }
        // An empty RMA iov touches nothing, and callers use it to send data alone, with any key.
        let parts = rma_iovs
            .iter()
            .filter(|rma_iov| rma_iov.len != 0)
            .map(|rma_iov| self.locate(rma_iov, access));
        let parts: Option<SmallVec<[_; IOV_LIMIT]>> = parts.collect();
        Ok(Buffer::join(parts.ok_or(Cause::Denied)?.into_iter()))
    }

    #[inline]
    fn locate(&self, rma_iov: &RmaIov, access: Access) -> Option<(&Buffer, usize, usize)> {
        let RegionSpec { memory, base, access: allowed, .. } =
            &self.0.get(&rma_iov.key.get())?.spec;
        let offset = usize::try_from(rma_iov.address.get().checked_sub(*base)?).ok()?;
        let len = rma_iov.len.get() as usize;
        let permitted = allowed.contains(access) && offset.checked_add(len)? <= memory.len();
        permitted.then_some((memory, offset, len))
    }
}
