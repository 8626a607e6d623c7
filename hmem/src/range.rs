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

    /// The shortest range that covers both. An empty one is left out.
    pub fn hull(self, other: AddrRange) -> AddrRange {
        if self.len == 0 || other.len == 0 {
            return if self.len == 0 { other } else { self };
        }
        let start = self.start.min(other.start);
        AddrRange::new(start, self.end().max(other.end()) - start)
    }

    /// The whole pages of this size that it touches.
    pub fn pages(self, page: usize) -> AddrRange {
        let start = self.start - self.start % page;
        AddrRange::new(start, self.end().next_multiple_of(page) - start)
    }

    pub fn overlaps(self, other: AddrRange) -> bool {
        self.start < other.end() && other.start < self.end()
    }
}
