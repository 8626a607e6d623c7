//! `fi_getinfo`: an answer for each domain that suits the hints, fitted to them.

mod alias;
mod attributes;
mod domains;
mod instances;
mod memory;
mod nic;
mod unmet;

use std::ffi::{CString, c_char};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libfabric_sys::*;
use weft::Provider;
use weft_fabric::address::Address;
use weft_fabric::settings::Settings;
use weft_os::Nic;

pub use attributes::{MESSAGE_LIMIT, ON_REQUEST_ORDERS, RECEIVE_FLAGS, TRANSMIT_FLAGS, dscp};
pub use memory::{Attributes, free_info};

use unmet::{Unmet, offer_if, only_flags};

use crate::boundary::{Errno, Result, put, refuse, require, string};
use crate::format::Format;
use crate::provider_name::ProviderName;
use crate::settings;

/// The flags with which libfabric's utility providers look for others to build on.
const INTERNAL_FLAGS: u64 = 0xf << 58;
const CORE_PROVIDERS_ONLY: u64 = 1 << 59;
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
    let name = name_in(provider, info);
    let fabric = fabric_name(name, info, &text(&info.domain_name).unwrap_or_default());
    let fitted = fabric.and_then(|_| alias::fit(name, version, settings, info));
    let fitted = fitted.map_err(|Unmet(reason)| refuse(FI_ENOSYS, format!("{call}: {reason}")))?;
    let lacks_key = (info.endpoint.auth_key_size != 0 && info.endpoint_key.is_none())
        || (info.domain.auth_key_size != 0 && info.domain_key.is_none());
    require(!lacks_key, FI_EINVAL, "an auth_key is NULL, but its auth_key_size is not 0")?;
    Ok(fitted)
}

/// The settings of the domain that `info` names. If it names none, it is given the default name.
pub fn domain_settings(
    provider: Provider,
    settings: Settings,
    info: &mut Attributes,
) -> Result<Settings> {
    let name = name_in(provider, info);
    let domain = info.domain_name.get_or_insert_with(|| c_text(name.text()));
    domains::settings_of(name, settings, &domain.to_string_lossy())
        .map_err(|Unmet(reason)| refuse(FI_ENOSYS, format!("fi_domain: {reason}")))
}

/// The hardware behind an endpoint at `socket_addr` in the domain that `info` names.
pub fn nic_at(
    provider: Provider,
    settings: &Settings,
    info: &Attributes,
    socket_addr: SocketAddr,
) -> Option<Nic> {
    let domain = text(&info.domain_name);
    let request = domains::Request {
        name: domain.as_deref(),
        socket_addr,
        is_fixed: !socket_addr.ip().is_unspecified(),
        suitable: &|_| true,
        wants_all: false,
        needs_card: false,
    };
    domains::list(name_in(provider, info), settings, &request).ok()?.into_iter().next()?.nic
}

/// The name under which `provider` gave the answer `info`.
fn name_in(provider: Provider, info: &Attributes) -> ProviderName {
    let named = text(&info.fabric_name).and_then(|fabric| ProviderName::of_fabric(&fabric));
    named.filter(|name| name.provider == provider).unwrap_or(ProviderName::own(provider))
}

fn text(name: &Option<CString>) -> Option<String> {
    name.as_ref().map(|name| name.to_string_lossy().into())
}

fn c_text(name: &str) -> CString {
    CString::new(name).unwrap_or_default()
}

/// The fabric that the hints name, if they name one, which must have `domain`.
fn fabric_name(
    name: ProviderName,
    hints: &Attributes,
    domain: &str,
) -> unmet::Result<Option<String>> {
    match text(&hints.fabric_name) {
        Some(asked) if asked != name.text() && asked != name.fabric_of(domain) => {
            Err(Unmet(format!("fabric_attr->name is {asked:?}, not {:?}", name.text())))
        }
        asked => Ok(asked),
    }
}

/// # Safety
///
/// The arguments must be those of `fi_getinfo`.
pub unsafe fn get(
    name: ProviderName,
    version: u32,
    node_and_service: [*const c_char; 2],
    flags: u64,
    hints: *const fi_info,
    out: *mut *mut fi_info,
) -> Result {
    // SAFETY: the caller vouches for it.
    let hints = unsafe { Attributes::read(hints, version) }?;
    let settings = settings::read().map_err(|_| Errno(FI_ENODATA))?;
    let settings = domains::settings_under(name, settings);
    // SAFETY: likewise.
    match for_each_type(&hints, flags, |hints| unsafe {
        answers(name, version, &settings, node_and_service, flags, hints)
    }) {
        // SAFETY: likewise.
        Ok(answers) => unsafe { put(out, memory::allocate_list(answers)?) },
        Err(Unmet(reason)) => {
            // Every provider sees hints that are meant for the others.
            let asked_for = text(&hints.provider_name).and_then(|name| ProviderName::parse(&name));
            let is_meant = asked_for == Some(name) && flags & INTERNAL_FLAGS == 0;
            let level = if is_meant { log::Level::Warn } else { log::Level::Info };
            log::log!(level, "{} has no answer for fi_getinfo: {reason}", name.text());
            Err(Errno(FI_ENODATA))
        }
    }
}

