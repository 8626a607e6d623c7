//! What Weft offers, and how that is narrowed to the hints, by the rules of fi_getinfo(3).

use std::ffi::{CString, c_int};

use libfabric_sys::*;
use weft::Provider;
use weft_fabric::BACKLOG_LIMIT;
use weft_fabric::hmem::{self, Iface};
use weft_fabric::{INJECT_LIMIT, IOV_LIMIT};

use super::Attributes;
use crate::boundary::{Errno, Result};

/// The longest message, read or write.
pub const MESSAGE_LIMIT: usize = 1 << 62;

/// The longest text that comes with an error entry.
pub const ERROR_TEXT_LIMIT: usize = 256;

/// For counts that only memory limits.
const MANY: usize = 1 << 24;

const KINDS: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
const MESSAGE_SIDES: u64 = FI_SEND | FI_RECV;
const MEMORY_SIDES: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
/// Given only to those who ask, since they change what the application must expect.
const ON_REQUEST: u64 = FI_DIRECTED_RECV | FI_SOURCE | FI_RMA_EVENT;
const FREE: u64 = FI_MULTI_RECV | FI_FENCE;
const TRANSMIT_CAPS: u64 = KINDS | FI_HMEM | FI_SEND | FI_READ | FI_WRITE | FI_FENCE;
const RECEIVE_CAPS: u64 =
    KINDS | FI_HMEM | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_MULTI_RECV | ON_REQUEST;

const NATIVE_ORDERS: u64 = FI_ORDER_SAS
    | FI_ORDER_ATOMIC_RAR
    | FI_ORDER_ATOMIC_RAW
    | FI_ORDER_ATOMIC_WAR
    | FI_ORDER_ATOMIC_WAW;

/// Orders that cost a round trip for each read, write and atomic.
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
pub const RECEIVE_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

/// Fails with `FI_ENODATA`, and logs which hint stood in the way, unless `condition` holds.
pub fn offer_if(condition: bool, hint: &str) -> Result {
    if !condition {
        log::info!("the hints ask for an unsupported {hint}");
    }
    condition.then_some(()).ok_or(Errno(FI_ENODATA))
}

fn within(asked: u64, offered: u64) -> bool {
    asked & !offered == 0
}

/// What the hint asks for, or `default` if it asks for nothing.
fn or<T: Default + PartialEq>(hint: T, default: T) -> T {
    if hint == T::default() { default } else { hint }
}

pub fn fit(provider: Provider, version: u32, hints: &Attributes) -> Result<Attributes> {
    let name = CString::new(provider.name()).ok();
    offer_if(matches!(hints.endpoint.type_, FI_EP_UNSPEC | FI_EP_RDM), "endpoint type")?;
    offer_if(hints.fabric_name.is_none() || hints.fabric_name == name, "fabric name")?;
    offer_if(hints.domain_name.is_none() || hints.domain_name == name, "domain name")?;
    let reach = FI_LOCAL_COMM | if provider.has_network() { FI_REMOTE_COMM } else { 0 };
    let caps = caps(hints, reach)?;
    let orders = hints.transmit.msg_order | hints.receive.msg_order;
    offer_if(within(orders, NATIVE_ORDERS | ON_REQUEST_ORDERS), "message order")?;
    Ok(Attributes {
        info: fi_info { caps, ..Default::default() },
        transmit: transmit(&hints.transmit, caps, orders | NATIVE_ORDERS)?,
        receive: receive(&hints.receive, caps, orders | NATIVE_ORDERS)?,
        endpoint: endpoint(&hints.endpoint)?,
        domain: domain(&hints.domain, version, caps, reach)?,
        fabric_name: name.clone(),
        domain_name: name,
        endpoint_key: hints.endpoint_key.clone(),
        domain_key: hints.domain_key.clone(),
        ..Default::default()
    })
}

