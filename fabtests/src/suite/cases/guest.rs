//! Running inside another program's process, and inside its container.

use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, thread};

use rustix::process::Resource;

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(forked_child_harms_nothing).weft_only(),
    case!(forked_child_hides_no_death).weft_only(),
    case!(fork_handlers_open_endpoints).weft_only().ranks(1),
    case!(sixteen_kibibytes_of_stack).weft_only(),
    case!(signals_are_left_alone).weft_only(),
    case!(interrupted_all_the_time).weft_only(),
    case!(cross_copy_denied_later).weft_only().one_host(),
    case!(membarrier_denied_later).weft_only(),
    case!(kernel_refuses_one_kind_of_send)
        .formerly("guest/kernel_refuses_a_send")
        .weft_only()
        .network(),
    case!(kernel_refuses_every_send)
        .weft_only()
        .network()
        .ranks(1)
        .environment(|_| vec![("FI_WEFT_TIMEOUT", "300ms")]),
    case!(dev_shm_is_full).weft_only().one_host(),
    case!(no_memory_to_share).weft_only().one_host(),
    case!(same_pid_in_two_namespaces).weft_only().one_host(),
    case!(nested_pid_namespace).weft_only().one_host(),
    case!(opening_without_descriptors).weft_only().ranks(1),
    case!(calling_without_descriptors).weft_only(),
    case!(answering_without_descriptors).weft_only(),
    case!(crowd_meets_few_descriptors).weft_only(),
    case!(bridge_is_passed_over).weft_only().network().ranks(1),
];

/// One child exits at once, one tries the parent's endpoint and closes it, and one opens its own.
fn forked_child_harms_nothing(rank: Rank) {
    let mut node = Some(rank.open(EVERYTHING));
    node.as_ref().inspect(|node| node.exchange_addresses()).inspect(|node| trade_few_sizes(node));
    let pending = node.as_ref().unwrap().give(4 * MIB, 2);
    assert_eq!(os::Child::fork(|| ()).wait(), Some(0));
    let closing_child = os::Child::fork(|| {
        let node = node.take().unwrap();
        let message = send(&node.buffer(8)).tag(1).peer(node.peer(rank.next()));
        assert_eq!(code(node.ep.post(&message)), FI_EOPBADSTATE);
    });
    assert_eq!(closing_child.wait(), Some(0));
    let independent = os::Child::fork(|| {
        let own = rank.open(FI_TAGGED);
        assert_eq!(send_delivered(&own, insert(&own, address_of(&own)), 1).err, FI_SUCCESS);
    });
    assert_eq!(independent.wait(), Some(0));

    let node = rank.adopt(node.unwrap());
    node.take(4 * MIB, 2);
    node.wait(&pending);
    trade_few_sizes(&node);
}

fn forked_child_hides_no_death(rank: Rank) {
    let node = rank.join(EVERYTHING);
    node.trade(8, 1);
    if rank.is(1) {
        os::Child::fork(|| {
            // It must not keep the output of the run open.
            rustix::stdio::dup2_stdout(std::io::stdin()).unwrap();
            rustix::stdio::dup2_stderr(std::io::stdin()).unwrap();
            thread::sleep(2 * PROMPTLY);
        });
    }
    rank.barrier();
    if rank.is(0) {
        let (directed, _) = node.expect(8, |recv| recv.tag(2).peer(node.peer(1)));
        within(PROMPTLY, || {
            rank.act(Action::Kill, 1);
            node.wait_error(&directed, FI_ECONNRESET)
        });
    }
}

/// The handler is registered before the provider's, so it runs between those.
fn fork_handlers_open_endpoints(rank: Rank) {
    static RANK: OnceLock<Rank> = OnceLock::new();
    extern "C" fn talk_to_self() {
        let own = RANK.get().unwrap().open(FI_TAGGED);
        assert_eq!(send_delivered(&own, insert(&own, address_of(&own)), 1).err, FI_SUCCESS);
    }
    RANK.get_or_init(|| rank);
    os::on_fork(talk_to_self);
    let node = rank.open(FI_TAGGED);
    let child = os::Child::fork(|| talk_to_self());
    assert_eq!(within(4 * PROMPTLY, || child.wait()), Some(0));
    assert_eq!(send_delivered(&node, insert(&node, address_of(&node)), 1).err, FI_SUCCESS);
}

