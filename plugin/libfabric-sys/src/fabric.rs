//! `rdma/fabric.h`: capabilities, attributes, and the root of every object.

use core::ffi::{c_char, c_int, c_void};

/// A peer, as an address vector names it.
pub type fi_addr_t = u64;
/// Any object.
pub type fid_t = *mut fid;
/// How an address vector numbers its peers.
pub type fi_av_type = u32;
/// Who drives transfers forward.
pub type fi_progress = u32;
/// What the application promises about its threads.
pub type fi_threading = u32;
/// Whether the provider guards its queues against overrun.
pub type fi_resource_mgmt = u32;
/// The kind of an endpoint.
pub type fi_ep_type = u32;
/// The bus that a network card sits on.
pub type fi_bus_type = u32;
/// Whether a link is up.
pub type fi_link_state = u32;
/// The type of a setting.
pub type fi_param_type = u32;

/// Packs a version number.
pub const fn FI_VERSION(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}
/// The first half of a packed version.
pub const fn FI_MAJOR(version: u32) -> u32 {
    version >> 16
}
/// The second half of a packed version.
pub const fn FI_MINOR(version: u32) -> u32 {
    version & 0xffff
}

constants! {
    /// Part of the version that these declarations follow.
    u32 { FI_MAJOR_VERSION = 2, FI_MINOR_VERSION = 6, }

    /// A capability.
    u64 {
        FI_MSG = 1 << 1, FI_RMA = 1 << 2, FI_TAGGED = 1 << 3, FI_ATOMIC = 1 << 4,
        FI_MULTICAST = 1 << 5, FI_COLLECTIVE = 1 << 6,
        FI_READ = 1 << 8, FI_WRITE = 1 << 9, FI_RECV = 1 << 10, FI_SEND = 1 << 11,
        FI_TRANSMIT = FI_SEND, FI_REMOTE_READ = 1 << 12, FI_REMOTE_WRITE = 1 << 13,
        FI_MULTI_RECV = 1 << 16, FI_TRIGGER = 1 << 20, FI_FENCE = 1 << 21,
        FI_AV_USER_ID = 1 << 41, FI_PEER = 1 << 43, FI_TAGGED_DIRECTED_RECV = 1 << 45,
        FI_TAGGED_MULTI_RECV = 1 << 46, FI_HMEM = 1 << 47, FI_EXACT_DIRECTED_RECV = 1 << 48,
        FI_RMA_PMEM = 1 << 49, FI_SOURCE_ERR = 1 << 50, FI_LOCAL_COMM = 1 << 51,
        FI_REMOTE_COMM = 1 << 52, FI_SHARED_AV = 1 << 53, FI_RMA_EVENT = 1 << 56,
        FI_SOURCE = 1 << 57, FI_NAMED_RX_CTX = 1 << 58, FI_DIRECTED_RECV = 1 << 59,
    }

    /// A flag of an operation.
    u64 {
        FI_REMOTE_CQ_DATA = 1 << 17, FI_MORE = 1 << 18, FI_PEEK = 1 << 19,
        FI_COMPLETION = 1 << 24, FI_EVENT = FI_COMPLETION, FI_INJECT = 1 << 25,
        FI_INJECT_COMPLETE = 1 << 26, FI_TRANSMIT_COMPLETE = 1 << 27,
        FI_DELIVERY_COMPLETE = 1 << 28, FI_AFFINITY = 1 << 29, FI_COMMIT_COMPLETE = 1 << 30,
        FI_MATCH_COMPLETE = 1 << 31, FI_PEER_TRANSFER = 1 << 36, FI_FIREWALL_ADDR = 1 << 42,
        FI_AUTH_KEY = 1 << 57, FI_DISCARD = 1 << 58, FI_CLAIM = 1 << 59,
    }

    /// A flag of `fi_getinfo`.
    u64 { FI_RESCAN = 1 << 35, FI_PROV_ATTR_ONLY = 1 << 54, FI_NUMERICHOST = 1 << 55, }

    /// A flag of `fi_ep_bind`.
    u64 { FI_SELECTIVE_COMPLETION = 1 << 59, }

    /// A mode: something that a provider demands of its caller.
    u64 {
        FI_CONTEXT2 = 1 << 52, FI_LOCAL_MR = 1 << 55, FI_RX_CQ_DATA = 1 << 56,
        FI_ASYNC_IOV = 1 << 57, FI_MSG_PREFIX = 1 << 58, FI_CONTEXT = 1 << 59,
    }

    /// An ordering between reads, writes and sends.
    u64 {
        FI_ORDER_NONE = 0, FI_ORDER_STRICT = 0x1ff, FI_ORDER_DATA = 1 << 16,
        FI_ORDER_RAR = 1 << 0, FI_ORDER_RAW = 1 << 1, FI_ORDER_RAS = 1 << 2,
        FI_ORDER_WAR = 1 << 3, FI_ORDER_WAW = 1 << 4, FI_ORDER_WAS = 1 << 5,
        FI_ORDER_SAR = 1 << 6, FI_ORDER_SAW = 1 << 7, FI_ORDER_SAS = 1 << 8,
        FI_ORDER_RMA_RAR = 1 << 32, FI_ORDER_RMA_RAW = 1 << 33,
        FI_ORDER_RMA_WAR = 1 << 34, FI_ORDER_RMA_WAW = 1 << 35,
        FI_ORDER_ATOMIC_RAR = 1 << 36, FI_ORDER_ATOMIC_RAW = 1 << 37,
        FI_ORDER_ATOMIC_WAR = 1 << 38, FI_ORDER_ATOMIC_WAW = 1 << 39,
    }

    /// A bit of `mr_mode`.
    c_int {
        FI_MR_UNSPEC = 0, FI_MR_BASIC = 1 << 0, FI_MR_SCALABLE = 1 << 1, FI_MR_LOCAL = 1 << 2,
        FI_MR_RAW = 1 << 3, FI_MR_VIRT_ADDR = 1 << 4, FI_MR_ALLOCATED = 1 << 5,
        FI_MR_PROV_KEY = 1 << 6, FI_MR_MMU_NOTIFY = 1 << 7, FI_MR_RMA_EVENT = 1 << 8,
        FI_MR_ENDPOINT = 1 << 9, FI_MR_HMEM = 1 << 10, FI_MR_COLLECTIVE = 1 << 11,
    }

    /// No address or key in particular.
    u64 { FI_ADDR_UNSPEC = u64::MAX, FI_ADDR_NOTAVAIL = u64::MAX, FI_KEY_NOTAVAIL = u64::MAX, }

    /// A size with a special meaning.
    usize { FI_NAME_MAX = 64, FI_SHARED_CONTEXT = usize::MAX, FI_AV_AUTH_KEY = usize::MAX, }

    /// An address format.
    u32 {
        FI_FORMAT_UNSPEC = 0, FI_SOCKADDR = 1, FI_SOCKADDR_IN = 2, FI_SOCKADDR_IN6 = 3,
        FI_SOCKADDR_IB = 4, FI_ADDR_STR = 9, FI_ADDR_EFA = 12, FI_SOCKADDR_IP = 17,
    }

    /// A wire protocol.
    u32 {
        FI_PROTO_UNSPEC = 0, FI_PROTO_UDP = 5, FI_PROTO_SOCK_TCP = 6, FI_PROTO_RXM = 11,
        FI_PROTO_SHM = 16, FI_PROTO_EFA = 20, FI_PROTO_XNET = 25,
    }

    /// A value of `mem_tag_format` that names a layout instead of drawing it.
    u64 { FI_TAG_BITS = 0, FI_TAG_MPI = 1, FI_TAG_CCL = 2, FI_TAG_MAX_FORMAT = 1 << 16, }

    /// A traffic class.
    u32 {
        FI_TC_UNSPEC = 0, FI_TC_DSCP = 0x100, FI_TC_LABEL = 0x200, FI_TC_BEST_EFFORT = 0x200,
        FI_TC_LOW_LATENCY = 0x201, FI_TC_DEDICATED_ACCESS = 0x202, FI_TC_BULK_DATA = 0x203,
        FI_TC_SCAVENGER = 0x204, FI_TC_NETWORK_CTRL = 0x205,
    }

    /// A kind of address vector.
    fi_av_type { FI_AV_UNSPEC = 0, FI_AV_MAP = 1, FI_AV_TABLE = 2, }

    /// A progress model.
    fi_progress {
        FI_PROGRESS_UNSPEC = 0, FI_PROGRESS_AUTO = 1, FI_PROGRESS_MANUAL = 2,
        FI_PROGRESS_CONTROL_UNIFIED = 3,
    }

    /// A threading model.
    fi_threading {
        FI_THREAD_UNSPEC = 0, FI_THREAD_SAFE = 1, FI_THREAD_FID = 2, FI_THREAD_DOMAIN = 3,
        FI_THREAD_COMPLETION = 4, FI_THREAD_ENDPOINT = 5,
    }

    /// A choice of resource management.
    fi_resource_mgmt { FI_RM_UNSPEC = 0, FI_RM_DISABLED = 1, FI_RM_ENABLED = 2, }

    /// A kind of endpoint.
    fi_ep_type { FI_EP_UNSPEC = 0, FI_EP_MSG = 1, FI_EP_DGRAM = 2, FI_EP_RDM = 3, }

    /// A kind of bus.
    fi_bus_type { FI_BUS_UNSPEC = 0, FI_BUS_UNKNOWN = 0, FI_BUS_PCI = 1, }

    /// A state of a link.
    fi_link_state { FI_LINK_UNKNOWN = 0, FI_LINK_DOWN = 1, FI_LINK_UP = 2, }

    /// A type of setting.
    fi_param_type { FI_PARAM_STRING = 0, FI_PARAM_INT = 1, FI_PARAM_BOOL = 2, FI_PARAM_SIZE_T = 3, }

    /// A value of `fid::fclass`.
    usize {
        FI_CLASS_UNSPEC = 0, FI_CLASS_FABRIC = 1, FI_CLASS_DOMAIN = 2, FI_CLASS_EP = 3,
        FI_CLASS_SEP = 4, FI_CLASS_RX_CTX = 5, FI_CLASS_SRX_CTX = 6, FI_CLASS_TX_CTX = 7,
        FI_CLASS_STX_CTX = 8, FI_CLASS_PEP = 9, FI_CLASS_INTERFACE = 10, FI_CLASS_AV = 11,
        FI_CLASS_MR = 12, FI_CLASS_EQ = 13, FI_CLASS_CQ = 14, FI_CLASS_CNTR = 15,
        FI_CLASS_WAIT = 16, FI_CLASS_POLL = 17, FI_CLASS_CONNREQ = 18, FI_CLASS_MC = 19,
        FI_CLASS_NIC = 20, FI_CLASS_AV_SET = 21,
    }

    /// A command of `fi_control`.
    c_int {
        FI_GETFIDFLAG = 0, FI_SETFIDFLAG = 1, FI_GETOPSFLAG = 2, FI_SETOPSFLAG = 3, FI_ALIAS = 4,
        FI_GETWAIT = 5, FI_ENABLE = 6, FI_BACKLOG = 7, FI_GET_RAW_MR = 8, FI_MAP_RAW_MR = 9,
        FI_UNMAP_KEY = 10, FI_QUEUE_WORK = 11, FI_CANCEL_WORK = 12, FI_FLUSH_WORK = 13,
        FI_REFRESH = 14, FI_DUP = 15, FI_GETWAITOBJ = 16, FI_GET_VAL = 17, FI_SET_VAL = 18,
    }
}

