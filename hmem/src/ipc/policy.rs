//! When a copy straight from a peer's memory beats staging through the host.

/// How a pair of peers is using the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// They take turns, as in a ping-pong or a halo exchange.
    Exchange,
    /// One keeps sending and the other keeps receiving.
    Stream,
}

/// Whether a message of `len` bytes should go by IPC. Compare UUIDs for `shared_gpu`.
///
/// A device-to-device copy runs on the compute engine, so peers that take turns on one GPU pay a
/// context switch of about 140 µs for each. Staging moves a few megabytes in that time.
pub fn prefers_ipc(len: usize, shared_gpu: bool, traffic: Traffic) -> bool {
    if shared_gpu && traffic == Traffic::Exchange { len > 4 << 20 } else { len >= 64 << 10 }
}
