//! What the two ends of a GPU copy tell each other, as the payload of a [`Fields::Transport`] frame.

use smallvec::SmallVec;
use weft_fabric::hmem::Export;
use weft_prov_util::channel::{Fields, Frame, Pipe};
use zerocopy::{FromBytes, IntoBytes};

use super::arena::slots_of;

/// The first word of a control message, or of a remote descriptor, that concerns GPU memory.
pub const GPU: usize = 2;

/// How the sink wants its bytes. The source stages whatever it cannot export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Method {
    Ipc,
    /// The same, with descriptors even for allocations that the sink was given before.
    IpcWithDescriptors,
    Staged,
}

/// `Chunk`, `Iov` and `Skipped` each account for the next bytes of the flow that the frame names.
#[derive(Clone, Debug)]
pub enum Control {
    /// To the source: send the first `len` bytes of the flow.
    Request { len: usize, method: Method },
    /// To the source: these slots are free again, and this many descriptors are off the socket.
    Release { slots: u64, descriptors: usize },
    /// The next descriptor is the source's arena.
    Arena,
    /// The bytes are in the arena, from the start of this slot.
    Chunk { slot: usize, len: usize },
    /// The bytes can be imported, for as long as the source's count of invalidations stands.
    Iov { export: Export, has_descriptor: bool, invalidations: u32 },
    /// The bytes must be pulled through the ring.
    Skipped { len: usize },
    /// The source no longer shares this allocation.
    Forget { allocation: u64 },
}

impl Control {
    /// False if the ring has no room.
    pub fn send(&self, tx: &mut impl Pipe, key: u64) -> bool {
        let payload = self.encode();
        tx.write(Frame::new(Fields::Transport { key, value: 0 }, payload.len()), [&[], &payload])
    }

    fn encode(&self) -> SmallVec<[u8; 192]> {
        let fields = match *self {
            Self::Request { len, method } => [0, len as u64, method as u64],
            Self::Release { slots, descriptors } => [1, slots, descriptors as u64],
            Self::Arena => [2, 0, 0],
            Self::Chunk { slot, len } => [3, slot as u64, len as u64],
            Self::Iov { has_descriptor, invalidations, .. } => {
                [4, has_descriptor.into(), invalidations.into()]
            }
            Self::Skipped { len } => [5, len as u64, 0],
            Self::Forget { allocation } => [6, allocation, 0],
        };
        let mut bytes = SmallVec::from_slice(GPU.as_bytes());
        bytes.extend_from_slice(fields.as_bytes());
        if let Self::Iov { export, .. } = self {
            bytes.extend_from_slice(&export.to_bytes());
        }
        bytes
    }

    pub fn parse(payload: &[u8]) -> Option<Self> {
        let fields = payload.strip_prefix(GPU.as_bytes())?;
        let ([kind, first, second], rest) = <[u64; 3]>::read_from_prefix(fields).ok()?;
        let (a, b) = (first as usize, second as usize);
        Some(match kind {
            0 => Self::Request {
                len: a,
                method: *[Method::Ipc, Method::IpcWithDescriptors, Method::Staged].get(b)?,
            },
            1 => Self::Release { slots: first, descriptors: b },
            2 => Self::Arena,
            3 if slots_of(a, b).is_some() => Self::Chunk { slot: a, len: b },
            4 => {
                // Copied first, since the peer could change it between a check and its use.
                let export = Export::from_bytes(&<[u8; Export::LEN]>::try_from(rest).ok()?).ok()?;
                Self::Iov { export, has_descriptor: a != 0, invalidations: b as u32 }
            }
            5 => Self::Skipped { len: a },
            6 => Self::Forget { allocation: first },
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gpu::arena::{SLOT, SLOTS};

    #[test]
    fn a_chunk_must_lie_within_the_arena() {
        let parses = |slot, len| Control::parse(&Control::Chunk { slot, len }.encode()).is_some();
        assert!(parses(SLOTS - 1, SLOT) && parses(0, SLOTS * SLOT));
        assert!(!parses(SLOTS, 1) && !parses(SLOTS - 1, SLOT + 1) && !parses(0, 0));
        assert!(!parses(usize::MAX, 1) && !parses(1, usize::MAX));
    }

    #[test]
    fn a_message_that_is_cut_short_is_refused() {
        let whole = Control::Request { len: 1, method: Method::Staged }.encode();
        assert!(matches!(
            Control::parse(&whole),
            Some(Control::Request { len: 1, method: Method::Staged })
        ));
        assert!((0..whole.len()).all(|len| Control::parse(&whole[..len]).is_none()));
    }
}
