//! The end that has the bytes: it stages or exports them as it is asked, in order.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags};
use weft_fabric::Cause;
use weft_fabric::hmem::{self, Direction, Export};
use weft_fabric::transport::{Arena, Core, Progress, Staged, TransferId};
use weft_os::Mapping;
use weft_prov_util::channel::{Channel, RemoteDescriptor};

use super::arena::{SLOT, SLOTS, slots_of};
use super::control::{Control, Method};
use super::descriptors;
use super::offer::Offer;
use super::pipe::SegmentPipe;
use super::shared::SharedAllocations;
use crate::segment::sealed_file;

/// Each chunk costs the GPU several microseconds beyond its bytes, which shorter ones do not repay.
const CHUNK: usize = 512 << 10;

#[derive(Default)]
pub struct Source {
    requests: VecDeque<Request>,
    /// Control messages in the order in which they must leave.
    outgoing: VecDeque<Outgoing>,
    arena: Option<Arc<Arena>>,
    /// A bit for each slot that is being filled or that the sink has.
    used_slots: u64,
    /// A bit for each slot that the sink has.
    lent_slots: u64,
    descriptors_in_flight: usize,
    shared: SharedAllocations,
}

/// What the sink has asked for.
struct Request {
    key: u64,
    len: usize,
    issued: usize,
    method: Method,
    /// What is exported and not yet issued, last first, and the count of invalidations back then.
    exported: (Vec<Export>, u32),
}

struct Outgoing {
    key: u64,
    control: Control,
    /// The copy that it waits for.
    staged: Option<Staged>,
}

impl Source {
    pub fn has_work(&self) -> bool {
        !self.requests.is_empty() || !self.outgoing.is_empty()
    }

    /// Adds the extents of a transfer's buffer to its offer, if the sink may have them all mapped.
    pub fn add_extents(
        &mut self,
        core: &mut Core,
        transfer: TransferId,
        offer: &mut RemoteDescriptor,
    ) {
        if !self.shared.is_empty()
            && self.shared.describe(core, transfer, |extent| Offer::append(offer, extent)).is_none()
        {
            Offer::clear_extents(offer);
        }
    }

    pub fn on_request(&mut self, key: u64, len: usize, method: Method) -> Result<(), Cause> {
        if self.requests.iter().any(|request| request.key == key) {
            return Err(Cause::Protocol);
        }
        self.requests.push_back(Request {
            key,
            len,
            issued: 0,
            method,
            exported: Default::default(),
        });
        Ok(())
    }

    pub fn on_release(&mut self, slots: u64, descriptors: usize) -> Result<(), Cause> {
        if slots & !self.lent_slots != 0 || descriptors > self.descriptors_in_flight {
            return Err(Cause::Protocol);
        }
        self.lent_slots &= !slots;
        self.used_slots &= !slots;
        self.descriptors_in_flight -= descriptors;
        Ok(())
    }

    pub fn advance(
        &mut self,
        channel: &mut Channel<impl SegmentPipe>,
        core: &mut Core,
    ) -> Progress {
        let mut progress = Progress::empty();
        // Telling the sink comes first, so that its copy overlaps our next.
        while self.send_next(channel, core) || self.issue_next(channel, core) {
            progress = Progress::WORKED;
        }
        let waits_for_room = self.outgoing.front().is_some_and(|next| next.staged.is_none());
        progress.set(Progress::TX_PENDING, waits_for_room);
        progress
    }

    /// False if the oldest control message cannot leave yet.
    fn send_next(&mut self, channel: &mut Channel<impl SegmentPipe>, core: &mut Core) -> bool {
        let Some(next) = self.outgoing.front_mut() else { return false };
        if let Some(staged) = &next.staged {
            let Some(failed) = core.staged(staged).map(|bytes| bytes.is_err()) else {
                return false;
            };
            next.staged.take().into_iter().for_each(|staged| core.unstage(staged));
            if let (true, Control::Chunk { slot, len }) = (failed, &next.control) {
                self.used_slots &= !slots_of(*slot, *len).unwrap_or(0);
                next.control = Control::Skipped { len: *len };
            }
        }
        if !next.control.send(&mut channel.pipe, next.key) {
            return false;
        }
        if let Control::Chunk { slot, len } = next.control {
            self.lent_slots |= slots_of(slot, len).unwrap_or(0);
        }
        self.outgoing.pop_front();
        true
    }

