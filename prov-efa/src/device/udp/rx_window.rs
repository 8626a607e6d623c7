//! The receiving half of a link: which datagrams have come, and when to say so.

use arrayvec::ArrayVec;

use super::wire::{ACK_REQUEST, Header, SPAN, is_after};

#[derive(Default)]
pub struct RxWindow {
    /// Every sequence number before this has arrived.
    pub next: u32,
    /// The latest stamp that has arrived.
    pub echo: u32,
    /// A bit for each later number that has arrived, at that number modulo [`SPAN`].
    ahead: [u64; SPAN / 64],
    count_ahead: u32,
    /// Whether an acknowledgement must be sent before the poll is over.
    pub ack_pending: bool,
    /// Whether a datagram was refused since the last acknowledgement.
    pub was_not_ready: bool,
}

impl RxWindow {
    fn bit(sequence: u32) -> (usize, u64) {
        (sequence as usize % SPAN / 64, 1 << (sequence % 64))
    }

    fn has(&self, sequence: u32) -> bool {
        let (word, bit) = Self::bit(sequence);
        self.ahead[word] & bit != 0
    }

    fn flip(&mut self, sequence: u32) {
        let (word, bit) = Self::bit(sequence);
        self.ahead[word] ^= bit;
    }

    /// Records a datagram's stamp, and its request for an acknowledgement.
    #[inline]
    pub fn on_header(&mut self, header: &Header) {
        if is_after(header.stamp.get(), self.echo) {
            self.echo = header.stamp.get();
        }
        self.ack_pending |= header.flags & ACK_REQUEST != 0;
    }

    /// Whether the datagram with `sequence` is new and taken. With `in_order_only`, none is
    /// that has overtaken another.
    #[inline]
    pub fn take(&mut self, sequence: u32, in_order_only: bool) -> bool {
        if sequence == self.next {
            self.next = self.next.wrapping_add(1);
            while self.count_ahead > 0 && self.has(self.next) {
                self.flip(self.next);
                (self.next, self.count_ahead) = (self.next.wrapping_add(1), self.count_ahead - 1);
            }
            return true;
        }
        // Something was lost, or an acknowledgement was.
        self.ack_pending = true;
        let is_new = (sequence.wrapping_sub(self.next) as usize) < SPAN && !self.has(sequence);
        self.was_not_ready |= is_new && in_order_only;
        if is_new && !in_order_only {
            self.flip(sequence);
            self.count_ahead += 1;
        }
        is_new && !in_order_only
    }

    /// Whether the header of any datagram says all that there is to say.
    #[inline]
    pub fn is_cumulative(&self) -> bool {
        self.count_ahead == 0 && !self.was_not_ready
    }

    /// A bit for each number from [`Self::next`] to the last that has arrived.
    pub fn bitmap(&self) -> ArrayVec<u8, { SPAN / 8 }> {
        let (mut bitmap, mut left) = (ArrayVec::new(), self.count_ahead);
        while left > 0 {
            let first = self.next.wrapping_add(8 * bitmap.len() as u32);
            let byte = (0..8)
                .fold(0, |byte, bit| byte | u8::from(self.has(first.wrapping_add(bit))) << bit);
            left -= byte.count_ones();
            bitmap.push(byte);
        }
        bitmap
    }
}
