//! Moves bytes over TCP.
//!
//! A pair of endpoints shares one [session](weft_prov_util::session), opened on first use. Its *main*
//! connection carries the frames of a [channel](weft_prov_util::channel), in order. Long payloads
//! travel uncopied as numbered *chunks*, on further connections called *lanes* once there are enough
//! of them. Whatever a lost connection may not have delivered is sent again on another.
//!
//! Each file uses only those above it. Down to `protocol`, all runs on a simulated
//! [`Wire`](weft_prov_util::stream::Wire) too.
//!
//! | File | Job |
//! |---|---|
//! | `record` | The wire format |
//! | `memory` | Buffers that are kept past a call |
//! | `threads` | Moving a chunk on another thread |
//! | `load` | What a lane delivers, and which lane gets the next chunk |
//! | `chunks` | The chunks that are unacknowledged, and those that have arrived |
//! | `connection`, `pipe` | Sending on one connection, and on all of a session's |
//! | `reader` | Cutting what arrives into frames and chunks, each taken once |
//! | `protocol` | A channel over all that |
//! | `lanes`, `link` | A session's sockets: opening, watching and replacing them |
//! | `transport` | An endpoint's links, and which of them are polled |
#![deny(unsafe_code)]
#![cfg_attr(fuzzing, allow(missing_docs, reason = "the fuzzers reach private items"))]

mod chunks;
mod connection;
mod lanes;
mod link;
mod load;
mod memory;
mod pipe;
mod protocol;
mod reader;
mod record;
#[cfg(test)]
mod simulation;
mod threads;
mod transport;
#[cfg(test)]
#[path = "../../prov-util/tests/support/with_core.rs"]
mod with_core;

pub use transport::Tcp;

/// The paths that host messages get, each with the least length that takes it.
pub const PATHS: [(usize, &str); 4] = {
    use weft_prov_util::channel::Pipe;
    let limits = pipe::SessionPipe::LIMITS;
    [
        (0, "one frame, batched with its neighbours"),
        (limits.eager + 1, "sent at once"),
        (pipe::SessionPipe::COPY_LIMIT + 1, "sent at once and uncopied, and received in place"),
        (limits.eager_len + 1, "the start at once, the rest when its receive is posted"),
    ]
};

/// What the fuzz targets drive.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::connection::Connection;
    pub use crate::pipe::SessionPipe;
    pub use crate::protocol::Protocol;
    pub use crate::reader::{Failure, SCRATCH};
}
