//! Jobs: one task, run by several fresh processes called ranks.
//!
//! The [`Cluster`] starts the ranks, passes messages between them, and ends them. All of that goes
//! over sockets of its own, out of band, so it does not depend on the provider under test.

mod cluster;
mod local;
mod protocol;
mod rank;
mod remote;
mod step;
mod target;
pub mod usage;

pub use cluster::Cluster;
pub use protocol::{Action, Job, Placement, Verdict};
pub use rank::{Progress, Rank, run_rank};
pub use remote::serve;
pub use step::each;
pub use target::Target;
