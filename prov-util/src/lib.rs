//! What Weft's transports share.
//!
//! | Module | Job |
//! |---|---|
//! | [`channel`] | Eager and rendezvous messages, RMA and atomics over an ordered pipe |
//! | [`batch`] | Shares system calls between sends, and completes a send once it has left |
//! | [`credit`] | Bounds the memory of unexpected messages |
//! | [`session`] | Keeps a link to a living peer open across its connections |
//! | [`stream`] | Makes, checks and encrypts TCP connections between endpoints that belong together |
//! | [`release`] | Closes a link by agreement, once its peer's address has been removed |
//! | [`auth`] | Proves that two endpoints belong together |
//! | [`interface`] | Chooses the addresses that an endpoint uses |

#![deny(unsafe_code)]
#![cfg_attr(fuzzing, allow(missing_docs, reason = "the fuzzers reach private items"))]

pub mod auth;
pub mod batch;
pub mod channel;
pub mod credit;
pub mod interface;
pub mod release;
pub mod session;
pub mod stream;
