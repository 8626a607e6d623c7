//! A link to a living peer outlasts its connections.
//!
//! Each direction of a session is one stream of bytes, counted from the session's start. The sender
//! keeps them in a [`Replay`] until they are acknowledged. On each new connection it says where it
//! begins, and the receiver skips what it has had. So nothing needs agreeing when a connection is
//! replaced, and either side may do that at any time.
//!
//! | File | Job |
//! |---|---|
//! | `replay` | The bytes that may have to be sent again |
//! | `upkeep` | Keeps one main connection open |
//! | [`linger`] | Delivers the last bytes after an endpoint has closed |

pub mod linger;
mod replay;
mod upkeep;

pub use replay::Replay;
pub use upkeep::Session;
