//! Making and ending connections (`fi_cm(3)`).

use std::time::Duration;

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(every_type_is_listed).weft_only().ranks(1),
    case!(carries_every_size).any_memory(),
    case!(data_goes_both_ways).ranks(1),
    case!(rejected).ranks(1),
    case!(closing_instead_of_accepting).ranks(1),
    case!(a_request_tells_of_the_hardware).weft_only().ranks(1),
    case!(a_shared_context_ignores_sources).weft_only().ranks(1),
    case!(nobody_listens).ranks(1),
    case!(an_rdm_endpoint_is_no_listener).weft_only().ranks(1),
    case!(each_has_its_own_messages).ranks(1),
    case!(the_server_hears_first).weft_only().ranks(1),
    case!(calls_out_of_turn).weft_only().ranks(1),
    case!(shutdown_reaches_the_peer),
    case!(shutdown_cancels_everything).weft_only(),
    case!(last_messages_arrive).weft_only().ranks(1),
    case!(messages_come_before_cancels).weft_only().ranks(1),
    case!(the_end_wakes_a_reader).weft_only().ranks(1),
    case!(death_is_a_shutdown),
    case!(backlog_is_kept).weft_only().ranks(1),
    case!(listener_closes_first).weft_only().ranks(1),
    case!(client_leaves_first).weft_only().ranks(1),
    case!(closing_takes_events_along).weft_only().ranks(1),
    case!(takes_a_passive_endpoints_name).weft_only().ranks(1),
    case!(stays_on_shared_memory).weft_only(),
    case!(leaves_no_descriptors)
        .weft_only()
        .ranks(1)
        .environment(|_| vec![("FI_WEFT_STATS", "no")]),
];

const CAPS: u64 = MESSAGES | FI_RMA;

/// A listener and a domain in one process, whose endpoints each have queues of their own.
struct Host {
    listener: Option<Passive>,
    eq: Eq,
    domain: Domain,
    fabric: Fabric,
    info: Info,
    rank: Rank,
}

struct End {
    ep: Endpoint,
    cq: Cq,
    eq: Eq,
    rank: Rank,
}

impl Host {
    fn new(rank: Rank) -> Host {
        Host::with(rank, Setup::new(FI_MSG))
    }

    fn with(rank: Rank, setup: Setup) -> Host {
        let info = rank.supported(setup.thread_safe().shaped(Shape::Connected).info(rank));
        let fabric = Fabric::open(&info).unwrap();
        let (eq, domain) = (fabric.eq(FI_WAIT_UNSPEC).unwrap(), fabric.domain(&info).unwrap());
        let listener = fabric.passive(&info, &eq).unwrap();
        listener.listen().unwrap();
        Host { listener: Some(listener), eq, domain, fabric, info, rank }
    }

    fn listener(&self) -> &Passive {
        self.listener.as_ref().unwrap()
    }

    fn end(&self, info: &Info) -> End {
        self.changed_end(info, |_, _| {})
    }

    fn changed_end(&self, info: &Info, change: impl FnOnce(&mut fi_info, &mut fi_tx_attr)) -> End {
        self.end_on(self.domain.cq(FI_CQ_FORMAT_TAGGED, FI_WAIT_UNSPEC, 0).unwrap(), info, change)
    }

    fn end_on(
        &self,
        cq: Cq,
        info: &Info,
        change: impl FnOnce(&mut fi_info, &mut fi_tx_attr),
    ) -> End {
        let eq = self.fabric.eq(FI_WAIT_UNSPEC).unwrap();
        let ep = self.domain.unbound_endpoint(info, &cq, &cq, change).unwrap();
        ep.bind_eq(&eq).unwrap();
        [FI_TRANSMIT, FI_RECV].into_iter().for_each(|side| ep.bind_queue(side).unwrap());
        ep.enable().unwrap();
        End { ep, cq, eq, rank: self.rank }
    }

