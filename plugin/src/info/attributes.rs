//! What Weft offers, and how that is narrowed to the hints, by the rules of fi_getinfo(3).

use std::ffi::c_int;

use libfabric_sys::*;
use weft::Provider;
use weft_fabric::BACKLOG_LIMIT;
use weft_fabric::hmem::{self, Iface};
use weft_fabric::settings::Settings;
use weft_fabric::{CONTEXT_LIMIT, DATAGRAM_LIMIT, INJECT_LIMIT, IOV_LIMIT, REGION_IOV_LIMIT};

use super::memory::Attributes;
use super::unmet::{Result, at_most, offer_if, only_flags, unsupported};
use crate::boundary::ERROR_TEXT_LIMIT;
use crate::format::Format;
use crate::names::{CAPABILITIES, Names, OPERATION_FLAGS, names};

/// Weft's own protocol: "WFT", under the bit that marks a provider's own.
const PROTOCOL: u32 = 0x8057_4654;

const ORDERS: Names = names!(FI_ORDER_RAS FI_ORDER_WAS);

/// The types of endpoint, in the order of their answers.
pub const TYPES: [fi_ep_type; 3] = [FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM];

/// The longest message, read or write.
pub const MESSAGE_LIMIT: usize = 1 << 62;

/// For counts that only memory limits.
const MANY: usize = 1 << 24;

const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const MESSAGE_SIDES: u64 = FI_SEND | FI_RECV;
const MEMORY_SIDES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
/// Given only to those who ask, since they change what the application must expect.
const ON_REQUEST: u64 = FI_DIRECTED_RECV | FI_SOURCE | FI_RMA_EVENT;
/// Given only to those who name them, since programs use all that an answer to no hints lists.
const BY_NAME: u64 = FI_TRIGGER | FI_SOURCE_ERR | DOMAIN_CAPS | TAGGED_CAPS;
const DOMAIN_CAPS: u64 = FI_SHARED_AV | FI_AV_USER_ID;
const TAGGED_CAPS: u64 = FI_TAGGED_DIRECTED_RECV | FI_EXACT_DIRECTED_RECV | FI_TAGGED_MULTI_RECV;
/// Those that make no sense without an address vector.
const NEEDS_AV: u64 = FI_NAMED_RX_CTX | FI_SOURCE_ERR;
const FREE: u64 = FI_MULTI_RECV | FI_FENCE;
const TRANSMIT_CAPS: u64 =
    KINDS | FI_HMEM | FI_SEND | FI_READ | FI_WRITE | FI_FENCE | FI_NAMED_RX_CTX | FI_TRIGGER;
const RECEIVE_CAPS: u64 = KINDS
    | FI_HMEM
    | FI_RECV
    | FI_REMOTE_READ
    | FI_REMOTE_WRITE
    | FI_MULTI_RECV
    | ON_REQUEST
    | FI_TRIGGER
    | FI_SOURCE_ERR
    | TAGGED_CAPS;

const NATIVE_ORDERS: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;

/// Orders that cost a round trip for each long read or write, and on EFA for each short one too.
pub const ON_REQUEST_ORDERS: u64 = FI_ORDER_RAR
    | FI_ORDER_RAW
    | FI_ORDER_WAR
    | FI_ORDER_WAW
    | FI_ORDER_SAR
    | FI_ORDER_SAW
    | FI_ORDER_RMA_RAR
    | FI_ORDER_RMA_RAW
    | FI_ORDER_RMA_WAR
    | FI_ORDER_RMA_WAW;

const LEVELS: u64 =
    FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
/// The flags that can be the default of an endpoint's transmit side.
pub const TRANSMIT_FLAGS: u64 = FI_COMPLETION | FI_INJECT | LEVELS;
/// The flags that can be the default of its receive side.
pub const RECEIVE_FLAGS: u64 =
    FI_COMPLETION | FI_MULTI_RECV | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE;

/// What the hint asks for, or `default` if it asks for nothing.
fn or<T: Default + PartialEq>(hint: T, default: T) -> T {
    if hint == T::default() { default } else { hint }
}

