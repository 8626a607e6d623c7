//! Two endpoints that only the test's thread moves, so that a test does the same every time.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use weft_fabric::address::{Address, InstanceId};
use weft_fabric::atomic::{Atomic, Datatype, Op};
use weft_fabric::domain::{Bindings, Domain};
use weft_fabric::handle::{EndpointHandle, QueueHandle};
use weft_fabric::settings::Settings;
use weft_fabric::transport::*;
use weft_fabric::*;

use super::wire::Cable;
use crate::connection::Connection;
use crate::protocol::Protocol;
use crate::reader::{Failure, Read, SCRATCH};

pub const KEY: u64 = 7;
/// The first word is a counter.
const REGION_LEN: usize = 8 + (4 << 20);

type Outcome = Result<(), Cause>;
type SharedProtocol = Arc<Mutex<Option<Protocol>>>;

pub struct OneLink {
    protocol: SharedProtocol,
    scratch: Vec<u8>,
    driver: ThreadId,
}

impl OneLink {
    fn post(
        &mut self,
        core: &mut Core,
        call: impl FnOnce(&mut Protocol, &mut Core) -> bool,
    ) -> bool {
        thread::current().id() == self.driver && call(self.protocol.lock().as_mut().unwrap(), core)
    }
}

impl Transport for OneLink {
    fn connect(&mut self, _: &mut Core, peer: PeerId) -> Result<Link, Cause> {
        *self.protocol.lock() = Some(Protocol::new(peer, Link::network(0)));
        Ok(Link::network(0))
    }

    fn inject(&mut self, core: &mut Core, _: Link, &header: &Header, payload: &[u8]) -> bool {
        self.post(core, |protocol, _| protocol.channel.inject(header, payload))
    }

    fn start_small(&mut self, core: &mut Core, _: Link, rma: SmallRma) -> bool {
        self.post(core, |protocol, _| protocol.channel.start_small(rma))
    }

    fn start(&mut self, core: &mut Core, _: Link, transfer: TransferId) -> Result<(), Busy> {
        let started =
            self.post(core, |protocol, core| protocol.channel.start(core, transfer).is_ok());
        if started { Ok(()) } else { Err(Busy) }
    }

    fn resume(&mut self, core: &mut Core, origin: Origin) {
        self.protocol.lock().as_mut().unwrap().channel.resume(core, origin.handle);
    }

    fn revoke(&mut self, core: &mut Core, origin: Origin) {
        self.protocol.lock().as_mut().unwrap().channel.revoke(core, origin.handle);
    }

    fn progress(&mut self, core: &mut Core) -> Progress {
        let is_driven = thread::current().id() == self.driver;
        if let Some(protocol) = self.protocol.lock().as_mut().filter(|_| is_driven) {
            // Lanes first, so that chunks overtake their requests.
            for slot in (0..protocol.channel.pipe.connections.len()).rev() {
                for _ in 0..3 {
                    match protocol.read(core, slot, &mut self.scratch) {
                        Ok(Read::Some) => continue,
                        Ok(_) => {}
                        Err(Failure::Lost(_)) => protocol.detach(slot),
                        Err(Failure::Fatal(cause)) => panic!("{cause}"),
                    }
                    break;
                }
            }
            protocol.advance(core).unwrap();
        }
        // A poller that seems idle yields its core, which only slows a test down.
        Progress::WORKED
    }

    fn full_poll(&mut self, _: &mut Core) -> Progress {
        Progress::empty()
    }

    fn arm(&mut self, _: &mut Core) -> bool {
        false
    }

    fn descriptors(&self) -> Descriptors {
        Descriptors::default()
    }

