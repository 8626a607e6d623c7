//! A real endpoint with one connection, whose other end is the fuzzer.
//!
//! Whatever the peer does, nothing panics, and each operation ends exactly once. A buffer is freed
//! as soon as its operation has ended, so the sanitizer sees any later use of it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use weft_fabric::atomic::{Atomic, Datatype, Op};
use weft_fabric::domain::{Bindings, Domain};
use weft_fabric::handle::{EndpointHandle, QueueHandle};
use weft_fabric::settings::Settings;
use weft_fabric::transport::*;
use weft_fabric::*;
use weft_prov_util::channel::{Channel, Frame, Pipe};

use crate::script::{Call, Step, rma_iov};

/// Both ends of a transport's connection.
pub trait Wire: Send + 'static {
    type Pipe: Pipe;
    type Mischief;

    fn new(peer: PeerId, link: Link) -> Self;
    fn channel(&mut self) -> &mut Channel<Self::Pipe>;
    /// One pass of the endpoint over the connection.
    fn serve(&mut self, core: &mut Core) -> Result<(), Cause>;
    /// The endpoint has seen the peer hang up.
    fn hung_up(&mut self) {}
    fn close(&mut self, core: &mut Core, cause: Cause) {
        self.channel().close(core, cause);
    }

    fn forge(&mut self, frame: Frame, payload: &[u8]);
    fn misbehave(&mut self, mischief: &Self::Mischief);
    fn drain(&mut self);
}

struct Shared<W> {
    wire: Option<W>,
    hanging_up: bool,
}

struct OneLink<W>(Arc<Mutex<Shared<W>>>);

impl<W: Wire> OneLink<W> {
    fn with<T>(&self, call: impl FnOnce(&mut Channel<W::Pipe>) -> T) -> T {
        call(self.0.lock().unwrap().wire.as_mut().expect("a closed link was used").channel())
    }
}

impl<W: Wire> Transport for OneLink<W> {
    fn connect(&mut self, _: &mut Core, peer: PeerId) -> Result<Link, Cause> {
        let link = Link { reach: Reach::Local, index: 0 };
        self.0.lock().unwrap().wire = Some(W::new(peer, link));
        Ok(link)
    }

    fn inject(&mut self, _: &mut Core, _: Link, &header: &Header, payload: &[u8]) -> bool {
        self.with(|channel| channel.inject(header, payload))
    }

    fn start(&mut self, core: &mut Core, _: Link, transfer: TransferId) -> Result<(), Busy> {
        self.with(|channel| channel.start(core, transfer))
    }

    fn resume(&mut self, core: &mut Core, origin: Origin) {
        self.with(|channel| channel.resume(core, origin.handle));
    }

    fn revoke(&mut self, core: &mut Core, origin: Origin) {
        self.with(|channel| channel.revoke(core, origin.handle));
    }

    fn progress(&mut self, core: &mut Core) -> Progress {
        let Shared { wire: slot, hanging_up } = &mut *self.0.lock().unwrap();
        if let Some(wire) = slot {
            let hang_up = if *hanging_up { Err(Cause::Disconnected) } else { Ok(()) };
            if let Err(cause) = wire.serve(core).and(hang_up) {
                wire.hung_up();
                wire.close(core, cause);
                *slot = None;
            }
        }
        // A poller that seems idle yields its core.
        Progress::WORKED
    }

    fn full_poll(&mut self, _: &mut Core) -> Progress {
        Progress::empty()
    }

    fn arm(&mut self, _: &mut Core) -> bool {
        true
    }

    fn descriptors(&self) -> Descriptors {
        Descriptors::default()
    }