fn caps(hints: &Attributes, reach: u64) -> Result<u64> {
    let asked = hints.info.caps | hints.transmit.caps | hints.receive.caps;
    let all = KINDS | MESSAGE_SIDES | MEMORY_SIDES | ON_REQUEST | FREE | FI_HMEM | reach;
    offer_if(within(asked, all), "capability")?;
    // Looking for a GPU starts its driver, so that is done only for those who ask.
    offer_if(
        asked & FI_HMEM == 0 || [Iface::Cuda, Iface::Rocr].into_iter().any(hmem::available),
        "FI_HMEM",
    )?;

    let mut caps = asked | or(asked & KINDS, KINDS) | FREE | reach;
    if hints.info.caps == 0 {
        caps |= ON_REQUEST;
    }
    if caps & (FI_MSG | FI_TAGGED) != 0 {
        caps |= or(asked & MESSAGE_SIDES, MESSAGE_SIDES);
    }
    if caps & (FI_RMA | FI_ATOMIC) != 0 {
        caps |= or(asked & MEMORY_SIDES, MEMORY_SIDES);
    }
    Ok(caps)
}

fn transmit(hint: &fi_tx_attr, caps: u64, msg_order: u64) -> Result<fi_tx_attr> {
    offer_if(within(hint.op_flags, TRANSMIT_FLAGS), "transmit flag")?;
    offer_if(hint.comp_order == 0, "completion order")?;
    offer_if(hint.inject_size <= INJECT_LIMIT, "inject size")?;
    offer_if(hint.size <= BACKLOG_LIMIT, "transmit queue size")?;
    offer_if(hint.iov_limit.max(hint.rma_iov_limit) <= IOV_LIMIT, "iov limit")?;
    Ok(fi_tx_attr {
        caps: caps & TRANSMIT_CAPS,
        op_flags: hint.op_flags,
        msg_order,
        inject_size: INJECT_LIMIT,
        size: BACKLOG_LIMIT,
        iov_limit: IOV_LIMIT,
        rma_iov_limit: IOV_LIMIT,
        ..Default::default()
    })
}

fn receive(hint: &fi_rx_attr, caps: u64, msg_order: u64) -> Result<fi_rx_attr> {
    offer_if(within(hint.op_flags, RECEIVE_FLAGS), "receive flag")?;
    offer_if(hint.comp_order == 0, "completion order")?;
    offer_if(hint.size <= MANY, "receive queue size")?;
    offer_if(hint.iov_limit <= IOV_LIMIT, "iov limit")?;
    Ok(fi_rx_attr {
        caps: caps & RECEIVE_CAPS,
        op_flags: hint.op_flags,
        msg_order,
        size: hint.size.max(BACKLOG_LIMIT),
        iov_limit: IOV_LIMIT,
        ..Default::default()
    })
}

fn endpoint(hint: &fi_ep_attr) -> Result<fi_ep_attr> {
    let sizes = [
        hint.max_msg_size,
        hint.max_order_raw_size,
        hint.max_order_war_size,
        hint.max_order_waw_size,
    ];
    offer_if(hint.protocol == FI_PROTO_UNSPEC, "protocol")?;
    offer_if(sizes.iter().all(|&size| size <= MESSAGE_LIMIT), "message size")?;
    offer_if(hint.tx_ctx_cnt.max(hint.rx_ctx_cnt) <= 1, "scalable endpoint or shared context")?;
    offer_if(!matches!(hint.mem_tag_format, FI_TAG_MPI | FI_TAG_CCL), "tag format")?;
    Ok(fi_ep_attr {
        type_: FI_EP_RDM,
        protocol_version: 1,
        max_msg_size: MESSAGE_LIMIT,
        max_order_raw_size: MESSAGE_LIMIT,
        max_order_war_size: MESSAGE_LIMIT,
        max_order_waw_size: MESSAGE_LIMIT,
        // Alternating bits say that each of the 64 can be ignored on its own.
        mem_tag_format: or(hint.mem_tag_format, 0xaaaa_aaaa_aaaa_aaaa),
        tx_ctx_cnt: 1,
        rx_ctx_cnt: 1,
        ..Default::default()
    })
}