    fn counters(&self, _: &mut dyn FnMut(&'static str, u64)) {}

    fn close(&mut self, _: &mut Core) {}
}

fn lend(memory: &mut [u8]) -> Buffer {
    // SAFETY: a side keeps the memory until its operation has ended, or its endpoint has closed.
    unsafe { Buffer::host(memory.as_mut_ptr(), memory.len()) }
}

/// An operation of one side.
#[derive(Clone, Copy, Debug)]
pub struct Posted(usize);

pub struct Side {
    /// First, so that the endpoint closes before the memory goes.
    pub domain: Domain<OneLink>,
    endpoint: EndpointHandle<OneLink>,
    queue: QueueHandle<OneLink>,
    peer: Addr,
    protocol: SharedProtocol,
    /// The peer may read and write it under [`KEY`].
    pub region: Vec<u8>,
    /// The buffer of each operation that has not been taken, and its outcome once it has one.
    operations: BTreeMap<usize, (Vec<u8>, Option<Outcome>)>,
    contexts: usize,
}

impl Side {
    fn new() -> Self {
        let (domain, protocol) =
            (Domain::new(Settings::default(), false), SharedProtocol::default());
        let (queue, av, mut region) = (QueueHandle::open(), Arc::default(), vec![0; REGION_LEN]);
        let name = Address::full(([127, 0, 0, 1], 1).into(), InstanceId::MIN, [0; 16]);
        let peer = domain.insert_address(&av, name).unwrap();
        let spec = RegionSpec::new(lend(&mut region), 0, Access::all(), Key::Chosen(KEY));
        domain.open_region(spec).unwrap();
        let link = OneLink {
            protocol: protocol.clone(),
            scratch: vec![0; SCRATCH],
            driver: thread::current().id(),
        };
        let endpoint = domain
            .open_endpoint(EndpointSpec::default(), Bindings::new(&av, &queue), link)
            .unwrap();
        let operations = BTreeMap::new();
        let mut side =
            Self { domain, endpoint, queue, peer, protocol, region, operations, contexts: 0 };
        // A directed receive opens the link.
        let opener = side.receive(0);
        side.endpoint.cancel(opener.0).unwrap();
        side.poll();
        assert_eq!(side.take(opener), Err(Cause::Canceled));
        side
    }

    pub fn protocol(&self) -> MappedMutexGuard<'_, Protocol> {
        MutexGuard::map(self.protocol.lock(), |protocol| protocol.as_mut().unwrap())
    }

    fn keep(&mut self, bytes: Vec<u8>) -> (Buffer, usize) {
        self.contexts += 1;
        (lend(&mut self.operations.entry(self.contexts).or_insert((bytes, None)).0), self.contexts)
    }

    pub fn post(&mut self, action: Action, bytes: Vec<u8>, flags: OpFlags) -> Posted {
        let ((buffer, context), flags) = (self.keep(bytes), flags | OpFlags::REPORT);
        self.endpoint.post(Operation { to: self.peer, action, buffer, context, flags }).unwrap();
        Posted(context)
    }

    /// Messages have no tag, so only their order says which receive each belongs to.
    pub fn send(&mut self, bytes: Vec<u8>) -> Posted {
        let send = Action::Send { header: Header::default(), level: CompletionLevel::Inject };
        self.post(send, bytes, OpFlags::empty())
    }

    pub fn receive(&mut self, len: usize) -> Posted {
        let (buffer, context) = self.keep(vec![0; len]);
        let selector = Selector { from: self.peer, tag: None, ignore: 0 };
        self.endpoint
            .receive(selector, Receive { buffer, context, flags: OpFlags::REPORT })
            .unwrap();
        Posted(context)
    }

    pub fn write(&mut self, at: usize, bytes: Vec<u8>, flags: OpFlags) -> Posted {
        let rma_iovs = [RmaIov::new(at as u64, bytes.len(), KEY)].into();
        self.post(Action::Write { rma_iovs, data: None }, bytes, flags)
    }

    pub fn read(&mut self, at: usize, len: usize) -> Posted {
        let rma_iovs = [RmaIov::new(at as u64, len, KEY)].into();
        self.post(Action::Read { rma_iovs }, vec![0; len], OpFlags::empty())
    }

    /// Adds one to the peer's counter, and fetches what that was.
    pub fn count(&mut self) -> Posted {
        let atomic = Atomic::new(Datatype::U64, Op::Sum, true).unwrap();
        let (rma_iovs, operands) = ([RmaIov::new(0, 8, KEY)].into(), 1u64.to_ne_bytes().into());
        self.post(
            Action::Atomic { rma_iovs, atomic, operands, data: None },
            vec![0; 8],
            OpFlags::empty(),
        )
    }

    pub fn is_done(&self, posted: Posted) -> bool {
        self.operations[&posted.0].1.is_some()
    }

    /// The buffer of an operation that has ended.
    pub fn take(&mut self, posted: Posted) -> Result<Vec<u8>, Cause> {
        let (bytes, outcome) = self.operations.remove(&posted.0).unwrap();
        outcome.expect("it has not ended").map(|()| bytes)
    }

    /// The buffer of a send or a write, which may be used again once that has ended.
    pub fn overwrite(&mut self, posted: Posted) {
        self.operations.get_mut(&posted.0).unwrap().0.fill(0xee);
    }

    pub fn poll(&mut self) {
        let mut ended = Vec::new();
        if self.queue.read(usize::MAX, |done| ended.push((done.context, Ok(())))).unwrap()
            == Polled::Error
        {
            let entry = self.queue.take_error().unwrap().unwrap();
            ended.push((entry.completion.context, Err(entry.cause)));
        }
        for (context, outcome) in ended {
            let earlier =
                self.operations.get_mut(&context).expect("a second completion").1.replace(outcome);
            assert_eq!(earlier, None, "a second completion");
        }
    }
}

pub struct Pair {
    pub sides: [Side; 2],
    /// By slot.
    pub cables: Vec<Cable>,
    pub reconnections: usize,
}

impl Pair {
    pub fn new(lanes: usize) -> Self {
        let cables = vec![Cable::new(); 1 + lanes];
        let mut pair = Self { sides: [Side::new(), Side::new()], cables, reconnections: 0 };
        (0..=lanes).for_each(|slot| pair.connect(slot));
        pair
    }

    /// Replaces a connection, whether or not the sides have noticed anything wrong with it.
    pub fn connect(&mut self, slot: usize) {
        self.cables[slot] = Cable::new();
        for (index, side) in self.sides.iter().enumerate() {
            side.protocol().attach(slot, Connection::new(self.cables[slot].end(index), true, None));
        }
    }

    /// Polls both sides once, and replaces the connections that have been cut.
    pub fn step(&mut self) {
        self.sides.iter_mut().for_each(Side::poll);
        for slot in 0..self.cables.len() {
            if self.cables[slot].state().is_cut {
                self.connect(slot);
                self.reconnections += 1;
            }
        }
    }

    pub fn is_settled(&self) -> bool {
        self.sides.iter().all(|side| side.operations.values().all(|(_, outcome)| outcome.is_some()))
    }

    /// Steps until every operation has ended.
    #[track_caller]
    pub fn settle(&mut self) {
        for _ in 0..100_000 {
            if self.is_settled() {
                return;
            }
            self.step();
        }
        panic!("an operation hangs");
    }
}
