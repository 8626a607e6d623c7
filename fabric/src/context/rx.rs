//! The receive context: what waits to be matched, and where receives are reported.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use slab::Slab;
use smallvec::SmallVec;
use weft_os::Key;

use crate::counter::Counter;
use crate::cq::CompletionQueue;
use crate::link::{Origin, PeerId, TransferId};
use crate::matcher::{Label, Posted, Unexpected};
use crate::settings::Settings;
use crate::{Addr, Buffer, ErrorEntry, Header, OpFlags, Receive};

/// All of a message but its bytes.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    /// The sender.
    pub peer: PeerId,
    /// The tag and data.
    pub header: Header,
    /// The length in bytes.
    pub len: usize,
}

impl Envelope {
    /// What a whole message takes up while it waits, besides its bytes.
    pub const EAGER_OVERHEAD: usize = 192;
    /// What a rendezvous message takes up, here and in its transport, besides its early bytes.
    pub const RTS_OVERHEAD: usize = 640;

    /// The longest message whose send never waits for a receive, below the unexpected limit.
    pub const BUFFERED_LIMIT: usize = 64 << 10;

    #[inline]
    pub(crate) fn label(&self) -> Label {
        Label { peer: self.peer, tag: self.header.tag.unwrap_or(0) }
    }

    #[inline]
    pub(crate) fn is_tagged(&self) -> bool {
        self.header.tag.is_some()
    }
}

pub struct RxContext {
    pub queue: Option<Key<CompletionQueue>>,
    pub receive_counter: Option<Key<Counter>>,
    pub remote_read_counter: Option<Key<Counter>>,
    pub remote_write_counter: Option<Key<Counter>>,
    tagged: MatchQueues,
    untagged: MatchQueues,
    /// Where its receives are posted, if not here.
    pub shared: Option<Key<SharedRx>>,
    /// What it adds to the flags of those receives.
    pub shared_flags: OpFlags,
    /// Whether what comes from a peer that is not in the address vector ends in an error entry.
    pub reports_strangers: bool,
    /// Whether it does that, and has a link to such a peer.
    pub has_strangers: bool,
    /// Messages that a probe has set aside, by the probe's context.
    pub claimed: HashMap<usize, UnexpectedMessage>,
    pub multi_receives: Slab<MultiReceive>,
    /// A multi-receive buffer is released once it has fewer bytes left than this.
    pub min_multi_receive: usize,
    /// The messages that must complete in order, by sender and sequence number.
    pub ordered: BTreeMap<(usize, u64), TransferId>,
    /// Unmatched rendezvous messages to fetch into bounce buffers, oldest first.
    pub to_fetch: VecDeque<TransferId>,
    /// How long those have waited, in weighted polls.
    pub fetch_delay: u32,
    /// Since when the limit has left no room for the oldest of them.
    pub fetch_held_since: Option<Instant>,
    /// The memory that unexpected messages take up.
    pub unexpected_bytes: usize,
    pub unexpected_limit: usize,
    pub unexpected_hard_limit: usize,
    pub unexpected_peak: usize,
    /// Whether a probe has found nothing since a sender was last let past the limit.
    pub has_missed_probe: bool,
    /// How long a sender may be held back before the user is told. `None` once that has happened.
    pub stall_warning_after: Option<Duration>,
}

/// Tagged and untagged messages never match each other's receives, so each kind has its own.
#[derive(Default)]
pub struct MatchQueues {
    pub posted: Posted<PostedReceive>,
    pub unexpected: Unexpected<UnexpectedMessage>,
}

/// A receive that waits for a message.
pub struct PostedReceive {
    pub buffer: Buffer,
    pub request: ReceiveRequest,
}

/// What the completion of a receive needs.
#[derive(Clone, Copy)]
pub struct ReceiveRequest {
    pub context: usize,
    pub flags: OpFlags,
    /// Its multi-receive buffer, if it has [`OpFlags::MULTI`].
    pub multi: u32,
}

/// A buffer that takes message after message.
pub struct MultiReceive {
    pub buffer: Buffer,
    pub used: usize,
    /// Parts given to messages that have not completed.
    pub parts: usize,
    /// It takes no more messages, and goes back to the caller with its last part.
    pub retired: bool,
    /// Why it was retired early. That is reported after its last part, and releases it.
    pub failure: Option<Box<ErrorEntry>>,
}

/// A message that waits for a receive.
pub struct UnexpectedMessage {
    pub envelope: Envelope,
    pub body: Body,
}

pub enum Body {
    Eager(SmallVec<[u8; 40]>),
    Rendezvous(TransferId),
}

/// A message whose bytes are not all in the receive's buffer yet.
pub struct Incoming {
    pub envelope: Envelope,
    /// Where to tell the transport that it may move the rest. `None` once it has been told.
    pub origin: Option<Origin>,
    /// Room for the eager bytes of an unexpected message. They stay here until the transport is
    /// done, so that a receive posted halfway need not know which have come.
    pub eager: Vec<u8>,
    pub bounce: Bounce,
    pub match_state: MatchState,
}

