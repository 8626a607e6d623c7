//! Registered memory, as network adapters know it.
//!
//! An adapter reaches only memory that it has *pinned*, and pinning is slow. So memory is pinned when
//! the application registers it, and stays so until it closes the registration. Nothing else is ever
//! pinned: only the application knows for how long an address leads to the same pages.
//!
//! An operation reaches a pin only through a registration that it names. One that merely has the
//! same addresses may have been left open over memory that has since been freed.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weft_os::PerProcess;

use crate::{Access, Iov};

/// Less host memory than this fits a packet, and is always copied.
pub(crate) const LEAST_HOST_LEN: usize = 8 << 10;

/// How long memory that an adapter had no room for is left alone.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The tables that have had an adapter.
static TABLES: PerProcess<Mutex<Vec<Weak<PinTable>>>> = PerProcess::new();

/// Whose requests will name a pin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PinUse {
    /// This process's own. The pin outlives the registration until its last transfer ends.
    Local {
        /// Whether it is registered to be sent from, so that a receiver may read it.
        is_source: bool,
    },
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
    /// The key in a peer's, if peers may use it.
    pub rkey: Option<u32>,
    /// What those for whom it was made may do to the memory.
    pub access: Access,
    handle: Mutex<Option<Box<dyn Send>>>,
    is_revoked: AtomicBool,
    /// How many of its holders are [withdrawn](PinnedIov::withdraw).
    withdrawn: AtomicUsize,
}

impl Pin {
    /// A pin that lasts until `handle` drops.
    pub fn new(
        address: u64,
        lkey: u32,
        rkey: Option<u32>,
        access: Access,
        handle: Box<dyn Send>,
    ) -> Self {
        let (handle, is_revoked, withdrawn) = (Some(handle).into(), false.into(), 0.into());
        Self { address, lkey, rkey, access, handle, is_revoked, withdrawn }
    }

    /// Unpins the memory now. Requests that still name it fail.
    pub fn revoke(&self) {
        self.is_revoked.store(true, SeqCst);
        // The lock is held until the adapter has let go, so that a second caller waits for that too.
        *self.handle.lock() = None;
    }

    fn is_revoked(&self) -> bool {
        self.is_revoked.load(SeqCst)
    }
}

enum Attempt {
    Pinned(Arc<Pin>),
    Failed(PinError, Instant),
}

type Attempts = Vec<(Weak<dyn Adapter>, Attempt)>;

/// One run of registered memory, and its pins.
pub struct Pinnable {
    /// No other of its domain has had this number.
    pub(crate) serial: u64,
    memory: Iov,
    usage: PinUse,
    /// The latest attempt on each adapter. `None` once the registration is closed.
    attempts: Mutex<Option<Attempts>>,
}

impl fmt::Debug for Pinnable {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Pinnable").field(&self.memory).field(&self.usage).finish()
    }
}

impl Pinnable {
    /// `iov` as `adapter` reaches it, if it lies within this memory.
    pub(crate) fn reach(
        self: &Arc<Self>,
        iov: &Iov,
        adapter: &Arc<dyn Adapter>,
    ) -> Option<PinnedIov> {
        let pin = self.holds(iov).then(|| self.pin(adapter))?.ok()?;
        let address = pin.address + (iov.address - self.memory.address) as u64;
        Some(PinnedIov {
            address,
            len: iov.len,
            pin,
            registration: self.clone(),
            is_withdrawn: false,
        })
    }

