//! The end that wants the bytes. It requests them, copies them, and falls back after a failure.

use std::collections::VecDeque;
use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock};

use weft_fabric::Cause;
use weft_fabric::hmem::{Direction, Error, Export};
use weft_fabric::transport::{Arena, Core, PeerId, Progress, Staged, TransferId};
use weft_os::{Fd, Mapping};
use weft_prov_util::channel::Channel;

use super::arena::{SLOT, SLOTS, slots_of};
use super::control::{Control, Method};
use super::offer::Offer;
use super::pipe::SegmentPipe;
use crate::segment::check_sealed;
use crate::sync::Invalidations;

/// Held by a sink while it reads the memory of an endpoint in its own process.
pub static SAME_PROCESS_READERS: RwLock<()> = RwLock::new(());

/// The most flows that have been asked for at once.
const REQUEST_LIMIT: usize = 128;

/// After a failed import this many copies are staged, before IPC gets another try.
const IPC_BACKOFF: u32 = 256;

#[derive(Default)]
pub struct Sink {
    /// Flows that have yet to be asked for, and those that have been.
    waiting: VecDeque<Get>,
    requested: VecDeque<Get>,
    /// Flows that needed no request, and whose copies are queued.
    mapped: VecDeque<Get>,
    arena: Option<Arc<Arena>>,
    /// Whether the source's arena could not be mapped.
    lacks_arena: bool,
    /// The copies out of slots, oldest first.
    copies: VecDeque<(u64, Staged)>,
    /// What the next `Release` will carry: a bit for each emptied slot, and a count.
    free_slots: u64,
    descriptors: usize,
    ipc_backoff: u32,
    /// The name under which the source's memory is imported.
    instance_id: Option<u64>,
}

/// What this end knows about the source.
pub struct Peer<'a> {
    pub id: PeerId,
    pub is_same_process: bool,
    pub invalidations: &'a Invalidations,
}

struct Get {
    key: u64,
    transfer: TransferId,
    len: usize,
    method: Method,
    /// The bytes that the source has accounted for.
    covered: usize,
    /// What to do once it has for all.
    next: Next,
    /// The source's count of invalidations when it made its first export.
    invalidations: Option<u32>,
}

/// From best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Next {
    Finish,
    Request(Method),
    Cts,
}

impl Get {
    fn new(key: u64, transfer: TransferId, len: usize, method: Method) -> Self {
        Self { key, transfer, len, method, covered: 0, next: Next::Finish, invalidations: None }
    }

    /// Accounts for the next `len` bytes, and returns their offset.
    fn cover(&mut self, len: usize) -> Result<usize, Cause> {
        (len <= self.len - self.covered).then_some(()).ok_or(Cause::Protocol)?;
        self.covered += len;
        Ok(self.covered - len)
    }

    fn fall_back(&mut self, next: Next) {
        self.next = self.next.max(next);
    }

    /// Whether the source may have taken its memory back since it exported it.
    fn is_invalidated(&self, invalidations: &Invalidations) -> bool {
        self.invalidations.is_some_and(|then| !invalidations.is_still(then))
    }
}

impl Sink {
    pub fn has_work(&self) -> bool {
        [&self.waiting, &self.requested, &self.mapped].iter().any(|gets| !gets.is_empty())
            || !self.copies.is_empty()
            || (self.free_slots, self.descriptors) != (0, 0)
    }

    pub fn get(&mut self, (key, transfer): (u64, TransferId), len: usize, by_ipc: bool) -> bool {
        let method = if by_ipc && self.ipc_backoff == 0 { Method::Ipc } else { Method::Staged };
        self.ipc_backoff = self.ipc_backoff.saturating_sub(by_ipc.into());
        let is_possible = method != Method::Staged || !self.lacks_arena;
        self.waiting.extend(is_possible.then(|| Get::new(key, transfer, len, method)));
        is_possible
    }

