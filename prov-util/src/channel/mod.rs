//! Messages, RMA and atomics over an ordered, reliable pipe of frames.
//!
//! A small message or write is one frame. Everything else is a *flow* of bytes from a source to a sink,
//! opened by a request. The source pushes the first bytes unasked. For the rest it either makes an
//! *offer*, which the sink's transport takes by its own means, or waits for the sink to pull.
//!
//! A transport calls [`Channel::receive`] for each frame, then [`Channel::advance`] while
//! [`Channel::has_work`].

mod frame;
mod put;
mod request;
mod sink;
mod source;

use std::collections::VecDeque;

use foldhash::HashMap;
use smallvec::SmallVec;

pub use frame::{DESCRIPTOR_LIMIT, Frame, Kind, REQUEST_LIMIT};

use crate::credit::{RxCredits, TxCredits};
use weft_fabric::transport::{
    Core, Envelope, Link, Origin, PeerId, Progress, PutReceipt, TransferId,
};
use weft_fabric::{Cause, CompletionLevel, Header};

/// The most reads, writes and atomics that one side has under way on a channel.
const ONE_SIDED_LIMIT: usize = 1024;

/// Up to this, a message costs its receiver less to hold eagerly than as an RTS.
const ALWAYS_EAGER: usize = Envelope::RTS_OVERHEAD - Envelope::EAGER_OVERHEAD;

/// A transport's description of where a flow's bytes can be fetched. Empty means none.
pub type RemoteDescriptor = SmallVec<[u8; 80]>;

/// A request to get the bytes behind a remote descriptor.
pub struct GetRequest<'a> {
    /// Its flow.
    pub key: u64,
    /// Where the bytes go.
    pub sink: TransferId,
    /// What the peer's transport wrote.
    pub remote: &'a [u8],
    /// How many of the bytes are wanted.
    pub len: usize,
    /// Whether the peer has buffers of ours to get meanwhile.
    pub is_mutual: bool,
}

/// The sizes at which a pipe works best.
pub struct Limits {
    /// The longest message, or start of one, in a single frame. At least 8 KiB, at most 32 KiB.
    pub eager: usize,
    /// The longest payload of a [`Kind::Data`] frame.
    pub chunk: usize,
    /// The most bytes of a message that are sent before it is matched.
    pub eager_len: usize,
    /// The widest window of credit.
    pub window: usize,
    /// The lowest level of completion that a written frame has not reached yet.
    pub receipt_from: CompletionLevel,
}

/// The sending half of a connection.
pub trait Pipe {
    /// Its sizes.
    const LIMITS: Limits;

    /// Takes a frame whose payload is the two `parts`, or refuses it for lack of room.
    /// [`Kind::Data`] frames should leave room for the other kinds.
    fn write(&mut self, frame: Frame, parts: [&[u8]; 2]) -> bool;

    /// Describes the buffer of `transfer`, if the peer should fetch it rather than be sent it.
    fn remote_descriptor(&mut self, _core: &mut Core, _transfer: TransferId) -> RemoteDescriptor {
        RemoteDescriptor::new()
    }

    /// Begins getting the bytes behind a remote descriptor, and later calls [`Channel::finish_get`]. False if it cannot, and the
    /// bytes must be asked for with a CTS.
    fn start_get(&mut self, _core: &mut Core, _get: &GetRequest) -> bool {
        false
    }

    /// A flow that was exposed to the peer or is being got has failed. On return the peer must have lost
    /// its access to the buffer.
    fn invalidate(&mut self, _core: &mut Core, _key: u64) {}
}

/// Payload bytes and operations, for the counters.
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

/// Both directions of the conversation with one peer.
pub struct Channel<P> {
    /// Where frames go.
    pub pipe: P,
    /// What has passed.
    pub traffic: Traffic,
    peer: PeerId,
    link: Link,
    tx_credits: TxCredits,
    rx_credits: RxCredits,
    /// Whether any of the lists below may have an entry.
    busy: bool,
    flows: HashMap<u64, Flow>,
    next_key: u64,
    /// One-sided flows and deferred replies, indexed by whether the peer asked.
    one_sided: [usize; 2],
    /// Flows whose bytes the peer is to fetch.
    exposed_sources: usize,
    /// Small writes that await their acknowledgement, oldest first.
    puts: VecDeque<PutReceipt>,
    /// The peer's small writes that await theirs.
    puts_applied: u64,
    /// Replies that found the pipe full.
    deferred: VecDeque<Deferred>,
    /// Sources with bytes to send.
    send_queue: VecDeque<u64>,
    /// Chunks on their way out of GPU memory.
    staged: VecDeque<source::Chunk>,
    /// The bytes of them that are not written yet.
    staged_bytes: usize,
    /// Sinks whose last bytes are on their way into GPU memory.
    device_copies: Vec<u64>,
}

