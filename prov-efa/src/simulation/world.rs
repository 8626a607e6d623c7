//! A few endpoints of one domain, and the network between them.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use weft_fabric::domain::{Bindings, Domain};
use weft_fabric::handle::{EndpointHandle, QueueHandle};
use weft_fabric::settings::Settings;
use weft_fabric::{
    Access, Action, Addr, Buffer, Cause, Completion, EndpointSpec, Iov, Key, OpFlags, Operation,
    Polled, Receive, RegionSpec, Selector,
};

use super::network::{FaultModel, Network, Simulated};
use super::relay::Relay;
use crate::protocol::Rules;
use crate::transport::driven::Driven;

/// The longest that a world may take over anything.
const DEADLINE: Duration = Duration::from_secs(60);

pub enum Medium {
    Simulated(Arc<Mutex<Network>>),
    Udp(Relay),
}

/// Host memory that lives as long as its world.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    address: usize,
    pub len: usize,
}

pub struct World {
    /// First, so that the endpoints close before the memory goes.
    domain: Domain<Driven>,
    nodes: Vec<(EndpointHandle<Driven>, QueueHandle<Driven>)>,
    pub medium: Medium,
    memory: Vec<Vec<u8>>,
    contexts: usize,
    /// How each operation has ended, by context.
    pub ended: HashMap<usize, (Completion, Result<(), Cause>)>,
    pub random: fastrand::Rng,
}

impl World {
    pub fn simulated(
        nodes: usize,
        faults: FaultModel,
        rules: Rules,
        limit: usize,
        seed: u64,
    ) -> Self {
        let network = Network::new(nodes, faults, seed);
        let device = |node| Box::new(Simulated::new(network.clone(), node));
        let transports =
            (0..nodes).map(|node| Driven::new(device(node), Vec::new(), rules, seed)).collect();
        Self::new(Medium::Simulated(network), transports, limit, seed)
    }

    pub fn over_udp(
        nodes: usize,
        mtu: usize,
        fault_percent: u8,
        rules: Rules,
        limit: usize,
        seed: u64,
    ) -> Self {
        let (relay, devices) = Relay::new(nodes, mtu, fault_percent, seed);
        let transports = devices.into_iter().map(|(device, paths)| {
            let authenticated =
                (0..).map(|node| Network::address(node).into()).zip(paths).collect();
            Driven::new(Box::new(device), authenticated, rules, seed)
        });
        Self::new(Medium::Udp(relay), transports.collect(), limit, seed)
    }

    fn new(medium: Medium, transports: Vec<Driven>, limit: usize, seed: u64) -> Self {
        let mut settings = Settings::default();
        settings.unexpected_limit = limit;
        let (domain, av) = (Domain::new(settings, false), Arc::default());
        let open = |(node, transport)| {
            domain.insert_address(&av, Network::address(node).into()).ok()?;
            let queue = QueueHandle::open();
            let bindings = Bindings::new(&av, &queue);
            Some((domain.open_endpoint(EndpointSpec::default(), bindings, transport).ok()?, queue))
        };
        let nodes = transports
            .into_iter()
            .enumerate()
            .map(open)
            .collect::<Option<_>>()
            .expect("the endpoints open");
        let (memory, ended, random) = (Vec::new(), HashMap::new(), fastrand::Rng::with_seed(seed));
        let mut world = Self { domain, nodes, medium, memory, contexts: 0, ended, random };
        (0..world.nodes.len()).for_each(|node| world.poll(node));
        world
    }

    pub fn memory(&mut self, mut bytes: Vec<u8>) -> Memory {
        let memory = Memory { address: bytes.as_mut_ptr().expose_provenance(), len: bytes.len() };
        self.memory.push(bytes);
        memory
    }

    pub fn bytes(&self, memory: Memory) -> &[u8] {
        // SAFETY: the world keeps the memory, and writes to it only when it is mutably borrowed.
        unsafe {
            std::slice::from_raw_parts(
                std::ptr::with_exposed_provenance(memory.address),
                memory.len,
            )
        }
    }