    /// The pin on `adapter`, which is made if there is none.
    pub(crate) fn pin(&self, adapter: &Arc<dyn Adapter>) -> Result<Arc<Pin>, PinError> {
        let mut attempts = self.attempts.lock();
        let attempts = attempts.as_mut().ok_or(PinError::NotNow)?;
        let is_of_adapter =
            |known: &Weak<dyn Adapter>| std::ptr::addr_eq(known.as_ptr(), Arc::as_ptr(adapter));
        match attempts.iter().find(|(known, _)| is_of_adapter(known)).map(|(_, attempt)| attempt) {
            Some(Attempt::Pinned(pin)) if !pin.is_revoked() => return Ok(pin.clone()),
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
    pub(crate) fn revoke(&self) {
        self.attempts.lock().iter().flatten().for_each(|(_, attempt)| attempt.revoke());
    }

    /// Drops the pins that no transfer of this process holds.
    fn unpin_if_idle(&self) {
        if let Some(attempts) = &mut *self.attempts.lock() {
            attempts.retain(|(_, attempt)| !matches!(attempt, Attempt::Pinned(pin) if Arc::strong_count(pin) == 1));
        }
    }

    fn close(&self) {
        let attempts = self.attempts.lock().take();
        if matches!(self.usage, PinUse::Remote(_)) {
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
    /// Takes a new pin if this one has been revoked for the sake of another transfer.
    #[inline]
    pub fn renew(&mut self, adapter: &Arc<dyn Adapter>) {
        if self.pin.is_revoked()
            && !self.is_withdrawn
            && let Ok(pin) = self.registration.pin(adapter)
        {
            self.address = pin.address + (self.address - self.pin.address);
            self.pin = pin;
        }
    }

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

/// The registered memory of a domain, and the adapters of its endpoints.
#[derive(Default)]
pub(crate) struct PinTable(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    memory: BTreeMap<u64, Arc<Pinnable>>,
    adapters: Vec<Weak<dyn Adapter>>,
    serial: u64,
}

/// Keeps memory registered for adapters until it drops.
pub struct Registered {
    table: Arc<PinTable>,
    /// What the [buffers](crate::Buffer::add_pinnables) in it name.
    pub pinnable: Arc<Pinnable>,
    forks: u32,
}

impl PinTable {
    /// Pins `memory` on every adapter, present or to come, unless it is too short for that to pay.
    pub fn register(self: &Arc<Self>, memory: Iov, usage: PinUse) -> Option<Registered> {
        if memory.len < if memory.device.is_some() { 1 } else { LEAST_HOST_LEN } {
            return None;
        }
        let mut entries = self.0.lock();
        entries.serial += 1;
        let (serial, attempts) = (entries.serial, Some(Vec::new()).into());
        let pinnable = Arc::new(Pinnable { serial, memory, usage, attempts });
        entries.memory.insert(serial, pinnable.clone());
        let adapters: Vec<_> = entries.adapters.iter().filter_map(Weak::upgrade).collect();
        drop(entries);
        adapters.iter().for_each(|adapter| _ = pinnable.pin(adapter));
        Some(Registered { table: self.clone(), pinnable, forks: weft_os::watch_forks() })
    }

    /// Pins all registered memory on `adapter`, from now on too.
    pub fn add_adapter(self: &Arc<Self>, adapter: &Arc<dyn Adapter>) {
        add_once(&mut TABLES.get().lock(), self);
        if add_once(&mut self.0.lock().adapters, adapter) {
            self.memory().iter().for_each(|pinnable| _ = pinnable.pin(adapter));
        }
    }

    fn memory(&self) -> Vec<Arc<Pinnable>> {
        self.0.lock().memory.values().cloned().collect()
    }
}

/// False if `list` had it already.
fn add_once<T: ?Sized>(list: &mut Vec<Weak<T>>, added: &Arc<T>) -> bool {
    list.retain(|known| known.strong_count() > 0);
    let is_new = !list.iter().any(|known| std::ptr::addr_eq(known.as_ptr(), Arc::as_ptr(added)));
    list.extend(is_new.then(|| Arc::downgrade(added)));
    is_new
}

/// Makes room under the limit on locked memory, for what cannot be copied instead. The next
/// transfer that wants one of these pins makes it again, if there is still room.
pub fn unpin_idle_host_memory() {
    let tables: Vec<_> = TABLES.get().lock().iter().filter_map(Weak::upgrade).collect();
    let memory = tables.iter().flat_map(|table| table.memory());
    memory.filter(|known| known.memory.device.is_none()).for_each(|known| known.unpin_if_idle());
}

impl Drop for Registered {
    fn drop(&mut self) {
        // In a forked child a lock may be held by a thread that is gone.
        if self.forks == weft_os::watch_forks() {
            self.table.0.lock().memory.remove(&self.pinnable.serial);
            self.pinnable.close();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::*;

    const LOCAL: PinUse = PinUse::Local { is_source: true };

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
            Ok(Pin::new(memory.address as u64, key, Some(key), Access::all(), Box::new(())))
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
    fn a_registration_serves_what_lies_within_it_while_it_is_open() {
        let (table, _, adapter) = table();
        let registered = table.register(host(4096, 1 << 20), LOCAL).unwrap();
        let pinnable = registered.pinnable.clone();
        let reach =
            |address, len| pinnable.reach(&host(address, len), &adapter).map(|iov| iov.address);
        assert_eq!(
            [reach(4095, 2), reach(4097, 1 << 20), reach(5000, 9)],
            [None, None, Some(5000)]
        );
        drop(registered);
        assert_eq!(reach(5000, 9), None);
    }

    #[test]
    fn closing_revokes_the_pin_of_peers_and_leaves_that_of_a_transfer() {
        let ((table, _, adapter), memory) = (table(), host(4096, 1 << 20));
        let local = table.register(memory.clone(), LOCAL).unwrap();
        let remote = table.register(memory.clone(), PinUse::Remote(Access::all())).unwrap();
        let (ours, theirs) =
            (local.pinnable.reach(&memory, &adapter), remote.pinnable.pin(&adapter));
        drop((local, remote));
        assert!(ours.unwrap().pin.handle.lock().is_some());
        assert!(theirs.unwrap().handle.lock().is_none());
    }

    #[test]
    fn a_withdrawn_pin_serves_no_new_transfer_and_is_revoked_after_its_last() {
        let ((table, _, adapter), memory) = (table(), host(4096, 1 << 20));
        let registered = table.register(memory.clone(), LOCAL).unwrap();
        let reach = || registered.pinnable.reach(&memory, &adapter).unwrap();
        let (mut first, mut second, other) = (reach(), reach(), reach());
        assert!(!first.withdraw() && !second.withdraw());
        assert_eq!(reach().pin.lkey, 2);
        assert!(other.pin.handle.lock().is_some());
        drop(other);
        assert!(first.withdraw() && second.pin.handle.lock().is_none());
    }

    #[test]
    fn memory_that_an_adapter_cannot_reach_is_tried_once() {
        let ((table, counting, adapter), memory) = (table(), host(0, 1 << 20));
        let registered = table.register(memory.clone(), LOCAL).unwrap();
        assert!(registered.pinnable.reach(&memory, &adapter).is_none());
        assert_eq!(counting.0.load(Relaxed), 1);
    }
}
