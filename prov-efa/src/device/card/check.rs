//! The self-check: a card must reach itself before it is trusted with peers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use weft_fabric::{Access, CardStatus};

use super::adapter::Pages;
use super::problem::Problem;
use super::queue::{Completion, Operation, Queue, Remote, Request, Target};
use super::verbs::REMOTE_READ;
use crate::packet::LONGEST_ATOMIC;

const TIMEOUT: Duration = Duration::from_secs(2);

/// Too long to go inline, so that the slot's registration is tried too.
const GREETING: &[u8] = b"Weft checks that this EFA card reaches itself.";

/// Posts the receives, sends a packet to the queue pair itself and, if the card can, reads one.
pub fn start(queue: &mut Queue) -> Result<(), Problem> {
    require(queue.abilities().mtu >= LONGEST_ATOMIC, "its packets are too short")?;
    let itself =
        queue.target(queue.address).map_err(|error| Problem::of_call("ibv_create_ah", error))?;
    queue.post_receives().map_err(|error| Problem::of_call("ibv_post_recv", error))?;

    queue.slot(0)[..GREETING.len()].copy_from_slice(GREETING);
    post(queue, 0, itself, Operation::Send { len: GREETING.len(), gathered: None })?;
    for _ in 0..2 {
        if let Completion::Packet { from, packet } = wait(queue)? {
            require(*packet == *GREETING, "a packet arrived changed")?;
            require(
                from.is_none_or(|from| from == queue.address.qp),
                "a packet came from elsewhere",
            )?;
        }
    }

    if queue.abilities().rdma.contains(Access::READ) {
        let greeting = queue.slot(0).as_ptr();
        read_greeting(queue, itself, queue.remote(greeting))?;
        let adapter = queue.adapter.clone();
        adapter.takes_iovas.get_or_init(|| {
            let (address, len) = (greeting.expose_provenance(), GREETING.len());
            let iova = adapter.unused_iova(address, len);
            adapter.register(Pages::Mapped, address, len, iova, REMOTE_READ).is_ok_and(|region| {
                read_greeting(queue, itself, Remote { key: region.rkey, address: iova }).is_ok()
            })
        });
    }
    Ok(())
}

fn read_greeting(queue: &mut Queue, itself: Target, from: Remote) -> Result<(), Problem> {
    queue.slot(1)[..GREETING.len()].fill(0);
    post(queue, 1, itself, Operation::Read(queue.iov(1, GREETING.len()), from))?;
    wait(queue)?;
    require(queue.slot(1).starts_with(GREETING), "a read brought other bytes")
}

fn require(holds: bool, otherwise: &str) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(Problem::SelfCheck(otherwise.into())) }
}

fn post(queue: &mut Queue, slot: usize, to: Target, operation: Operation) -> Result<(), Problem> {
    let posted = queue.post(&[Request { slot, to, operation }]);
    posted.map_err(|error| Problem::of_call("ibv_wr_complete", error))
}

fn wait(queue: &mut Queue) -> Result<Completion, Problem> {
    let (deadline, mut completions) = (Instant::now() + TIMEOUT, VecDeque::new());
    loop {
        let is_late = Instant::now() > deadline;
        queue.poll(1, &mut completions);
        match completions.pop_front() {
            Some(
                Completion::Request { status: Err(status), .. } | Completion::ReceiveFailed(status),
            ) => {
                return Err(Problem::SelfCheck(CardStatus::new(status).to_string()));
            }
            Some(completion) => return Ok(completion),
            None => require(!is_late, "a packet to itself did not arrive")?,
        }
        std::thread::yield_now();
    }
}
