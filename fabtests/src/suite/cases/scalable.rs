//! Scalable endpoints and named receive contexts (`fi_endpoint(3)`).

use std::sync::Arc;

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(each_context_gets_its_own),
    case!(by_socket_address),
    case!(stays_within_the_ports)
        .weft_only()
        .network()
        .ranks(1)
        .environment(|_| vec![("FI_WEFT_PORTS", "23170-23189")]),
    case!(all_contexts_are_one_source),
    case!(a_plain_endpoint_reaches_them).ranks(1),
    case!(removal_forgets_every_context).weft_only().ranks(1),
    case!(a_thread_for_each),
    case!(one_side_closes_and_opens_again).weft_only(),
    case!(closing_lets_go_of_buffers).weft_only(),
    case!(death_fails_directed_receives).weft_only(),
    case!(a_receive_watches_the_context_it_names).weft_only().ranks(1),
    case!(bad_contexts_are_refused).weft_only().ranks(1),
];

const COUNT: usize = Shape::CONTEXT.0 + 1;
const BITS: i32 = Shape::CONTEXT.1;

/// A scalable endpoint, with a node and a queue for each pair of contexts.
struct Contexts {
    nodes: Vec<Arc<Node>>,
    scalable: Scalable,
    /// It only lends its domain and its address vector.
    base: Node,
}

fn setup() -> Setup {
    Setup::new(FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE).shaped(Shape::Contexts).thread_safe()
}

impl Contexts {
    fn unopened(rank: Rank, setup: Setup) -> Contexts {
        let base = rank.open(setup);
        Contexts { nodes: Vec::new(), scalable: base.domain.scalable(&base.av).unwrap(), base }
    }

    fn open(rank: Rank, setup: Setup) -> Contexts {
        let mut all = Contexts::unopened(rank, setup);
        all.nodes =
            (0..COUNT).map(|index| Arc::new(all.node(FI_TRANSMIT | FI_RECV, index))).collect();
        all.scalable.enable().unwrap();
        all
    }

    fn node(&self, sides: u64, index: usize) -> Node {
        let cq = self.base.domain.cq(FI_CQ_FORMAT_TAGGED, FI_WAIT_NONE, 0).unwrap();
        let ep = match sides {
            FI_TRANSMIT | FI_RECV => self.scalable.context(sides, index, &cq),
            _ => self.scalable.pair(index, &cq, &cq),
        };
        let ep = ep.unwrap();
        for side in [FI_TRANSMIT, FI_RECV].into_iter().filter(|side| sides & side != 0) {
            ep.bind_queue(side).unwrap();
        }
        ep.enable().unwrap();
        self.base.around(ep, &cq, &cq)
    }

    /// The next rank's endpoint.
    fn meet(&self) -> fi_addr_t {
        let rank = self.base.rank;
        let peer = self.base.av.insert(&rank.exchange(self.scalable.name())[rank.next()]).unwrap();
        rank.barrier();
        peer
    }

    /// Waits for `op` while every context makes progress.
    #[track_caller]
    fn outcome(&self, op: &Op) -> Completion {
        self.base.rank.until("a completion", || {
            self.nodes.iter().for_each(|node| node.poll());
            op.take()
        })
    }

    /// Sends from every context to every context of `peer`, and receives the same.
    fn trade_all(&self, peer: fi_addr_t, size: usize) {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for (ours, node) in self.nodes.iter().enumerate() {
            for theirs in 0..COUNT {
                let seed = |from: usize, to: usize| (from << 4 | to) as u64;
                let message = send(&node.filled(size, seed(ours, theirs))).tag(ours as u64);
                sends.push(node.post(message.peer(rx_addr(peer, theirs, BITS))));
                receives
                    .push((node.expect(size, |recv| recv.tag(theirs as u64)), seed(theirs, ours)));
            }
        }
        for ((op, buffer), seed) in receives {
            assert_eq!(self.outcome(&op).err, 0);
            buffer.check(seed);
        }
        sends.iter().for_each(|op| assert_eq!(self.outcome(op).err, 0));
    }
}

fn each_context_gets_its_own(rank: Rank) {
    let all = Contexts::open(rank, setup());
    all.nodes.iter().for_each(|node| rank.keep_polling(node.clone()));
    let peer = all.meet();
    each([8, 100_003]).for_each(|size| all.trade_all(peer, size));
    rank.barrier();
}

/// Several starting points, since most of them leave room for all contexts anyway.
fn stays_within_the_ports(rank: Rank) {
    let base = rank.open(setup().hint(|hints| hints.addr_format = FI_SOCKADDR_IN));
    for _ in 0..60 {
        let name = base.domain.scalable(&base.av).unwrap().name();
        let first = usize::from(u16::from_be_bytes([name[2], name[3]]));
        assert!((23170..=23190 - COUNT).contains(&first), "the first port is {first}");
    }
}

