//! Each hint, attribute and option is honoured or refused (`fi_getinfo(3)`, `fi_endpoint(3)`).

use std::ptr::{dangling_mut, null_mut};

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(a_side_narrows_only_itself).weft_only().ranks(1),
    case!(answers_cover_the_hints).weft_only().ranks(1),
    case!(unmet_hints_are_refused).weft_only().ranks(1),
    case!(overridden_addresses_are_not_read).weft_only().ranks(1),
    case!(opening_checks_again).weft_only().ranks(1),
    // The variable only keeps other cases, and what they open, out of the process.
    case!(open_objects_are_referred_to)
        .weft_only()
        .ranks(1)
        .environment(|_| vec![("FI_WEFT_STATS", "no")]),
    case!(a_named_domain_shapes_the_answer).weft_only().ranks(1),
    case!(an_answer_outlives_its_objects).weft_only().ranks(1),
    case!(newer_versions_are_served).weft_only().ranks(1),
    case!(options_are_kept).weft_only().ranks(1),
    case!(lowered_sizes_are_enforced).weft_only(),
    case!(valid_counts_follow_the_lowered_size).weft_only().ranks(1),
    case!(traffic_class_marks_the_sockets).weft_only().network().one_host(),
    case!(flags_of_operations).weft_only(),
    case!(destination_may_be_longer).weft_only().any_memory(),
];

type Change = fn(&mut Hints);

fn ask(rank: Rank, caps: u64, change: impl FnOnce(&mut Hints)) -> Result<Info> {
    Setup::new(caps).hint(change).info(rank)
}

fn a_side_narrows_only_itself(rank: Rank) {
    let info = ask(rank, FI_MSG | FI_RMA, |hints| hints.tx.caps = FI_MSG | FI_SEND).unwrap();
    let sides = FI_SEND | FI_RECV | FI_RMA | FI_WRITE | FI_REMOTE_WRITE;
    assert_eq!(info.caps & sides, sides);
    assert_eq!(info.tx().caps & sides, FI_SEND);
    assert_eq!(info.rx().caps & sides, FI_RECV | FI_RMA | FI_REMOTE_WRITE);
}

fn answers_cover_the_hints(rank: Rank) {
    let protocol = ask(rank, FI_RMA, |_| {}).unwrap().ep().protocol;
    assert!(protocol >> 31 == 1, "{protocol:#x} is not a provider's own protocol");
    let info = ask(rank, FI_RMA, |hints| {
        (hints.ep.protocol, hints.addr_format) = (protocol, FI_SOCKADDR_IP);
        (hints.ep.max_order_raw_size, hints.ep.max_order_waw_size) = (usize::MAX, usize::MAX);
        (hints.tx.tclass, hints.domain.tclass) = (FI_TC_LOW_LATENCY, FI_TC_DSCP | 10);
        hints.rx.op_flags = FI_TRANSMIT_COMPLETE;
    });
    let info = info.unwrap();
    assert_eq!((info.ep().protocol, info.addr_format), (protocol, FI_SOCKADDR_IP));
    assert_eq!(
        (info.ep().max_order_raw_size, info.ep().max_order_waw_size),
        (usize::MAX, usize::MAX)
    );
    assert_eq!((info.tx().tclass, info.domain().tclass), (FI_TC_LOW_LATENCY, FI_TC_DSCP | 10));
}

fn unmet_hints_are_refused(rank: Rank) {
    let mut changes: Vec<(&str, Change)> = vec![
        ("protocol_version", |hints| hints.ep.protocol_version = 99),
        ("prov_version", |hints| hints.fabric.prov_version = FI_VERSION(999, 0)),
        ("resource_mgmt", |hints| hints.domain.resource_mgmt = 9),
        ("max_err_data", |hints| hints.domain.max_err_data = MIB),
        ("tclass", |hints| hints.tx.tclass = 7),
        ("flags", |hints| hints.flags = FI_TRIGGER),
        ("service", |hints| hints.service = Some(c"70000".into())),
    ];
    if rank.provider().api_version() >= FI_VERSION(2, 0) {
        changes.push(("max_group_id", |hints| hints.domain.max_group_id = 1));
        changes.push(("max_ep_auth_key", |hints| hints.domain.max_ep_auth_key = 2));
    }
    for (field, change) in changes {
        assert_eq!(code(ask(rank, FI_MSG, change)), FI_ENODATA, "{field}");
    }
    let mixed = Setup { mr_mode: Some(FI_MR_BASIC | FI_MR_LOCAL), ..Setup::new(FI_RMA) };
    assert_eq!(code(mixed.info(rank)), FI_ENODATA);
}

