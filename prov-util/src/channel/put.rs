//! Small writes, which need no flow: one frame each, applied on arrival, acknowledged in bulk.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::{Channel, Frame, Kind, ONE_SIDED_LIMIT, Pipe};
use weft_fabric::transport::{Core, Put};
use weft_fabric::{Cause, Header, RmaIov};

impl<P: Pipe> Channel<P> {
    /// See [`Transport::put`](weft_fabric::transport::Transport::put).
    #[inline]
    pub fn put(&mut self, put: &Put) -> bool {
        let header = Header { tag: Some(put.address), data: put.data };
        let frame = Frame::with_header(Kind::Put, header, size_of::<U64>() + put.bytes.len());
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
        frame: Frame,
        payload: &[u8],
    ) -> Result<(), Cause> {
        let (key, bytes) = U64::read_from_prefix(payload).map_err(|_| Cause::Protocol)?;
        let rma_iov = RmaIov::new(frame.words[0], bytes.len(), key.get());
        self.traffic.bytes_received += bytes.len() as u64;
        match core.apply_put(self.peer, rma_iov, frame.header().data, bytes) {
            Ok(()) => (self.puts_applied, self.busy) = (self.puts_applied + 1, true),
            Err(_) if self.one_sided[1] > 2 * ONE_SIDED_LIMIT => return Err(Cause::Protocol),
            failure => {
                let applied = std::mem::take(&mut self.puts_applied);
                self.reply(Frame::applied(applied, failure), &[], true);
            }
        }
        Ok(())
    }

    pub(super) fn acknowledge_puts(&mut self) {
        if self.puts_applied > 0
            && self.deferred.is_empty()
            && self.pipe.write(Frame::applied(self.puts_applied, Ok(())), [&[], &[]])
        {
            self.puts_applied = 0;
        }
    }

    pub(super) fn receive_applied(&mut self, core: &mut Core, frame: Frame) -> Result<(), Cause> {
        let successes = (0..frame.words[0]).map(|_| Ok(()));
        for outcome in successes.chain(frame.outcome().err().map(Err)) {
            core.complete_put(self.peer, self.puts.pop_front().ok_or(Cause::Protocol)?, outcome);
        }
        Ok(())
    }
}
