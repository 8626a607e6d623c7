//! How EFA names an endpoint, and how that fits into an [`Address`].

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::str::FromStr;

use weft_fabric::Error;
use weft_fabric::address::{Address, InstanceId};

/// A queue pair of a card.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct QpAddress {
    pub gid: [u8; 16],
    pub qpn: u16,
}

/// libfabric's `FI_ADDR_EFA`: a queue pair, and the key that tells its present life from others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RawAddress {
    pub(crate) qp: QpAddress,
    pub(crate) connid: u32,
}

impl RawAddress {
    /// The length of the encoded form.
    pub const LEN: usize = 32;

    /// The form that applications exchange and packets carry.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        let mut bytes = [0; _];
        bytes[..16].copy_from_slice(&self.qp.gid);
        bytes[16..18].copy_from_slice(&self.qp.qpn.to_le_bytes());
        bytes[20..24].copy_from_slice(&self.connid.to_le_bytes());
        bytes
    }

    /// Reads what [`Self::to_bytes`] wrote. Padding, and whatever follows, is ignored.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&gid, &[q0, q1, _, _, c0, c1, c2, c3, ..]) =
            bytes.get(..Self::LEN)?.split_first_chunk()?
        else {
            return None;
        };
        let qp = QpAddress { gid, qpn: u16::from_le_bytes([q0, q1]) };
        Some(Self { qp, connid: u32::from_le_bytes([c0, c1, c2, c3]) })
    }

    /// The raw address that `address` was made from, if any.
    pub fn of(address: &Address) -> Option<Self> {
        let instance_id = address.instance_id()?.get();
        let gid = in_ipv6(address.socket_addr().ip()).octets();
        let qp = QpAddress { gid, qpn: address.socket_addr().port() };
        let raw = Self { qp, connid: (instance_id >> 32) as u32 };
        (Address::from(raw).to_bytes() == address.to_bytes()).then_some(raw)
    }
}

/// `[GID]:QPN:CONNID`, as libfabric prints it.
impl fmt::Display for RawAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]:{}:{}", Ipv6Addr::from(self.qp.gid), self.qp.qpn, self.connid)
    }
}

impl FromStr for RawAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parsed = text.rsplit_once(':').and_then(|(qp, connid)| {
            let qp: SocketAddrV6 = qp.parse().ok()?;
            let qp = QpAddress { gid: qp.ip().octets(), qpn: qp.port() };
            Some(Self { qp, connid: connid.parse().ok()? })
        });
        parsed.ok_or(Error::Invalid("not [GID]:QPN:CONNID"))
    }
}

/// The instance must differ between any two endpoints, so the queue pair is folded into it. It is
/// even, which that of a Weft address never is.
impl From<RawAddress> for Address {
    fn from(RawAddress { qp: QpAddress { gid, qpn }, connid }: RawAddress) -> Self {
        let mix = |sum: u32, &byte: &u8| sum.wrapping_mul(257).wrapping_add(byte.into());
        let folded = gid.iter().chain(&qpn.to_be_bytes()).fold(0, mix);
        let number = u64::from(connid) << 32 | u64::from(folded << 2 | 2);
        let instance_id = InstanceId::new(number).expect("a bit is set");
        Self::full(SocketAddr::new(Ipv6Addr::from(gid).into(), qpn), instance_id, [0; _])
    }
}

/// `ip` in the 16 bytes that either family fits.
pub fn in_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

#[cfg(test)]
mod tests {
    use weft_prov_util::auth::Identity;

    use super::*;

    #[test]
    fn raw_and_weft_addresses_are_told_apart() {
        let raw = RawAddress { qp: QpAddress { gid: [9; 16], qpn: 513 }, connid: 0x1234_5678 };
        assert_eq!(RawAddress::from_bytes(&raw.to_bytes()), Some(raw));
        assert_eq!(RawAddress::of(&raw.into()), Some(raw));
        assert_eq!(raw.to_string().parse().ok(), Some(raw));

        let weft = Identity::new("127.0.0.1:1".parse().unwrap(), false, Vec::new()).unwrap();
        assert_eq!(RawAddress::of(&weft.address().without_token()), None);
    }
}