/// A node and a service take the place of one of the addresses in the hints.
fn overridden_addresses_are_not_read(rank: Rank) {
    for flags in each([FI_SOURCE, 0]) {
        let named = |hints: &mut Hints| {
            (hints.node, hints.service) = (Some(c"127.0.0.1".into()), Some(c"4000".into()));
            let overridden = if flags == 0 { &mut hints.dest_addr } else { &mut hints.src_addr };
            (*overridden, hints.flags) = (Some(vec![0xee; 5]), flags);
        };
        ask(rank, FI_MSG, named).unwrap();
    }
}

fn opening_checks_again(rank: Rank) {
    let node = rank.open(FI_MSG);
    let changes: [fn(&mut fi_info, &mut fi_tx_attr); 4] = [
        |info, _| info.caps |= FI_MULTICAST,
        |_, tx| tx.inject_size = MIB,
        |_, tx| tx.msg_order |= FI_ORDER_WAS,
        |_, tx| tx.op_flags = FI_COMMIT_COMPLETE,
    ];
    let open = |change| code(node.domain.queueless_endpoint(&node.av, &node.cq, &node.cq, change));
    for change in changes {
        assert_eq!(open(change), FI_ENOSYS);
        assert_eq!(code(node.fabric.changed_domain(&node.info, change)), FI_ENOSYS);
    }
    assert_eq!(open(|info, _| info.addr_format = FI_SOCKADDR_IN), FI_EINVAL);
}

fn open_objects_are_referred_to(rank: Rank) {
    let instances = |change: Change| ask(rank, FI_MSG, change).unwrap().instances();
    let (first, second) = (rank.open(FI_MSG), rank.open(FI_MSG));
    assert_eq!(instances(|_| {}), (first.fabric.as_ptr(), first.domain.as_ptr()));
    drop(first);
    assert_eq!(instances(|_| {}), (second.fabric.as_ptr(), second.domain.as_ptr()));
    let automatic = instances(|hints| hints.domain.data_progress = FI_PROGRESS_AUTO);
    assert_eq!(automatic, (second.fabric.as_ptr(), null_mut()), "a domain that does not suit");
    drop(second);
    assert_eq!(instances(|_| {}), (null_mut(), null_mut()));
}

/// Open MPI's two components share a domain, though they offer different modes.
fn a_named_domain_shapes_the_answer(rank: Rank) {
    let offering = |mr_mode| Setup { mr_mode: Some(mr_mode), ..Setup::new(FI_RMA) };
    let (plain, keyed) = (rank.open(offering(0)), rank.open(offering(FI_MR_PROV_KEY)));
    let naming = |node: &Node, mr_mode| {
        offering(mr_mode).hint(|hints| hints.domain.domain = node.domain.as_ptr()).info(rank)
    };
    let info = naming(&plain, FI_MR_PROV_KEY).unwrap();
    assert_eq!(info.instances(), (plain.fabric.as_ptr(), plain.domain.as_ptr()));
    assert_eq!(info.domain().mr_mode, 0);
    assert_eq!(code(naming(&keyed, 0)), FI_ENODATA);
    let elsewhere = |hints: &mut Hints| {
        (hints.fabric.fabric, hints.domain.domain) = (keyed.fabric.as_ptr(), plain.domain.as_ptr());
    };
    assert_eq!(code(ask(rank, FI_RMA, elsewhere)), FI_ENODATA);
}

/// No object is at these addresses, as after `fi_close`. Without Weft's names they are foreign.
fn an_answer_outlives_its_objects(rank: Rank) {
    let pointing = |hints: &mut Hints| {
        (hints.fabric.fabric, hints.domain.domain) = (dangling_mut(), dangling_mut());
    };
    assert_eq!(code(ask(rank, FI_MSG, pointing)), FI_ENODATA);
    let names = ask(rank, FI_MSG, |_| {}).unwrap().names();
    let again = ask(rank, FI_MSG, |hints| {
        pointing(hints);
        [hints.fabric_name, hints.domain_name] = names;
    });
    let (fabric, domain) = again.unwrap().instances();
    assert!(fabric != dangling_mut() && domain != dangling_mut());
}

