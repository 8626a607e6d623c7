//! An endpoint that is ready to use, with the operations that cases are written in.
//!
//! Whatever goes wrong here fails the job, and names the line of the script.

mod setup;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use libfabric_sys::*;
pub use setup::{Setup, Shape};

use crate::api::*;
use crate::job::{Progress, Rank};

/// The shape that [`Rank::join`] gives every node.
static JOINED_SHAPE: Mutex<Shape> = Mutex::new(Shape::Plain);

/// An enabled endpoint and everything that it is bound to.
pub struct Node {
    pub ep: Endpoint,
    pub cq: Cq,
    /// The same as `cq`, unless the setup asks for separate queues.
    pub rx_cq: Cq,
    /// As the setup lists them.
    pub counters: Vec<Counter>,
    pub av: Av,
    pub domain: Domain,
    pub fabric: Fabric,
    pub info: Info,
    pub rank: Rank,
    /// Where the events of its connection go, if it has one.
    pub eq: Option<Eq>,
    shape: Shape,
    peers: Mutex<Vec<fi_addr_t>>,
}

/// A buffer that peers may read and write, and the next rank's counterpart.
pub struct Exposed {
    /// This rank's.
    pub region: Region,
    /// This rank's.
    pub buffer: Buffer,
    /// The next rank's.
    pub remote: Window,
}

impl Rank {
    /// Opens a node on every rank and exchanges addresses. It is polled whenever this rank waits for
    /// another, stays open until all have finished, and must by then have had no stray completion.
    #[track_caller]
    pub fn join(self, setup: impl Into<Setup>) -> Arc<Node> {
        let (setup, shape) = (setup.into(), *JOINED_SHAPE.lock().unwrap());
        let node =
            self.adopt(self.open(if shape == Shape::Plain { setup } else { setup.shaped(shape) }));
        node.exchange_addresses();
        node
    }

    /// Runs a `script` whose joined nodes have this `shape`, and closes them.
    pub fn reshaped(self, shape: Shape, script: fn(Rank)) {
        *JOINED_SHAPE.lock().unwrap() = shape;
        script(self);
        self.leave();
        *JOINED_SHAPE.lock().unwrap() = Shape::Plain;
    }

    /// Waits for the next event on `eq`, which must be of this `kind`.
    #[track_caller]
    pub fn event(self, eq: &Eq, kind: u32) -> Event {
        let event = self.until("an event", || match eq.event(self.provider(), 100) {
            Err(Error { code: FI_EAGAIN, .. }) => None,
            event => Some(event.unwrap()),
        });
        assert_eq!(event.kind, kind, "the kind of event, with error {}", event.err);
        event
    }

    /// Polls `node` during every later wait, and keeps it open until all ranks have finished.
    pub fn adopt(self, node: Node) -> Arc<Node> {
        let node = Arc::new(node);
        self.keep_polling(node.clone());
        node
    }

    /// Opens a node that knows no peer, is polled only by its own methods, and closes on drop.
    #[track_caller]
    pub fn open(self, setup: impl Into<Setup>) -> Node {
        self.supported(Node::open(self, &setup.into()))
    }

    /// The value of a call, which a provider without the feature may have refused.
    #[track_caller]
    pub fn supported<T>(self, result: Result<T>) -> T {
        match result {
            Ok(value) => value,
            Err(Error { code: FI_ENODATA, .. }) => self.lacks("the capabilities asked for"),
            Err(Error { call, code: FI_ENOSYS | FI_EOPNOTSUPP | FI_ENOPROTOOPT }) => {
                self.lacks(format_args!("this use of {call}"))
            }
            Err(error) => panic!("{error}"),
        }
    }
}

impl Progress for Node {
    fn progress(&self) {
        self.poll();
    }

    fn finish(&self) {
        self.assert_no_unsolicited();
    }
}

