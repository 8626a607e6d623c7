//! Copies in which either end is GPU memory, and which are too long for one frame or come in a batch.
//!
//! The sink answers an RTS by requesting the bytes by one of two methods. With *staging*, the
//! source copies them into slots of an arena that both map, and the sink copies them out. With
//! *IPC*, the sink maps the source's allocation and copies from GPU to GPU. If a method fails, the
//! sink requests the next slower one, and in the end has the bytes sent through the ring.
//!
//! Once an allocation is mapped, the RTS says where in it the bytes are, and IPC needs no request.

mod arena;
mod burst;
mod control;
mod descriptors;
mod offer;
mod pipe;
mod shared;
mod sink;
mod source;
#[cfg(test)]
mod tests;

use std::sync::PoisonError;

use weft_fabric::Cause;

use weft_fabric::transport::{Core, Progress, TransferId};
use weft_os::Fd;
use weft_prov_util::channel::{Channel, Frame, GetRequest, RemoteDescriptor};
use zerocopy::IntoBytes;

use crate::segment::Segment;
use crate::sync::Invalidations;
use burst::Burst;
use control::{Control, GPU};
use descriptors::DescriptorQueue;
use offer::Offer;
pub use pipe::SegmentPipe;
pub use shared::CLEANUP_INTERVAL;
use sink::{SAME_PROCESS_READERS, Sink};
use source::Source;

/// A pipe that keeps a [`Gpu`].
pub trait GpuPipe: SegmentPipe {
    /// The state of its GPU traffic, its socket and its segment.
    fn split(&mut self) -> (&mut Gpu, &Fd, &Segment);

    fn gpu(&mut self) -> &mut Gpu {
        self.split().0
    }
}

/// One connection's GPU traffic. It costs nothing until there is some.
pub struct Gpu {
    has_work: bool,
    /// Whether the kernel says that the peer is this very process.
    pub is_same_process: bool,
    descriptors: DescriptorQueue,
    burst: Burst,
    source: Option<Box<Source>>,
    sink: Option<Box<Sink>>,
}

impl Gpu {
    pub fn new(peer_pid: i32) -> Self {
        let is_same_process = peer_pid as u32 == std::process::id();
        Self {
            has_work: false,
            is_same_process,
            descriptors: DescriptorQueue::default(),
            burst: Burst::default(),
            source: None,
            sink: None,
        }
    }

    #[inline(always)]
    pub fn has_work(&self) -> bool {
        self.has_work
    }

    /// The [`Offer`] of a GPU buffer. One of up to `eager` bytes travels in one frame, and gets none.
    /// The exception is a read or write in a batch, which has to wait for the peer in any case.
    pub fn remote_descriptor(
        &mut self,
        core: &mut Core,
        transfer: TransferId,
        eager: usize,
        ours: &Invalidations,
    ) -> Option<RemoteDescriptor> {
        if core.buffer(transfer).is_host() {
            return None;
        }
        let is_short = core.buffer(transfer).len() <= eager;
        // A peer in this process would copy each block by itself.
        let may_batch = !self.is_same_process && (!is_short || core.is_rma(transfer));
        let gpu = core.gpu_of(transfer);
        let in_batch = may_batch && gpu.is_some() && self.burst.add(core, transfer);
        if is_short && !in_batch {
            return None;
        }

        core.note_gpu_offer();
        let Some(gpu) = gpu else { return Some(Offer::of_staging()) };
        let mut offer =
            Offer::encode(gpu, in_batch, ours.count(), core.copier_and_iovs(transfer).1.len());
        if let Some(source) = self.source.as_mut().filter(|_| !self.is_same_process) {
            source.add_extents(core, transfer, &mut offer);
        }
        Some(offer)
    }

    /// Starts getting what a remote descriptor of any kind names, unless both ends are host memory.
    pub fn get(&mut self, core: &mut Core, get: &GetRequest, theirs: &Invalidations) -> bool {
        let &GetRequest { key, sink: transfer, remote, len, .. } = get;
        if !is_control(remote) && core.buffer(transfer).is_host() {
            return false;
        }
        self.has_work = true;
        let sink = self.sink.get_or_insert_default();
        let by_ipc = Offer::parse(remote)
            .filter(|offer| core.choose_ipc(transfer, offer.gpu, len, offer.in_batch));
        by_ipc
            .as_ref()
            .is_some_and(|offer| sink.get_mapped(core, (key, transfer), len, offer, theirs))
            || sink.get((key, transfer), len, by_ipc.is_some())
    }

