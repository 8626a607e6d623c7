//! Delivering the last bytes of a link, when its endpoint closes or its process exits.
//!
//! Closing a socket on which anything more arrives resets it, and what the peer's host has not
//! acknowledged by then is lost. So a link stays until that is nothing, and reconnects if it must.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use weft_os::{self as os, ExitDelay};

use crate::stream::{Acceptor, Config};

const PAUSE: Duration = Duration::from_micros(500);

/// A link that has bytes to deliver.
pub trait Linger: Send + 'static {
    /// Sends what it can, reading nothing and touching no buffer of the application's. True once the
    /// peer's host has all that it can still get. The link stays usable.
    fn deliver(&mut self, config: &Config) -> bool;

    /// Drops what has arrived, so that a peer that is closing too can finish.
    fn discard_input(&mut self);
}

/// Closes `links`, in the background if need be, giving their peers the timeout to take the rest.
pub fn close(mut links: Vec<Box<impl Linger>>, acceptor: &mut Acceptor) {
    let config = Arc::clone(&acceptor.config);
    links.retain_mut(|link| !link.deliver(&config));
    if links.is_empty() {
        return;
    }
    // A peer that has lost its connection finds no listener, and asks these whether to wait for us.
    let responders = acceptor.take_responders();
    let (delay, deadline) = (ExitDelay::begin(), Instant::now() + config.timeout);
    let spawned = os::spawn("weft-linger", move || {
        while !links.is_empty() && Instant::now() < deadline {
            thread::sleep(PAUSE);
            responders.iter().for_each(|responder| responder.answer(false));
            links.iter_mut().for_each(|link| link.discard_input());
            links.retain_mut(|link| !link.deliver(&config));
        }
        drop((links, responders, delay));
    });
    if let Err(error) = spawned {
        log::warn!(
            "the last bytes sent may be lost, because no thread could deliver them: {error}"
        );
    }
}
