//! Two endpoints at the ends of a simulated pipe, stepped in turn.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard};

use weft_fabric::address::{Address, InstanceId};
use weft_fabric::domain::{Bindings, Domain};
use weft_fabric::handle::{EndpointHandle, QueueHandle};
use weft_fabric::settings::Settings;
use weft_fabric::*;

use crate::pipe::{OneLink, Shape, SharedStream, Stream};

pub const UNEXPECTED_LIMIT: usize = 1 << 20;
pub const REGION_LEN: usize = 100_000;
pub const KEY: u64 = 7;
/// Steps without a byte on the move, after which nothing more will happen.
const QUIET_STEPS: usize = 200;

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((seed * 31 + at) % 251) as u8).collect()
}

fn lend(memory: &mut [u8]) -> Buffer {
    // SAFETY: a side keeps all of its memory until its endpoint has closed.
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
    tx: SharedStream,
    /// Peers may read and write it under [`KEY`].
    pub region: Vec<u8>,
    buffers: Vec<Vec<u8>>,
    outcomes: BTreeMap<usize, Result<(), Cause>>,
}

impl Side {
    fn new(shape: Shape, tx: &SharedStream, rx: &SharedStream) -> Self {
        let mut settings = Settings::default();
        settings.unexpected_limit = UNEXPECTED_LIMIT;
        let domain = Domain::new(settings, false);
        let (queue, av, mut region) = (QueueHandle::open(), Arc::default(), pattern(0, REGION_LEN));
        let name = Address::full(([127, 0, 0, 1], 1).into(), InstanceId::MIN, [0; 16]);
        let peer = domain.insert_address(&av, name).unwrap();
        let (memory, access) = (lend(&mut region), Access::READ | Access::WRITE);
        domain.open_region(RegionSpec::new(memory, 0, access, Key::Chosen(KEY))).unwrap();
        let (bindings, link) =
            (Bindings::new(&av, &queue), OneLink::new(shape, tx.clone(), rx.clone()));
        let endpoint = domain.open_endpoint(EndpointSpec::default(), bindings, link).unwrap();
        let (buffers, outcomes) = Default::default();
        let mut side =
            Self { domain, endpoint, queue, peer, tx: tx.clone(), region, buffers, outcomes };
        // A directed receive opens the link.
        let opener = side.receive(0, 0);
        side.endpoint.cancel(opener.0).unwrap();
        side
    }

    /// What this side writes to.
    pub fn stream(&self) -> MutexGuard<'_, Stream> {
        self.tx.lock().unwrap()
    }

    fn keep(&mut self, bytes: Vec<u8>) -> (Buffer, usize) {
        (lend(self.buffers.push_mut(bytes)), self.buffers.len() - 1)
    }

    pub fn post(&mut self, action: Action, bytes: Vec<u8>) -> Posted {
        let ((buffer, context), flags) = (self.keep(bytes), OpFlags::REPORT);
        self.endpoint.post(Operation { to: self.peer, action, buffer, context, flags }).unwrap();
        Posted(context)
    }

    /// Sends the pattern of `tag`.
    pub fn send(&mut self, tag: usize, len: usize, level: CompletionLevel) -> Posted {
        let header = Header { tag: Some(tag as u64), data: None };
        self.post(Action::Send { header, level }, pattern(tag, len))
    }

    pub fn receive(&mut self, tag: usize, len: usize) -> Posted {
        let (buffer, context) = self.keep(vec![0; len]);
        let selector = Selector { from: self.peer, tag: Some(tag as u64), ignore: 0 };
        let receive = Receive { buffer, context, flags: OpFlags::REPORT };
        self.endpoint.receive(selector, receive).unwrap();
        Posted(context)
    }

    pub fn outcome(&self, posted: Posted) -> Option<Result<(), Cause>> {
        self.outcomes.get(&posted.0).copied()
    }

    pub fn bytes(&self, posted: Posted) -> &[u8] {
        &self.buffers[posted.0]
    }

    /// Fails unless the operation has succeeded, and its buffer holds `bytes`.
    #[track_caller]
    pub fn assert_done(&self, posted: Posted, bytes: &[u8]) {
        assert_eq!(self.outcome(posted), Some(Ok(())));
        assert!(self.bytes(posted) == bytes, "the bytes differ");
    }

    pub fn unexpected_peak(&self) -> usize {
        let counters = self.endpoint.counters().unwrap();
        counters.into_iter().find(|(name, _)| *name == "unexpected_peak").unwrap().1 as usize
    }

    pub fn poll(&mut self) {
        loop {
            let mut ended = Vec::new();
            match self.queue.read(usize::MAX, |done| ended.push((done.context, Ok(())))).unwrap() {
                Polled::Read(0) => return,
                Polled::Read(_) => {}
                Polled::Error => {
                    let entry = self.queue.take_error().unwrap().unwrap();
                    ended.push((entry.completion.context, Err(entry.cause)));
                }
            }
            for (context, outcome) in ended {
                assert_eq!(self.outcomes.insert(context, outcome), None, "a second completion");
            }
        }
    }
}

pub struct Pair {
    pub a: Side,
    pub b: Side,
}

impl Pair {
    pub fn new(shape: Shape) -> Self {
        let (there, back) = Default::default();
        Self { a: Side::new(shape, &there, &back), b: Side::new(shape, &back, &there) }
    }

    /// Steps both sides until nothing more happens.
    pub fn settle(&mut self) {
        let state = |side: &Side| {
            let stream = side.stream();
            (stream.frames.len(), stream.bytes.len())
        };
        let mut quiet = 0;
        while quiet < QUIET_STEPS {
            let before = [state(&self.a), state(&self.b)];
            self.a.poll();
            self.b.poll();
            quiet = if before == [state(&self.a), state(&self.b)] { quiet + 1 } else { 0 };
        }
    }
}