impl Node {
    /// Like [`Rank::open`], for a script that expects it to fail.
    pub fn open(rank: Rank, setup: &Setup) -> Result<Node> {
        let info = setup.info(rank)?;
        let fabric = Fabric::open(&info)?;
        let domain = fabric.domain(&info)?;
        let rx_ctx_bits = if setup.shape == Shape::Contexts { Shape::CONTEXT.1 } else { 0 };
        let av = domain.av_with(
            fi_av_attr { type_: info.domain().av_type, rx_ctx_bits, ..Default::default() },
            None,
        )?;
        let open_cq = || domain.cq(setup.format, setup.wait_obj, setup.cq_size);
        let cq = open_cq()?;
        let rx_cq = if setup.separate_cqs { open_cq()? } else { cq.clone() };
        let eq =
            (setup.shape == Shape::Connected).then(|| fabric.eq(FI_WAIT_UNSPEC)).transpose()?;
        let listener =
            eq.as_ref().filter(|_| rank.is(0)).map(|eq| fabric.passive(&info, eq)).transpose()?;
        let mut ep = match (&eq, &listener) {
            (Some(eq), Some(listener)) => {
                listener.listen()?;
                rank.tell(1, listener.name());
                let request = rank.event(eq, FI_CONNREQ).info.unwrap();
                domain.unbound_endpoint(&request, &cq, &rx_cq, |_, _| {})?
            }
            (Some(_), None) => domain.unbound_endpoint(&info, &cq, &rx_cq, |_, _| {})?,
            _ if setup.shape == Shape::Contexts => {
                domain.scalable(&av)?.pair(Shape::CONTEXT.0, &cq, &rx_cq)?
            }
            _ => domain.queueless_endpoint(&av, &cq, &rx_cq, |_, _| {})?,
        };
        if setup.shape == Shape::Shared {
            ep.share_transmits(&domain.shared_tx()?)?;
            ep.share_receives(&domain.shared_rx()?)?;
        }
        eq.iter().try_for_each(|eq| ep.bind_eq(eq))?;
        for side in [FI_TRANSMIT, FI_RECV] {
            ep.bind_queue(side | if setup.selective { FI_SELECTIVE_COMPLETION } else { 0 })?;
        }
        let mut counters = Vec::new();
        for &flags in &setup.counters {
            let counter = domain.counter()?;
            ep.bind_counter(&counter, flags)?;
            counters.push(counter);
        }
        ep.enable()?;
        if let Some(eq) = &eq {
            if rank.is(0) { ep.accept(&[]) } else { ep.connect(&rank.hear::<Vec<u8>>(0), &[]) }?;
            rank.event(eq, FI_CONNECTED);
        }
        Ok(Node {
            ep,
            eq,
            shape: setup.shape,
            cq,
            rx_cq,
            counters,
            av,
            domain,
            fabric,
            info,
            rank,
            peers: Mutex::default(),
        })
    }

    /// Another endpoint on the same domain, address vector and queues. `prepare` runs before it
    /// is enabled.
    #[track_caller]
    pub fn sibling(&self, prepare: impl FnOnce(&Endpoint)) -> Node {
        self.sibling_on(&self.cq, &self.rx_cq, prepare)
    }

    /// Another endpoint on the same domain and address vector, with a tagged queue of its own.
    #[track_caller]
    pub fn sibling_with_own_queue(&self, wait_obj: fi_wait_obj) -> Node {
        let cq = self.domain.cq(FI_CQ_FORMAT_TAGGED, wait_obj, 0).unwrap();
        self.sibling_on(&cq, &cq, |_| {})
    }

    /// The same, on these queues.
    #[track_caller]
    pub fn sibling_on(&self, cq: &Cq, rx_cq: &Cq, prepare: impl FnOnce(&Endpoint)) -> Node {
        let ep = self.domain.endpoint(&self.av, cq, rx_cq, 0).unwrap();
        prepare(&ep);
        ep.enable().unwrap();
        self.around(ep, cq, rx_cq)
    }

