//! The domains of a provider: one that leaves the choice to Weft, and one for each interface or card.

use std::net::{IpAddr, SocketAddr};

use weft::Provider;
use weft_efa::CardInfo;
use weft_fabric::settings::{Alias, EfaDevice, Network, Settings};
use weft_fabric::stats;
use weft_os::{Nic, PciAddress};
use weft_prov_util::interface::{self, Interface};

use super::unmet::{Result, Unmet};
use crate::provider_name::ProviderName;

/// A domain, as `fi_getinfo` lists it.
pub struct Listed {
    pub name: String,
    pub nic: Option<Nic>,
    /// Where its endpoints listen.
    pub socket_addr: SocketAddr,
    /// Whether it is the domain of one interface or card.
    pub is_pinned: bool,
    /// Whether its endpoints open on an EFA card.
    pub is_on_card: bool,
}

/// What the caller of `fi_getinfo` has said about the domain.
pub struct Request<'a> {
    pub name: Option<&'a str>,
    /// Where an endpoint listens if its domain is not pinned.
    pub socket_addr: SocketAddr,
    /// Whether the caller's own addresses leave no other choice.
    pub is_fixed: bool,
    /// Whether an address has the right family.
    pub suitable: &'a dyn Fn(&IpAddr) -> bool,
    /// Whether the caller only wants to see what there is, or picks one domain by its own means.
    pub wants_all: bool,
    /// Whether it asks for the raw addresses of EFA cards.
    pub needs_card: bool,
}

/// The domains that meet `request`, the best first.
///
/// Open MPI, MPICH, NIXL and Mercury spread their traffic over all domains that they are shown, and
/// most hosts have an interface that leads to no peer. So they are shown only what Weft would use.
pub fn list(name: ProviderName, settings: &Settings, request: &Request) -> Result<Vec<Listed>> {
    let provider = name.provider;
    let mut unpinned = Listed {
        name: request.name.unwrap_or(name.text()).into(),
        nic: None,
        socket_addr: request.socket_addr,
        is_pinned: false,
        is_on_card: false,
    };
    let is_unpinned_named = request.name.is_some_and(|asked| is_unpinned(name, asked));
    if !provider.has_network() {
        return Ok((request.name.is_none() || is_unpinned_named)
            .then_some(unpinned)
            .into_iter()
            .collect());
    }

    let cards = cards(provider, settings);
    let is_named = |card: &CardInfo| request.name == Some(&card.name);
    if !cards.is_empty()
        && (request.name.is_none() || is_unpinned_named || cards.iter().any(is_named))
    {
        return Ok(on_cards(name, request, unpinned, &cards));
    }

    let mut interfaces = if has_interfaces(provider, settings) && !request.needs_card {
        interfaces(settings, request)?
    } else {
        Vec::new()
    };
    // MPICH skips a domain whose link is down, although shared memory needs no link.
    let best = interfaces.first().and_then(|best| Nic::of_interface(&best.name).ok());
    unpinned.nic = best.filter(|nic| nic.is_up);

    let wants_unpinned = match request.name {
        Some(asked) => {
            interfaces.retain(|interface| interface.name == asked && !is_unpinned_named);
            is_unpinned_named
        }
        None if name.alias.is_some() => {
            if settings.iface.is_none() && !request.wants_all {
                interfaces.truncate(1);
            }
            interfaces.is_empty()
        }
        None => {
            if stats::rank().is_some() && !request.wants_all {
                interfaces.clear();
            }
            true
        }
    };
    let pinned = interfaces.into_iter().map(|Interface { name, ip, .. }| {
        let socket_addr = match request.is_fixed {
            true => request.socket_addr,
            false => interface::scoped_source((ip, request.socket_addr.port()).into(), Some(&name)),
        };
        Listed {
            nic: Nic::of_interface(&name).ok(),
            name,
            socket_addr,
            is_pinned: true,
            is_on_card: false,
        }
    });
    Ok(wants_unpinned.then_some(unpinned).into_iter().chain(pinned).collect())
}

