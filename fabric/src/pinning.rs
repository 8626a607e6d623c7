//! Registered memory, as network adapters know it.
//!
//! An adapter reaches only memory that it has *pinned*, and pinning is slow. So memory is pinned when
//! the application registers it, and stays so until it closes the registration. Nothing else is ever
//! pinned: only the application knows for how long an address leads to the same pages.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use crate::{Access, Iov};

/// Less host memory than this fits a packet, and is always copied.
const LEAST_HOST_LEN: usize = 8 << 10;

/// How long memory that an adapter had no room for is left alone.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Whose requests will name a pin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinUse {
    /// This process's own. The pin outlives the registration until its last transfer ends.
    Local,
    /// Those of peers, with this access. Closing the region revokes the pin at once.
    Remote(Access),
}

/// Why memory is not pinned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinError {
    /// The adapter cannot reach this memory.
    Unsupported,
    /// It may succeed later.
    NotNow,
}

/// A network adapter, which the endpoints of a process may share.
pub trait Adapter: Send + Sync {
    /// What the operating system calls it.
    fn name(&self) -> &str;
    /// Lets the adapter reach `memory`.
    fn pin(&self, memory: &Iov, usage: PinUse) -> Result<Pin, PinError>;
}

/// Memory that an adapter reaches.
pub struct Pin {
    /// What requests call the first byte.
    pub address: u64,
    /// The key in this process's requests.
    pub lkey: u32,
    /// The key in a peer's.
    pub rkey: u32,
    /// What those for whom it was made may do to the memory.
    pub access: Access,
    handle: Mutex<Option<Box<dyn Send>>>,
    /// How many of its holders are [withdrawn](PinnedIov::withdraw).
    withdrawn: AtomicUsize,
}

impl Pin {
    /// A pin that lasts until `handle` drops.
    pub fn new(address: u64, lkey: u32, rkey: u32, access: Access, handle: Box<dyn Send>) -> Self {
        Self { address, lkey, rkey, access, handle: Some(handle).into(), withdrawn: 0.into() }
    }
    /// Unpins the memory now. Requests that still name it fail.
    pub fn revoke(&self) {
        self.handle.lock().take();
    }
}

enum Attempt {
    Pinned(Arc<Pin>),
    Failed(PinError, Instant),
}

/// One run of registered memory, and its pins.
pub(crate) struct Pinnable {
    memory: Iov,
    usage: PinUse,
    /// The latest attempt on each adapter. `None` once the registration is closed.
    attempts: Mutex<Option<Vec<(Weak<dyn Adapter>, Attempt)>>>,
}

impl Pinnable {
    /// The pin on `adapter`, which is made if there is none.
    pub fn pin(&self, adapter: &Arc<dyn Adapter>) -> Result<Arc<Pin>, PinError> {
        let mut attempts = self.attempts.lock();
        let attempts = attempts.as_mut().ok_or(PinError::NotNow)?;
        let is_of_adapter =
            |known: &Weak<dyn Adapter>| std::ptr::addr_eq(known.as_ptr(), Arc::as_ptr(adapter));
        match attempts.iter().find(|(known, _)| is_of_adapter(known)).map(|(_, attempt)| attempt) {
            Some(Attempt::Pinned(pin)) if pin.handle.lock().is_some() => return Ok(pin.clone()),
            Some(&Attempt::Failed(error, at))
                if error == PinError::Unsupported || at.elapsed() < RETRY_PAUSE =>
            {
                return Err(error);
            }
            _ => attempts.retain(|(known, _)| !is_of_adapter(known) && known.strong_count() > 0),
        }
        let pinned = adapter.pin(&self.memory, self.usage).map(Arc::new);
        let attempt = match &pinned {
            Ok(pin) => Attempt::Pinned(pin.clone()),
            Err(error) => Attempt::Failed(*error, Instant::now()),
        };
        attempts.push((Arc::downgrade(adapter), attempt));
        pinned
    }

    /// Makes every key that peers have been given useless. Later pins have other keys.
    pub fn revoke(&self) {
        self.attempts.lock().iter().flatten().for_each(|(_, attempt)| attempt.revoke());
    }

    fn close(&self) {
        let attempts = self.attempts.lock().take();
        if self.usage != PinUse::Local {
            attempts.iter().flatten().for_each(|(_, attempt)| attempt.revoke());
        }
    }

    /// Whether `iov` lies within it, and is the same memory.
    fn holds(&self, iov: &Iov) -> bool {
        let Iov { address, len, device } = &self.memory;
        let room = iov.address.checked_sub(*address).and_then(|skip| len.checked_sub(skip));
        room.is_some_and(|room| iov.len <= room)
            && device.as_ref().map(Arc::as_ptr) == iov.device.as_ref().map(Arc::as_ptr)
    }
}

