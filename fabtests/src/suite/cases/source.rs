//! How senders are named and told apart: unknown sources, user ids, addresses in text, and the
//! newer capabilities for tags (`fi_cq(3)`, `fi_av(3)`, `fi_getinfo(3)`).

use std::ffi::CStr;

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(a_stranger_is_named).ranks(1),
    case!(strangers_of_every_kind).weft_only().ranks(1),
    case!(user_id_on_insertion).ranks(1),
    case!(user_id_set_later).weft_only().ranks(1),
    case!(addresses_in_text).weft_only(),
    case!(only_tags_are_directed).weft_only().ranks(1),
    case!(tagged_multi_receive).weft_only(),
    case!(named_tag_formats).weft_only(),
];

/// Sends 8 bytes from `from` to its peer `to`, which is `node`, and returns their receive's outcome.
#[track_caller]
fn pass(from: &Node, to: fi_addr_t, node: &Node) -> Completion {
    spin(node);
    let (receive, buffer) = node.expect(8, |recv| recv);
    let sent = node
        .until("room", || (from.poll(), from.ep.post(&send(&from.filled(8, 1)).peer(to)).ok()).1);
    let completion = node.until("a message", || (from.poll(), receive.take()).1);
    from.wait(&sent);
    buffer.check(1);
    completion
}

/// The address in the error entry is enough to answer.
fn a_stranger_is_named(rank: Rank) {
    let formats =
        if rank.on_weft() { &[FI_FORMAT_UNSPEC, FI_SOCKADDR_IN, FI_ADDR_STR][..] } else { &[0] };
    for &format in each(formats) {
        let setup =
            Setup::new(FI_MSG | FI_SOURCE | FI_SOURCE_ERR).hint(|hints| hints.addr_format = format);
        let [server, client] = [(); 2].map(|()| rank.open(setup.clone()));
        let to_server = client.av.insert(&server.ep.name()).unwrap();
        let entries = [(); 3].map(|()| pass(&client, to_server, &server));
        assert!(
            entries.iter().all(|entry| (entry.err, entry.len) == (FI_EADDRNOTAVAIL, 8)),
            "{entries:?}"
        );
        let to_client = server.av.insert(&entries[0].err_data).unwrap();
        let known = pass(&client, to_server, &server);
        assert_eq!((known.err, known.source), (0, to_client));
        assert_eq!(pass(&server, to_client, &client).source, to_server);
        if rank.on_weft() {
            server.av.remove(to_client).unwrap();
            assert_eq!(pass(&client, to_server, &server).err, FI_EADDRNOTAVAIL);
        }
    }
}

/// The operation has succeeded, so it counts as a success.
fn strangers_of_every_kind(rank: Rank) {
    let caps = FI_TAGGED | FI_RMA | FI_SOURCE | FI_SOURCE_ERR;
    let (server, client) =
        (rank.open(Setup { counters: vec![FI_RECV], ..Setup::new(caps) }), rank.open(caps));
    let peer = client.av.insert(&server.ep.name()).unwrap();
    let run = |transfer: Transfer| {
        let op = client.post(transfer.peer(peer).flags(FI_DELIVERY_COMPLETE));
        assert_eq!(server.until("the client", || (client.poll(), op.take()).1).err, 0);
    };
    run(send(&client.filled(8, 1)).tag(1));
    let (unexpected, long) =
        (server.expect(8, |recv| recv.tag(1)), server.expect(MIB, |recv| recv.tag(2)));
    run(send(&client.filled(MIB, 2)).tag(2));
    for (tag, (op, buffer)) in [(1, unexpected), (2, long)] {
        assert_eq!(server.wait_error(&op, FI_EADDRNOTAVAIL).tag, tag);
        buffer.check(tag);
    }
    assert_eq!(server.counters[0].read(), (2, 0));

    let region = server.domain.register(&server.buffer(8), FI_REMOTE_WRITE).unwrap();
    run(write(&client.buffer(8), region.window).data(DATA));
    let written = server.wait_unsolicited();
    assert_eq!((written.err, written.data), (FI_EADDRNOTAVAIL, DATA));
}

fn user_id_on_insertion(rank: Rank) {
    let [server, client] = [(); 2].map(|()| rank.open(FI_MSG | FI_SOURCE | FI_AV_USER_ID));
    let to_server = client.av.insert(&server.ep.name()).unwrap();
    let to_client = server.av.insert_with_user_id(&client.ep.name(), 0xabcd).unwrap();
    assert_eq!(to_client, 0);
    each(0..3).for_each(|_| assert_eq!(pass(&client, to_server, &server).source, 0xabcd));
    assert_eq!(pass(&server, to_client, &client).source, to_server);
    server.av.remove(to_client).unwrap();
    server.av.insert(&client.ep.name()).unwrap();
    assert_eq!(pass(&client, to_server, &server).source, to_client);
}

