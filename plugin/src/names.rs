//! The names of libfabric's flags and values, for the log line that refuses one.

use libfabric_sys::*;

/// Constants with their names. The same bit means different things in different tables.
pub type Names = &'static [(u64, &'static str)];

macro_rules! names {
    ($($name:ident)*) => { &[$((libfabric_sys::$name as u64, stringify!($name))),*] };
}
pub(crate) use names;

pub const CAPABILITIES: Names = names!(
    FI_MULTICAST FI_COLLECTIVE FI_TRIGGER FI_AV_USER_ID FI_PEER FI_TAGGED_DIRECTED_RECV
    FI_TAGGED_MULTI_RECV FI_HMEM FI_EXACT_DIRECTED_RECV FI_RMA_PMEM FI_SOURCE_ERR FI_LOCAL_COMM
    FI_REMOTE_COMM FI_SHARED_AV FI_RMA_EVENT FI_SOURCE FI_NAMED_RX_CTX FI_DIRECTED_RECV FI_MSG
    FI_RMA FI_TAGGED FI_ATOMIC FI_READ FI_WRITE FI_RECV FI_SEND FI_REMOTE_READ FI_REMOTE_WRITE
);

pub const OPERATION_FLAGS: Names = names!(
    FI_TAGGED FI_MULTICAST FI_MULTI_RECV FI_REMOTE_CQ_DATA FI_MORE FI_PEEK FI_TRIGGER FI_FENCE
    FI_COMPLETION FI_INJECT FI_INJECT_COMPLETE FI_TRANSMIT_COMPLETE FI_DELIVERY_COMPLETE
    FI_COMMIT_COMPLETE FI_MATCH_COMPLETE FI_PEER_TRANSFER FI_AUTH_KEY FI_DISCARD FI_CLAIM
);

pub const BINDING_FLAGS: Names = names!(
    FI_READ FI_WRITE FI_RECV FI_SEND FI_REMOTE_READ FI_REMOTE_WRITE FI_SELECTIVE_COMPLETION
);

pub const OPTIONS: Names = names!(
    FI_OPT_MIN_MULTI_RECV FI_OPT_CM_DATA_SIZE FI_OPT_BUFFERED_MIN FI_OPT_BUFFERED_LIMIT
    FI_OPT_SEND_BUF_SIZE FI_OPT_RECV_BUF_SIZE FI_OPT_TX_SIZE FI_OPT_RX_SIZE FI_OPT_FI_HMEM_P2P
    FI_OPT_XPU_TRIGGER FI_OPT_CUDA_API_PERMITTED FI_OPT_SHARED_MEMORY_PERMITTED FI_OPT_MAX_MSG_SIZE
    FI_OPT_MAX_TAGGED_SIZE FI_OPT_MAX_RMA_SIZE FI_OPT_MAX_ATOMIC_SIZE FI_OPT_INJECT_MSG_SIZE
    FI_OPT_INJECT_TAGGED_SIZE FI_OPT_INJECT_RMA_SIZE FI_OPT_INJECT_ATOMIC_SIZE FI_OPT_FIREWALL_ADDR
);

const COMMANDS: Names = names!(
    FI_GETFIDFLAG FI_SETFIDFLAG FI_GETOPSFLAG FI_SETOPSFLAG FI_ALIAS FI_GETWAIT FI_ENABLE FI_BACKLOG
    FI_GET_RAW_MR FI_MAP_RAW_MR FI_UNMAP_KEY FI_QUEUE_WORK FI_CANCEL_WORK FI_FLUSH_WORK FI_REFRESH
    FI_DUP FI_GETWAITOBJ FI_GET_VAL FI_SET_VAL
);

/// Such as `FI_MULTICAST | FI_TRIGGER | 0x80`.
pub fn of_flags(flags: u64, names: Names) -> String {
    let bits = (0..u64::BITS).map(|bit| flags & 1 << bit).filter(|&flag| flag != 0);
    let each = bits.map(|flag| find(flag, names).map_or_else(|| format!("{flag:#x}"), Into::into));
    each.collect::<Vec<String>>().join(" | ")
}

/// The name of `value`, or else its number.
pub fn of_value(value: impl Into<i64>, names: Names) -> String {
    let value = value.into();
    find(value as u64, names).map_or_else(|| value.to_string(), Into::into)
}

pub fn of_command(command: std::ffi::c_int) -> String {
    of_value(command, COMMANDS)
}

/// Such as "a counter".
pub fn of_class(class: usize) -> &'static str {
    match class {
        FI_CLASS_FABRIC => "a fabric",
        FI_CLASS_DOMAIN => "a domain",
        FI_CLASS_EP => "an endpoint",
        FI_CLASS_PEP => "a passive endpoint",
        FI_CLASS_STX_CTX => "a shared transmit context",
        FI_CLASS_CONNREQ => "a connection request",
        FI_CLASS_WAIT => "a wait set",
        FI_CLASS_POLL => "a poll set",
        FI_CLASS_AV => "an address vector",
        FI_CLASS_MR => "a region",
        FI_CLASS_EQ => "an event queue",
        FI_CLASS_CQ => "a completion queue",
        FI_CLASS_CNTR => "a counter",
        _ => "an object",
    }
}

fn find(value: u64, names: Names) -> Option<&'static str> {
    names.iter().find(|(known, _)| *known == value).map(|(_, name)| *name)
}