    /// `memory` as one piece, or as two.
    pub fn buffer(&mut self, memory: Memory) -> Buffer {
        let cut = if self.random.bool() { 0 } else { self.random.usize(..=memory.len) };
        let iov = |part: Range<usize>| Iov {
            address: memory.address + part.start,
            len: part.len(),
            device: None,
        };
        // SAFETY: the world keeps the memory until its endpoints have closed.
        unsafe { Buffer::from_iovs([0..cut, cut..memory.len].map(iov)) }
    }

    pub fn holding(&mut self, bytes: Vec<u8>) -> Buffer {
        let memory = self.memory(bytes);
        self.buffer(memory)
    }

    pub fn open_region(&mut self, memory: Buffer, key: u64) {
        let spec = RegionSpec::new(memory, 0, Access::all(), Key::Chosen(key));
        self.domain.open_region(spec).expect("the key is free");
    }

    pub fn close_region(&mut self, key: u64) {
        self.domain.close_region(key).expect("this is no forked child");
    }

    /// Starts an operation, and returns its context.
    pub fn post(&mut self, from: usize, to: usize, action: Action, buffer: Buffer) -> usize {
        self.contexts += 1;
        let (endpoint, to, context, flags) =
            (&self.nodes[from].0, Addr(to as u64), self.contexts, OpFlags::REPORT);
        let posted = match action {
            Action::Send { header, level } => {
                endpoint.send(to, header, level, buffer, context, flags)
            }
            action => endpoint.post(Operation { to, action, buffer, context, flags }),
        };
        posted.map(|()| context).expect("the backlog has room")
    }

    /// Posts a receive, and returns its context.
    pub fn receive(&mut self, from: usize, at: usize, tag: Option<u64>, buffer: Buffer) -> usize {
        self.contexts += 1;
        let selector = Selector { from: Addr(from as u64), tag, ignore: 0 };
        let receive = Receive { buffer, context: self.contexts, flags: OpFlags::REPORT };
        self.nodes[at].0.receive(selector, receive).expect("the address is known");
        self.contexts
    }

    pub fn poll(&mut self, node: usize) {
        let (queue, ended) = (&self.nodes[node].1, &mut self.ended);
        let mut end = |completion: Completion, outcome| {
            let is_first = ended.insert(completion.context, (completion, outcome)).is_none();
            assert!(is_first || completion.context == 0, "an operation has ended twice");
        };
        if let Ok(Polled::Error) = queue.read(usize::MAX, |completion| end(completion, Ok(()))) {
            while let Ok(Some(entry)) = queue.take_error() {
                end(entry.completion, Err(entry.cause));
            }
        }
    }

    /// Lets a little time pass, in which no node polls.
    pub fn wait(&mut self, micros: u64) {
        match &mut self.medium {
            Medium::Simulated(network) => {
                network.lock().expect("nothing has panicked").now += Duration::from_micros(micros)
            }
            Medium::Udp(relay) => relay.step(),
        }
    }

    /// Lets a little time pass, and has one node poll.
    pub fn step(&mut self, micros: u64) {
        self.wait(micros);
        let node = self.random.usize(..self.nodes.len());
        self.poll(node);
    }

    /// Runs until every one of `contexts` has ended.
    pub fn finish(&mut self, contexts: impl IntoIterator<Item = usize>) {
        let deadline = Instant::now() + DEADLINE;
        for context in contexts {
            // Time speeds up, so that a long back-off takes few steps.
            for steps in 0.. {
                if self.ended.contains_key(&context) {
                    break;
                }
                assert!(Instant::now() < deadline, "operation {context} hangs");
                self.step(5 + (steps / 8).min(1000));
            }
        }
    }

    /// A counter of `node`.
    pub fn counter(&self, node: usize, name: &str) -> u64 {
        let counters = self.nodes[node].0.counters().expect("the endpoint is open");
        counters.into_iter().find(|(known, _)| *known == name).map_or(0, |(_, value)| value)
    }
}
