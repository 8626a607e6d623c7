//! What a user may want to know before opening an endpoint.

pub use crate::device::card::{all_cards, check_card};
use crate::protocol::Rules;

/// The paths that host messages take, each with the least length that takes it.
pub fn paths(device_reads: bool) -> Vec<(usize, &'static str)> {
    let host = Rules::default().host;
    let mut paths = vec![
        (0, "sent at once, in one packet or several"),
        (host.max_medium + 1, "sent as the receiver grants room"),
    ];
    if device_reads {
        paths.push((host.min_read, "read by the receiver's card, if both buffers are registered"));
    }
    paths
}
