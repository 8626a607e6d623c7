//! Addresses as C sees them: Weft's own format, socket addresses, or those of EFA cards.

use std::ffi::{CStr, CString, c_int, c_void};
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::ptr;

use libfabric_sys::*;
use socket2::SockAddr;
use weft_efa::RawAddress;
use weft_fabric::address::Address;

use crate::boundary::{Result, array, given, refuse, require};

/// One of libfabric's address formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Opaque, and complete with instance and token.
    Native,
    /// The same as a C string.
    Text,
    /// That string under the scheme of libfabric's `shm`, which Mercury puts back in any case.
    TextAsShm,
    /// A plain host and port, of either family.
    Socket,
    SocketV4,
    SocketV6,
    /// The raw address of an EFA card, as libfabric's `efa` has it.
    Efa,
    /// A plain host and port in the layout of that, for the alias `efa` on a host without a card.
    SocketAsEfa,
}

const EFA_SCHEME: &str = "fi_addr_efa";
const SHM_SCHEME: &str = "fi_shm";

const NUMBERS: [(u32, Format); 7] = [
    (FI_ADDR_STR, Format::Text),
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

    /// Whether both are socket addresses of some family, or else the same.
    pub fn is_like(self, other: Self) -> bool {
        self == other || (self.is_socket() && other.is_socket())
    }

    /// Whether an address in it can be a full one.
    pub fn holds_token(self) -> bool {
        self == Self::Native || self.is_text()
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Text | Self::TextAsShm)
    }

    fn is_socket(self) -> bool {
        matches!(self, Self::Socket | Self::SocketV4 | Self::SocketV6)
    }

    pub fn admits(self, ip: &IpAddr) -> bool {
        self != if ip.is_ipv4() { Self::SocketV6 } else { Self::SocketV4 }
    }

    pub fn encode(self, address: &Address) -> Vec<u8> {
        let socket = match self {
            Self::Native => return address.to_bytes().to_vec(),
            Self::Text | Self::TextAsShm => return (self.to_text(address) + "\0").into_bytes(),
            Self::Efa => return RawAddress::of(address).unwrap_or_default().to_bytes().to_vec(),
            Self::SocketAsEfa => return as_efa(address.socket_addr_v6()),
            Self::Socket => SockAddr::from(address.socket_addr_as_given()),
            Self::SocketV4 => SockAddr::from(address.socket_addr()),
            Self::SocketV6 => SockAddr::from(address.socket_addr_v6()),
        };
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
        // SAFETY: the caller vouches for it, and every socket address starts with its family.
        unsafe {
            let family =
                || given(start.cast()).map(|&family| c_int::from(u16::from_ne_bytes(family)));
            let len = match self {
                Self::Native => Address::LEN,
                Self::Text | Self::TextAsShm => {
                    CStr::from_ptr(given(start.cast())?).count_bytes() + 1
                }
                Self::Efa | Self::SocketAsEfa => RawAddress::LEN,
                Self::SocketV6 => size_of::<libc::sockaddr_in6>(),
                Self::Socket if family()? == libc::AF_INET6 => size_of::<libc::sockaddr_in6>(),
                Self::Socket | Self::SocketV4 => size_of::<libc::sockaddr_in>(),
            };
            array(start.cast(), len)
        }
    }

    /// Reads an address. One of another format is taken too, if this format can say the same.
    pub fn decode(self, bytes: &[u8]) -> Result<Address> {
        if self.is_text() {
            let text = CString::new(bytes.split(|&byte| byte == 0).next().unwrap_or_default());
            let text = text.ok().filter(|text| text.to_string_lossy().contains("://"));
            let text =
                text.ok_or_else(|| refuse(FI_EINVAL, "an address is not of the addr_format"))?;
            return self.resolve(Some(&text), None, 0);
        }
        let family = bytes.first_chunk().map(|&family| c_int::from(u16::from_ne_bytes(family)));
        let address = match family {
            _ if self == Self::Efa => RawAddress::from_bytes(bytes).map(Address::from),
            _ if self == Self::SocketAsEfa => from_efa(bytes).map(Address::plain),
            Some(libc::AF_INET) => socket_v4(bytes).map(Address::plain),
            Some(libc::AF_INET6) => socket_v6(bytes).map(Address::plain),
            _ if self.is_socket() && bytes.len() != Address::LEN => None,
            _ => Some(Address::from_bytes(bytes)?),
        };
        let address =
            address.ok_or_else(|| refuse(FI_EINVAL, "an address is not of the addr_format"))?;
        self.checked(address)
    }

    /// The address in a field of an `fi_info`, if there is one.
    ///
    /// # Safety
    ///
    /// `start` must be null or valid for `len` bytes.
    pub unsafe fn decode_field(self, start: *const c_void, len: usize) -> Result<Option<Address>> {
        // SAFETY: the caller vouches for it.
        (!start.is_null()).then(|| self.decode(unsafe { array(start.cast(), len) }?)).transpose()
    }

    fn checked(self, address: Address) -> Result<Address> {
        let is_raw = RawAddress::of(&address).is_some();
        require(
            is_raw == (self == Self::Efa),
            FI_EINVAL,
            "FI_ADDR_EFA is for cards' addresses alone",
        )?;
        let fits = self != Self::SocketV4 || address.socket_addr().is_ipv4();
        require(fits, FI_EINVAL, "FI_SOCKADDR_IN cannot hold an IPv6 address")?;
        Ok(address)
    }

    /// The text that [`Self::resolve`] reads. For libfabric's own formats it is libfabric's.
    pub fn to_text(self, address: &Address) -> String {
        let socket_addr = match self {
            Self::Native | Self::Text => return address.to_text(),
            Self::TextAsShm => return address.to_text().replacen("weft", SHM_SCHEME, 1),
            Self::Efa => {
                return format!("{EFA_SCHEME}://{}", RawAddress::of(address).unwrap_or_default());
            }
            Self::Socket => address.socket_addr_as_given(),
            Self::SocketAsEfa => address.socket_addr(),
            Self::SocketV4 => address.socket_addr(),
            Self::SocketV6 => address.socket_addr_v6().into(),
        };
        format!("fi_sockaddr_in{}://{socket_addr}", if socket_addr.is_ipv6() { "6" } else { "" })
    }

    /// The address of a host and a service, or of a `node` that is an address in text. `flags` are
    /// those of `getaddrinfo`.
    pub fn resolve(
        self,
        node: Option<&CStr>,
        service: Option<&CStr>,
        flags: c_int,
    ) -> Result<Address> {
        let text = node.and_then(|node| node.to_str().ok()).unwrap_or_default();
        let Some((scheme, rest)) = text.split_once("://") else {
            return self.checked(Address::plain(look_up(node, service, flags, self)?));
        };
        require(service.is_none(), FI_EINVAL, "a node that is a whole address takes no service")?;
        let address = match scheme.to_ascii_lowercase().as_str() {
            "weft" => format!("weft://{rest}").parse::<Address>()?,
            SHM_SCHEME if self == Self::TextAsShm => format!("weft://{rest}").parse::<Address>()?,
            "fi_sockaddr" | "fi_sockaddr_ip" => Address::plain(look_up_text(rest, flags, self)?),
            "fi_sockaddr_in" => Address::plain(look_up_text(rest, flags, Self::SocketV4)?),
            "fi_sockaddr_in6" => Address::plain(look_up_text(rest, flags, Self::SocketV6)?),
            EFA_SCHEME => rest.parse::<RawAddress>()?.into(),
            _ => return Err(refuse(FI_EINVAL, format!("{scheme}:// addresses are not supported"))),
        };
        let is_plain = self.is_socket() || self == Self::SocketAsEfa;
        let keeps_token = !is_plain || address.instance_id().is_none();
        require(keeps_token, FI_EINVAL, "a socket address has no room for a full weft:// address")?;
        self.checked(address)
    }
}

