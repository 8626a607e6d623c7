//! As much of `libibverbs` and `libefa` as the card needs, loaded at run time.
//!
//! The data path is inline functions in C, which call through tables in these structures. Those
//! that the libraries allocate are declared only as far as they are used.
#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::problem::Problem;

pub const CAN_READ: u32 = 1;
pub const CAN_LIMIT_RETRIES: u32 = 1 << 1;
pub const CAN_NAME_SENDERS: u32 = 1 << 2;

pub const CAN_WRITE: u32 = 1 << 3;

pub const LOCAL_WRITE: c_int = 1;
pub const REMOTE_WRITE: c_int = 1 << 1;
pub const REMOTE_READ: c_int = 1 << 2;

pub const WC_STANDARD_FLAGS: u64 = 0x7f;
pub const WC_WITH_SGID: u64 = 1;

/// The card's status for work that a failed queue pair gives back.
pub const FLUSHED: u32 = 1;

pub const QPT_DRIVER: c_uint = 0xff;
pub const INIT_PD: u32 = 1;
pub const INIT_SEND_OPS: u32 = 1 << 6;
pub const WITH_RDMA_WRITE: u64 = 1;
pub const WITH_SEND: u64 = 1 << 2;
pub const WITH_RDMA_READ: u64 = 1 << 4;

pub const QP_STATE: c_int = 1;
pub const QP_PKEY_INDEX: c_int = 1 << 4;
pub const QP_PORT: c_int = 1 << 5;
pub const QP_QKEY: c_int = 1 << 6;
pub const QP_RNR_RETRY: c_int = 1 << 11;
pub const QP_SQ_PSN: c_int = 1 << 16;

pub const STATE_INIT: c_uint = 1;
pub const STATE_READY_TO_RECEIVE: c_uint = 2;
pub const STATE_READY_TO_SEND: c_uint = 3;

pub type Opaque = *mut c_void;

/// `ibv_context`
#[repr(C)]
pub struct Context {
    _device: Opaque,
    _before: [Opaque; 12],
    pub req_notify_cq: unsafe extern "C" fn(*mut Cq, c_int) -> c_int,
    _between: [Opaque; 13],
    pub post_recv: unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int,
    _after: [Opaque; 5],
    pub cmd_fd: c_int,
    pub async_fd: c_int,
}

/// `ibv_device_attr`, with room for all of it.
#[repr(C)]
pub struct DeviceAttr {
    _before: [u64; 12],
    _vendor_id: u32,
    pub vendor_part_id: u32,
    _rest: [u64; 32],
}

/// `ibv_port_attr`, with room for all of it.
#[repr(C)]
pub struct PortAttr {
    _before: [u32; 5],
    pub max_msg_sz: u32,
    _rest: [u64; 16],
}

/// `efadv_device_attr`
#[repr(C)]
pub struct EfaAttr {
    _comp_mask: u64,
    pub max_sq_wr: u32,
    pub max_rq_wr: u32,
    pub max_sq_sge: u16,
    _max_rq_sge: u16,
    pub inline_buf_size: u16,
    _inline_buf_size_ex: u16,
    pub device_caps: u32,
    pub max_rdma_size: u32,
}

/// `ibv_comp_channel`
#[repr(C)]
pub struct Channel {
    _context: Opaque,
    pub fd: c_int,
}

/// `ibv_cq_init_attr_ex`
#[repr(C)]
pub struct CqInit {
    pub cqe: u32,
    _cq_context: Opaque,
    pub channel: *mut Channel,
    _comp_vector: u32,
    pub wc_flags: u64,
    _comp_mask: u32,
    _flags: u32,
    _parent_domain: Opaque,
}

type Reader = unsafe extern "C" fn(*mut Cq) -> u32;

