//! Ranges of addresses, compared without overflow.

/// `len` bytes from `start`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct AddrRange {
    pub start: usize,
    pub len: usize,
}

impl AddrRange {
    pub fn new(start: usize, len: usize) -> AddrRange {
        AddrRange { start, len }
    }

    pub fn end(self) -> usize {
        self.start.saturating_add(self.len)
    }

    #[inline]
    pub fn covers(self, inner: AddrRange) -> bool {
        inner.start >= self.start
            && inner.len <= self.len
            && inner.start - self.start <= self.len - inner.len
    }

    pub fn overlaps(self, other: AddrRange) -> bool {
        self.start < other.end() && other.start < self.end()
    }
}
