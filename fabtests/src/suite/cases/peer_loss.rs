//! Peers that are killed, stopped, restarted or cut off.

use std::time::Duration;

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(killed_while_idle).weft_only().ranks(3),
    case!(killed_with_work_pending).weft_only(),
    case!(killed_mid_stream).weft_only(),
    case!(killed_before_first_contact).weft_only(),
    case!(death_wakes_a_sleeper).weft_only().ranks(3),
    case!(nobody_at_a_host_and_port).weft_only().one_host().ranks(1),
    case!(stopped_is_not_dead).weft_only().ranks(3).environment(|_| vec![("FI_WEFT_TIMEOUT", "1")]),
    case!(restart_at_one_address).weft_only().one_host(),
    case!(cut_link)
        .weft_only()
        .network()
        .one_host()
        .environment(|_| vec![("FI_WEFT_TIMEOUT", "3")]),
];

const DIED: &str = "died";

/// Rank 1 dies. What it had sent in full is still there, and rank 2 notices nothing.
fn killed_while_idle(rank: Rank) {
    let node = rank.join(EVERYTHING);
    let victim = addresses(&node)[1];
    if rank.is(1) {
        let to_first =
            |len, tag| node.post(send(&node.filled(len, tag)).tag(tag).peer(node.peer(0)));
        for (len, tag) in [(1000, 1), (8 * MIB, 2), (8 * MIB, 3)] {
            to_first(len, tag);
        }
        send_delivered(&node, node.peer(0), 4);
    }
    rank.barrier();
    if rank.is(2) {
        rank.tell(0, ());
        rank.hear::<()>(0);
        node.run(send(&node.filled(8, 3)).tag(3).peer(node.peer(0)));
    }
    if !rank.is(0) {
        return;
    }
    // Until then rank 2 may still need rank 1 for the barrier.
    rank.hear::<()>(2);
    let claimed = node.post(peek(2).flags(FI_CLAIM));
    node.wait(&claimed);
    let (directed, untouched) = node.expect(8, |recv| recv.tag(5).peer(node.peer(1)));
    let wildcard = node.expect(8, |recv| recv.tag(6));
    rank.act(Action::Kill, 1);
    assert_peer_error(&within(PROMPTLY, || node.outcome(&directed)), victim, DIED);
    untouched.check_untouched();

    let late =
        [claim(&claimed, &node.buffer(8 * MIB)), recv(&untouched).tag(5), send(&untouched).tag(5)];
    for transfer in late {
        assert_peer_error(&node.outcome(&node.post(transfer.peer(node.peer(1)))), victim, DIED);
    }
    let injected = node.try_post(send(&untouched).tag(5).form(Form::Inject));
    assert_eq!(code(injected), FI_ECONNRESET);
    node.arrives(&node.expect(1000, |recv| recv.tag(1).peer(node.peer(1))), 1);

    // The message with this tag that can never arrive in full must not fail a wildcard receive.
    let from_survivor = node.expect(8, |recv| recv.tag(3));
    rank.tell(2, ());
    assert_eq!(node.arrives(&from_survivor, 3).source, node.peer(2));
    send_delivered(&node, node.peer(0), 6);
    node.arrives(&wildcard, 6);
}

/// Operations of every kind, in the transport and queued behind it.
fn killed_with_work_pending(rank: Rank) {
    let node = rank.join(EVERYTHING);
    let (victim, exposed) = (addresses(&node)[1], node.expose(node.buffer(4 * MIB)));
    node.trade(8, 1);
    rank.barrier();
    if rank.is(1) {
        return rank.hear(0);
    }
    rank.act(Action::Stop, 1);
    let (bytes, word) = (node.buffer(4 * MIB), node.buffer(8));
    let mut ops = Vec::new();
    for size in [8, 12 * KIB, 4 * MIB] {
        let (part, window) = (bytes.slice(0, size), exposed.remote.slice(0, size));
        ops.push(node.post(recv(&node.buffer(size)).tag(2).peer(node.peer(1))));
        ops.push(node.post(send(&part).tag(2).flags(FI_DELIVERY_COMPLETE)));
        ops.push(node.post(write(&part, window)));
        ops.push(node.post(read(&node.buffer(size), window)));
    }
    let sum = atomic(FI_SUM, FI_UINT64, &word, exposed.remote.slice(0, 8));
    ops.extend((0..2000).map(|_| node.post(sum.clone())));
    ops.push(node.post(send(&word).tag(2).flags(FI_FENCE)));
    node.poll_briefly();
    assert!(!ops.iter().any(Op::is_done), "a stopped peer answered");

    rank.act(Action::Kill, 1);
    within(PROMPTLY, || {
        ops.iter().for_each(|op| assert_peer_error(&node.outcome(op), victim, DIED))
    });
    node.poll_briefly();
}

