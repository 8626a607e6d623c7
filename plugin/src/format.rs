//! Addresses as C sees them: Weft's own format, socket addresses, or those of EFA cards.

use std::ffi::{CStr, c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::ptr;

use libfabric_sys::*;
use socket2::SockAddr;
use weft_efa::RawAddress;
use weft_fabric::address::Address;

use crate::boundary::{Errno, Result, array, given, require};

/// One of libfabric's address formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Opaque, and complete with instance and token.
    Native,
    /// A plain host and port, of either family.
    Socket,
    SocketV4,
    SocketV6,
    /// The raw address of an EFA card, as libfabric's `efa` has it.
    Efa,
}

const NUMBERS: [(u32, Format); 6] = [
    (FI_FORMAT_UNSPEC, Format::Native),
    (FI_SOCKADDR, Format::Socket),
    (FI_SOCKADDR_IP, Format::Socket),
    (FI_SOCKADDR_IN, Format::SocketV4),
    (FI_SOCKADDR_IN6, Format::SocketV6),
    (FI_ADDR_EFA, Format::Efa),
];

impl Format {
    pub fn from_number(number: u32) -> Option<Self> {
        NUMBERS.iter().find(|(known, _)| *known == number).map(|(_, format)| *format)
    }

    /// The number of the most exact format for `ip`.
    pub fn number_for(self, ip: IpAddr) -> u32 {
        match self {
            Self::Native => FI_FORMAT_UNSPEC,
            Self::Efa => FI_ADDR_EFA,
            _ if ip.is_ipv4() => FI_SOCKADDR_IN,
            _ => FI_SOCKADDR_IN6,
        }
    }

    pub fn admits(self, ip: &IpAddr) -> bool {
        self != if ip.is_ipv4() { Self::SocketV6 } else { Self::SocketV4 }
    }

    pub fn encode(self, address: &Address) -> Vec<u8> {
        if self == Self::Native {
            return address.to_bytes().to_vec();
        }
        if self == Self::Efa {
            return RawAddress::of(address).unwrap_or_default().to_bytes().to_vec();
        }
        let socket = SockAddr::from(address.socket_addr());
        // SAFETY: a socket address is that many initialised bytes.
        unsafe { std::slice::from_raw_parts(socket.as_ptr().cast(), socket.len() as usize) }
            .to_vec()
    }

    /// The bytes of the address at `start`, which may be one in a packed array.
    ///
    /// # Safety
    ///
    /// `start` must be null or an address of this format.
    pub unsafe fn bytes_at<'a>(self, start: *const c_void) -> Result<&'a [u8]> {
        // SAFETY: the caller vouches for it, and every format has at least these two bytes.
        unsafe {
            let family = c_int::from(u16::from_ne_bytes(*given(start.cast())?));
            let len = match self {
                Self::Native => Address::LEN,
                Self::Efa => RawAddress::LEN,
                Self::SocketV6 => size_of::<libc::sockaddr_in6>(),
                Self::Socket if family == libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
                Self::Socket | Self::SocketV4 => size_of::<libc::sockaddr_in>(),
            };
            array(start.cast(), len)
        }
    }
}

/// Reads an address of any format, which its first bytes tell.
pub fn decode(bytes: &[u8]) -> Result<Address> {
    let family = bytes.first_chunk().map(|&family| c_int::from(u16::from_ne_bytes(family)));
    let ip = match family {
        Some(libc::AF_INET) => {
            bytes.get(4..8).and_then(|ip| <[u8; 4]>::try_from(ip).ok()).map(IpAddr::from)
        }
        Some(libc::AF_INET6) => {
            bytes.get(8..24).and_then(|ip| <[u8; 16]>::try_from(ip).ok()).map(IpAddr::from)
        }
        _ if bytes.len() == RawAddress::LEN => {
            return RawAddress::from_bytes(bytes).map(Address::from).ok_or(Errno(FI_EINVAL));
        }
        _ => return Ok(Address::from_bytes(bytes)?),
    };
    let ip = ip.ok_or(Errno(FI_EINVAL))?;
    let mut socket_addr = SocketAddr::new(ip, u16::from_be_bytes([bytes[2], bytes[3]]));
    if let (SocketAddr::V6(v6), Some(scope_id)) = (&mut socket_addr, bytes.get(24..28)) {
        v6.set_scope_id(scope_id.try_into().map_or(0, u32::from_ne_bytes));
    }
    Ok(Address::plain(socket_addr))
}

/// The address in a field of an `fi_info`, if there is one.
///
/// # Safety
///
/// `start` must be null or valid for `len` bytes.
pub unsafe fn decode_field(start: *const c_void, len: usize) -> Result<Option<Address>> {
    // SAFETY: the caller vouches for it.
    (!start.is_null()).then(|| decode(unsafe { array(start.cast(), len) }?)).transpose()
}

/// Looks up a host and a service as `getaddrinfo` does with `flags`. IPv4 is preferred.
pub fn resolve(
    node: Option<&CStr>,
    service: Option<&CStr>,
    flags: c_int,
    format: Format,
) -> Result<SocketAddr> {
    let pointer = |text: Option<&CStr>| text.map_or(ptr::null(), CStr::as_ptr);
    let mut places = Vec::new();
    // SAFETY: the hints are plain data, and the list is read only until it is freed.
    unsafe {
        let hints = libc::addrinfo {
            ai_flags: flags,
            ai_socktype: libc::SOCK_STREAM,
            ..std::mem::zeroed()
        };
        let mut list = ptr::null_mut();
        let found = libc::getaddrinfo(pointer(node), pointer(service), &hints, &mut list) == 0;
        require(found, FI_EADDRNOTAVAIL, "the node or the service is unknown")?;
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref()) {
            places.extend(
                decode_field(entry.ai_addr.cast(), entry.ai_addrlen as usize).ok().flatten(),
            );
        }
        libc::freeaddrinfo(list);
    }
    let places = places.iter().map(Address::socket_addr).filter(|place| format.admits(&place.ip()));
    places.min_by_key(SocketAddr::is_ipv6).ok_or(Errno(FI_EADDRNOTAVAIL))
}
