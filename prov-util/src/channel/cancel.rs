//! Taking back a message whose request has gone.
//!
//! The source asks. The sink either drops the message and ends the flow as cancelled, or says that
//! it is matched. A source that gets no answer can end the flow itself, as long as some bytes have
//! not left: the receive, if there is one by then, fails.

use weft_fabric::Cause;
use weft_fabric::transport::{Cancel, Core};

use super::flow::{End, Flow};
use super::frame::{Fields, is_from_peer};
use super::pipe::Pipe;
use super::state::Channel;

impl<P: Pipe> Channel<P> {
    /// See [`Transport::cancel`](weft_fabric::transport::Transport::cancel).
    pub fn cancel(&mut self, core: &mut Core, key: u64, step: Cancel) -> bool {
        let Some(Flow { len, end: End::Source(source), .. }) = self.flows.get(&key) else {
            return false;
        };
        match step {
            Cancel::Ask if source.awaits_fin => self.reply(Fields::Cancel { key }, &[], false),
            // The last bytes may leave, and complete the send, before an answer could come.
            Cancel::Ask => {}
            Cancel::Force if source.written < *len => self.abort(core, key, Cause::Canceled),
            Cancel::Force => return false,
        }
        true
    }

    pub(super) fn receive_cancel(&mut self, core: &mut Core, key: u64) -> Result<(), Cause> {
        match self.flows.get_mut(&key) {
            // Once only, so that a peer that does not read cannot make answers pile up.
            Some(Flow { transfer, one_sided: false, end: End::Sink(sink), .. })
                if !sink.was_asked_to_cancel =>
            {
                sink.was_asked_to_cancel = true;
                match core.withdraw(*transfer) {
                    true => self.abort(core, key, Cause::Canceled),
                    false => self.reply(Fields::Matched { key }, &[], false),
                }
                Ok(())
            }
            Some(_) => Err(Cause::Protocol),
            // The FIN is on its way.
            None => Ok(()),
        }
    }

    pub(super) fn receive_matched(&mut self, core: &mut Core, key: u64) -> Result<(), Cause> {
        match self.flows.get(&key) {
            Some(_) if is_from_peer(key) => return Err(Cause::Protocol),
            Some(flow) => core.forbid_cancel(flow.transfer),
            None => {}
        }
        Ok(())
    }
}
