//! The handshake's messages, byte for byte.

use std::net::{IpAddr, Ipv6Addr};

use weft_fabric::address::Address;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::stream::config::{Protocol, RAIL_LIMIT};

pub const ACCEPTED: u8 = 0;
/// Both sides are connecting, and the server's own connection is the one to keep.
pub const LOST_TIE_BREAK: u8 = 1;
pub const REJECTED: u8 = 2;
/// The instance or the session that was asked for is not here any more.
pub const STALE: u8 = 3;
/// The server has had no descriptor for the connection for as long as its timeout.
pub const OUT_OF_DESCRIPTORS: u8 = 4;
pub const ENCRYPTION_DIFFERS: u8 = 5;

/// What a connection is for.
pub const OPEN: u8 = 0;
pub const RESUME: u8 = 1;
pub const LANE: u8 = 2;

pub type Nonce = [u8; 16];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Hello {
    pub protocol: Protocol,
    pub from: [u8; Address::LEN],
    /// The instance asked for, or zero for a plain address.
    pub to: U64,
    pub nonce: Nonce,
    /// The server's number for the session.
    pub session: U64,
    pub rank: U64,
    /// The host that the connection comes from, as the client sees it.
    pub source: [u8; 16],
    pub purpose: u8,
    pub lane: u8,
    pub encrypts: u8,
}

/// Every version has this form, so that each can tell another why it is refused.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Challenge {
    pub protocol: Protocol,
    pub status: u8,
    pub nonce: Nonce,
}

/// What one side has for lanes.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    /// How many it wants on each path.
    lanes: u8,
    /// Where it listens, all at one port. Those not used are zero.
    hosts: [[u8; 16]; RAIL_LIMIT],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Proof {
    pub offer: Offer,
    pub proof: [u8; 32],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ReplyTerms {
    pub status: u8,
    pub instance_id: U64,
    pub rank: U64,
    pub offer: Offer,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Reply {
    pub terms: ReplyTerms,
    pub proof: [u8; 32],
}

pub fn octets(host: IpAddr) -> [u8; 16] {
    match host {
        IpAddr::V4(host) => host.to_ipv6_mapped().octets(),
        IpAddr::V6(host) => host.octets(),
    }
}

impl Offer {
    pub fn new(lanes: usize, hosts: impl Iterator<Item = IpAddr>) -> Self {
        let mut offer = Self { lanes: lanes as u8, ..Self::new_zeroed() };
        offer.hosts.iter_mut().zip(hosts).for_each(|(slot, host)| *slot = octets(host));
        offer
    }

    pub fn hosts(&self) -> Vec<IpAddr> {
        let hosts = self.hosts.iter().map(|&host| Ipv6Addr::from(host).to_canonical());
        hosts.filter(|host| !host.is_unspecified()).collect()
    }

    /// Either side may want more lanes, and either may refuse to have any.
    pub fn lanes_with(&self, other: &Self) -> usize {
        if self.lanes.min(other.lanes) == 0 { 0 } else { self.lanes.max(other.lanes).into() }
    }
}
