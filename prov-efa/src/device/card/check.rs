//! The self-check: a card must reach itself before it is trusted with peers.

use std::io;
use std::time::{Duration, Instant};

use super::queue::{Completion, Queue};
use crate::packet::LONGEST_ATOMIC;

const TIMEOUT: Duration = Duration::from_secs(2);
const GREETING: &[u8] = b"weft self-check";

/// Posts the receives, sends a packet to the queue pair itself and, if the card can, reads one.
pub fn start(queue: &mut Queue) -> io::Result<()> {
    let abilities = queue.abilities;
    require(abilities.mtu >= LONGEST_ATOMIC, "its packets are too short")?;
    queue.learn(abilities.address.qp.gid)?;
    (abilities.send_slots..abilities.slots).try_for_each(|slot| queue.post_receive(slot))?;

    queue.slot(0)[..GREETING.len()].copy_from_slice(GREETING);
    queue.post(0, abilities.address, queue.iov(0, GREETING.len()), None)?;
    let (first, second) = (wait(queue)?, wait(queue)?);
    let Completion { slot, len, from, .. } = if first.slot == 0 { second } else { first };
    require(&queue.slot(slot)[..len] == GREETING, "a packet arrived changed")?;
    require(from.is_none_or(|from| from == abilities.address.qp), "a packet came from elsewhere")?;
    queue.post_receive(slot)?;

    if abilities.longest_read > 0 {
        queue.post(1, abilities.address, queue.iov(1, GREETING.len()), Some(queue.remote(0)))?;
        wait(queue)?;
        require(queue.slot(1).starts_with(GREETING), "a read brought other bytes")?;
    }
    Ok(())
}

fn require(holds: bool, otherwise: &str) -> io::Result<()> {
    if holds {
        Ok(())
    } else {
        Err(io::Error::other(format!("the EFA card failed its self-check: {otherwise}")))
    }
}

fn wait(queue: &mut Queue) -> io::Result<Completion> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let is_late = Instant::now() > deadline;
        match queue.poll() {
            Some(Completion { outcome: Err(code), .. }) => {
                require(false, &format!("it reported error {code}"))?
            }
            Some(completion) => return Ok(completion),
            None => require(!is_late, "a packet to itself did not arrive")?,
        }
        std::thread::yield_now();
    }
}
