//! Answering hints exactly (`fi_getinfo(3)`).

use super::prelude::*;
use crate::job::usage;

pub const CASES: &[Case] = &[
    case!(profile).weft_only().ranks(1),
    case!(first_answer_can_be_asked_for).ranks(1),
    case!(primary_capabilities_are_opt_in).ranks(1),
    case!(models_are_echoed).weft_only().ranks(1),
    case!(orderings_on_request).weft_only().ranks(1),
    case!(names_filter).ranks(1),
    case!(too_much_is_refused).ranks(1),
    case!(excluded_is_refused).weft_only().ranks(1),
    case!(without_attributes).weft_only().ranks(1),
    case!(old_api_versions).ranks(1),
    case!(asking_starts_nothing).weft_only().ranks(1),
];

const PRIMARY: u64 = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;

/// A hint, and what to call it if it goes wrong.
type Change = (&'static str, fn(&mut Hints));

fn ask(rank: Rank, caps: u64, change: impl FnOnce(&mut Hints)) -> Result<Info> {
    let mut hints = if rank.on_weft() { Hints::new(caps) } else { Hints::undemanding(caps) };
    change(&mut hints);
    rank.provider().getinfo(&hints).map(|mut answers| answers.remove(0))
}

#[track_caller]
fn assert_refused(rank: Rank, changes: &[Change]) {
    for &(what, change) in changes {
        assert_eq!(code(ask(rank, FI_MSG, change)), FI_ENODATA, "asking for {what}");
    }
}

fn profile(rank: Rank) {
    let info = ask(rank, 0, |_| {}).unwrap();
    let (tx, rx, ep, domain) = (info.tx(), info.rx(), info.ep(), info.domain());
    assert_eq!(info.caps & (PRIMARY | FI_HMEM), PRIMARY);
    assert_eq!((info.mode, tx.mode, rx.mode, domain.mr_mode), (0, 0, 0, 0));
    assert_eq!((tx.iov_limit, rx.iov_limit, tx.inject_size), (64, 64, 4096));
    assert_eq!(tx.rma_iov_limit, if rank.job().provider == "weft_efa" { 4 } else { 64 });
    assert_eq!((domain.cq_data_size, domain.mr_key_size, domain.max_ep_tx_ctx), (8, 8, 512));
    // MPICH would use whatever of these it found here.
    let optional = FI_NAMED_RX_CTX | FI_SHARED_AV | FI_TRIGGER | FI_SOURCE_ERR;
    assert_eq!(info.caps & optional, FI_NAMED_RX_CTX);
    assert_eq!(tx.msg_order & (FI_ORDER_SAS | ATOMIC_ORDER), FI_ORDER_SAS | ATOMIC_ORDER);
    assert!(ep.max_msg_size > 1 << 32 && ep.mem_tag_format.leading_zeros() == 0);
    assert!(info.names().iter().all(Option::is_some));
}

/// MPICH turns the first answer into its next hints.
fn first_answer_can_be_asked_for(rank: Rank) {
    let first = ask(rank, 0, |_| {}).unwrap();
    let again = ask(rank, first.caps, |hints| {
        (hints.tx, hints.rx, hints.ep) = (first.tx(), first.rx(), first.ep())
    })
    .unwrap();
    assert_eq!(again.caps & first.caps, first.caps);
}

fn primary_capabilities_are_opt_in(rank: Rank) {
    for caps in each([FI_MSG, FI_TAGGED, FI_RMA, FI_TAGGED | FI_DIRECTED_RECV]) {
        let granted = rank.supported(ask(rank, caps, |_| {})).caps;
        assert_eq!(granted & (PRIMARY | FI_DIRECTED_RECV | FI_HMEM), caps);
    }
    let directions = |caps| ask(rank, caps, |_| {}).unwrap().caps & (FI_SEND | FI_RECV);
    assert_eq!(
        [FI_MSG, FI_MSG | FI_SEND, FI_MSG | FI_RECV].map(directions),
        [FI_SEND | FI_RECV, FI_SEND, FI_RECV]
    );
}

fn models_are_echoed(rank: Rank) {
    let domain = |change: &dyn Fn(&mut fi_domain_attr)| {
        ask(rank, FI_MSG, |hints| change(&mut hints.domain)).unwrap().domain()
    };
    for threading in each([FI_THREAD_SAFE, FI_THREAD_DOMAIN, FI_THREAD_COMPLETION]) {
        assert_eq!(domain(&|attr| attr.threading = threading).threading, threading);
    }
    for progress in each([FI_PROGRESS_AUTO, FI_PROGRESS_MANUAL]) {
        assert_eq!(domain(&|attr| attr.data_progress = progress).data_progress, progress);
    }
    for av_type in each([FI_AV_MAP, FI_AV_TABLE]) {
        assert_eq!(domain(&|attr| attr.av_type = av_type).av_type, av_type);
    }
    assert_eq!(domain(&|attr| attr.resource_mgmt = FI_RM_ENABLED).resource_mgmt, FI_RM_ENABLED);

    let flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
    let info = ask(rank, FI_MSG, |hints| {
        (hints.tx.op_flags, hints.mode) = (flags, FI_CONTEXT | FI_CONTEXT2)
    })
    .unwrap();
    assert_eq!((info.tx().op_flags, info.mode), (flags, 0));
}

fn orderings_on_request(rank: Rank) {
    let rma = FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW;
    for order in each([
        FI_ORDER_RAR | FI_ORDER_RAW | FI_ORDER_WAR | FI_ORDER_WAW,
        rma,
        FI_ORDER_SAW | FI_ORDER_SAR,
    ]) {
        let info =
            ask(rank, PRIMARY, |hints| (hints.tx.msg_order, hints.rx.msg_order) = (order, order))
                .unwrap();
        assert_eq!((info.tx().msg_order & order, info.rx().msg_order & order), (order, order));
    }
}

fn names_filter(rank: Rank) {
    let names = ask(rank, FI_MSG, |_| {}).unwrap().names();
    let again = ask(rank, FI_MSG, |hints| [hints.fabric_name, hints.domain_name] = names.clone());
    assert_eq!(again.unwrap().names(), names);
    assert_refused(
        rank,
        &[
            ("another fabric", |hints| hints.fabric_name = Some(c"no such fabric".into())),
            ("another domain", |hints| hints.domain_name = Some(c"no such domain".into())),
        ],
    );
}

fn too_much_is_refused(rank: Rank) {
    assert_refused(
        rank,
        &[
            ("a huge inject", |hints| hints.tx.inject_size = 1 << 40),
            ("a huge send iovec", |hints| hints.tx.iov_limit = 1 << 20),
            ("a huge receive iovec", |hints| hints.rx.iov_limit = 1 << 20),
            ("64 bytes of completion data", |hints| hints.domain.cq_data_size = 64),
        ],
    );
}

fn excluded_is_refused(rank: Rank) {
    assert_refused(
        rank,
        &[
            ("FI_SOURCE_ERR alone", |hints| hints.caps |= FI_SOURCE_ERR),
            // The flag with which ofi_rxm and ofi_rxd look for something to build on.
            ("FI_EP_MSG for ofi_rxm", |hints| (hints.ep.type_, hints.flags) = (FI_EP_MSG, 1 << 59)),
            ("FI_EP_DGRAM for ofi_rxd", |hints| {
                (hints.ep.type_, hints.flags) = (FI_EP_DGRAM, 1 << 59)
            }),
            ("FI_COLLECTIVE", |hints| hints.caps |= FI_COLLECTIVE),
            ("FI_MULTICAST", |hints| hints.caps |= FI_MULTICAST),
            ("513 contexts", |hints| hints.ep.tx_ctx_cnt = 513),
            ("connected contexts", |hints| (hints.ep.type_, hints.ep.rx_ctx_cnt) = (FI_EP_MSG, 2)),
            ("InfiniBand addresses", |hints| hints.addr_format = FI_SOCKADDR_IB),
        ],
    );
}

/// Sandia OpenSHMEM leaves attribute pointers null.
fn without_attributes(rank: Rank) {
    assert_eq!(
        ask(rank, FI_RMA, |hints| hints.without_attributes = true).unwrap().ep().type_,
        FI_EP_RDM
    );
}

/// The versions that Open MPI 4.1 and 5.0 fall back on.
fn old_api_versions(rank: Rank) {
    for minor in each([5, 9]) {
        let node = rank
            .join(Setup::new(FI_TAGGED).hint(|hints| hints.version = Some(FI_VERSION(1, minor))));
        node.trade(8, 1);
        let (op, _) = node.expect(8, |recv| recv.tag(2));
        node.ep.cancel(&op).unwrap();
        let past_the_end = node.wait_error(&op, FI_ECANCELED).source;
        assert_eq!(past_the_end, UNWRITTEN, "fi_cq_readerr wrote a field that this version lacks");
    }
}

fn asking_starts_nothing(rank: Rank) {
    let threads = usage::threads();
    rank.provider();
    let descriptors = usage::descriptors();
    ask(rank, PRIMARY, |hints| hints.domain.data_progress = FI_PROGRESS_AUTO).unwrap();
    assert_eq!((usage::threads(), usage::descriptors()), (threads, descriptors));
}