/// The host stands for the GID, the port for the queue pair, and the scope for the Q_Key.
fn as_efa(socket_addr: SocketAddrV6) -> Vec<u8> {
    let (port, scope_id) = (socket_addr.port().to_le_bytes(), socket_addr.scope_id().to_le_bytes());
    [&socket_addr.ip().octets()[..], &port, &[0; 2], &scope_id, &[0; 8]].concat()
}

fn from_efa(bytes: &[u8]) -> Option<SocketAddr> {
    let bytes: &[u8; RawAddress::LEN] = bytes.try_into().ok()?;
    let &[ip @ .., low, high, _, _, a, b, c, d] = bytes.first_chunk::<24>()?;
    let (port, scope_id) = (u16::from_le_bytes([low, high]), u32::from_le_bytes([a, b, c, d]));
    Some(SocketAddrV6::new(ip.into(), port, 0, scope_id).into())
}

fn socket_v4(bytes: &[u8]) -> Option<SocketAddr> {
    let &[_, _, high, low, ip @ ..] = bytes.first_chunk::<8>()?;
    Some((ip, u16::from_be_bytes([high, low])).into())
}

fn socket_v6(bytes: &[u8]) -> Option<SocketAddr> {
    let &[_, _, high, low, _, _, _, _, ip @ .., a, b, c, d] = bytes.first_chunk::<28>()?;
    let (port, scope_id) = (u16::from_be_bytes([high, low]), u32::from_ne_bytes([a, b, c, d]));
    Some(SocketAddrV6::new(ip.into(), port, 0, scope_id).into())
}

/// [`look_up`] for `HOST:PORT` or `[HOST]:PORT`, of which either part may be left out.
fn look_up_text(text: &str, flags: c_int, format: Format) -> Result<SocketAddr> {
    require(!text.contains('?'), FI_EINVAL, "an address with ?key=value is not supported")?;
    let (host, port) = match text.strip_prefix('[').and_then(|text| text.split_once(']')) {
        Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
        None => text.split_once(':').unwrap_or((text, "")),
    };
    let part = |part: &str| CString::new(part).ok().filter(|part| !part.is_empty());
    look_up(part(host).as_deref(), Some(&part(port).unwrap_or(c"0".into())), flags, format)
}

/// Looks up a host and a service as `getaddrinfo` does with `flags`. IPv4 is preferred.
fn look_up(
    node: Option<&CStr>,
    service: Option<&CStr>,
    flags: c_int,
    format: Format,
) -> Result<SocketAddr> {
    // glibc would take a greater number modulo 65536.
    let number = service.and_then(|service| service.to_str().ok()?.parse::<u64>().ok());
    require(number <= Some(u16::MAX.into()), FI_EINVAL, "the service is above 65535")?;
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
        if libc::getaddrinfo(pointer(node), pointer(service), &hints, &mut list) == 0 {
            for entry in std::iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref()) {
                let found =
                    Format::Socket.decode_field(entry.ai_addr.cast(), entry.ai_addrlen as usize);
                places.extend(found.ok().flatten());
            }
            libc::freeaddrinfo(list);
        }
    }
    let places = places.iter().map(Address::socket_addr_as_given);
    places.filter(|place| format.admits(&place.ip())).min_by_key(SocketAddr::is_ipv6).ok_or_else(
        || {
            let [node, service] = [node, service].map(Option::unwrap_or_default);
            refuse(
                FI_EADDRNOTAVAIL,
                format!("node {node:?} and service {service:?} have no address of this family"),
            )
        },
    )
}
