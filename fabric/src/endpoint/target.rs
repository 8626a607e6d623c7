//! The target's side of RMA and atomics.

use smallvec::SmallVec;
use weft_hmem::Direction;
use weft_os::RawBytes;

use super::transfer::{Role, device_failure};
use super::{Core, Endpoint, PeerId, TransferId};
use crate::atomic::{self, Atomic, Op};
use crate::domain::Resources;
use crate::transport::Origin;
use crate::{
    Access, Buffer, Cause, Completion, CompletionFlags, Event, IOV_LIMIT, OpFlags, RmaIov,
};

/// A peer's access to regions, as it is reported once over.
pub(super) struct AccessRecord {
    keys: SmallVec<[u64; IOV_LIMIT]>,
    flags: CompletionFlags,
    data: Option<u64>,
}

/// A read or write that is still going on.
pub(super) struct RmaTarget {
    pub record: AccessRecord,
    origin: Origin,
}

impl AccessRecord {
    #[inline]
    fn new(kind: CompletionFlags, rma_iovs: &[RmaIov], writes: bool, data: Option<u64>) -> Self {
        let side =
            if writes { CompletionFlags::REMOTE_WRITE } else { CompletionFlags::REMOTE_READ };
        let mut keys = SmallVec::new();
        for key in rma_iovs.iter().map(|rma_iov| rma_iov.key.get()) {
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        Self { keys, flags: kind | side | CompletionFlags::of_data(data), data }
    }
}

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
        let buffer = self.domain.regions.resolve(rma_iovs, access)?;
        let record =
            AccessRecord::new(CompletionFlags::RMA, rma_iovs, access == Access::WRITE, data);
        Ok(self.open_transfer(peer, buffer, Role::Target(RmaTarget { record, origin })))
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
        let target = self.domain.regions.resolve(&[rma_iov], Access::WRITE)?;
        if target.can_copy_in(bytes.len()) {
            target.copy_in(bytes);
        } else {
            let copier = &mut self.endpoint.staging.copier;
            target
                .copy_now(copier, Direction::ToDevice, 0, &mut bytes.to_smallvec::<64>())
                .map_err(device_failure)?;
        }
        self.report_access(
            peer,
            &target,
            &AccessRecord::new(CompletionFlags::RMA, &[rma_iov], true, data),
        );
        Ok(())
    }

    /// Carries out a peer's atomic, if it is allowed, and returns the old values.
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
        let target = self.domain.regions.resolve(rma_iovs, access)?;
        let mut old = smallvec::smallvec![0; len];
        let copier = &mut self.endpoint.staging.copier;
        atomic::apply(atomic, &target, operands, &mut old, copier).map_err(device_failure)?;
        let writes = access.contains(Access::WRITE);
        self.report_access(
            peer,
            &target,
            &AccessRecord::new(CompletionFlags::ATOMIC, rma_iovs, writes, data),
        );
        Ok(old)
    }

    #[inline]
    pub(super) fn report_access(&mut self, peer: PeerId, memory: &Buffer, record: &AccessRecord) {
        let event = Event::of(record.flags);
        for &key in record.keys.iter().filter(|_| event == Event::RemoteWrite) {
            if let Some(counter) = self.domain.regions.get_mut(key).and_then(|r| r.counter) {
                self.domain.counters[counter.index()].add_success();
            }
        }
        let completion = Completion {
            len: memory.len(),
            buffer: memory.address(),
            data: record.data.unwrap_or(0),
            source: self.endpoint.peers[peer].source,
            ..Completion::new(0, record.flags)
        };
        let options = if record.data.is_some() { OpFlags::REPORT } else { OpFlags::empty() };
        self.succeed(completion, event, options);
    }
}

impl Endpoint {
    /// Ends every access to the region with `key`.
    pub fn revoke(&mut self, domain: &mut Resources, key: u64) {
        let (mut core, transport) = self.split(domain);
        let targets =
            core.endpoint.transfers.iter().filter_map(|(_, transfer)| match &transfer.role {
                Role::Target(open_rma_target) if open_rma_target.record.keys.contains(&key) => {
                    Some((!transfer.finished).then_some(open_rma_target.origin))
                }
                _ => None,
            });
        let targets: Vec<_> = targets.collect();
        for &origin in targets.iter().flatten() {
            transport.revoke(&mut core, origin);
        }
        if !targets.is_empty() {
            core.drain_copies();
            self.notify();
        }
    }
}
