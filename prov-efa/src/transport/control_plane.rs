//! The TCP side of an endpoint: its listener, and a [`ControlConnection`] for each link.

use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;
use weft_fabric::address::Address;
use weft_fabric::transport::PeerId;
use weft_fabric::{Cause, Result};
use weft_os::Poller;
use weft_prov_util::auth::Identity;
use weft_prov_util::stream::linger::{self, TxBuffer};
use weft_prov_util::stream::{Acceptor, Connector};

use crate::control::{ControlConnection, ControlMessage, PROTOCOL};
use crate::device::Device;

/// Its tables are indexed by link.
pub struct ControlPlane {
    pub acceptor: Acceptor,
    pub identity: Identity,
    timeout: Duration,
    pub connectors: HashMap<u32, Connector>,
    pub controls: HashMap<u32, ControlConnection>,
}

impl ControlPlane {
    pub fn open(
        identity: &mut Identity,
        socket_addr: SocketAddr,
        poller: &Poller,
        timeout: Duration,
    ) -> Result<Self> {
        let (acceptor, port) = Acceptor::open(PROTOCOL, socket_addr, poller, timeout)?;
        identity.set_port(port);
        let (connectors, controls) = Default::default();
        Ok(Self { acceptor, identity: identity.clone(), timeout, connectors, controls })
    }

    /// Whether no connection is being made.
    pub fn is_idle(&self) -> bool {
        self.connectors.is_empty() && !self.acceptor.has_pending()
    }

    pub fn connect(
        &mut self,
        index: u32,
        peer: PeerId,
        address: Address,
        poller: &mut Poller,
    ) -> Result<(), Cause> {
        let mut connector = Connector::new(PROTOCOL, peer, address, index.into(), self.timeout);
        // A first step cannot be the last: it neither succeeds nor gives up.
        connector.advance(poller, &self.identity)?;
        self.connectors.insert(index, connector);
        Ok(())
    }

    pub fn forget(&mut self, index: u32, poller: &Poller) {
        self.connectors.remove(&index);
        if let Some(control) = self.controls.remove(&index) {
            poller.ignore(control.socket());
        }
    }

    pub fn forward_unacknowledged(&mut self, device: &mut dyn Device) {
        for (&index, control) in &mut self.controls {
            device.unacknowledged(index, &mut |bytes| {
                control.queue(ControlMessage::Forwarded, bytes)
            });
        }
    }

    /// See [`linger::flush`].
    pub fn flush(&mut self) -> bool {
        linger::flush(self.controls.values_mut())
    }

    pub fn close(mut self) {
        self.controls.values_mut().for_each(|control| control.queue(ControlMessage::Closing, &[]));
        linger::close(self.controls.into_values().collect(), self.timeout);
    }
}
