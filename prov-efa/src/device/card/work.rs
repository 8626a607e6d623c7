//! What the card is asked to do.

use std::sync::Arc;

use weft_fabric::pinning::Pin;
use weft_fabric::transport::TransferId;

use super::queue::Remote;
use crate::device::lent::Lent;
use crate::device::{Destination, Outgoing};

/// What waits for a place in the send queue.
pub enum Waiting {
    Packet(Outgoing),
    /// One part of a read or a write.
    Rdma {
        local: Destination,
        remote: Remote,
        len: usize,
        is_read: bool,
    },
}

impl Waiting {
    pub fn len(&self) -> usize {
        if let Self::Packet(packet) = self { packet.len() } else { 0 }
    }

    pub fn needs(&self, transfer: TransferId) -> bool {
        match self {
            Self::Packet(packet) => packet.borrows(transfer),
            Self::Rdma { local, .. } => local.transfer == transfer,
        }
    }
}

/// What has a place in the send queue.
pub struct Posted {
    /// `None` once the link is gone.
    pub link: Option<u32>,
    pub work: Work,
    /// The transfer whose buffer the card uses, until that is released.
    pub transfer: Option<TransferId>,
    /// Keeps that buffer registered for as long as the card may touch it.
    pub pin: Option<Arc<Pin>>,
    /// How many requests came before it.
    pub serial: u64,
    /// Whether a wait for it has been given up, so that no further one is tried.
    pub is_overdue: bool,
}

pub enum Work {
    /// The slot has the packet's own bytes, and after them `copied` of payload.
    Packet { packet: Outgoing, copied: usize },
    /// One part of a read or a write.
    Rdma { flow_id: u32, is_read: bool },
    /// A read from the request's own slot, or from that of a packet.
    LocalRead { flow_id: u32, _source: Option<Lent> },
}