    /// A node for another endpoint of the same domain, which reports to these queues.
    pub fn around(&self, ep: Endpoint, cq: &Cq, rx_cq: &Cq) -> Node {
        Node {
            ep,
            eq: None,
            shape: Shape::Plain,
            cq: cq.clone(),
            rx_cq: rx_cq.clone(),
            counters: Vec::new(),
            av: self.av.clone(),
            domain: self.domain.clone(),
            fabric: self.fabric.clone(),
            info: self.info.clone(),
            rank: self.rank,
            peers: Mutex::default(),
        }
    }

    /// Exchanges addresses with a node on every rank, and inserts them all.
    #[track_caller]
    pub fn exchange_addresses(&self) {
        let names = self.rank.exchange(self.ep.name());
        let mut peers = match self.shape {
            // A connected endpoint ignores whatever address it is given.
            Shape::Connected => vec![12345; names.len()],
            _ => self.av.insert_all(&names).unwrap(),
        };
        assert!(!peers.contains(&FI_ADDR_NOTAVAIL), "an address was refused");
        if let (Shape::Contexts, (index, bits)) = (self.shape, Shape::CONTEXT) {
            peers.iter_mut().for_each(|peer| *peer = rx_addr(*peer, index, bits));
        }
        *self.peers.lock().unwrap() = peers;
        self.rank.barrier();
    }

    /// The address of the node on rank `index`.
    pub fn peer(&self, index: usize) -> fi_addr_t {
        self.peers.lock().unwrap()[index]
    }

    /// A poisoned buffer in this rank's kind of memory.
    #[track_caller]
    pub fn buffer(&self, len: usize) -> Buffer {
        self.domain.buffer(self.rank.memory(), len).unwrap()
    }

    /// A poisoned buffer in host memory, which is all that the inject calls take.
    #[track_caller]
    pub fn host_buffer(&self, len: usize) -> Buffer {
        self.domain.buffer(Memory::HOST, len).unwrap()
    }

    /// A poisoned buffer in `pieces` separate allocations of unequal lengths.
    pub fn scattered(&self, len: usize, pieces: usize) -> Buffer {
        let boundary = |piece: usize| len * piece * piece / (pieces * pieces);
        (0..pieces).map(|piece| self.buffer(boundary(piece + 1) - boundary(piece))).collect()
    }

    /// A buffer that holds the pattern of `seed`.
    #[track_caller]
    pub fn filled(&self, len: usize, seed: u64) -> Buffer {
        self.holding(&pattern(seed, len))
    }

    /// A buffer that holds `bytes`.
    #[track_caller]
    pub fn holding(&self, bytes: &[u8]) -> Buffer {
        let buffer = self.buffer(bytes.len());
        buffer.store(bytes);
        buffer
    }

    /// Opens `buffer` to peers, on every rank at once.
    #[track_caller]
    pub fn expose(&self, buffer: Buffer) -> Exposed {
        let region = self.domain.register(&buffer, FI_REMOTE_READ | FI_REMOTE_WRITE).unwrap();
        let remote = self.rank.exchange(region.window)[self.rank.next()];
        Exposed { region, buffer, remote }
    }

    /// Reads the completion queues once.
    #[track_caller]
    pub fn poll(&self) {
        self.cq.poll().unwrap();
        self.rx_cq.poll().unwrap();
    }

    /// Polls until `attempt` yields something.
    #[track_caller]
    pub fn until<T>(&self, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
        self.rank.until(what, || {
            attempt().or_else(|| {
                self.poll();
                attempt()
            })
        })
    }

    /// Polls for long enough that something which must not happen would have.
    #[track_caller]
    pub fn poll_briefly(&self) {
        self.poll_for(Duration::from_millis(10));
    }

    /// Polls for this long.
    #[track_caller]
    pub fn poll_for(&self, time: Duration) {
        let start = Instant::now();
        self.until("time to pass", || (start.elapsed() > time).then_some(()));
    }

