//! Pointing an answer to a fabric and a domain that are open (fi_fabric(3), fi_domain(3)).

use std::ptr;

use libfabric_sys::*;
use weft::Provider;

use super::memory::Attributes;
use super::unmet::{Result, offer_if};
use crate::format::Format;
use crate::opened::{self, DomainConfig, Opened};

/// Takes the objects that the hints name, or else the oldest that suit the answer. A program may use
/// them in place of new ones, as Open MPI does, so the answer must be true of them.
pub fn refer(
    provider: Provider,
    version: u32,
    hints: &Attributes,
    format: Format,
    answer: &mut Attributes,
) -> Result {
    let (mut named_fabric, mut named_domain) =
        (hints.fabric.fabric.addr(), hints.domain.domain.addr());
    let mut candidates = opened::of(provider);
    // An earlier answer may serve as hints after what it pointed to has been closed. It has Weft's
    // names, which tells its pointers from those to another provider's objects.
    if hints.fabric_name.is_some() && !candidates.iter().any(|open| open.fabric == named_fabric) {
        named_fabric = 0;
    }
    let mut domains = candidates.iter().filter_map(|open| open.domain.as_ref());
    if hints.domain_name.is_some() && !domains.any(|(domain, _)| *domain == named_domain) {
        named_domain = 0;
    }
    if named_fabric != 0 {
        candidates.retain(|opened| opened.fabric == named_fabric);
        offer_if(!candidates.is_empty(), "fabric_attr->fabric is no open fabric of this provider")?;
    } else if named_domain == 0 {
        // The fabric's version fixes the size of the structs that Weft reads and writes.
        let name = answer.fabric_name.as_ref();
        candidates
            .retain(|opened| opened.api_version == version && Some(&opened.fabric_name) == name);
    }

    let wanted = answer.domain_config(format);
    let with_domain = |test: &dyn Fn(usize, &DomainConfig) -> bool| {
        let passes = |opened: &&Opened| {
            opened.domain.as_ref().is_some_and(|(domain, config)| test(*domain, config))
        };
        candidates.iter().find(passes)
    };
    let chosen = if named_domain == 0 {
        let suitable =
            with_domain(&|_, config| serves(config, &wanted) && config.mr_mode == wanted.mr_mode);
        suitable.or(candidates.first())
    } else {
        let named = with_domain(&|domain, _| domain == named_domain);
        let config = named.and_then(|opened| opened.domain.as_ref()).map(|(_, config)| config);
        offer_if(config.is_some(), "domain_attr->domain is no open domain of this provider")?;
        if let Some(config) = config {
            offer_if(
                serves(config, &wanted),
                "domain_attr->domain was opened with other attributes",
            )?;
            if config.mr_mode != wanted.mr_mode {
                let offered = hints.domain.mr_mode;
                let is_possible = config.mr_mode & !offered == 0 && offered != FI_MR_BASIC;
                offer_if(is_possible, "domain_attr->domain needs another mr_mode")?;
                answer.domain.mr_mode = config.mr_mode;
            }
        }
        named
    };
    if let Some(Opened { fabric, domain, .. }) = chosen {
        answer.fabric.fabric = ptr::with_exposed_provenance_mut(*fabric);
        let domain = domain.as_ref().map_or(0, |(domain, _)| *domain);
        answer.domain.domain = ptr::with_exposed_provenance_mut(domain);
    }
    Ok(())
}

/// Whether an open domain can do all that a new one would, apart from its `mr_mode`.
fn serves(open: &DomainConfig, wanted: &DomainConfig) -> bool {
    open.name == wanted.name
        && open.format == wanted.format
        && open.job_key == wanted.job_key
        && open.tclass == wanted.tclass
        && (open.has_hmem || !wanted.has_hmem)
        && (open.automatic_progress || !wanted.automatic_progress)
}