struct Flow {
    transfer: TransferId,
    len: usize,
    one_sided: bool,
    end: End,
}

impl Flow {
    fn is_exposed(&self) -> bool {
        matches!(&self.end, End::Source(source) if source.exposed)
    }
}

enum End {
    Source(source::Source),
    Sink(sink::Sink),
}

struct Deferred {
    frame: Frame,
    payload: Box<[u8]>,
    one_sided: bool,
}

impl<P: Pipe> Channel<P> {
    /// A channel to `peer` on which nothing has been said.
    pub fn new(pipe: P, peer: PeerId, link: Link) -> Self {
        Self {
            pipe,
            traffic: Traffic::default(),
            peer,
            link,
            tx_credits: Default::default(),
            rx_credits: Default::default(),
            busy: false,
            flows: HashMap::default(),
            next_key: 0,
            one_sided: [0; 2],
            exposed_sources: 0,
            puts: VecDeque::new(),
            puts_applied: 0,
            deferred: VecDeque::new(),
            send_queue: VecDeque::new(),
            staged: VecDeque::new(),
            staged_bytes: 0,
            device_copies: Vec::new(),
        }
    }

    /// The other end.
    pub fn peer(&self) -> PeerId {
        self.peer
    }

    /// See [`Transport::inject`](weft_fabric::transport::Transport::inject).
    #[inline(always)]
    pub fn inject(&mut self, header: Header, payload: &[u8]) -> bool {
        self.may_send_eager(payload.len()) && self.send_eager(header, payload)
    }

    #[inline(always)]
    fn may_send_eager(&self, len: usize) -> bool {
        len <= ALWAYS_EAGER || (len <= P::LIMITS.eager && !self.tx_credits.is_congested())
    }

    #[inline(always)]
    fn send_eager(&mut self, header: Header, payload: &[u8]) -> bool {
        let cost = Envelope::EAGER_OVERHEAD + payload.len();
        let frame = Frame::with_header(Kind::Eager, header, payload.len());
        let sent = self.tx_credits.covers(cost) && self.pipe.write(frame, [&[], payload]);
        if sent {
            self.tx_credits.spend(cost);
            self.traffic.bytes_sent += payload.len() as u64;
            self.traffic.operations += 1;
        }
        sent
    }

    /// Acts on the next frame from the peer. After an error the channel must be closed.
    #[inline(always)]
    pub fn receive(&mut self, core: &mut Core, frame: Frame, payload: &[u8]) -> Result<(), Cause> {
        if !frame.is(Kind::Eager) {
            return self.receive_for_flow(core, frame, payload);
        }
        self.rx_credits.charge(Envelope::EAGER_OVERHEAD + payload.len())?;
        self.traffic.bytes_received += payload.len() as u64;
        core.receive_eager(self.peer, frame.header(), payload);
        Ok(())
    }

    #[inline(never)]
    fn receive_for_flow(
        &mut self,
        core: &mut Core,
        frame: Frame,
        payload: &[u8],
    ) -> Result<(), Cause> {
        match frame.kind().ok_or(Cause::Protocol)? {
            kind @ (Kind::Rts | Kind::Write | Kind::Read | Kind::Atomic) => {
                self.serve(core, kind, frame, payload)?;
            }
            Kind::Data => self.receive_data(core, frame, payload)?,
            Kind::RemoteDescriptor => self.receive_remote_descriptor(core, frame.key(), payload)?,
            Kind::Cts => self.receive_cts(core, frame.key(), frame.words[1] as usize)?,
            Kind::Fin => self.receive_fin(core, frame.key(), frame.outcome())?,
            Kind::Put => self.receive_put(core, frame, payload)?,
            Kind::Applied => self.receive_applied(core, frame)?,
            Kind::Credit => self.tx_credits.top_up(frame.grant()),
            Kind::Eager | Kind::Transport => return Err(Cause::Protocol),
        }
        Ok(())
    }

    fn receive_fin(
        &mut self,
        core: &mut Core,
        key: u64,
        outcome: Result<(), Cause>,
    ) -> Result<(), Cause> {
        match self.flows.get(&key) {
            Some(Flow { end: End::Sink(_), .. }) if outcome.is_ok() => return Err(Cause::Protocol),
            Some(_) => self.end_flow(core, key, outcome),
            // The flow failed here while the frame was on its way.
            None => {}
        }
        Ok(())
    }