fn by_socket_address(rank: Rank) {
    let all = Contexts::open(rank, setup().hint(|hints| hints.addr_format = FI_SOCKADDR_IN));
    all.nodes.iter().for_each(|node| rank.keep_polling(node.clone()));
    let peer = all.meet();
    all.trade_all(peer, 8);
    let directed = all.nodes[0].expect(8, |recv| recv.tag(9).peer(peer));
    all.nodes[2].run(send(&all.nodes[2].filled(8, 9)).tag(9).peer(peer));
    assert_eq!(all.nodes[0].arrives(&directed, 9).source, peer);
}

/// However a receive names the endpoint, it takes the messages of any of its contexts, and of no other.
fn all_contexts_are_one_source(rank: Rank) {
    let all = Contexts::open(rank, setup());
    all.nodes.iter().for_each(|node| rank.keep_polling(node.clone()));
    let own = all.base.av.insert(&all.scalable.name()).unwrap();
    let (peer, target) = (all.meet(), &all.nodes[1]);
    let (from_itself, _) = target.expect(8, |recv| recv.tag(1).peer(own));
    for (from, named, is_expected) in
        each([(2, 0, true), (2, 1, false), (0, 2, true), (1, 1, false), (1, 1, true)])
    {
        let post = || target.expect(8, |recv| recv.tag(1).peer(rx_addr(peer, named, BITS)));
        spin(target);
        let early = is_expected.then(post);
        rank.barrier();
        let message = send(&target.filled(8, 1)).tag(1).flags(FI_DELIVERY_COMPLETE);
        assert_eq!(all.outcome(&all.nodes[from].post(message.peer(rx_addr(peer, 1, BITS)))).err, 0);
        rank.barrier();
        assert_eq!(target.arrives(&early.unwrap_or_else(post), 1).source, peer);
    }
    assert!(!from_itself.is_done());
}

/// Its address vector has no bits for contexts, and it meets one before it inserts the endpoint.
fn a_plain_endpoint_reaches_them(rank: Rank) {
    let (all, plain) =
        (Contexts::open(rank, setup()), rank.open(FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE));
    let to_plain = all.base.av.insert(&plain.ep.name()).unwrap();
    let pass = |from: fi_addr_t| {
        let receive = plain.expect(8, |recv| recv.tag(1).peer(from));
        let sent = all.nodes[2].post(send(&plain.filled(8, 1)).tag(1).peer(to_plain));
        plain.until("the send", || (all.nodes[2].poll(), sent.take()).1);
        plain.arrives(&receive, 1).source
    };
    assert_eq!(pass(FI_ADDR_UNSPEC), FI_ADDR_NOTAVAIL);
    let scalable = plain.av.insert(&all.scalable.name()).unwrap();
    assert_eq!(pass(scalable), scalable);

    let receive = all.nodes[0].expect(8, |recv| recv.tag(2));
    let sent = plain.post(send(&plain.filled(8, 2)).tag(2).peer(scalable));
    all.nodes[0].until("the send", || (plain.poll(), sent.take()).1);
    all.nodes[0].arrives(&receive, 2);
}

/// The next endpoint gets the same number, and all that is sent to its contexts.
fn removal_forgets_every_context(rank: Rank) {
    let [sender, first, second] = [(); 3].map(|()| Contexts::open(rank, setup()));
    for receiver in [&first, &second] {
        let (peer, from, to) = (
            sender.base.av.insert(&receiver.scalable.name()).unwrap(),
            &sender.nodes[0],
            &receiver.nodes[2],
        );
        assert_eq!(peer, 0);
        for _ in 0..3 {
            spin(from);
            let (receive, sent) = (
                to.expect(8, |recv| recv.tag(1)),
                from.post(send(&from.filled(8, 1)).tag(1).peer(rx_addr(peer, 2, BITS))),
            );
            to.until("the send", || (from.poll(), sent.take()).1);
            to.arrives(&receive, 1);
        }
        sender.base.av.remove(peer).unwrap();
    }
}

fn a_thread_for_each(rank: Rank) {
    let all = Contexts::open(rank, setup());
    let peer = all.meet();
    std::thread::scope(|scope| {
        for (index, node) in all.nodes.iter().enumerate() {
            scope.spawn(move || {
                let peer = rx_addr(peer, index, BITS);
                for round in 0..100 {
                    let (size, seed) =
                        (if round % 20 == 0 { 100_003 } else { 8 }, round << 4 | index as u64);
                    let receive = node.expect(size, |recv| recv.tag(1).peer(peer));
                    let sent = node.post(send(&node.filled(size, seed)).tag(1).peer(peer));
                    node.arrives(&receive, seed);
                    node.wait(&sent);
                }
            });
        }
    });
    rank.barrier();
}

