//! Which of this host's addresses an endpoint uses.

mod filter;
mod routes;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use if_addrs::IfAddr;
use ipnet::IpNet;
use weft_fabric::{Error, Result};

use filter::Filter;
pub(crate) use routes::source_for;

const LOOPBACK: &str = "lo";

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
    /// The addresses that are on the same link.
    pub subnet: IpNet,
    /// Whether the interface has a link.
    pub is_up: bool,
}

/// How far an address can be reached from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Routed,
    Link,
    Host,
}

fn reach(ip: IpAddr) -> Reach {
    match ip {
        _ if ip.is_loopback() => Reach::Host,
        IpAddr::V4(ip) if ip.is_link_local() => Reach::Link,
        _ if needs_scope(ip) => Reach::Link,
        _ => Reach::Routed,
    }
}

/// The usable addresses of this host, the most likely to be reachable first.
pub fn interfaces() -> Result<Vec<Interface>> {
    let mut found = Vec::new();
    for interface in if_addrs::get_if_addrs()? {
        let (ip, is_up) = (interface.ip(), interface.is_oper_up() || interface.is_loopback());
        let prefix_len = match &interface.addr {
            IfAddr::V4(address) => address.prefixlen,
            IfAddr::V6(address) => address.prefixlen,
        };
        let subnet = IpNet::new(ip, prefix_len).map_or(ip.into(), |subnet| subnet.trunc());
        found.push(Interface { name: interface.name, ip, subnet, is_up });
    }

    let routes = routes::default_routes();
    found.sort_by_cached_key(|Interface { name, ip, is_up, .. }| {
        let own = || routes.iter().filter(|route| route.interface == *name);
        let of_family = own().filter(|route| route.is_ipv6 == ip.is_ipv6());
        let metric = of_family.map(|route| route.metric).min();
        // A container bridge has the same address on every host, and leads to none of the others.
        let is_bridge = Path::new("/sys/class/net").join(name).join("bridge").exists();
        let is_unrouted = (metric.is_none(), own().next().is_none());
        (!is_up, reach(*ip), is_unrouted, is_bridge && metric.is_none(), ip.is_ipv6(), metric)
    });
    // Loopback has no address while it is down, but peers on this host need none that works.
    if !found.iter().any(|interface| interface.ip.is_loopback()) {
        for ip in [Ipv4Addr::LOCALHOST.into(), IpAddr::from(Ipv6Addr::LOCALHOST)] {
            found.push(Interface { name: LOOPBACK.into(), ip, subnet: ip.into(), is_up: true });
        }
    }
    Ok(found)
}

/// The addresses that `wanted`, the value of `FI_WEFT_IFACE`, admits, the best first. It is an error
/// if there are none.
pub fn allowed(wanted: Option<&str>) -> Result<Vec<Interface>> {
    let all = interfaces()?;
    let Some(wanted) = wanted else { return Ok(all) };
    let mistake = |why| Error::Setting(format!("FI_WEFT_IFACE is \"{wanted}\", but {why}"));
    let names: Vec<_> = all.iter().map(|interface| interface.name.as_str()).collect();
    let filter = Filter::parse(wanted, &names)
        .map_err(|item| mistake(format!("{item} is no subnet such as 10.1.0.0/16")))?;
    let position = |interface: &Interface| filter.position(&interface.name, interface.ip);

    let mut found: Vec<_> = all.iter().filter(|it| position(it).is_some()).cloned().collect();
    if found.is_empty() {
        let known: Vec<_> = all.iter().map(|it| format!("{} ({})", it.name, it.ip)).collect();
        return Err(mistake(format!("this host has {}", known.join(", "))));
    }
    found.sort_by_key(|interface| (!interface.is_up, position(interface)));
    Ok(found)
}

/// The best address that is `suitable`, of those that are [`allowed`].
pub fn local_ip(wanted: Option<&str>, suitable: impl Fn(&IpAddr) -> bool) -> Result<Interface> {
    let best = allowed(wanted)?.into_iter().find(|interface| suitable(&interface.ip));
    best.ok_or(Error::Unsupported("no interface has an address of the family asked for"))
}

