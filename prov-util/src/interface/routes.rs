//! What the kernel's routing tables say.

use std::fs;
use std::net::{IpAddr, SocketAddr, UdpSocket};

/// The flag of a route that only refuses packets.
const REJECT: u32 = 0x200;

/// A route to everywhere.
#[derive(Debug, PartialEq, Eq)]
pub struct DefaultRoute {
    pub interface: String,
    pub is_ipv6: bool,
    pub metric: u32,
}

/// Those of the calling thread's network namespace.
pub fn default_routes() -> Vec<DefaultRoute> {
    let table =
        |name| fs::read_to_string(format!("/proc/thread-self/net/{name}")).unwrap_or_default();
    table("route").lines().chain(table("ipv6_route").lines()).filter_map(parse).collect()
}

fn parse(line: &str) -> Option<DefaultRoute> {
    let hex = |field| u32::from_str_radix(field, 16).ok();
    let (interface, is_ipv6, metric, flags) = match line.split_whitespace().collect::<Vec<_>>()[..]
    {
        [name, "00000000", _, flags, _, _, metric, "00000000", _, _, _] => {
            (name, false, metric.parse().ok()?, flags)
        }
        [_, "00", _, _, _, metric, _, _, flags, name] => (name, true, hex(metric)?, flags),
        _ => return None,
    };
    (hex(flags)? & REJECT == 0).then(|| DefaultRoute {
        interface: interface.into(),
        is_ipv6,
        metric,
    })
}

/// The address from which the kernel would send to `far`. Asking sends nothing.
pub fn source_for(far: IpAddr) -> Option<IpAddr> {
    let any: IpAddr = if far.is_ipv4() { [0; 4].into() } else { [0u8; 16].into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(SocketAddr::new(far, 1)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_routes_to_everywhere_count() {
        let zeros = "0".repeat(32);
        let ipv6 = |length, flags, name| {
            format!("{zeros} {length} {zeros} 00 {zeros} 00000400 00000001 00000000 {flags} {name}")
        };
        let route = |name: &str, is_ipv6, metric| {
            Some(DefaultRoute { interface: name.into(), is_ipv6, metric })
        };
        for (line, expected) in [
            (
                "eth0 00000000 0100000A 0003 0 0 100 00000000 0 0 0".into(),
                route("eth0", false, 100),
            ),
            ("tun0 00000000 0100000A 0003 0 0 0 00000080 0 0 0".into(), None),
            (ipv6("00", "00000003", "eth1"), route("eth1", true, 1024)),
            (ipv6("40", "00000003", "eth1"), None),
            (ipv6("00", "00200200", "lo"), None),
        ] {
            assert_eq!(parse(&line), expected, "{line}");
        }
    }
}
