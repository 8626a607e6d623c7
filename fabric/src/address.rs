//! How an endpoint is named.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::num::NonZeroU64;
use std::str::FromStr;

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Error, Result};

/// The random number that tells one life of an endpoint from the next at the same place.
pub type InstanceId = NonZeroU64;

/// The name of an endpoint.
///
/// A *full* address names one instance and holds the token that admits its bearer. A *plain*
/// address is only a host and port, and names whoever listens there.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address {
    ip: Ipv6Addr,
    port: u16,
    /// The interface that a link-local `ip` is on, as the host that wrote the address numbers it.
    scope_id: u32,
    /// Whether an IPv4 host was given in the form of an IPv6 address.
    is_mapped: bool,
    /// Further hosts at which an IPv4 endpoint has the same port. Those not used are zero.
    alternates: [Ipv4Addr; 2],
    instance_id: Option<InstanceId>,
    token: [u8; 16],
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Encoded {
    magic: [u8; 5],
    version: u8,
    port: U16,
    ip: [u8; 16],
    instance_id: U64,
    token: [u8; 16],
}

const MAGIC: [u8; 5] = *b"weft:";
const VERSION: u8 = 1;
/// The version of an address in `fe80::/64` that has its scope in the zero bytes [`SCOPE`].
const SCOPED_VERSION: u8 = 2;
const SCOPE: std::ops::Range<usize> = 4..8;
/// The version of an IPv4 address that has further hosts in the zero bytes [`ALTERNATES`].
const ALTERNATES_VERSION: u8 = 3;
const ALTERNATES: std::ops::Range<usize> = 0..8;
const NO_ALTERNATES: [Ipv4Addr; 2] = [Ipv4Addr::UNSPECIFIED; 2];
const SCHEME: &str = "weft://";

impl Address {
    /// The length of the encoded form.
    pub const LEN: usize = size_of::<Encoded>();

    /// The address of whoever listens at `socket_addr`.
    pub fn plain(socket_addr: SocketAddr) -> Self {
        let (ip, scope_id) = match socket_addr {
            SocketAddr::V4(v4) => (v4.ip().to_ipv6_mapped(), 0),
            SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() => (*v6.ip(), v6.scope_id()),
            SocketAddr::V6(v6) => (*v6.ip(), 0),
        };
        let is_mapped = socket_addr.is_ipv6() && ip.to_ipv4_mapped().is_some();
        Self {
            ip,
            port: socket_addr.port(),
            scope_id,
            is_mapped,
            alternates: NO_ALTERNATES,
            instance_id: None,
            token: [0; 16],
        }
    }

    /// The address of one instance at `socket_addr`.
    pub fn full(socket_addr: SocketAddr, instance_id: InstanceId, token: [u8; 16]) -> Self {
        Self { instance_id: Some(instance_id), token, ..Self::plain(socket_addr) }
    }

    /// The same, naming as many of the endpoint's further `hosts` as there is room for.
    pub fn with_alternates(mut self, hosts: impl IntoIterator<Item = IpAddr>) -> Self {
        if self.socket_addr().is_ipv4() {
            let hosts = hosts.into_iter().filter_map(|host| match host {
                IpAddr::V4(host) => Some(host),
                IpAddr::V6(_) => None,
            });
            self.alternates.iter_mut().zip(hosts).for_each(|(slot, host)| *slot = host);
        }
        self
    }

    /// The hosts to try if the first does not answer.
    pub fn alternates(&self) -> impl Iterator<Item = IpAddr> + use<> {
        self.alternates.into_iter().filter(|host| !host.is_unspecified()).map(IpAddr::from)
    }

    /// The host, its scope and the port. An IPv4 host is in that family, however it was given.
    pub fn socket_addr(&self) -> SocketAddr {
        match self.ip.to_canonical() {
            IpAddr::V4(ip) => (ip, self.port).into(),
            IpAddr::V6(_) => self.socket_addr_v6().into(),
        }
    }

    /// The same in the IPv6 family, into which an IPv4 host is mapped.
    pub fn socket_addr_v6(&self) -> SocketAddrV6 {
        SocketAddrV6::new(self.ip, self.port, 0, self.scope_id)
    }

    /// The same in the family in which it was given.
    pub fn socket_addr_as_given(&self) -> SocketAddr {
        if self.is_mapped { self.socket_addr_v6().into() } else { self.socket_addr() }
    }

    /// The instance, unless the address is plain.
    pub fn instance_id(&self) -> Option<InstanceId> {
        self.instance_id
    }

    /// The secret that admits the bearer; zeros if there is none.
    pub fn token(&self) -> &[u8; 16] {
        &self.token
    }

    /// The same name without its secret, fit to be sent in the clear.
    pub fn without_token(&self) -> Self {
        Self { token: [0; 16], ..*self }
    }

    /// What all spellings of this name have in common.
    pub(crate) fn canonical(&self) -> Self {
        Self { is_mapped: false, alternates: NO_ALTERNATES, ..self.without_token() }
    }

    /// The text that [`FromStr`] reads. Unlike the `Display` form, it has the token.
    pub fn to_text(&self) -> String {
        match self.instance_id {
            Some(_) => {
                let alternates: String = self.alternates().map(|host| format!("/{host}")).collect();
                format!("{self}/{:032x}{alternates}", u128::from_be_bytes(self.token))
            }
            None => self.to_string(),
        }
    }

