//! Where an endpoint listens, and its transports from when it first needs a name until it is enabled.

use std::ffi::c_void;
use std::io::ErrorKind;

use libfabric_sys::*;
use weft::{BindConfig, Provider, Router};
use weft_fabric::Error;
use weft_fabric::address::Address;
use weft_fabric::settings::Settings;

use crate::boundary::{Errno, Result, put_bytes, refuse, require};
use crate::format::Format;
use crate::info::{self, Attributes};
use crate::opened::DomainConfig;
use crate::settings;

/// How many runs of ports a scalable endpoint tries before it gives up.
const PORT_ATTEMPTS: usize = 100;

type Opened = weft_fabric::Result<(Vec<Router>, Address)>;

/// What kind of name is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Connectionless,
    /// That of a scalable endpoint with this many pairs of contexts.
    Scalable(usize),
    /// That of a passive endpoint.
    Listening,
    /// That of a connected endpoint, which admits only who has been told its full address.
    Connected,
}

pub struct Naming {
    provider: Provider,
    format: Format,
    kind: Kind,
    pub bind_config: BindConfig,
    /// The key that its peers prove, as regions know it.
    pub job_key: Option<Vec<u8>>,
    /// Whether `fi_getname` has been called, so that peers may be calling.
    pub is_announced: bool,
    address: Option<Address>,
    /// One for each pair of contexts, until that is enabled.
    transports: Vec<Option<Router>>,
}

impl Naming {
    /// # Safety
    ///
    /// The source address in `info` must be valid.
    pub unsafe fn new(
        (provider, settings, config): (Provider, &Settings, &DomainConfig),
        kind: Kind,
        info: &Attributes,
    ) -> Result<Self> {
        let source = match config.format {
            // The card chooses its own address.
            Format::Efa => None,
            // SAFETY: the caller vouches for it.
            format => unsafe { format.decode_field(info.info.src_addr, info.info.src_addrlen) }?,
        };
        let source = match source {
            Some(source) => source,
            None => {
                let ip = provider.default_ip(settings, |ip| config.format.admits(ip))?;
                Address::plain((ip, 0).into())
            }
        };
        let mut bind_config = BindConfig::new(source.socket_addr());
        bind_config.job_key = info.endpoint_key.clone().or_else(|| config.job_key.clone());
        let job_key = bind_config.job_key(settings);
        bind_config.is_connected = matches!(kind, Kind::Listening | Kind::Connected);
        let tclass =
            if info.transmit.tclass == FI_TC_UNSPEC { config.tclass } else { info.transmit.tclass };
        bind_config.dscp = info::dscp(tclass).unwrap_or(0);
        let (format, transports) = (config.format, Vec::new());
        let mut naming = Self {
            provider,
            format,
            kind,
            bind_config,
            job_key,
            is_announced: false,
            address: None,
            transports,
        };
        naming.bind_config = naming.at(source);
        Ok(naming)
    }

    /// The configuration that takes `name`, or as much of a name as that specifies.
    pub fn at(&self, name: Address) -> BindConfig {
        let mut bind_config = self.bind_config.clone();
        // Those who name a port, or give out socket addresses, mean to be reached by them.
        let is_plain = name.socket_addr().port() != 0 || !self.format.holds_token();
        bind_config.public = is_plain && self.kind != Kind::Connected;
        bind_config.socket_addr = name.socket_addr();
        bind_config.earlier = name.instance_id().map(|_| name);
        bind_config
    }

    /// Its address, for which the transports are opened unless that has been done.
    pub fn address(&mut self, settings: &Settings) -> Result<Address> {
        match self.address {
            Some(address) => Ok(address),
            None => self.open(self.bind_config.clone(), settings),
        }
    }

    /// Closes the transports that it still has, and returns the address that they had.
    pub fn release(&mut self) -> Option<Address> {
        self.transports.clear();
        self.address.take()
    }

    /// The transports for the contexts with this `index`.
    pub fn take_transport(&mut self, index: usize, settings: &Settings) -> Result<Router> {
        self.address(settings)?;
        self.transports[index].take().ok_or(Errno(FI_EOPBADSTATE))
    }

    /// Whether any of its transports has been taken.
    pub fn is_in_use(&self) -> bool {
        self.transports.iter().any(Option::is_none)
    }

