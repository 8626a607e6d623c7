//! The copies of one endpoint on one GPU.
//!
//! | File | Job |
//! |---|---|
//! | `entry` | A queued copy, and the ways that it may take |
//! | `calls` | Making copies with the library's copy calls |
//! | `launcher` | Making them with the kernel |
//! | `estimator` | Which of the two is quicker |
//! | `reachable` | What memory the kernel may touch |
//! | `queue` | Batching the copies, and keeping their order |

mod calls;
mod completion_flag;
mod entry;
mod estimator;
mod launcher;
mod queue;
mod reachable;

pub(crate) use entry::Route;
pub(crate) use queue::CopyStream;
