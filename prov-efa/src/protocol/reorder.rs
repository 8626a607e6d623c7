//! Putting messages and atomics back in the order of their ids, which wrap.

use std::cmp::Ordering;

use foldhash::HashMap;

/// What keeping a packet costs besides its bytes.
const OVERHEAD: usize = 160;

/// The packets that have overtaken the next message of one peer.
pub struct Reorder {
    next: u32,
    early: HashMap<u32, Vec<Box<[u8]>>>,
    bytes: usize,
}

impl Reorder {
    pub fn new(first: u32) -> Self {
        Self { next: first, early: HashMap::default(), bytes: 0 }
    }

    /// Whether `msg_id` has had its turn, has it now, or must wait.
    #[inline]
    pub fn turn(&self, msg_id: u32) -> Ordering {
        msg_id.wrapping_sub(self.next).cast_signed().cmp(&0)
    }

    /// The memory that the waiting packets take up.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Keeps a packet until its turn.
    pub fn keep(&mut self, msg_id: u32, packet: &[u8]) {
        self.bytes += OVERHEAD + packet.len();
        self.early.entry(msg_id).or_insert_with(|| Vec::with_capacity(1)).push(packet.into());
    }

    /// Ends the present turn, and returns the packets that have waited for the next.
    #[inline]
    pub fn advance(&mut self) -> Option<Vec<Box<[u8]>>> {
        self.next = self.next.wrapping_add(1);
        if self.bytes == 0 {
            return None;
        }
        let packets = self.early.remove(&self.next)?;
        self.bytes -= packets.iter().map(|packet| OVERHEAD + packet.len()).sum::<usize>();
        Some(packets)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_wrap() {
        let mut reorder = Reorder::new(u32::MAX);
        let turns = [u32::MAX - 1, u32::MAX, 0].map(|msg_id| reorder.turn(msg_id));
        assert_eq!(turns, [Ordering::Less, Ordering::Equal, Ordering::Greater]);
        reorder.keep(0, b"early");
        assert_eq!(reorder.advance(), Some(vec![b"early"[..].into()]));
        assert_eq!((reorder.turn(u32::MAX), reorder.bytes()), (Ordering::Less, 0));
    }
}