    fn counters(&self, _: &mut dyn FnMut(&'static str, u64)) {}

    fn close(&mut self, _: &mut Core) {}
}

/// The context of probes that claim nothing. Peers' writes with data have it too.
const NO_CONTEXT: usize = 0;
const CLAIM: usize = usize::MAX;

struct Program<T: Transport> {
    /// First, so that the endpoint closes before the memory goes.
    domain: Domain<T>,
    endpoint: EndpointHandle<T>,
    queue: QueueHandle<T>,
    peer: Addr,
    region: Option<Vec<u8>>,
    /// By context: the memory of each operation that has not ended, and whether it is a multi-receive.
    pending: HashMap<usize, (Vec<u8>, bool)>,
    claims: Vec<Vec<u8>>,
    contexts: usize,
}

pub fn run<W: Wire>(steps: &[Step<W::Mischief>]) {
    let shared = Arc::new(Mutex::new(Shared::<W> { wire: None, hanging_up: false }));
    let mut program = Program::open(OneLink(shared.clone()));
    let as_peer = |act: &dyn Fn(&mut W)| shared.lock().unwrap().wire.iter_mut().for_each(act);
    for step in steps {
        match step {
            Step::Frame(forgery) => {
                let (frame, payload) = forgery.encode();
                as_peer(&|wire| wire.forge(frame, &payload));
            }
            Step::Mischief(mischief) => as_peer(&|wire| wire.misbehave(mischief)),
            Step::Drain => as_peer(&W::drain),
            Step::Poll => program.poll(),
            Step::Call(call) => program.call(call),
        }
    }
    shared.lock().unwrap().hanging_up = true;
    program.close();
}

fn lend(memory: &mut [u8]) -> Buffer {
    // SAFETY: the program keeps the memory until Weft has said that it is done with it.
    unsafe { Buffer::host(memory.as_mut_ptr(), memory.len()) }
}

impl<T: Transport> Program<T> {
    fn open(transport: T) -> Self {
        let mut settings = Settings::default();
        settings.unexpected_limit = 256 << 10;
        let domain = Domain::new(settings, false);
        let (queue, av, mut region) = (QueueHandle::open(), Arc::default(), vec![0; 70_000]);
        let peer = domain.insert_address(&av, *crate::identity(false, false).address()).unwrap();
        let (memory, access) = (lend(&mut region), Access::all());
        domain.open_region(RegionSpec::new(memory, 0, access, Key::Chosen(0))).unwrap();
        let bindings = Bindings::new(&av, &queue);
        let endpoint = domain.open_endpoint(EndpointSpec::default(), bindings, transport).unwrap();
        let (pending, claims) = (HashMap::new(), Vec::new());
        let mut program = Self {
            domain,
            endpoint,
            queue,
            peer,
            region: Some(region),
            pending,
            claims,
            contexts: 0,
        };
        program.call(&Call::Add { fetch: false });
        program
    }

    fn call(&mut self, call: &Call) {
        let mut new_buffer = |len, multi| {
            self.contexts += 1;
            let (memory, _) = self.pending.entry(self.contexts).or_insert((vec![0; len], multi));
            (lend(memory), self.contexts)
        };
        let (endpoint, to, mut flags) = (&self.endpoint, self.peer, OpFlags::REPORT);
        let selector =
            |from, tag: Option<bool>| Selector { from, tag: tag.map(u64::from), ignore: !1 };
        let (action, len) = match *call {
            Call::Receive { tag, len, directed, multi } => {
                let (buffer, context) = new_buffer(len.size(), multi);
                flags.set(OpFlags::MULTI, multi);
                let selector = selector(if directed { to } else { Addr::UNSPECIFIED }, tag);
                return endpoint.receive(selector, Receive { buffer, context, flags }).unwrap();
            }
            Call::Probe { tag, claim } => {
                let (probe, context) =
                    if claim { (Probe::Claim, CLAIM) } else { (Probe::Discard, NO_CONTEXT) };
                return drop(endpoint.probe(selector(to, Some(tag)), probe, context));
            }
            Call::ReceiveClaimed(len) => {
                // All of them have the probe's context, so their memory is kept to the end.
                let buffer = lend(self.claims.push_mut(vec![0; len.size()]));
                return drop(endpoint.receive_claimed(Receive { buffer, context: CLAIM, flags }));
            }
            Call::CloseRegion => {
                self.domain.close_region(0).unwrap();
                return self.region = None;
            }
            Call::Send { len, level, fence } => {
                flags.set(OpFlags::FENCE, fence);
                let levels = [
                    CompletionLevel::Inject,
                    CompletionLevel::Transmit,
                    CompletionLevel::Delivery,
                    CompletionLevel::Match,
                ];
                (
                    Action::Send {
                        header: Header::default(),
                        level: levels[usize::from(level % 4)],
                    },
                    len.size(),
                )
            }
            Call::Write(len) => {
                (Action::Write { rma_iovs: rma_iov(len.size()), data: None }, len.size())
            }
            Call::Read(len) => (Action::Read { rma_iovs: rma_iov(len.size()) }, len.size()),
            Call::Add { fetch } => {
                let atomic = Atomic::new(Datatype::ALL[0], Op::Sum, fetch).unwrap();
                let operands = [1; 8].into();
                (
                    Action::Atomic { rma_iovs: rma_iov(8), atomic, operands, data: None },
                    8 * usize::from(fetch),
                )
            }
        };
        let (buffer, context) = new_buffer(len, false);
        endpoint.post(Operation { to, action, buffer, context, flags }).unwrap();
    }

    fn poll(&mut self) {
        loop {
            let mut ended = Vec::new();
            match self.queue.read(usize::MAX, |completion| ended.push(completion)).unwrap() {
                Polled::Read(0) => return,
                Polled::Read(_) => {}
                Polled::Error => ended.push(self.queue.take_error().unwrap().unwrap().completion),
            }
            for Completion { context, flags, len, .. } in ended {
                if ![NO_CONTEXT, CLAIM].contains(&context) {
                    let (memory, multi) = self.pending.get(&context).expect("a second completion");
                    assert!(len <= memory.len());
                    if !multi || flags.contains(CompletionFlags::MULTI_RECV) {
                        self.pending.remove(&context);
                    }
                }
            }
        }
    }

    fn close(mut self) {
        self.poll();
        for &context in self.pending.keys() {
            self.endpoint.cancel(context).expect("an operation hangs");
        }
        self.poll();
        assert!(self.pending.is_empty(), "an operation never ended");
    }
}
