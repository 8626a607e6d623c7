//! Spare packet buffers, so that a packet costs no allocation.

/// The most memory that they keep.
const LIMIT: usize = 8 << 20;

#[derive(Default)]
pub struct Pool {
    spare: Vec<Vec<u8>>,
    bytes: usize,
}

impl Pool {
    #[inline]
    pub fn take(&mut self) -> Vec<u8> {
        let buffer = self.spare.pop().unwrap_or_default();
        self.bytes -= buffer.capacity();
        buffer
    }

    pub fn copy_of(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut buffer = self.take();
        buffer.extend_from_slice(bytes);
        buffer
    }

    #[inline]
    pub fn give(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() > 0 && self.bytes + buffer.capacity() <= LIMIT {
            self.bytes += buffer.capacity();
            buffer.clear();
            self.spare.push(buffer);
        }
    }
}
