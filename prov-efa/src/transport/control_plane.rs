//! The TCP side of an endpoint: its listener, and a [`ControlConnection`] for each link.

use std::net::SocketAddr;

use foldhash::HashMap;
use weft_fabric::address::Address;
use weft_fabric::settings::Settings;
use weft_fabric::transport::PeerId;
use weft_fabric::{Cause, Result};
use weft_os::Poller;
use weft_prov_util::auth::Identity;
use weft_prov_util::session::linger::{self, Linger};
use weft_prov_util::stream::{Acceptor, Connector, Service};

use crate::control::{ControlConnection, ControlMessage, PROTOCOL};
use crate::device::Device;

/// Its tables are indexed by link, which is also the token of the link's sockets.
pub struct ControlPlane {
    pub acceptor: Acceptor,
    pub connectors: HashMap<u32, (PeerId, Box<Connector>)>,
    pub controls: HashMap<u32, (PeerId, Box<ControlConnection>)>,
}

impl ControlPlane {
    pub fn open(
        identity: &mut Identity,
        socket_addr: SocketAddr,
        poller: &Poller,
        settings: &Settings,
    ) -> Result<Self> {
        let acceptor =
            Acceptor::open(Service::Control(PROTOCOL), identity, socket_addr, settings, poller)?;
        Ok(Self { acceptor, connectors: HashMap::default(), controls: HashMap::default() })
    }

    /// Whether no first connection is being made.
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
        let mut connector = Connector::open(&self.acceptor.config, address, index.into())?;
        connector.advance(Some(poller), &self.acceptor.config)?;
        self.acceptor.remember(connector.ticket(), index);
        self.connectors.insert(index, (peer, connector));
        Ok(())
    }

    pub fn forget(&mut self, index: u32, poller: &Poller) {
        if let Some((_, connector)) = self.connectors.remove(&index) {
            self.acceptor.forget(connector.ticket());
        }
        if let Some((_, control)) = self.controls.remove(&index) {
            self.acceptor.forget(control.session.ticket());
            control.session.stream().inspect(|stream| poller.ignore(stream.socket()));
        }
    }

    pub fn forward_unacknowledged(&mut self, device: &mut dyn Device) {
        for (&index, (_, control)) in &mut self.controls {
            device.unacknowledged(index, &mut |bytes| {
                control.queue(ControlMessage::Forwarded, bytes)
            });
        }
    }

    /// See [`Linger::deliver`].
    pub fn flush(&mut self) -> bool {
        let controls = self.controls.values_mut();
        controls.fold(true, |all, (_, control)| control.deliver(&self.acceptor.config) & all)
    }

    pub fn close(mut self) {
        let mut controls: Vec<_> =
            self.controls.into_values().map(|(_, control)| control).collect();
        controls.iter_mut().for_each(|control| control.queue(ControlMessage::Closing, &[]));
        linger::close(controls, &mut self.acceptor);
    }
}
