//! What passes over links, and the names under which it is reported.

/// The payload bytes and the operations of one link, or of several together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Bytes that left this endpoint's buffers.
    pub bytes_sent: u64,
    /// Bytes that came for them.
    pub bytes_received: u64,
    /// Messages and one-sided operations started here.
    pub operations: u64,
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, other: Self) {
        self.bytes_sent += other.bytes_sent;
        self.bytes_received += other.bytes_received;
        self.operations += other.operations;
    }
}

/// The names of the counters that the core keeps for a transport. [`counter_names!`](crate::counter_names)
/// makes them.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "docs/settings.md describes each")]
pub struct CounterNames {
    pub operations: &'static str,
    pub bytes_sent: &'static str,
    pub bytes_received: &'static str,
    pub errors: &'static str,
    pub reconnections: &'static str,
    pub links: &'static str,
    pub tx_pending: &'static str,
    pub tx_queued: &'static str,
}

/// The [`CounterNames`](crate::transport::CounterNames) of the transport with this name.
#[macro_export]
macro_rules! counter_names {
    ($transport:literal) => {
        $crate::transport::CounterNames {
            operations: concat!($transport, "_operations"),
            bytes_sent: concat!($transport, "_bytes_sent"),
            bytes_received: concat!($transport, "_bytes_received"),
            errors: concat!($transport, "_errors"),
            reconnections: concat!($transport, "_reconnections"),
            links: concat!($transport, "_links"),
            tx_pending: concat!($transport, "_tx_pending"),
            tx_queued: concat!($transport, "_tx_queued"),
        }
    };
}
