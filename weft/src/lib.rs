//! Tagged messages and RMA between processes, from host or GPU memory.
//!
//! Open an [`Endpoint`], give its [`Address`] to the other side by any means, and add theirs as a
//! [`Peer`]. Each operation takes its buffer and returns a [`Pending`]. [`Endpoint::wait`] gives
//! the buffer back, whether the operation succeeded or [`Failed`].
//!
//! ```
//! use weft::{Endpoint, Filter};
//!
//! # fn main() -> Result<(), weft::Error> {
//! # let mut endpoint = Endpoint::builder().provider(weft::Provider::Shm).open()?;
//! # #[cfg(false)]
//! let mut endpoint = Endpoint::open()?;
//! let myself = endpoint.add_peer(endpoint.address())?;
//!
//! let receiving = endpoint.receive(Filter::tag(7), vec![0u8; 64])?;
//! let sending = endpoint.send(myself, 7, b"hello".to_vec())?;
//!
//! let (buffer, message) = endpoint.wait(receiving)?;
//! assert_eq!(&buffer[..message.len], b"hello");
//! endpoint.wait(sending)?;
//! # Ok(())
//! # }
//! ```
//!
//! A [`SharedEndpoint`] has the same calls for many threads and tasks, and its operations are futures.
//!
//! Anything may be dropped or forgotten at any time. The `FI_WEFT_*` settings apply, and a peer may
//! be a program that uses Weft through libfabric.
#![deny(unsafe_code)]

mod address;
mod atomic;
mod blocks;
mod buffer;
mod counter;
mod endpoint;
mod envelope;
mod error;
mod message;
mod provider;
mod raw_buffer;
mod requests;
mod rma;
mod router;
mod shared;
mod statistics;
mod wait;

pub use address::Address;
pub use atomic::{AtomicOp, Number};
pub use blocks::{Block, Notification};
pub use buffer::{Buffer, BufferMut, Vectored};
pub use bytes;
pub use counter::Counter;
pub use endpoint::{Builder, Endpoint};
pub use envelope::{Header, Message, Peer};
pub use error::{Error, Failed};
pub use message::{Claimed, Filter, Receiving};
#[doc(hidden)]
pub use provider::BindConfig;
pub use provider::Provider;
pub use raw_buffer::RawBuffer;
pub use rma::{Access, Region, Remote};
#[doc(hidden)]
pub use router::Router;
pub use shared::{Listener, Operation, SharedEndpoint, block_on};
pub use statistics::PeerCounters;
pub use wait::Pending;
pub use weft_fabric::hmem::{Iface, StreamMarker, alloc_shareable, cudarc};
pub use weft_fabric::{Count, Event};
