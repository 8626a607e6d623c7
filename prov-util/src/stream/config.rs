//! How an endpoint reaches its peers, and on what terms.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use weft_fabric::settings::Settings;
use weft_fabric::{Error, Result};

use super::paths::{self, Path, Rail};
use super::tls::Terms;
use crate::auth::Identity;
use crate::interface;

/// Names what a connection carries, as in `weft tcp v2\0`. The last two bytes are the version.
pub type Protocol = [u8; 12];

/// The most interfaces that an endpoint uses.
pub const RAIL_LIMIT: usize = 16;

/// Clouds cap one flow at about a quarter of a card, or less.
const LANES_BETWEEN_HOSTS: usize = 4;

/// What a transport uses its connections for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Service {
    /// All of its traffic.
    Data(Protocol),
    /// Setting up traffic that takes another way, and may take the listener's UDP port.
    Control(Protocol),
}

/// What all connections of an endpoint have in common.
pub struct Config {
    /// Who the endpoint is.
    pub identity: Identity,
    /// How long an outage is tolerated.
    pub timeout: Duration,
    pub(super) protocol: Protocol,
    /// Whether a living peer answers probes.
    pub(super) expects_answers: bool,
    /// Its addresses, beginning with the one in its name.
    pub(super) rails: Vec<Rail>,
    pub(super) tls: Option<Terms>,
    /// Has one reference for each probe that a survey has open.
    pub(super) open_probes: Arc<()>,
    /// Whether its interfaces were chosen. If not, the kernel's routes decide for each peer.
    binds_source: bool,
    lanes: Option<usize>,
    threads: usize,
}

impl Config {
    /// For an endpoint that will listen at the host in the address of `identity`.
    #[inline(never)]
    pub fn new(service: Service, identity: &Identity, settings: &Settings) -> Result<Self> {
        let (Service::Data(protocol) | Service::Control(protocol)) = service;
        let carries_data = service == Service::Data(protocol);
        if settings.encrypt && !carries_data {
            return Err(Self::cannot_encrypt());
        }
        if settings.encrypt && identity.admits_anyone() {
            static ONCE: std::sync::Once = std::sync::Once::new();
            ONCE.call_once(|| {
                weft_os::announce(
                    "traffic is encrypted, but a peer that is named by host and port alone could be \
                     anyone; set FI_WEFT_AUTH_KEY",
                )
            });
        }

        let (wanted, mut first) = (settings.iface.as_deref(), identity.address().socket_addr());
        first.set_port(0);
        let rail = |interface: interface::Interface| {
            let source = if interface.ip == first.ip() { first } else { (interface.ip, 0).into() };
            Rail { source: interface::scoped_source(source, wanted), subnet: interface.subnet }
        };
        let rails = interface::rails(wanted, first.ip())?.into_iter().map(rail);
        let default = || interface::local_ip(None, |ip| ip.is_ipv4() == first.is_ipv4());
        Ok(Self {
            identity: identity.clone(),
            timeout: settings.timeout,
            protocol,
            expects_answers: carries_data,
            rails: rails.take(if carries_data { RAIL_LIMIT } else { 1 }).collect(),
            tls: settings.encrypt.then(Terms::new).transpose()?,
            open_probes: Arc::new(()),
            binds_source: wanted.is_some() || default().is_ok_and(|it| it.ip != first.ip()),
            lanes: if carries_data { settings.tcp_lanes } else { Some(0) },
            threads: settings.tcp_threads.unwrap_or(0),
        })
    }

    /// The error of a transport that is asked to encrypt, and cannot.
    pub fn cannot_encrypt() -> Error {
        Error::Setting(
            "FI_WEFT_ENCRYPT is set, but the EFA protocol cannot be encrypted; use weft_tcp, or \
             weft with FI_WEFT_NET=tcp"
                .into(),
        )
    }

    /// How many lanes the endpoint wants on each path to a peer.
    pub(super) fn lanes(&self, is_same_host: bool) -> usize {
        let usual = if is_same_host { 1 } else { LANES_BETWEEN_HOSTS };
        self.lanes.unwrap_or(usual.max(self.threads))
    }

    /// The ways to a peer that is at `known`, and says that it has `hosts`. The first leads to `known`.
    pub fn paths(&self, known: SocketAddr, hosts: &[IpAddr]) -> Vec<Path> {
        let is_own = |host: IpAddr| self.rails.iter().any(|rail| rail.source.ip() == host);
        // Behind a forwarded port, its own addresses are out of reach. Nor do they add anything on
        // this host, and one that both hosts have, such as a container bridge's, leads back here.
        let has_others = hosts.contains(&known.ip()) && !is_own(known.ip());
        let hosts: Vec<_> = hosts.iter().copied().filter(|&it| has_others && !is_own(it)).collect();
        let mut pairs = paths::pair(&self.rails, &hosts);
        let first = match pairs.iter().position(|&(_, host)| host == known.ip()) {
            Some(position) => pairs.remove(position).0,
            None => self.source_for(known.ip()),
        };
        let others = pairs.into_iter().map(|(source, host)| {
            let is_proven = host == known.ip();
            Path { is_proven, ..self.path(source, (host, known.port()).into()) }
        });
        std::iter::once(self.path(first, known)).chain(others).collect()
    }

    fn source_for(&self, host: IpAddr) -> SocketAddr {
        let routed = (self.rails.len() > 1).then(|| interface::source_for(host)).flatten();
        let by_subnet = self.rails.iter().find(|rail| rail.subnet.contains(&host));
        let by_route = self.rails.iter().find(|rail| Some(rail.source.ip()) == routed);
        by_subnet.or(by_route).unwrap_or(&self.rails[0]).source
    }

    fn path(&self, source: SocketAddr, destination: SocketAddr) -> Path {
        let destination = interface::scoped_destination(destination, source);
        let suits = source.is_ipv4() == destination.is_ipv4()
            && !source.ip().is_loopback()
            && !destination.ip().is_loopback();
        Path {
            source: (self.binds_source && suits).then_some(source),
            destination,
            is_proven: true,
        }
    }
}
