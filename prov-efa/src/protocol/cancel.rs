//! Taking back a message whose request has gone. Only peers with Weft's extensions can be asked.

use weft_fabric::Cause;
use weft_fabric::transport::Cancel;

use super::context::Context;
use super::flow::{End, Flow, Purpose};
use super::peer::Peer;
use crate::packet::Body;

impl Peer {
    /// See [`Transport::cancel`](weft_fabric::transport::Transport::cancel).
    pub fn cancel(&mut self, cx: &mut Context, id: u32, step: Cancel) -> bool {
        let Some(&Flow {
            len, purpose: Purpose::Message(of), end: End::Source(ref source), ..
        }) = self.flows.get(&id)
        else {
            return false;
        };
        let is_final = step == Cancel::Force;
        if !self.is_weft() || (is_final && source.sent == len) {
            return false;
        }
        let msg_id = self.spend_and_next_id(0);
        self.send_control(cx, Body::Cancel { msg_id, of, is_final });
        if is_final {
            self.end_flow(cx, id, Err(Cause::Canceled));
        }
        true
    }

    pub(super) fn receive_cancel(&mut self, cx: &mut Context, of: u32, is_final: bool) {
        // Otherwise it is over here, and its source is about to hear that.
        let Some(&id) = self.unfinished.get(&of) else { return };
        let Flow { transfer, partner, .. } = self.flows[&id];
        if cx.core.withdraw(transfer) || is_final {
            self.abort(cx, id, Cause::Canceled);
        } else if let Some(send_id) = partner {
            self.send_control(cx, Body::Matched { send_id });
        }
    }

    pub(super) fn receive_matched(&mut self, cx: &mut Context, id: u32) {
        if let Some(flow) = self.flows.get(&id) {
            cx.core.forbid_cancel(flow.transfer);
        }
    }
}
