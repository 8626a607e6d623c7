//! The address vector: small numbers for addresses.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use foldhash::HashMap;
use parking_lot::RwLock;

use crate::address::Address;
use crate::{Error, Result};

/// The number that an address vector gave to an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Addr(pub u64);

impl Addr {
    /// Any source in a receive; an unknown source in a completion.
    pub const UNSPECIFIED: Self = Self(u64::MAX);
}

/// Numbers for addresses. It changes through its [`Domain`](crate::domain::Domain).
#[derive(Default)]
pub struct AddressVector(RwLock<Table>);

#[derive(Default)]
struct Table {
    /// Each address with the number of times it was inserted.
    entries: Vec<Option<(Address, u32)>>,
    numbers: HashMap<Address, u32>,
    /// fi_av(3): an insertion takes the first free index.
    vacant: BinaryHeap<Reverse<u32>>,
}

impl AddressVector {
    /// The address behind a number.
    pub fn get(&self, addr: Addr) -> Result<Address> {
        self.0.read().get(addr).copied()
    }

    /// The number of exactly this address, full or plain.
    pub(crate) fn find(&self, address: &Address) -> Option<Addr> {
        self.0.read().numbers.get(&address.canonical()).map(|&index| Addr(index.into()))
    }

    pub(crate) fn insert(&self, address: Address) -> Addr {
        self.0.write().insert(address)
    }

    /// Undoes one insertion. True if that was the last of its address.
    pub(crate) fn remove(&self, addr: Addr) -> Result<bool> {
        self.0.write().remove(addr)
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
        self.entries[index].get_or_insert((address, 0)).1 += 1;
        Addr(index as u64)
    }

    fn remove(&mut self, addr: Addr) -> Result<bool> {
        let address = *self.get(addr)?;
        let entry = &mut self.entries[addr.0 as usize];
        if let Some((_, insertions @ 2..)) = entry {
            *insertions -= 1;
            return Ok(false);
        }
        *entry = None;
        self.numbers.remove(&address.canonical());
        self.vacant.push(Reverse(addr.0 as u32));
        Ok(true)
    }

    fn get(&self, addr: Addr) -> Result<&Address> {
        match self.entries.get(addr.0 as usize) {
            Some(Some((address, _))) => Ok(address),
            _ => Err(Error::Invalid("the address is not in the address vector")),
        }
    }
}