/// Weft needs no mode, but takes those that make keys unguessable or spare it looking at pointers.
fn registration_mode(offered: c_int, version: u32, caps: u64) -> c_int {
    // Programs that count remote writes often exchange no keys, whatever modes they offer.
    let addressing = if caps & FI_RMA_EVENT == 0 { FI_MR_VIRT_ADDR | FI_MR_PROV_KEY } else { 0 };
    match offered {
        FI_MR_BASIC | FI_MR_SCALABLE => offered,
        FI_MR_UNSPEC if (1..FI_VERSION(1, 5)).contains(&version) => FI_MR_SCALABLE,
        _ if caps & FI_HMEM != 0 && wants_gpu_registration(offered) => {
            offered & (addressing | FI_MR_HMEM)
        }
        _ => offered & addressing,
    }
}

/// Open MPI 5.0 crashes in its registration cache when two transfers share VMM memory. Unlike
/// NCCL, which needs registrations, it does not offer `FI_MR_LOCAL`.
fn wants_gpu_registration(offered: c_int) -> bool {
    let has_expandable_segments = ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"]
        .into_iter()
        .filter_map(|variable| std::env::var(variable).ok())
        .any(|options| options.replace(' ', "").contains("expandable_segments:True"));
    let setting = crate::settings::read().ok().and_then(|settings| settings.gpu_registration);
    setting.unwrap_or(!has_expandable_segments || offered & FI_MR_LOCAL != 0)
}

fn domain(hint: &fi_domain_attr, version: u32, caps: u64, reach: u64) -> Result<fi_domain_attr> {
    let counts =
        [hint.cq_cnt, hint.ep_cnt, hint.tx_ctx_cnt, hint.rx_ctx_cnt, hint.cntr_cnt, hint.mr_cnt];
    offer_if(within(hint.caps, reach), "domain capability")?;
    offer_if(hint.threading <= FI_THREAD_ENDPOINT, "threading model")?;
    offer_if(
        hint.data_progress.max(hint.control_progress) <= FI_PROGRESS_CONTROL_UNIFIED,
        "progress model",
    )?;
    offer_if(hint.av_type <= FI_AV_TABLE, "type of address vector")?;
    offer_if(hint.cq_data_size <= 8, "size of CQ data")?;
    offer_if(hint.mr_key_size <= 8, "key size")?;
    offer_if(hint.mr_iov_limit <= IOV_LIMIT, "iov limit for regions")?;
    offer_if(counts.iter().all(|&count| count <= MANY), "number of objects")?;
    offer_if(hint.max_ep_tx_ctx.max(hint.max_ep_rx_ctx) <= 1, "scalable endpoint")?;
    offer_if(hint.max_ep_stx_ctx.max(hint.max_ep_srx_ctx) == 0, "shared context")?;
    Ok(fi_domain_attr {
        threading: or(hint.threading, FI_THREAD_SAFE),
        control_progress: or(hint.control_progress, FI_PROGRESS_AUTO),
        data_progress: or(hint.data_progress, FI_PROGRESS_MANUAL),
        resource_mgmt: or(hint.resource_mgmt, FI_RM_ENABLED),
        av_type: hint.av_type,
        mr_mode: registration_mode(hint.mr_mode, version, caps),
        mr_key_size: 8,
        cq_data_size: 8,
        cq_cnt: MANY,
        ep_cnt: MANY,
        tx_ctx_cnt: MANY,
        rx_ctx_cnt: MANY,
        max_ep_tx_ctx: 1,
        max_ep_rx_ctx: 1,
        cntr_cnt: MANY,
        mr_iov_limit: IOV_LIMIT,
        caps: reach,
        max_err_data: ERROR_TEXT_LIMIT,
        mr_cnt: MANY,
        max_cntr_value: u64::MAX,
        max_err_cntr_value: u64::MAX,
        ..Default::default()
    })
}
