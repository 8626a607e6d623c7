//! Memory that peers may reach, and the one place where their keys and ranges are checked.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::counter::Counter;
use crate::link::EndpointId;
use crate::pinning::{Adapter, PinError, PinTable, PinUse, Pinnable, Registered};
use crate::{Access, Buffer, Cause, Error, IOV_LIMIT, Result, RmaIov};

/// Who chooses a region's key.
#[derive(Clone, Copy, Debug)]
pub enum Key {
    /// The application.
    Chosen(u64),
    /// The application, unless another region has that key.
    Preferred(u64),
    /// Weft, at random, so that it cannot be guessed.
    Random,
}

/// A region to open.
pub struct RegionSpec {
    /// The memory, on loan until the region closes.
    pub memory: Buffer,
    /// The address by which peers name its first byte.
    pub base: u64,
    /// What peers may do.
    pub access: Access,
    /// Its key.
    pub key: Key,
    /// Whether an address below `base` is taken as an offset.
    pub takes_offsets: bool,
    /// Whether the first operation that reaches it is also the last.
    pub single_use: bool,
    /// The job key that an endpoint must have for its peers to reach the region.
    pub auth_key: Option<Vec<u8>>,
    /// Whether its addresses keep their pages until it closes, so that adapters may pin them.
    pub is_pinnable: bool,
}

impl RegionSpec {
    /// A region that the peers of every endpoint can reach, any number of times.
    pub fn new(memory: Buffer, base: u64, access: Access, key: Key) -> Self {
        let (takes_offsets, single_use, auth_key, is_pinnable) = Default::default();
        Self { memory, base, access, key, takes_offsets, single_use, auth_key, is_pinnable }
    }

    /// The offset of `rma_iov`, whichever way it is addressed, if all of it lies within the region.
    fn locate(&self, rma_iov: &RmaIov) -> Option<usize> {
        self.offset_of(rma_iov, base_for(rma_iov, self.base, self.takes_offsets))
    }

    /// The offset of `rma_iov`, counted from `base`, if all of it lies within the region.
    #[inline]
    fn offset_of(&self, rma_iov: &RmaIov, base: u64) -> Option<usize> {
        offset_within(rma_iov, base, self.memory.len())
    }
}

#[inline(always)]
fn offset_within(rma_iov: &RmaIov, base: u64, len: usize) -> Option<usize> {
    let offset = usize::try_from(rma_iov.address.get().checked_sub(base)?).ok()?;
    (offset.checked_add(rma_iov.len.get() as usize)? <= len).then_some(offset)
}

/// The address from which `rma_iov` counts, in a region that starts at `base`.
fn base_for(rma_iov: &RmaIov, base: u64, takes_offsets: bool) -> u64 {
    if takes_offsets && rma_iov.address.get() < base { 0 } else { base }
}

/// What a peer needs for its adapter to reach a region with no help from this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RemoteRegion {
    /// As in [`RegionSpec`].
    pub base: u64,
    /// As in [`RegionSpec`].
    pub takes_offsets: bool,
    /// Its length in bytes.
    pub len: usize,
    /// What the adapter may do.
    pub access: Access,
    /// The accesses that the target counts, and so must be told of.
    pub counted: Access,
    /// The adapter's name for the first byte.
    pub address: u64,
    /// The adapter's key.
    pub rkey: u32,
    /// Tells it from the regions that have its key before or after it.
    pub serial: u64,
}

impl RemoteRegion {
    /// `rma_iov` in the adapter's terms, if it lies within the region.
    pub fn translate(&self, rma_iov: &RmaIov) -> Option<RmaIov> {
        let base = base_for(rma_iov, self.base, self.takes_offsets);
        let address = self.address.checked_add(offset_within(rma_iov, base, self.len)? as u64)?;
        Some(RmaIov::new(address, rma_iov.len.get() as usize, self.rkey.into()))
    }
}

/// What the copies of a region in all caches share.
struct Shared {
    spec: RegionSpec,
    /// Whether a single-use region has had its use.
    is_spent: AtomicBool,
    pinnable: Option<Arc<Pinnable>>,
}

/// What an endpoint needs to serve a region.
#[derive(Clone)]
pub struct Region {
    shared: Arc<Shared>,
    /// What needs no check but that of its range. In the table, nothing does.
    unchecked: Access,
    /// Counts the writes to it.
    pub counter: Option<weft_os::Key<Counter>>,
}

/// The regions of a domain. Its lock is the last one taken, and is not taken for each access.
#[derive(Default)]
pub struct RegionTable {
    regions: Mutex<HashMap<u64, OpenRegion>>,
    pub(crate) pins: Arc<PinTable>,
}

