//! Moves bytes between the processes of one host.