structs! {
    /// The head of every object.
    struct fid { fclass: usize, context: *mut c_void, ops: *mut fi_ops, }

    /// The sending side of an endpoint.
    struct fi_tx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        inject_size: usize, size: usize, iov_limit: usize, rma_iov_limit: usize, tclass: u32,
    }

    /// The receiving side of an endpoint.
    struct fi_rx_attr {
        caps: u64, mode: u64, op_flags: u64, msg_order: u64, comp_order: u64,
        total_buffered_recv: usize, size: usize, iov_limit: usize,
    }

    /// An endpoint as a whole.
    struct fi_ep_attr {
        type_: fi_ep_type, protocol: u32, protocol_version: u32,
        max_msg_size: usize, msg_prefix_size: usize,
        max_order_raw_size: usize, max_order_war_size: usize, max_order_waw_size: usize,
        mem_tag_format: u64, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        auth_key_size: usize, auth_key: *mut u8,
    }

    /// A network card.
    struct fid_nic {
        fid: fid, device_attr: *mut fi_device_attr, bus_attr: *mut fi_bus_attr,
        link_attr: *mut fi_link_attr, prov_attr: *mut c_void,
    }

    /// A card's make and model.
    struct fi_device_attr {
        name: *mut c_char, device_id: *mut c_char, device_version: *mut c_char,
        vendor_id: *mut c_char, driver: *mut c_char, firmware: *mut c_char,
    }

    /// Where a card is plugged in.
    struct fi_bus_attr { bus_type: fi_bus_type, attr: fi_pci_attr, }

    /// A PCI address.
    struct fi_pci_attr { domain_id: u16, bus_id: u8, device_id: u8, function_id: u8, }

    /// A card's link.
    struct fi_link_attr {
        address: *mut c_char, mtu: usize, speed: usize, state: fi_link_state,
        network_type: *mut c_char,
    }

    /// A run of atomic elements.
    struct fi_ioc { addr: *mut c_void, count: usize, }

    /// Scratch space that `FI_CONTEXT` lends to the provider.
    struct fi_context { internal: [*mut c_void; 4], }

    /// Scratch space that `FI_CONTEXT2` lends to the provider.
    struct fi_context2 { internal: [*mut c_void; 8], }

    /// The argument of `FI_ALIAS`.
    struct fi_alias { fid: *mut fid_t, flags: u64, }

    /// The argument of `FI_GET_VAL` and `FI_SET_VAL`.
    struct fi_fid_var { name: c_int, val: *mut c_void, }

    /// The argument of `FI_GET_RAW_MR`.
    struct fi_mr_raw_attr {
        flags: u64, base_addr: *mut u64, raw_key: *mut u8, key_size: *mut usize,
    }

    /// The argument of `FI_MAP_RAW_MR`.
    struct fi_mr_map_raw {
        flags: u64, base_addr: u64, raw_key: *mut u8, key_size: usize, key: *mut u64,
    }

    /// A setting, as `fi_getparams` lists it.
    struct fi_param {
        name: *const c_char, type_: fi_param_type, help_string: *const c_char, value: *const c_char,
    }
}

tables! {
    /// What every object can do.
    struct fi_ops {
        fn close(fid: fid_t) -> c_int;
        fn bind(fid: fid_t, other: fid_t, flags: u64) -> c_int;
        fn control(fid: fid_t, command: c_int, arg: *mut c_void) -> c_int;
        fn ops_open(fid: fid_t, name: *const c_char, flags: u64, ops: *mut *mut c_void,
            context: *mut c_void) -> c_int;
        fn tostr(fid: *const fid, buf: *mut c_char, len: usize) -> c_int;
        fn ops_set(fid: fid_t, name: *const c_char, flags: u64, ops: *mut c_void,
            context: *mut c_void) -> c_int;
    }
}