/// Both sides send as fast as they can. Whatever is reported as received is right.
fn killed_mid_stream(rank: Rank) {
    const LIVES: usize = 4;
    let node = rank.adopt(rank.open(EVERYTHING));
    let sources = [100 * KIB, 3 * MIB, 1001].map(|size| node.filled(size, 1));
    let start_round = || {
        let from_peer = |recv: Transfer| recv.tag(1).peer(node.peer(rank.next()));
        sources
            .each_ref()
            .map(|source| (node.expect(source.len(), from_peer), node.post(send(source).tag(1))))
    };
    for life in each(0..LIVES) {
        node.exchange_addresses();
        if rank.is(1) {
            loop {
                for ((received, _), sent) in start_round() {
                    node.wait_all([&received, &sent]);
                }
            }
        }
        for round in 0..=life {
            let ops = start_round();
            if round == life {
                rank.act(Action::Kill, 1);
            }
            for ((received, buffer), sent) in ops {
                let [received, sent] =
                    within(PROMPTLY * 3, || [received, sent].map(|op| node.outcome(&op)));
                assert!(round == life || (received.err, sent.err) == (0, 0));
                if received.err == FI_SUCCESS {
                    buffer.check(1);
                }
            }
        }
        assert_ne!(within(PROMPTLY, || send_delivered(&node, node.peer(1), 2)).err, FI_SUCCESS);
        if life + 1 < LIVES {
            rank.act(Action::Restart, 1);
        }
    }
}

fn killed_before_first_contact(rank: Rank) {
    let nodes = [(); 3].map(|()| rank.join(EVERYTHING));
    let victims = nodes.each_ref().map(|node| addresses(node)[1]);
    if rank.is(1) {
        return rank.hear(0);
    }
    rank.act(Action::Kill, 1);
    let [sender, receiver, injector] = &nodes;
    let why = "nothing answers";
    assert_peer_error(
        &within(PROMPTLY, || send_delivered(sender, sender.peer(1), 1)),
        victims[0],
        why,
    );
    let (directed, _) = receiver.expect(8, |recv| recv.tag(1).peer(receiver.peer(1)));
    assert_peer_error(&within(PROMPTLY, || receiver.outcome(&directed)), victims[1], why);
    let inject = send(&injector.buffer(8)).tag(1).form(Form::Inject);
    assert_eq!(code(within(PROMPTLY, || injector.try_post(inject))), FI_EHOSTUNREACH);
}

/// Rank 0 has never sent to rank 1, and sleeps while rank 2 has that killed.
fn death_wakes_a_sleeper(rank: Rank) {
    let node = rank.join(Setup::new(EVERYTHING).waiting(FI_WAIT_UNSPEC));
    if rank.is(0) {
        let (directed, _) = node.expect(8, |recv| recv.tag(1).peer(node.peer(1)));
        rank.tell(2, ());
        assert_eq!(within(PROMPTLY * 2, || node.cq.sread(10_000)), Ok(1));
        assert_ne!(node.outcome(&directed).err, FI_SUCCESS);
    } else if rank.is(2) {
        rank.hear::<()>(0);
        std::thread::sleep(Duration::from_millis(50));
        rank.act(Action::Kill, 1);
    }
}

/// An inject has no completion to carry the error, and must not be refused for ever instead.
fn nobody_at_a_host_and_port(rank: Rank) {
    let (node, socket_addr) = (rank.open(EVERYTHING), free_address());
    let peer = insert(&node, Address::plain(socket_addr));
    let inject = send(&node.filled(8, 1)).tag(1).form(Form::Inject).peer(peer);
    assert_peer_error(
        &send_delivered(&node, peer, 1),
        Address::plain(socket_addr),
        "nothing answers",
    );
    for _ in each(0..2) {
        assert_eq!(code(node.try_post(inject.clone())), FI_EHOSTUNREACH);
    }
    let server = rank.adopt(rank.open(listening(FI_TAGGED, socket_addr.port())));
    node.post(inject);
    server.take(8, 1);
}

