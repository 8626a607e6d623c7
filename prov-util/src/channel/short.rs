//! Atomics, and small writes and reads, which need no flow.
//!
//! Each is one frame, which the target applies on arrival. Its replies come in the same order, so
//! they need no key. One reply covers all that succeeded before it.

use weft_fabric::atomic::Atomic;
use weft_fabric::transport::{Busy, Core, SmallAction, SmallRma};
use weft_fabric::{Cause, INJECT_LIMIT, IOV_LIMIT, RmaIov};
use weft_os::RawBytes;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::frame::{Fields, Frame};
use super::pipe::Pipe;
use super::state::{Channel, Short};

/// The longest read that needs no flow.
pub(super) const GET_LIMIT: usize = INJECT_LIMIT;

impl<P: Pipe> Channel<P> {
    /// See [`Transport::start_small`](weft_fabric::transport::Transport::start_small).
    #[inline(always)]
    pub fn start_small(&mut self, SmallRma { action, rma_iov, receipt, .. }: SmallRma) -> bool {
        let short = Short::Small(receipt);
        let sent = match action {
            SmallAction::Write { bytes, data } => self.put(rma_iov, bytes, data, short),
            SmallAction::Read => self.get(&[rma_iov], short),
            SmallAction::Atomic { atomic, operands, data } => {
                self.atomic(atomic, &[rma_iov], operands, data, short)
            }
        };
        sent.is_ok()
    }

    #[inline(always)]
    pub(super) fn put(
        &mut self,
        rma_iov: RmaIov,
        bytes: &[u8],
        data: Option<u64>,
        short: Short,
    ) -> Result<(), Busy> {
        let fields = Fields::Put { address: rma_iov.address.get(), data };
        let sent = self.send_short(fields, [rma_iov.key.as_bytes(), bytes], short);
        sent.map(|()| self.traffic.bytes_sent += bytes.len() as u64)
    }

    /// Reads at most [`GET_LIMIT`] bytes.
    #[inline]
    pub(super) fn get(&mut self, rma_iovs: &[RmaIov], short: Short) -> Result<(), Busy> {
        self.send_short(Fields::Get, [&[], rma_iovs.as_bytes()], short)
    }

    #[inline]
    pub(super) fn atomic(
        &mut self,
        atomic: Atomic,
        rma_iovs: &[RmaIov],
        operands: &[u8],
        data: Option<u64>,
        short: Short,
    ) -> Result<(), Busy> {
        let fields = Fields::Atomic { atomic, rma_iov_count: rma_iovs.len() as u8, data };
        self.send_short(fields, [rma_iovs.as_bytes(), operands], short)
    }

    #[inline(always)]
    fn send_short(&mut self, fields: Fields, parts: [&[u8]; 2], short: Short) -> Result<(), Busy> {
        let frame = Frame::new(fields, parts[0].len() + parts[1].len());
        if !(self.may_start_one_sided() && self.pipe.write(frame, parts)) {
            return Err(Busy);
        }
        self.short.push_back(short);
        self.traffic.operations += 1;
        Ok(())
    }

    pub(super) fn receive_put(
        &mut self,
        core: &mut Core,
        address: u64,
        data: Option<u64>,
        payload: RawBytes,
    ) -> Result<(), Cause> {
        let mut key = U64::ZERO;
        if payload.copy_to_slice(key.as_mut_bytes()) < size_of::<U64>() {
            return Err(Cause::Protocol);
        }
        let bytes = payload.skip(size_of::<U64>());
        let rma_iov = RmaIov::new(address, bytes.len(), key.get());
        self.traffic.bytes_received += bytes.len() as u64;
        let status = core.apply_put(self.peer, rma_iov, data, bytes);
        self.reply_to_short(status.map(|()| &[][..]))
    }

    pub(super) fn receive_get(&mut self, core: &mut Core, payload: &[u8]) -> Result<(), Cause> {
        let rma_iovs = <[RmaIov]>::ref_from_bytes(payload).map_err(|_| Cause::Protocol)?;
        let len = RmaIov::total(rma_iovs).filter(|&len| len <= GET_LIMIT);
        let len = len.filter(|_| rma_iovs.len() <= IOV_LIMIT).ok_or(Cause::Protocol)?;
        let replied = core.apply_get(self.peer, rma_iovs, |bytes| {
            self.traffic.bytes_sent += len as u64;
            self.reply_to_short(Ok(bytes))
        });
        replied.unwrap_or_else(|cause| self.reply_to_short(Err(cause)))
    }

    pub(super) fn receive_atomic(
        &mut self,
        core: &mut Core,
        atomic: Atomic,
        rma_iov_count: u8,
        data: Option<u64>,
        payload: &[u8],
    ) -> Result<(), Cause> {
        let parsed = <[RmaIov]>::ref_from_prefix_with_elems(payload, rma_iov_count.into()).ok();
        let (rma_iovs, operands) =
            parsed.filter(|(rma_iovs, _)| rma_iovs.len() <= IOV_LIMIT).ok_or(Cause::Protocol)?;
        match core.apply_atomic(self.peer, atomic, rma_iovs, operands, data) {
            Ok(old) => self.reply_to_short(Ok(if atomic.fetches() { &old } else { &[] })),
            Err(cause) => self.reply_to_short(Err(cause)),
        }
    }

    /// Replies at once with bytes or a failure. A success without bytes is only counted.
    #[inline]
    fn reply_to_short(&mut self, result: Result<&[u8], Cause>) -> Result<(), Cause> {
        self.applied += u64::from(result.is_ok());
        if let Ok([]) = result {
            return Ok(());
        }
        self.check_one_sided()?;
        let count = std::mem::take(&mut self.applied);
        let fields = Fields::Applied { count, next: result.map(drop) };
        self.reply(fields, result.unwrap_or_default(), true);
        Ok(())
    }

    /// Reports the successes that no reply has covered yet.
    #[inline]
    pub fn acknowledge(&mut self) {
        let frame = || Frame::new(Fields::Applied { count: self.applied, next: Ok(()) }, 0);
        if self.applied > 0 && self.deferred.is_empty() && self.pipe.write(frame(), [&[], &[]]) {
            self.applied = 0;
        }
    }

    pub(super) fn receive_applied(
        &mut self,
        core: &mut Core,
        count: u64,
        next: Result<(), Cause>,
        payload: RawBytes,
    ) -> Result<(), Cause> {
        for later in (0..count).rev() {
            let bytes = if later == 0 { payload } else { RawBytes::default() };
            let short = self.short.pop_front_if(|short| short.reply_len() == bytes.len());
            self.complete_short(core, short.ok_or(Cause::Protocol)?, Ok(bytes));
        }
        if let Err(cause) = next {
            let short = self.short.pop_front().ok_or(Cause::Protocol)?;
            self.complete_short(core, short, Err(cause));
        }
        Ok(())
    }

    pub(super) fn fail_short(&mut self, core: &mut Core, cause: Cause) {
        while let Some(short) = self.short.pop_front() {
            self.complete_short(core, short, Err(cause));
        }
    }

    #[inline]
    fn complete_short(&mut self, core: &mut Core, short: Short, result: Result<RawBytes, Cause>) {
        let bytes = result.unwrap_or_default();
        self.traffic.bytes_received += bytes.len() as u64;
        match short {
            Short::Small(receipt) => core.complete_small(self.peer, receipt, result),
            Short::Transfer { transfer, .. } => {
                core.store(transfer, 0, bytes);
                core.finish(transfer, result.map(drop));
            }
        }
    }
}
