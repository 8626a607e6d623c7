//! `rdma/fi_domain.h`: domains, address vectors and memory regions.

use core::ffi::{c_char, c_int, c_void};

use crate::*;

/// A kind of memory.
pub type fi_hmem_iface = u32;
/// The type of an atomic element.
pub type fi_datatype = u32;
/// An atomic operation.
pub type fi_op = u32;
/// A collective operation.
pub type fi_collective_op = u32;

constants! {
    /// A flag of an address vector or of an insertion.
    u64 { FI_UNIVERSE = 1 << 57, FI_SYNC_ERR = 1 << 58, FI_SYMMETRIC = 1 << 59, }

    /// A flag of a registration.
    u64 {
        FI_MR_DMABUF = 1 << 40, FI_MR_SINGLE_USE = 1 << 41, FI_HMEM_HOST_ALLOC = 1 << 45,
        FI_HMEM_DEVICE_ONLY = 1 << 46,
    }

    /// A flag of `fi_domain_bind`.
    u64 { FI_REG_MR = 1 << 59, }

    /// A kind of memory.
    fi_hmem_iface {
        FI_HMEM_SYSTEM = 0, FI_HMEM_CUDA = 1, FI_HMEM_ROCR = 2, FI_HMEM_ZE = 3,
        FI_HMEM_NEURON = 4, FI_HMEM_SYNAPSEAI = 5,
    }

    /// A type of atomic element.
    fi_datatype {
        FI_INT8 = 0, FI_UINT8 = 1, FI_INT16 = 2, FI_UINT16 = 3, FI_INT32 = 4, FI_UINT32 = 5,
        FI_INT64 = 6, FI_UINT64 = 7, FI_FLOAT = 8, FI_DOUBLE = 9,
        FI_FLOAT_COMPLEX = 10, FI_DOUBLE_COMPLEX = 11,
        FI_LONG_DOUBLE = 12, FI_LONG_DOUBLE_COMPLEX = 13, FI_INT128 = 14, FI_UINT128 = 15,
        FI_FLOAT16 = 16, FI_BFLOAT16 = 17, FI_FLOAT8_E4M3 = 18, FI_FLOAT8_E5M2 = 19, FI_VOID = 256,
    }

    /// An atomic operation.
    fi_op {
        FI_MIN = 0, FI_MAX = 1, FI_SUM = 2, FI_PROD = 3, FI_LOR = 4, FI_LAND = 5, FI_BOR = 6,
        FI_BAND = 7, FI_LXOR = 8, FI_BXOR = 9, FI_ATOMIC_READ = 10, FI_ATOMIC_WRITE = 11,
        FI_CSWAP = 12, FI_CSWAP_NE = 13, FI_CSWAP_LE = 14, FI_CSWAP_LT = 15, FI_CSWAP_GE = 16,
        FI_CSWAP_GT = 17, FI_MSWAP = 18, FI_DIFF = 19, FI_NOOP = 256,
    }

    /// A collective operation.
    fi_collective_op {
        FI_BARRIER = 0, FI_BROADCAST = 1, FI_ALLTOALL = 2, FI_ALLREDUCE = 3, FI_ALLGATHER = 4,
        FI_REDUCE_SCATTER = 5, FI_REDUCE = 6, FI_SCATTER = 7, FI_GATHER = 8,
    }
}