    /// A client that has asked to connect, and the event of that.
    fn request(&self, data: &[u8]) -> (End, Event) {
        let client = self.end(&self.info);
        client.ep.connect(&self.listener().name(), data).unwrap();
        let event = self.rank.until("a request", || {
            // Some providers connect only while their client's queue is read.
            assert_eq!(code(client.eq.read(FI_PEEK, None)), FI_EAGAIN);
            self.eq.event(self.rank.provider(), 1).ok()
        });
        assert_eq!((event.kind, event.fid), (FI_CONNREQ, self.listener().fid()));
        (client, event)
    }

    /// A client and the endpoint that has accepted it.
    fn pair(&self) -> [End; 2] {
        let (client, request) = self.request(&[]);
        let server = self.end(&request.info.unwrap());
        server.ep.accept(&[]).unwrap();
        [server, client].map(|end| (end.event(FI_CONNECTED), end).1)
    }

    fn filled(&self, len: usize, seed: u64) -> Buffer {
        let buffer = self.domain.buffer(Memory::HOST, len).unwrap();
        buffer.fill(seed);
        buffer
    }
}

impl End {
    #[track_caller]
    fn event(&self, kind: u32) -> Event {
        let event = self.rank.event(&self.eq, kind);
        assert_eq!(event.fid, self.ep.fid(), "the endpoint of an event");
        event
    }

    #[track_caller]
    fn failure(&self, err: i32) -> Event {
        let event = self.event(FI_NOTIFY);
        assert_eq!(event.err, err, "why there is no connection");
        event
    }

    /// Waits for `op`, while `others` make progress too.
    #[track_caller]
    fn outcome(&self, op: &Op, others: &[&End]) -> Completion {
        self.rank.until("a completion", || {
            others.iter().chain([&self]).for_each(|end| _ = end.cq.poll().unwrap());
            op.take()
        })
    }
}

fn connected(rank: Rank, caps: u64) -> Node {
    let node = rank.open(Setup::new(caps).shaped(Shape::Connected));
    node.exchange_addresses();
    node
}

fn every_type_is_listed(rank: Rank) {
    let mut hints = Hints::new(FI_MSG);
    hints.ep.type_ = FI_EP_UNSPEC;
    let answers = rank.provider().getinfo(&hints).unwrap();
    let mut types: Vec<_> = answers.iter().map(|info| info.ep().type_).collect();
    types.dedup();
    assert_eq!(types, [FI_EP_RDM, FI_EP_MSG, FI_EP_DGRAM]);
}

fn carries_every_size(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED | FI_RMA).shaped(Shape::Connected));
    trade_few_sizes(&node);
    for size in each([8, 100_003]) {
        let (target, back) = (node.expose(node.buffer(size)), node.buffer(size));
        node.run(write(&node.filled(size, 1), target.remote).flags(FI_DELIVERY_COMPLETE));
        node.run(read(&back, target.remote));
        rank.barrier();
        back.check(1);
        target.buffer.check(1);
    }
}

fn data_goes_both_ways(rank: Rank) {
    let host = Host::new(rank);
    let most = host.end(&host.info).ep.size_option(FI_OPT_CM_DATA_SIZE).unwrap();
    // Other providers may pad the data.
    let check = |event: &Event, sent: &[u8]| {
        let len = if rank.on_weft() { event.data.len() } else { sent.len() };
        assert_eq!(event.data.get(..len), Some(sent));
    };
    for len in each([0, 1, most]) {
        let (client, request) = host.request(&pattern(1, len));
        check(&request, &pattern(1, len));
        let server = host.end(&request.info.unwrap());
        server.ep.accept(&pattern(2, len)).unwrap();
        check(&server.event(FI_CONNECTED), &[]);
        check(&client.event(FI_CONNECTED), &pattern(2, len));
        assert_eq!(client.ep.peer_name(), Ok(host.listener().name()));
        if rank.on_weft() {
            assert_eq!(server.ep.name(), host.listener().name());
            assert_eq!(server.ep.peer_name(), Ok(client.ep.name()));
        }
    }
}

fn rejected(rank: Rank) {
    let host = Host::new(rank);
    let (client, request) = host.request(&[]);
    let receive = client.ep.post(&recv(&host.filled(8, 1))).unwrap();
    host.listener().reject(&request.info.unwrap(), b"not today").unwrap();
    assert_eq!(client.failure(FI_ECONNREFUSED).data, b"not today");
    if rank.on_weft() {
        assert_eq!(client.outcome(&receive, &[]).err, FI_ECANCELED);
    }
    host.pair();
}

