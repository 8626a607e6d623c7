//! The requests that begin this end's operations.

use weft_fabric::atomic::{Atomic, Datatype, Op};
use weft_fabric::transport::{Busy, Envelope, TransferId};
use weft_fabric::{Access, Action, Cause, CompletionLevel, Header, RmaIovs};

use weft_prov_util::batch::HeldSend;

use super::choice::{Capacity, Conditions, Method, Thresholds};
use super::context::{Context, weft_features};
use super::flow::{End, Ending, Flow, ONE_SIDED_LIMIT, Purpose, Sink, Source};
use super::peer::{Peer, PeerState};
use super::source::LEAST_ZERO_COPY;
use crate::device::ZeroCopy;
use crate::packet::{Body, DATA_HEADER, Features, Form, LONGEST_HEADER, Message};

/// No operation starts while this many bytes wait for the link.
const BACKLOG_LIMIT: usize = 256 << 10;

/// The credit that a message takes. Both ends work it out from its request.
#[inline]
pub fn cost(form: &Form, payload: usize) -> usize {
    match form {
        Form::Eager { receipt: None } => Envelope::EAGER_OVERHEAD + payload,
        _ => Envelope::RTS_OVERHEAD + form.eager_len(payload),
    }
}

/// The first bytes of a buffer, which go in its requests.
struct Eager {
    transfer: TransferId,
    len: usize,
    /// Whether the device takes them from the buffer itself.
    is_gathered: bool,
}

impl Eager {
    /// Host memory is copied, which is quick and lets the send complete at once. So is what gdrcopy
    /// can read quickly.
    fn of(cx: &mut Context, transfer: TransferId, len: usize) -> Self {
        let buffer = cx.core.buffer(transfer);
        let gpu = match buffer.as_bytes() {
            Some(_) => None,
            None => buffer.iov_at(0).filter(|iov| iov.len >= len).and_then(|iov| iov.device),
        };
        let least = gpu.map(|gpu| if gpu.hmem_data().is_null() { 1 } else { LEAST_ZERO_COPY });
        let is_gathered =
            least.is_some_and(|least| len >= least) && cx.device.gathers(cx.core, transfer);
        Self { transfer, len, is_gathered }
    }
}

impl Peer {
    #[inline]
    fn has_room(&self, cx: &Context) -> bool {
        self.state != PeerState::Connecting
            && self.backoff.until().is_none()
            && cx.device.backlog(self.index) < BACKLOG_LIMIT
    }

    #[inline]
    fn eager_limit(&self) -> usize {
        if self.is_metered() { self.tx_credits.eager_limit() } else { usize::MAX }
    }

    #[inline]
    fn has_credit_for(&self, cost: usize) -> bool {
        !self.is_metered() || self.tx_credits.covers(cost)
    }

    /// Spends the credit for a message, and gives it its id.
    #[inline]
    pub(super) fn spend_and_next_id(&mut self, cost: usize) -> u32 {
        if self.is_metered() {
            self.tx_credits.spend(cost);
        }
        self.has_sent_request = true;
        let msg_id = self.next_msg_id;
        self.next_msg_id = msg_id.wrapping_add(1);
        msg_id
    }

    /// Sends a message that fits one packet, if there is room.
    #[inline]
    pub fn inject(&mut self, cx: &mut Context, header: Header, payload: &[u8]) -> bool {
        let (form, len) = (Form::Eager { receipt: None }, payload.len());
        let cost = cost(&form, len);
        let fits = len + LONGEST_HEADER <= self.path.mtu
            && Conditions::may_send_eagerly(len, self.eager_limit());
        if !(fits && self.has_room(cx) && self.has_credit_for(cost)) {
            return false;
        }
        let msg_id = self.spend_and_next_id(cost);
        let message = Message { msg_id, header, form, receipt_when_held: false, after_nack: false };
        let packet = self.request(cx, &Body::Message(message), len);
        cx.device.send_with(self.index, packet, payload);
        self.traffic.operations += 1;
        cx.common.counters.count_sent(&mut self.traffic, Method::Eager, len);
        true
    }