impl Attempt {
    fn revoke(&self) {
        if let Self::Pinned(pin) = self {
            pin.revoke();
        }
    }
}

/// A piece of a transfer's buffer that an adapter reaches.
pub struct PinnedIov {
    /// What requests call its first byte.
    pub address: u64,
    /// Its length in bytes.
    pub len: usize,
    /// The pin of the registration that it lies in.
    pub pin: Arc<Pin>,
    registration: Arc<Pinnable>,
    is_withdrawn: bool,
}

impl PinnedIov {
    /// Has later transfers take another pin, and revokes this one once no other transfer needs it.
    /// Call it until it returns true: a peer that has the key can then read no more.
    pub fn withdraw(&mut self) -> bool {
        if !std::mem::replace(&mut self.is_withdrawn, true) {
            if let Some(attempts) = &mut *self.registration.attempts.lock() {
                attempts.retain(|(_, attempt)| {
                    !matches!(attempt, Attempt::Pinned(pin) if Arc::ptr_eq(pin, &self.pin))
                });
            }
            self.pin.withdrawn.fetch_add(1, SeqCst);
        }
        // In this order, because a holder that drops meanwhile lowers `withdrawn` first.
        let holders = Arc::strong_count(&self.pin);
        let is_unused = holders == self.pin.withdrawn.load(SeqCst);
        if is_unused {
            self.pin.revoke();
        }
        is_unused
    }
}

impl Drop for PinnedIov {
    fn drop(&mut self) {
        if self.is_withdrawn {
            self.pin.withdrawn.fetch_sub(1, SeqCst);
        }
    }
}

/// Registrations may overlap. Among those of about one length, the ones that hold an address
/// start shortly before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    /// The base-2 logarithm of the length, rounded down.
    size_class: u32,
    address: usize,
    serial: u64,
}

/// The registered memory of a domain, and the adapters of its endpoints.
#[derive(Default)]
pub(crate) struct PinTable(RwLock<Entries>);

#[derive(Default)]
struct Entries {
    memory: BTreeMap<Place, Arc<Pinnable>>,
    adapters: Vec<Weak<dyn Adapter>>,
    serial: u64,
}

/// Keeps memory registered for adapters until it drops.
pub struct Registered {
    table: Arc<PinTable>,
    place: Place,
    pub(crate) pinnable: Arc<Pinnable>,
    forks: u32,
}

impl PinTable {
    /// Pins `memory` on every adapter, present or to come, unless it is too short for that to pay.
    pub fn register(self: &Arc<Self>, memory: Iov, usage: PinUse) -> Option<Registered> {
        if memory.len < if memory.device.is_some() { 1 } else { LEAST_HOST_LEN } {
            return None;
        }
        let (size_class, address) = (memory.len.ilog2(), memory.address);
        let pinnable = Arc::new(Pinnable { memory, usage, attempts: Some(Vec::new()).into() });
        let mut entries = self.0.write();
        entries.serial += 1;
        let place = Place { size_class, address, serial: entries.serial };
        entries.memory.insert(place, pinnable.clone());
        let adapters: Vec<_> = entries.adapters.iter().filter_map(Weak::upgrade).collect();
        drop(entries);
        adapters.iter().for_each(|adapter| _ = pinnable.pin(adapter));
        Some(Registered { table: self.clone(), place, pinnable, forks: weft_os::watch_forks() })
    }

    /// Pins all registered memory on `adapter`, from now on too.
    pub fn add_adapter(&self, adapter: &Arc<dyn Adapter>) {
        let (mut entries, added) = (self.0.write(), Arc::downgrade(adapter));
        entries.adapters.retain(|known| known.strong_count() > 0);
        if entries.adapters.iter().any(|known| known.ptr_eq(&added)) {
            return;
        }
        entries.adapters.push(added);
        let memory: Vec<_> = entries.memory.values().cloned().collect();
        drop(entries);
        memory.iter().for_each(|pinnable| _ = pinnable.pin(adapter));
    }

