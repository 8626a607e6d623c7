//! The providers, and the transports that each opens.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use weft_efa::Efa;
use weft_fabric::address::Address;
use weft_fabric::settings::{Network, Settings};
use weft_fabric::stats::Stats;
use weft_fabric::transport::Transport;
use weft_fabric::{Error, Result};
use weft_prov_util::auth::Identity;
use weft_prov_util::interface;
use weft_shm::Shm;
use weft_tcp::Tcp;

use crate::router::{Router, announce_fallback};

/// Which transports an endpoint uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Provider {
    /// Shared memory for peers on this host, and the network for the rest.
    #[default]
    Weft,
    /// Shared memory alone.
    Shm,
    /// TCP alone.
    Tcp,
    /// The EFA RDM protocol alone, on a card or over UDP.
    Efa,
}

/// Where and for whom an endpoint listens.
#[derive(Clone, Debug)]
pub struct BindConfig {
    /// Port 0 is any port. An unspecified host is every interface that `FI_WEFT_IFACE` allows.
    pub socket_addr: SocketAddr,
    /// Whether a plain host and port reaches it, without the token in its address.
    pub public: bool,
    /// The job key, in place of `FI_WEFT_AUTH_KEY`.
    pub job_key: Option<Vec<u8>>,
    /// Whether it may use shared memory.
    pub shared_memory: bool,
    /// An earlier endpoint's address, whose instance and token it takes over.
    pub earlier: Option<Address>,
    /// The traffic class that its IP packets are marked with.
    pub dscp: u8,
    /// Whether it is for connections. Those and connectionless endpoints do not admit each other.
    pub is_connected: bool,
}

impl BindConfig {
    /// A new instance at `socket_addr`, which only its full address reaches.
    pub fn new(socket_addr: SocketAddr) -> Self {
        Self {
            socket_addr,
            public: false,
            job_key: None,
            shared_memory: true,
            earlier: None,
            dscp: 0,
            is_connected: false,
        }
    }

    /// The key that the endpoint and its peers must share, if there is one.
    pub fn job_key(&self, settings: &Settings) -> Option<Vec<u8>> {
        self.job_key.clone().or_else(|| settings.auth_key.clone().map(Into::into))
    }
}

impl Provider {
    /// Every provider.
    pub const ALL: &[Self] = &[Self::Weft, Self::Shm, Self::Tcp, Self::Efa];

    /// Its name in `FI_PROVIDER`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Weft => "weft",
            Self::Shm => "weft_shm",
            Self::Tcp => "weft_tcp",
            Self::Efa => "weft_efa",
        }
    }

    /// The provider with this name, in either case.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|provider| provider.name().eq_ignore_ascii_case(name))
    }
}

/// For the plugin. Like [`BindConfig`], these are no part of the API, and may change in any release.
#[doc(hidden)]
impl Provider {
    /// Whether it reaches other hosts.
    pub fn has_network(self) -> bool {
        self != Self::Shm
    }

    /// Whether its network is EFA.
    pub fn uses_efa(self, settings: &Settings) -> bool {
        matches!((self, settings.net), (Self::Efa, _) | (Self::Weft, Network::Efa))
    }

    /// The most remote ranges in one operation.
    pub fn rma_iov_limit(self, settings: &Settings) -> usize {
        if self.uses_efa(settings) { weft_efa::RMA_IOV_LIMIT } else { weft_fabric::IOV_LIMIT }
    }

    /// The host address that its endpoints give out unless they are told another.
    pub fn default_ip(
        self,
        settings: &Settings,
        suitable: impl Fn(&IpAddr) -> bool,
    ) -> Result<IpAddr> {
        let loopback = IpAddr::from(Ipv4Addr::LOCALHOST);
        match self {
            Self::Shm if suitable(&loopback) => Ok(loopback),
            Self::Shm => Ok(std::net::Ipv6Addr::LOCALHOST.into()),
            _ => Ok(interface::local_ip(settings.iface.as_deref(), suitable)?.ip),
        }
    }