/// A server that fails to set its endpoint up must not leave the client waiting.
fn closing_instead_of_accepting(rank: Rank) {
    let host = Host::new(rank);
    let (client, request) = host.request(&[]);
    let request = request.info.unwrap();
    drop(host.end(&request));
    let event = client.event(FI_NOTIFY);
    if rank.on_weft() {
        assert_eq!(event.err, FI_ECONNREFUSED);
        host.listener().reject(&request, &[]).unwrap();
    }
    host.pair();
}

/// Servers open their domain from the info of a request.
fn a_request_tells_of_the_hardware(rank: Rank) {
    let setup = Setup::new(FI_MSG).hint(|hints| hints.domain.mr_mode |= FI_MR_ALLOCATED);
    let host = Host::with(rank, setup);
    let (_client, request) = host.request(&[]);
    let hardware = |info: &Info| (info.nic().map(|nic| nic.name), info.domain().mr_mode);
    assert_eq!(hardware(&request.info.unwrap()), hardware(&host.info));
}

/// An answer to hints without capabilities has `FI_DIRECTED_RECV`, and connections pass any source.
fn a_shared_context_ignores_sources(rank: Rank) {
    let host = Host::with(rank, Setup::new(FI_TAGGED | FI_DIRECTED_RECV));
    let (shared, (client, request)) = (host.domain.shared_rx().unwrap(), host.request(&[]));
    let cq = host.domain.cq(FI_CQ_FORMAT_TAGGED, FI_WAIT_NONE, 0).unwrap();
    let mut ep = host.domain.unbound_endpoint(&request.info.unwrap(), &cq, &cq, |_, _| {}).unwrap();
    ep.bind_eq(&host.eq).unwrap();
    ep.bind_queue(FI_RECV).unwrap();
    ep.share_receives(&shared).unwrap();
    ep.accept(&[]).unwrap();
    client.event(FI_CONNECTED);
    let server = End { ep, cq, eq: host.eq.clone(), rank };
    for source in each([0, 77]) {
        let buffer = host.filled(8, 0);
        let receive = server.ep.post(&recv(&buffer).tag(1).peer(source)).unwrap();
        let sent = client.ep.post(&send(&host.filled(8, 1)).tag(1)).unwrap();
        assert_eq!(server.outcome(&receive, &[&client]).err, 0);
        assert_eq!(client.outcome(&sent, &[&server]).err, 0);
        buffer.check(1);
    }
}

fn nobody_listens(rank: Rank) {
    let mut host = Host::new(rank);
    let (name, client) = (host.listener.take().unwrap().name(), host.end(&host.info));
    match client.ep.connect(&name, &[]) {
        Ok(()) => drop(client.failure(FI_ECONNREFUSED)),
        Err(error) => assert_eq!(error.code, FI_ECONNREFUSED),
    }
}

/// The request, which holds the client's token, must not come out of a receive.
fn an_rdm_endpoint_is_no_listener(rank: Rank) {
    let (host, other) = (Host::new(rank), rank.open(FI_TAGGED));
    let (any, _) = other.expect(KIB, |recv| recv.tag(0).ignore(u64::MAX));
    let client = host.end(&host.info);
    client.ep.connect(&other.ep.name(), &[]).unwrap();
    let event = other.until("an event", || client.eq.event(rank.provider(), 0).ok());
    assert_eq!((event.err, any.is_done()), (FI_ECONNREFUSED, false));
}

