//! `fi_getinfo`: one answer, fitted to the hints, or none.

mod attributes;
mod instances;
mod memory;
mod unmet;

use std::ffi::c_char;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libfabric_sys::*;
use weft::Provider;
use weft_fabric::address::Address;
use weft_fabric::settings::Settings;

pub use attributes::{
    ERROR_TEXT_LIMIT, MESSAGE_LIMIT, ON_REQUEST_ORDERS, RECEIVE_FLAGS, TRANSMIT_FLAGS, dscp,
    provider_version,
};
pub use memory::{Attributes, free_info};

use unmet::{Unmet, offer_if, only_flags};

use crate::boundary::{Errno, Result, put, refuse, require, string};
use crate::format::Format;
use crate::settings;

/// The flags with which libfabric's utility providers look for others to build on.
const INTERNAL_FLAGS: u64 = 0xf << 58;
const FLAGS: u64 = FI_SOURCE | FI_NUMERICHOST | FI_RESCAN | FI_PROV_ATTR_ONLY | INTERNAL_FLAGS;

/// Refuses to open an object with attributes that `fi_getinfo` would refuse. Returns what that would
/// answer, and the address format.
pub fn check(
    call: &str,
    provider: Provider,
    version: u32,
    settings: &Settings,
    info: &Attributes,
) -> Result<(Attributes, Format)> {
    let fitted = attributes::fit(provider, version, settings, info);
    let fitted = fitted.map_err(|Unmet(reason)| refuse(FI_ENOSYS, format!("{call}: {reason}")))?;
    let lacks_key = (info.endpoint.auth_key_size != 0 && info.endpoint_key.is_none())
        || (info.domain.auth_key_size != 0 && info.domain_key.is_none());
    require(!lacks_key, FI_EINVAL, "an auth_key is NULL, but its auth_key_size is not 0")?;
    Ok(fitted)
}

/// # Safety
///
/// The arguments must be those of `fi_getinfo`.
pub unsafe fn get(
    provider: Provider,
    version: u32,
    node_and_service: [*const c_char; 2],
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> Result {
    // SAFETY: the caller vouches for it.
    let hints = unsafe { Attributes::read(hints, version) }?;
    let settings = settings::read().map_err(|_| Errno(FI_ENODATA))?;
    // SAFETY: likewise.
    match unsafe { answer(provider, version, &settings, node_and_service, flags, &hints) } {
        // SAFETY: likewise.
        Ok((answer, format)) => unsafe { put(out, answer.allocate(format)?) },
        Err(Unmet(reason)) => {
            // Every provider sees hints that are meant for the others.
            let asked_for =
                hints.provider_name.and_then(|name| Provider::named(name.to_str().ok()?));
            let is_meant = asked_for == Some(provider) && flags & INTERNAL_FLAGS == 0;
            let level = if is_meant { log::Level::Warn } else { log::Level::Info };
            log::log!(level, "{} has no answer for fi_getinfo: {reason}", provider.name());
            Err(Errno(FI_ENODATA))
        }
    }
}

/// # Safety
///
/// The strings, and the addresses in the hints that fi_getinfo(3) does not ignore, must be valid.
unsafe fn answer(
    provider: Provider,
    version: u32,
    settings: &Settings,
    node_and_service: [*const c_char; 2],
    flags: u64,
    hints: &Attributes,
) -> unmet::Result<(Attributes, Format)> {
    let (mut answer, format) = attributes::fit(provider, version, settings, hints)?;
    only_flags("flags", flags, FLAGS, &[])?;

    // SAFETY: the caller vouches for it.
    let [node, service] = node_and_service.map(|text| unsafe { string(text) });
    let address = |format: Format, field: &str, is_named: bool, start, len| {
        if is_named && node.or(service).is_some() {
            let numeric = if flags & FI_NUMERICHOST != 0 { libc::AI_NUMERICHOST } else { 0 };
            let passive = if flags & FI_SOURCE != 0 { libc::AI_PASSIVE } else { 0 };
            let resolved = format.resolve(node, service, numeric | passive).map(Some);
            return resolved.map_err(|_| Unmet("the node and the service give no address".into()));
        }
        // SAFETY: the caller vouches for it.
        unsafe { format.decode_field(start, len) }
            .map_err(|_| Unmet(format!("{field} is no address")))
    };
    let fi_info { src_addr, src_addrlen, dest_addr, dest_addrlen, addr_format, .. } = hints.info;
    let source = match format {
        // The card chooses its own address, so a node only has to be this host.
        Format::Efa => {
            address(Format::Native, "", flags & FI_SOURCE != 0, std::ptr::null_mut(), 0)?
        }
        _ => address(format, "src_addr", flags & FI_SOURCE != 0, src_addr, src_addrlen)?,
    };
    let destination =
        address(format, "dest_addr", flags & FI_SOURCE == 0, dest_addr, dest_addrlen)?;

    let socket_addr =
        place(provider, settings, format, source.map(|source| source.socket_addr()), destination)?;
    let source = source.unwrap_or(Address::plain(socket_addr));
    (answer.source, answer.destination) = (Some(source), destination);
    // One format must hold both addresses.
    let is_ipv4 = |address: Address| address.socket_addr_as_given().is_ipv4();
    answer.info.addr_format = match addr_format {
        FI_SOCKADDR if destination.is_some_and(|far| is_ipv4(far) != is_ipv4(source)) => {
            FI_SOCKADDR
        }
        FI_SOCKADDR if is_ipv4(source) => FI_SOCKADDR_IN,
        FI_SOCKADDR => FI_SOCKADDR_IN6,
        asked => asked,
    };
    let format = Format::from_number(answer.info.addr_format).unwrap_or(format);
    instances::refer(provider, version, hints, format, &mut answer)?;
    Ok((answer, format))
}

/// Where the endpoint will listen.
fn place(
    provider: Provider,
    settings: &Settings,
    format: Format,
    source: Option<SocketAddr>,
    destination: Option<Address>,
) -> unmet::Result<SocketAddr> {
    let far_ip = destination.map(|destination| destination.socket_addr().ip());
    offer_if(
        provider.has_network() || far_ip.is_none_or(weft_prov_util::interface::is_local),
        "the destination is on another host",
    )?;
    offer_if(
        source.is_none_or(|source| weft_prov_util::interface::is_local(source.ip())),
        "the source is on another host",
    )?;
    let ip = match (source, far_ip) {
        (Some(source), _) => return Ok(source),
        (None, Some(IpAddr::V4(ip))) if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
        (None, Some(IpAddr::V6(ip))) if ip.is_loopback() => Ipv6Addr::LOCALHOST.into(),
        (None, Some(far))
            if provider.has_network()
                && let Some(ip) =
                    weft_prov_util::interface::towards(settings.iface.as_deref(), far) =>
        {
            ip
        }
        (None, _) => {
            let suitable =
                |ip: &IpAddr| far_ip.map_or(format.admits(ip), |far| far.is_ipv4() == ip.is_ipv4());
            provider
                .default_ip(settings, suitable)
                .inspect_err(settings::announce)
                .map_err(|error| Unmet(error.to_string()))?
        }
    };
    Ok(weft_prov_util::interface::scoped_source(SocketAddr::new(ip, 0), settings.iface.as_deref()))
}
