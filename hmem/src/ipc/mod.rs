//! Copies straight from another process's GPU memory.
//!
//! The sender calls `Copier::export` and sends the bytes of each [`Export`]. The receiver calls
//! `Copier::import` and `Copier::copy_from_peer`, and tells the sender when its ids are
//! reported. If exporting or importing fails, the message is staged through the host instead.

mod cache;
mod export;
mod exporter;
mod importer;
mod policy;

pub use export::{Export, process_token};
pub(crate) use exporter::{Exporter, descriptor};
pub use importer::Import;
pub(crate) use importer::{Importer, Source};
pub use policy::{Traffic, prefers_ipc};