/// The receives are posted first, and so must not take any message of the handshake.
fn each_has_its_own_messages(rank: Rank) {
    let host = Host::with(rank, Setup::new(CAPS));
    let connect = |_| {
        let (client, request) = host.request(&[]);
        let ends = [host.end(&request.info.unwrap()), client];
        let receives = ends.each_ref().map(|end| {
            let buffer = host.filled(500, 0);
            (end.ep.post(&recv(&buffer).tag(0).ignore(u64::MAX)).unwrap(), buffer)
        });
        ends[0].ep.accept(&[]).unwrap();
        ends.iter().for_each(|end| drop(end.event(FI_CONNECTED)));
        (ends, receives)
    };
    let connections: Vec<_> = (0..3).map(connect).collect();
    for (seed, (ends, receives)) in (1..).zip(&connections) {
        for (from, to) in [(0, 1), (1, 0)] {
            let sent = ends[from].ep.post(&send(&host.filled(500, seed)).tag(seed)).unwrap();
            let received = ends[to].outcome(&receives[to].0, &[&ends[from]]);
            assert_eq!((received.err, received.tag, received.len), (0, seed, 500));
            receives[to].1.check(seed);
            assert_eq!(ends[from].outcome(&sent, &[&ends[to]]).err, 0);
        }
    }
}

/// A client that connects again at once must not put its request before the server's event.
fn the_server_hears_first(rank: Rank) {
    let (host, other) = (Host::new(rank), Host::new(rank));
    for _ in 0..20 {
        let client = other.end(&other.info);
        client.ep.connect(&host.listener().name(), &[]).unwrap();
        let server = host.end(&rank.event(&host.eq, FI_CONNREQ).info.unwrap());
        server.ep.accept(&[]).unwrap();
        client.event(FI_CONNECTED);
        assert_eq!(server.eq.event(rank.provider(), 0).map(|event| event.kind), Ok(FI_CONNECTED));
    }
}

fn calls_out_of_turn(rank: Rank) {
    let host = Host::new(rank);
    let (idle, name, message) =
        (host.end(&host.info), host.listener().name(), send(&host.filled(8, 1)));
    assert_eq!(code(idle.ep.post(&message)), FI_ENOTCONN);
    assert_eq!((code(idle.ep.shutdown()), code(idle.ep.peer_name())), (FI_ENOTCONN, FI_ENOTCONN));
    assert_eq!(code(idle.ep.accept(&[])), FI_EOPBADSTATE);
    assert_eq!(code(idle.ep.connect(&name, &[0; 257])), FI_EINVAL);

    let (client, request) = host.request(&[]);
    let request = request.info.unwrap();
    assert_eq!(code(client.ep.connect(&name, &[])), FI_EOPBADSTATE);
    assert_eq!(code(client.ep.post(&message)), FI_ENOTCONN);
    let server = host.end(&request);
    assert_eq!(code(server.ep.connect(&name, &[])), FI_EOPBADSTATE);
    assert_eq!(code(server.ep.accept(&[0; 257])), FI_EINVAL);
    server.ep.accept(&[]).unwrap();
    assert_eq!(code(host.listener().reject(&request, &[])), FI_EINVAL);
    client.event(FI_CONNECTED);

    let eventless =
        host.domain.unbound_endpoint(&host.info, &idle.cq, &idle.cq, |_, _| {}).unwrap();
    eventless.bind_queue(FI_RECV).unwrap();
    assert_eq!(code(eventless.enable()), FI_ENOEQ);
    host.domain.bind_eq(&host.eq).unwrap();
    eventless.enable().unwrap();
}

fn shutdown_reaches_the_peer(rank: Rank) {
    let node = connected(rank, FI_TAGGED);
    node.trade(8, 1);
    let (receive, _) = node.expect(8, |recv| recv.tag(2));
    rank.barrier();
    if rank.is(1) {
        node.ep.shutdown().unwrap();
    } else {
        assert_eq!(rank.event(node.eq.as_ref().unwrap(), FI_SHUTDOWN).fid, node.ep.fid());
    }
    if rank.on_weft() {
        node.wait_error(&receive, FI_ECANCELED);
    }
    rank.barrier();
}

