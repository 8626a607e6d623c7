//! Obstacles on the inline path, which opens only after many calls by one thread.
//!
//! One process has both ends, so that a case decides exactly when each of them polls.

use std::thread;
use std::time::Duration;

use super::prelude::*;

pub const CASES: &[Case] = &[
    case!(backlog_is_not_overtaken).ranks(1).weft_only(),
    case!(fence_is_not_overtaken).ranks(1).weft_only(),
    case!(counters_bound_late).ranks(1).weft_only(),
    case!(reused_address).ranks(1).weft_only(),
    case!(lost_peer).ranks(1).weft_only(),
    case!(error_keeps_its_place).ranks(1).weft_only(),
    case!(write_with_data_keeps_its_place).ranks(1).weft_only(),
    case!(silent_receive).ranks(1).weft_only(),
    case!(every_endpoint_of_a_queue_is_polled).ranks(1).weft_only(),
    case!(second_thread).ranks(1).weft_only(),
    case!(replies_outlast_the_last_poll)
        .ranks(1)
        .weft_only()
        .environment(|_| vec![("FI_WEFT_SHM_BUDGET", "0")]),
    case!(rare_polls_take_everything).ranks(1).weft_only(),
    case!(rare_polls_end_a_cancel).ranks(1).weft_only(),
];

/// Longer than a tick of the kernel's clock.
const RARELY: Duration = Duration::from_millis(20);

/// A sender and a receiver, each with a queue of its own.
struct Pair {
    sender: Node,
    receiver: Node,
    to: fi_addr_t,
}

fn setup() -> Setup {
    Setup::new(FI_TAGGED | FI_RMA | FI_FENCE | FI_DIRECTED_RECV)
}

/// Fails unless `op` is the one entry that the next read hands out.
#[track_caller]
fn next_is(node: &Node, op: &Op) -> Completion {
    assert_eq!(node.cq.poll_up_to(1), Ok(1));
    op.take().expect("another entry came first")
}

impl Pair {
    /// Both ends are on the inline path.
    fn warm(rank: Rank, setup: Setup) -> Pair {
        if !shares_memory(rank) {
            rank.skip("only shared memory has an inline path");
        }
        let (sender, receiver) = (rank.open(setup.clone()), rank.open(setup));
        let to = sender.av.insert(&receiver.ep.name()).unwrap();
        let pair = Pair { sender, receiver, to };
        pair.warm_up();
        pair
    }

    /// The first message connects, and the second sets the inline link.
    fn warm_up(&self) {
        for _ in 0..2 {
            self.pass(0);
            spin(&self.sender);
            spin(&self.receiver);
        }
    }

    fn give(&self, len: usize, tag: u64, flags: u64) -> Op {
        let message = send(&self.sender.filled(len, tag)).tag(tag);
        self.sender.post(message.flags(FI_COMPLETION | flags).peer(self.to))
    }

    /// Receives the next message that `ignore` lets through, which must have `tag`.
    #[track_caller]
    fn take(&self, len: usize, tag: u64, ignore: u64) {
        let shape = |recv: Transfer| recv.tag(tag).ignore(ignore).flags(FI_COMPLETION);
        let posted = self.receiver.expect(len, shape);
        self.receiver.until("a message", || {
            self.sender.poll();
            posted.0.is_done().then_some(())
        });
        assert_eq!(self.receiver.arrives(&posted, tag).tag, tag);
    }

    #[track_caller]
    fn pass(&self, tag: u64) {
        let sent = self.give(8, tag, 0);
        self.take(8, tag, 0);
        self.sender.wait(&sent);
    }

    /// Memory of the receiver's that the sender may read and write.
    fn expose(&self, len: usize) -> (Buffer, Region) {
        let buffer = self.receiver.filled(len, 0);
        let region = self.receiver.domain.register(&buffer, FI_REMOTE_READ | FI_REMOTE_WRITE);
        (buffer, region.unwrap())
    }
}

/// The long messages run out of credit while there is still enough for a short one.
fn backlog_is_not_overtaken(rank: Rank) {
    let pair = Pair::warm(rank, setup());
    let messages = || (1..).zip([8000; 20].into_iter().chain([8]));
    let sends: Vec<_> = messages().map(|(tag, len)| pair.give(len, tag, 0)).collect();
    messages().for_each(|(tag, len)| pair.take(len, tag, !0));
    pair.sender.wait_all(&sends);
}