/// `ibv_cq_ex`
#[repr(C)]
pub struct Cq {
    _pointers: [Opaque; 3],
    _handle_and_size: [u32; 2],
    _mutex: libc::pthread_mutex_t,
    _cond: libc::pthread_cond_t,
    _events_and_mask: [u32; 3],
    pub status: c_uint,
    pub wr_id: u64,
    pub start_poll: unsafe extern "C" fn(*mut Cq, *mut u32) -> c_int,
    pub next_poll: unsafe extern "C" fn(*mut Cq) -> c_int,
    pub end_poll: unsafe extern "C" fn(*mut Cq),
    _read_opcode: Opaque,
    pub read_vendor_err: Reader,
    pub read_byte_len: Reader,
    _read_imm_data_and_qp_num: [Opaque; 2],
    pub read_src_qp: Reader,
    _read_wc_flags: Opaque,
    pub read_slid: Reader,
}

/// `efadv_cq`
#[repr(C)]
pub struct EfaCq {
    _comp_mask: u64,
    pub read_sgid: unsafe extern "C" fn(*mut EfaCq, *mut Gid) -> c_int,
}

/// `ibv_gid`
#[derive(Default)]
#[repr(C, align(8))]
pub struct Gid(pub [u8; 16]);

/// `ibv_qp_init_attr_ex`
#[repr(C)]
pub struct QpInit {
    _qp_context: Opaque,
    pub send_cq: *mut Cq,
    pub recv_cq: *mut Cq,
    _srq: Opaque,
    /// The most sends, receives, pieces of each, and inline bytes.
    pub cap: [u32; 5],
    pub qp_type: c_uint,
    pub sq_sig_all: c_int,
    pub comp_mask: u32,
    pub pd: Opaque,
    _between: [u64; 7],
    pub send_ops_flags: u64,
}

/// `ibv_ah_attr`
#[repr(C)]
pub struct AhAttr {
    pub dgid: Gid,
    _between: [u8; 13],
    pub is_global: u8,
    pub port_num: u8,
}

/// `efadv_ah_attr`
#[repr(C)]
pub struct EfaAhAttr {
    _comp_mask: u64,
    pub ahn: u16,
}

/// `ibv_qp_attr`
#[repr(C)]
pub struct QpAttr {
    pub qp_state: c_uint,
    _states: [c_uint; 3],
    pub qkey: u32,
    _numbers_and_cap: [u32; 9],
    _paths: [AhAttr; 2],
    _between: [u8; 9],
    pub port_num: u8,
    _timeout_and_retries: [u8; 2],
    pub rnr_retry: u8,
    _rest: [u8; 7],
}

/// `ibv_qp_ex`, which starts with `ibv_qp`.
#[repr(C)]
pub struct Qp {
    _pointers: [Opaque; 6],
    _handle: u32,
    pub qp_num: u32,
    _state_and_type: [c_uint; 2],
    _mutex: libc::pthread_mutex_t,
    _cond: libc::pthread_cond_t,
    _events: u32,
    _comp_mask: u64,
    pub wr_id: u64,
    pub wr_flags: c_uint,
    _before: [Opaque; 4],
    pub rdma_read: unsafe extern "C" fn(*mut Qp, u32, u64),
    pub rdma_write: unsafe extern "C" fn(*mut Qp, u32, u64),
    _rdma_write_imm: Opaque,
    pub send: unsafe extern "C" fn(*mut Qp),
    _other_sends: [Opaque; 3],
    pub set_ud_addr: unsafe extern "C" fn(*mut Qp, Opaque, u32, u32),
    _set_xrc_srqn: Opaque,
    pub set_inline_data: unsafe extern "C" fn(*mut Qp, *const u8, usize),
    _other_setters: [Opaque; 2],
    pub set_sge_list: unsafe extern "C" fn(*mut Qp, usize, *const Sge),
    pub start: unsafe extern "C" fn(*mut Qp),
    pub complete: unsafe extern "C" fn(*mut Qp) -> c_int,
}

