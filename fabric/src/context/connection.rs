//! The state of an endpoint that has one peer, or that listens for those who want to be one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Cause;
use crate::address::Address;
use crate::link::PeerId;

/// The most bytes that go with a request to connect, or with its answer.
pub const CONNECTION_DATA_LIMIT: usize = 256;

/// What has happened to a connection, or at a listener.
#[derive(Debug)]
pub enum ConnectionEvent {
    /// An endpoint asks to connect.
    Request {
        /// What to answer it by.
        id: u64,
        /// Its full address.
        from: Address,
        /// What it sent along.
        data: Vec<u8>,
    },
    /// Operations may begin. The connecting side gets what the other sent along.
    Connected(Vec<u8>),
    /// The listener has said no, and sent this along.
    Rejected(Vec<u8>),
    /// There will be no connection.
    Failed(Cause),
    /// The connection has ended.
    Shutdown,
}

/// Takes events. It is called under a worker's lock, from any thread, and must make no call here.
pub type OnEvent = Arc<dyn Fn(ConnectionEvent) + Send + Sync>;

pub struct Connection {
    pub phase: Phase,
    pub on_event: OnEvent,
    /// Control messages, which wait until the transport can be called. Each holds its peer.
    pub outbox: Vec<(PeerId, Control, Vec<u8>)>,
    pub timeout: Duration,
}

/// Each phase holds the peers that it names.
pub enum Phase {
    /// Nothing has been asked of it yet.
    Idle,
    /// It takes up to `backlog` requests that have no answer.
    Listening {
        requests: BTreeMap<u64, PeerId>,
        next_id: u64,
        backlog: usize,
    },
    /// It has sent its request to a listener.
    Requesting(PeerId),
    /// It has been accepted with this data, and has greeted the accepting endpoint.
    Greeting(PeerId, Vec<u8>),
    /// It has accepted, and waits to be greeted until then.
    Accepting(PeerId, Instant),
    /// It has been greeted, and its own greeting is leaving.
    Confirming(PeerId),
    Connected(PeerId),
    Ended,
}

/// The kinds of control message.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Control {
    /// The sender's full address, then data.
    Request,
    /// The accepting endpoint's full address, then data.
    Accept,
    /// Data.
    Reject,
    /// Nothing.
    Greeting,
}

impl Phase {
    /// The peer that it talks to now.
    pub fn peer(&self) -> Option<PeerId> {
        match *self {
            Self::Idle | Self::Listening { .. } | Self::Ended => None,
            Self::Requesting(peer)
            | Self::Greeting(peer, _)
            | Self::Accepting(peer, _)
            | Self::Confirming(peer)
            | Self::Connected(peer) => Some(peer),
        }
    }

    pub fn is_handshake(&self) -> bool {
        self.peer().is_some() && !matches!(self, Self::Connected(_))
    }

    /// Whether whatever arrives is a control message, and none of the application's.
    pub fn expects_control(&self) -> bool {
        !matches!(self, Self::Confirming(_) | Self::Connected(_) | Self::Ended)
    }
}