/// Servers make their calls from user-level threads that have no more. The case's own frames count.
fn sixteen_kibibytes_of_stack(rank: Rank) {
    #[track_caller]
    fn measured<T>(work: impl FnOnce() -> T) -> T {
        let (value, depth) = os::stack_depth(work);
        assert!(depth <= 16 * KIB, "it took {depth} bytes");
        value
    }
    let first = rank.open(EVERYTHING);
    let node = measured(|| first.sibling(|_| ()));
    node.exchange_addresses();
    let exposed = node.expose(node.buffer(MIB + 5));
    for size in each(FEW_SIZES) {
        let (buffer, window) = (node.buffer(size), exposed.remote.slice(0, size));
        measured(|| node.trade(size, 1));
        measured(|| node.run(write(&buffer, window)));
        measured(|| node.run(read(&buffer, window)));
    }
    measured(|| node.trade(8, 1));
    let _unfinished = node.give(MIB, 2);
    rank.barrier_without_polling();
    measured(|| drop(node));
}

/// The signals in a line of a thread's `status`, but for those that the C library keeps.
fn signal_set(thread: &std::path::Path, line: &str) -> u64 {
    let status = fs::read_to_string(thread.join("status")).unwrap();
    let set = status.lines().find_map(|text| text.strip_prefix(line)).unwrap();
    u64::from_str_radix(set.trim(), 16).unwrap() & !(0b11 << 31)
}

/// No handler is installed, the provider's threads take no signal, and writing to a peer that has
/// gone raises no `SIGPIPE`, which would end any rank.
fn signals_are_left_alone(rank: Rank) {
    rank.provider();
    let sets = || {
        ["SigBlk:", "SigIgn:", "SigCgt:"].map(|line| signal_set("/proc/thread-self".as_ref(), line))
    };
    let before = sets();
    let node = rank.open(EVERYTHING);
    node.exchange_addresses();
    trade_few_sizes(&node);
    assert_eq!(sets(), before);
    for thread in fs::read_dir("/proc/self/task").unwrap().map(|entry| entry.unwrap().path()) {
        if fs::read_to_string(thread.join("comm")).is_ok_and(|name| name.starts_with("weft-")) {
            assert_ne!(signal_set(&thread, "SigBlk:") & 1 << (libc::SIGINT - 1), 0);
        }
    }
    rank.barrier();
    if rank.is(0) {
        let raw = node.ep.raw_transfer(&node.buffer(8), node.peer(1), 0);
        let refused = || ![0, -FI_EAGAIN as isize].contains(&raw.inject(1));
        rank.until("the peer to be missed", || refused().then_some(()));
    }
}

fn interrupted_all_the_time(rank: Rank) {
    os::interrupt_every(Duration::from_micros(150));
    let node = rank.join(Setup::new(EVERYTHING).waiting(FI_WAIT_UNSPEC));
    for size in each(sizes()) {
        let (sent, received) = (node.give(size, 1), node.expect(size, |recv| recv.tag(1)));
        while !received.0.is_done() {
            assert!(matches!(code(node.cq.sread(10_000)), FI_SUCCESS | FI_EAGAIN));
        }
        node.arrives(&received, 1);
        node.wait(&sent);
    }
    os::interrupt_every(Duration::ZERO);
}

/// First one side loses the right to use CMA and then the other, each with transfers under way.
fn cross_copy_denied_later(rank: Rank) {
    let node = rank.join(EVERYTHING);
    let exposed = node.expose(node.buffer(4 * MIB));
    node.trade(4 * MIB, 1);
    for denied in each([0, 1]) {
        let (sent, seed) = (node.give(8 * MIB, 2), denied as u64);
        flush(&node);
        let received = node.expect(8 * MIB, |recv| recv.tag(2));
        node.poll();
        if rank.is(denied) {
            let calls = [libc::SYS_process_vm_readv, libc::SYS_process_vm_writev];
            os::deny(&calls, libc::EPERM).unwrap_or_else(|why| rank.skip(why));
        }
        node.arrives(&received, 2);
        node.wait(&sent);
        trade_few_sizes(&node);
        let back = node.buffer(4 * MIB);
        node.run(write(&node.filled(4 * MIB, seed), exposed.remote));
        node.run(read(&back, exposed.remote));
        back.check(seed);
    }
    assert_eq!(statistic(&node, "fallback_double_copy") > 0, shares_memory(rank));
    rank.barrier();
}