    /// Whether [`Self::advance`] has anything to try.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.busy || self.rx_credits.is_due()
    }

    /// Sends what is waiting, as far as the pipe takes it.
    #[inline(never)]
    pub fn advance(&mut self, core: &mut Core) -> Progress {
        let mut worked = false;
        while let Some(reply) = self.deferred.front()
            && self.pipe.write(reply.frame, [&[], &reply.payload])
        {
            self.one_sided[1] -= usize::from(reply.one_sided);
            self.deferred.pop_front();
            worked = true;
        }
        // Credit waits behind replies, so a peer that does not read cannot make those pile up.
        if self.rx_credits.is_due() && self.deferred.is_empty() {
            let send = |grant| self.pipe.write(Frame::credit(grant), [&[], &[]]);
            self.rx_credits.grant(core, self.peer, P::LIMITS.window, send);
        }
        self.acknowledge_puts();
        worked |= self.end_copied_sinks(core);
        worked |= self.send_data(core);
        let is_moving = !(self.send_queue.is_empty()
            && self.staged.is_empty()
            && self.device_copies.is_empty());
        self.busy = is_moving || self.has_tx_pending();

        let mut progress = Progress::empty();
        progress.set(Progress::WORKED, worked);
        progress.set(Progress::TX_PENDING, self.has_tx_pending());
        progress
    }

    /// Whether replies wait for room, so that progress is needed even if the application makes no call.
    pub fn has_tx_pending(&self) -> bool {
        !self.deferred.is_empty() || self.puts_applied > 0
    }

    /// See [`Transport::revoke`](weft_fabric::transport::Transport::revoke).
    pub fn revoke(&mut self, core: &mut Core, key: u64) {
        self.abort(core, key, Cause::Denied);
    }

    /// Fails every flow and tells the core that the link is gone.
    pub fn close(&mut self, core: &mut Core, cause: Cause) {
        // All of their bytes are here.
        for key in std::mem::take(&mut self.device_copies) {
            self.end_flow(core, key, Ok(()));
        }
        self.puts.drain(..).for_each(|receipt| core.complete_put(self.peer, receipt, Err(cause)));
        let mut keys: Vec<u64> = self.flows.keys().copied().collect();
        keys.sort_unstable();
        keys.into_iter().for_each(|key| self.end_flow(core, key, Err(cause)));
        self.staged.drain(..).for_each(|chunk| core.unstage(chunk.staged));
        core.link_closed(self.peer, self.link, cause);
    }

    fn origin(&self, key: u64) -> Origin {
        Origin { link: self.link, handle: key }
    }

    fn open_flow(&mut self, key: u64, flow: Flow) {
        self.one_sided[key as usize % 2] += usize::from(flow.one_sided);
        self.exposed_sources += usize::from(flow.is_exposed());
        self.flows.insert(key, flow);
    }

    fn end_flow(&mut self, core: &mut Core, key: u64, outcome: Result<(), Cause>) {
        let Some(flow) = self.flows.remove(&key) else { return };
        self.one_sided[key as usize % 2] -= usize::from(flow.one_sided);
        self.exposed_sources -= usize::from(flow.is_exposed());
        let is_shared = match &flow.end {
            End::Source(source) => source.exposed && outcome.is_err(),
            End::Sink(sink) => sink.is_getting(),
        };
        if is_shared {
            self.pipe.invalidate(core, key);
        }
        core.finish(flow.transfer, outcome);
    }

    /// Fails a flow at both ends.
    fn abort(&mut self, core: &mut Core, key: u64, cause: Cause) {
        if let Some(flow) = self.flows.get(&key) {
            let one_sided = flow.one_sided;
            self.end_flow(core, key, Err(cause));
            self.reply(Frame::fin(key, Err(cause)), &[], one_sided && key % 2 == 1);
        }
    }

    /// Sends a frame that may not be refused. `one_sided` if it answers the peer's RMA or atomic.
    fn reply(&mut self, frame: Frame, payload: &[u8], one_sided: bool) {
        if !self.deferred.is_empty() || !self.pipe.write(frame, [&[], payload]) {
            self.one_sided[1] += usize::from(one_sided);
            self.deferred.push_back(Deferred { frame, payload: payload.into(), one_sided });
            self.busy = true;
        }
    }
}
