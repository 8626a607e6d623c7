//! Moves bytes over TCP.