/// The endpoints that have a region in their caches, and must be told when it changes.
type Users = SmallVec<[EndpointId; 2]>;

struct OpenRegion {
    region: Region,
    users: Users,
    _registered: Option<Registered>,
}

/// The regions that peers have reached through one endpoint.
pub struct RegionCache {
    table: Arc<RegionTable>,
    endpoint: EndpointId,
    /// What the endpoint lets its peers do to any region.
    access: Access,
    /// The job key that the endpoint's peers have proved.
    auth_key: Option<Vec<u8>>,
    regions: HashMap<u64, Region>,
}

impl RegionTable {
    pub fn open(&self, spec: RegionSpec) -> Result<u64> {
        // An adapter knows neither of segments nor of a single use.
        let whole = spec.memory.iov_at(0).filter(|iov| iov.len == spec.memory.len());
        let registered = whole
            .filter(|_| spec.is_pinnable && !spec.single_use)
            .and_then(|memory| self.pins.register(memory, PinUse::Remote(spec.access)));
        let pinnable = registered.as_ref().map(|registered| registered.pinnable.clone());
        let mut regions = self.regions.lock();
        let key = match spec.key {
            Key::Chosen(key) => key,
            Key::Preferred(key) if !regions.contains_key(&key) => key,
            // The top bit stays clear because libfabric keeps all ones for "no key".
            Key::Preferred(_) | Key::Random => u64::from_ne_bytes(weft_os::random()?) >> 1,
        };
        let Entry::Vacant(entry) = regions.entry(key) else { return Err(Error::KeyInUse) };
        let shared = Arc::new(Shared { spec, is_spent: AtomicBool::new(false), pinnable });
        let region = Region { shared, unchecked: Access::empty(), counter: None };
        entry.insert(OpenRegion { region, users: Users::new(), _registered: registered });
        Ok(key)
    }

    /// Returns the endpoints that still have it cached.
    pub fn close(&self, key: u64) -> Users {
        let closed = self.regions.lock().remove(&key);
        closed.map(|closed| closed.users).unwrap_or_default()
    }

    /// Has the peers that reach a region by their adapters ask about it again.
    pub fn revoke_pins(&self, key: u64) {
        let shared = self.regions.lock().get(&key).map(|open| open.region.shared.clone());
        shared.iter().flat_map(|shared| &shared.pinnable).for_each(|pinnable| pinnable.revoke());
    }

    /// Returns the endpoints that have it cached without this counter.
    pub fn set_counter(&self, key: u64, counter: &weft_os::Key<Counter>) -> Result<Users> {
        let mut regions = self.regions.lock();
        let open = regions.get_mut(&key).ok_or(Error::NotFound)?;
        open.region.counter = Some(counter.clone());
        Ok(open.users.clone())
    }
}

impl RegionCache {
    pub fn new(
        table: Arc<RegionTable>,
        endpoint: EndpointId,
        access: Access,
        auth_key: Option<Vec<u8>>,
    ) -> Self {
        Self { table, endpoint, access, auth_key, regions: HashMap::default() }
    }

    /// A region that has been [resolved](Self::resolve) and not closed since.
    #[inline]
    pub fn get_mut(&mut self, key: u64) -> Option<&mut Region> {
        self.regions.get_mut(&key)
    }

    /// Whether any of `rma_iovs` names a single-use region.
    pub fn any_single_use(&mut self, rma_iovs: &[RmaIov]) -> bool {
        keys_of(rma_iovs).any(|key| {
            self.load(key);
            self.regions.get(&key).is_some_and(|region| region.shared.spec.single_use)
        })
    }

    /// Undoes the use of a single-use region.
    pub fn restore(&self, key: u64) {
        if let Some(region) = self.regions.get(&key) {
            region.shared.is_spent.store(false, Relaxed);
        }
    }

    /// Whether `key` is still that of the region that was [shared](Self::share) with `serial`.
    pub(crate) fn has_serial(&self, key: u64, serial: u64) -> bool {
        let pinnable = self.regions.get(&key).and_then(|region| region.shared.pinnable.as_ref());
        pinnable.is_some_and(|pinnable| pinnable.serial == serial)
    }

