//! How an endpoint is named.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU64;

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

impl Address {
    /// The length of the encoded form.
    pub const LEN: usize = size_of::<Encoded>();

    /// The address of whoever listens at `socket_addr`.
    pub fn plain(socket_addr: SocketAddr) -> Self {
        let ip = match socket_addr.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip, port: socket_addr.port(), instance_id: None, token: [0; 16] }
    }

    /// The address of one instance at `socket_addr`.
    pub fn full(socket_addr: SocketAddr, instance_id: InstanceId, token: [u8; 16]) -> Self {
        Self { instance_id: Some(instance_id), token, ..Self::plain(socket_addr) }
    }

    /// The host and port.
    pub fn socket_addr(&self) -> SocketAddr {
        SocketAddr::new(self.ip.to_canonical(), self.port)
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

    /// The form that applications exchange.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(Encoded {
            magic: MAGIC,
            version: VERSION,
            port: self.port.into(),
            ip: self.ip.octets(),
            instance_id: self.instance_id.map_or(0, InstanceId::get).into(),
            token: self.token,
        })
    }

    /// Reads what [`Self::to_bytes`] wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match Encoded::ref_from_bytes(bytes) {
            Ok(encoded @ Encoded { magic: MAGIC, version: VERSION, .. }) => Ok(Self {
                ip: encoded.ip.into(),
                port: encoded.port.get(),
                instance_id: InstanceId::new(encoded.instance_id.get()),
                token: encoded.token,
            }),
            Ok(Encoded { magic: MAGIC, .. }) => {
                Err(Error::Invalid("the address comes from an incompatible version of Weft"))
            }
            _ => Err(Error::Invalid("not a Weft address")),
        }
    }
}

/// Leaves out the token, since this ends up in logs.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "weft://{}", self.socket_addr())?;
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
    fn both_families_survive_encoding() {
        for socket_addr in ["127.0.0.1:80", "[::1]:65535"] {
            let socket_addr = socket_addr.parse().unwrap();
            let address = Address::full(socket_addr, InstanceId::MAX, [7; 16]);
            let decoded = Address::from_bytes(&address.to_bytes()).unwrap();
            assert_eq!((decoded, decoded.socket_addr()), (address, socket_addr));
        }
    }

    #[test]
    fn foreign_bytes_are_refused() {
        let mut bytes = Address::plain("127.0.0.1:80".parse().unwrap()).to_bytes();
        assert!(Address::from_bytes(&bytes[1..]).is_err());
        bytes[5] += 1;
        assert!(Address::from_bytes(&bytes).unwrap_err().to_string().contains("version"));
    }
}
