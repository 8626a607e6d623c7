//! What the card is asked to do.

use weft_fabric::transport::TransferId;

use super::queue::Remote;
use super::verbs::Sge;
use crate::device::{Destination, Outgoing};

/// What takes a place in the send queue.
pub enum Work {
    Send(Outgoing),
    /// One part of a read.
    Read {
        local: Sge,
        remote: Remote,
        into: Destination,
    },
    /// A read from the slot itself.
    LocalRead(Destination),
}

impl Work {
    pub fn len(&self) -> usize {
        if let Self::Send(packet) = self { packet.len() } else { 0 }
    }

    pub fn fills(&self, transfer: TransferId) -> bool {
        matches!(self, Self::Read { into, .. } | Self::LocalRead(into) if into.transfer == transfer)
    }

    pub fn needs(&self, transfer: TransferId) -> bool {
        self.fills(transfer) || matches!(self, Self::Send(packet) if packet.borrows(transfer))
    }
}
