//! The provider-neutral rules of Weft, and the boundary that transports stand behind.
//!
//! Each layer imports only from those above it in this table.
//!
//! | Layer | Job |
//! |---|---|
//! | Plain types | Addresses, buffers, operations, completions and errors |
//! | Objects | Completion queues, counters, address vectors, regions and the matcher |
//! | Contexts | The state of one endpoint: its peers, transmit context and receive context |
//! | [`Core`](transport::Core) | Matches and completes operations. It makes no call to a transport |
//! | [`transport`] | What the core asks of a transport: ordered envelopes, unordered bytes |
//! | Endpoint | A core and its transport: starts operations and makes progress |
//! | Worker | The endpoints that share a queue or a counter, behind one lock |
//! | [`handle`] | What callers hold. A handle locks its worker for each call |
//! | [`domain`] | What workers share: address vectors, regions and the progress thread |
#![deny(unsafe_code)]
#![cfg_attr(fuzzing, allow(missing_docs, reason = "the fuzzers reach private items"))]

pub mod address;
pub mod atomic;
mod av;
mod block_list;
mod buffer;
mod card_status;
mod completion;
mod context;
mod core;
mod counter;
mod cq;
pub mod domain;
mod endpoint;
mod error;
pub mod handle;
mod inline;
mod iov;
mod link;
mod matcher;
mod operation;
pub mod pinning;
mod progress_state;
mod region;
mod rma_iov;
mod scalable;
pub mod settings;
mod sleepers;
mod small_rma;
pub mod stats;
mod traffic;
pub mod transport;
mod trigger;
mod worker;

pub use av::{Addr, AddressVector, AvSpec, ContextBits};
pub use block_list::{Block, BlockList, ListAction, Notification};
pub use buffer::Buffer;
pub use card_status::CardStatus;
pub use completion::{Completion, CompletionFlags, ErrorEntry};
pub use context::connection::{CONNECTION_DATA_LIMIT, ConnectionEvent, OnEvent};
pub use context::{BACKLOG_LIMIT, DATAGRAM_LIMIT, EndpointKind, EndpointSpec, Side};
pub use counter::{Count, Event};
pub use cq::Polled;
pub use endpoint::{Counters, PeerCounters};
pub use error::{Cause, Error, Result};
pub use inline::{SMALL_MESSAGE, SendForm};
pub use iov::Iov;
pub use operation::{
    Action, CompletionLevel, Header, INJECT_LIMIT, IOV_LIMIT, OpFlags, Operation, Probe,
    REGION_IOV_LIMIT, Receive, Selector,
};
pub use region::{Key, RegionSpec, RemoteRegion};
pub use rma_iov::{Access, RmaIov, RmaIovs};
pub use scalable::CONTEXT_LIMIT;
pub use trigger::{AtomicTask, CountChange, Task};
pub use weft_hmem as hmem;
