//! What a user may want to know before opening an endpoint.

use std::io;

use crate::device::Device;
use crate::device::card::Card;
use crate::protocol::Rules;

/// Opens this host's card and has it check itself. Gives whether it can read a peer's memory, or
/// `None` if no card is found.
pub fn check_card() -> io::Result<Option<bool>> {
    Ok(Card::open()?.map(|card| card.profile().reads))
}

/// The paths that host messages take, each with the least length that takes it.
pub fn paths(device_reads: bool) -> Vec<(usize, &'static str)> {
    let host = Rules::default().host;
    let mut paths = vec![
        (0, "sent at once, in one packet or several"),
        (host.max_medium + 1, "sent as the receiver grants room"),
    ];
    if device_reads {
        paths.push((host.min_read, "read by the receiver's card"));
    }
    paths
}
