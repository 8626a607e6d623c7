//! A value for each number that an operation may name its peer by.

use crate::Addr;
use crate::av::ContextBits;

/// What the address of an operation means to an endpoint.
#[derive(Clone, Copy)]
pub enum Addressing {
    /// It is a number of the address vector.
    Numbered(ContextBits),
    /// Every address stands for number 0, the other end of the connection.
    Connected,
}

/// The usual address is an index. Any other is out of range as one, so it is told apart only after
/// the bounds check, and costs the usual address nothing.
pub struct AddrMap<V> {
    by_index: Vec<V>,
    /// The same for each context of scalable endpoints. That for context 0 stays empty.
    by_context: Vec<Vec<V>>,

    addressing: Addressing,
    vacant: V,
}

impl<V: Copy> AddrMap<V> {
    pub fn new(addressing: Addressing, vacant: V) -> Self {
        Self { by_index: Vec::new(), by_context: Vec::new(), addressing, vacant }
    }

    /// The value, if `addr` is the usual kind.
    #[inline(always)]
    pub fn at_index(&self, addr: Addr) -> Option<V> {
        self.by_index.get(addr.0 as usize).copied()
    }

    #[inline(always)]
    pub fn get(&self, addr: Addr) -> V {
        self.at_index(addr).unwrap_or_else(
            #[inline(always)]
            || {
                std::hint::cold_path();
                let found = match self.addressing {
                    Addressing::Connected => self.by_index.first(),
                    Addressing::Numbered(bits) => {
                        let (Addr(index), context) = bits.split(addr);
                        self.by_context.get(context).and_then(|row| row.get(index as usize))
                    }
                };
                found.copied().unwrap_or(self.vacant)
            },
        )
    }

    /// The place of a number that has been [set](Self::set).
    #[inline(always)]
    pub fn get_mut(&mut self, addr: Addr) -> Option<&mut V> {
        match self.split(addr) {
            (Addr(index), 0) => self.by_index.get_mut(index as usize),
            (Addr(index), context) => self.by_context.get_mut(context)?.get_mut(index as usize),
        }
    }

    /// `addr` must be in the address vector.
    pub fn set(&mut self, addr: Addr, value: V) {
        let (Addr(index), context) = self.split(addr);
        let index = index as usize;
        let row = if context == 0 {
            &mut self.by_index
        } else {
            self.by_context.resize_with(self.by_context.len().max(context + 1), Vec::new);
            &mut self.by_context[context]
        };
        row.resize(row.len().max(index + 1), self.vacant);
        row[index] = value;
    }

    pub fn clear(&mut self) {
        let rows = self.by_context.iter_mut().chain([&mut self.by_index]);
        rows.for_each(|row| row.fill(self.vacant));
    }

    #[inline(always)]
    fn split(&self, addr: Addr) -> (Addr, usize) {
        match self.addressing {
            Addressing::Numbered(bits) => bits.split(addr),
            Addressing::Connected => (addr, 0),
        }
    }
}