    /// Has `send` complete once the device has sent all that is queued.
    #[inline]
    pub fn hold(&mut self, cx: &Context, send: HeldSend) {
        self.held.push(cx.device.send_counts(self.index).queued, send);
    }

    /// Starts the action of `transfer`.
    pub fn start(&mut self, cx: &mut Context, transfer: TransferId) -> Result<(), Busy> {
        self.has_room(cx).then_some(()).ok_or(Busy)?;
        // The handshake comes only in answer to a packet, too late for the first long transfer.
        if !self.knows_features
            && let Some(card) = cx.device.peer_card(self.index)
        {
            self.learn_features(cx, weft_features(card.reads), card.version);
        }
        let action = cx.core.action(transfer);
        let needs_features = !matches!(
            action,
            Action::Send { level: CompletionLevel::Inject | CompletionLevel::Transmit, .. }
        );
        if needs_features && self.state != PeerState::Ready {
            if !self.has_sent_request {
                self.probe(cx);
            }
            return Err(Busy);
        }
        let started = match *action {
            Action::Send { header, level } => self.start_send(cx, transfer, header, level)?,
            _ if self.our_one_sided >= ONE_SIDED_LIMIT => return Err(Busy),
            Action::Write { .. } | Action::Read { .. } => self.start_rma(cx, transfer),
            Action::Atomic { ref rma_iovs, atomic, ref operands, data } => {
                let (rma_iovs, operands) = (rma_iovs.clone(), cx.common.pool.copy_of(operands));
                let started = self.start_atomic(cx, transfer, rma_iovs, data, atomic, &operands);
                cx.common.pool.give(operands);
                started
            }
        };
        self.traffic.operations += 1;
        if started.is_err() {
            cx.device.release(self.index, transfer);
            cx.core.finish(transfer, started);
        }
        Ok(())
    }

    /// The thresholds for a buffer, and whether the peer could read it if it is long enough.
    fn thresholds_for(&self, cx: &mut Context, transfer: TransferId) -> (Thresholds, bool) {
        let (rules, buffer) = (cx.common.rules, cx.core.buffer(transfer));
        let reads = self.features.intersects(Features::RDMA_READ | Features::READS_SOURCES);
        if buffer.is_host() {
            return (rules.host, reads);
        }
        let is_long = buffer.len() >= rules.direct.min_read.min(rules.direct.min_read_write);
        let is_direct = reads && is_long && cx.device.reaches(cx.core, transfer, Access::READ);
        (if is_direct { rules.direct } else { rules.host }, is_direct)
    }

    /// Sends the first bytes of a buffer, at `most` to a packet, in requests that `body`
    /// makes for each offset. Nothing is sent if they cannot be had. Returns the number of packets.
    fn send_request(
        &mut self,
        cx: &mut Context,
        &Eager { transfer, len, is_gathered }: &Eager,
        most: usize,
        flow_id: Option<u32>,
        body: impl Fn(usize) -> Body,
    ) -> Result<u32, Cause> {
        let mut staged = Vec::new();
        let is_plain = cx.core.buffer(transfer).as_bytes().is_some();
        if !is_plain && !is_gathered {
            staged = cx.common.pool.take();
            staged.resize(len, 0);
            cx.core.load(transfer, 0, &mut staged)?;
        }
        let count = len.div_ceil(most).max(1);
        let each = len.div_ceil(count);
        for offset in (0..count).map(|packet| packet * each) {
            let end = len.min(offset + each);
            let mut packet = self.request(cx, &body(offset), end - offset);
            packet.flow_id = flow_id;
            if is_gathered {
                packet.zero_copy = Some(ZeroCopy { transfer, offset, len: end - offset });
                cx.device.send(self.index, packet);
            } else {
                let bytes = cx.core.buffer(transfer).as_bytes().unwrap_or(&staged);
                cx.device.send_with(self.index, packet, &bytes[offset..end]);
            }
        }
        cx.common.pool.give(staged);
        Ok(count as u32)
    }