/// Whether a message takes a detour through memory of the endpoint's own.
pub enum Bounce {
    /// It waits for its receive.
    No,
    /// It is listed in [`RxContext::to_fetch`].
    Planned,
    /// The transfer's buffer is the bounce buffer. This is that of the receive, once there is one.
    Started(Buffer),
}

pub enum MatchState {
    Unmatched,
    Received(ReceiveRequest),
    Discarded,
}

impl RxContext {
    pub fn new(settings: &Settings, min_multi_receive: usize) -> Self {
        Self {
            queue: None,
            receive_counter: None,
            remote_read_counter: None,
            remote_write_counter: None,
            tagged: MatchQueues::default(),
            untagged: MatchQueues::default(),
            shared: None,
            shared_flags: OpFlags::empty(),
            reports_strangers: false,
            has_strangers: false,
            claimed: HashMap::default(),
            multi_receives: Slab::new(),
            min_multi_receive,
            ordered: BTreeMap::new(),
            to_fetch: VecDeque::new(),
            fetch_delay: 0,
            fetch_held_since: None,
            unexpected_bytes: 0,
            unexpected_limit: settings.unexpected_limit,
            unexpected_hard_limit: settings.unexpected_hard_limit,
            has_missed_probe: false,
            stall_warning_after: Some(settings.timeout),
            unexpected_peak: 0,
        }
    }

    /// While it is blocked, no message takes the oldest receive without further questions.
    pub fn set_blocked(&mut self, is_blocked: bool) {
        self.tagged.posted.queue.set_blocked(is_blocked);
        self.untagged.posted.queue.set_blocked(is_blocked);
    }

    #[inline(always)]
    pub fn posted(&self, is_tagged: bool) -> &Posted<PostedReceive> {
        if is_tagged { &self.tagged.posted } else { &self.untagged.posted }
    }

    pub fn all_queues(&self) -> [&MatchQueues; 2] {
        [&self.tagged, &self.untagged]
    }

    #[inline(always)]
    pub fn queues(&mut self, is_tagged: bool) -> &mut MatchQueues {
        if is_tagged { &mut self.tagged } else { &mut self.untagged }
    }
}

impl PostedReceive {
    /// Whether a message of `len` bytes needs no more than one copy into it.
    #[inline(always)]
    pub fn can_copy_in(&self, len: usize) -> bool {
        self.buffer.can_copy_in(len)
            && !self.request.flags.intersects(OpFlags::MULTI | OpFlags::DEFERRED | OpFlags::PEEK)
    }

    /// `receive` as it is posted. A multi-receive leaves its buffer in `multi_receives`.
    #[inline(always)]
    pub fn new(receive: Receive, multi_receives: &mut Slab<MultiReceive>) -> Self {
        let Self { mut buffer, mut request } = receive.into();
        if request.flags.contains(OpFlags::MULTI) {
            let buffer = std::mem::take(&mut buffer);
            let multi = MultiReceive { buffer, used: 0, parts: 0, retired: false, failure: None };
            request.multi = multi_receives.insert(multi) as u32;
        }
        Self { buffer, request }
    }
}

impl From<Receive> for PostedReceive {
    #[inline(always)]
    fn from(Receive { buffer, context, flags }: Receive) -> Self {
        Self { buffer, request: ReceiveRequest { context, flags, multi: 0 } }
    }
}

impl Incoming {
    pub fn new(envelope: Envelope, match_state: MatchState) -> Self {
        Self { envelope, origin: None, eager: Vec::new(), bounce: Bounce::No, match_state }
    }

    pub fn is_matched(&self) -> bool {
        !matches!(self.match_state, MatchState::Unmatched)
    }

    /// The memory that it takes up while it is unexpected.
    pub fn cost(&self) -> usize {
        let bounce = if let Bounce::Started(_) = self.bounce { self.envelope.len } else { 0 };
        Envelope::RTS_OVERHEAD + self.eager.len() + bounce
    }
}

/// A receive context that several endpoints take their receives from. Unexpected messages stay
/// with the endpoint that got them, and count against its limit.
pub struct SharedRx {
    /// Their patterns name a sender by [`Self::sender`].
    tagged: Posted<PostedReceive>,
    untagged: Posted<PostedReceive>,
    pub multi_receives: Slab<MultiReceive>,
    pub min_multi_receive: usize,
    /// Which endpoint is the first to be asked for an unexpected message. They take turns.
    pub turn: usize,
}

impl SharedRx {
    pub fn new(min_multi_receive: usize) -> Self {
        let (tagged, untagged, multi_receives) = Default::default();
        Self { tagged, untagged, multi_receives, min_multi_receive, turn: 0 }
    }

    pub fn posted(&mut self, is_tagged: bool) -> &mut Posted<PostedReceive> {
        if is_tagged { &mut self.tagged } else { &mut self.untagged }
    }

    /// Each endpoint has its own ids for peers, but all have the same address vector.
    pub fn sender(addr: Addr) -> PeerId {
        PeerId::new(addr.0 as u32 as usize)
    }
}