/// `ibv_mr`
#[repr(C)]
pub struct Mr {
    _before: [Opaque; 4],
    _handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

/// `ibv_sge`
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Sge {
    pub address: u64,
    pub len: u32,
    pub lkey: u32,
}

/// `ibv_recv_wr`
#[repr(C)]
pub struct RecvWr {
    pub wr_id: u64,
    pub next: *mut RecvWr,
    pub sg_list: *const Sge,
    pub num_sge: c_int,
}

macro_rules! library {
    ($($file:literal { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        /// The functions of both libraries.
        pub struct Verbs {
            $($(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
        }

        fn open() -> Result<Verbs, Problem> {
            // SAFETY: the types are those of the headers, and the libraries are never unloaded.
            unsafe {
                $(
                    let library = libloading::Library::new($file).map_err(Problem::no_library)?;
                    let library = std::mem::ManuallyDrop::new(library);
                    $(
                        let lacks = Problem::OldLibrary { file: $file, symbol: stringify!($name) };
                        let $name = *library.get(stringify!($name)).or(Err(lacks))?;
                    )*
                )*
                Ok(Verbs { $($($name,)*)* })
            }
        }
    };
}

library! {
    "libibverbs.so.1" {
        ibv_get_device_list(*mut c_int) -> *mut Opaque;
        ibv_free_device_list(*mut Opaque);
        ibv_get_device_name(Opaque) -> *const c_char;
        ibv_fork_init() -> c_int;
        ibv_open_device(Opaque) -> *mut Context;
        ibv_close_device(*mut Context) -> c_int;
        ibv_query_device(*mut Context, *mut DeviceAttr) -> c_int;
        ibv_query_port(*mut Context, u8, *mut PortAttr) -> c_int;
        ibv_query_gid(*mut Context, u8, c_int, *mut Gid) -> c_int;
        ibv_alloc_pd(*mut Context) -> Opaque;
        ibv_dealloc_pd(Opaque) -> c_int;
        ibv_reg_mr_iova(Opaque, usize, usize, u64, c_int) -> *mut Mr;
        ibv_reg_dmabuf_mr(Opaque, u64, usize, u64, c_int, c_int) -> *mut Mr;
        ibv_dereg_mr(*mut Mr) -> c_int;
        ibv_create_ah(Opaque, *mut AhAttr) -> Opaque;
        ibv_destroy_ah(Opaque) -> c_int;
        ibv_create_comp_channel(*mut Context) -> *mut Channel;
        ibv_destroy_comp_channel(*mut Channel) -> c_int;
        ibv_get_cq_event(*mut Channel, *mut *mut Cq, *mut Opaque) -> c_int;
        ibv_ack_cq_events(*mut Cq, c_uint);
        ibv_destroy_cq(*mut Cq) -> c_int;
        ibv_qp_to_qp_ex(Opaque) -> *mut Qp;
        ibv_modify_qp(*mut Qp, *mut QpAttr, c_int) -> c_int;
        ibv_destroy_qp(*mut Qp) -> c_int;
    }
    "libefa.so.1" {
        efadv_query_device(*mut Context, *mut EfaAttr, u32) -> c_int;
        efadv_query_ah(Opaque, *mut EfaAhAttr, u32) -> c_int;
        efadv_create_cq(*mut Context, *mut CqInit, *mut [u64; 2], u32) -> *mut Cq;
        efadv_cq_from_ibv_cq_ex(*mut Cq) -> *mut EfaCq;
        efadv_create_qp_ex(*mut Context, *mut QpInit, *mut [u64; 2], u32) -> Opaque;
    }
}

/// The libraries. A failure may be for want of a descriptor, so it is not remembered.
pub fn load() -> Result<&'static Verbs, Problem> {
    static VERBS: OnceLock<Verbs> = OnceLock::new();
    match VERBS.get() {
        Some(verbs) => Ok(verbs),
        None => open().map(|verbs| VERBS.get_or_init(|| verbs)),
    }
}
