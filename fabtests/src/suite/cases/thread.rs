//! Several threads in one process (`fi_domain(3)`).

use std::sync::Barrier;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(one_endpoint).any_memory(),
    case!(a_domain_each).any_memory(),
    case!(registering_while_moving),
    case!(posting_past_a_sleeper),
    case!(taking_turns),
    case!(threads_that_exit),
    case!(name_before_enable).ranks(1).network(),
];

const THREADS: u64 = 3;

/// Trades messages under tags that no other thread uses.
fn trade_messages(node: &Node, thread: u64) {
    for round in each(0..60) {
        node.trade([8, 41, 5001, 100_003][round as usize % 4], thread << 32 | round);
    }
}

fn one_endpoint(rank: Rank) {
    let node = &rank.join(Setup::new(FI_TAGGED).thread_safe());
    thread::scope(|scope| {
        (0..THREADS).for_each(|thread| _ = scope.spawn(move || trade_messages(node, thread)))
    });
}

fn a_domain_each(rank: Rank) {
    let nodes: Vec<_> = (0..THREADS).map(|_| rank.join(FI_TAGGED)).collect();
    thread::scope(|scope| {
        (0..)
            .zip(&nodes)
            .for_each(|(thread, node)| _ = scope.spawn(move || trade_messages(node, thread)))
    });
}

fn registering_while_moving(rank: Rank) {
    let node = rank.join(Setup::new(FI_RMA).delivered().thread_safe());
    let target = node.expose(node.buffer(5001));
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            (0..200).for_each(|seed| _ = node.run(write(&node.filled(5001, seed), target.remote)))
        });
        node.until("the writer", || {
            node.domain.register(&node.buffer(64), FI_REMOTE_WRITE).unwrap();
            writer.is_finished().then_some(())
        });
    });
    rank.barrier();
    target.buffer.check(199);
}

/// A thread asleep in `fi_cq_sread` holds no lock, and wakes for what another thread posts.
fn posting_past_a_sleeper(rank: Rank) {
    let node = rank.join(Setup::new(FI_TAGGED).thread_safe().waiting(FI_WAIT_UNSPEC));
    node.trade(8, 1);
    rank.barrier();
    if rank.is(1) {
        node.take(100_003, 2);
        return;
    }
    let transfer = send(&node.filled(100_003, 2)).tag(2).peer(node.peer(1));
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| node.cq.sread(10_000));
        thread::sleep(Duration::from_millis(20));
        let sent = rank.until("room to send", || node.ep.post(&transfer).ok());
        assert_eq!(sleeper.join().unwrap(), Ok(1));
        node.wait(&sent);
    });
}

/// A receive and a send that one thread has posted, for another to complete.
struct Trade {
    receive: (Op, Buffer),
    send: Op,
    tag: u64,
}

impl Trade {
    fn post(node: &Node, tag: u64) -> Trade {
        let len = FEW_SIZES[tag as usize % 5];
        Trade { receive: node.expect(len, |recv| recv.tag(tag)), send: node.give(len, tag), tag }
    }

    fn complete(self, node: &Node) {
        node.arrives(&self.receive, self.tag);
        node.wait(&self.send);
    }
}

/// Even `FI_THREAD_DOMAIN` allows any thread to call, so long as they do it one at a time.
const MODELS: [fi_threading; 2] = [FI_THREAD_DOMAIN, FI_THREAD_SAFE];

/// Two threads hand one endpoint back and forth. Each completes what the other posted, and some
/// turns are long enough for a provider to take the thread for the endpoint's only user.
fn taking_turns(rank: Rank) {
    const TURNS: u64 = 40;
    for threading in each(MODELS) {
        let node = &rank.join(Setup::new(FI_TAGGED).threading(threading));
        let take_turns = |mine: Receiver<Trade>, theirs: Sender<Trade>| {
            for trade in mine {
                let turn = trade.tag + 1;
                trade.complete(node);
                if turn == TURNS {
                    break;
                }
                (0..if turn % 9 == 0 { 100 } else { 0 }).for_each(|_| node.trade(8, TURNS));
                theirs.send(Trade::post(node, turn)).unwrap();
            }
        };
        let ((to_first, first), (to_second, second)) = (mpsc::channel(), mpsc::channel());
        to_second.send(Trade::post(node, 0)).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| take_turns(second, to_first));
            take_turns(first, to_second);
        });
    }
}

/// Each thread is gone before its operations complete, and so is the one that opened the endpoint.
fn threads_that_exit(rank: Rank) {
    fn on_a_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
        thread::scope(|scope| scope.spawn(work).join().unwrap())
    }
    for threading in each(MODELS) {
        let node = on_a_new_thread(|| rank.join(Setup::new(FI_TAGGED).threading(threading)));
        for tag in each(0..20) {
            let trade = on_a_new_thread(|| Trade::post(&node, tag));
            on_a_new_thread(|| trade.complete(&node));
        }
    }
}

/// Control calls are thread safe before `fi_enable` too. An address with no port leaves the
/// provider to choose one, and every caller must be given the same.
fn name_before_enable(rank: Rank) {
    let setup = listening_at(FI_MSG | FI_MULTI_RECV, c"127.0.0.1", Some(0)).thread_safe();
    let node = rank.open(setup.hint(|hints| hints.addr_format = FI_SOCKADDR_IN));
    let counter = node.domain.counter().unwrap();
    for round in each(0..150) {
        let ep = node.domain.endpoint(&node.av, &node.cq, &node.cq, 0).unwrap();
        rank.supported(ep.set_name(&node.info.source()));
        let (start, enables_early) = (Barrier::new(3), round % 3 == 0);
        let ask = || {
            start.wait();
            ep.name()
        };
        let names = thread::scope(|scope| {
            let askers = [scope.spawn(ask), scope.spawn(ask)];
            start.wait();
            ep.set_option(FI_OPT_MIN_MULTI_RECV, &123usize.to_ne_bytes()).unwrap();
            ep.bind_counter(&counter, FI_SEND).unwrap();
            if enables_early {
                ep.enable().unwrap();
            }
            askers.map(|asker| asker.join().unwrap())
        });
        if !enables_early {
            ep.enable().unwrap();
        }
        assert_eq!(names, [ep.name(), ep.name()], "the names before and after fi_enable");
        assert_eq!(ep.size_option(FI_OPT_MIN_MULTI_RECV), Ok(123));
    }
}