/// The answer to `hints`, without addresses, and the format that those will have.
pub fn fit(
    provider: Provider,
    version: u32,
    settings: &Settings,
    hints: &Attributes,
) -> Result<(Attributes, Format)> {
    let type_ = or(hints.endpoint.type_, FI_EP_RDM);
    if !TYPES.contains(&type_) {
        return Err(unsupported("ep_attr->type", type_, &[]));
    }
    offer_if(hints.info.handle.is_null() || type_ == FI_EP_MSG, "a handle needs FI_EP_MSG")?;
    let format = format(provider, settings, hints)?;
    offer_if(format != Format::Efa || type_ == FI_EP_RDM, "FI_ADDR_EFA needs FI_EP_RDM")?;
    // The contexts of a scalable endpoint have ports, and a connection has one of each.
    let contexts = if format == Format::Efa || type_ == FI_EP_MSG { 1 } else { CONTEXT_LIMIT };
    let reach = FI_LOCAL_COMM | if provider.has_network() { FI_REMOTE_COMM } else { 0 };
    // MPICH uses scalable endpoints only if the answer to no hints says that it can.
    let unasked = if hints.info.caps == 0 && contexts > 1 { FI_NAMED_RX_CTX } else { 0 };
    let caps = caps(hints, reach)? | unasked;
    if type_ == FI_EP_MSG {
        only_flags("caps of FI_EP_MSG", caps, !NEEDS_AV, CAPABILITIES)?;
    }
    let orders = hints.transmit.msg_order | hints.receive.msg_order;
    only_flags("msg_order", orders, NATIVE_ORDERS | ON_REQUEST_ORDERS, ORDERS)?;
    let answer = Attributes {
        info: fi_info { caps, handle: hints.info.handle, ..Default::default() },
        transmit: transmit(
            &hints.transmit,
            caps,
            orders | NATIVE_ORDERS,
            provider.rma_iov_limit(settings),
        )?,
        receive: receive(&hints.receive, caps, orders | NATIVE_ORDERS, settings)?,
        endpoint: endpoint(&hints.endpoint, type_, format, contexts)?,
        domain: domain(&hints.domain, version, (caps, reach), contexts, settings)?,

        endpoint_key: hints.endpoint_key.clone(),
        domain_key: hints.domain_key.clone(),
        ..Default::default()
    };
    Ok((answer, format))
}

fn format(provider: Provider, settings: &Settings, hints: &Attributes) -> Result<Format> {
    let (number, others) = (hints.info.addr_format, names!(FI_SOCKADDR_IB));
    let format =
        Format::from_number(number).ok_or_else(|| unsupported("addr_format", number, others))?;
    if format == Format::Efa {
        let has_card = provider == Provider::Efa && weft_efa::Efa::has_card(settings);
        offer_if(has_card, "FI_ADDR_EFA needs weft_efa and an EFA card")?;
        let has_key = hints.endpoint_key.is_some() || hints.domain_key.is_some();
        offer_if(!has_key, "an auth_key is not supported with FI_ADDR_EFA")?;
    }
    Ok(format)
}

fn caps(hints: &Attributes, reach: u64) -> Result<u64> {
    let optional = ON_REQUEST | BY_NAME | FI_NAMED_RX_CTX | FI_HMEM;
    let all = KINDS | MESSAGE_SIDES | MEMORY_SIDES | optional | FREE | reach;
    only_flags("caps", hints.info.caps, all, CAPABILITIES)?;
    only_flags("tx_attr->caps", hints.transmit.caps, all, CAPABILITIES)?;
    only_flags("rx_attr->caps", hints.receive.caps, all, CAPABILITIES)?;
    let asked = hints.info.caps | hints.transmit.caps | hints.receive.caps;
    // Looking for a GPU starts its driver, so that is done only for those who ask.
    offer_if(
        asked & FI_HMEM == 0 || [Iface::Cuda, Iface::Rocr].into_iter().any(hmem::available),
        "FI_HMEM needs a CUDA or ROCm device, and none was found",
    )?;

    let unpaired = asked & (FI_SOURCE | FI_SOURCE_ERR) == FI_SOURCE_ERR;
    offer_if(!unpaired, "caps has FI_SOURCE_ERR without FI_SOURCE")?;
    let kinds = or(asked & KINDS, KINDS);
    let unasked = if hints.info.caps == 0 { ON_REQUEST } else { 0 };
    // A modifier among one side's caps restricts that side, and not the other.
    Ok(asked | kinds | modifiers(kinds, hints.info.caps) | FREE | unasked | reach)
}