    pub(super) fn capacity(&self) -> Capacity {
        let [packet, segment] =
            [self.path.mtu, self.path.segment].map(|size| size - LONGEST_HEADER);
        Capacity { packet, segment }
    }

    /// The outer error is a refusal, and the inner one the failure of an accepted send.
    fn start_send(
        &mut self,
        cx: &mut Context,
        transfer: TransferId,
        header: Header,
        level: CompletionLevel,
    ) -> Result<Result<(), Cause>, Busy> {
        let len = cx.core.buffer(transfer).len();
        let (thresholds, readable) = self.thresholds_for(cx, transfer);
        let wants_receipt = level >= CompletionLevel::Delivery;
        // A runt hides the round trip of a lone read. Among others it only costs a copy.
        let may_runt = !wants_receipt
            && cx.common.exposed_sources == 0
            && self.features.contains(Features::RUNT);
        let conditions = Conditions {
            thresholds,
            capacity: self.capacity(),
            eager_limit: self.eager_limit(),
            injected: cx.core.is_injected(transfer),
            readable,
            runt_room: if may_runt { thresholds.runt_budget } else { 0 },
        };
        let mut method = conditions.choose(len);
        let is_read = |method| matches!(method, Method::LongRead | Method::RuntRead(_));
        let is_held_by_device =
            is_read(method) || (readable && !cx.core.buffer(transfer).is_host());
        let send_id = self.new_id();
        let receipt = wants_receipt.then_some(send_id);
        let form = |method, sources: &RmaIovs, offset| match method {
            Method::Eager => Form::Eager { receipt },
            Method::Medium => Form::Medium { len, offset, receipt },
            Method::LongCts(_) => Form::LongCts { len, send_id, receipt: wants_receipt },
            Method::LongRead => Form::LongRead { len, send_id, sources: sources.clone() },
            Method::RuntRead(runt) => {
                Form::RuntRead { len, send_id, sources: sources.clone(), offset, runt }
            }
        };
        let eager_len = |method| match method {
            Method::Eager | Method::Medium => len,
            // The receiver must be left something to ask for.
            Method::LongCts(first) => first.min(len - 1),
            Method::LongRead => 0,
            Method::RuntRead(runt) => runt,
        };
        let mut sources = RmaIovs::new();
        let cost_of = |method| cost(&form(method, &RmaIovs::new(), 0), eager_len(method));
        if is_read(method) && self.has_credit_for(cost_of(method)) {
            match cx.device.expose(cx.core, self.index, transfer) {
                Some(exposed) => sources = exposed,
                None => method = Conditions { readable: false, ..conditions }.choose(len),
            }
        }
        if !self.has_credit_for(cost_of(method)) {
            if is_held_by_device {
                cx.device.release(self.index, transfer);
            }
            return Err(Busy);
        }

        let eager_len = eager_len(method);
        let is_exposed = is_read(method) && eager_len < len;
        let ending =
            if wants_receipt || is_exposed { Ending::Confirmed } else { Ending::Acknowledged };
        let eager = Eager::of(cx, transfer, eager_len);
        let is_held_by_device = is_held_by_device || eager.is_gathered;
        let flow_id = (level == CompletionLevel::Transmit || eager.is_gathered).then_some(send_id);
        let (msg_id, receipt_when_held) =
            (self.next_msg_id, level < CompletionLevel::Match && self.is_weft());
        let Capacity { packet, segment } = conditions.capacity;
        let most = if method == Method::Eager { packet } else { segment };
        let packets = self.send_request(cx, &eager, most, flow_id, |offset| {
            let form = form(method, &sources, offset);
            Body::Message(Message { msg_id, header, form, receipt_when_held, after_nack: false })
        });
        Ok(packets.map(|packets| {
            self.spend_and_next_id(cost_of(method));
            cx.common.counters.count_sent(&mut self.traffic, method, len);
            if (ending, eager_len, flow_id) == (Ending::Acknowledged, len, None) {
                if is_held_by_device {
                    cx.device.release(self.index, transfer);
                }
                return self.hold(cx, HeldSend::Transfer(transfer));
            }
            let mut source =
                Source::new(eager_len, ending, if flow_id.is_some() { packets } else { 0 });
            source.is_gathered = eager.is_gathered.then_some(true);
            if is_exposed {
                source.expose(cx);
            }
            if eager_len < len || wants_receipt {
                cx.core.allow_cancel(transfer, self.origin(send_id));
            }
            let flow = Flow::new(transfer, len, Purpose::Message(msg_id), End::Source(source));
            self.open_flow(send_id, Flow { is_held_by_device, ..flow });
        }))
    }

