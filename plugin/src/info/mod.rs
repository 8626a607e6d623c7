//! `fi_getinfo`: one answer, fitted to the hints, or none.

mod attributes;
mod memory;

use std::ffi::{CStr, c_char};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libfabric_sys::*;
use weft::Provider;
use weft_fabric::address::Address;
use weft_fabric::settings::Settings;

pub use attributes::{
    ERROR_TEXT_LIMIT, MESSAGE_LIMIT, ON_REQUEST_ORDERS, RECEIVE_FLAGS, TRANSMIT_FLAGS,
};
pub use memory::{Attributes, free_info};

use attributes::offer_if;

use crate::boundary::{Errno, Result, put, string};
use crate::format::{self, Format};
use crate::settings;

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
    // SAFETY: the caller vouches for the hints and the strings.
    let (hints, [node, service]) =
        unsafe { (Attributes::read(hints)?, node_and_service.map(|text| string(text))) };
    let mut answer = attributes::fit(provider, version, &hints)?;
    let format = Format::from_number(hints.info.addr_format);
    offer_if(format.is_some(), "address format")?;
    let format = format.unwrap_or(Format::Native);
    offer_if(
        format != Format::Efa || (provider == Provider::Efa && weft_efa::Efa::has_card()),
        "EFA address without a card",
    )?;

    let places = settings::read()
        .and_then(|settings| place(provider, &settings, format, (node, service), flags, &hints));
    let (source, destination) = places.map_err(|_| Errno(FI_ENODATA))?;
    answer.info.addr_format = format.number_for(source.ip());
    (answer.source, answer.destination) = (Some(Address::plain(source)), destination);
    // SAFETY: the caller vouches for `out`.
    unsafe { put(out, answer.allocate(format)?) }
}

/// Where the endpoint will listen, and whom the caller means to reach.
fn place(
    provider: Provider,
    settings: &Settings,
    format: Format,
    (node, service): (Option<&CStr>, Option<&CStr>),
    flags: u64,
    hints: &Attributes,
) -> Result<(SocketAddr, Option<Address>)> {
    let (mut source, mut destination) =
        (hints.source.map(|source| source.socket_addr()), hints.destination);
    if node.is_some() || service.is_some() {
        let numeric = if flags & FI_NUMERICHOST != 0 { libc::AI_NUMERICHOST } else { 0 };
        if flags & FI_SOURCE != 0 {
            source = Some(format::resolve(node, service, numeric | libc::AI_PASSIVE, format)?);
        } else {
            destination = Some(Address::plain(format::resolve(node, service, numeric, format)?));
        }
    }

    let far_ip = destination.map(|destination| destination.socket_addr().ip());
    offer_if(
        provider.has_network() || far_ip.is_none_or(weft_prov_util::interface::is_local),
        "remote destination",
    )?;
    offer_if(
        source.is_none_or(|source| weft_prov_util::interface::is_local(source.ip())),
        "source on another host",
    )?;
    let ip = match (source, far_ip) {
        (Some(source), _) => return Ok((source, destination)),
        (None, Some(IpAddr::V4(ip))) if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
        (None, Some(IpAddr::V6(ip))) if ip.is_loopback() => Ipv6Addr::LOCALHOST.into(),
        (None, _) => {
            let suitable = |ip: &IpAddr| {
                format.admits(ip) && far_ip.is_none_or(|far| far.is_ipv4() == ip.is_ipv4())
            };
            provider.default_ip(settings, suitable).inspect_err(settings::announce)?
        }
    };
    Ok((SocketAddr::new(ip, 0), destination))
}