/// The peer makes no call, so none of the operations can end by itself.
fn shutdown_cancels_everything(rank: Rank) {
    let node = connected(rank, FI_TAGGED | FI_RMA | FI_ATOMIC | FI_FENCE);
    let target = node.expose(node.buffer(MIB));
    rank.barrier_without_polling();
    if rank.is(0) {
        let ops = [
            recv(&node.buffer(8)).tag(1),
            send(&node.buffer(4 * MIB)).tag(2),
            read(&node.buffer(8), target.remote.slice(0, 8)),
            read(&node.buffer(MIB), target.remote),
            atomic(FI_SUM, FI_UINT64, &node.buffer(8), target.remote.slice(0, 8))
                .fetch(&node.buffer(8)),
            send(&node.buffer(8)).tag(3).flags(FI_FENCE),
        ];
        rank.act(Action::Stop, 1);
        let ops = ops.map(|transfer| node.post(transfer));
        node.ep.shutdown().unwrap();
        while node.cq.poll().unwrap() > 0 {}
        assert_eq!(
            ops.map(|op| op.take().map(|completion| completion.err)),
            [Some(FI_ECANCELED); 6]
        );
        node.ep.shutdown().unwrap();
        rank.act(Action::Resume, 1);
    }
    let eq = node.eq.as_ref().unwrap();
    rank.event(eq, FI_SHUTDOWN);
    assert_eq!(code(eq.read(0, None)), FI_EAGAIN, "a second event");
    rank.barrier();
}

/// What was reported sent can be received after the event, and nothing else is waited for.
fn last_messages_arrive(rank: Rank) {
    let host = Host::new(rank);
    for shuts_down in each([true, false]) {
        let [server, client] = host.pair();
        for seed in 0..20 {
            let sent = client.ep.post(&send(&host.filled(1000, seed))).unwrap();
            assert_eq!(client.outcome(&sent, &[]).err, 0);
        }
        if shuts_down {
            client.ep.shutdown().unwrap()
        } else {
            drop(client)
        }
        server.event(FI_SHUTDOWN);
        (0..600).for_each(|_| _ = server.cq.poll().unwrap());
        for seed in each(0..23) {
            let buffer = host.filled(1000, 99);
            let received = server.outcome(&server.ep.post(&recv(&buffer)).unwrap(), &[]);
            assert_eq!(received.err, if seed < 20 { 0 } else { FI_ECANCELED });
            buffer.check(if seed < 20 { seed } else { 99 });
        }
        assert_eq!(code(server.ep.post(&send(&host.filled(8, 1)))), FI_ENOTCONN);
    }
}

/// Two connections share a queue. The peer sends on the second, and then closes the first.
fn messages_come_before_cancels(rank: Rank) {
    let host = Host::new(rank);
    let [first, first_client] = host.pair();
    let (second_client, request) = host.request(&[]);
    let second = host.end_on(first.cq.clone(), &request.info.unwrap(), |_, _| {});
    second.ep.accept(&[]).unwrap();
    [&second, &second_client].into_iter().for_each(|end| drop(end.event(FI_CONNECTED)));
    let [unmatched, matched] =
        [&first, &second].map(|end| end.ep.post(&recv(&host.filled(8, 0))).unwrap());
    second_client.outcome(&second_client.ep.post(&send(&host.filled(8, 1))).unwrap(), &[]);
    drop(first_client);
    first.event(FI_SHUTDOWN);
    rank.until("an entry", || (first.cq.poll_up_to(1).unwrap() > 0).then_some(()));
    assert_eq!((matched.is_done(), unmatched.is_done()), (true, false));
    assert_eq!(first.outcome(&unmatched, &[]).err, FI_ECANCELED);
}

fn the_end_wakes_a_reader(rank: Rank) {
    let host = Host::new(rank);
    let [server, client] = host.pair();
    let (receive, cq) = (server.ep.post(&recv(&host.filled(8, 0))).unwrap(), &server.cq);
    std::thread::scope(|scope| {
        scope.spawn(|| within(5 * PROMPTLY, || cq.sread(10_000).unwrap()));
        std::thread::sleep(Duration::from_millis(20));
        drop(client);
    });
    assert_eq!(receive.take().unwrap().err, FI_ECANCELED);
}

/// The survivor only sleeps on its event queue.
fn death_is_a_shutdown(rank: Rank) {
    let node = connected(rank, FI_TAGGED);
    if rank.is(0) {
        rank.hear::<()>(1);
        rank.act(Action::Kill, 1);
        within(PROMPTLY, || rank.event(node.eq.as_ref().unwrap(), FI_SHUTDOWN));
    } else {
        rank.tell(0, ());
        rank.hear::<()>(0);
    }
}