    /// Writes always ask for a receipt, because they complete only once the target has them.
    pub(super) fn start_write(
        &mut self,
        cx: &mut Context,
        transfer: TransferId,
        rma_iovs: RmaIovs,
        data: Option<u64>,
    ) -> Result<(), Cause> {
        let len = cx.core.buffer(transfer).len();
        let (thresholds, readable) = self.thresholds_for(cx, transfer);
        let (Capacity { packet, segment }, send_id) = (self.capacity(), self.new_id());
        let reads = readable && len >= thresholds.min_read_write && !cx.core.is_injected(transfer);
        let sources = reads.then(|| cx.device.expose(cx.core, self.index, transfer)).flatten();
        let (method, eager_len, form) = match sources {
            Some(sources) => (Method::LongRead, 0, Form::LongRead { len, send_id, sources }),
            None if len <= packet => (Method::Eager, len, Form::Eager { receipt: Some(send_id) }),
            None => {
                (Method::LongCts(segment), segment, Form::LongCts { len, send_id, receipt: true })
            }
        };
        let body = Body::Write { rma_iovs, data, form };
        let eager = Eager::of(cx, transfer, eager_len);
        self.send_request(cx, &eager, packet, None, |_| body.clone())?;
        cx.common.counters.count_sent(&mut self.traffic, method, len);
        let mut source = Source::new(eager_len, Ending::Confirmed, 0);
        if method == Method::LongRead {
            source.expose(cx);
        }
        let is_held_by_device =
            reads || eager.is_gathered || (readable && !cx.core.buffer(transfer).is_host());
        self.open_flow(
            send_id,
            Flow {
                is_held_by_device,
                ..Flow::new(transfer, len, Purpose::Ours, End::Source(source))
            },
        );
        Ok(())
    }

    pub(super) fn start_read(&mut self, cx: &mut Context, transfer: TransferId, rma_iovs: RmaIovs) {
        let (len, recv_id) = (cx.core.buffer(transfer).len(), self.new_id());
        let (window, short) = (len.min(self.path.window), len + DATA_HEADER <= self.path.segment);
        self.send_control(cx, Body::Read { rma_iovs, recv_id, window: window as u32, short });
        self.open_flow(
            recv_id,
            Flow::new(transfer, len, Purpose::Ours, End::Sink(Sink::asking(window))),
        );
    }

    fn start_atomic(
        &mut self,
        cx: &mut Context,
        transfer: TransferId,
        rma_iovs: RmaIovs,
        data: Option<u64>,
        atomic: Atomic,
        operands: &[u8],
    ) -> Result<(), Cause> {
        let is_standard =
            atomic.datatype() as u8 <= Datatype::U128 as u8 && atomic.op() != Op::Difference;
        if !is_standard && !self.is_weft() {
            return Err(Cause::Denied);
        }
        let (id, msg_id) = (self.new_id(), self.spend_and_next_id(0));
        self.send(
            cx,
            &Body::Atomic { msg_id, rma_iovs, data, atomic, reply_to: Some(id) },
            operands,
        );
        let (len, end) = match cx.core.buffer(transfer).len() {
            len if atomic.fetches() => (len, End::Sink(Sink::asking(len))),
            _ => (0, End::Source(Source::new(0, Ending::Confirmed, 0))),
        };
        self.open_flow(id, Flow::new(transfer, len, Purpose::Ours, end));
        Ok(())
    }
}