fn membarrier_denied_later(rank: Rank) {
    let node = rank.join(EVERYTHING);
    os::deny(&[libc::SYS_membarrier], libc::EPERM).unwrap_or_else(|why| rank.skip(why));
    trade_few_sizes(&node);
    let sibling = rank.adopt(node.sibling(|_| ()));
    sibling.exchange_addresses();
    trade_few_sizes(&sibling);
}

/// Over TCP, long payloads take a call of their own. The link outlives its failure.
fn kernel_refuses_one_kind_of_send(rank: Rank) {
    let node = join_without_shared_memory(rank, EVERYTHING);
    node.trade(8, 1);
    if statistic(&node, "tcp_operations") == 0 {
        rank.skip("only TCP has two ways to send them");
    }
    os::deny(&[libc::SYS_sendmsg], libc::ENOBUFS).unwrap_or_else(|why| rank.skip(why));
    trade_few_sizes(&node);
}

/// The send fails in the end, and is not taken for one that has left.
fn kernel_refuses_every_send(rank: Rank) {
    if is_on_card(&rank.open(EVERYTHING)) {
        rank.skip("a card sends without the kernel");
    }
    let child = os::Child::fork(|| {
        let forbid = |ep: &Endpoint| ep.set_option(FI_OPT_SHARED_MEMORY_PERMITTED, &[0]).unwrap();
        let node = rank.open(EVERYTHING).sibling(forbid);
        let peer = insert(&node, address_of(&node));
        assert_eq!(send_delivered(&node, peer, 1).err, FI_SUCCESS);
        if os::deny(&[libc::SYS_sendmsg, libc::SYS_sendto], libc::ENOBUFS).is_ok() {
            let outcome = node.outcome(&node.post(send(&node.buffer(8)).tag(2).peer(peer)));
            // The rank cannot report any more.
            std::process::exit((outcome.err == FI_SUCCESS).into());
        }
    });
    assert_eq!(child.wait(), Some(0));
}

fn dev_shm_is_full(rank: Rank) {
    permitted(rank, os::fill_dev_shm());
    let node = rank.join(EVERYTHING);
    trade_few_sizes(&node);
    assert_eq!(statistic(&node, "shm_operations") > 0, shares_memory(rank));
    assert_eq!(fs::read_dir("/dev/shm").unwrap().count(), 1);
}

/// `ulimit -f` bounds unnamed memory too, and the kernel enforces it with a signal.
fn no_memory_to_share(rank: Rank) {
    let node = rank.join(EVERYTHING);
    let peer = addresses(&node)[rank.next()];
    assert!(os::limit(Resource::Fsize, 64 << 10));
    if rank.job().provider == "weft_shm" {
        assert_peer_error(&send_delivered(&node, node.peer(rank.next()), 1), peer, "memory");
    } else {
        trade_few_sizes(&node);
        assert_eq!(statistic(&node, "shm_operations"), 0);
    }
}

fn across_pid_namespaces(rank: Rank, enters: bool) {
    if enters {
        permitted(rank, os::enter_pid_namespace());
    }
    let node = rank.join(EVERYTHING);
    trade_few_sizes(&node);
    assert_eq!(statistic(&node, "shm_operations") > 0, shares_memory(rank));
    rank.barrier();
    if rank.is(0) {
        let (directed, _) = node.expect(8, |recv| recv.tag(2).peer(node.peer(1)));
        rank.act(Action::Kill, 1);
        within(PROMPTLY, || node.wait_error(&directed, FI_ECONNRESET));
    }
}

fn same_pid_in_two_namespaces(rank: Rank) {
    across_pid_namespaces(rank, true);
}

/// Rank 0 can see rank 1, but not the other way round.
fn nested_pid_namespace(rank: Rank) {
    across_pid_namespaces(rank, rank.is(1));
}