    /// Starts copying from the extents of an offer. False if it has none that could be mapped.
    pub fn get_mapped(
        &mut self,
        core: &mut Core,
        (key, transfer): (u64, TransferId),
        len: usize,
        offer: &Offer,
        invalidations: &Invalidations,
    ) -> bool {
        let is_usable = offer.extents().len() > 0
            && self.ipc_backoff == 0
            && invalidations.is_still(offer.invalidations);
        let Some(peer) = self.instance_id.filter(|_| is_usable) else { return false };
        let is_queued = core.fetch_mapped(transfer, len, peer, offer.extents());
        self.mapped.push_back(Get {
            covered: len,
            next: if is_queued { Next::Finish } else { Next::Request(Method::Ipc) },
            invalidations: Some(offer.invalidations),
            ..Get::new(key, transfer, len, Method::Ipc)
        });
        true
    }

    pub fn cancel(&mut self, key: u64) -> bool {
        [&mut self.mapped, &mut self.requested, &mut self.waiting].into_iter().any(|gets| {
            let position = gets.iter().position(|get| get.key == key);
            position.and_then(|position| gets.remove(position)).is_some()
        })
    }

    /// `descriptor` is `Some(None)` if the control message should have had one.
    pub fn receive(
        &mut self,
        core: &mut Core,
        peer: &Peer,
        key: u64,
        control: Control,
        descriptor: Option<Option<Fd>>,
    ) -> Result<(), Cause> {
        self.descriptors += usize::from(descriptor.is_some());
        // No get means that the flow failed here while the frame was on its way.
        let position = self.requested.iter().position(|get| get.key == key);
        match (control, position) {
            (Control::Arena, _) => self.map_arena(core, descriptor.flatten())?,
            (Control::Forget { allocation }, _) => {
                let forget = |peer| core.copier().forget_allocation(peer, allocation);
                self.instance_id.into_iter().for_each(forget);
            }
            (Control::Chunk { slot, len }, _) => self.copy_chunk(core, position, slot, len)?,
            (Control::Iov { export, invalidations, .. }, Some(position)) => {
                self.requested[position].invalidations.get_or_insert(invalidations);
                self.copy_iov(core, peer, position, &export, descriptor.flatten())?;
            }
            (Control::Skipped { len }, Some(position)) => {
                self.requested[position].cover(len)?;
                self.requested[position].fall_back(Next::Cts);
            }
            _ => {}
        }
        Ok(())
    }

    #[cold]
    fn map_arena(&mut self, core: &mut Core, file: Option<Fd>) -> Result<(), Cause> {
        if self.arena.is_some() || self.lacks_arena {
            return Err(Cause::Protocol);
        }
        let file = file.ok_or_else(|| io::Error::other("out of descriptors"));
        let mapped = file.and_then(|file| {
            check_sealed(&file, SLOTS * SLOT)?;
            Mapping::shared(&file, SLOTS * SLOT)
        });
        match mapped {
            Ok(memory) => self.arena = Some(Arena::new(memory)),
            Err(error) => {
                self.lacks_arena = true;
                core.fell_back("fallback_gpu_ring", format_args!("no shared staging: {error}"));
            }
        }
        Ok(())
    }

    fn copy_chunk(
        &mut self,
        core: &mut Core,
        position: Option<usize>,
        slot: usize,
        len: usize,
    ) -> Result<(), Cause> {
        let is_free = |slots: &u64| self.copies.iter().all(|(busy, _)| busy & slots == 0);
        let slots = slots_of(slot, len).filter(is_free).ok_or(Cause::Protocol)?;
        if let Some(get) = position.map(|position| &mut self.requested[position]) {
            let part = (get.cover(len)?, len);
            if let Some(arena) = &self.arena {
                let place = (arena, slot * SLOT);
                let staged = core.stage_through(get.transfer, Direction::ToDevice, part, place);
                self.copies.push_back((slots, staged));
                return Ok(());
            }
            get.fall_back(Next::Cts);
        }
        self.free_slots |= slots;
        Ok(())
    }