/// libfabric passes over a provider whose version is below the one that a program asks for.
fn newer_versions_are_served(rank: Rank) {
    let version = FI_VERSION(FI_MAJOR_VERSION + 1, 1);
    assert!(weft_plugin::provider(&rank.job().provider).unwrap().fi_version >= version);
    let provider = Provider::load(&rank.job().provider, true).unwrap();
    let hints = Hints { version: Some(version), ..Hints::new(FI_RMA) };
    let info = &provider.getinfo(&hints).unwrap()[0];
    let domain = Fabric::open(info).unwrap().domain(info).unwrap();
    domain.register(&domain.buffer(Memory::HOST, 8).unwrap(), FI_REMOTE_READ).unwrap();
}

fn options_are_kept(rank: Rank) {
    let (size, p2p) = (100usize.to_ne_bytes(), FI_HMEM_P2P_DISABLED.to_ne_bytes());
    let node = rank.open(FI_MSG).sibling(|ep| {
        ep.set_option(FI_OPT_MAX_MSG_SIZE, &size).unwrap();
        ep.set_option(FI_OPT_FI_HMEM_P2P, &p2p).unwrap();
        assert_eq!(
            code(ep.set_option(FI_OPT_FI_HMEM_P2P, &FI_HMEM_P2P_REQUIRED.to_ne_bytes())),
            FI_EOPNOTSUPP
        );
    });
    assert_eq!(node.ep.size_option(FI_OPT_MAX_MSG_SIZE), Ok(100));
    assert_eq!(node.ep.size_option(FI_OPT_MAX_TAGGED_SIZE), Ok(node.info.ep().max_msg_size));
    assert_eq!(node.ep.option(FI_OPT_FI_HMEM_P2P, 4).unwrap(), p2p);
}

/// Each kind of operation has limits of its own, so that a check of the wrong one shows.
fn lowered_sizes_are_enforced(rank: Rank) {
    let limits = [
        (FI_OPT_MAX_MSG_SIZE, FI_OPT_INJECT_MSG_SIZE, 64usize),
        (FI_OPT_MAX_TAGGED_SIZE, FI_OPT_INJECT_TAGGED_SIZE, 128),
        (FI_OPT_MAX_RMA_SIZE, FI_OPT_INJECT_RMA_SIZE, 192),
        (FI_OPT_MAX_ATOMIC_SIZE, FI_OPT_INJECT_ATOMIC_SIZE, 256),
    ];
    let node = rank.adopt(rank.open(MESSAGES | FI_RMA | FI_ATOMIC).sibling(|ep| {
        for (any, inject, limit) in limits {
            ep.set_option(any, &limit.to_ne_bytes()).unwrap();
            ep.set_option(inject, &(limit / 2).to_ne_bytes()).unwrap();
        }
    }));
    node.exchange_addresses();
    let target = node.expose(node.buffer(512));
    let local = |len| node.filled(len, 1);
    let window = |len| target.remote.slice(0, len);
    let update = |op, len| atomic(op, FI_UINT64, &local(len), window(len));
    type OfLength<'a> = &'a dyn Fn(usize) -> Transfer;
    let kinds: [(usize, bool, OfLength); 7] = [
        (64, true, &|len| send(&local(len))),
        (128, true, &|len| send(&local(len)).tag(1)),
        (192, true, &|len| write(&local(len), window(len))),
        (192, false, &|len| read(&local(len), window(len))),
        (256, true, &|len| update(FI_SUM, len)),
        (256, false, &|len| update(FI_SUM, len).fetch(&local(len))),
        (256, false, &|len| update(FI_CSWAP, len).fetch(&local(len)).compare(&local(len))),
    ];
    for (limit, has_inject, make) in kinds {
        for form in each([Form::Plain, Form::Vector, Form::Msg]) {
            assert_eq!(code(node.try_post(make(limit + 8).form(form))), FI_EMSGSIZE);
            node.run(make(limit).form(form));
        }
        if has_inject {
            let too_long = make(limit / 2 + 8);
            assert_eq!(code(node.try_post(too_long.clone().form(Form::Inject))), FI_EMSGSIZE);
            assert_eq!(code(node.try_post(too_long.flags(FI_INJECT))), FI_EMSGSIZE);
            node.post(make(limit / 2).form(Form::Inject));
            node.run(make(limit / 2).flags(FI_INJECT));
        }
    }
    // What counts is the size of the read, not that of its destination.
    node.run(read(&local(512), window(192)).form(Form::Msg));
    rank.barrier();
}

