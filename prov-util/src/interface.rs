//! Which of this host's addresses an endpoint gives out.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use weft_fabric::{Error, Result};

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
    found.retain(|interface| !(interface.ip().is_ipv6() && interface.is_link_local()));
    found.sort_by_cached_key(|interface| {
        let (name, ip) = (&interface.name, interface.ip());
        let is_down = !interface.is_oper_up() && !ip.is_loopback();
        (is_down, ip.is_loopback(), !has_default_route(name), is_bridge(name), ip.is_ipv6())
    });
    Ok(found.into_iter().map(|found| Interface { ip: found.ip(), name: found.name }).collect())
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
