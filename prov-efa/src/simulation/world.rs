//! A few endpoints of one domain, and the network between them.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use weft_fabric::domain::{Domain, EndpointId, Polled, QueueId, Threading};
use weft_fabric::endpoint::EndpointSpec;
use weft_fabric::settings::Settings;
use weft_fabric::{
    Access, Action, Addr, Buffer, Cause, Completion, Iov, Key, OpFlags, Operation, Receive,
    RegionSpec, Selector,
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
    domain: Domain,
    nodes: Vec<(EndpointId, QueueId)>,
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
        let domain = Domain::new(settings, Threading::SAFE, false);
        let control = || domain.control().expect("this is no forked child");
        let av = control().open_av();
        let open = |(node, transport)| {
            control().insert_address(av, Network::address(node).into());
            let queue = Some(control().open_queue());
            let spec = EndpointSpec {
                av: Some(av),
                transmit_queue: queue,
                receive_queue: queue,
                ..Default::default()
            };
            Some((domain.open_endpoint(spec, Box::new(transport)).ok()?, queue?))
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
        let spec = RegionSpec { memory, base: 0, access: Access::all(), key: Key::Chosen(key) };
        self.domain
            .control()
            .and_then(|mut state| state.open_region(spec))
            .expect("the key is free");
    }

    pub fn close_region(&mut self, key: u64) {
        self.domain.control().expect("this is no forked child").close_region(key);
    }

    /// Starts an operation, and returns its context.
    pub fn post(&mut self, from: usize, to: usize, action: Action, buffer: Buffer) -> usize {
        self.contexts += 1;
        let (endpoint, to, context, options) =
            (self.nodes[from].0, Addr(to as u64), self.contexts, OpFlags::REPORT);
        let posted = self.domain.call(|state| match action {
            Action::Send { header, level } => {
                state.send(endpoint, to, header, level, buffer, context, options)
            }
            action => state.post(endpoint, Operation { to, action, buffer, context, options }),
        });
        posted.map(|()| context).expect("the backlog has room")
    }

    /// Posts a receive, and returns its context.
    pub fn receive(&mut self, from: usize, at: usize, tag: Option<u64>, buffer: Buffer) -> usize {
        self.contexts += 1;
        let selector = Selector { from: Addr(from as u64), tag, ignore: 0 };
        let receive = Receive { buffer, context: self.contexts, options: OpFlags::REPORT };
        self.domain
            .call(|state| state.receive(self.nodes[at].0, selector, receive))
            .expect("the address is known");
        self.contexts
    }

    pub fn poll(&mut self, node: usize) {
        let (queue, ended) = (self.nodes[node].1, &mut self.ended);
        let mut end = |completion: Completion, outcome| {
            let is_first = ended.insert(completion.context, (completion, outcome)).is_none();
            assert!(is_first || completion.context == 0, "an operation has ended twice");
        };
        if let Ok(Polled::Error) =
            self.domain.read(queue, usize::MAX, |completion| end(completion, Ok(())))
        {
            while let Some(entry) =
                self.domain.enter().ok().and_then(|mut state| state.take_error(queue))
            {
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
        let counters =
            self.domain.control().expect("this is no forked child").counters(self.nodes[node].0);
        counters.into_iter().find(|(known, _)| *known == name).map_or(0, |(_, value)| value)
    }
}