fn valid_counts_follow_the_lowered_size(rank: Rank) {
    let lower = 12usize.to_ne_bytes();
    let node =
        rank.open(FI_ATOMIC).sibling(|ep| ep.set_option(FI_OPT_MAX_ATOMIC_SIZE, &lower).unwrap());
    let node = rank.adopt(node);
    let families = [(Family::Plain, FI_SUM), (Family::Fetch, FI_SUM), (Family::Compare, FI_CSWAP)];
    for (family, op) in families {
        assert_eq!(node.ep.atomic_valid(family, FI_UINT32, op), Ok(3));
        assert_eq!(node.ep.atomic_valid(family, FI_UINT64, op), Ok(1));
        assert_eq!(code(node.ep.atomic_valid(family, FI_DOUBLE_COMPLEX, op)), FI_EOPNOTSUPP);
    }
}

/// One rank connects and has its domain's class. The other accepts, and has a class of its own.
fn traffic_class_marks_the_sockets(rank: Rank) {
    let setup = Setup::new(FI_TAGGED).hint(|hints| {
        hints.domain.tclass = FI_TC_DSCP | 21;
        hints.tx.tclass = if rank.is(0) { FI_TC_UNSPEC } else { FI_TC_LOW_LATENCY };
    });
    let node = join_without_shared_memory(rank, setup);
    super::gpu::pass(&node, 8, 1);
    let dscp = if rank.is(0) { 21 } else { 18 };
    let marked = crate::os::socket_dscps().into_iter().filter(|&found| found == dscp).count();
    // Without a card, EFA has a datagram socket beside the connection.
    assert_eq!(marked, if rank.job().provider == "weft_efa" && !is_on_card(&node) { 2 } else { 1 });
    rank.barrier();
}

fn flags_of_operations(rank: Rank) {
    let node = rank.join(FI_TAGGED | FI_RMA | FI_ATOMIC);
    let (target, word) = (node.expose(node.buffer(8)), node.filled(8, 1));
    let sum = atomic(FI_SUM, FI_UINT64, &word, target.remote);
    for (transfer, flags) in [
        (sum.clone(), FI_TAGGED),
        (sum.fetch(&node.buffer(8)), FI_TAGGED),
        (write(&word, target.remote), FI_TAGGED),
        (read(&word, target.remote), FI_REMOTE_CQ_DATA),
        (send(&word).tag(1), FI_PEEK),
        (send(&word).tag(1), FI_PEER_TRANSFER),
        (send(&word).tag(1), 1 << 7),
        (recv(&word).tag(1), FI_AUTH_KEY),
    ] {
        assert_eq!(code(node.try_post(transfer.flags(flags))), FI_ENOSYS, "{flags:#x}");
    }
    flush(&node);
    target.buffer.check_untouched();
}

fn destination_may_be_longer(rank: Rank) {
    let node = rank.join(FI_RMA);
    for size in each([8, 100_003]) {
        let (target, back) = (node.expose(node.buffer(3 * size)), node.buffer(size));
        let [first, second, third] =
            [(0, 4), (4, size), (size + 4, 8)].map(|(at, len)| target.remote.slice(at, len));
        node.run(write(&node.filled(size, 1), first).and(second).and(third));
        node.run(read(&back, target.remote).form(Form::Msg));
        back.check(1);
        let roomy = node.scattered(size + 9, 2);
        node.run(read(&roomy, target.remote.slice(0, size)).form(Form::Msg));
        roomy.check_bytes(&pattern(1, size));
        assert_eq!(code(node.try_post(write(&back, first).form(Form::Msg))), FI_EINVAL);
        rank.barrier();
        target.buffer.check_bytes(&pattern(1, size));
    }
}
