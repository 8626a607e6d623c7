//! Contexts that endpoints share (`fi_endpoint(3)`).

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(any_endpoint_takes_a_receive).ranks(1),
    case!(each_reports_to_its_own_queue).ranks(1),
    case!(waiting_messages_take_turns).weft_only().ranks(1),
    case!(one_buffer_for_all).ranks(1),
    case!(peek_and_claim).weft_only().ranks(1),
    case!(directed).weft_only().ranks(1),
    case!(a_closing_endpoint_gives_its_receive_back).weft_only().ranks(1),
    case!(rules_of_binding).weft_only().ranks(1),
];

/// Endpoints that share their contexts and a queue, and one that sends to them.
struct Group {
    members: Vec<Node>,
    shared: (SharedTx, SharedRx),
    base: Node,
    sender: Node,
    /// What the sender calls each member.
    peers: Vec<fi_addr_t>,
}

const CAPS: u64 = MESSAGES | FI_MULTI_RECV | FI_DIRECTED_RECV | FI_SOURCE;

impl Group {
    fn new(rank: Rank) -> Group {
        let base = rank.open(Setup::new(CAPS).shaped(Shape::Shared));
        let shared = (base.domain.shared_tx().unwrap(), base.domain.shared_rx().unwrap());
        let mut group =
            Group { members: Vec::new(), shared, base, sender: rank.open(CAPS), peers: Vec::new() };
        (0..3).for_each(|_| group.add(&group.base.cq.clone(), 0));
        group
    }

    fn add(&mut self, cq: &Cq, flags: u64) {
        let mut ep = self.base.domain.endpoint(&self.base.av, cq, cq, flags).unwrap();
        ep.share_transmits(&self.shared.0).unwrap();
        ep.share_receives(&self.shared.1).unwrap();
        ep.enable().unwrap();
        self.peers.push(self.sender.av.insert(&ep.name()).unwrap());
        self.members.push(self.base.around(ep, cq, cq));
    }

    /// Receives are posted through this, but go to the shared context.
    fn node(&self) -> &Node {
        &self.members[0]
    }

    /// Returns once the member `to` holds the message.
    #[track_caller]
    fn deliver(&self, to: usize, message: Transfer) {
        let sent = self.sender.post(message.peer(self.peers[to]).flags(FI_DELIVERY_COMPLETE));
        assert_eq!(self.node().until("a send", || (self.sender.poll(), sent.take()).1).err, 0);
    }

    fn message(&self, len: usize, seed: u64) -> Transfer {
        send(&self.sender.filled(len, seed))
    }
}

fn any_endpoint_takes_a_receive(rank: Rank) {
    let group = Group::new(rank);
    for size in each([8, 100_003]) {
        let receives = [(); 3].map(|()| group.node().expect(size, |recv| recv));
        for (receive, to) in receives.iter().zip([2, 0, 1]) {
            group.deliver(to, group.message(size, to as u64));
            group.node().arrives(receive, to as u64);
        }
    }
}

/// Whether a receive reports is up to that endpoint too.
fn each_reports_to_its_own_queue(rank: Rank) {
    let mut group = Group::new(rank);
    let [own, selective] =
        [(); 2].map(|()| group.base.domain.cq(FI_CQ_FORMAT_TAGGED, FI_WAIT_NONE, 0).unwrap());
    group.add(&own, 0);
    group.add(&selective, FI_SELECTIVE_COMPLETION);
    for is_expected in each([true, false]) {
        for (to, flags, reports) in each([(3, 0, true), (4, 0, false), (4, FI_COMPLETION, true)]) {
            let post = || group.node().expect(8, |recv| recv.flags(flags));
            let early = is_expected.then(post);
            group.deliver(to, group.message(8, 1));
            let ((op, buffer), member) = (early.unwrap_or_else(post), &group.members[to]);
            member.poll();
            buffer.check(1);
            assert_eq!(
                member.cq.take_unsolicited().map(|it| it.buf),
                reports.then(|| buffer.address())
            );
            assert!(!op.is_done());
        }
    }
}

/// Each endpoint's stay in order, and a busy endpoint does not keep the others waiting.
fn waiting_messages_take_turns(rank: Rank) {
    let group = Group::new(rank);
    for (to, number) in [(0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0)] {
        group.deliver(to, group.message(8, 1).data((to << 4 | number) as u64));
    }
    let order = [(); 6].map(|()| group.node().run(recv(&group.node().buffer(8))).data);
    assert_eq!(order, [0x00, 0x10, 0x20, 0x01, 0x11, 0x02]);
}