/// The modifiers of `kinds` that were asked for, or all if none was.
fn modifiers(kinds: u64, asked: u64) -> u64 {
    let groups = [(FI_MSG | FI_TAGGED, MESSAGE_SIDES), (FI_RMA | FI_ATOMIC, MEMORY_SIDES)];
    let present = groups.into_iter().filter(|(group, _)| kinds & group != 0);
    present.fold(0, |all, (_, sides)| all | or(asked & sides, sides))
}

/// What one side keeps of the endpoint's `caps`, given its own hint.
fn side_caps(caps: u64, hint: u64) -> u64 {
    let kinds = or(hint & KINDS, KINDS);
    caps & (hint | kinds | modifiers(kinds, hint) | !(KINDS | MESSAGE_SIDES | MEMORY_SIDES))
}

/// The code point of a traffic class. Those of the labels follow RFC 4594.
pub fn dscp(tclass: u32) -> Option<u8> {
    match tclass {
        FI_TC_UNSPEC | FI_TC_BEST_EFFORT => Some(0),
        FI_TC_SCAVENGER => Some(8),
        FI_TC_BULK_DATA => Some(10),
        FI_TC_LOW_LATENCY => Some(18),
        FI_TC_DEDICATED_ACCESS => Some(46),
        FI_TC_NETWORK_CTRL => Some(48),
        _ => u8::try_from(tclass ^ FI_TC_DSCP).ok().filter(|&dscp| dscp < 64),
    }
}

fn traffic_class(field: &str, tclass: u32) -> Result<u32> {
    dscp(tclass).map(|_| tclass).ok_or_else(|| unsupported(field, tclass, &[]))
}

fn transmit(
    hint: &fi_tx_attr,
    caps: u64,
    msg_order: u64,
    rma_iov_limit: usize,
) -> Result<fi_tx_attr> {
    only_flags(
        "tx_attr->op_flags",
        hint.op_flags,
        TRANSMIT_FLAGS | (caps & FI_TRIGGER),
        OPERATION_FLAGS,
    )?;
    offer_if(hint.comp_order == 0, "tx_attr->comp_order other than 0 is not supported")?;
    at_most("tx_attr->inject_size", hint.inject_size, INJECT_LIMIT)?;
    at_most("tx_attr->size", hint.size, BACKLOG_LIMIT)?;
    at_most("tx_attr->iov_limit", hint.iov_limit, IOV_LIMIT)?;
    at_most("tx_attr->rma_iov_limit", hint.rma_iov_limit, rma_iov_limit)?;
    Ok(fi_tx_attr {
        caps: side_caps(caps, hint.caps) & TRANSMIT_CAPS,
        op_flags: hint.op_flags,
        msg_order,
        inject_size: INJECT_LIMIT,
        size: BACKLOG_LIMIT,
        iov_limit: IOV_LIMIT,
        rma_iov_limit,
        tclass: traffic_class("tx_attr->tclass", hint.tclass)?,
        ..Default::default()
    })
}

