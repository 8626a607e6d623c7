//! Threads that each have an endpoint and a queue in one domain, while what they share changes.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use super::prelude::*;
use crate::job::usage;

pub const CASES: &[Case] = &[
    case!(endpoint_binds_two_busy_queues),
    case!(sleepers_wake_for_a_later_endpoint),
    case!(region_counts_two_endpoints),
    case!(regions_come_and_go),
    case!(region_closes_under_writes).weft_only(),
    case!(addresses_come_and_go),
];

/// Far longer than any wake-up takes. A sleep that lasts this long has missed one.
const FOREVER_MS: i32 = 10_000;

/// Endpoints in one thread-safe domain, with a queue each. Each knows its counterpart on the other
/// rank. They are not adopted, so only the threads that a case gives them poll them.
fn open<const N: usize>(rank: Rank, setup: impl Into<Setup>) -> [Node; N] {
    let first = rank.open(setup.into().thread_safe());
    let nodes = [(); N].map(|()| first.sibling_with_own_queue(FI_WAIT_UNSPEC));
    nodes.iter().for_each(Node::exchange_addresses);
    nodes
}

/// Polls the nodes until the other rank is done with them, and closes them.
fn close(rank: Rank, nodes: impl IntoIterator<Item = Node>) {
    nodes.into_iter().for_each(|node| _ = rank.adopt(node));
    rank.leave();
}

/// Sends `value` to the other rank and returns what that sent, polling `node` meanwhile.
#[track_caller]
fn swap<T: serde::Serialize + serde::de::DeserializeOwned>(node: &Node, value: T) -> T {
    node.rank.tell(node.rank.next(), value);
    node.until("the other rank", || node.rank.try_hear(node.rank.next()))
}

