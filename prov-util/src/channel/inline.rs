//! Eager messages on the inline path, which changes nothing but credit and counters.

use weft_fabric::Header;
use weft_fabric::transport::{Core, Delivery, Envelope, PeerId};
use weft_os::RawBytes;

use super::frame::{Frame, Kind};
use super::initiate::ALWAYS_EAGER;
use super::pipe::Pipe;
use super::state::Channel;

impl<P: Pipe> Channel<P> {
    /// [`Self::inject`] for a pipe that has a shorter way to `write` a small frame.
    #[inline(always)]
    pub fn inject_inline(
        &mut self,
        header: Header,
        payload: &[u8],
        write: impl FnOnce(&mut P, Frame) -> bool,
    ) -> bool {
        payload.len() <= ALWAYS_EAGER && self.send_eager_by(header, payload.len(), write)
    }

    /// Offers the next frame from the peer to `deliver`, if it is an eager message that leaves the
    /// channel no work.
    #[inline(always)]
    pub fn receive_inline(
        &mut self,
        core: &mut Core,
        frame: Frame,
        payload: RawBytes,
        deliver: &mut impl FnMut(&mut Core, PeerId, Header, RawBytes) -> Delivery,
    ) -> Delivery {
        let cost = Envelope::EAGER_OVERHEAD + frame.payload_len();
        if !frame.is(Kind::Eager) || !self.rx_credits.can_defer(cost) {
            return Delivery::Declined;
        }
        let delivery = deliver(core, self.peer, frame.header(), payload);
        if delivery != Delivery::Declined {
            self.count_inline(frame);
        }
        delivery
    }

    /// [`Self::receive_inline`] for a poll that takes one message.
    #[inline(always)]
    pub fn receive_small(
        &mut self,
        frame: Frame,
        payload: RawBytes,
        deliver: &mut impl FnMut(PeerId, Header, RawBytes) -> bool,
    ) -> bool {
        let Header { tag, data } = frame.header();
        // The grant of credit may fall due by one small message, and waits for a general poll.
        // There are two calls, so that each is compiled for its own match queue.
        let is_taken = frame.is(Kind::Eager)
            && !self.rx_credits.is_due()
            && match tag {
                Some(tag) => deliver(self.peer, Header { tag: Some(tag), data }, payload),
                None => deliver(self.peer, Header { tag: None, data }, payload),
            };
        if is_taken {
            self.count_inline(frame);
        }
        is_taken
    }

    #[inline(always)]
    fn count_inline(&mut self, frame: Frame) {
        self.rx_credits.charge_deferred(Envelope::EAGER_OVERHEAD + frame.payload_len());
        self.traffic.bytes_received += frame.payload_len() as u64;
    }
}
