//! Remote read, which the exposing end serves as it polls.

use std::collections::VecDeque;

use foldhash::HashMap;
use weft_fabric::transport::{Core, TransferId};
use weft_fabric::{Cause, RmaIov};

use super::tx_window::{Entry, Payload, TxWindow};
use super::wire::{Header, Kind, ReadData, ReadId, ReadRequest};
use crate::device::{Destination, ZeroCopy};

/// The reads of one link. Both tables are indexed by transfer.
#[derive(Default)]
pub struct Reads {
    /// Buffers that the peer may read, once, with their keys.
    exposed: HashMap<u32, (TransferId, u64)>,
    serial: u32,
    /// Whether a packet has gone since the last bytes served, which then get a turn even in a backlog.
    pub is_due: bool,
    serving: VecDeque<ServedRead>,
    ours: HashMap<u32, Read>,
}

struct ServedRead {
    id: ReadId,
    rest: ZeroCopy,
    done: usize,
}

struct Read {
    into: Destination,
    len: usize,
    missing: usize,
}

fn slot(transfer: TransferId) -> u32 {
    transfer.index() as u32
}

impl Reads {
    pub fn expose(&mut self, transfer: TransferId, len: usize) -> RmaIov {
        self.serial = self.serial.wrapping_add(1);
        let key = u64::from(self.serial) << 32 | u64::from(slot(transfer));
        self.exposed.insert(slot(transfer), (transfer, key));
        RmaIov::new(0, len, key)
    }

    pub fn release(&mut self, transfer: TransferId) {
        self.exposed.remove(&slot(transfer));
        self.ours.remove(&slot(transfer));
        self.serving.retain(|served| served.rest.transfer != transfer);
    }

    /// The request for a new read.
    pub fn begin(&mut self, source: RmaIov, into: Destination) -> Entry {
        let len = source.len.get() as usize;
        self.ours.insert(slot(into.transfer), Read { into, len, missing: len });
        let id = ReadId { slot: slot(into.transfer).into(), flow_id: into.flow_id.into() };
        let request = ReadRequest { id, key: source.key, offset: source.address, len: source.len };
        Entry::new(Kind::ReadRequest, &request, Payload::Nothing, None)
    }

    /// Takes up a peer's request, or returns the refusal.
    pub fn request(
        &mut self,
        core: &Core,
        ReadRequest { id, key, offset, len }: ReadRequest,
    ) -> Option<Entry> {
        let (offset, len, key) = (offset.get() as usize, len.get() as usize, key.get());
        match self.exposed.get(&(key as u32)) {
            Some(&(transfer, expected))
                if key == expected
                    && len > 0
                    && offset.saturating_add(len) <= core.buffer(transfer).len() =>
            {
                self.exposed.remove(&(key as u32));
                self.serving.push_back(ServedRead {
                    id,
                    rest: ZeroCopy { transfer, offset, len },
                    done: 0,
                });
                None
            }
            _ => Some(Entry::new(Kind::ReadRefusal, &id, Payload::Nothing, None)),
        }
    }

    pub fn is_serving(&self) -> bool {
        !self.serving.is_empty()
    }

    /// Gives the window as many datagrams of up to `datagram` bytes as it can send at once.
    pub fn serve(&mut self, core: &Core, window: &mut TxWindow, datagram: usize) {
        while let Some(ServedRead { id, rest, done }) = self.serving.front_mut()
            && (std::mem::take(&mut self.is_due) || window.backlog() == 0)
        {
            let most = rest.len.min(datagram - Header::LEN - size_of::<ReadData>());
            let len = ZeroCopy { len: most, ..*rest }.bytes(core).len();
            let data = ReadData { id: *id, offset: (*done as u64).into() };
            window.push(Entry::new(
                Kind::ReadData,
                &data,
                Payload::ZeroCopy(ZeroCopy { len, ..*rest }),
                None,
            ));
            (rest.offset, rest.len, *done) = (rest.offset + len, rest.len - len, *done + len);
            if rest.len == 0 {
                self.serving.pop_front();
            }
        }
    }

    fn find(&mut self, id: ReadId) -> Option<&mut Read> {
        self.ours.get_mut(&id.slot.get()).filter(|read| read.into.flow_id == id.flow_id.get())
    }

    /// Stores bytes that were asked for. True if they are the last.
    pub fn store(&mut self, core: &mut Core, data: ReadData, bytes: &[u8]) -> Result<bool, Cause> {
        let Some(read) = self.find(data.id) else { return Ok(false) };
        let offset = data.offset.get() as usize;
        if offset.saturating_add(bytes.len()) > read.len || bytes.len() > read.missing {
            return Err(Cause::Protocol);
        }
        core.store(read.into.transfer, read.into.offset + offset, bytes);
        read.missing -= bytes.len();
        Ok(read.missing == 0 && self.end(data.id))
    }

    /// Forgets a read. False if there is none.
    pub fn end(&mut self, id: ReadId) -> bool {
        self.find(id).is_some() && self.ours.remove(&id.slot.get()).is_some()
    }
}
