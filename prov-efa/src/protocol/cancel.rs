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
        if is_final {
            self.forced_cancels.push(id);
            self.force_cancels(cx);
        } else {
            self.send_cancel(cx, of, false);
        }
        true
    }

    fn send_cancel(&mut self, cx: &mut Context, of: u32, is_final: bool) {
        let msg_id = self.spend_and_next_id(0);
        self.send_control(cx, Body::Cancel { msg_id, of, is_final });
    }

    /// Ends those of the sends that can end now. True if there were any.
    pub(super) fn force_cancels(&mut self, cx: &mut Context) -> bool {
        let mut has_ended_any = false;
        for id in std::mem::take(&mut self.forced_cancels) {
            let Some(&Flow {
                transfer,
                len,
                purpose: Purpose::Message(of),
                end: End::Source(ref source),
                ..
            }) = self.flows.get(&id)
            else {
                continue;
            };
            if source.sent == len {
                continue;
            }
            // A request must arrive in any case, and a read must not go on once the send has ended.
            let lends_requests = source.is_gathered == Some(true) && source.unacked_packets > 0;
            if lends_requests || (source.exposed && !cx.device.withdraw(transfer)) {
                self.forced_cancels.push(id);
                continue;
            }
            self.send_cancel(cx, of, true);
            self.end_flow(cx, id, Err(Cause::Canceled));
            has_ended_any = true;
        }
        has_ended_any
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
