//! The self-check: a card must reach itself before it is trusted with peers.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use weft_fabric::{Access, CardStatus};

use super::adapter::Pages;
use super::pin::{may_pass, with_priority};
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
        if let Completion::Packet { from, packet } =
            succeeded(wait(queue, "a packet to itself did not arrive")?)?
        {
            require(*packet == *GREETING, "a packet arrived changed")?;
            require(
                from.is_none_or(|from| from == queue.address.qp),
                "a packet came from elsewhere",
            )?;
        }
    }

    if queue.abilities().rdma.contains(Access::READ) {
        let greeting = queue.slot(0).as_ptr();
        read_greeting(queue, itself, queue.remote(greeting))??;
        let adapter = queue.adapter.clone();
        if adapter.takes_iovas.get().is_none() {
            let takes_iovas = takes_iovas(queue, itself, greeting)?;
            if adapter.takes_iovas.set(takes_iovas).is_ok() && !takes_iovas {
                weft_os::announce(format_args!(
                    "EFA card {} cannot register memory under a chosen address, so all buffers are copied",
                    adapter.card.name
                ));
            }
        }
    }
    Ok(())
}

fn takes_iovas(queue: &mut Queue, itself: Target, greeting: *const u8) -> Result<bool, Problem> {
    let (address, len) = (greeting.expose_provenance(), GREETING.len());
    match with_priority(|| {
        queue.adapter.register_at_unused_iova(Pages::Mapped, address, len, REMOTE_READ)
    }) {
        Ok(region) => {
            let from = Remote { key: region.rkey, address: region.address };
            Ok(read_greeting(queue, itself, from)?.is_ok())
        }
        Err(error) if may_pass(&error) => Err(Problem::of_call("ibv_reg_mr", error)),
        Err(_) => Ok(false),
    }
}

/// After the outer error the read may still be under way. The inner one is how it ended.
fn read_greeting(
    queue: &mut Queue,
    itself: Target,
    from: Remote,
) -> Result<Result<(), Problem>, Problem> {
    queue.slot(1)[..GREETING.len()].fill(0);
    post(queue, 1, itself, Operation::Read(queue.iov(1, GREETING.len()), from))?;
    let completion = succeeded(wait(queue, "a read from itself did not end")?);
    Ok(completion
        .and_then(|_| require(queue.slot(1).starts_with(GREETING), "a read brought other bytes")))
}

fn require(holds: bool, otherwise: &str) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err(Problem::SelfCheck(otherwise.into())) }
}

fn post(queue: &mut Queue, slot: usize, to: Target, operation: Operation) -> Result<(), Problem> {
    let posted = queue.post(&[Request { slot, to, operation }]);
    posted.map_err(|error| Problem::of_call("ibv_wr_complete", error))
}

fn succeeded(completion: Completion) -> Result<Completion, Problem> {
    match completion {
        Completion::Request { status: Err(status), .. } | Completion::ReceiveFailed(status) => {
            Err(Problem::SelfCheck(CardStatus::new(status).to_string()))
        }
        completion => Ok(completion),
    }
}

fn wait(queue: &mut Queue, if_late: &str) -> Result<Completion, Problem> {
    let (deadline, mut completions) = (Instant::now() + TIMEOUT, VecDeque::new());
    loop {
        let is_late = Instant::now() > deadline;
        queue.poll(1, &mut completions);
        if let Some(completion) = completions.pop_front() {
            return Ok(completion);
        }
        require(!is_late, if_late)?;
        std::thread::yield_now();
    }
}
