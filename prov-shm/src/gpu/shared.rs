//! The allocations that a source has exported, and that its sink may have mapped.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use weft_fabric::hmem::Registration;
use weft_fabric::transport::{Core, Extent, TransferId, TransferMark};

/// How often an endpoint that shares GPU memory checks for mappings that it no longer needs.
pub const CLEANUP_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct SharedAllocations {
    by_id: HashMap<u64, Shared>,
    /// Those that offers have named, by their first address.
    offered: BTreeMap<usize, Offered>,
}

struct Shared {
    registration: Weak<Registration>,
    last_use: Instant,
}

struct Offered {
    id: u64,
    end: usize,
    /// The last transfer in it. Once that has completed, the addresses may be another allocation's.
    user: TransferMark,
}

impl SharedAllocations {
    pub fn contains(&self, id: u64) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    /// Notes a use of an allocation, through `registration`.
    pub fn insert(&mut self, id: u64, registration: &Arc<Registration>) {
        let shared =
            Shared { registration: Arc::downgrade(registration), last_use: Instant::now() };
        self.by_id.insert(id, shared);
    }

    /// Hands `add` the extents of a transfer's buffer, in order, and readies them to be read.
    /// `None` if one is not shared, or if `add` returns false.
    pub fn describe(
        &mut self,
        core: &mut Core,
        transfer: TransferId,
        mut add: impl FnMut(Extent) -> bool,
    ) -> Option<()> {
        let (mut id, mut addresses) = (0, 0..0);
        for position in 0..core.copier_and_iovs(transfer).1.len() {
            let (copier, iovs) = core.copier_and_iovs(transfer);
            let (mut next, len) = (iovs[position].address, iovs[position].len);
            copier.wait_for_writes(next, len);
            let end = next + len;
            while next < end {
                if !addresses.contains(&next) {
                    (id, addresses) = self.find(core, (transfer, position), next)?;
                }
                let len = end.min(addresses.end) - next;
                add(Extent { allocation: id, offset: next - addresses.start, len }).then_some(())?;
                next += len;
            }
        }
        Some(())
    }

    /// The id and the addresses of the shared allocation under `address`, which lies in the piece
    /// of a transfer's buffer at this position.
    fn find(
        &mut self,
        core: &mut Core,
        (transfer, position): (TransferId, usize),
        address: usize,
    ) -> Option<(u64, Range<usize>)> {
        let user = core.mark(transfer);
        if let Some((&start, offered)) = self.offered.range_mut(..=address).next_back()
            && address < offered.end
            && core.is_open(offered.user)
        {
            offered.user = user;
            return Some((offered.id, start..offered.end));
        }
        let (copier, iovs) = core.copier_and_iovs(transfer);
        let memory = iovs[position].device.as_ref().filter(|memory| memory.is_resident())?;
        let (id, addresses) = copier.allocation(memory, address).ok()?;
        if !self.contains(id) || !addresses.contains(&address) {
            return None;
        }
        self.insert(id, memory);
        self.offered.insert(addresses.start, Offered { id, end: addresses.end, user });
        Some((id, addresses))
    }

    /// Takes out the ids of those that are neither registered nor in use. Middleware may register a
    /// buffer anew for each message, so one that was used a moment ago stays.
    pub fn remove_unused(&mut self, core: &Core) -> impl Iterator<Item = u64> {
        for offered in self.offered.values().filter(|offered| core.is_open(offered.user)) {
            self.by_id.entry(offered.id).and_modify(|shared| shared.last_use = Instant::now());
        }
        self.offered.retain(|_, offered| core.is_open(offered.user));
        let unused = self.by_id.extract_if(|_, shared| {
            shared.registration.strong_count() == 0 && shared.last_use.elapsed() >= CLEANUP_INTERVAL
        });
        unused.map(|(id, _)| id)
    }
}
