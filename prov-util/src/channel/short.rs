//! Small writes, which need no flow: one frame each, applied on arrival, acknowledged in bulk.

use weft_fabric::transport::{Core, Put};
use weft_fabric::{Cause, RmaIov};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::frame::{Fields, Frame};
use super::pipe::Pipe;
use super::state::{Channel, ONE_SIDED_LIMIT};

impl<P: Pipe> Channel<P> {
    /// See [`Transport::put`](weft_fabric::transport::Transport::put).
    #[inline]
    pub fn put(&mut self, put: &Put) -> bool {
        let fields = Fields::Put { address: put.address, data: put.data };
        let frame = Frame::new(fields, size_of::<U64>() + put.bytes.len());
        let sent = self.puts.len() < ONE_SIDED_LIMIT
            && self.pipe.write(frame, [U64::new(put.key).as_bytes(), put.bytes]);
        if sent {
            self.puts.push_back(put.receipt);
            self.traffic.bytes_sent += put.bytes.len() as u64;
            self.traffic.operations += 1;
        }
        sent
    }

    pub(super) fn receive_put(
        &mut self,
        core: &mut Core,
        address: u64,
        data: Option<u64>,
        payload: &[u8],
    ) -> Result<(), Cause> {
        let (key, bytes) = U64::read_from_prefix(payload).map_err(|_| Cause::Protocol)?;
        let rma_iov = RmaIov::new(address, bytes.len(), key.get());
        self.traffic.bytes_received += bytes.len() as u64;
        match core.apply_put(self.peer, rma_iov, data, bytes) {
            Ok(()) => (self.applied, self.busy) = (self.applied + 1, true),
            next => {
                self.check_one_sided()?;
                let count = std::mem::take(&mut self.applied);
                self.reply(Fields::Applied { count, next }, &[], true);
            }
        }
        Ok(())
    }

    pub(super) fn send_applied(&mut self) {
        let frame = Frame::new(Fields::Applied { count: self.applied, next: Ok(()) }, 0);
        if self.applied > 0 && self.deferred.is_empty() && self.pipe.write(frame, [&[], &[]]) {
            self.applied = 0;
        }
    }

    pub(super) fn receive_applied(
        &mut self,
        core: &mut Core,
        count: u64,
        next: Result<(), Cause>,
    ) -> Result<(), Cause> {
        for status in (0..count).map(|_| Ok(())).chain(next.err().map(Err)) {
            core.complete_put(self.peer, self.puts.pop_front().ok_or(Cause::Protocol)?, status);
        }
        Ok(())
    }

    pub(super) fn fail_short(&mut self, core: &mut Core, cause: Cause) {
        self.puts.drain(..).for_each(|receipt| core.complete_put(self.peer, receipt, Err(cause)));
    }
}
