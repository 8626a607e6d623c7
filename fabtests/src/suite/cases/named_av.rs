//! Address vectors that processes share by name (`fi_av(3)`).

use std::ffi::CString;

use super::fault::*;

pub const CASES: &[Case] = &[
    case!(one_inserts_for_all).one_host(),
    case!(changes_reach_open_endpoints).weft_only().one_host(),
    case!(concurrent_insertions_agree).weft_only().one_host(),
    case!(goes_with_its_last_user).weft_only().one_host(),
];

fn setup() -> Setup {
    Setup::new(FI_TAGGED | FI_SHARED_AV | FI_SOURCE | FI_DIRECTED_RECV)
}

/// A name that no other job has.
fn fresh_name(rank: Rank) -> CString {
    CString::new(format!("test_{}", rank.exchange(std::process::id())[0])).unwrap()
}

fn open(node: &Node, name: &CString, flags: u64) -> Result<Av> {
    node.domain.av_with(
        fi_av_attr { type_: FI_AV_TABLE, count: 16, flags, ..Default::default() },
        Some(name),
    )
}

/// A node on a vector that rank 0 may change, and rank 1 only reads.
fn shared(rank: Rank) -> (std::sync::Arc<Node>, Av) {
    let (base, name) = (rank.open(setup()), fresh_name(rank));
    let created = rank.is(0).then(|| rank.supported(open(&base, &name, 0)));
    rank.barrier();
    let av = created.unwrap_or_else(|| open(&base, &name, FI_READ).unwrap());
    let ep = base.domain.endpoint(&av, &base.cq, &base.cq, 0).unwrap();
    ep.enable().unwrap();
    (rank.adopt(base.around(ep, &base.cq, &base.cq)), av)
}

fn one_inserts_for_all(rank: Rank) {
    let (node, av) = shared(rank);
    let names = rank.exchange(node.ep.name());
    if rank.is(0) {
        assert_eq!(av.insert_all(&names), Ok(vec![0, 1]));
    }
    rank.barrier();
    let next = rank.next() as fi_addr_t;
    assert_eq!(av.lookup(next).as_ref(), Ok(&names[rank.next()]));
    let receive = node.expect(8, |recv| recv.tag(1).peer(next));
    node.run(send(&node.filled(8, 1)).tag(1).peer(next));
    assert_eq!(node.arrives(&receive, 1).source, next);
    if rank.is(1) && rank.on_weft() {
        assert_eq!((code(av.insert(&names[0])), code(av.remove(0))), (FI_EACCES, FI_EACCES));
    }
}

/// Rank 1 makes no call on the vector at all.
fn changes_reach_open_endpoints(rank: Rank) {
    let (node, av) = shared(rank);
    let names = rank.exchange(node.ep.name());
    if rank.is(0) {
        let reader = av.insert(&names[1]).unwrap();
        assert_eq!(send_delivered(&node, reader, 1).err, 0);
        let own = av.insert(&names[0]).unwrap();
        rank.tell(1, own);
        while rank.try_hear::<()>(1).is_none() {
            assert_eq!(send_delivered(&node, reader, 2).err, 0);
        }
        av.remove(own).unwrap();
        assert_ne!(av.insert(&names[0]), Ok(own), "a number that another process may still use");
    } else {
        node.take(8, 1);
        let writer = rank.hear::<fi_addr_t>(0);
        while node.take(8, 2).source != writer {}
        let (directed, _) = node.expect(8, |recv| recv.tag(3).peer(writer));
        rank.tell(0, ());
        node.wait_error(&directed, FI_ECANCELED);
    }
}

fn concurrent_insertions_agree(rank: Rank) {
    let node = rank.open(setup());
    let av = open(&node, &fresh_name(rank), 0).unwrap();
    let address = |rank: usize, port: u16| {
        Address::plain(([127, 0, 0, 1 + rank as u8], port).into()).to_bytes()
    };
    rank.barrier();
    let numbers: Vec<_> =
        (1..=300).map(|port| av.insert(&address(rank.index(), port)).unwrap()).collect();
    for (from, numbers) in rank.exchange(numbers).into_iter().enumerate() {
        (1..)
            .zip(numbers)
            .for_each(|(port, number)| assert_eq!(av.lookup(number).unwrap(), address(from, port)));
    }
    assert_eq!(code(av.lookup(600)), FI_EINVAL);
    rank.barrier();
}

/// That holds if the last user is killed, too.
fn goes_with_its_last_user(rank: Rank) {
    let (node, name) = (rank.open(setup()), fresh_name(rank));
    assert_eq!(code(open(&node, &name, FI_READ)), FI_ENOENT);
    rank.barrier();
    let av = open(&node, &name, 0).unwrap();
    av.insert(&node.ep.name()).unwrap();
    rank.barrier();
    if rank.is(1) {
        rank.tell(0, ());
        return rank.hear::<()>(0);
    }
    drop(av);
    open(&node, &name, FI_READ).unwrap().lookup(1).unwrap();
    rank.hear::<()>(1);
    rank.act(Action::Kill, 1);
    assert_eq!(code(open(&node, &name, 0).unwrap().lookup(0)), FI_EINVAL);
    assert_eq!(code(open(&node, &name, FI_READ)), FI_ENOENT);
}
