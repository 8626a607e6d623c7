//! Conditions to test a rank under: forks, signals, filters, limits and namespaces.
//!
//! Each changes only the calling process, or namespaces that it has made.

mod conditions;
mod connections;
mod network;
mod page_trap;
mod process;
mod slow_page;

pub use conditions::*;
pub use connections::{Relay, reset_connections};
pub use network::*;
pub use page_trap::PageTrap;
pub use process::*;
pub use slow_page::SlowPage;
