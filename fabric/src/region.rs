//! Memory that peers may reach, and the one place where their keys and ranges are checked.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::counter::Counter;
use crate::link::EndpointId;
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

/// What an endpoint needs to serve a region.
#[derive(Clone)]
pub struct Region {
    spec: Arc<RegionSpec>,
    /// Counts the writes to it.
    pub counter: Option<weft_os::Key<Counter>>,
}

/// The regions of a domain. Its lock is the last one taken, and is not taken for each access.
#[derive(Default)]
pub struct RegionTable(Mutex<HashMap<u64, OpenRegion>>);

/// The endpoints that have a region in their caches, and must be told when it changes.
type Users = SmallVec<[EndpointId; 2]>;

struct OpenRegion {
    region: Region,
    users: Users,
}

/// The regions that peers have reached through one endpoint.
pub struct RegionCache {
    table: Arc<RegionTable>,
    endpoint: EndpointId,
    regions: HashMap<u64, Region>,
}

impl RegionTable {
    pub fn open(&self, spec: RegionSpec) -> Result<u64> {
        let key = match spec.key {
            Key::Chosen(key) => key,
            // The top bit stays clear because libfabric keeps all ones for "no key".
            Key::Random => u64::from_ne_bytes(weft_os::random()?) >> 1,
        };
        let mut regions = self.0.lock();
        let Entry::Vacant(entry) = regions.entry(key) else { return Err(Error::KeyInUse) };
        let region = Region { spec: Arc::new(spec), counter: None };
        entry.insert(OpenRegion { region, users: Users::new() });
        Ok(key)
    }

    /// Returns the endpoints that still have it cached.
    pub fn close(&self, key: u64) -> Users {
        let closed = self.0.lock().remove(&key);
        closed.map(|closed| closed.users).unwrap_or_default()
    }

    /// Returns the endpoints that have it cached without this counter.
    pub fn set_counter(&self, key: u64, counter: &weft_os::Key<Counter>) -> Result<Users> {
        let mut regions = self.0.lock();
        let open = regions.get_mut(&key).ok_or(Error::NotFound)?;
        open.region.counter = Some(counter.clone());
        Ok(open.users.clone())
    }
}

impl RegionCache {
    pub fn new(table: Arc<RegionTable>, endpoint: EndpointId) -> Self {
        Self { table, endpoint, regions: HashMap::default() }
    }

    /// A region that has been [resolved](Self::resolve) and not closed since.
    #[inline]
    pub fn get_mut(&mut self, key: u64) -> Option<&mut Region> {
        self.regions.get_mut(&key)
    }

    pub fn evict(&mut self, key: u64) {
        self.regions.remove(&key);
    }

    /// The memory behind all of a peer's `rma_iovs`, or none of it.
    #[inline]
    pub fn resolve(&mut self, rma_iovs: &[RmaIov], access: Access) -> Result<Buffer, Cause> {
        if let [rma_iov] = rma_iovs
            && let Some((memory, offset, len @ 1..)) = self.locate(rma_iov, access)
        {
            return Ok(memory.part(offset, len));
        }
        self.load_and_resolve(rma_iovs, access)
    }

    #[inline(never)]
    fn load_and_resolve(&mut self, rma_iovs: &[RmaIov], access: Access) -> Result<Buffer, Cause> {
        if rma_iovs.len() > IOV_LIMIT || RmaIov::total(rma_iovs).is_none() {
            return Err(Cause::Denied);
        }
        rma_iovs.iter().for_each(|rma_iov| self.load(rma_iov.key.get()));
        // An empty RMA iov touches nothing, and callers use it to send data alone, with any key.
        let parts = rma_iovs
            .iter()
            .filter(|rma_iov| rma_iov.len != 0)
            .map(|rma_iov| self.locate(rma_iov, access));
        let parts: Option<SmallVec<[_; IOV_LIMIT]>> = parts.collect();
        Ok(Buffer::join(parts.ok_or(Cause::Denied)?.into_iter()))
    }

    fn load(&mut self, key: u64) {
        if let Entry::Vacant(entry) = self.regions.entry(key)
            && let Some(open) = self.table.0.lock().get_mut(&key)
        {
            open.users.push(self.endpoint);
            entry.insert(open.region.clone());
        }
    }

    #[inline]
    fn locate(&self, rma_iov: &RmaIov, access: Access) -> Option<(&Buffer, usize, usize)> {
        let RegionSpec { memory, base, access: allowed, .. } =
            &*self.regions.get(&rma_iov.key.get())?.spec;
        let offset = usize::try_from(rma_iov.address.get().checked_sub(*base)?).ok()?;
        let len = rma_iov.len.get() as usize;
        let permitted = allowed.contains(access) && offset.checked_add(len)? <= memory.len();
        permitted.then_some((memory, offset, len))
    }
}

impl Drop for RegionCache {
    fn drop(&mut self) {
        let mut regions = self.table.0.lock();
        for key in self.regions.keys() {
            if let Some(open) = regions.get_mut(key) {
                open.users.retain(|user| *user != self.endpoint);
            }
        }
    }
}