    /// Opens its transports for a new endpoint, and returns the address of that.
    pub fn open(self, bind_config: &BindConfig, settings: &Settings) -> Result<(Router, Address)> {
        let mut advertised = bind_config.socket_addr;
        if advertised.ip().is_unspecified() {
            advertised.set_ip(
                self.default_ip(settings, |ip| ip.is_ipv4() == bind_config.socket_addr.is_ipv4())?,
            );
        }
        let advertised = interface::scoped_source(advertised, settings.iface.as_deref());
        let is_anywhere = settings.iface.is_none() && bind_config.socket_addr.ip().is_unspecified();
        let bound = if is_anywhere { bind_config.socket_addr } else { advertised };
        let job_key = bind_config.job_key(settings).unwrap_or_default();
        let mut identity = Identity::new(advertised, bind_config.public, job_key)?;
        identity.dscp = bind_config.dscp;
        identity.is_connected = bind_config.is_connected;
        if let Some(earlier) = &bind_config.earlier {
            identity.take_over(earlier);
        }

        let network: Option<Box<dyn Transport>> = match (self, settings.net) {
            (Self::Shm, _) => None,
            (Self::Efa, _) | (Self::Weft, Network::Efa) => {
                Some(Efa::open(&mut identity, bound, settings)?)
            }
            _ if bind_config.shared_memory => Some(Tcp::open(&mut identity, bound, settings)?),
            _ => Some(Tcp::open(&mut identity, bound, &with_spare_threads(settings))?),
        };
        let wants_shm = matches!(self, Self::Weft | Self::Shm) && bind_config.shared_memory;
        self.finish_opening(network, wants_shm, &mut identity, settings)
    }

    /// Out of line, so that the large router is not on the stack while the network opens.
    #[inline(never)]
    fn finish_opening(
        self,
        network: Option<Box<dyn Transport>>,
        wants_shm: bool,
        identity: &mut Identity,
        settings: &Settings,
    ) -> Result<(Router, Address)> {
        route(network, wants_shm, identity, settings)
            .inspect(|(router, address)| self.print_opening_line(router, address, settings))
    }

    /// Says, if that is wanted, what carries the traffic of the endpoint at `address`.
    #[inline(never)]
    pub fn print_opening_line(self, router: &Router, address: &Address, settings: &Settings) {
        let Some(stats) = Stats::wanted(settings) else { return };
        let mut line = format!("provider={}", self.name());
        if let Some(alias) = settings.alias {
            line += &format!(" as={}", alias.name());
        }
        if let Some(card) = router.adapter() {
            line += &format!(" card={}", card.name());
        } else if self.has_network()
            && let Some(holder) = interface::holder(address.socket_addr().ip())
        {
            line += &format!(" interface={holder}");
        }
        stats.opened(line);
    }
}

/// The settings for an endpoint that forbids shared memory. That is the mark of NCCL's plugin, whose
/// one thread cannot keep up with a GPU, and whose ranks leave most cores idle. No MPI library does it.
#[inline(never)]
fn with_spare_threads(settings: &Settings) -> Box<Settings> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut settings = Box::new(settings.clone());
    settings.tcp_threads.get_or_insert(if cores < 8 { 0 } else { (cores / 4).min(4) });
    settings
}

/// Opens shared memory beside `network`. It is apart so that their frames do not share a small stack.
#[inline(never)]
fn route(
    network: Option<Box<dyn Transport>>,
    wants_shm: bool,
    identity: &mut Identity,
    settings: &Settings,
) -> Result<(Router, Address)> {
    let shm = match (&network, wants_shm) {
        (None, false) => return Err(Error::Unsupported("weft_shm without shared memory")),
        (None, true) => Some(Shm::alone(identity, settings)?),
        (Some(_), false) => None,
        (Some(_), true) => match Shm::beside_network(identity, settings) {
            Ok(shm) => Some(shm),
            Err(error @ Error::Setting(_)) => return Err(error),
            Err(error) => {
                announce_fallback(&format!("shared memory failed: {error}"));
                None
            }
        },
    };
    Ok((Router::new(shm, network), *identity.address()))
}
