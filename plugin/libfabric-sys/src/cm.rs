//! `rdma/fi_cm.h`: an endpoint's name, and connections.

use core::ffi::{c_int, c_void};

use crate::{fi_addr_t, fid, fid_ep, fid_pep, fid_t};

structs! {
    /// A multicast group.
    struct fid_mc { fid: fid, fi_addr: fi_addr_t, }
}

tables! {
    /// Names and connections.
    struct fi_ops_cm {
        fn setname(ep: fid_t, name: *mut c_void, len: usize) -> c_int;
        fn getname(ep: fid_t, name: *mut c_void, len: *mut usize) -> c_int;
        fn getpeer(ep: *mut fid_ep, name: *mut c_void, len: *mut usize) -> c_int;
        fn connect(ep: *mut fid_ep, name: *const c_void, param: *const c_void, len: usize) -> c_int;
        fn listen(pep: *mut fid_pep) -> c_int;
        fn accept(ep: *mut fid_ep, param: *const c_void, len: usize) -> c_int;
        fn reject(pep: *mut fid_pep, handle: fid_t, param: *const c_void, len: usize) -> c_int;
        fn shutdown(ep: *mut fid_ep, flags: u64) -> c_int;
        fn join(ep: *mut fid_ep, name: *const c_void, flags: u64, group: *mut *mut fid_mc,
            context: *mut c_void) -> c_int;
    }
}