    /// Answers `fi_setname`.
    pub fn set_name(&mut self, name: &[u8], settings: &Settings) -> Result {
        let name = self.format.decode(name)?;
        let encoded = |address| self.format.encode(&address);
        if self.address.is_some_and(|current| encoded(current) == encoded(name)) {
            return Ok(());
        }
        require(!self.is_in_use(), FI_EOPBADSTATE, "call fi_setname before fi_enable")?;
        require(self.format != Format::Efa, FI_EOPNOTSUPP, "fi_setname cannot name an EFA card")?;
        let port = |address: Address| address.socket_addr().port();
        if self.address.is_some_and(|current| port(current) == port(name)) {
            // Its own sockets are in the way.
            self.release();
        }
        self.open(self.at(name), settings)?;
        self.is_announced = false;
        Ok(())
    }

    /// Answers `fi_getname`.
    ///
    /// # Safety
    ///
    /// As for [`put_bytes`].
    pub unsafe fn get_name(
        &mut self,
        settings: &Settings,
        out: *mut c_void,
        len: *mut usize,
    ) -> Result {
        let address = self.address(settings)?;
        self.is_announced = true;
        // SAFETY: the caller vouches for it.
        unsafe { put_bytes(&self.format.encode(&address), out, len) }
    }

    /// Replaces its transports. If that fails, it is as it was.
    fn open(&mut self, bind_config: BindConfig, settings: &Settings) -> Result<Address> {
        let opened = match (self.format, self.kind) {
            (Format::Efa, _) => self.open_card(settings),
            (_, Kind::Scalable(count @ 2..)) => {
                let is_possible = bind_config.earlier.is_none_or(|name| name.context(1).is_some());
                if !is_possible {
                    return Err(refuse(FI_EINVAL, "the name is not that of a scalable endpoint"));
                }
                self.open_contexts(count, &bind_config, settings)
            }
            _ => self.open_one(&bind_config, settings),
        };
        let (transports, address) = opened.inspect_err(settings::announce)?;
        (self.bind_config, self.transports) =
            (bind_config, transports.into_iter().map(Some).collect());
        Ok(*self.address.insert(address))
    }

    /// This and the next two are out of line, so that their frames do not add up on a small stack.
    #[inline(never)]
    fn open_one(&self, bind_config: &BindConfig, settings: &Settings) -> Opened {
        let (router, address) = self.provider.open(bind_config, settings)?;
        Ok((vec![router], address))
    }

    #[inline(never)]
    fn open_card(&self, settings: &Settings) -> Opened {
        let (efa, address) = weft_efa::Efa::open_raw(settings)?;
        let router = Router::new(None, Some(efa));
        self.provider.print_opening_line(&router, &address, settings);
        Ok((vec![router], address))
    }

    /// The contexts need consecutive ports. If any port will do, and one of them is taken, it tries others.
    #[inline(never)]
    fn open_contexts(&self, count: usize, bind_config: &BindConfig, settings: &Settings) -> Opened {
        let takes_any_port = bind_config.socket_addr.port() == 0;
        let range = settings.ports.as_ref().filter(|_| takes_any_port);
        let is_allowed = |context: &Address| {
            let port = context.socket_addr().port();
            port == 0 || range.is_none_or(|range| range.contains(&port))
        };
        let attempt = || {
            // The instance id decides where the search of a range starts, so each attempt has its own.
            let name = bind_config
                .earlier
                .map_or_else(|| Address::new_scalable(bind_config.socket_addr), Ok)?;
            let mut bind_config = BindConfig { earlier: Some(name), ..bind_config.clone() };
            let (first, address) = self.provider.open(&bind_config, settings)?;
            let mut transports = vec![first];
            for index in 1..count {
                let context = address.context(index).filter(is_allowed);
                let context = context.ok_or(Error::Os(ErrorKind::AddrInUse.into()))?;
                bind_config.socket_addr.set_port(context.socket_addr().port());
                bind_config.earlier = Some(context);
                transports.push(self.provider.open(&bind_config, settings)?.0);
            }
            Ok((transports, address))
        };
        let mut attempts = if takes_any_port { 1..PORT_ATTEMPTS } else { 0..0 };
        loop {
            match attempt() {
                Err(Error::Os(error))
                    if error.kind() == ErrorKind::AddrInUse && attempts.next().is_some() => {}
                opened => return opened,
            }
        }
    }
}