    fn copy_iov(
        &mut self,
        core: &mut Core,
        peer: &Peer,
        position: usize,
        export: &Export,
        descriptor: Option<Fd>,
    ) -> Result<(), Cause> {
        let get = &mut self.requested[position];
        // Another process must not have us read our own memory for it.
        if get.method == Method::Staged || (export.is_own() && !peer.is_same_process) {
            return Err(Cause::Protocol);
        }
        let offset = get.cover(export.size())?;
        let _reading = export
            .is_own()
            .then(|| SAME_PROCESS_READERS.read().unwrap_or_else(PoisonError::into_inner));
        let instance_id = core.address(peer.id).instance_id().map(|instance_id| instance_id.get());
        // A peer that is known by a plain address only gets a name for this connection.
        let name = *self.instance_id.get_or_insert_with(|| instance_id.unwrap_or_else(fresh_name));
        if get.next == Next::Request(Method::Staged) || get.is_invalidated(peer.invalidations) {
            get.fall_back(Next::Request(Method::Staged));
            return Ok(());
        }
        let descriptor = descriptor.as_ref().map(AsFd::as_fd);
        match core.fetch(get.transfer, offset, name, (export, descriptor)) {
            Ok(()) => {}
            Err(Error::NeedsDescriptor) if get.method == Method::Ipc => {
                get.fall_back(Next::Request(Method::IpcWithDescriptors));
            }
            Err(error) => {
                if error == Error::NeedsDescriptor {
                    core.fell_back("fallback_gpu_descriptor", "out of descriptors");
                }
                self.ipc_backoff = if error == Error::Busy { 0 } else { IPC_BACKOFF };
                get.fall_back(Next::Request(Method::Staged));
            }
        }
        Ok(())
    }

    pub fn advance(
        &mut self,
        channel: &mut Channel<impl SegmentPipe>,
        core: &mut Core,
    ) -> Progress {
        let mut worked = self.finish_copied(channel, core);
        while let Some((slots, staged)) =
            self.copies.pop_front_if(|(_, staged)| core.staged(staged).is_some())
        {
            core.unstage(staged);
            self.free_slots |= slots;
        }
        let release = Control::Release { slots: self.free_slots, descriptors: self.descriptors };
        let mut has_tx_pending = (self.free_slots, self.descriptors) != (0, 0);
        if has_tx_pending && release.send(&mut channel.pipe, 0) {
            (self.free_slots, self.descriptors, has_tx_pending, worked) = (0, 0, false, true);
        }
        while self.requested.len() < REQUEST_LIMIT
            && let Some(&Get { key, len, method, .. }) = self.waiting.front()
        {
            if !(Control::Request { len, method }).send(&mut channel.pipe, key) {
                has_tx_pending = true;
                break;
            }
            self.requested.extend(self.waiting.pop_front());
            worked = true;
        }
        let mut progress = Progress::empty();
        progress.set(Progress::WORKED, worked);
        progress.set(Progress::TX_PENDING, has_tx_pending);
        progress
    }

    /// Ends or repeats the oldest gets, as far as all of their copies have completed.
    fn finish_copied(&mut self, channel: &mut Channel<impl SegmentPipe>, core: &mut Core) -> bool {
        let mut worked = false;
        while let Some(mut get) =
            [&mut self.mapped, &mut self.requested].into_iter().find_map(|gets| {
                gets.pop_front_if(|get| {
                    get.covered == get.len && core.landed(get.transfer).is_some()
                })
            })
        {
            if get.is_invalidated(&channel.pipe.segment().theirs.flags().invalidations) {
                get.fall_back(Next::Request(Method::Staged));
            }
            match get.next {
                Next::Request(method) => {
                    self.waiting.push_front(Get::new(get.key, get.transfer, get.len, method));
                }
                next => channel.finish_get(core, get.key, next == Next::Finish),
            }
            worked = true;
        }
        worked
    }

    pub fn close(self, core: &mut Core) {
        self.copies.into_iter().for_each(|(_, staged)| core.unstage(staged));
        self.instance_id.into_iter().for_each(|peer| core.copier().forget_peer(peer));
    }
}

/// Instance ids are random, so a small number is none of them.
fn fresh_name() -> u64 {
    static LAST: AtomicU32 = AtomicU32::new(0);
    LAST.fetch_add(1, Relaxed).into()
}