/// A peer without an id is no stranger.
fn user_id_set_later(rank: Rank) {
    let [base, client] =
        [(); 2].map(|()| rank.open(FI_MSG | FI_SOURCE | FI_SOURCE_ERR | FI_AV_USER_ID));
    assert_ne!(base.info.domain().caps & FI_AV_USER_ID, 0);
    assert_eq!(code(base.av.set_user_id(0, 1)), FI_EINVAL);
    let av = base
        .domain
        .av_with(fi_av_attr { flags: FI_AV_USER_ID, ..Default::default() }, None)
        .unwrap();
    let server =
        base.around(base.domain.endpoint(&av, &base.cq, &base.cq, 0).unwrap(), &base.cq, &base.cq);
    server.ep.enable().unwrap();
    assert_eq!(code(av.insert_with_user_id(&client.ep.name(), 1)), FI_EBADFLAGS);
    let (to_client, to_server) =
        (av.insert(&client.ep.name()).unwrap(), client.av.insert(&server.ep.name()).unwrap());
    for user_id in each([FI_ADDR_NOTAVAIL, 7, 1 << 50]) {
        if user_id != FI_ADDR_NOTAVAIL {
            av.set_user_id(to_client, user_id).unwrap();
        }
        let completion = pass(&client, to_server, &server);
        assert_eq!((completion.err, completion.source), (0, user_id));
    }
    assert_eq!(code(av.set_user_id(5, 1)), FI_EINVAL);
}

fn addresses_in_text(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).hint(|hints| hints.addr_format = FI_ADDR_STR));
    node.trade(8, 1);
    let names = rank.exchange(node.ep.name());
    let names: Vec<_> = names.iter().map(|name| CStr::from_bytes_with_nul(name).unwrap()).collect();
    let av = node.domain.av(FI_AV_TABLE, None).unwrap();
    let peers = av.insert_strings(&[names[1], c"nonsense", c"", names[0]]).unwrap();
    assert_eq!(peers, [0, FI_ADDR_NOTAVAIL, FI_ADDR_NOTAVAIL, 1]);
    assert_eq!(av.lookup(1).unwrap(), names[0].to_bytes_with_nul());
}

fn only_tags_are_directed(rank: Rank) {
    for (caps, untagged_is_directed) in each([
        (FI_TAGGED_DIRECTED_RECV, false),
        (FI_TAGGED_DIRECTED_RECV | FI_EXACT_DIRECTED_RECV, false),
        (FI_EXACT_DIRECTED_RECV, true),
    ]) {
        let node = rank.open(MESSAGES | caps);
        let other = node.sibling(|_| {});
        let [own, elsewhere] = [&node, &other].map(|it| node.av.insert(&it.ep.name()).unwrap());
        for tag in each(TAGS) {
            let [first, second] =
                [elsewhere, own].map(|from| node.expect(8, |recv| recv.tag(tag).peer(from)));
            node.run(send(&node.filled(8, 1)).tag(tag).peer(own));
            node.arrives(if tag.is_some() || untagged_is_directed { &second } else { &first }, 1);
        }
    }
}

/// The flag is given with the call, or as the endpoint's default.
fn tagged_multi_receive(rank: Rank) {
    for default in each([0, FI_MULTI_RECV]) {
        let setup = Setup::new(FI_TAGGED | FI_TAGGED_MULTI_RECV);
        let node = rank.join(setup.hint(|hints| hints.rx.op_flags = default));
        spin(&node);
        let (buffer, form) = (node.buffer(200), if default == 0 { Form::Msg } else { Form::Plain });
        let multi = node.post(recv(&buffer).tag(0x10).ignore(1).flags(FI_MULTI_RECV).form(form));
        node.wait_all(&[0x10, 0x20, 0x11].map(|tag| node.give(100, tag)));
        for (offset, tag) in [(0, 0x10), (100, 0x11)] {
            let completion = node.wait(&multi);
            assert_eq!((completion.tag, completion.flags & FI_MULTI_RECV != 0), (tag, offset > 0));
            buffer.slice(offset, 100).check(tag);
        }
        node.take(100, 0x20);
    }
}

fn named_tag_formats(rank: Rank) {
    for format in each([FI_TAG_MPI, FI_TAG_CCL]) {
        let node = rank.join(Setup::new(FI_TAGGED).hint(|hints| hints.ep.mem_tag_format = format));
        assert_eq!(node.info.ep().mem_tag_format, format);
        node.trade(8, 3 << 32 | 0xffff_fff0);
    }
}
