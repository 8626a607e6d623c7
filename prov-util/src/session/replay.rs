//! The bytes that may have to be sent again. A *position* counts the bytes since the session began.

use std::collections::VecDeque;

use weft_fabric::Cause;

/// One direction of a session, from the oldest byte that is still needed.
#[derive(Default)]
pub struct Replay {
    bytes: VecDeque<u8>,
    /// The position of the first of them.
    start: u64,
    acknowledged: u64,
    /// The position up to which the present connection has taken them.
    sent: u64,
}

impl Replay {
    /// Adds to the stream.
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
    }

    /// How many bytes are kept.
    #[inline]
    pub fn kept(&self) -> usize {
        self.bytes.len()
    }

    /// The position at which the stream ends.
    #[inline]
    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    /// The position up to which the present connection has taken the stream.
    #[inline]
    pub fn sent(&self) -> u64 {
        self.sent
    }

    /// The position up to which the peer has the stream.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// How many bytes the present connection has yet to take.
    #[inline]
    pub fn waiting(&self) -> usize {
        (self.end() - self.sent) as usize
    }

    /// Those of them that come before the position `until`.
    #[inline]
    pub fn unsent(&self, until: u64) -> [&[u8]; 2] {
        let (from, to) = ((self.sent - self.start) as usize, (until - self.start) as usize);
        let (front, back) = self.bytes.as_slices();
        let (in_front, in_back) =
            (|at: usize| at.min(front.len()), |at: usize| at.saturating_sub(front.len()));
        [&front[in_front(from)..in_front(to)], &back[in_back(from)..in_back(to)]]
    }

    /// The present connection has taken `len` more.
    #[inline]
    pub fn advance(&mut self, len: usize) {
        self.sent += len as u64;
    }

    /// The peer says that it has the stream up to `position`.
    pub fn acknowledge(&mut self, position: u64) -> Result<(), Cause> {
        if position > self.end() {
            return Err(Cause::Protocol);
        }
        self.acknowledged = self.acknowledged.max(position);
        self.free();
        Ok(())
    }

    /// Starts again for a new connection, and returns the position at which that begins.
    pub fn rewind(&mut self) -> u64 {
        self.sent = self.acknowledged;
        self.free();
        self.sent
    }

    /// A connection cannot skip bytes, even if an earlier one has delivered them.
    fn free(&mut self) {
        let needed = self.acknowledged.min(self.sent);
        self.bytes.drain(..(needed - self.start) as usize);
        self.start = needed;
    }

    /// Frees the memory of a burst that is over.
    pub fn trim(&mut self) {
        self.free();
        if self.bytes.capacity() > 4 * self.bytes.len() {
            self.bytes.shrink_to(4096);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_connection_begins_where_the_peer_has_acknowledged() {
        let mut replay = Replay::default();
        replay.append(b"abcdefgh");
        replay.advance(6);
        replay.acknowledge(2).unwrap();
        assert_eq!((replay.kept(), replay.rewind()), (6, 2));

        // The first connection had delivered more, but the second is in the middle of it.
        replay.advance(1);
        replay.acknowledge(6).unwrap();
        replay.append(b"ij");
        assert_eq!(replay.unsent(replay.end()).concat(), b"defghij");
        assert_eq!(replay.acknowledge(11), Err(Cause::Protocol));
        assert_eq!((replay.acknowledge(1), replay.rewind(), replay.kept()), (Ok(()), 6, 4));
    }
}