structs! {
    /// An address vector.
    struct fid_av { fid: fid, ops: *mut fi_ops_av, }

    /// How to open an address vector.
    struct fi_av_attr {
        type_: fi_av_type, rx_ctx_bits: c_int, count: usize, ep_per_node: usize,
        name: *const c_char, map_addr: *mut c_void, flags: u64,
    }

    /// A subset of an address vector.
    struct fid_av_set { fid: fid, ops: *mut fi_ops_av_set, }

    /// How to open a subset of an address vector.
    struct fi_av_set_attr {
        count: usize, start_addr: fi_addr_t, end_addr: fi_addr_t, stride: u64,
        comm_key_size: usize, comm_key: *mut u8, flags: u64,
    }

    /// A registered memory region.
    struct fid_mr { fid: fid, mem_desc: *mut c_void, key: u64, }

    /// What to register.
    struct fi_mr_attr {
        /// Points to a [`fi_mr_dmabuf`] under [`FI_MR_DMABUF`].
        mr_iov: *const iovec,
        iov_count: usize, access: u64, offset: u64, requested_key: u64, context: *mut c_void,
        auth_key_size: usize, auth_key: *mut u8, iface: fi_hmem_iface,
        /// Callers store an `int` at the start of this, and may leave the rest unset.
        device: u64,
        /// Since 1.19.
        hmem_data: *mut c_void,
        /// Since 1.22.
        page_size: usize,
        /// Since 2.0.
        base_mr: *const fid_mr,
        /// Since 2.0.
        sub_mr_cnt: usize,
    }

    /// Memory named by a descriptor. Since 1.20.
    struct fi_mr_dmabuf { fd: c_int, offset: u64, len: usize, base_addr: *mut c_void, }

    /// The argument of `FI_REFRESH`.
    struct fi_mr_modify { flags: u64, attr: fi_mr_attr, }
}

tables! {
    /// The three ways to register memory with a domain.
    struct fi_ops_mr {
        fn reg(domain: fid_t, buf: *const c_void, len: usize, access: u64, offset: u64,
            requested_key: u64, flags: u64, mr: *mut *mut fid_mr, context: *mut c_void) -> c_int;
        fn regv(domain: fid_t, iov: *const iovec, count: usize, access: u64, offset: u64,
            requested_key: u64, flags: u64, mr: *mut *mut fid_mr, context: *mut c_void) -> c_int;
        fn regattr(domain: fid_t, attr: *const fi_mr_attr, flags: u64,
            mr: *mut *mut fid_mr) -> c_int;
    }

    /// What an address vector can do.
    struct fi_ops_av {
        fn insert(av: *mut fid_av, names: *const c_void, count: usize, peers: *mut fi_addr_t,
            flags: u64, context: *mut c_void) -> c_int;
        fn insertsvc(av: *mut fid_av, node: *const c_char, service: *const c_char,
            peer: *mut fi_addr_t, flags: u64, context: *mut c_void) -> c_int;
        fn insertsym(av: *mut fid_av, node: *const c_char, nodes: usize, service: *const c_char,
            services: usize, peers: *mut fi_addr_t, flags: u64, context: *mut c_void) -> c_int;
        fn remove(av: *mut fid_av, peers: *mut fi_addr_t, count: usize, flags: u64) -> c_int;
        fn lookup(av: *mut fid_av, peer: fi_addr_t, name: *mut c_void, len: *mut usize) -> c_int;
        fn straddr(av: *mut fid_av, name: *const c_void, buf: *mut c_char,
            len: *mut usize) -> *const c_char;
        fn av_set(av: *mut fid_av, attr: *mut fi_av_set_attr, set: *mut *mut fid_av_set,
            context: *mut c_void) -> c_int;
        fn insert_auth_key(av: *mut fid_av, key: *const c_void, len: usize, peer: *mut fi_addr_t,
            flags: u64) -> c_int;
        fn lookup_auth_key(av: *mut fid_av, peer: fi_addr_t, key: *mut c_void,
            len: *mut usize) -> c_int;
        fn set_user_id(av: *mut fid_av, peer: fi_addr_t, user_id: fi_addr_t, flags: u64) -> c_int;
    }

    /// What a subset of an address vector can do.
    struct fi_ops_av_set {
        fn set_union(set: *mut fid_av_set, other: *const fid_av_set) -> c_int;
        fn intersect(set: *mut fid_av_set, other: *const fid_av_set) -> c_int;
        fn diff(set: *mut fid_av_set, other: *const fid_av_set) -> c_int;
        fn insert(set: *mut fid_av_set, peer: fi_addr_t) -> c_int;
        fn remove(set: *mut fid_av_set, peer: fi_addr_t) -> c_int;
        fn addr(set: *mut fid_av_set, group: *mut fi_addr_t) -> c_int;
    }
}
