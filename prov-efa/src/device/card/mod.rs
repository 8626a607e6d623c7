//! An EFA card, through its scalable reliable datagrams.
//!
//! The card reaches its own packet slots, and the memory that the application has registered. Any
//! other buffer is copied through the slots, once at each end.

mod adapter;
mod check;
mod completions;
mod device;
mod inventory;
#[cfg(test)]
mod layout_tests;
mod owned;
mod pin;
mod placement;
mod problem;
mod queue;
mod selection;
mod send_queue;
mod state;
mod verbs;
mod work;

use weft_fabric::settings::Settings;
use weft_fabric::{Access, Result};

pub use inventory::CardInfo;
pub use selection::usable_cards;
pub use state::Card;

impl Card {
    /// The best card that passes its self-check, or `None` if this host has no card.
    pub fn open(settings: &Settings) -> Result<Option<Box<Self>>> {
        let Some(mut queue) = selection::open_queue(settings)? else { return Ok(None) };
        let itself = queue.target(queue.address)?;
        Ok(Some(Self::new(queue, itself, settings.timeout)))
    }
}

/// Every card of this host, whether or not it can be used.
pub fn all_cards() -> Result<&'static [CardInfo], String> {
    inventory::cards().map_err(|problem| problem.to_string())
}

/// Opens a card and has it check itself. Gives the kinds of RDMA that it offers.
pub fn check_card(card: &CardInfo) -> Result<Access, String> {
    let queue = selection::try_card(card).map_err(|problem| problem.to_string())?;
    Ok(queue.abilities().rdma)
}
