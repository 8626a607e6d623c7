//! Fabrics, domains, endpoints and `fi_info`, with their tables.
//!
//! In C these point at each other in a circle, across several headers, so here they share a file.

use core::ffi::{c_char, c_int, c_void};

use crate::*;

structs! {
    /// An open fabric.
    struct fid_fabric { fid: fid, ops: *mut fi_ops_fabric, api_version: u32, }

    /// One way to communicate: a request to `fi_getinfo`, or one of its answers.
    struct fi_info {
        next: *mut fi_info,
        caps: u64, mode: u64,
        addr_format: u32, src_addrlen: usize, dest_addrlen: usize,
        src_addr: *mut c_void, dest_addr: *mut c_void,
        handle: fid_t,
        tx_attr: *mut fi_tx_attr, rx_attr: *mut fi_rx_attr, ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr, fabric_attr: *mut fi_fabric_attr,
        nic: *mut fid_nic,
    }

    /// A domain's models and limits.
    struct fi_domain_attr {
        domain: *mut fid_domain, name: *mut c_char,
        threading: fi_threading, control_progress: fi_progress, data_progress: fi_progress,
        resource_mgmt: fi_resource_mgmt, av_type: fi_av_type,
        mr_mode: c_int, mr_key_size: usize, cq_data_size: usize,
        cq_cnt: usize, ep_cnt: usize, tx_ctx_cnt: usize, rx_ctx_cnt: usize,
        max_ep_tx_ctx: usize, max_ep_rx_ctx: usize, max_ep_stx_ctx: usize, max_ep_srx_ctx: usize,
        cntr_cnt: usize, mr_iov_limit: usize, caps: u64, mode: u64,
        auth_key: *mut u8, auth_key_size: usize, max_err_data: usize, mr_cnt: usize, tclass: u32,
        /// Since 1.20.
        max_ep_auth_key: usize,
        /// Since 2.0.
        max_group_id: u32,
        /// Since 2.5.
        max_cntr_value: u64,
        /// Since 2.5.
        max_err_cntr_value: u64,
    }

    /// A fabric and its provider.
    struct fi_fabric_attr {
        fabric: *mut fid_fabric, name: *mut c_char,
        prov_name: *mut c_char, prov_version: u32, api_version: u32,
    }

    /// An open domain.
    struct fid_domain { fid: fid, ops: *mut fi_ops_domain, mr: *mut fi_ops_mr, }

    /// An endpoint.
    struct fid_ep {
        fid: fid, ops: *mut fi_ops_ep, cm: *mut fi_ops_cm, msg: *mut fi_ops_msg,
        rma: *mut fi_ops_rma, tagged: *mut fi_ops_tagged, atomic: *mut fi_ops_atomic,
        collective: *mut fi_ops_collective,
    }

    /// An endpoint that listens for connections.
    struct fid_pep { fid: fid, ops: *mut fi_ops_ep, cm: *mut fi_ops_cm, }

    /// A transmit context that endpoints share.
    struct fid_stx { fid: fid, ops: *mut fi_ops_ep, }

    /// An event about a connection. The peer's data follows it.
    struct fi_eq_cm_entry { fid: fid_t, info: *mut fi_info, }
}

