//! What the kernel knows of a network interface.
//!
//! It is asked through a socket, because `/sys/class/net` describes the network namespace of whoever
//! mounted it, which need not be this one.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fmt, fs, io, mem};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

/// From `linux/ethtool.h`.
const ETHTOOL_GSET: u32 = 1;
const ETHTOOL_GDRVINFO: u32 = 3;

/// A network interface or card. What is not known is absent, or zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Nic {
    /// The operating system's name for it.
    pub name: String,
    /// Where it is plugged in.
    pub pci: Option<PciAddress>,
    /// The name of its driver.
    pub driver: Option<String>,
    /// The version of its firmware.
    pub firmware: Option<String>,
    /// Its link-level address, such as a MAC address.
    pub link_address: Option<String>,
    /// Such as `Ethernet`.
    pub network_type: Option<&'static str>,
    /// The longest packet.
    pub mtu: usize,
    /// The rate of its link.
    pub bits_per_second: u64,
    /// Whether it is switched on and has a link.
    pub is_up: bool,
}

/// The place of a device on the PCI bus. It displays as `0000:10:1b.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are the parts of the address")]
pub struct PciAddress {
    pub domain: u16,
    pub bus: u8,
    pub device: u8,
    pub function: u8,
}

impl PciAddress {
    /// Reads the form that it displays in.
    pub fn parse(text: &str) -> Option<Self> {
        let (domain, rest) = text.split_once(':')?;
        let (bus, rest) = rest.split_once(':')?;
        let (device, function) = rest.split_once('.')?;
        let byte = |digits| u8::from_str_radix(digits, 16).ok();
        let domain = u16::from_str_radix(domain, 16).ok()?;
        Some(Self { domain, bus: byte(bus)?, device: byte(device)?, function: byte(function)? })
    }

    /// One of the device's files in sysfs, such as `vendor`.
    pub fn attribute(self, name: &str) -> Option<String> {
        let text = fs::read_to_string(format!("/sys/bus/pci/devices/{self}/{name}")).ok()?;
        Some(text.trim().into())
    }
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}

/// `struct ethtool_drvinfo`.
#[repr(C)]
#[derive(Default)]
struct DriverInfo {
    command: u32,
    driver: [u8; 32],
    version: [u8; 32],
    firmware: [u8; 32],
    bus: [u8; 32],
    unused: [u32; 16],
}

/// `struct ethtool_cmd`. The speed is in Mbit/s.
#[repr(C)]
#[derive(Default)]
struct LinkSettings {
    command: u32,
    modes: [u32; 2],
    speed_low: u16,
    unused: [u16; 7],
    speed_high: u16,
    rest: [u16; 7],
}

const _: () = assert!(size_of::<DriverInfo>() == 196 && size_of::<LinkSettings>() == 44);

impl Nic {
    /// The interface of this network namespace that has `name`.
    pub fn of_interface(name: &str) -> io::Result<Self> {
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let (mut driver, mut link) = (
            DriverInfo { command: ETHTOOL_GDRVINFO, ..Default::default() },
            LinkSettings { command: ETHTOOL_GSET, ..Default::default() },
        );
        // SAFETY: each request fills the member that is read, or the struct that its command names.
        let (flags, mtu, hardware) = unsafe {
            // Virtual interfaces refuse these two, which leaves zeroes.
            let _ = ask(&socket, name, libc::SIOCETHTOOL as _, (&raw mut driver).cast());
            let _ = ask(&socket, name, libc::SIOCETHTOOL as _, (&raw mut link).cast());
            let plain = |request| ask(&socket, name, request, std::ptr::null_mut());
            (
                plain(libc::SIOCGIFFLAGS as _)?.ifr_ifru.ifru_flags,
                plain(libc::SIOCGIFMTU as _)?.ifr_ifru.ifru_mtu,
                plain(libc::SIOCGIFHWADDR as _)?.ifr_ifru.ifru_hwaddr,
            )
        };
        let octets = hardware.sa_data[..6].iter().map(|octet| format!("{octet:02x}"));
        let has_mac = hardware.sa_family == libc::ARPHRD_ETHER;
        let megabits = u32::from(link.speed_high) << 16 | u32::from(link.speed_low);
        // All ones, in one half or both, is an unknown speed.
        let megabits = if matches!(megabits, 0xffff | u32::MAX) { 0 } else { megabits };
        Ok(Self {
            name: name.into(),
            pci: text(&driver.bus).and_then(|bus| PciAddress::parse(&bus)),
            driver: text(&driver.driver),
            firmware: text(&driver.firmware),
            link_address: has_mac.then(|| octets.collect::<Vec<_>>().join(":")),
            network_type: match hardware.sa_family {
                libc::ARPHRD_ETHER => Some("Ethernet"),
                libc::ARPHRD_INFINIBAND => Some("InfiniBand"),
                libc::ARPHRD_LOOPBACK => Some("Loopback"),
                _ => None,
            },
            mtu: mtu as usize,
            bits_per_second: u64::from(megabits) * 1_000_000,
            is_up: i32::from(flags) & libc::IFF_RUNNING != 0,
        })
    }
}

/// # Safety
///
/// `request` must take an `ifreq`, and `data` must be what it expects there.
unsafe fn ask(
    socket: &OwnedFd,
    name: &str,
    request: libc::Ioctl,
    data: *mut libc::c_char,
) -> io::Result<libc::ifreq> {
    if name.len() >= libc::IFNAMSIZ {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    // SAFETY: the struct is plain data, and the caller vouches for the rest.
    unsafe {
        let mut block: libc::ifreq = mem::zeroed();
        block.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from as _);
        block.ifr_ifru.ifru_data = data;
        match libc::ioctl(socket.as_raw_fd(), request, &mut block) {
            0 => Ok(block),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn text(bytes: &[u8]) -> Option<String> {
    let text = CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()?;
    (!matches!(text, "" | "N/A")).then(|| text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_pci_address_is_taken_for_one() {
        let address = PciAddress::parse("0001:a0:1b.7").unwrap();
        assert_eq!(address, PciAddress { domain: 1, bus: 0xa0, device: 0x1b, function: 7 });
        assert_eq!(address.to_string(), "0001:a0:1b.7");
        for other in ["", "tun", "usb-0000:00:14.0-1", "1-1.2:1.0", "10000:01:00.0"] {
            assert_eq!(PciAddress::parse(other), None, "{other}");
        }
    }

    /// Wherever sysfs is of this namespace, it must say the same.
    #[test]
    fn interfaces_are_as_sysfs_describes_them() {
        for entry in fs::read_dir("/sys/class/net").unwrap().flatten() {
            let read =
                |file| Some(fs::read_to_string(entry.path().join(file)).ok()?.trim().to_owned());
            let Ok(nic) = Nic::of_interface(&entry.file_name().to_string_lossy()) else { continue };
            if nic.name != "lo" && nic.link_address != read("address") {
                continue;
            }
            assert_eq!(Some(nic.mtu.to_string()), read("mtu"));
            let megabits = read("speed").and_then(|speed| speed.parse().ok()).unwrap_or(0u64);
            assert!(!nic.is_up || nic.bits_per_second == megabits * 1_000_000, "{nic:?}");
            if let Some(pci) = nic.pci {
                let device = entry.path().join("device").canonicalize().unwrap();
                assert!(device.iter().any(|part| *part == *pci.to_string()), "{nic:?}");
            }
        }
        assert_eq!(Nic::of_interface("lo").unwrap().network_type, Some("Loopback"));
        assert!(Nic::of_interface("no-such-name").is_err());
    }
}