fn receive(
    hint: &fi_rx_attr,
    caps: u64,
    msg_order: u64,
    settings: &Settings,
) -> Result<fi_rx_attr> {
    only_flags(
        "rx_attr->op_flags",
        hint.op_flags,
        RECEIVE_FLAGS | (caps & FI_TRIGGER),
        OPERATION_FLAGS,
    )?;
    offer_if(hint.comp_order == 0, "rx_attr->comp_order other than 0 is not supported")?;
    at_most("rx_attr->size", hint.size, MANY)?;
    at_most("rx_attr->iov_limit", hint.iov_limit, IOV_LIMIT)?;
    Ok(fi_rx_attr {
        caps: side_caps(caps, hint.caps) & RECEIVE_CAPS,
        op_flags: hint.op_flags,
        msg_order,
        // The versions that use this field let a provider adjust it.
        total_buffered_recv: hint.total_buffered_recv.min(settings.unexpected_limit),
        size: hint.size.max(BACKLOG_LIMIT),
        iov_limit: IOV_LIMIT,
        ..Default::default()
    })
}

fn endpoint(
    hint: &fi_ep_attr,
    type_: fi_ep_type,
    format: Format,
    contexts: usize,
) -> Result<fi_ep_attr> {
    let max_msg_size = if type_ == FI_EP_DGRAM { DATAGRAM_LIMIT } else { MESSAGE_LIMIT };
    let (protocol, protocol_version) =
        if format == Format::Efa { (FI_PROTO_EFA, 4) } else { (PROTOCOL, 1) };
    if or(hint.protocol, protocol) != protocol {
        let others = names!(FI_PROTO_UDP FI_PROTO_SOCK_TCP FI_PROTO_RXM FI_PROTO_SHM FI_PROTO_EFA FI_PROTO_XNET);
        return Err(unsupported("ep_attr->protocol", hint.protocol, others));
    }
    at_most("ep_attr->protocol_version", hint.protocol_version, protocol_version)?;
    at_most("ep_attr->max_msg_size", hint.max_msg_size, max_msg_size)?;
    for (field, count) in
        [("ep_attr->tx_ctx_cnt", hint.tx_ctx_cnt), ("ep_attr->rx_ctx_cnt", hint.rx_ctx_cnt)]
    {
        if count != FI_SHARED_CONTEXT {
            at_most(field, count, contexts)?;
        }
    }
    offer_if(hint.auth_key_size != FI_AV_AUTH_KEY, "FI_AV_AUTH_KEY is not supported")?;
    Ok(fi_ep_attr {
        type_,
        protocol,
        protocol_version,
        max_msg_size,
        // Every size is ordered.
        max_order_raw_size: hint.max_order_raw_size.max(MESSAGE_LIMIT),
        max_order_war_size: hint.max_order_war_size.max(MESSAGE_LIMIT),
        max_order_waw_size: hint.max_order_waw_size.max(MESSAGE_LIMIT),
        // Alternating bits say that each of the 64 can be ignored on its own. That covers every
        // other format, such as `FI_TAG_MPI` and `FI_TAG_CCL`.
        mem_tag_format: or(hint.mem_tag_format, 0xaaaa_aaaa_aaaa_aaaa),
        tx_ctx_cnt: or(hint.tx_ctx_cnt, 1),
        rx_ctx_cnt: or(hint.rx_ctx_cnt, 1),
        ..Default::default()
    })
}

/// Weft needs no mode, but takes those that make keys unguessable or spare it looking at pointers.
fn registration_mode(offered: c_int, version: u32, caps: u64, settings: &Settings) -> c_int {
    let addressing = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;
    match offered {
        FI_MR_BASIC | FI_MR_SCALABLE => offered,
        FI_MR_UNSPEC if (1..FI_VERSION(1, 5)).contains(&version) => FI_MR_SCALABLE,
        _ if caps & FI_HMEM != 0 && wants_gpu_registration(offered, settings) => {
            offered & (addressing | FI_MR_HMEM)
        }
        _ => offered & addressing,
    }
}

