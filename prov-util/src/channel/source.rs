//! The end of a flow that has the bytes.

use weft_fabric::Cause;
use weft_fabric::transport::{Core, TransferId};

use super::flow::{Chunk, End, Flow, Source};
use super::frame::{Fields, Frame};
use super::pipe::{Loan, Pipe};
use super::state::Channel;

/// GPU memory is staged in chunks of this size, so that copying and sending overlap.
const STAGED_CHUNK: usize = 512 << 10;

/// The most staged bytes that one channel holds.
const STAGED_LIMIT: usize = 2 << 20;

/// The most that it holds besides, because its pipe has not returned them.
const LENT_LIMIT: usize = 4 << 20;

impl<P: Pipe> Channel<P> {
    /// The transfer whose buffer was exposed under `key`, if that flow is still open.
    pub fn exposed(&self, key: u64) -> Option<TransferId> {
        self.flows.get(&key).filter(|flow| flow.is_exposed()).map(|flow| flow.transfer)
    }

    fn source(&mut self, key: u64) -> Option<(TransferId, &mut Source)> {
        match self.flows.get_mut(&key)? {
            Flow { transfer, end: End::Source(source), .. } => Some((*transfer, source)),
            _ => None,
        }
    }

    pub(super) fn receive_cts(
        &mut self,
        core: &mut Core,
        key: u64,
        goal: usize,
    ) -> Result<(), Cause> {
        match self.flows.get_mut(&key) {
            Some(Flow { transfer, len, end: End::Source(source), .. })
                if source.goal < goal && goal <= *len =>
            {
                core.forbid_cancel(*transfer);
                let was_idle = source.issued == source.goal;
                self.exposed_sources -= usize::from(source.exposed);
                (source.goal, source.exposed) = (goal, false);
                if was_idle {
                    self.schedule_send(core, key);
                }
                Ok(())
            }
            Some(_) => Err(Cause::Protocol),
            None => Ok(()),
        }
    }

    /// Sends what the source may send, now or when its turn comes.
    pub(super) fn schedule_send(&mut self, core: &mut Core, key: u64) {
        let has_more = self.source(key).is_some_and(|(_, source)| source.issued < source.goal);
        if !has_more {
            return self.count_written(core, key, 0);
        }
        self.send_queue.push_back(key);
        if self.send_queue.len() == 1 {
            self.send_data(core);
        }
        self.busy |= !self.send_queue.is_empty() || !self.staged.is_empty();
    }

    pub(super) fn send_data(&mut self, core: &mut Core) -> bool {
        let mut worked = false;
        while self.write_staged(core) {
            worked = true;
        }
        while let Some(&key) = self.send_queue.front() {
            match self.source(key).map(|(transfer, source)| (transfer, source.issued, source.goal))
            {
                Some((transfer, offset, goal)) if offset < goal => {
                    if !self.issue(core, key, transfer, offset, goal - offset) {
                        break;
                    }
                    worked = true;
                }
                _ => drop(self.send_queue.pop_front()),
            }
        }
        worked
    }

    /// Writes or stages the next chunk. False if there is no room.
    fn issue(
        &mut self,
        core: &mut Core,
        key: u64,
        transfer: TransferId,
        offset: usize,
        left: usize,
    ) -> bool {
        let (issued, written) = match core.buffer(transfer).bytes_at(offset, left) {
            Some(bytes) => {
                let (written, _) = self.write_data(key, offset, bytes);
                (written, written)
            }
            None if self.staged_bytes >= STAGED_LIMIT => (0, 0),
            None if self.lent.iter().map(|chunk| chunk.len).sum::<usize>() >= LENT_LIMIT => (0, 0),
            None => {
                let (staged, len) = core.stage(transfer, offset, left.min(STAGED_CHUNK));
                self.staged.push_back(Chunk { key, offset, len, written: 0, on_loan: 0, staged });
                self.staged_bytes += len;
                (len, 0)
            }
        };
        if let Some((_, source)) = self.source(key) {
            source.issued += issued;
        }
        self.count_written(core, key, written);
        issued > 0
    }

    /// Gives the pipe one frame's worth of `bytes`. Returns how many that was, and how many of them
    /// are on loan.
    fn write_data(&mut self, key: u64, offset: usize, bytes: &[u8]) -> (usize, usize) {
        let bytes = &bytes[..bytes.len().min(P::LIMITS.chunk)];
        if P::COPY_LIMIT < P::LIMITS.chunk
            && let Some(Flow { one_sided, end: End::Source(source), .. }) = self.flows.get_mut(&key)
        {
            source.ends_in_loan = bytes.len() > P::COPY_LIMIT;
            if source.ends_in_loan {
                let completes = !*one_sided && !source.awaits_fin;
                let lent = self.pipe.lend(Loan { key, offset, bytes, completes });
                source.on_loan += lent;
                return (lent, lent);
            }
        }
        let frame = Frame::new(Fields::Data { key, offset: offset as u64 }, bytes.len());
        (if self.pipe.write(frame, [&[], bytes]) { bytes.len() } else { 0 }, 0)
    }

    /// The pipe no longer needs the `len` bytes at `offset` that it took of a [`Loan`].
    pub fn loan_returned(&mut self, core: &mut Core, key: u64, offset: usize, len: usize) {
        let Some((_, source)) = self.source(key) else { return };
        source.on_loan -= len;
        let holds = |chunk: &&mut Chunk| {
            chunk.key == key && (chunk.offset..chunk.offset + chunk.len).contains(&offset)
        };
        if let Some(chunk) = self.lent.iter_mut().chain(self.staged.front_mut()).find(holds) {
            chunk.on_loan -= len;
            let returned = self.lent.extract_if(.., |chunk| chunk.on_loan == 0);
            returned.for_each(|chunk| core.unstage(chunk.staged));
        }
        self.count_written(core, key, 0);
    }

    /// Moves the oldest staged chunk along. False if it cannot move.
    fn write_staged(&mut self, core: &mut Core) -> bool {
        let Some(mut chunk) = self.staged.pop_front() else { return false };
        let written = match core.staged(&chunk.staged) {
            _ if !self.flows.contains_key(&chunk.key) => chunk.len - chunk.written,
            None => 0,
            Some(Ok(bytes)) => {
                let (offset, rest) = (chunk.offset + chunk.written, &bytes[chunk.written..]);
                let (written, lent) = self.write_data(chunk.key, offset, rest);
                chunk.on_loan += lent;
                written
            }
            Some(Err(cause)) => {
                self.abort(core, chunk.key, cause);
                chunk.len - chunk.written
            }
        };
        self.count_written(core, chunk.key, written);
        chunk.written += written;
        self.staged_bytes -= written;
        match chunk.written == chunk.len {
            true if chunk.on_loan > 0 && self.flows.contains_key(&chunk.key) => {
                self.lent.push(chunk)
            }
            true => core.unstage(chunk.staged),
            false => self.staged.push_front(chunk),
        }
        written > 0
    }

    fn count_written(&mut self, core: &mut Core, key: u64, len: usize) {
        let Some((_, source)) = self.source(key) else { return };
        source.written += len;
        if source.written == source.goal && source.on_loan == 0 && !source.awaits_fin {
            self.end_flow(core, key, Ok(()));
        }
    }
}