    /// Prepares the next control message of the oldest request. False if that must wait for the sink.
    fn issue_next(&mut self, channel: &Channel<impl SegmentPipe>, core: &mut Core) -> bool {
        // The bound is for a sink that asks and never reads.
        let has_room = self.outgoing.len() < 2 * SLOTS;
        let Some(mut request) = self.requests.pop_front_if(|_| has_room) else { return false };
        let Some(transfer) = channel.exposed(request.key).filter(|_| request.issued < request.len)
        else {
            return true;
        };
        let issued = match self.export(&mut request, transfer, &channel.pipe, core) {
            Some(issued) => issued,
            None => self.stage(&mut request, transfer, &channel.pipe, core),
        };
        if request.issued < request.len {
            self.requests.push_front(request);
        }
        issued
    }

    /// Issues one allocation's worth. `None` if the rest of the request is to be staged.
    fn export(
        &mut self,
        request: &mut Request,
        transfer: TransferId,
        tx: &impl SegmentPipe,
        core: &mut Core,
    ) -> Option<bool> {
        let method = std::mem::replace(&mut request.method, Method::Staged);
        (method != Method::Staged).then_some(())?;
        let iov = core.buffer(transfer).iov_at(request.issued)?;
        let memory = iov.device?;
        if request.exported.0.is_empty() {
            let peer = if tx.is_same_process() { hmem::process_token() } else { 0 };
            let len = iov.len.min(request.len - request.issued);
            let mut exports = core.copier().export(&memory, iov.address, len, peer).ok()?;
            exports.reverse();
            request.exported = (exports, tx.segment().ours.flags().invalidations.count());
        }
        let export = request.exported.0.last()?;
        let is_known = method == Method::Ipc && self.shared.contains(export.allocation());
        let has_descriptor = export.has_descriptor() && !is_known;
        if has_descriptor {
            if self.descriptors_in_flight == descriptors::WINDOW {
                request.method = method;
                return Some(false);
            }
            let sent = descriptors::send(tx.socket(), core.copier().descriptor(export).ok()?);
            sent.map_err(|errno| core.fell_back("fallback_gpu_descriptor", errno)).ok()?;
            self.descriptors_in_flight += 1;
        }
        let (export, invalidations) = (request.exported.0.pop()?, request.exported.1);
        self.shared.insert(export.allocation(), &memory);
        (request.method, request.issued) = (method, request.issued + export.size());
        self.queue(request.key, Control::Iov { export, has_descriptor, invalidations }, None);
        Some(true)
    }

    /// Issues one chunk.
    fn stage(
        &mut self,
        request: &mut Request,
        transfer: TransferId,
        tx: &impl SegmentPipe,
        core: &mut Core,
    ) -> bool {
        let left = request.len - request.issued;
        let Some(arena) = &self.arena else {
            if self.descriptors_in_flight == descriptors::WINDOW {
                return false;
            }
            if let Err(error) = self.open_arena(tx) {
                core.fell_back("fallback_gpu_ring", format_args!("no shared staging: {error}"));
                request.issued = request.len;
                self.queue(request.key, Control::Skipped { len: left }, None);
            }
            return true;
        };
        let len = left.min(CHUNK);
        let mut places = (0..SLOTS).filter_map(|slot| Some((slot, slots_of(slot, len)?)));
        let Some((slot, slots)) = places.find(|(_, slots)| slots & self.used_slots == 0) else {
            return false;
        };
        let place = (arena, slot * SLOT);
        let staged =
            core.stage_through(transfer, Direction::FromDevice, (request.issued, len), place);
        self.used_slots |= slots;
        request.issued += len;
        self.queue(request.key, Control::Chunk { slot, len }, Some(staged));
        true
    }

    #[cold]
    fn open_arena(&mut self, tx: &impl SegmentPipe) -> io::Result<()> {
        let file = sealed_file(SLOTS * SLOT)?;
        // Pages are reserved now, when their lack is still an error and not a SIGBUS.
        fs::fallocate(&file, FallocateFlags::empty(), 0, (SLOTS * SLOT) as u64)?;
        let memory = Mapping::shared(&file, SLOTS * SLOT)?;
        descriptors::send(tx.socket(), file)?;
        self.descriptors_in_flight += 1;
        self.arena = Some(Arena::new(memory));
        self.queue(0, Control::Arena, None);
        Ok(())
    }

    fn queue(&mut self, key: u64, control: Control, staged: Option<Staged>) {
        self.outgoing.push_back(Outgoing { key, control, staged });
    }

    /// Has the sink forget what is no longer in use. True while any allocation stays shared.
    pub fn invalidate_unused(&mut self, core: &Core) -> bool {
        let forget =
            |allocation| Outgoing { key: 0, control: Control::Forget { allocation }, staged: None };
        self.outgoing.extend(self.shared.remove_unused(core).map(forget));
        !self.shared.is_empty()
    }

    pub fn close(self, core: &mut Core) {
        let copies = self.outgoing.into_iter().filter_map(|outgoing| outgoing.staged);
        copies.for_each(|staged| core.unstage(staged));
    }
}
