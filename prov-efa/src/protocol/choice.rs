//! Which protocol carries a message.

use weft_fabric::INJECT_LIMIT;
use weft_fabric::transport::Envelope;

use crate::packet::Features;

/// A message this short costs its receiver no more than the request of a long one.
const ALWAYS_EAGER: usize = Envelope::RTS_OVERHEAD - Envelope::EAGER_OVERHEAD;

/// Runts end at a multiple of this, so that the read after them starts aligned.
const RUNT_ALIGNMENT: usize = 64;

/// The sizes at which protocols change, for one kind of memory.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    pub max_medium: usize,
    pub min_read: usize,
    pub min_read_write: usize,
    /// The most runt bytes on their way to one peer.
    pub runt_budget: usize,
}

/// How an endpoint uses the protocol.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// For host memory, and GPU memory that the device does not reach.
    pub host: Thresholds,
    /// For GPU memory that the device reaches.
    pub direct: Thresholds,
    /// Features not to offer.
    pub withheld: Features,
    /// The id of a link's first message. Only a peer with the same rules expects other than 0.
    pub first_msg_id: u32,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            host: Thresholds {
                max_medium: 64 << 10,
                min_read: 1 << 20,
                min_read_write: 64 << 10,
                runt_budget: 0,
            },
            direct: Thresholds {
                max_medium: 0,
                min_read: 8761,
                min_read_write: 8761,
                runt_budget: 307_200,
            },
            withheld: Features::empty(),
            first_msg_id: 0,
        }
    }
}

/// A protocol for a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Eager,
    Medium,
    /// With this many bytes in the request.
    LongCts(usize),
    LongRead,
    /// With a runt of this many bytes.
    RuntRead(usize),
}

/// The longest payloads on a path.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Of any packet.
    pub packet: usize,
    /// Of a packet that travels in one piece.
    pub segment: usize,
}

/// What the choice depends on.
#[derive(Clone, Copy, Debug)]
pub struct Conditions {
    pub thresholds: Thresholds,
    pub capacity: Capacity,
    /// The most bytes that the peer takes eagerly.
    pub eager_limit: usize,
    /// Whether the message must leave whole, because its sender may make no further call.
    pub injected: bool,
    /// Whether the peer can read the buffer.
    pub readable: bool,
    /// The longest runt that may go now.
    pub runt_room: usize,
}

impl Conditions {
    /// Whether `len` bytes may all be sent eagerly.
    #[inline]
    pub fn may_send_eagerly(len: usize, eager_limit: usize) -> bool {
        len <= ALWAYS_EAGER.max(eager_limit)
    }

    /// The first protocol that fits.
    pub fn choose(&self, len: usize) -> Method {
        let must_be_eager = self.injected && len <= INJECT_LIMIT;
        let may_send_eagerly = must_be_eager || Self::may_send_eagerly(len, self.eager_limit);
        if self.readable && !must_be_eager && len >= self.thresholds.min_read {
            let room = self.runt_room.min(self.eager_limit);
            match if len <= room { len } else { room - room % RUNT_ALIGNMENT } {
                0 => Method::LongRead,
                runt => Method::RuntRead(runt),
            }
        } else if may_send_eagerly && len <= self.capacity.packet {
            Method::Eager
        } else if must_be_eager || (may_send_eagerly && len <= self.thresholds.max_medium) {
            Method::Medium
        } else {
            Method::LongCts(self.capacity.segment.min(self.eager_limit))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Method::*;
    use super::*;

    fn on_a_card(thresholds: Thresholds) -> Conditions {
        let (eager_limit, runt_room) = (usize::MAX, thresholds.runt_budget);
        Conditions {
            thresholds,
            capacity: Capacity { packet: 8736, segment: 8736 },
            eager_limit,
            injected: false,
            readable: true,
            runt_room,
        }
    }

    #[test]
    fn host_memory_goes_eager_medium_long_cts_and_long_read() {
        let host = on_a_card(Rules::default().host);
        let methods = [0, 8736, 8737, 65536, 65537, 1 << 20].map(|len| host.choose(len));
        assert_eq!(methods, [Eager, Eager, Medium, Medium, LongCts(8736), LongRead]);
        assert_eq!(Conditions { readable: false, ..host }.choose(1 << 20), LongCts(8736));
    }

    #[test]
    fn gpu_memory_that_the_card_reaches_goes_by_runt_while_the_budget_lasts() {
        let gpu = on_a_card(Rules::default().direct);
        assert_eq!(
            [8, 9001, 1 << 20].map(|len| gpu.choose(len)),
            [Eager, RuntRead(9001), RuntRead(307_200)]
        );
        let with_room = |runt_room| Conditions { runt_room, ..gpu }.choose(9001);
        assert_eq!([100, 63].map(with_room), [RuntRead(64), LongRead]);
    }

    #[test]
    fn a_congested_receiver_gets_only_what_is_tiny_or_injected() {
        let congested = Conditions { eager_limit: 0, ..on_a_card(Rules::default().host) };
        assert_eq!([8, 4096].map(|len| congested.choose(len)), [Eager, LongCts(0)]);
        assert_eq!(Conditions { injected: true, ..congested }.choose(4096), Eager);
    }
}
