//! The target's side of RMA and atomics.

use smallvec::SmallVec;
use weft_hmem::Direction;

use super::transfer::{Role, device_failure};
use super::{Core, Endpoint, PeerId, TransferId};
use crate::atomic::{self, Atomic, Op};
use crate::domain::Resources;
use crate::transport::Origin;
use crate::{Access, Buffer, Cause, Completion, CompletionFlags, Event, IOV_LIMIT, Options, Span};

/// A peer's access to regions, as it is reported once over.
pub(super) struct Visit {
    keys: SmallVec<[u64; IOV_LIMIT]>,
    flags: CompletionFlags,
    data: Option<u64>,
}

/// A read or write that is still going on.
pub(super) struct Lease {
    pub visit: Visit,
    origin: Origin,
}

impl Visit {
    #[inline]
    fn new(kind: CompletionFlags, spans: &[Span], writes: bool, data: Option<u64>) -> Self {
        let side =
            if writes { CompletionFlags::REMOTE_WRITE } else { CompletionFlags::REMOTE_READ };
        let mut keys = SmallVec::new();
        for key in spans.iter().map(|span| span.key.get()) {
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        Self { keys, flags: kind | side | CompletionFlags::of_data(data), data }
    }
}

impl Core<'_> {
    /// Opens the memory behind a peer's `spans` for its read or its write, if it is allowed.
    pub fn lease(
        &mut self,
        peer: PeerId,
        origin: Origin,
        spans: &[Span],
        access: Access,
        data: Option<u64>,
    ) -> Result<TransferId, Cause> {
        let buffer = self.domain.regions.resolve(spans, access)?;
        let visit = Visit::new(CompletionFlags::RMA, spans, access == Access::WRITE, data);
        Ok(self.open_transfer(peer, buffer, Role::Target(Lease { visit, origin })))
    }

    /// Carries out a peer's small write, if it is allowed.
    #[inline]
    pub fn apply_put(
        &mut self,
        peer: PeerId,
        span: Span,
        data: Option<u64>,
        bytes: &[u8],
    ) -> Result<(), Cause> {
        let target = self.domain.regions.resolve(&[span], Access::WRITE)?;
        if target.takes_at_once(bytes.len()) {
            target.fill_at_once(bytes);
        } else {
            let copier = &mut self.endpoint.staging.copier;
            target
                .copy_now(copier, Direction::ToDevice, 0, &mut bytes.to_vec())
                .map_err(device_failure)?;
        }
        self.report_access(peer, &target, &Visit::new(CompletionFlags::RMA, &[span], true, data));
        Ok(())
    }

    /// Carries out a peer's atomic, if it is allowed, and returns the old values.
    pub fn apply_atomic(
        &mut self,
        peer: PeerId,
        atomic: Atomic,
        spans: &[Span],
        operands: &[u8],
        data: Option<u64>,
    ) -> Result<SmallVec<[u8; 32]>, Cause> {
        let len = atomic.target_len(spans, operands.len()).ok_or(Cause::Protocol)?;
        let mut access = Access::empty();
        access.set(Access::READ, atomic.fetches());
        access.set(Access::WRITE, atomic.op() != Op::Read);
        let target = self.domain.regions.resolve(spans, access)?;
        let mut old = smallvec::smallvec![0; len];
        let copier = &mut self.endpoint.staging.copier;
        atomic::apply(atomic, &target, operands, &mut old, copier).map_err(device_failure)?;
        let writes = access.contains(Access::WRITE);
        self.report_access(
            peer,
            &target,
            &Visit::new(CompletionFlags::ATOMIC, spans, writes, data),
        );
        Ok(old)
    }

    #[inline]
    pub(super) fn report_access(&mut self, peer: PeerId, memory: &Buffer, visit: &Visit) {
        let event = Event::of(visit.flags);
        for &key in visit.keys.iter().filter(|_| event == Event::RemoteWrite) {
            if let Some(counter) = self.domain.regions.get_mut(key).and_then(|r| r.counter) {
                self.domain.counters[counter.index()].add_success();
            }
        }
        let completion = Completion {
            len: memory.len(),
            buffer: memory.address(),
            data: visit.data.unwrap_or(0),
            source: self.endpoint.peers[peer].source,
            ..Completion::new(0, visit.flags)
        };
        let options = if visit.data.is_some() { Options::REPORT } else { Options::empty() };
        self.succeed(completion, event, options);
    }
}

impl Endpoint {
    /// Ends every access to the region with `key`.
    pub fn revoke(&mut self, domain: &mut Resources, key: u64) {
        let (mut core, transport) = self.split(domain);
        let leases =
            core.endpoint.transfers.iter().filter_map(|(_, transfer)| match &transfer.role {
                Role::Target(lease) if lease.visit.keys.contains(&key) => {
                    Some((!transfer.finished).then_some(lease.origin))
                }
                _ => None,
            });
        let leases: Vec<_> = leases.collect();
        for &origin in leases.iter().flatten() {
            transport.revoke(&mut core, origin);
        }
        if !leases.is_empty() {
            core.drain_copies();
            self.stir();
        }
    }
}
