//! Which of this host's addresses an endpoint gives out.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;

use weft_fabric::{Error, Result};

const LOOPBACK: &str = "lo";

/// One address of a network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
}

/// The usable addresses of this host, the most likely to be reachable first.
pub fn interfaces() -> Result<Vec<Interface>> {
    let routes = fs::read_to_string("/proc/net/route").unwrap_or_default();
    let has_default_route = |name: &str| {
        routes.lines().any(|route| route.split_whitespace().take(2).eq([name, "00000000"]))
    };
    // A container bridge has the same address on every host, and leads to none of the others.
    let is_bridge = |name: &str| Path::new("/sys/class/net").join(name).join("bridge").exists();

    let mut found = if_addrs::get_if_addrs()?;
    found.sort_by_cached_key(|interface| {
        let (name, ip) = (&interface.name, interface.ip());
        let is_down = !interface.is_oper_up() && !ip.is_loopback();
        let reach = (is_down, ip.is_loopback(), needs_scope(ip));
        (reach, !has_default_route(name), is_bridge(name), ip.is_ipv6())
    });
    let mut found: Vec<_> =
        found.into_iter().map(|found| Interface { ip: found.ip(), name: found.name }).collect();
    // Loopback has no address while it is down, but peers on this host need none that works.
    if !found.iter().any(|interface| interface.ip.is_loopback()) {
        let ips = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        found.extend(ips.map(|ip| Interface { name: LOOPBACK.into(), ip }));
    }
    Ok(found)
}

/// The best address that is `suitable`, on the interface that `wanted` names if it names one.
pub fn local_ip(wanted: Option<&str>, suitable: impl Fn(&IpAddr) -> bool) -> Result<Interface> {
    let all = interfaces()?;
    // Interfaces may differ in case alone, so an exact name comes first.
    let wanted = wanted.map(|wanted| {
        let spellings = all.iter().filter(|interface| interface.name.eq_ignore_ascii_case(wanted));
        let best = spellings.min_by_key(|interface| interface.name != wanted);
        best.map_or(wanted, |interface| &interface.name).to_owned()
    });
    let wanted = wanted.as_deref();
    let is_wanted = |interface: &Interface| {
        wanted.is_none_or(|wanted| wanted == interface.name || wanted.parse() == Ok(interface.ip))
    };
    if let Some(wanted) = wanted.filter(|_| !all.iter().any(is_wanted)) {
        let known: Vec<_> = all.iter().map(|i| format!("{} ({})", i.name, i.ip)).collect();
        let known = known.join(", ");
        return Err(Error::Setting(format!(
            "FI_WEFT_IFACE is \"{wanted}\", but this host has {known}"
        )));
    }
    let best = all.into_iter().find(|interface| is_wanted(interface) && suitable(&interface.ip));
    best.ok_or(Error::Unsupported("no interface has an address of the family asked for"))
}

/// Whether `ip` is one of this host's own.
pub fn is_local(ip: IpAddr) -> bool {
    ip.is_loopback()
        || ip.is_unspecified()
        || if_addrs::get_if_addrs().is_ok_and(|all| all.iter().any(|found| found.ip() == ip))
}

/// Whether `ip` means nothing without an interface.
fn needs_scope(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The number of the interface that has `ip`, preferring the one that is `wanted`. Zero if none has.
fn scope_of(ip: IpAddr, wanted: Option<&str>) -> u32 {
    let holders = if_addrs::get_if_addrs().into_iter().flatten().filter(|found| found.ip() == ip);
    let holder = holders.min_by_key(|found| Some(found.name.as_str()) != wanted);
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