fn backlog_is_kept(rank: Rank) {
    let host = Host::new(rank);
    host.listener().set_backlog(2).unwrap();
    let waiting = [host.request(&[]), host.request(&[])];
    let third = host.end(&host.info);
    third.ep.connect(&host.listener().name(), &[]).unwrap();
    third.failure(FI_ECONNREFUSED);
    host.listener().reject(waiting[0].1.info.as_ref().unwrap(), &[]).unwrap();
    host.pair();
}

/// A request that has its endpoint can still be accepted, and the others are rejected.
fn listener_closes_first(rank: Rank) {
    let mut host = Host::new(rank);
    let [(client, request), (other, _)] = [host.request(&[]), host.request(&[])];
    let server = host.end(&request.info.unwrap());
    host.listener = None;
    other.failure(FI_ECONNREFUSED);
    server.ep.accept(b"late").unwrap();
    assert_eq!(client.event(FI_CONNECTED).data, b"late");
    server.event(FI_CONNECTED);
}

fn client_leaves_first(rank: Rank) {
    let host = Host::new(rank);
    let (client, request) = host.request(&[]);
    drop(client);
    // Once this has been through the listener, that has also seen the first client go.
    host.pair();
    let server = host.end(&request.info.unwrap());
    server.ep.accept(&[]).unwrap();
    server.failure(FI_ECONNREFUSED);
}

/// An event must never name an object that has been freed.
fn closing_takes_events_along(rank: Rank) {
    let mut host = Host::new(rank);
    let [server, client] = host.pair();
    server.ep.shutdown().unwrap();
    let End { ep, eq, .. } = server;
    drop(ep);
    assert_eq!(code(eq.read(0, None)), FI_EAGAIN);

    drop(client);
    let client = host.end(&host.info);
    client.ep.connect(&host.listener().name(), &[0; 8]).unwrap();
    rank.until("the request", || host.eq.read(FI_PEEK, None).ok());
    host.listener = None;
    assert_eq!(code(host.eq.read(0, None)), FI_EAGAIN);
    client.failure(FI_ECONNREFUSED);
}

fn takes_a_passive_endpoints_name(rank: Rank) {
    let host = Host::with(rank, Setup::new(CAPS).hint(|hints| hints.addr_format = FI_SOCKADDR_IN));
    let reserved = host.fabric.passive(&host.info, &host.eq).unwrap();
    let name = reserved.name();
    let client = host.changed_end(&host.info, |info, _| info.handle = reserved.fid());
    drop(reserved);
    assert_eq!(client.ep.name(), name);
    client.ep.connect(&host.listener().name(), &[]).unwrap();
    assert_eq!(rank.event(&host.eq, FI_CONNREQ).info.unwrap().destination(), name);
}

fn stays_on_shared_memory(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).shaped(Shape::Connected));
    spin(&node);
    (0..50).for_each(|tag| node.trade(8, tag));
    node.trade(MIB, 1);
    assert_eq!(
        statistic(&node, "shm_bytes_sent") > MIB,
        shares_memory(rank) && !rank.job().two_hosts
    );
}

/// The links between clients and the listener close by themselves, while the connections stay.
fn leaves_no_descriptors(rank: Rank) {
    let open = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let host = Host::new(rank);
    drop(host.pair());
    let settled = || {
        rank.until("the descriptors to settle", || {
            let before = open();
            std::thread::sleep(Duration::from_millis(300));
            (open() == before).then_some(before)
        })
    };
    let (before, pair) = (settled(), host.pair());
    let with_listener = settled();
    let ends = [host.end(&host.info), host.end(&host.info)];
    let unconnected = open() - with_listener;
    drop(ends);
    assert!(
        with_listener - before <= unconnected + 2,
        "{before} + {unconnected} became {with_listener}"
    );
    drop(pair);
    rank.until("the descriptors to close", || (open() <= before).then_some(()));
}
