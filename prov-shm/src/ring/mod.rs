//! A single-producer, single-consumer ring of frames, with no read-modify-write.
//!
//! A frame starts on a cache line with its *sequence word*: its number and its descriptor,
//! published by one store. So a message of up to 40 bytes costs the consumer one cache miss.
//!
//! Only the producer knows how large the ring is. It grows the ring on demand, within a
//! [`Budget`], and trims it when traffic dies down. The consumer just follows *jumps*, which are
//! frames that say where the next frame is.

mod budget;
mod consumer;
mod layout;
mod producer;
#[cfg(test)]
mod tests;

pub use budget::Budget;
pub use consumer::Consumer;
pub use layout::{LINE, LINE_PAYLOAD, Memory};
pub use producer::{Producer, Refusal};
