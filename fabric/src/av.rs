//! The address vector: small numbers for addresses.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashMap;
use parking_lot::RwLock;
use weft_os::SharedLog;

use crate::address::Address;
use crate::{Error, Result};

/// The number that an address vector gave to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Addr(pub u64);

impl Addr {
    /// Any source in a receive; an unknown source in a completion.
    pub const UNSPECIFIED: Self = Self(u64::MAX);
}

/// How many of the top bits of an [`Addr`] name a context of a scalable endpoint. Fewer than 64.
#[derive(Clone, Copy, Debug, Default)]
pub struct ContextBits(pub u32);

impl ContextBits {
    /// The endpoint's own number, and the index of the context.
    #[inline(always)]
    pub fn split(self, addr: Addr) -> (Addr, usize) {
        let index = addr.0 & (u64::MAX >> self.0);
        (Addr(index), (addr.0 ^ index).rotate_left(self.0) as usize)
    }

    /// Undoes [`Self::split`], if there are bits enough for `context`.
    pub(crate) fn join(self, addr: Addr, context: usize) -> Option<Addr> {
        (context >> self.0 == 0).then(|| Addr(addr.0 | (context as u64).rotate_right(self.0)))
    }
}

/// How an address vector behaves.
#[derive(Default)]
pub struct AvSpec {
    /// How its numbers name contexts.
    pub context_bits: ContextBits,
    /// Whether completions name a source only by its user id, and never by its number.
    pub has_user_ids: bool,
    /// Where processes that share it record their changes.
    pub log: Option<SharedLog>,
}

/// Numbers for addresses. It changes through its [`Domain`](crate::domain::Domain).
///
/// Processes that share one each have a table, and replay one log into it. They never reuse a
/// number, so one that has not caught up cannot mistake a peer for another.
#[derive(Default)]
pub struct AddressVector {
    spec: AvSpec,
    table: RwLock<Table>,
}

#[derive(Default)]
struct Table {
    entries: Vec<Option<Entry>>,
    numbers: HashMap<Address, u32>,
    /// fi_av(3): an insertion takes the first free index.
    vacant: BinaryHeap<Reverse<u32>>,
    /// The number that each record of the log has concerned.
    replayed: Vec<Addr>,
}

#[derive(Clone, Copy)]
struct Entry {
    address: Address,
    insertions: u32,
    user_id: Option<Addr>,
}

/// A record of the log is its kind and an address. Its length divides that of a page.
const RECORD_LEN: usize = (1 + Address::LEN).next_power_of_two();
const INSERTED: u8 = 1;
const REMOVED: u8 = 2;
const ABSENT: Error = Error::Invalid("the address is not in the address vector");

impl AddressVector {
    /// An empty one, or one with what other processes have put in its log.
    pub fn new(spec: AvSpec) -> Self {
        Self { spec, table: RwLock::default() }
    }

    /// How its numbers name contexts.
    pub fn context_bits(&self) -> ContextBits {
        self.spec.context_bits
    }

    /// The address behind a number.
    pub fn get(&self, addr: Addr) -> Result<Address> {
        self.catch_up();
        let (addr, context) = self.spec.context_bits.split(addr);
        let address = self.table.read().get(addr)?.address.context(context);
        address.ok_or(Error::Invalid("the endpoint at this address has no such context"))
    }

    /// The number of exactly this address, full or plain.
    pub(crate) fn find(&self, address: &Address) -> Option<Addr> {
        self.catch_up();
        self.table.read().find(address)
    }

    /// What completions call the peer with this number.
    pub(crate) fn source(&self, addr: Addr) -> Addr {
        let unnamed = if self.spec.has_user_ids { Addr::UNSPECIFIED } else { addr };
        let entry = self.table.read().get(addr).copied();
        entry.map_or(Addr::UNSPECIFIED, |entry| entry.user_id.unwrap_or(unnamed))
    }

    pub(crate) fn set_user_id(&self, addr: Addr, user_id: Addr) -> Result<()> {
        self.catch_up();
        let mut table = self.table.write();
        let entry = table.entries.get_mut(addr.0 as usize).and_then(Option::as_mut);
        entry.ok_or(ABSENT)?.user_id = Some(user_id);
        Ok(())
    }

