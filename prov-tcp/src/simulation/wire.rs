//! A simulated connection.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut, Read};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;
use weft_prov_util::stream::Wire;

/// The bytes on their way from one end.
pub struct Direction {
    pub bytes: VecDeque<u8>,
    pub capacity: usize,
    /// How many of them the receiver's host holds. The rest are still at the sender's.
    pub host_room: usize,
    /// The most that one read brings.
    pub read_len: usize,
    /// The connection is reset once this many more have been read.
    pub cut_after: Option<usize>,
}

pub struct State {
    /// By the end that sends.
    pub directions: [Direction; 2],
    /// Whatever has not been read is lost.
    pub is_cut: bool,
}

#[derive(Clone)]
pub struct Cable(Arc<Mutex<State>>);

pub struct End(Cable, usize);

impl Cable {
    pub fn new() -> Self {
        let direction = || Direction {
            bytes: VecDeque::new(),
            capacity: 256 << 10,
            host_room: usize::MAX,
            read_len: usize::MAX,
            cut_after: None,
        };
        Self(Arc::new(Mutex::new(State { directions: [direction(), direction()], is_cut: false })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    pub fn end(&self, side: usize) -> Arc<dyn Wire> {
        Arc::new(End(self.clone(), side))
    }
}

impl Wire for End {
    fn send(&self, parts: &[IoSlice]) -> Result<usize, Errno> {
        let mut state = self.0.state();
        if state.is_cut {
            return Err(Errno::PIPE);
        }
        let Direction { bytes, capacity, .. } = &mut state.directions[self.1];
        let before = bytes.len();
        for part in parts {
            bytes.extend(&part[..part.len().min(capacity.saturating_sub(bytes.len()))]);
        }
        if bytes.len() == before && !parts.is_empty() {
            Err(Errno::AGAIN)
        } else {
            Ok(bytes.len() - before)
        }
    }

    fn receive(&self, parts: &mut [IoSliceMut]) -> Result<usize, Errno> {
        let state = &mut *self.0.state();
        let direction = &mut state.directions[1 - self.1];
        state.is_cut |= direction.cut_after == Some(0);
        if state.is_cut {
            return Err(Errno::CONNRESET);
        }
        let most = direction
            .bytes
            .len()
            .min(direction.read_len)
            .min(direction.cut_after.unwrap_or(usize::MAX));
        let mut len = 0;
        for part in parts {
            let count = part.len().min(most - len);
            direction.bytes.read_exact(&mut part[..count]).unwrap();
            len += count;
        }
        direction.cut_after = direction.cut_after.map(|left| left - len);

        if len == 0 { Err(Errno::AGAIN) } else { Ok(len) }
    }

    fn unsent(&self) -> u64 {
        self.undelivered()
    }

    fn undelivered(&self) -> u64 {
        let direction = &self.0.state().directions[self.1];
        direction.bytes.len().saturating_sub(direction.host_room) as u64
    }

    fn shut_down(&self) {}
}