fn fence_is_not_overtaken(rank: Rank) {
    let pair = Pair::warm(rank, setup());
    let sends = [(1, FI_MATCH_COMPLETE), (2, FI_FENCE), (3, 0)].map(|(tag, flags)| {
        let sent = pair.give(8, tag, flags);
        spin(&pair.sender);
        spin(&pair.receiver);
        sent
    });
    assert!(!sends.iter().any(Op::is_done), "a send has not waited");
    (1..=3).for_each(|tag| pair.take(8, tag, !0));
    pair.sender.wait_all(&sends);
}

fn counters_bound_late(rank: Rank) {
    let pair = Pair::warm(rank, setup());
    let counters = [(&pair.sender, FI_SEND), (&pair.receiver, FI_RECV)].map(|(node, flags)| {
        let counter = node.domain.counter().unwrap();
        node.ep.bind_counter(&counter, flags).unwrap();
        spin(node);
        counter
    });
    pair.warm_up();
    pair.warm_up();
    assert_eq!(counters.each_ref().map(Counter::read), [(4, 0); 2]);
}

fn reused_address(rank: Rank) {
    let Pair { sender, receiver: former, to } = Pair::warm(rank, setup());
    sender.av.remove(to).unwrap();
    assert_eq!(code(sender.try_post(send(&sender.buffer(8)).tag(1).peer(to))), FI_EINVAL);
    let receiver = rank.open(setup());
    assert_eq!(sender.av.insert(&receiver.ep.name()), Ok(to));
    Pair { sender, receiver, to }.warm_up();
    former.wait_error(&former.post(peek(0).ignore(!0)), FI_ENOMSG);
}

/// The next peer gets the number and the position of the lost link.
fn lost_peer(rank: Rank) {
    let Pair { sender, receiver, to: lost } = Pair::warm(rank, setup());
    let (directed, _) = sender.expect(8, |recv| recv.tag(1).peer(lost));
    drop(receiver);
    sender.wait_error(&directed, FI_ECONNRESET);
    let receiver = rank.open(setup());
    let to = sender.av.insert(&receiver.ep.name()).unwrap();
    let pair = Pair { sender, receiver, to };
    pair.warm_up();
    let sent = pair.sender.post(send(&pair.sender.buffer(8)).tag(1).peer(lost));
    pair.sender.wait_error(&sent, FI_ECONNRESET);
}

fn error_keeps_its_place(rank: Rank) {
    let pair = Pair::warm(rank, setup());
    let node = &pair.receiver;
    let [first, short, third, cancelled, last] =
        [8, 4, 8, 8, 8].map(|len| node.expect(len, |recv| recv.tag(1)).0);
    let mut sends = vec![pair.give(8, 1, 0), pair.give(8, 1, 0), pair.give(8, 1, 0)];
    for (op, err) in [(&first, FI_SUCCESS), (&short, FI_ETRUNC), (&third, FI_SUCCESS)] {
        assert_eq!(next_is(node, op).err, err);
    }
    spin(node);
    node.ep.cancel(&cancelled).unwrap();
    node.cq.progress();
    sends.push(pair.give(8, 1, 0));
    assert_eq!(next_is(node, &cancelled).err, FI_ECANCELED);
    assert_eq!(next_is(node, &last).err, FI_SUCCESS);
    pair.sender.wait_all(&sends);
}

/// The second write's entry waits in the queue when the message comes.
fn write_with_data_keeps_its_place(rank: Rank) {
    let pair = Pair::warm(rank, setup());
    let Pair { sender, receiver, to } = &pair;
    let ((_buffer, region), word) = (pair.expose(8), sender.filled(8, 1));
    let next_is_write = |data| {
        assert_eq!(receiver.cq.poll_up_to(1), Ok(1));
        assert_eq!(receiver.cq.take_unsolicited().map(|entry| entry.data), Some(data));
    };
    for _ in 0..3 {
        let (message, _) = receiver.expect(8, |recv| recv.tag(1));
        spin(receiver);
        let writes =
            [1, 2].map(|data| sender.post(write(&word, region.window).data(data).peer(*to)));
        next_is_write(1);
        let sent = pair.give(8, 1, 0);
        next_is_write(2);
        next_is(receiver, &message);
        sender.wait_all(writes.iter().chain([&sent]));
    }
}

