//! One of the eight processes that carry the traffic. It sleeps whenever it has nothing to do.

use std::collections::VecDeque;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use libfabric_sys::*;

use super::later_endpoint::open_under_a_sleeper;
use super::protocol::*;
use super::traffic::{IN_ORDER, MAX_LEN, Message, ReceiveMode, UNWANTED, any_len};
use crate::api::*;
use crate::job::{Rank, each, usage};
use crate::node::{Node, Setup};
use crate::os::{self, Host};

/// Each peer has its own part of a worker's region: a counter, then room to write.
const PART: usize = 8 + MAX_LEN;

/// No message has it, so a receive for it ends only when its peer is lost.
const NEVER_SENT: u64 = u64::MAX;

struct Peer {
    info: PeerInfo,
    addr: fi_addr_t,
    /// Our counter in its region, unless an addition may have been lost.
    count: Option<u64>,
}

/// One thing to do with a peer.
#[derive(Clone, Copy, Debug)]
enum Step {
    Send(Message),
    Receive(Message),
    /// Looks for the message again and again until it is there.
    Peek(Message),
    Write {
        len: usize,
        seed: u64,
    },
    ReadBack {
        len: usize,
        seed: u64,
    },
    Add,
    /// A send that waits for its receive, by its length or by its level, until it is cancelled.
    Unwanted {
        is_long: bool,
    },
    AwaitLoss,
}

/// A step that has been posted.
struct Pending {
    peer: usize,
    step: Step,
    op: Op,
    buffer: Buffer,
}

struct Worker {
    node: Node,
    /// By rank.
    peers: Vec<Option<Peer>>,
    pending: Vec<Pending>,
    /// Peeks that found nothing, to be repeated after a sleep.
    missed: Vec<(usize, Step)>,
    last_reset: Instant,
    totals: Totals,
}

pub(super) fn work(rank: Rank) {
    let host: Option<Host> = await_message(rank, 0, || thread::sleep(Duration::from_millis(2)));
    if let Some(host) = &host {
        host.enter();
    }
    // Once the provider is loaded, since its files may be for root alone.
    rank.provider();
    _ = os::become_nobody();
    if rank.index().is_multiple_of(3) {
        os::set_variable("FI_WEFT_TCP_THREADS", "1");
    }
    let caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_SOURCE;
    let progress = [FI_PROGRESS_MANUAL, FI_PROGRESS_AUTO][rank.index() % 2];
    let threading = [FI_THREAD_DOMAIN, FI_THREAD_SAFE][rank.index() / 2 % 2];
    let setup = Setup::new(caps).hint(|hints| hints.domain.data_progress = progress);
    let node = rank.open(setup.threading(threading).waiting(FI_WAIT_UNSPEC));
    let memory = node.buffer(RANKS * PART);
    let region = node.domain.register(&memory, FI_REMOTE_READ | FI_REMOTE_WRITE).unwrap();
    rank.tell(0, Status::Started(PeerInfo { name: node.ep.name(), window: region.window }));

    let peers = (0..RANKS).map(|_| None).collect();
    let (pending, missed, totals) = Default::default();
    let mut worker = Worker { node, peers, pending, missed, last_reset: Instant::now(), totals };
    let mut last: Option<Round> = None;
    while let Some(round) = await_message::<Option<Round>>(rank, 0, || worker.sleep()) {
        for _ in each([(round.number, round.fault, last.as_ref().map(|last| last.fault))]) {
            worker.prepare(&round, last.as_ref());
            rank.tell(0, Status::Ready);
            await_message::<()>(rank, 0, || worker.sleep());
            rank.tell(0, Status::Done(worker.run_round(&round)));
        }
        last = Some(round);
    }
}

impl Worker {
    fn sleep(&self) {
        let slept = code(self.node.cq.sread(20));
        assert!(matches!(slept, FI_SUCCESS | FI_EAGAIN), "fi_cq_sread failed with {slept}");
    }

    fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let own = self.node.rank.index();
        WORKERS.filter(move |&other| other != own)
    }

    fn peer(&mut self, rank: usize) -> &mut Peer {
        self.peers[rank].as_mut().unwrap()
    }

    /// Checks that nothing is left of the last round, and inserts anew the peers that it lost.
    fn prepare(&mut self, round: &Round, last: Option<&Round>) {
        let node = &self.node;
        node.assert_no_unsolicited();
        // A peer that was lost may have sent a message in full, and not have got to cancelling it.
        for other in self.others() {
            if last.is_some_and(|last| last.fault.separates(node.rank.index(), other))
                && let Some(lost) = &self.peers[other]
            {
                _ = node.outcome(&node.post(peek(UNWANTED).peer(lost.addr).flags(FI_DISCARD)));
            }
        }
        // A sender that got no answer to its cancel has gone on, and its word may be on its way.
        let start = Instant::now();
        node.until("cancelled messages to go", || {
            let left = node.outcome(&node.post(peek(0).ignore(u64::MAX)));
            let may_go = left.tag == UNWANTED && start.elapsed() < ROUND_TIMEOUT;
            assert!(left.err == FI_ENOMSG || may_go, "left over: {left:?}");
            (left.err == FI_ENOMSG).then_some(())
        });
        if node.info.domain().threading == FI_THREAD_SAFE && round.number % 4 == 1 {
            open_under_a_sleeper(node, any_len(&mut round.random(0, node.rank.index())));
            self.totals.later_endpoints += 1;
        }
        for other in self.others() {
            if last.is_none_or(|last| last.fault.separates(node.rank.index(), other)) {
                self.peers[other].take().inspect(|lost| node.av.remove(lost.addr).unwrap());
                let info = round.peers[other - 1].clone();
                let addr = node.av.insert(&info.name).unwrap();
                self.peers[other] = Some(Peer { info, addr, count: None });
            }
        }
    }

    /// For each peer, one queue of sends, one of receives and one of the rest.
    fn script(&self, round: &Round, random: &mut Rng) -> Vec<(usize, VecDeque<Step>)> {
        let (own, mut queues) = (self.node.rank.index(), Vec::new());
        for other in self.others() {
            let take = |message: Message| match message.mode {
                ReceiveMode::Claimed => Step::Peek(message),
                _ => Step::Receive(message),
            };
            let write = Step::Write { len: any_len(random).max(1), seed: random.u64(..) };
            let loss = round.fault.separates(own, other).then_some(Step::AwaitLoss);
            queues.push((other, round.messages(own, other).into_iter().map(Step::Send).collect()));
            queues.push((other, round.messages(other, own).into_iter().map(take).collect()));
            let is_long = random.u8(..4) == 0;
            let unwanted = (random.u8(..4) == 0).then_some(Step::Unwanted { is_long });
            queues.push((
                other,
                [write, Step::Add].into_iter().chain(unwanted).chain(loss).collect(),
            ));
        }
        queues
    }

    /// What a reset drops is lost if its sender calls `_exit` before sending it again.
    fn reset_if_due(&mut self, round: &Round) {
        if self.last_reset.elapsed() >= RESET_PERIOD
            && !matches!(round.fault, InjectedFault::Exit(_))
        {
            self.totals.resets += os::reset_connections() as u64;
            self.last_reset = Instant::now();
        }
    }

    fn run_round(&mut self, round: &Round) -> Totals {
        let (own, start) = (self.node.rank.index(), Instant::now());
        let mut random = round.random(own, own);
        let mut queues = self.script(round, &mut random);
        while !queues.is_empty() {
            let position = random.usize(..queues.len());
            match queues[position].1.pop_front() {
                Some(step) => self.begin(queues[position].0, step),
                None => drop(queues.swap_remove(position)),
            }
            if random.u8(..16) == 0 {
                self.reset_if_due(round);
                self.node.poll();
            }
        }
        for Pending { step, op, .. } in &self.pending {
            if matches!(step, Step::Unwanted { .. }) {
                // It may have failed already.
                _ = self.node.ep.cancel(op);
            }
        }
        while self.handle_completions(round) {
            self.reset_if_due(round);
            let is_sending =
                self.pending.iter().any(|pending| matches!(pending.step, Step::Send(_)));
            if matches!(round.fault, InjectedFault::Exit(victim) if victim == own) && !is_sending {
                self.node.rank.exit_at_once();
            }
            if start.elapsed() > ROUND_TIMEOUT {
                let stuck = self.pending.iter().map(|pending| (pending.peer, pending.step));
                panic!(
                    "hung on {:x?}",
                    stuck.chain(self.missed.clone()).take(8).collect::<Vec<_>>()
                );
            }
            if !self.pending.iter().any(|pending| pending.op.is_done()) {
                self.sleep();
                for (peer, step) in std::mem::take(&mut self.missed) {
                    self.begin(peer, step);
                }
                while self.node.cq.poll().unwrap() > 0 {}
            }
        }
        os::trim_heap();
        let (memory, descriptors) = (usage::resident_bytes(), usage::descriptors());
        Totals { memory, descriptors, ..std::mem::take(&mut self.totals) }
    }

    fn begin(&mut self, peer: usize, step: Step) {
        let part = self.peer(peer).info.window.slice(self.node.rank.index() * PART, PART);
        let node = &self.node;
        let tag =
            |message: Message| Some(message.tag).filter(|_| message.mode != ReceiveMode::Untagged);
        let buffer = match step {
            Step::Send(message) | Step::Receive(message) => {
                node.scattered(message.len, message.pieces)
            }
            Step::Write { len, .. } | Step::ReadBack { len, .. } => node.buffer(len),
            Step::Unwanted { is_long: true } => node.buffer(MAX_LEN),
            Step::Peek(_) | Step::Add | Step::Unwanted { .. } | Step::AwaitLoss => node.buffer(8),
        };
        let transfer = match step {
            Step::Send(message) => {
                buffer.fill(message.tag);
                send(&buffer).tag(tag(message)).data(message.tag).flags(message.flags)
            }
            Step::Receive(message @ Message { mode: ReceiveMode::InOrder, .. }) => {
                recv(&buffer).tag(message.tag).ignore(IN_ORDER - 1)
            }
            Step::Receive(message) => recv(&buffer).tag(tag(message)),
            Step::Peek(message) => peek(message.tag).flags(FI_CLAIM),
            Step::Write { len, seed } => {
                buffer.fill(seed);
                write(&buffer, part.slice(8, len))
            }
            Step::ReadBack { len, .. } => read(&buffer, part.slice(8, len)),
            Step::Add => {
                let one = node.holding(&1u64.to_ne_bytes());
                atomic(FI_SUM, FI_UINT64, &one, part.slice(0, 8)).fetch(&buffer)
            }
            Step::Unwanted { is_long } => {
                send(&buffer).tag(UNWANTED).flags(if is_long { 0 } else { FI_MATCH_COMPLETE })
            }
            Step::AwaitLoss => recv(&buffer).tag(NEVER_SENT),
        };
        self.post(peer, step, transfer, buffer);
    }

    fn post(&mut self, peer: usize, step: Step, transfer: Transfer, buffer: Buffer) {
        let addr = self.peer(peer).addr;
        let op = self.node.post(transfer.peer(addr));
        self.pending.push(Pending { peer, step, op, buffer });
    }

    /// Checks what has completed, and posts what follows from it. False once nothing is left.
    fn handle_completions(&mut self, round: &Round) -> bool {
        let done: Vec<_> = self.pending.extract_if(.., |pending| pending.op.is_done()).collect();
        for pending in done {
            let (peer, completion) = (pending.peer, pending.op.take().unwrap());
            for _ in each([(peer, pending.step)]) {
                match completion.err {
                    FI_SUCCESS => self.check(&pending, &completion),
                    FI_ENOMSG => self.missed.push((peer, pending.step)),
                    FI_ECANCELED if matches!(pending.step, Step::Unwanted { .. }) => {
                        self.totals.cancels += 1
                    }
                    _ => {
                        let was_reported_sent = matches!(round.fault, InjectedFault::Exit(_))
                            && matches!(pending.step, Step::Receive(_) | Step::Peek(_));
                        let is_lost = round.fault.separates(self.node.rank.index(), peer);
                        assert!(is_lost && !was_reported_sent, "{completion:?}");
                        self.totals.failures += 1;
                    }
                }
            }
        }
        !self.pending.is_empty() || !self.missed.is_empty()
    }

    fn check(&mut self, &Pending { peer, step, ref op, ref buffer }: &Pending, done: &Completion) {
        self.totals.operations += 1;
        match step {
            Step::Send(_) => {}
            Step::Receive(message) => {
                let expected = (message.tag, message.len, self.peer(peer).addr);
                assert_eq!((done.data, done.len, done.source), expected);
                buffer.check(message.tag);
                self.totals.bytes += message.len as u64;
            }
            Step::Peek(message) => {
                let buffer = self.node.scattered(done.len, message.pieces);
                self.post(peer, Step::Receive(message), claim(op, &buffer), buffer);
            }
            Step::Write { len, seed } => self.begin(peer, Step::ReadBack { len, seed }),
            Step::ReadBack { len, seed } => {
                buffer.check(seed);
                self.totals.bytes += len as u64;
            }
            Step::Add => {
                let old = u64::from_ne_bytes(buffer.load().try_into().unwrap());
                let known = self.peer(peer).count.replace(old + 1);
                assert!(known.is_none_or(|known| known == old), "counted {old}, not {known:?}");
            }
            Step::Unwanted { .. } => panic!("a send that nobody received has succeeded"),
            Step::AwaitLoss => panic!("a message that nobody sent: {done:?}"),
        }
    }
}