/// Runs `work` while a thread for each of `nodes` trades messages. Each trades some before `work`
/// starts, and some after it has ended.
fn during_traffic<T>(nodes: &[Node], work: impl FnOnce() -> T) -> T {
    let (started, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let trade = |index: u64, node: &Node| {
        for round in 0.. {
            let (len, tag) = (FEW_SIZES[round as usize % 5], index << 32 | round);
            // Each message says whether its sender is ready to stop, so both stop in one round.
            let ready = is_over.load(Ordering::Relaxed);
            let sent = node.post(send(&node.filled(len, tag)).tag(tag).data(u64::from(ready)));
            let peer_is_ready = node.take(len, tag).data == 1;
            node.wait(&sent);
            started.fetch_add(usize::from(round == 1), Ordering::Relaxed);
            if ready && peer_is_ready {
                break;
            }
        }
    };
    thread::scope(|scope| {
        (1..).zip(nodes).for_each(|(index, node)| _ = scope.spawn(move || trade(index, node)));
        let have_started = || started.load(Ordering::Relaxed) == nodes.len();
        nodes[0].rank.until("the traffic to start", || have_started().then_some(()));
        let result = work();
        is_over.store(true, Ordering::Relaxed);
        result
    })
}

/// Runs `work` while a thread for each of `nodes` reads its queue with `fi_cq_sread`.
fn beside_sleepers<T>(nodes: &[Node], work: impl FnOnce() -> T) -> T {
    let is_over = AtomicBool::new(false);
    let sleep = |node: &Node| {
        while !is_over.load(Ordering::Relaxed) {
            let slept = code(node.cq.sread(20));
            assert!(matches!(slept, FI_SUCCESS | FI_EAGAIN), "fi_cq_sread failed with {slept}");
        }
    };
    thread::scope(|scope| {
        nodes.iter().for_each(|node| _ = scope.spawn(|| sleep(node)));
        let result = work();
        is_over.store(true, Ordering::Relaxed);
        result
    })
}

/// An endpoint on two queues makes their threads share state that they did not share before. The
/// second one does that again, to a queue that has been through it.
fn endpoint_binds_two_busy_queues(rank: Rank) {
    for _ in each(0..3) {
        let nodes: [Node; 3] = open(rank, FI_TAGGED);
        let bind = |[tx, rx]: [usize; 2]| {
            let node = nodes[0].sibling_on(&nodes[tx].cq, &nodes[rx].cq, |_| {});
            node.exchange_addresses();
            trade_few_sizes(&node);
            node
        };
        let later =
            beside_sleepers(&nodes, || during_traffic(&nodes, || [[0, 1], [2, 0]].map(bind)));
        close(rank, nodes.into_iter().chain(later));
    }
}

/// Both queues have a sleeper when the endpoint is bound to them, and nobody else reads them.
fn sleepers_wake_for_a_later_endpoint(rank: Rank) {
    let nodes: [Node; 2] = open(rank, FI_TAGGED);
    let later = thread::scope(|scope| {
        let sleepers = nodes.each_ref().map(|node| {
            let (started, id) = mpsc::channel();
            let sleeper = scope.spawn(move || {
                started.send(rustix::thread::gettid()).unwrap();
                node.cq.sread(FOREVER_MS)
            });
            let id = id.recv().unwrap();
            rank.until("a thread to sleep", || usage::is_asleep(id).then_some(()));
            sleeper
        });
        let node = nodes[0].sibling_on(&nodes[0].cq, &nodes[1].cq, |_| {});
        node.exchange_addresses();
        let post = |transfer: Transfer| rank.until("room to post", || node.ep.post(&transfer).ok());
        let buffer = node.buffer(100_003);
        let received = (post(recv(&buffer).tag(1)), buffer);
        let sent = post(send(&node.filled(100_003, 1)).tag(1).peer(node.peer(rank.next())));
        rank.until("the sleepers to wake", || {
            sleepers.iter().all(|s| s.is_finished()).then_some(())
        });
        assert_eq!(sleepers.map(|sleeper| sleeper.join().unwrap()), [Ok(1); 2]);
        node.arrives(&received, 1);
        node.wait(&sent);
        node
    });
    close(rank, nodes.into_iter().chain([later]));
}

/// Two threads add to the counter at once, each through its own endpoint, and a third waits on it.
fn region_counts_two_endpoints(rank: Rank) {
    const WRITES: u64 = 500;
    let nodes: [Node; 2] = open(rank, FI_RMA | FI_RMA_EVENT);
    let target = nodes[0].expose(nodes[0].buffer(8 * nodes.len()));
    let counter = rank.supported(nodes[0].domain.counter());
    rank.supported(target.region.bind(&counter, FI_REMOTE_WRITE));
    rank.barrier();

    let (total, is_over) = (WRITES * nodes.len() as u64, AtomicBool::new(false));
    let write_and_serve = |index: usize| {
        let (node, window) = (&nodes[index], target.remote.slice(8 * index, 8));
        for seed in 1..=WRITES {
            node.run(write(&node.filled(8, seed), window).flags(FI_DELIVERY_COMPLETE));
        }
        node.until("the other rank", || is_over.load(Ordering::Relaxed).then_some(()));
    };
    thread::scope(|scope| {
        (0..nodes.len()).for_each(|index| _ = scope.spawn(move || write_and_serve(index)));
        counter.wait(total, FOREVER_MS).unwrap();
        (0..nodes.len()).for_each(|index| target.buffer.slice(8 * index, 8).check(WRITES));
        rank.barrier();
        is_over.store(true, Ordering::Relaxed);
    });
    assert_eq!(counter.read(), (total, 0), "successes and errors");
    close(rank, nodes);
}

/// Each region is written through a third endpoint and then closed. Enough are open at once to
/// make a table of them grow.
fn regions_come_and_go(rank: Rank) {
    let nodes: [Node; 3] = open(rank, Setup::new(FI_TAGGED | FI_RMA).delivered());
    let (node, busy) = nodes.split_first().unwrap();
    during_traffic(busy, || {
        for round in each(0..10) {
            let buffer = node.buffer(5001);
            let register = |_| node.domain.register(&buffer, FI_REMOTE_WRITE).unwrap();
            let regions: Vec<_> = (0..=20 * round).map(register).collect();
            node.run(write(&node.filled(5001, round), swap(node, regions.last().unwrap().window)));
            swap(node, ());
            buffer.check(round);
        }
    });
    close(rank, nodes);
}

/// Rank 0 writes through two endpoints until it is refused. Once `fi_close` has returned on rank 1,
/// neither of the threads that serve those writes may touch the memory.
fn region_closes_under_writes(rank: Rank) {
    let nodes: [Node; 2] = open(rank, Setup::new(FI_RMA).delivered());
    for len in each([8, 5001, 100_003, MIB + 5].repeat(3)) {
        if rank.is(0) {
            let window: Window = rank.hear(1);
            let write_until_refused = |index: usize| {
                let node = &nodes[index];
                let transfer = write(&node.filled(len, 1), window.slice(index * len, len));
                while node.outcome(&node.post(transfer.clone())).err == FI_SUCCESS {}
            };
            thread::scope(|scope| {
                scope.spawn(|| write_until_refused(1));
                write_until_refused(0);
            });
            rank.tell(1, ());
        } else {
            let buffer = nodes[0].buffer(2 * len);
            let region = nodes[0].domain.register(&buffer, FI_REMOTE_WRITE).unwrap();
            rank.tell(0, region.window);
            beside_sleepers(&nodes, || {
                let expected = pattern(1, len).repeat(2);
                rank.until("both writers", || (buffer.load() == expected).then_some(()));
                drop(region);
                buffer.poison();
                rank.hear::<()>(0);
            });
            buffer.check_untouched();
        }
    }
    close(rank, nodes);
}

/// The busy endpoints share the address vector, which grows under them and reuses its numbers.
fn addresses_come_and_go(rank: Rank) {
    let nodes: [Node; 2] = open(rank, FI_TAGGED | FI_DIRECTED_RECV | FI_SOURCE);
    let node = nodes[0].sibling_with_own_queue(FI_WAIT_NONE);
    let unused: Vec<_> = (0..20).map(|_| node.sibling(|_| {})).collect();
    let mut names: Vec<_> = unused.iter().map(|unused| unused.ep.name()).collect();
    names.push(swap(&node, node.ep.name()));
    during_traffic(&nodes, || {
        for round in each(0..10) {
            let addresses = node.av.insert_all(&names[names.len() - 1 - 2 * round..]).unwrap();
            let (peer, tag) = (*addresses.last().unwrap(), round as u64);
            let receive = node.expect(5001, |recv| recv.tag(tag).peer(peer));
            swap(&node, ());
            node.run(send(&node.filled(5001, tag)).tag(tag).peer(peer));
            assert_eq!(node.arrives(&receive, tag).source, peer);
            swap(&node, ());
            addresses.into_iter().for_each(|address| node.av.remove(address).unwrap());
            swap(&node, ());
        }
    });
    close(rank, nodes);
}