    pub(crate) fn insert(&self, address: Address, user_id: Option<Addr>) -> Result<Addr> {
        let mut table = self.table.write();
        let addr = match &self.spec.log {
            None => table.insert(address),
            Some(log) => {
                table.append(log, INSERTED, &address)?;
                table.find(&address).ok_or(ABSENT)?
            }
        };
        if let Some(entry) = &mut table.entries[addr.0 as usize] {
            entry.user_id = user_id.or(entry.user_id);
        }
        Ok(addr)
    }

    /// Undoes one insertion. True if that was the last of its address.
    pub(crate) fn remove(&self, addr: Addr) -> Result<bool> {
        self.catch_up();
        let mut table = self.table.write();
        let address = table.get(addr)?.address;
        match &self.spec.log {
            Some(log) => table.append(log, REMOVED, &address)?,
            None if table.remove(addr) => table.vacant.push(Reverse(addr.0 as u32)),
            None => {}
        }
        Ok(table.get(addr).is_err())
    }

    #[inline]
    pub(crate) fn is_shared(&self) -> bool {
        self.spec.log.is_some()
    }

    /// The numbers that the log has concerned after its first `skipped` records, each with its
    /// address if it still has one.
    pub(crate) fn changes(&self, skipped: usize) -> Vec<(Addr, Option<Address>)> {
        self.catch_up();
        let table = self.table.read();
        let now = |&addr: &Addr| (addr, table.get(addr).ok().map(|entry| entry.address));
        table.replayed[skipped..].iter().map(now).collect()
    }

    fn catch_up(&self) {
        if let Some(log) = &self.spec.log {
            self.table.write().replay(log);
        }
    }
}

impl Table {
    fn insert(&mut self, address: Address) -> Addr {
        let index = *self.numbers.entry(address.canonical()).or_insert_with(|| {
            self.vacant.pop().map_or(self.entries.len() as u32, |Reverse(index)| index)
        }) as usize;
        if index == self.entries.len() {
            self.entries.push(None);
        }
        let new = Entry { address, insertions: 0, user_id: None };
        self.entries[index].get_or_insert(new).insertions += 1;
        Addr(index as u64)
    }

    /// True if that has freed the number, which must have an entry.
    fn remove(&mut self, addr: Addr) -> bool {
        let slot = &mut self.entries[addr.0 as usize];
        let removed = slot.take_if(|entry| {
            entry.insertions -= 1;
            entry.insertions == 0
        });
        removed.and_then(|entry| self.numbers.remove(&entry.address.canonical())).is_some()
    }

    fn get(&self, addr: Addr) -> Result<&Entry> {
        self.entries.get(addr.0 as usize).and_then(Option::as_ref).ok_or(ABSENT)
    }

    fn find(&self, address: &Address) -> Option<Addr> {
        self.numbers.get(&address.canonical()).map(|&index| Addr(index.into()))
    }

    fn append(&mut self, log: &SharedLog, kind: u8, address: &Address) -> Result<()> {
        let mut record = [0; RECORD_LEN];
        record[0] = kind;
        record[1..=Address::LEN].copy_from_slice(&address.to_bytes());
        log.append(&record)?;
        self.replay(log);
        Ok(())
    }

    fn replay(&mut self, log: &SharedLog) {
        let mut bytes = [0; 16 * RECORD_LEN];
        while let offset = (self.replayed.len() * RECORD_LEN) as u64
            && let Ok(len @ RECORD_LEN..) = log.read_at(offset, &mut bytes)
        {
            for record in bytes[..len].chunks_exact(RECORD_LEN) {
                let addr = match (record[0], Address::from_bytes(&record[1..=Address::LEN])) {
                    (INSERTED, Ok(address)) => Some(self.insert(address)),
                    (REMOVED, Ok(address)) => {
                        self.find(&address).inspect(|&addr| _ = self.remove(addr))
                    }
                    _ => None,
                };
                self.replayed.push(addr.unwrap_or(Addr::UNSPECIFIED));
            }
        }
    }
}