    /// Posts `transfer`, polling while the provider is busy. It goes to the next rank by default.
    #[track_caller]
    pub fn try_post(&self, transfer: Transfer) -> Result<Op> {
        let transfer = transfer.or_to(|| self.peer(self.rank.next()));
        self.until("the provider to accept an operation", || match self.ep.post(&transfer) {
            Err(Error { code: FI_EAGAIN, .. }) => None,
            posted => Some(posted),
        })
    }

    /// The same, where the provider must accept it.
    #[track_caller]
    pub fn post(&self, transfer: Transfer) -> Op {
        self.rank.supported(self.try_post(transfer))
    }

    /// Waits for the next completion of `op`, good or bad.
    #[track_caller]
    pub fn outcome(&self, op: &Op) -> Completion {
        self.until("a completion", || op.take())
    }

    /// Waits for `op` to succeed.
    #[track_caller]
    pub fn wait(&self, op: &Op) -> Completion {
        let completion = self.outcome(op);
        assert!(
            completion.err == 0,
            "{} ({})",
            Error { call: "the operation failed", code: completion.err },
            completion.reason
        );
        completion
    }

    /// Waits for all of `ops` to succeed.
    #[track_caller]
    pub fn wait_all<'a>(&self, ops: impl IntoIterator<Item = &'a Op>) {
        for op in ops {
            self.wait(op);
        }
    }

    /// Waits for `op` to fail with `err`.
    #[track_caller]
    pub fn wait_error(&self, op: &Op, err: i32) -> Completion {
        let completion = self.outcome(op);
        assert!(completion.err == err, "expected error {err}, and got {completion:?}");
        completion
    }

    /// Posts `transfer` and waits for it to succeed.
    #[track_caller]
    pub fn run(&self, transfer: Transfer) -> Completion {
        self.wait(&self.post(transfer))
    }

    /// Posts a receive of `len` bytes, shaped by `shape`, for [`Node::arrives`].
    #[track_caller]
    pub fn expect(&self, len: usize, shape: impl FnOnce(Transfer) -> Transfer) -> (Op, Buffer) {
        let buffer = self.buffer(len);
        (self.post(shape(recv(&buffer))), buffer)
    }

    /// Waits for a receive to fill its buffer with the pattern of `seed`.
    #[track_caller]
    pub fn arrives(&self, (op, buffer): &(Op, Buffer), seed: u64) -> Completion {
        let completion = self.wait(op);
        assert_eq!(completion.len, buffer.len(), "the length received");
        buffer.check(seed);
        completion
    }

    /// Starts sending `len` bytes, with the tag as their seed.
    #[track_caller]
    pub fn give(&self, len: usize, tag: u64) -> Op {
        self.post(send(&self.filled(len, tag)).tag(tag))
    }

    /// Receives and checks what [`Node::give`] sent.
    #[track_caller]
    pub fn take(&self, len: usize, tag: u64) -> Completion {
        self.arrives(&self.expect(len, |recv| recv.tag(tag)), tag)
    }

    /// Trades a message of `len` bytes around the ring of ranks.
    #[track_caller]
    pub fn trade(&self, len: usize, tag: u64) {
        let sent = self.give(len, tag);
        self.take(len, tag);
        self.wait(&sent);
    }

    /// Waits for a completion that belongs to no operation of this rank.
    #[track_caller]
    pub fn wait_unsolicited(&self) -> Completion {
        self.until("a completion from a peer", || self.rx_cq.take_unsolicited())
    }

    /// Fails if there has been a completion that belongs to no operation in flight.
    #[track_caller]
    pub fn assert_no_unsolicited(&self) {
        if let Some(stray) = self.cq.take_unsolicited().or_else(|| self.rx_cq.take_unsolicited()) {
            panic!("a completion that no operation was waiting for: {stray:?}");
        }
    }
}