/// The other side goes on, and the peer notices nothing.
fn one_side_closes_and_opens_again(rank: Rank) {
    let all = Contexts::unopened(rank, setup());
    let (mut tx, mut rx) = (all.node(FI_TRANSMIT, 1), all.node(FI_RECV, 1));
    let peer = rx_addr(all.meet(), 1, BITS);
    for round in each(0..3) {
        let receive = rx.expect(8, |recv| recv.tag(1).peer(peer));
        tx.run(send(&tx.filled(8, round)).tag(1).peer(peer));
        rx.arrives(&receive, round);
        let (forgotten, buffer) = rx.expect(8, |recv| recv.tag(1).peer(peer));
        drop(tx);
        tx = all.node(FI_TRANSMIT, 1);
        let old_queue = rx.cq.clone();
        drop(rx);
        rx = all.node(FI_RECV, 1);
        old_queue.poll().unwrap();
        assert!(!forgotten.is_done());
        buffer.check_untouched();
        rank.barrier();
    }
}

/// A send that waits for its receive is taken back, and the receive side stays.
fn closing_lets_go_of_buffers(rank: Rank) {
    let all = Contexts::unopened(rank, setup());
    let (tx, rx) = (all.node(FI_TRANSMIT, 0), rank.adopt(all.node(FI_RECV, 0)));
    let peer = all.meet();
    if rank.is(0) {
        tx.post(send(&tx.filled(4 * MIB, 1)).tag(1).peer(peer));
        assert_eq!(send_delivered(&tx, peer, 2).err, 0);
        drop(tx);
        rank.barrier();
        rx.take(8, 3);
    } else {
        rank.barrier();
        rx.wait_error(&rx.post(peek(1)), FI_ENOMSG);
        assert_eq!(send_delivered(&tx, peer, 3).err, 0);
    }
}

/// The only link is to one of the other contexts.
fn death_fails_directed_receives(rank: Rank) {
    let all = Contexts::open(rank, setup());
    let (peer, node) = (all.meet(), &all.nodes[1]);
    if rank.is(1) {
        assert_eq!(send_delivered(&all.nodes[2], rx_addr(peer, 1, BITS), 1).err, 0);
        rank.tell(0, ());
        return rank.hear::<()>(0);
    }
    node.take(8, 1);
    let (directed, _) = node.expect(8, |recv| recv.tag(2).peer(peer));
    node.until("the sender", || rank.try_hear::<()>(1));
    rank.act(Action::Kill, 1);
    within(PROMPTLY, || node.wait_error(&directed, FI_ECONNRESET));
}

/// Context 0 has never been opened, so a link to it would never be answered.
fn a_receive_watches_the_context_it_names(rank: Rank) {
    let (ours, theirs) = (Contexts::unopened(rank, setup()), Contexts::unopened(rank, setup()));
    let [node, other] = [&ours, &theirs].map(|all| all.node(FI_TRANSMIT | FI_RECV, 1));
    let peer = rx_addr(node.av.insert(&theirs.scalable.name()).unwrap(), 1, BITS);
    let links = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let before = links();
    let (directed, _) = node.expect(8, |recv| recv.tag(1).peer(peer));
    node.until("both ends of a link", || (other.poll(), links() >= before + 2).1.then_some(()));
    drop((other, theirs));
    assert_ne!(node.outcome(&directed).err, 0);
}

fn bad_contexts_are_refused(rank: Rank) {
    let all = Contexts::unopened(rank, setup());
    let (node, cq) = (all.node(FI_TRANSMIT, 0), &all.base.cq);
    all.scalable.assert_busy();
    assert_eq!(code(all.scalable.context(FI_TRANSMIT, 0, cq)), FI_EBUSY);
    assert_eq!(code(all.scalable.context(FI_RECV, COUNT, cq)), FI_EINVAL);
    assert_eq!(code(node.ep.post(&recv(&node.buffer(8)).tag(1))), FI_ENOCQ);
    assert_eq!(code(all.base.domain.endpoint(&all.base.av, cq, cq, 0)), FI_ENOSYS);

    let own = all.base.av.insert(&all.scalable.name()).unwrap();
    let beyond = node.post(send(&node.buffer(8)).tag(1).peer(rx_addr(own, 7, BITS)));
    node.wait_error(&beyond, FI_EHOSTUNREACH);
}