    /// Cancels the get with `key`. False if there is none.
    pub fn cancel(&mut self, key: u64) -> bool {
        self.sink.as_mut().is_some_and(|sink| sink.cancel(key))
    }

    /// After an invalidation: a peer in this process has no mapping to keep the memory alive, so it
    /// must finish the copy that it has begun.
    pub fn wait_for_same_process_readers(&self) {
        if self.is_same_process && self.source.is_some() {
            drop(SAME_PROCESS_READERS.write().unwrap_or_else(PoisonError::into_inner));
        }
    }

    /// The next byte on the socket, or `None` at its end.
    pub fn read_byte(&mut self, socket: &Fd) -> rustix::io::Result<Option<u8>> {
        self.descriptors.read_byte(socket)
    }

    /// Has the peer forget what is neither registered nor in use. True while it may map any.
    pub fn invalidate_unused(&mut self, core: &Core) -> bool {
        let Some(source) = &mut self.source else { return false };
        let shares = source.invalidate_unused(core);
        self.has_work |= source.has_work();
        shares
    }

    /// Releases everything. True if that leaves something for [`Core::tidy_gpu`].
    pub fn close(&mut self, core: &mut Core) -> bool {
        let source = self.source.take().map(|source| source.close(core));
        let sink = self.sink.take().map(|sink| sink.close(core));
        source.or(sink).is_some()
    }
}

pub fn is_control(payload: &[u8]) -> bool {
    payload.starts_with(GPU.as_bytes())
}

#[inline(never)]
pub fn receive(
    channel: &mut Channel<impl GpuPipe>,
    core: &mut Core,
    frame: Frame,
    payload: &[u8],
) -> Result<(), Cause> {
    let (key, peer) = (frame.key(), channel.peer());
    let offered = channel.exposed(key);
    let (gpu, socket, segment) = channel.pipe.split();
    gpu.has_work = true;
    match Control::parse(payload).ok_or(Cause::Protocol)? {
        Control::Request { len, method } => match offered {
            Some(transfer) if len > core.buffer(transfer).len() => Err(Cause::Protocol),
            Some(_) => gpu.source.get_or_insert_default().on_request(key, len, method),
            // The flow failed here while the frame was on its way.
            None => Ok(()),
        },
        Control::Release { slots, descriptors } => {
            gpu.source.as_mut().ok_or(Cause::Protocol)?.on_release(slots, descriptors)
        }
        control => {
            let has_descriptor =
                matches!(control, Control::Arena | Control::Iov { has_descriptor: true, .. });
            let descriptor = has_descriptor.then(|| gpu.descriptors.next(socket));
            let from = sink::Peer {
                id: peer,
                is_same_process: gpu.is_same_process,
                invalidations: &segment.theirs.flags().invalidations,
            };
            gpu.sink.as_mut().ok_or(Cause::Protocol)?.receive(core, &from, key, control, descriptor)
        }
    }
}

/// Makes progress on the sink and the source.
#[inline(never)]
pub fn advance(channel: &mut Channel<impl GpuPipe>, core: &mut Core) -> Progress {
    let mut progress = Progress::empty();
    if let Some(mut sink) = channel.pipe.gpu().sink.take() {
        progress |= sink.advance(channel, core);
        channel.pipe.gpu().sink = Some(sink);
    }
    if let Some(mut source) = channel.pipe.gpu().source.take() {
        progress |= source.advance(channel, core);
        channel.pipe.gpu().source = Some(source);
    }
    // What this poll has brought is one batch.
    core.copier().flush();
    let gpu = channel.pipe.gpu();
    gpu.has_work = gpu.sink.as_ref().is_some_and(|sink| sink.has_work())
        || gpu.source.as_ref().is_some_and(|source| source.has_work());
    progress
}