/// The address that leads to `far`, if that is one of those that are [`allowed`].
pub fn towards(wanted: Option<&str>, far: IpAddr) -> Option<IpAddr> {
    let (allowed, routed) = (allowed(wanted).ok()?, routes::source_for(far));
    let by_route = allowed.iter().find(|interface| Some(interface.ip) == routed);
    let by_subnet = || allowed.iter().find(|interface| interface.subnet.contains(&far));
    by_route.or_else(by_subnet).map(|interface| interface.ip)
}

/// The addresses of an endpoint at `first`: that one, and one like it on each further interface that
/// `wanted` admits. Without `wanted`, or if that does not admit `first`, there are no further ones.
pub fn rails(wanted: Option<&str>, first: IpAddr) -> Result<Vec<Interface>> {
    let allowed = allowed(wanted)?;
    let Some(own) = allowed.iter().find(|interface| interface.ip == first) else {
        return Ok(vec![Interface {
            name: "".into(),
            ip: first,
            subnet: first.into(),
            is_up: true,
        }]);
    };
    let mut rails = vec![own.clone()];
    // One that was asked for may come up later.
    let Some(is_named) = wanted.map(|wanted| !wanted.trim_start().starts_with('^')) else {
        return Ok(rails);
    };
    for other in allowed {
        let is_alike = other.ip.is_ipv4() == first.is_ipv4() && reach(other.ip) == reach(first);
        let is_new = rails.iter().all(|rail| rail.name != other.name && rail.ip != other.ip);
        if is_alike && is_new && (other.is_up || is_named) {
            rails.push(other);
        }
    }
    Ok(rails)
}

/// The name of the interface that has `ip`.
pub fn holder(ip: IpAddr) -> Option<String> {
    if ip.is_loopback() {
        return Some(LOOPBACK.into());
    }
    let mut all = if_addrs::get_if_addrs().ok()?.into_iter();
    all.find(|found| found.ip() == ip).map(|found| found.name)
}

/// Whether `ip` is one of this host's own.
pub fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback()
        || ip.is_unspecified()
        || if_addrs::get_if_addrs().is_ok_and(|all| all.iter().any(|found| found.ip() == ip))
}

/// Whether `ip` means nothing without an interface.
pub fn needs_scope(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The number of the interface that has `ip`, preferring the one that is `wanted`. Zero if none has.
fn scope_of(ip: IpAddr, wanted: Option<&str>) -> u32 {
    let holders = if_addrs::get_if_addrs().into_iter().flatten().filter(|found| found.ip() == ip);
    let best = wanted.and_then(|_| local_ip(wanted, |&other| other == ip).ok());
    let holder = holders.min_by_key(|found| best.as_ref().is_none_or(|it| it.name != found.name));
    holder.and_then(|found| found.index).unwrap_or(0)
}

/// An address of this host, with a scope if it needs one.
pub fn scoped_source(mut source: SocketAddr, wanted: Option<&str>) -> SocketAddr {
    if let (ip, SocketAddr::V6(v6)) = (source.ip(), &mut source)
        && needs_scope(ip)
        && v6.scope_id() == 0
    {
        v6.set_scope_id(scope_of(ip, wanted));
    }
    source
}

/// Where an endpoint at `source` finds `peer`. The scope in a peer's address may be a number of the
/// peer's host, so that of a link-local `source` comes first.
pub fn scoped_destination(mut peer: SocketAddr, source: SocketAddr) -> SocketAddr {
    if let (true, SocketAddr::V6(v6)) = (needs_scope(peer.ip()), &mut peer) {
        match scoped_source(source, None) {
            SocketAddr::V6(source) if source.scope_id() != 0 => v6.set_scope_id(source.scope_id()),
            _ if v6.scope_id() == 0 => v6.set_scope_id(scope_of(source.ip(), None)),
            _ => {}
        }
    }
    peer
}

/// Lets a socket be bound to `ip` before that is usable: to loopback while it is down, or to a
/// link-local address while the kernel checks it for duplicates.
pub fn allow_early_bind(socket: &socket2::Socket, ip: IpAddr) {
    if ip.is_loopback() || needs_scope(ip) {
        // The option serves both families. Without it, only an address that is usable binds.
        let _ = socket.set_freebind_v4(true);
    }
}
