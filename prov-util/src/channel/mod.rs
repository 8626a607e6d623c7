//! Messages, RMA and atomics over an ordered, reliable pipe of frames.
//!
//! An eager message is one frame. An atomic, or a small write or read, is one frame and its reply.
//! Everything else is a *flow* of bytes from a source to a sink, opened by a request. The source
//! sends the first bytes eagerly. For the rest it either sends a remote descriptor, with which the
//! sink's transport gets them by its own means, or waits for the sink's CTS.
//!
//! A transport implements [`Pipe`]. It calls [`Channel::receive`] for each frame, then
//! [`Channel::advance`] while [`Channel::has_work`].
//!
//! Each file uses only those above it:
//!
//! | File | Job |
//! |---|---|
//! | `frame`, `request` | The wire format |
//! | `pipe` | What a transport provides |
//! | `flow`, `state` | What a channel keeps, and how flows open and end |
//! | `source`, `sink` | The two ends of a flow |
//! | `cancel` | Taking a message back |
//! | `short` | One-sided operations that need no flow |
//! | `initiate`, `serve` | Sending requests, and acting on the peer's |
//! | `inline` | Eager messages on the inline path |
//! | `progress` | Dispatching frames, and sending what waits |

mod cancel;
mod flow;
mod frame;
mod initiate;
mod inline;
mod pipe;
mod progress;
mod request;
mod serve;
mod short;
mod sink;
mod source;
mod state;

pub use frame::{Fields, Frame, Kind};
pub use pipe::{GetRequest, Limits, Loan, Pipe, RemoteDescriptor};
pub use request::{DESCRIPTOR_LIMIT, REQUEST_LIMIT};
pub use state::Channel;