/// The answers for each type of endpoint that the hints allow, those for `FI_EP_RDM` first.
fn for_each_type<A>(
    hints: &Attributes,
    flags: u64,
    answer: impl Fn(&Attributes) -> unmet::Result<Vec<A>>,
) -> unmet::Result<Vec<A>> {
    // ofi_rxm and ofi_rxd would build slower RDM endpoints on the other two types.
    let is_layering = flags & CORE_PROVIDERS_ONLY != 0;
    if hints.endpoint.type_ != FI_EP_UNSPEC || is_layering {
        let is_offered = !is_layering || matches!(hints.endpoint.type_, FI_EP_UNSPEC | FI_EP_RDM);
        offer_if(
            is_offered,
            "Weft has RDM endpoints of its own, and offers nothing to build them on",
        )?;
        return answer(hints);
    }
    let each = attributes::TYPES.map(|type_| {
        answer(&Attributes { endpoint: fi_ep_attr { type_, ..hints.endpoint }, ..hints.clone() })
    });
    let joined = each.into_iter().reduce(|earlier, later| match (earlier, later) {
        (Ok(earlier), Ok(later)) => Ok(earlier.into_iter().chain(later).collect()),
        (Err(_), Ok(later)) => Ok(later),
        (earlier, Err(_)) => earlier,
    });
    joined.unwrap_or(Ok(Vec::new()))
}

/// At least one answer, each with its address format.
///
/// # Safety
///
/// The strings, and the addresses in the hints that fi_getinfo(3) does not ignore, must be valid.
unsafe fn answers(
    name: ProviderName,
    version: u32,
    settings: &Settings,
    node_and_service: [*const c_char; 2],
    flags: u64,
    hints: &Attributes,
) -> unmet::Result<Vec<(Attributes, Format)>> {
    // libfabric 2 lists `tcp` last, so a program that takes the first answer would miss the alias.
    let has_alias = ProviderName::alias().is_some_and(|alias| alias.provider == name.provider);
    let is_hidden = has_alias && name.alias.is_none() && hints.provider_name.is_none();
    offer_if(!is_hidden, "it has an alias, and the hints do not name it")?;
    let (fitted, format) = alias::fit(name, version, settings, hints)?;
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

    let source_addr = source.map(|source| source.socket_addr());
    let far_ip = destination.map(|destination| destination.socket_addr().ip());
    let like = source_addr.map(|source| source.ip()).or(far_ip);
    let suitable =
        |ip: &IpAddr| like.map_or(format.admits(ip), |like| like.is_ipv4() == ip.is_ipv4());
    let socket_addr = place(name.provider, settings, source_addr, far_ip, suitable)?;

    let fabric = text(&hints.fabric_name);
    let in_fabric = fabric.as_ref().and_then(|fabric| Some(fabric.split_once(':')?.1.to_owned()));
    let domain = text(&hints.domain_name).or(in_fabric);
    let request = domains::Request {
        name: domain.as_deref(),
        socket_addr,
        is_fixed: match source_addr {
            Some(source) => !source.ip().is_unspecified(),
            None => far_ip.is_some_and(|ip| ip.is_loopback()),
        },
        suitable: &suitable,
        wants_all: hints.info.caps == 0 || !hints.domain.domain.is_null(),
        needs_card: format == Format::Efa,
    };

    let answer = |listed: domains::Listed| {
        // NCCL's plugin uses every domain that is in the fabric of the first.
        let fabric = fabric_name(name, hints, &listed.name)?.unwrap_or_else(|| {
            let stands_apart = listed.is_pinned && name.alias.is_none();
            if stands_apart { name.fabric_of(&listed.name) } else { name.text().into() }
        });
        let is_as_given = |_: &Address| source_addr == Some(listed.socket_addr);
        let source = source.filter(is_as_given).unwrap_or(Address::plain(listed.socket_addr));
        let mut answer = Attributes {
            fabric_name: Some(c_text(&fabric)),
            domain_name: Some(c_text(&listed.name)),
            nic: listed.nic,
            source: Some(source),
            destination,
            ..fitted.clone()
        };
        let (number, format) = narrowed(addr_format, format, source, destination);
        answer.info.addr_format = number;
        // A card reaches only pages that stay where they are.
        if listed.is_on_card {
            answer.domain.mr_mode |= hints.domain.mr_mode & FI_MR_ALLOCATED;
        }
        instances::refer(name.provider, version, hints, format, &mut answer)?;
        Ok((answer, format))
    };
    let (mut answers, mut refusal) = (Vec::new(), None);
    for listed in domains::list(name, settings, &request)? {
        match answer(listed) {
            Ok(answer) => answers.push(answer),
            Err(unmet) => refusal = refusal.or(Some(unmet)),
        }
    }
    if answers.is_empty() {
        return Err(refusal.unwrap_or_else(|| domains::unknown(name, &domain.unwrap_or_default())));
    }
    Ok(answers)
}

/// Turns `FI_SOCKADDR` into the format of one family, if that holds both addresses.
fn narrowed(
    number: u32,
    format: Format,
    source: Address,
    destination: Option<Address>,
) -> (u32, Format) {
    let is_ipv4 = |address: Address| address.socket_addr_as_given().is_ipv4();
    if number != FI_SOCKADDR || destination.is_some_and(|far| is_ipv4(far) != is_ipv4(source)) {
        (number, format)
    } else if is_ipv4(source) {
        (FI_SOCKADDR_IN, Format::SocketV4)
    } else {
        (FI_SOCKADDR_IN6, Format::SocketV6)
    }
}

/// Where the endpoint will listen, unless its domain says otherwise.
fn place(
    provider: Provider,
    settings: &Settings,
    source: Option<SocketAddr>,
    far_ip: Option<IpAddr>,
    suitable: impl Fn(&IpAddr) -> bool,
) -> unmet::Result<SocketAddr> {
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
        (None, _) => provider
            .default_ip(settings, suitable)
            .inspect_err(settings::announce)
            .map_err(|error| Unmet(error.to_string()))?,
    };
    Ok(weft_prov_util::interface::scoped_source(SocketAddr::new(ip, 0), settings.iface.as_deref()))
}