    /// How this endpoint's peers can reach a region through `adapter`.
    pub(crate) fn share(
        &mut self,
        key: u64,
        adapter: &Arc<dyn Adapter>,
        allows_gpu: bool,
    ) -> Result<RemoteRegion, PinError> {
        self.load(key);
        let Region { shared, counter, .. } = self.regions.get(&key).ok_or(PinError::NotNow)?;
        let Shared { spec, pinnable, .. } = &**shared;
        let access = self.permitted(spec);
        let is_allowed = !access.is_empty() && (allows_gpu || spec.memory.is_host());
        let pinnable = pinnable.as_ref().filter(|_| is_allowed).ok_or(PinError::Unsupported)?;
        let pin = pinnable.pin(adapter)?;
        Ok(RemoteRegion {
            base: spec.base,
            takes_offsets: spec.takes_offsets,
            len: spec.memory.len(),
            access: access & pin.access,
            counted: if counter.is_some() { Access::WRITE } else { Access::empty() },
            address: pin.address,
            rkey: pin.rkey.ok_or(PinError::Unsupported)?,
            serial: pinnable.serial,
        })
    }

    pub fn evict(&mut self, key: u64) {
        self.regions.remove(&key);
    }

    /// The memory behind all of a peer's `rma_iovs`, or none of it.
    #[inline]
    pub fn resolve(&mut self, rma_iovs: &[RmaIov], access: Access) -> Result<Buffer, Cause> {
        if let [rma_iov] = rma_iovs
            && let Some(Region { shared, unchecked, .. }) = self.regions.get(&rma_iov.key.get())
            && unchecked.contains(access)
            && let Some(offset) = shared.spec.offset_of(rma_iov, shared.spec.base)
            && let len @ 1.. = rma_iov.len.get() as usize
        {
            return Ok(shared.spec.memory.part(offset, len));
        }
        self.load_and_resolve(rma_iovs, access)
    }

    #[inline(never)]
    fn load_and_resolve(&mut self, rma_iovs: &[RmaIov], access: Access) -> Result<Buffer, Cause> {
        if rma_iovs.len() > IOV_LIMIT || RmaIov::total(rma_iovs).is_none() {
            return Err(Cause::Denied);
        }
        keys_of(rma_iovs).for_each(|key| self.load(key));
        let mut parts = SmallVec::<[_; 4]>::with_capacity(rma_iovs.len());
        for run in rma_iovs.chunk_by(|one, next| one.key == next.key) {
            let region = self.regions.get(&run[0].key.get()).map(|region| &*region.shared);
            let region = region.filter(|shared| self.permitted(&shared.spec).contains(access));
            // An empty RMA iov touches nothing, and callers use it to send data alone, with any key.
            for rma_iov in run.iter().filter(|rma_iov| rma_iov.len != 0) {
                let shared = region.ok_or(Cause::Denied)?;
                let offset = shared.spec.locate(rma_iov).ok_or(Cause::Denied)?;
                parts.push((shared, offset, rma_iov.len.get() as usize));
            }
        }
        if parts.iter().any(|(shared, ..)| shared.spec.single_use) {
            // Under the table's lock, so that of two endpoints one gets all of its regions.
            let _table = self.table.regions.lock();
            if parts.iter().any(|(shared, ..)| shared.is_spent.load(Relaxed)) {
                return Err(Cause::Denied);
            }
            for (shared, ..) in &parts {
                shared.is_spent.store(shared.spec.single_use, Relaxed);
            }
        }
        Ok(Buffer::join(
            parts.iter().map(|&(shared, offset, len)| (&shared.spec.memory, offset, len)),
        ))
    }

    fn load(&mut self, key: u64) {
        if !self.regions.contains_key(&key)
            && let Some(open) = self.table.regions.lock().get_mut(&key)
        {
            open.users.push(self.endpoint);
            let spec = &open.region.shared.spec;
            let unchecked = if spec.single_use { Access::empty() } else { self.permitted(spec) };
            self.regions.insert(key, Region { unchecked, ..open.region.clone() });
        }
    }

    /// What peers may do to a region through this endpoint.
    fn permitted(&self, spec: &RegionSpec) -> Access {
        let is_admitted = spec.auth_key.is_none() || spec.auth_key == self.auth_key;
        if is_admitted { spec.access & self.access } else { Access::empty() }
    }
}

/// Their keys, with a run of the same key given once.
fn keys_of(rma_iovs: &[RmaIov]) -> impl Iterator<Item = u64> {
    rma_iovs.chunk_by(|one, next| one.key == next.key).map(|run| run[0].key.get())
}

impl Drop for RegionCache {
    fn drop(&mut self) {
        let mut regions = self.table.regions.lock();
        for key in self.regions.keys() {
            if let Some(open) = regions.get_mut(key) {
                open.users.retain(|user| *user != self.endpoint);
            }
        }
    }
}