    /// The form that applications exchange.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let (mut version, mut ip) = (VERSION, self.ip.octets());
        if self.scope_id != 0 && ip[SCOPE] == [0; 4] {
            version = SCOPED_VERSION;
            ip[SCOPE].copy_from_slice(&self.scope_id.to_le_bytes());
        }
        if self.alternates != NO_ALTERNATES {
            version = ALTERNATES_VERSION;
            ip[ALTERNATES]
                .copy_from_slice(self.alternates.map(|host| host.octets()).as_flattened());
        }
        zerocopy::transmute!(Encoded {
            magic: MAGIC,
            version,
            port: self.port.into(),
            ip,
            instance_id: self.instance_id.map_or(0, InstanceId::get).into(),
            token: self.token,
        })
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match Encoded::ref_from_bytes(bytes) {
            Ok(encoded @ Encoded { magic: MAGIC, version: VERSION..=ALTERNATES_VERSION, .. }) => {
                let (mut ip, mut scope_id) = (encoded.ip, [0; 4]);
                if encoded.version == SCOPED_VERSION {
                    ip[SCOPE].swap_with_slice(&mut scope_id);
                }
                let mut alternates = [[0; 4]; 2];
                if encoded.version == ALTERNATES_VERSION {
                    ip[ALTERNATES].swap_with_slice(alternates.as_flattened_mut());
                }
                let (port, scope_id) = (encoded.port.get(), u32::from_le_bytes(scope_id));
                Ok(Self {
                    is_mapped: false,
                    instance_id: InstanceId::new(encoded.instance_id.get()),
                    token: encoded.token,
                    ..Self::plain(SocketAddrV6::new(ip.into(), port, 0, scope_id).into())
                }
                .with_alternates(alternates.map(IpAddr::from)))
            }
            Ok(Encoded { magic: MAGIC, .. }) => {
                Err(Error::Invalid("the address comes from an incompatible version of Weft"))
            }
            _ => Err(Error::Invalid("not a Weft address")),
        }
    }
}

/// Reads `weft://HOST:PORT`, which is plain, or `weft://HOST:PORT/INSTANCE/TOKEN`, which may be
/// followed by `/HOST` for each alternate.
impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let fields: Vec<_> = text.strip_prefix(SCHEME)?.split('/').collect();
            let socket_addr = fields[0].parse().ok()?;
            match fields[1..] {
                [] => Some(Self::plain(socket_addr)),
                [instance_id, token, ref alternates @ ..] if token.len() == 32 => {
                    let alternates = alternates.iter().map(|host| host.parse().ok());
                    let alternates: Vec<IpAddr> = alternates.collect::<Option<_>>()?;
                    let instance_id = InstanceId::new(u64::from_str_radix(instance_id, 16).ok()?)?;
                    let token = u128::from_str_radix(token, 16).ok()?;
                    let address = Self::full(socket_addr, instance_id, token.to_be_bytes());
                    Some(address.with_alternates(alternates))
                }
                _ => None,
            }
        };
        parse().ok_or(Error::Invalid("not weft://HOST:PORT or weft://HOST:PORT/INSTANCE/TOKEN"))
    }
}

/// Leaves out the token, since this ends up in logs.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}", self.socket_addr())?;
        self.instance_id.map_or(Ok(()), |instance_id| write!(f, "/{instance_id:016x}"))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn family_and_scope_survive_bytes_and_text() {
        for socket_addr in ["127.0.0.1:80", "[::1]:65535", "[fe80::1]:1", "[fe80::1%70000]:1"] {
            let socket_addr = socket_addr.parse().unwrap();
            let address = Address::full(socket_addr, InstanceId::MAX, [7; 16]);
            let decoded = Address::from_bytes(&address.to_bytes()).unwrap();
            assert_eq!((decoded, decoded.socket_addr()), (address, socket_addr));
            for address in [address, Address::plain(socket_addr)] {
                assert_eq!(address.to_text().parse::<Address>().unwrap(), address);
            }
        }
    }

    #[test]
    fn two_further_hosts_survive_bytes_and_text() {
        let hosts = [[10, 1, 0, 1], [10, 2, 0, 1], [10, 3, 0, 1]].map(IpAddr::from);
        let alone = Address::full("10.0.0.1:80".parse().unwrap(), InstanceId::MAX, [7; 16]);
        let address = alone.with_alternates(hosts);
        assert!(address.alternates().eq(hosts.into_iter().take(2)));
        assert_eq!(
            address.to_bytes()[5..24],
            *b"\x03P\0\n\x01\0\x01\n\x02\0\x01\0\0\xff\xff\n\0\0\x01"
        );
        assert_eq!(Address::from_bytes(&address.to_bytes()).unwrap(), address);
        assert_eq!(address.to_text().parse::<Address>().unwrap(), address);
        assert_eq!(address.canonical(), alone.canonical());
    }

    #[test]
    fn text_that_lacks_some_of_the_token_is_refused() {
        let address = Address::full("127.0.0.1:80".parse().unwrap(), InstanceId::MAX, [7; 16]);
        let text = address.to_text();
        assert!(text[..text.len() - 1].parse::<Address>().is_err());
        assert!(address.to_string().parse::<Address>().is_err());
    }

    #[test]
    fn foreign_bytes_are_refused() {
        let mut bytes = Address::plain("127.0.0.1:80".parse().unwrap()).to_bytes();
        assert!(Address::from_bytes(&bytes[1..]).is_err());
        bytes[5] = ALTERNATES_VERSION + 1;
        assert!(Address::from_bytes(&bytes).unwrap_err().to_string().contains("version"));
    }
}
