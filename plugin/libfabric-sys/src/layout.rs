//! Has the C compiler check every size, offset and constant against libfabric's headers.
//!
//! `CC` names the compiler, and `CPATH` selects headers other than the system's.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::*;

pub(crate) struct Struct {
    pub name: &'static str,
    pub size: usize,
    /// The name, offset and size of each.
    pub fields: &'static [(&'static str, usize, usize)],
}

const HEADERS: &str = "fabric fi_atomic fi_cm fi_collective fi_domain fi_endpoint fi_eq fi_errno \
    fi_rma fi_tagged fi_trigger providers/fi_log providers/fi_prov";

/// What 1.17 lacks or numbers differently. Only headers of 2.6 or later are asked about these.
const NEWER: &str = "FI_RESCAN FI_FIREWALL_ADDR FI_TAGGED_DIRECTED_RECV FI_TAGGED_MULTI_RECV \
    FI_EXACT_DIRECTED_RECV FI_AUTH_KEY FI_AV_AUTH_KEY FI_SOCKADDR_IP FI_PROTO_XNET FI_TAG_BITS \
    FI_PROGRESS_CONTROL_UNIFIED \
    FI_TAG_MPI FI_TAG_CCL FI_TAG_MAX_FORMAT FI_MR_DMABUF FI_MR_SINGLE_USE FI_FLOAT16 FI_BFLOAT16 \
    FI_FLOAT8_E4M3 FI_FLOAT8_E5M2 FI_DIFF FI_CNTR_EVENTS_BYTES FI_OPT_CUDA_API_PERMITTED \
    FI_OPT_SHARED_MEMORY_PERMITTED FI_OPT_MAX_MSG_SIZE FI_OPT_MAX_TAGGED_SIZE FI_OPT_MAX_RMA_SIZE \
    FI_OPT_MAX_ATOMIC_SIZE FI_OPT_INJECT_MSG_SIZE FI_OPT_INJECT_TAGGED_SIZE FI_OPT_INJECT_RMA_SIZE \
    FI_OPT_INJECT_ATOMIC_SIZE FI_OPT_FIREWALL_ADDR FI_EPROTO FI_ENOMR FI_EFIREWALLADDR \
    fi_domain_attr.max_ep_auth_key fi_domain_attr.max_group_id fi_domain_attr.max_cntr_value \
    fi_domain_attr.max_err_cntr_value fi_mr_attr.hmem_data fi_mr_attr.page_size fi_mr_attr.base_mr \
    fi_mr_attr.sub_mr_cnt fi_mr_dmabuf fi_mr_modify.attr fi_cq_err_entry.src_addr \
    fi_ops_av.insert_auth_key fi_ops_av.lookup_auth_key fi_ops_av.set_user_id";

fn is_newer(name: &str) -> bool {
    NEWER.split(' ').any(|newer| newer == name)
}

fn assertion(newer: bool, claim: String) -> String {
    let check = format!("_Static_assert({claim}, \"{claim}\");");
    if newer { format!("#if CURRENT\n{check}\n#endif\n") } else { format!("{check}\n") }
}

fn struct_assertions(Struct { name, size, fields }: &Struct) -> String {
    let mut source = String::new();
    let mut grew = false;
    for (field, offset, size) in *fields {
        let field = field.trim_end_matches('_');
        let newer = is_newer(name) || is_newer(&format!("{name}.{field}"));
        grew |= newer;
        source += &assertion(newer, format!("offsetof(struct {name}, {field}) == {offset}"));
        source += &assertion(newer, format!("sizeof(((struct {name} *) 0)->{field}) == {size}"));
    }
    source + &assertion(grew, format!("sizeof(struct {name}) == {size}"))
}

#[test]
fn declarations_agree_with_the_headers() {
    let constants = [
        atomic::CONSTANTS,
        domain::CONSTANTS,
        endpoint::CONSTANTS,
        eq::CONSTANTS,
        errno::CONSTANTS,
        fabric::CONSTANTS,
        log::CONSTANTS,
        trigger::CONSTANTS,
    ];
    #[rustfmt::skip]
    let structs = [
        atomic::STRUCTS, cm::STRUCTS, collective::STRUCTS, domain::STRUCTS, domain::TABLES,
        endpoint::STRUCTS, eq::STRUCTS, eq::TABLES, fabric::STRUCTS, fabric::TABLES,
        objects::STRUCTS, objects::TABLES, prov::STRUCTS, rma::STRUCTS, tagged::STRUCTS, trigger::STRUCTS,
    ];

    let mut source: String =
        HEADERS.split(' ').map(|name| format!("#include <rdma/{name}.h>\n")).collect();
    source +=
        "#define CURRENT (FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION) >= FI_VERSION(2, 6))\n";
    for (name, value) in
        constants.concat().into_iter().filter(|(name, _)| !name.ends_with("_VERSION"))
    {
        source += &assertion(is_newer(name), format!("(uint64_t) ({name}) == {value}ULL"));
    }
    source.extend(structs.into_iter().flatten().map(struct_assertions));

    let mut compiler = Command::new(std::env::var("CC").unwrap_or("cc".into()))
        .args(["-fsyntax-only", "-w", "-xc", "-"])
        .stdin(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    assert!(
        compiler.wait().unwrap().success(),
        "a declaration is wrong, or libfabric-dev is missing"
    );
}
