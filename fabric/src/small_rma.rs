//! Reads, writes and atomics on a few host bytes in one range, which need no transfer.

use crate::atomic::Atomic;
use crate::{Action, Buffer, CompletionFlags, INJECT_LIMIT, OpFlags, Operation, RmaIov};

/// One such operation, whose lengths agree.
#[non_exhaustive]
pub struct SmallRma<'a> {
    /// What it does.
    pub action: SmallAction<'a>,
    /// Where. It has at most [`INJECT_LIMIT`] bytes.
    pub rma_iov: RmaIov,
    /// What to hand to [`complete_small`](crate::transport::Core::complete_small).
    pub receipt: RmaReceipt,
}

/// Like [`Action`], with the bytes at hand.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "`Action` describes each")]
pub enum SmallAction<'a> {
    Write { bytes: &'a [u8], data: Option<u64> },
    Read,
    Atomic { atomic: Atomic, operands: &'a [u8], data: Option<u64> },
}

/// All that is kept of a [`SmallRma`] until its reply.
pub struct RmaReceipt {
    pub(crate) context: usize,
    pub(crate) flags: OpFlags,
    pub(crate) kind: CompletionFlags,
    /// Where the reply's bytes go.
    pub(crate) result: Buffer,
}

impl<'a> SmallRma<'a> {
    /// `None` if it is too long, if `result` is not one run of host memory, or if the lengths
    /// differ. The result is empty unless something is fetched.
    #[inline(always)]
    pub fn new(
        action: SmallAction<'a>,
        rma_iov: RmaIov,
        result: Buffer,
        context: usize,
        flags: OpFlags,
    ) -> Option<Self> {
        let len = Some(rma_iov.len.get() as usize).filter(|&len| len <= INJECT_LIMIT)?;
        let (kind, is_consistent) = match action {
            SmallAction::Write { bytes, .. } => {
                (CompletionFlags::RMA | CompletionFlags::WRITE, bytes.len() == len)
            }
            SmallAction::Read => (CompletionFlags::RMA | CompletionFlags::READ, true),
            SmallAction::Atomic { atomic, operands, .. } => (
                CompletionFlags::of_atomic(atomic.fetches()),
                atomic.target_len(&[rma_iov], operands.len()).is_some(),
            ),
        };
        let fetched = if kind.contains(CompletionFlags::READ) { len } else { 0 };
        if !is_consistent || result.len() != fetched || !result.can_copy_in(fetched) {
            return None;
        }
        Some(Self { action, rma_iov, receipt: RmaReceipt { context, flags, kind, result } })
    }

    #[inline]
    pub(crate) fn of(
        Operation { action, buffer, context, flags, .. }: &'a Operation,
    ) -> Option<Self> {
        let whole = || buffer.can_copy_in(0).then(|| buffer.part(0, buffer.len()));
        let (rma_iovs, action, result) = match *action {
            Action::Send { .. } => return None,
            Action::Write { ref rma_iovs, data } => (
                rma_iovs,
                SmallAction::Write { bytes: buffer.as_bytes()?, data },
                Buffer::default(),
            ),
            Action::Read { ref rma_iovs } => (rma_iovs, SmallAction::Read, whole()?),
            Action::Atomic { ref rma_iovs, atomic, ref operands, data } => {
                (rma_iovs, SmallAction::Atomic { atomic, operands, data }, whole()?)
            }
        };
        let &[rma_iov] = &rma_iovs[..] else { return None };
        Self::new(action, rma_iov, result, *context, *flags)
    }
}

impl RmaReceipt {
    /// How many bytes the reply must bring.
    #[inline]
    pub fn reply_len(&self) -> usize {
        self.result.len()
    }
}
