//! Copies in which either end is GPU memory, and which are too long for one frame.
//!
//! The sink answers an offer by asking for the bytes in one of two ways. *Staged*, the source
//! copies them into slots of an arena that both map, and the sink copies them out. *Exported*, the
//! sink maps the source's allocation and copies from GPU to GPU. If a way fails, the sink asks for
//! the next slower one, and in the end has the bytes sent through the ring.

mod descriptors;
mod notice;
mod sink;
mod source;

use std::sync::{PoisonError, RwLock};
use std::time::Duration;

use weft_fabric::Cause;
use weft_fabric::hmem::GpuUuid;
use weft_fabric::transport::{Core, Progress, TransferId};
use weft_os::Fd;
use weft_prov_util::channel::{Channel, Frame, Pipe, RemoteDescriptor};
use zerocopy::IntoBytes;

use crate::connection::TxHalf;
use descriptors::Inbox;
use notice::{GPU, Notice};
use sink::Sink;
use source::Source;

/// How often an endpoint that shares GPU memory looks for some to let go of.
pub const TENDING: Duration = Duration::from_millis(50);

/// An arena is cut into this many slots of this size.
const SLOTS: usize = u64::BITS as usize;
const SLOT: usize = 64 << 10;

/// A bit for each slot that `len` bytes from the start of `first` get, if they fit the arena.
fn slots_of(first: usize, len: usize) -> Option<u64> {
    let count = len.div_ceil(SLOT);
    (count > 0 && count <= SLOTS.saturating_sub(first))
        .then(|| u64::MAX >> (SLOTS - count) << first)
}

/// Held by a sink while it reads the memory of an endpoint in its own process.
static OWN_READERS: RwLock<()> = RwLock::new(());

/// One connection's GPU traffic. It costs nothing until there is some.
pub struct Gpu {
    has_work: bool,
    /// Whether the kernel says that the peer is this very process.
    is_same_process: bool,
    inbox: Inbox,
    source: Option<Box<Source>>,
    sink: Option<Box<Sink>>,
}

impl Gpu {
    pub fn new(peer_pid: i32) -> Self {
        let is_same_process = peer_pid as u32 == std::process::id();
        Self { has_work: false, is_same_process, inbox: Inbox::default(), source: None, sink: None }
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.has_work
    }

    /// `GPU`, and the UUID of the buffer's GPU if it might be exported.
    pub fn offer(&self, core: &mut Core, transfer: TransferId) -> Option<RemoteDescriptor> {
        let buffer = core.buffer(transfer);
        if buffer.is_host() || buffer.len() <= TxHalf::LIMITS.eager {
            return None;
        }
        core.note_gpu_offer();
        let mut offer = RemoteDescriptor::from_slice(GPU.as_bytes());
        offer.extend(core.gpu_of(transfer).into_iter().flatten());
        Some(offer)
    }

    /// Takes an offer of any kind, unless both ends are host memory.
    pub fn take(
        &mut self,
        core: &mut Core,
        (key, transfer): (u64, TransferId),
        offer: &[u8],
        len: usize,
    ) -> bool {
        let described = offer.strip_prefix(GPU.as_bytes());
        if described.is_none() && core.buffer(transfer).is_host() {
            return false;
        }
        let gpu = described.and_then(|uuid| GpuUuid::try_from(uuid).ok());
        let by_ipc = gpu.is_some_and(|gpu| core.choose_ipc(transfer, gpu, len));
        self.has_work = true;
        self.sink.get_or_insert_default().take((key, transfer), len, by_ipc)
    }

    /// Stops taking the flow with `key`. False if it was not being taken.
    pub fn abandon(&mut self, key: u64) -> bool {
        self.sink.as_mut().is_some_and(|sink| sink.abandon(key))
    }

    /// After a invalidation: a peer in this process has no mapping to keep the memory alive, so it
    /// must finish the copy that it has begun.
    pub fn wait_for_own_readers(&self) {
        if self.is_same_process && self.source.is_some() {
            drop(OWN_READERS.write().unwrap_or_else(PoisonError::into_inner));
        }
    }

    /// The next byte on the socket, or `None` at its end.
    pub fn hear(&mut self, socket: &Fd) -> rustix::io::Result<Option<u8>> {
        self.inbox.hear(socket)
    }

    /// Has the peer forget what is neither registered nor in use. True while it may map any.
    pub fn recall_unused(&mut self) -> bool {
        let Some(source) = &mut self.source else { return false };
        let shares = source.recall_unused();
        self.has_work |= source.has_work();
        shares
    }

    /// Lets go of everything. True if that leaves something for [`Core::tidy_gpu`].
    pub fn close(&mut self, core: &mut Core) -> bool {
        let source = self.source.take().map(|source| source.close(core));
        let sink = self.sink.take().map(|sink| sink.close(core));
        source.or(sink).is_some()
    }
}

pub fn is_notice(payload: &[u8]) -> bool {
    payload.starts_with(GPU.as_bytes())
}

#[inline(never)]
pub fn receive(
    channel: &mut Channel<TxHalf>,
    core: &mut Core,
    frame: Frame,
    payload: &[u8],
) -> Result<(), Cause> {
    let (key, peer) = (frame.key(), channel.peer());
    let offered = channel.offered(key);
    let TxHalf { gpu, socket, segment, .. } = &mut channel.pipe;
    gpu.has_work = true;
    match Notice::parse(payload).ok_or(Cause::Protocol)? {
        Notice::Ask { len, way } => match offered {
            Some(transfer) if len > core.buffer(transfer).len() => Err(Cause::Protocol),
            Some(_) => gpu.source.get_or_insert_default().ask(key, len, way),
            // The flow failed here while the frame was on its way.
            None => Ok(()),
        },
        Notice::Release { slots, descriptors } => {
            gpu.source.as_mut().ok_or(Cause::Protocol)?.release(slots, descriptors)
        }
        notice => {
            let has_descriptor =
                matches!(notice, Notice::Arena | Notice::Iov { has_descriptor: true, .. });
            let descriptor = has_descriptor.then(|| gpu.inbox.next(socket));
            let from = sink::Peer {
                id: peer,
                is_same_process: gpu.is_same_process,
                invalidations: &segment.theirs.flags().invalidations,
            };
            gpu.sink.as_mut().ok_or(Cause::Protocol)?.receive(core, &from, key, notice, descriptor)
        }
    }
}

/// Moves both ends along.
#[inline(never)]
pub fn advance(channel: &mut Channel<TxHalf>, core: &mut Core) -> Progress {
    let mut progress = Progress::empty();
    if let Some(mut sink) = channel.pipe.gpu.sink.take() {
        progress |= sink.advance(channel, core);
        channel.pipe.gpu.sink = Some(sink);
    }
    if let Some(mut source) = channel.pipe.gpu.source.take() {
        progress |= source.advance(channel, core);
        channel.pipe.gpu.source = Some(source);
    }
    // A copy that waited for the next pass could outlast its source's loan by any time.
    core.copier().flush();
    let gpu = &mut channel.pipe.gpu;
    gpu.has_work = gpu.sink.as_ref().is_some_and(|sink| sink.has_work())
        || gpu.source.as_ref().is_some_and(|source| source.has_work());
    progress
}