fn silent_receive(rank: Rank) {
    let pair = Pair::warm(rank, Setup { selective: true, ..setup() });
    for tag in 1..4 {
        let (_, buffer) = pair.receiver.expect(8, |recv| recv.tag(tag));
        spin(&pair.receiver);
        pair.sender.wait(&pair.give(8, tag, 0));
        assert_eq!(pair.receiver.cq.poll_up_to(1), Ok(0));
        buffer.check(tag);
    }
}

fn every_endpoint_of_a_queue_is_polled(rank: Rank) {
    let pair = Pair::warm(rank, setup());
    let Pair { sender, receiver, .. } = &pair;
    let sibling = receiver.sibling(|_| ());
    let ends = [receiver, &sibling].map(|end| (end, sender.av.insert(&end.ep.name()).unwrap()));
    for tag in 1..10 {
        for (end, to) in ends {
            let posted = end.expect(8, |recv| recv.tag(tag));
            spin(receiver);
            sender.run(send(&sender.filled(8, tag)).tag(tag).peer(to));
            // The first message also connects.
            if tag > 1 {
                assert_eq!(receiver.cq.poll_up_to(1), Ok(1));
            }
            end.arrives(&posted, tag);
        }
    }
}

/// Each thread earns the bias again and again, and loses it to the other.
fn second_thread(rank: Rank) {
    let pair = Pair::warm(rank, setup().thread_safe());
    let run = |first: u64| {
        for tag in first..first + 200 {
            pair.pass(tag);
            if tag % 20 == 0 {
                spin(&pair.sender);
                spin(&pair.receiver);
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| run(1000));
        run(2000);
    });
    pair.sender.assert_no_unsolicited();
    pair.receiver.assert_no_unsolicited();
}

/// The replies do not fit the ring, and the read that finds the message is the target's last call.
fn replies_outlast_the_last_poll(rank: Rank) {
    let pair = Pair::warm(rank, setup());
    let Pair { sender, receiver, to } = &pair;
    let (_buffer, region) = pair.expose(1000);
    for _ in 0..3 {
        let (message, _) = receiver.expect(8, |recv| recv.tag(1));
        let results = [(); 32].map(|()| sender.buffer(1000));
        spin(receiver);
        let reads = results.each_ref().map(|into| sender.post(read(into, region.window).peer(*to)));
        let sent = pair.give(8, 1, 0);
        receiver.rank.until("the message", || {
            receiver.cq.poll_up_to(1).unwrap();
            message.take()
        });
        sender.wait_all(reads.iter().chain([&sent]));
        results.iter().for_each(|result| result.check(0));
    }
}

/// A target that was polling hard goes off to compute.
fn rare_polls_take_everything(rank: Rank) {
    let pair = Pair::warm(rank, setup());
    let Pair { sender, receiver, to } = &pair;
    let (target, region) = pair.expose(8);
    let (early, last) = (sender.filled(8, 1), sender.filled(8, 2));
    (0..10).for_each(|_| spin(receiver));
    for word in [&early; 900].into_iter().chain([&last]) {
        sender.post(write(word, region.window).form(Form::Inject).peer(*to));
    }
    for _ in 0..4 {
        thread::sleep(RARELY);
        receiver.cq.poll().unwrap();
    }
    target.check(2);
}

/// The receiver never answers, so the send ends after half a second.
fn rare_polls_end_a_cancel(rank: Rank) {
    let pair = Pair::warm(rank, setup());
    let sent = pair.give(MIB, 1, 0);
    pair.sender.ep.cancel(&sent).unwrap();
    (0..30).for_each(|_| spin(&pair.sender));
    let ended = (0..30).find_map(|_| {
        thread::sleep(RARELY);
        pair.sender.cq.poll().unwrap();
        sent.take()
    });
    assert_eq!(ended.map(|entry| entry.err), Some(FI_ECANCELED));
}