/// Opening fails at each of its steps in turn, and gives back all that it took.
fn opening_without_descriptors(rank: Rank) {
    let setup = Setup::new(EVERYTHING).waiting(FI_WAIT_FD);
    drop(rank.open(setup.clone()));
    let (before, mut hog) = ((usage::descriptors(), usage::threads()), os::exhaust_descriptors());
    let mut failures = 0;
    let node = loop {
        match Node::open(rank, &setup) {
            Ok(node) => break node,
            Err(error) => assert!(matches!(error.code, FI_EMFILE | FI_ENODATA), "{error}"),
        }
        failures += 1;
        hog.pop().expect("opening never succeeds");
    };
    drop(hog);
    assert_eq!(send_delivered(&node, insert(&node, address_of(&node)), 1).err, FI_SUCCESS);
    drop(node);
    assert!(failures > 3);
    rank.until("all to be given back", || {
        ((usage::descriptors(), usage::threads()) == before).then_some(())
    });
}

fn calling_without_descriptors(rank: Rank) {
    let node = rank.join(EVERYTHING);
    let peer = addresses(&node)[1];
    if rank.is(0) {
        let hog = os::exhaust_descriptors();
        assert_peer_error(&send_delivered(&node, node.peer(1), 1), peer, "descriptors");
        let inject = send(&node.buffer(8)).tag(1).form(Form::Inject);
        assert_eq!(code(node.try_post(inject)), FI_EMFILE);
        drop(hog);
    }
    rank.barrier();
    trade_few_sizes(&node);
}

/// The incoming connection waits, at no cost, and is accepted once there is a descriptor for it.
fn answering_without_descriptors(rank: Rank) {
    let node = rank.join(EVERYTHING);
    let hog = rank.is(0).then(os::exhaust_descriptors);
    rank.barrier();
    if rank.is(1) {
        let sent = node.post(send(&node.filled(8, 1)).tag(1).flags(FI_DELIVERY_COMPLETE));
        rank.barrier();
        node.wait(&sent);
        return;
    }
    rank.barrier_without_polling();
    let start = usage::cpu_time();
    thread::sleep(Duration::from_millis(300));
    let spent = usage::cpu_time() - start;
    assert!(spent < Duration::from_millis(30), "spun for {spent:?}");
    drop(hog);
    node.take(8, 1);
}

/// More clients come at once than there are descriptors, and each leaves when it has been served.
fn crowd_meets_few_descriptors(rank: Rank) {
    const CLIENTS: usize = 12;
    let node = rank.join(EVERYTHING);
    if rank.is(0) {
        let mut hog = os::exhaust_descriptors();
        hog.truncate(hog.len() - 4);
        rank.barrier();
        return (0..CLIENTS).for_each(|_| drop(node.take(8, 1)));
    }
    rank.barrier();
    rank.act(Action::Stop, 0);
    let message = send(&node.filled(8, 1)).tag(1).flags(FI_DELIVERY_COMPLETE).peer(node.peer(0));
    let call = |client: Node| (client.post(message.clone()), client);
    let mut clients: Vec<_> = (0..CLIENTS).map(|_| call(node.sibling(|_| ()))).collect();
    rank.act(Action::Resume, 0);
    node.until("every client to be served", || {
        clients.retain(|(op, _)| {
            op.take().inspect(|done| assert_eq!(done.err, 0, "{done:?}")).is_none()
        });
        clients.is_empty().then_some(())
    });
}

/// A container bridge has the same address on every host. With nothing else, loopback is used.
fn bridge_is_passed_over(rank: Rank) {
    let network = permitted(rank, os::Network::new(1));
    network.host(0).enter();
    os::set_variable("FI_WEFT_IFACE", "");
    let chosen = || address_of(&rank.open(FI_TAGGED)).socket_addr().ip().to_string();
    os::ip(&[
        "link add docker0 up type bridge",
        "link add port up master docker0 type veth peer name container",
        "link set container up",
        "address add 198.51.100.1/24 dev docker0",
        "route add default via 192.0.2.254",
    ])
    .unwrap();
    assert_eq!(chosen(), "192.0.2.1");
    os::ip(&["link delete docker0", "link delete port", &format!("link delete {}", os::INTERFACE)])
        .unwrap();
    assert_eq!(chosen(), "127.0.0.1");
}