fn one_buffer_for_all(rank: Rank) {
    let group = Group::new(rank);
    let (node, buffer) = (group.node(), group.node().buffer(400));
    node.ep.set_option(FI_OPT_MIN_MULTI_RECV, &100usize.to_ne_bytes()).unwrap();
    (0..2).for_each(|to| group.deliver(to, group.message(100, to as u64)));
    let multi = node.post(recv(&buffer).flags(FI_MULTI_RECV));
    (2..4).for_each(|seed| group.deliver(seed % 3, group.message(100, seed as u64)));
    for seed in each(0..4) {
        let completion = node.wait(&multi);
        assert_eq!(
            (completion.buf - buffer.address(), completion.flags & FI_MULTI_RECV != 0),
            (100 * seed, seed == 3)
        );
        buffer.slice(100 * seed, 100).check(seed as u64);
    }
}

fn peek_and_claim(rank: Rank) {
    let group = Group::new(rank);
    let node = group.node();
    node.wait_error(&node.post(peek(7)), FI_ENOMSG);
    group.deliver(2, group.message(1001, 7).tag(7));
    let (claimed, buffer) = (node.post(peek(7).flags(FI_CLAIM)), node.buffer(1001));
    assert_eq!(node.wait(&claimed).len, 1001);
    node.wait_error(&node.post(peek(7)), FI_ENOMSG);
    node.run(claim(&claimed, &buffer));
    buffer.check(7);
}

/// The endpoints have met the senders in different orders.
fn directed(rank: Rank) {
    let (group, other) = (Group::new(rank), rank.open(CAPS));
    let node = group.node();
    let [from_other, from_sender] =
        [&other, &group.sender].map(|it| node.av.insert(&it.ep.name()).unwrap());
    let (never, untouched) = node.expect(8, |recv| recv.tag(1).peer(from_other));
    for (to, is_expected) in each([(1, true), (2, false)]) {
        let post = || node.expect(8, |recv| recv.tag(1).peer(from_sender));
        let early = is_expected.then(post);
        group.deliver(to, group.message(8, 1).tag(1));
        assert_eq!(node.arrives(&early.unwrap_or_else(post), 1).source, from_sender);
    }
    node.av.remove(from_other).unwrap();
    node.wait_error(&never, FI_ECANCELED);
    untouched.check_untouched();
}

/// Nobody else could tell the application that the buffer is free.
fn a_closing_endpoint_gives_its_receive_back(rank: Rank) {
    let mut group = Group::new(rank);
    group.deliver(2, group.message(8, 1).tag(1));
    let size = 32 * MIB;
    let sent = group.sender.post(group.message(size, 2).tag(2).peer(group.peers[2]));
    group.deliver(2, group.message(8, 3).tag(3));
    let (matched, _) = group.node().expect(size, |recv| recv.tag(2));
    let waiting = group.node().expect(8, |recv| recv.tag(4));
    group.members.pop();
    let completion = group.node().outcome(&matched);
    assert!(completion.err == FI_ECANCELED || completion.len == size, "{completion:?}");
    group.sender.outcome(&sent);
    group.deliver(1, group.message(8, 4).tag(4));
    group.node().arrives(&waiting, 4);
}

fn rules_of_binding(rank: Rank) {
    let group = Group::new(rank);
    let (Node { domain, av, cq, .. }, (tx, rx)) = (&group.base, &group.shared);
    tx.assert_busy();
    rx.assert_busy();
    assert_eq!(
        code(domain.endpoint(av, cq, cq, 0).unwrap().enable()),
        FI_EINVAL,
        "without its context"
    );

    let mut ep = domain.endpoint(&domain.av(FI_AV_TABLE, None).unwrap(), cq, cq, 0).unwrap();
    ep.share_receives(rx).unwrap();
    assert_eq!(code(ep.share_receives(&domain.shared_rx().unwrap())), FI_EINVAL);
    assert_eq!(code(ep.enable()), FI_EINVAL, "with another address vector");

    let past_the_context = group.node().ep.alias(FI_RECV).unwrap();
    assert_eq!(code(past_the_context.post(&recv(&group.node().buffer(8)))), FI_EOPNOTSUPP);
}
