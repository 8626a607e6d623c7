//! The target's side of RMA and atomics.

use smallvec::SmallVec;
use weft_hmem::Direction;
use weft_os::RawBytes;

use super::Core;
use super::transfer::device_failure;
use crate::atomic::{self, Atomic, Op};
use crate::context::transfer::{AccessRecord, RmaTarget, Role, Transfer};
use crate::link::{Origin, PeerId, TransferId};
use crate::region::Region;
use crate::{Access, Cause, Completion, CompletionFlags, Event, OpFlags, RmaIov};

impl Core<'_> {
    /// Opens the memory behind a peer's `rma_iovs` for its read or its write, if it is allowed.
    pub fn open_rma_target(
        &mut self,
        peer: PeerId,
        origin: Origin,
        rma_iovs: &[RmaIov],
        access: Access,
        data: Option<u64>,
    ) -> Result<TransferId, Cause> {
        let buffer = self.endpoint.regions.resolve(rma_iovs, access)?;
        let record =
            AccessRecord::new(CompletionFlags::RMA, rma_iovs, access == Access::WRITE, data);
        let target = RmaTarget { record, origin, merged: Box::default() };
        Ok(self.open_transfer(peer, buffer, Role::Target(target)))
    }

    /// Gives back the single-use regions of an access that has touched nothing, and will start over.
    pub fn restore_single_use(&mut self, id: TransferId) {
        if let Role::Target(target) = &self.endpoint.transfers[id.index()].role {
            target.record.keys.iter().for_each(|&key| self.endpoint.regions.restore(key));
        }
    }

    /// Carries out a peer's small read, if it is allowed, by handing the bytes to `reply`.
    #[inline]
    pub fn apply_get<R>(
        &mut self,
        peer: PeerId,
        rma_iovs: &[RmaIov],
        reply: impl FnOnce(&[u8]) -> R,
    ) -> Result<R, Cause> {
        let target = self.endpoint.regions.resolve(rma_iovs, Access::READ)?;
        let replied = match target.as_bytes() {
            Some(bytes) => reply(bytes),
            None => {
                let (copier, mut bytes) =
                    (&mut self.endpoint.staging.copier, vec![0; target.len()]);
                target
                    .copy_now(copier, Direction::FromDevice, 0, &mut bytes)
                    .map_err(device_failure)?;
                reply(&bytes)
            }
        };
        if self.may_report(None) {
            self.report_access(
                peer,
                (target.address(), target.len()),
                &AccessRecord::new(CompletionFlags::RMA, rma_iovs, false, None),
            );
        }
        Ok(replied)
    }

    /// Carries out a peer's small write, if it is allowed.
    #[inline]
    pub fn apply_put(
        &mut self,
        peer: PeerId,
        rma_iov: RmaIov,
        data: Option<u64>,
        bytes: RawBytes,
    ) -> Result<(), Cause> {
        let target = self.endpoint.regions.resolve(&[rma_iov], Access::WRITE)?;
        if target.can_copy_in(bytes.len()) {
            target.copy_in(bytes);
        } else {
            let copier = &mut self.endpoint.staging.copier;
            target
                .copy_now(copier, Direction::ToDevice, 0, &mut bytes.to_smallvec::<64>())
                .map_err(device_failure)?;
        }
        if self.may_report(data) {
            self.report_access(
                peer,
                (target.address(), target.len()),
                &AccessRecord::new(CompletionFlags::RMA, &[rma_iov], true, data),
            );
        }
        Ok(())
    }

    /// Carries out a peer's atomic, if it is allowed, and returns the old values.
    #[inline]
    pub fn apply_atomic(
        &mut self,
        peer: PeerId,
        atomic: Atomic,
        rma_iovs: &[RmaIov],
        operands: &[u8],
        data: Option<u64>,
    ) -> Result<SmallVec<[u8; 32]>, Cause> {
        let len = atomic.target_len(rma_iovs, operands.len()).ok_or(Cause::Protocol)?;
        let mut access = Access::empty();
        access.set(Access::READ, atomic.fetches());
        access.set(Access::WRITE, atomic.op() != Op::Read);
        let target = self.endpoint.regions.resolve(rma_iovs, access)?;
        let mut old = match len {
            ..=32 => SmallVec::from_buf_and_len([0; 32], len),
            _ => smallvec::smallvec![0; len],
        };
        let copier = &mut self.endpoint.staging.copier;
        atomic::apply(atomic, &target, operands, &mut old, copier).map_err(device_failure)?;
        if self.may_report(data) {
            let writes = access.contains(Access::WRITE);
            let event = if atomic.fetches() { Event::RemoteRead } else { Event::RemoteWrite };
            let record = AccessRecord::new(CompletionFlags::ATOMIC, rma_iovs, writes, data);
            self.report_access(
                peer,
                (target.address(), target.len()),
                &AccessRecord { event, ..record },
            );
        }
        Ok(old)
    }

    /// False if an access is sure to show on no queue and no counter.
    #[inline(always)]
    pub(super) fn may_report(&self, data: Option<u64>) -> bool {
        data.is_some() || !self.reports.counters.is_empty()
    }

    /// Reports an access to `len` bytes at `address`.
    #[inline]
    pub(crate) fn report_access(
        &mut self,
        peer: PeerId,
        (address, len): (usize, usize),
        record: &AccessRecord,
    ) {
        let writes = record.flags.contains(CompletionFlags::REMOTE_WRITE);
        for &key in record.keys.iter().filter(|_| writes) {
            if let Some(Region { counter: Some(counter), .. }) = self.endpoint.regions.get_mut(key)
                && let Some(counter) = self.reports.counters.get_mut(counter)
            {
                counter.add_success();
            }
        }
        let completion = Completion {
            len,
            buffer: address,
            data: record.data.unwrap_or(0),
            source: self.endpoint.peers.source(peer),
            ..Completion::new(0, record.flags)
        };
        if record.data.is_some() && self.is_reported_stranger(peer) {
            return self.fail(completion, Cause::UnknownSource, Some(peer));
        }
        let flags = if record.data.is_some() { OpFlags::REPORT } else { OpFlags::empty() };
        self.succeed(completion, record.event, flags);
    }

    /// The reads and writes of the region with `key` that are not complete, each with its origin
    /// if its transport still has it.
    pub(crate) fn accesses_to(&self, key: u64) -> Vec<Option<Origin>> {
        let access = |(_, transfer): (usize, &Transfer)| match &transfer.role {
            Role::Target(target) if target.record.keys.contains(&key) => {
                Some((!transfer.finished).then_some(target.origin))
            }
            _ => None,
        };
        self.endpoint.transfers.iter().filter_map(access).collect()
    }
}