/// For longer than the timeout: rank 1 with its buffers full, and rank 2 before first contact.
fn stopped_is_not_dead(rank: Rank) {
    const COUNT: u64 = 40;
    let node = rank.join(EVERYTHING);
    if rank.is(0) {
        node.run(send(&node.filled(MIB, COUNT)).tag(COUNT));
    } else if rank.is(1) {
        node.take(MIB, COUNT);
    }
    rank.barrier();
    if !rank.is(0) {
        rank.hear::<()>(0);
        return (0..COUNT).for_each(|tag| drop(node.take(200 * KIB, tag)));
    }
    let mut ops = Vec::new();
    for other in rank.others() {
        rank.act(Action::Stop, other);
        let message = |tag| send(&node.filled(200 * KIB, tag)).tag(tag).peer(node.peer(other));
        ops.extend((0..COUNT).map(|tag| node.post(message(tag))));
    }
    node.poll_for(Duration::from_millis(2300));
    for other in rank.others() {
        rank.act(Action::Resume, other);
        rank.tell(other, ());
    }
    node.wait_all(&ops);
}

/// The old full address and the old key are refused. The host and port lead to the new process.
fn restart_at_one_address(rank: Rank) {
    if rank.is(1) {
        let setup = listening(EVERYTHING, rank.hear(0));
        let node = rank.adopt(rank.open(Setup { mr_mode: Some(FI_MR_PROV_KEY), ..setup }));
        let memory = node.buffer(8);
        let region = node.domain.register(&memory, FI_REMOTE_WRITE).unwrap();
        rank.tell(0, (node.ep.name(), region.window));
        node.take(8, 1);
        rank.hear::<()>(0);
        node.wait_error(&node.post(peek(2)), FI_ENOMSG);
        return memory.check_untouched();
    }
    let (node, latecomer, socket_addr) =
        (rank.open(EVERYTHING), rank.open(EVERYTHING), free_address());
    let introduce = || {
        rank.tell(1, socket_addr.port());
        let (name, window): (Vec<u8>, Window) = rank.hear(1);
        (Address::from_bytes(&name).unwrap(), window)
    };
    let (old, old_window) = introduce();
    let peer = insert(&node, Address::plain(socket_addr));
    assert_eq!(send_delivered(&node, peer, 1).err, FI_SUCCESS);
    let (directed, _) = node.expect(8, |recv| recv.tag(1).peer(peer));

    rank.act(Action::Restart, 1);
    let (new, _) = introduce();
    assert!(new != old && new.socket_addr() == old.socket_addr());
    assert_peer_error(&node.outcome(&directed), Address::plain(socket_addr), DIED);
    assert_peer_error(
        &send_delivered(&latecomer, insert(&latecomer, old), 2),
        old,
        "nothing answers",
    );
    assert_eq!(send_delivered(&node, peer, 1).err, FI_SUCCESS);
    node.wait_error(&node.post(write(&node.filled(8, 1), old_window).peer(peer)), FI_EACCES);
    rank.tell(1, ());
}

/// A short cut loses nothing. A long one fails a link that is idle, one that is busy, and one
/// that is still to be made.
fn cut_link(rank: Rank) {
    const TIMEOUT: Duration = Duration::from_secs(3);
    let network = spread_over_hosts(rank);
    let [idle, busy, fresh] = [(); 3].map(|()| rank.join(EVERYTHING));
    let far = [&idle, &busy, &fresh].map(|node| addresses(node)[rank.next()]);
    idle.trade(8, 1);
    busy.trade(8, 1);
    let at_the_switch = |change: fn(&os::Network, usize)| {
        rank.barrier();
        network.iter().for_each(|network| change(network, 1));
        rank.barrier();
    };

    at_the_switch(os::Network::cut);
    let sent = busy.give(MIB, 2);
    busy.poll_briefly();
    at_the_switch(os::Network::reconnect);
    busy.take(MIB, 2);
    busy.wait(&sent);

    at_the_switch(os::Network::cut);
    let ops = [
        idle.expect(8, |recv| recv.tag(3).peer(idle.peer(rank.next()))).0,
        busy.give(8 * MIB, 3),
        fresh.give(8, 3),
    ];
    within(TIMEOUT + PROMPTLY, || {
        rank.until("the links to fail", || {
            for node in [&idle, &busy, &fresh] {
                node.poll_for(Duration::from_millis(1));
            }
            ops.iter().all(Op::is_done).then_some(())
        })
    });
    for (op, peer) in ops.iter().zip(far) {
        assert_peer_error(&op.take().unwrap(), peer, "answer");
    }
    rank.barrier();
}