/// Open MPI 5.0 crashes in its registration cache when two transfers share VMM memory. Unlike
/// NCCL, which needs registrations, it does not offer `FI_MR_LOCAL`.
fn wants_gpu_registration(offered: c_int, settings: &Settings) -> bool {
    let has_expandable_segments = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"]
        .into_iter()
        .filter_map(|variable| std::env::var(variable).ok())
        .any(|options| options.replace(' ', "").contains("expandable_segments:True"));
    settings.gpu_registration.unwrap_or(!has_expandable_segments || offered & FI_MR_LOCAL != 0)
}

fn domain(
    hint: &fi_domain_attr,
    version: u32,
    (caps, reach): (u64, u64),
    contexts: usize,
    settings: &Settings,
) -> Result<fi_domain_attr> {
    only_flags("domain_attr->caps", hint.caps, reach | DOMAIN_CAPS, CAPABILITIES)?;
    offer_if(hint.auth_key_size != FI_AV_AUTH_KEY, "FI_AV_AUTH_KEY is not supported")?;
    let is_old_mode = hint.mr_mode & (FI_MR_BASIC | FI_MR_SCALABLE) != 0;
    let stands_alone = !is_old_mode || hint.mr_mode.count_ones() == 1;
    offer_if(
        stands_alone,
        "domain_attr->mr_mode has FI_MR_BASIC or FI_MR_SCALABLE beside another bit",
    )?;
    let mut answer = fi_domain_attr {
        mr_mode: registration_mode(hint.mr_mode, version, caps, settings),
        caps: reach | ((hint.caps | caps) & DOMAIN_CAPS),
        tclass: traffic_class("domain_attr->tclass", hint.tclass)?,
        max_cntr_value: u64::MAX,
        max_err_cntr_value: u64::MAX,
        ..Default::default()
    };
    // A limit is what the answer says. A choice, with `or` and its default, is what the hint says.
    macro_rules! fields {
        ($($field:ident: $limit:expr $(, or $default:expr)?;)*) => {$(
            at_most(concat!("domain_attr->", stringify!($field)), hint.$field, $limit)?;
            answer.$field = [$(or(hint.$field, $default),)? $limit][0];
        )*};
    }
    fields! {
        threading: FI_THREAD_ENDPOINT, or FI_THREAD_SAFE;
        control_progress: FI_PROGRESS_CONTROL_UNIFIED, or FI_PROGRESS_AUTO;
        data_progress: FI_PROGRESS_CONTROL_UNIFIED, or FI_PROGRESS_MANUAL;
        resource_mgmt: FI_RM_ENABLED, or FI_RM_ENABLED;
        av_type: FI_AV_TABLE, or FI_AV_UNSPEC;
        mr_key_size: 8;
        cq_data_size: 8;
        cq_cnt: MANY;
        ep_cnt: MANY;
        tx_ctx_cnt: MANY;
        rx_ctx_cnt: MANY;
        max_ep_tx_ctx: contexts;
        max_ep_rx_ctx: contexts;
        max_ep_stx_ctx: MANY;
        max_ep_srx_ctx: MANY;
        cntr_cnt: MANY;
        mr_iov_limit: REGION_IOV_LIMIT;
        max_err_data: ERROR_TEXT_LIMIT;
        mr_cnt: MANY;
        max_ep_auth_key: 1;
        max_group_id: 0;
    }
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_field_and_the_value() {
        let reason = |change: fn(&mut Attributes)| {
            let mut hints = Attributes::default();
            change(&mut hints);
            fit(Provider::Shm, FI_VERSION(2, 6), &Settings::default(), &hints).err().unwrap().0
        };
        assert_eq!(
            reason(|hints| hints.info.caps = FI_MSG | FI_MULTICAST | FI_COLLECTIVE | 1 << 7),
            "caps has FI_MULTICAST | FI_COLLECTIVE | 0x80, which is not supported"
        );
        assert_eq!(
            reason(|hints| hints.domain.cq_data_size = 9),
            "domain_attr->cq_data_size is 9, and at most 8 is supported"
        );
        assert_eq!(
            reason(|hints| hints.info.addr_format = FI_SOCKADDR_IB),
            "addr_format is FI_SOCKADDR_IB, which is not supported"
        );
    }
}
