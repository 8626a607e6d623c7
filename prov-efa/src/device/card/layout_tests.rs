//! Has the C compiler hold the declarations of `verbs` against rdma-core's headers. The layouts
//! differ between processors, so `CC` must compile for the one that this test runs on.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use super::verbs::*;

/// Conditions in C: each field lies where the header has the field of that name, or the one given.
macro_rules! offsets {
    ($($rust:ident = $c:ident { $($field:ident $(= $name:literal)?),* })*) => {
        [$($(format!(
            "offsetof(struct {}, {}) == {}",
            stringify!($c),
            [$($name,)? stringify!($field)][0],
            offset_of!($rust, $field),
        ),)*)*]
    };
}

#[test]
fn the_declarations_agree_with_the_headers() {
    let offsets = offsets! {
        Context = ibv_context { req_notify_cq = "ops.req_notify_cq", post_recv = "ops.post_recv", cmd_fd, async_fd }
        DeviceAttr = ibv_device_attr { vendor_part_id }
        PortAttr = ibv_port_attr { max_msg_sz }
        EfaAttr = efadv_device_attr { max_sq_wr, max_rq_wr, max_sq_sge, inline_buf_size, device_caps, max_rdma_size }
        Channel = ibv_comp_channel { fd }
        CqInit = ibv_cq_init_attr_ex { cqe, channel, wc_flags }
        Cq = ibv_cq_ex { status, wr_id, start_poll, next_poll, end_poll, read_vendor_err, read_byte_len, read_src_qp, read_slid }
        EfaCq = efadv_cq { read_sgid = "wc_read_sgid" }
        QpInit = ibv_qp_init_attr_ex { send_cq, recv_cq, cap, qp_type, sq_sig_all, comp_mask, pd, send_ops_flags }
        AhAttr = ibv_ah_attr { dgid = "grh.dgid", is_global, port_num }
        EfaAhAttr = efadv_ah_attr { ahn }
        QpAttr = ibv_qp_attr { qp_state, qkey, port_num, rnr_retry }
        Qp = ibv_qp_ex {
            qp_num = "qp_base.qp_num", wr_id, wr_flags, rdma_read = "wr_rdma_read", rdma_write = "wr_rdma_write",
            send = "wr_send", set_ud_addr = "wr_set_ud_addr", set_inline_data = "wr_set_inline_data",
            set_sge_list = "wr_set_sge_list", start = "wr_start", complete = "wr_complete"
        }
        Mr = ibv_mr { lkey, rkey }
        Sge = ibv_sge { address = "addr", len = "length", lkey }
        RecvWr = ibv_recv_wr { wr_id, next, sg_list, num_sge }
    };
    // The library fills these whole.
    let room = [
        format!("sizeof(struct ibv_device_attr) <= {}", size_of::<DeviceAttr>()),
        format!("sizeof(struct ibv_port_attr) <= {}", size_of::<PortAttr>()),
    ];
    let mut source = String::from("#include <stddef.h>\n#include <infiniband/efadv.h>\n");
    for condition in offsets.into_iter().chain(room) {
        source += &format!("_Static_assert({condition}, \"{condition}\");\n");
    }

    let mut compiler = Command::new(std::env::var("CC").unwrap_or("cc".into()))
        .args(["-fsyntax-only", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let is_right = compiler.wait().unwrap().success();
    assert!(is_right, "a declaration is wrong, or libibverbs-dev is missing");
}
