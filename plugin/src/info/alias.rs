//! The hints that are meant for the provider whose place Weft takes.

use libfabric_sys::*;
use weft::Provider;
use weft_fabric::settings::{Alias, Settings};

use super::attributes;
use super::memory::Attributes;
use super::unmet::{Result, at_most};
use crate::format::Format;
use crate::provider_name::ProviderName;

/// [`attributes::fit`], which under an alias takes that provider's protocol and addresses too.
pub fn fit(
    name: ProviderName,
    version: u32,
    settings: &Settings,
    hints: &Attributes,
) -> Result<(Attributes, Format)> {
    at_most("fabric_attr->prov_version", hints.fabric.prov_version, name.version())?;
    match name.alias {
        None => attributes::fit(name.provider, version, settings, hints),
        Some(alias) => fit_as(alias, name.provider, version, settings, hints),
    }
}

/// It is apart so that the usual call takes less stack.
#[inline(never)]
fn fit_as(
    alias: Alias,
    mut provider: Provider,
    version: u32,
    settings: &Settings,
    hints: &Attributes,
) -> Result<(Attributes, Format)> {
    let (mut own_hints, mut own_format) = (hints.clone(), None);
    if alias == Alias::Shm && hints.info.addr_format == FI_ADDR_STR {
        own_format = Some(Format::TextAsShm);
    }
    if alias == Alias::Efa && hints.info.addr_format == FI_ADDR_EFA {
        if weft_efa::Efa::has_card(settings) {
            provider = Provider::Efa;
        } else {
            (own_hints.info.addr_format, own_format) = (FI_SOCKADDR, Some(Format::SocketAsEfa));
        }
    }
    let (protocol, newest) = match alias {
        Alias::Tcp => (FI_PROTO_XNET, 1),
        Alias::Shm => (FI_PROTO_SHM, 1),
        Alias::Efa => (FI_PROTO_EFA, 4),
    };
    let has_protocol = hints.endpoint.protocol == protocol;
    if has_protocol {
        at_most("ep_attr->protocol_version", hints.endpoint.protocol_version, newest)?;
        (own_hints.endpoint.protocol, own_hints.endpoint.protocol_version) = (FI_PROTO_UNSPEC, 0);
    }
    let (mut answer, format) = attributes::fit(provider, version, settings, &own_hints)?;
    if has_protocol {
        (answer.endpoint.protocol, answer.endpoint.protocol_version) = (protocol, newest);
    }
    Ok((answer, own_format.unwrap_or(format)))
}
