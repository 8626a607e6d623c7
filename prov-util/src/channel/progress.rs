//! Dispatching the peer's frames, sending what waits, and closing.

use std::time::Instant;

use weft_fabric::Cause;
use weft_fabric::transport::{Core, Envelope, Progress};
use weft_os::{Poller, RawBytes};

use super::flow::{End, Flow};
use super::frame::{Fields, Frame, Kind, mirror};
use super::pipe::Pipe;
use super::state::Channel;
use crate::release::{self, Step};

impl<P: Pipe> Channel<P> {
    /// Acts on the next frame from the peer. After an error the channel must be closed.
    #[inline(always)]
    pub fn receive<'a>(
        &mut self,
        core: &mut Core,
        frame: Frame,
        payload: impl Into<RawBytes<'a>>,
    ) -> Result<(), Cause> {
        let payload = payload.into();
        if !frame.is(Kind::Eager) {
            return self.dispatch(core, frame, payload);
        }
        self.rx_credits.charge(Envelope::EAGER_OVERHEAD + payload.len())?;
        self.traffic.bytes_received += payload.len() as u64;
        core.receive_eager(self.peer, frame.header(), payload);
        Ok(())
    }

    /// The peer may still be able to change `payload`, so whatever is parsed is copied first.
    #[inline(never)]
    fn dispatch(&mut self, core: &mut Core, frame: Frame, payload: RawBytes) -> Result<(), Cause> {
        let copy = || payload.to_smallvec::<128>();

        match frame.fields().ok_or(Cause::Protocol)? {
            Fields::Rts(header) => self.receive_rts(core, header, payload),
            Fields::Write { data } => self.receive_write(core, data, payload),
            Fields::Read => self.receive_read(core, payload),

            Fields::Data { .. } => self.receive_data(core, frame, payload),
            Fields::RemoteDescriptor { key } => {
                self.receive_remote_descriptor(core, mirror(key), &copy())
            }
            Fields::Cts { key, end } => self.receive_cts(core, mirror(key), end as usize),
            Fields::Fin { key, status } => self.receive_fin(core, mirror(key), status),
            Fields::Cancel { key } => self.receive_cancel(core, mirror(key)),
            Fields::Matched { key } => self.receive_matched(core, mirror(key)),
            Fields::Put { address, data } => self.receive_put(core, address, data, payload),
            Fields::Get => self.receive_get(core, &copy()),
            Fields::Atomic { atomic, rma_iov_count, data } => {
                self.receive_atomic(core, atomic, rma_iov_count, data, &copy())
            }
            Fields::Applied { count, next } => self.receive_applied(core, count, next, payload),
            Fields::Closing => {
                self.has_peer_closed = true;
                core.peer_is_closing(self.peer);
                Ok(())
            }
            Fields::Credit(grant) => {
                self.tx_credits.top_up(grant);
                Ok(())
            }
            Fields::Release(step) => {
                if let Some(answer) = self.release.receive(core, step, self.is_idle())? {
                    // Only a peer that asks without reading the answers could make them pile up.
                    self.check_one_sided()?;
                    self.reply(Fields::Release(answer), &[], true);
                }
                Ok(())
            }
            Fields::Eager(_) | Fields::Transport { .. } => Err(Cause::Protocol),
        }
    }

    fn receive_fin(
        &mut self,
        core: &mut Core,
        key: u64,
        status: Result<(), Cause>,
    ) -> Result<(), Cause> {
        match self.flows.get(&key) {
            Some(Flow { end: End::Sink(_), .. }) if status.is_ok() => return Err(Cause::Protocol),
            Some(&Flow { transfer, .. }) => {
                // No receive may get a message that will never be whole.
                core.withdraw(transfer);
                self.end_flow(core, key, status)
            }
            // The flow failed here while the frame was on its way.
            None => {}
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.flows.is_empty() && self.short.is_empty() && !self.has_tx_pending()
    }

    /// See [`Release::on_timer`](release::Release::on_timer). True if the peer has been asked.
    pub fn on_release_timer(
        &mut self,
        core: &mut Core,
        timer: &mut release::Timer,
        poller: &mut Poller,
    ) -> bool {
        let asks = self.release.on_timer(core, timer, poller, self.is_idle());
        if asks {
            self.reply(Fields::Release(Step::Ask), &[], false);
        }
        asks
    }

    /// Whether [`Self::advance`] has anything to try.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.busy || self.applied > 0 || self.rx_credits.is_due()
    }

    /// Whether replies wait for room, so that progress is needed even if the application makes no
    /// further call.
    pub fn has_tx_pending(&self) -> bool {
        !self.deferred.is_empty() || self.applied > 0
    }

    /// Sends what is waiting, as far as the pipe takes it.
    #[inline(never)]
    pub fn advance(&mut self, core: &mut Core) -> Progress {
        let (mut worked, mut progress) = (self.send_deferred(), Progress::empty());
        // Credit waits behind replies, so a peer that does not read cannot make those pile up.
        if self.rx_credits.is_due() && self.deferred.is_empty() {
            let send = |grant| self.pipe.write(Frame::new(Fields::Credit(grant), 0), [&[], &[]]);
            progress = self.rx_credits.grant(core, self.peer, P::LIMITS.window, Instant::now, send);
        }
        self.acknowledge();
        worked |= self.end_copied_sinks(core);
        worked |= self.send_data(core);
        self.busy = self.has_tx_pending()
            || !self.send_queue.is_empty()
            || !self.staged.is_empty()
            || !self.device_copies.is_empty();

        progress.set(Progress::WORKED, worked);
        if self.has_tx_pending() {
            progress |= Progress::TX_PENDING;
        }
        progress
    }

    /// See [`Transport::revoke`](weft_fabric::transport::Transport::revoke).
    pub fn revoke(&mut self, core: &mut Core, key: u64) {
        self.abort(core, key, Cause::Denied);
    }

    /// Tells the peer that this endpoint is closing. If the pipe is full, the peer takes it for dead.
    pub fn say_closing(&mut self) {
        self.pipe.write(Frame::new(Fields::Closing, 0), [&[], &[]]);
    }

    /// Whether the peer has [said that it is closing](Self::say_closing). No frame follows that.
    pub fn has_peer_closed(&self) -> bool {
        self.has_peer_closed
    }

    /// Whether the peer is to send more bytes of any flow.
    pub fn awaits_bytes(&self) -> bool {
        self.flows
            .values()
            .any(|it| matches!(&it.end, End::Sink(sink) if sink.received < sink.goal))
    }

    /// The endpoint is closing. Ends the operations that the core has no transfer for.
    pub fn cancel_short(&mut self, core: &mut Core) {
        self.fail_short(core, Cause::Canceled);
    }

    /// Fails every operation and tells the core that the link is gone.
    pub fn close(&mut self, core: &mut Core, cause: Cause) {
        // All of their bytes are here.
        for key in std::mem::take(&mut self.device_copies) {
            self.end_flow(core, key, Ok(()));
        }
        self.fail_short(core, cause);
        let mut keys: Vec<u64> = self.flows.keys().copied().collect();
        keys.sort_unstable();
        keys.into_iter().for_each(|key| self.end_flow(core, key, Err(cause)));
        self.staged.drain(..).for_each(|chunk| core.unstage(chunk.staged));
        core.keep_traffic(self.peer, self.link, self.traffic);
        self.release.closed(core, cause);
    }
}