/// The domains of a host with EFA cards. Its interfaces are far slower, and are there only by name.
fn on_cards(
    name: ProviderName,
    request: &Request,
    unpinned: Listed,
    cards: &[CardInfo],
) -> Vec<Listed> {
    let wants_unpinned =
        request.name.map_or(name.alias.is_none(), |asked| is_unpinned(name, asked));
    let is_wanted = |card: &&CardInfo| match request.name {
        Some(asked) => card.name == asked,
        None => name.alias.is_some() || request.wants_all || stats::rank().is_none(),
    };
    let pinned = cards.iter().filter(is_wanted).map(|card| Listed {
        name: card.name.clone(),
        nic: Some(nic_of(card)),
        socket_addr: request.socket_addr,
        is_pinned: true,
        is_on_card: true,
    });
    let unpinned = Listed { nic: cards.first().map(nic_of), is_on_card: true, ..unpinned };
    wants_unpinned.then_some(unpinned).into_iter().chain(pinned).collect()
}

fn nic_of(card: &CardInfo) -> Nic {
    Nic {
        name: card.name.clone(),
        pci: PciAddress::parse(&card.pci_address),
        driver: Some("efa".into()),
        link_address: card.gid.clone(),
        network_type: Some("Ethernet"),
        bits_per_second: card.bits_per_second,
        is_up: card.is_up,
        ..Nic::default()
    }
}

/// The cards that the provider's endpoints may take, the nearest first.
fn cards(provider: Provider, settings: &Settings) -> Vec<CardInfo> {
    let may_use_card = uses_efa(provider, settings) && settings.efa_device != EfaDevice::Udp;
    if may_use_card { weft_efa::usable_cards(settings) } else { Vec::new() }
}

/// The settings of all domains under `name`.
pub fn settings_under(name: ProviderName, mut settings: Settings) -> Settings {
    settings.alias = name.alias;
    // Whoever asks for `efa` means the cards, if there are any.
    if name.alias == Some(Alias::Efa)
        && name.provider == Provider::Weft
        && !cards(Provider::Efa, &settings).is_empty()
    {
        settings.net = Network::Efa;
    }
    settings
}

/// The settings of a domain that is opened by the name `domain`.
pub fn settings_of(name: ProviderName, settings: Settings, domain: &str) -> Result<Settings> {
    let mut settings = settings_under(name, settings);
    if is_unpinned(name, domain) {
        return Ok(settings);
    }
    if cards(name.provider, &settings).iter().any(|card| card.name == domain) {
        settings.efa_card = Some(domain.into());
        return Ok(settings);
    }
    let exists = |all: Vec<Interface>| all.iter().any(|interface| interface.name == domain);
    if !(has_interfaces(name.provider, &settings) && interface::interfaces().is_ok_and(exists)) {
        return Err(unknown(name, domain));
    }
    (settings.iface, settings.efa_device) = (Some(domain.into()), EfaDevice::Udp);
    Ok(settings)
}

pub fn unknown(name: ProviderName, domain: &str) -> Unmet {
    Unmet(format!("domain_attr->name is {domain:?}, and {} has no such domain", name.text()))
}

fn is_unpinned(name: ProviderName, domain: &str) -> bool {
    domain == name.text() || domain == name.provider.name()
}

fn uses_efa(provider: Provider, settings: &Settings) -> bool {
    provider == Provider::Efa || (provider == Provider::Weft && settings.net == Network::Efa)
}

/// Whether an interface may carry the provider's traffic.
fn has_interfaces(provider: Provider, settings: &Settings) -> bool {
    provider.has_network()
        && !(uses_efa(provider, settings) && settings.efa_device == EfaDevice::Card)
}

/// The interfaces that the request admits, each with its best address. The first is Weft's choice.
fn interfaces(settings: &Settings, request: &Request) -> Result<Vec<Interface>> {
    // An address that the caller names outranks `FI_WEFT_IFACE`.
    let holder = request.is_fixed.then(|| interface::holder(request.socket_addr.ip())).flatten();
    let allowed = interface::allowed(holder.as_deref().or(settings.iface.as_deref()));
    let mut allowed = allowed.map_err(|error| Unmet(error.to_string()))?;
    allowed.retain(|interface| request.is_fixed || (request.suitable)(&interface.ip));
    allowed.sort_by_key(|interface| interface.ip != request.socket_addr.ip());

    let mut found: Vec<Interface> = Vec::new();
    for interface in allowed {
        // A host may have hundreds of containers' interfaces, with link-local addresses alone.
        let is_usable = interface.is_up && !interface::needs_scope(interface.ip);
        let is_listed = is_usable || found.is_empty() || request.name == Some(&interface.name);
        if is_listed && !found.iter().any(|known| known.name == interface.name) {
            found.push(interface);
        }
    }
    Ok(found)
}