tables! {
    /// What a fabric can do.
    struct fi_ops_fabric {
        fn domain(fabric: *mut fid_fabric, info: *mut fi_info, domain: *mut *mut fid_domain,
            context: *mut c_void) -> c_int;
        fn passive_ep(fabric: *mut fid_fabric, info: *mut fi_info, pep: *mut *mut fid_pep,
            context: *mut c_void) -> c_int;
        fn eq_open(fabric: *mut fid_fabric, attr: *mut fi_eq_attr, eq: *mut *mut fid_eq,
            context: *mut c_void) -> c_int;
        fn wait_open(fabric: *mut fid_fabric, attr: *mut fi_wait_attr,
            set: *mut *mut fid_wait) -> c_int;
        fn trywait(fabric: *mut fid_fabric, fids: *mut fid_t, count: c_int) -> c_int;
        fn domain2(fabric: *mut fid_fabric, info: *mut fi_info, domain: *mut *mut fid_domain,
            flags: u64, context: *mut c_void) -> c_int;
    }

    /// What a domain can do.
    struct fi_ops_domain {
        fn av_open(domain: *mut fid_domain, attr: *mut fi_av_attr, av: *mut *mut fid_av,
            context: *mut c_void) -> c_int;
        fn cq_open(domain: *mut fid_domain, attr: *mut fi_cq_attr, cq: *mut *mut fid_cq,
            context: *mut c_void) -> c_int;
        fn endpoint(domain: *mut fid_domain, info: *mut fi_info, ep: *mut *mut fid_ep,
            context: *mut c_void) -> c_int;
        fn scalable_ep(domain: *mut fid_domain, info: *mut fi_info, ep: *mut *mut fid_ep,
            context: *mut c_void) -> c_int;
        fn cntr_open(domain: *mut fid_domain, attr: *mut fi_cntr_attr, cntr: *mut *mut fid_cntr,
            context: *mut c_void) -> c_int;
        fn poll_open(domain: *mut fid_domain, attr: *mut fi_poll_attr,
            set: *mut *mut fid_poll) -> c_int;
        fn stx_ctx(domain: *mut fid_domain, attr: *mut fi_tx_attr, stx: *mut *mut fid_stx,
            context: *mut c_void) -> c_int;
        fn srx_ctx(domain: *mut fid_domain, attr: *mut fi_rx_attr, srx: *mut *mut fid_ep,
            context: *mut c_void) -> c_int;
        fn query_atomic(domain: *mut fid_domain, datatype: fi_datatype, op: fi_op,
            attr: *mut fi_atomic_attr, flags: u64) -> c_int;
        fn query_collective(domain: *mut fid_domain, op: fi_collective_op,
            attr: *mut fi_collective_attr, flags: u64) -> c_int;
        fn endpoint2(domain: *mut fid_domain, info: *mut fi_info, ep: *mut *mut fid_ep, flags: u64,
            context: *mut c_void) -> c_int;
    }

    /// What an endpoint can do besides moving data.
    struct fi_ops_ep {
        fn cancel(ep: fid_t, context: *mut c_void) -> isize;
        fn getopt(ep: fid_t, level: c_int, name: c_int, value: *mut c_void,
            len: *mut usize) -> c_int;
        fn setopt(ep: fid_t, level: c_int, name: c_int, value: *const c_void, len: usize) -> c_int;
        fn tx_ctx(ep: *mut fid_ep, index: c_int, attr: *mut fi_tx_attr, tx: *mut *mut fid_ep,
            context: *mut c_void) -> c_int;
        fn rx_ctx(ep: *mut fid_ep, index: c_int, attr: *mut fi_rx_attr, rx: *mut *mut fid_ep,
            context: *mut c_void) -> c_int;
        fn rx_size_left(ep: *mut fid_ep) -> isize;
        fn tx_size_left(ep: *mut fid_ep) -> isize;
    }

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

    /// Untagged messages.
    struct fi_ops_msg {
        fn recv(ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            context: *mut c_void) -> isize;
        fn recvv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, context: *mut c_void) -> isize;
        fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize;
        fn send(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            context: *mut c_void) -> isize;
        fn sendv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, context: *mut c_void) -> isize;
        fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg, flags: u64) -> isize;
        fn inject(ep: *mut fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t) -> isize;
        fn senddata(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
            peer: fi_addr_t, context: *mut c_void) -> isize;
        fn injectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64,
            peer: fi_addr_t) -> isize;
    }

    /// Tagged messages.
    struct fi_ops_tagged {
        fn recv(ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            tag: u64, ignore: u64, context: *mut c_void) -> isize;
        fn recvv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, tag: u64, ignore: u64, context: *mut c_void) -> isize;
        fn recvmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize;
        fn send(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            tag: u64, context: *mut c_void) -> isize;
        fn sendv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, tag: u64, context: *mut c_void) -> isize;
        fn sendmsg(ep: *mut fid_ep, msg: *const fi_msg_tagged, flags: u64) -> isize;
        fn inject(ep: *mut fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t,
            tag: u64) -> isize;
        fn senddata(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
            peer: fi_addr_t, tag: u64, context: *mut c_void) -> isize;
        fn injectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64, peer: fi_addr_t,
            tag: u64) -> isize;
    }

    /// Reads and writes.
    struct fi_ops_rma {
        fn read(ep: *mut fid_ep, buf: *mut c_void, len: usize, desc: *mut c_void, peer: fi_addr_t,
            addr: u64, key: u64, context: *mut c_void) -> isize;
        fn readv(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize;
        fn readmsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize;
        fn write(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void,
            peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize;
        fn writev(ep: *mut fid_ep, iov: *const iovec, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize;
        fn writemsg(ep: *mut fid_ep, msg: *const fi_msg_rma, flags: u64) -> isize;
        fn inject(ep: *mut fid_ep, buf: *const c_void, len: usize, peer: fi_addr_t, addr: u64,
            key: u64) -> isize;
        fn writedata(ep: *mut fid_ep, buf: *const c_void, len: usize, desc: *mut c_void, data: u64,
            peer: fi_addr_t, addr: u64, key: u64, context: *mut c_void) -> isize;
        fn injectdata(ep: *mut fid_ep, buf: *const c_void, len: usize, data: u64, peer: fi_addr_t,
            addr: u64, key: u64) -> isize;
    }

    /// Atomics: plain (`write`), fetching (`readwrite`) and comparing (`compwrite`).
    struct fi_ops_atomic {
        fn write(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn writev(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn writemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic, flags: u64) -> isize;
        fn inject(ep: *mut fid_ep, buf: *const c_void, count: usize,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op) -> isize;

        fn readwrite(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn readwritev(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
            result: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn readwritemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic,
            result: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
            flags: u64) -> isize;

        fn compwrite(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            compare: *const c_void, compare_desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn compwritev(ep: *mut fid_ep, iov: *const fi_ioc, desc: *mut *mut c_void, count: usize,
            compare: *const fi_ioc, compare_desc: *mut *mut c_void, compare_count: usize,
            result: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
            peer: fi_addr_t, addr: u64, key: u64, datatype: fi_datatype, op: fi_op,
            context: *mut c_void) -> isize;
        fn compwritemsg(ep: *mut fid_ep, msg: *const fi_msg_atomic,
            compare: *const fi_ioc, compare_desc: *mut *mut c_void, compare_count: usize,
            result: *mut fi_ioc, result_desc: *mut *mut c_void, result_count: usize,
            flags: u64) -> isize;

        fn writevalid(ep: *mut fid_ep, datatype: fi_datatype, op: fi_op,
            count: *mut usize) -> c_int;
        fn readwritevalid(ep: *mut fid_ep, datatype: fi_datatype, op: fi_op,
            count: *mut usize) -> c_int;
        fn compwritevalid(ep: *mut fid_ep, datatype: fi_datatype, op: fi_op,
            count: *mut usize) -> c_int;
    }

    /// Collective operations.
    struct fi_ops_collective {
        fn barrier(ep: *mut fid_ep, group: fi_addr_t, context: *mut c_void) -> isize;
        fn broadcast(ep: *mut fid_ep, buf: *mut c_void, count: usize, desc: *mut c_void,
            group: fi_addr_t, root: fi_addr_t, datatype: fi_datatype, flags: u64,
            context: *mut c_void) -> isize;
        fn alltoall(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t,
            datatype: fi_datatype, flags: u64, context: *mut c_void) -> isize;
        fn allreduce(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t,
            datatype: fi_datatype, op: fi_op, flags: u64, context: *mut c_void) -> isize;
        fn allgather(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t,
            datatype: fi_datatype, flags: u64, context: *mut c_void) -> isize;
        fn reduce_scatter(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t,
            datatype: fi_datatype, op: fi_op, flags: u64, context: *mut c_void) -> isize;
        fn reduce(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, root: fi_addr_t,
            datatype: fi_datatype, op: fi_op, flags: u64, context: *mut c_void) -> isize;
        fn scatter(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, root: fi_addr_t,
            datatype: fi_datatype, flags: u64, context: *mut c_void) -> isize;
        fn gather(ep: *mut fid_ep, buf: *const c_void, count: usize, desc: *mut c_void,
            result: *mut c_void, result_desc: *mut c_void, group: fi_addr_t, root: fi_addr_t,
            datatype: fi_datatype, flags: u64, context: *mut c_void) -> isize;
        fn msg(ep: *mut fid_ep, msg: *const fi_msg_collective, result: *mut fi_ioc,
            result_desc: *mut *mut c_void, result_count: usize, flags: u64) -> isize;
        fn barrier2(ep: *mut fid_ep, group: fi_addr_t, flags: u64, context: *mut c_void) -> isize;
    }
}