    /// `iov` as `adapter` reaches it, through the latest registration that holds it.
    pub fn find(&self, iov: &Iov, adapter: &Arc<dyn Adapter>) -> Option<PinnedIov> {
        let entries = self.0.read();
        let longest = entries.memory.last_key_value()?.0.size_class;
        let near = (iov.len.checked_ilog2()?..=longest).flat_map(|size_class| {
            let reach = (1usize << size_class).saturating_mul(2);
            let first = Place { size_class, address: iov.address.saturating_sub(reach), serial: 0 };
            entries.memory.range(first..=Place { address: iov.address, serial: u64::MAX, ..first })
        });
        let holders = near.filter(|(_, known)| known.usage == PinUse::Local && known.holds(iov));
        let registration = holders.max_by_key(|(place, _)| place.serial)?.1.clone();
        drop(entries);
        let pin = registration.pin(adapter).ok()?;
        let address = pin.address + (iov.address - registration.memory.address) as u64;
        Some(PinnedIov { address, len: iov.len, pin, registration, is_withdrawn: false })
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        // In a forked child a lock may be held by a thread that is gone.
        if self.forks == weft_os::watch_forks() {
            self.table.0.write().memory.remove(&self.place);
            self.pinnable.close();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;

    /// Numbers its pins from 1, and refuses memory at address 0.
    #[derive(Default)]
    struct Counting(AtomicU32);

    impl Adapter for Counting {
        fn name(&self) -> &str {
            "counting"
        }
        fn pin(&self, memory: &Iov, _: PinUse) -> Result<Pin, PinError> {
            let key = self.0.fetch_add(1, Relaxed) + 1;
            if memory.address == 0 {
                return Err(PinError::Unsupported);
            }
            Ok(Pin::new(memory.address as u64, key, key, Access::all(), Box::new(())))
        }
    }

    fn host(address: usize, len: usize) -> Iov {
        Iov { address, len, device: None }
    }

    fn table() -> (Arc<PinTable>, Arc<Counting>, Arc<dyn Adapter>) {
        let (table, counting) = (Arc::<PinTable>::default(), Arc::<Counting>::default());
        let adapter: Arc<dyn Adapter> = counting.clone();
        table.add_adapter(&adapter);
        (table, counting, adapter)
    }

    #[test]
    fn the_latest_open_registration_that_holds_a_buffer_serves_it() {
        let (table, counting, adapter) = table();
        let mut random = fastrand::Rng::with_seed(1);
        let mut any = |least: usize| {
            let most = least << random.u32(1..8);
            host(random.usize(1..4 << 20), random.usize(least..most))
        };
        let mut open = Vec::new();
        for key in 1..=300 {
            let memory = any(LEAST_HOST_LEN);
            open.push((key, memory.clone(), table.register(memory, PinUse::Local)));
            if key % 3 == 0 {
                open.remove(key as usize * 7 % open.len());
            }
            for buffer in [any(1), any(LEAST_HOST_LEN), open[open.len() / 2].1.clone()] {
                let end = buffer.address + buffer.len;
                let holds =
                    |iov: &Iov| iov.address <= buffer.address && end <= iov.address + iov.len;
                let latest = open.iter().rfind(|(_, iov, _)| holds(iov));
                assert_eq!(
                    table.find(&buffer, &adapter).map(|found| (found.pin.lkey, found.address)),
                    latest.map(|(key, ..)| (*key, buffer.address as u64))
                );
            }
        }
        assert_eq!(counting.0.load(Relaxed), 300);
    }

    #[test]
    fn closing_revokes_the_pin_of_peers_and_leaves_that_of_a_transfer() {
        let ((table, _, adapter), memory) = (table(), host(4096, 1 << 20));
        let local = table.register(memory.clone(), PinUse::Local);
        let remote = table.register(memory.clone(), PinUse::Remote(Access::all())).unwrap();
        let (ours, theirs) = (table.find(&memory, &adapter), remote.pinnable.pin(&adapter));
        drop((local, remote));
        assert!(ours.unwrap().pin.handle.lock().is_some());
        assert!(theirs.unwrap().handle.lock().is_none());
    }

    #[test]
    fn a_withdrawn_pin_serves_no_new_transfer_and_is_revoked_after_its_last() {
        let ((table, _, adapter), memory) = (table(), host(4096, 1 << 20));
        let _registered = table.register(memory.clone(), PinUse::Local);
        let find = || table.find(&memory, &adapter).unwrap();
        let (mut first, mut second, other) = (find(), find(), find());
        assert!(!first.withdraw() && !second.withdraw());
        assert_eq!(find().pin.lkey, 2);
        assert!(other.pin.handle.lock().is_some());
        drop(other);
        assert!(first.withdraw() && second.pin.handle.lock().is_none());
    }

    #[test]
    fn memory_that_an_adapter_cannot_reach_is_tried_once() {
        let ((table, counting, adapter), memory) = (table(), host(0, 1 << 20));
        let _registered = table.register(memory.clone(), PinUse::Local);
        assert!(table.find(&memory, &adapter).is_none());
        assert_eq!(counting.0.load(Relaxed), 1);
    }
}
