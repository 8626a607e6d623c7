//! One peer's rings and socket.

use std::sync::Arc;

use std::time::Instant;

use rustix::io::Errno;
use rustix::net::{self, SendFlags};
use weft_fabric::transport::{Core, Delivery, Link, PeerId, Progress, TransferId};
use weft_fabric::{Cause, CompletionLevel, Header};
use weft_os::{Fd, RawBytes};
use weft_prov_util::channel::{Channel, Frame, GetRequest, Kind, Limits, Pipe, RemoteDescriptor};

use crate::cma::{Cma, MID_SIZE, Policy};
use crate::gpu::{self, Gpu, GpuPipe, SegmentPipe};
use crate::handshake::Established;
use crate::ring::{Budget, Consumer, LINE_PAYLOAD, Producer, Refusal};
use crate::segment::{Half, Segment};
use crate::sync::{SleepFlags, WakeFor};

/// The most frames that one poll takes from a ring, so that it cannot starve the others.
pub const FRAMES_PER_POLL: usize = 64;

/// Bulk data leaves this much of the ring to other frames.
const HEADROOM: usize = 16 << 10;

/// A shorter write returns before its cache misses are served, so timing it says nothing.
const LONG_WRITE: usize = 6 << 10;

/// The most system calls with which one poll copies between the processes.
const COPIES_PER_POLL: usize = 8;

/// The sending half.
pub struct TxHalf {
    ring: Producer<Half>,
    pub segment: Segment,
    pub socket: Fd,
    pub cma: Cma,
    pub gpu: Gpu,
    /// Whether a frame found no room since the last sleep.
    was_full: bool,
    /// Why the connection must be closed.
    pub failure: Option<Cause>,
}

pub struct Connection {
    ring: Consumer<Half>,
    /// Whether the last poll found a frame.
    in_burst: bool,
    pub channel: Channel<TxHalf>,
}

/// Wakes the peer if it sleeps for `event`.
#[inline(always)]
fn notify(segment: &Segment, socket: &Fd, event: WakeFor) {
    #[cold]
    #[inline(never)]
    fn ring_doorbell(flags: &SleepFlags, socket: &Fd, event: WakeFor) {
        if flags.take_sleeper(event) {
            // A socket that is full is readable already.
            let _ = net::send(socket, &[0], SendFlags::NOSIGNAL);
        }
    }
    let flags = &segment.theirs.flags().sleep;
    if flags.may_sleep() {
        ring_doorbell(flags, socket, event);
    }
}

#[inline(never)]
fn receive_transport_frame(
    channel: &mut Channel<TxHalf>,
    core: &mut Core,
    frame: Frame,
    payload: RawBytes,
) -> Result<(), Cause> {
    let payload = payload.to_smallvec::<192>();
    if gpu::is_control(&payload) {
        gpu::receive(channel, core, frame, &payload)
    } else {
        channel.pipe.cma.source.receive_put_request(frame, &payload)
    }
}

impl TxHalf {
    #[cold]
    fn refused(&mut self, refusal: Refusal) {
        self.was_full = true;
        // The room may lie behind a jump that the peer has yet to read.
        notify(&self.segment, &self.socket, WakeFor::Frames);
        if refusal == Refusal::NoMemory {
            self.failure = Some(Cause::Resources);
        }
    }
}

impl Pipe for TxHalf {
    const LIMITS: Limits = Limits {
        eager: 8 << 10,
        chunk: 8 << 10,
        eager_len: MID_SIZE.end - 1,
        window: 1 << 20,
        // What is in the ring outlives its sender.
        receipt_from: CompletionLevel::Delivery,
    };

    #[inline(always)]
    fn write(&mut self, frame: Frame, parts: [&[u8]; 2]) -> bool {
        let is_bulk = frame.is(Kind::Data) && frame.payload_len() > 1024;
        let is_long = !frame.is(Kind::Eager) && frame.payload_len() >= LONG_WRITE;
        let start = (is_long && self.cma.source.estimator.wants_timing()).then(Instant::now);
        let written = self.ring.write(frame, parts, if is_bulk { HEADROOM } else { 0 });
        if let (Some(start), Ok(())) = (start, written) {
            self.cma.source.estimator.record(frame.payload_len(), start.elapsed());
        }
        match written {
            Ok(()) => notify(&self.segment, &self.socket, WakeFor::Frames),
            Err(refusal) => self.refused(refusal),
        }
        written.is_ok()
    }

    fn remote_descriptor(&mut self, core: &mut Core, transfer: TransferId) -> RemoteDescriptor {
        let host = self.cma.source.remote_descriptor(&self.segment, core.buffer(transfer));
        let ours = &self.segment.ours.flags().invalidations;
        host.or_else(|| self.gpu.remote_descriptor(core, transfer, Self::LIMITS.eager, ours))
            .unwrap_or_default()
    }

    fn start_get(&mut self, core: &mut Core, get: &GetRequest) -> bool {
        if self.gpu.get(core, get, &self.segment.theirs.flags().invalidations) {
            return true;
        }
        let Self { ring, segment, socket, cma, .. } = self;
        cma.sink.start_get(segment, get, core.buffer(get.sink), |frame, request| {
            let written = ring.write(frame, [&[], request], 0).is_ok();
            notify(segment, socket, WakeFor::Frames);
            written
        })
    }

    fn invalidate(&mut self, _core: &mut Core, key: u64) {
        if !self.gpu.cancel(key) {
            self.cma.invalidate(&self.segment, &self.socket, Some(key));
            self.gpu.wait_for_same_process_readers();
        }
    }
}

impl SegmentPipe for TxHalf {
    fn segment(&self) -> &Segment {
        &self.segment
    }

    fn socket(&self) -> &Fd {
        &self.socket
    }

    fn is_same_process(&self) -> bool {
        self.gpu.is_same_process
    }
}

impl GpuPipe for TxHalf {
    fn split(&mut self) -> (&mut Gpu, &Fd, &Segment) {
        (&mut self.gpu, &self.socket, &self.segment)
    }
}

impl Connection {
    pub fn new(
        socket: Fd,
        established: Established,
        peer: PeerId,
        link: Link,
        policy: Policy,
        budget: Arc<Budget>,
    ) -> Self {
        let Established { segment, credentials } = established;
        let ring = Consumer::new(segment.theirs.clone());
        let tx = TxHalf {
            ring: Producer::new(segment.ours.clone(), budget),
            cma: Cma::new(&segment, credentials.pid, policy),
            gpu: Gpu::new(credentials.pid),
            segment,
            socket,
            was_full: false,
            failure: None,
        };
        Self { ring, in_burst: false, channel: Channel::new(tx, peer, link) }
    }

    #[inline(always)]
    pub fn has_frames(&self) -> bool {
        self.ring.is_ready()
    }

    /// Whether there is anything to [receive](Self::receive), and how many frames at most.
    ///
    /// The first frame after an empty poll is handed over alone. Checking for a second one could
    /// be a cache miss, which would add to the latency of the first.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<usize> {
        let was_in_burst = std::mem::replace(&mut self.in_burst, self.ring.is_ready());
        self.in_burst.then_some(if was_in_burst { FRAMES_PER_POLL } else { 1 })
    }

    /// Whether [`Self::advance`] is needed even if nothing arrives.
    #[inline(always)]
    pub fn has_work(&self) -> bool {
        let tx = &self.channel.pipe;
        self.channel.has_work() || !tx.cma.is_idle() || tx.gpu.has_work() || tx.failure.is_some()
    }

    /// Takes in the frames that have come, up to `most`. True if there were that many.
    #[inline(always)]
    pub fn receive(&mut self, core: &mut Core, most: usize) -> Result<bool, Cause> {
        let (channel, mut left) = (&mut self.channel, most);
        while left > 0 {
            let size = self.ring.read(
                #[inline(always)]
                |frame, payload| match frame.is(Kind::Transport) {
                    true => receive_transport_frame(channel, core, frame, payload),
                    false => channel.receive(core, frame, payload),
                },
            )?;
            match size {
                0 => break,
                // The producer of bulk data is waiting for this room.
                4096.. => self.ring.release(),
                _ => {}
            }
            left -= 1;
        }
        self.end_receiving();
        Ok(left == 0)
    }

    /// Sends a message of one line, if that is known to be free.
    #[inline(always)]
    pub fn inject_small(&mut self, header: Header, payload: &[u8]) -> bool {
        let sent = payload.len() <= LINE_PAYLOAD
            && self.channel.inject_inline(
                header,
                payload,
                #[inline(always)]
                |tx, frame| tx.ring.write_line(frame, [&[], payload]),
            );
        if sent {
            notify(&self.channel.pipe.segment, &self.channel.pipe.socket, WakeFor::Frames);
        }
        sent
    }

    #[inline(always)]
    pub fn next_frame(&self) -> Option<Frame> {
        self.ring.peek()
    }

    /// Offers `deliver` the next frame, if it is an eager message of one line, and unless it
    /// `must_be_last` and is not.
    #[inline(always)]
    pub fn receive_small(
        &mut self,
        must_be_last: bool,
        mut deliver: impl FnMut(PeerId, Header, RawBytes) -> bool,
    ) -> bool {
        let is_taken = self.ring.offer_line(
            must_be_last,
            #[inline(always)]
            |frame, payload| self.channel.receive_small(frame, payload, &mut deliver),
        );
        if is_taken {
            self.end_receiving();
        }
        is_taken
    }

    /// Offers `deliver` the eager messages from the [next frame](Self::next_frame) on, for as long
    /// as it wants them. False if a frame has to go to [`Self::serve_inline`].
    #[inline(always)]
    pub fn receive_inline(
        &mut self,
        core: &mut Core,
        mut frame: Frame,
        deliver: &mut impl FnMut(&mut Core, PeerId, Header, RawBytes) -> Delivery,
    ) -> bool {
        loop {
            let offered = self.ring.with_payload(
                frame,
                #[inline(always)]
                |payload| self.channel.receive_inline(core, frame, payload, deliver),
            );
            match offered {
                Some(Delivery::Continue) => self.ring.advance(frame),
                // The rest of a burst is taken in at once, so that its cache misses overlap.
                Some(Delivery::Pause) => {
                    self.ring.advance(frame);
                    if self.ring.is_ready() {
                        return false;
                    }
                }

                None | Some(Delivery::Declined) => return false,
            }
            let Some(next) = self.ring.peek() else { break };
            frame = next;
        }
        self.end_receiving();
        true
    }

    /// [`Self::receive`] for an inline poll, with the part of [`Self::advance`] that small RMA needs.
    /// True if a general poll must follow: only that knows whether the caller polls seldom.
    #[inline(never)]
    pub fn serve_inline(&mut self, core: &mut Core) -> Result<bool, Cause> {
        let has_more = self.receive(core, FRAMES_PER_POLL)? && self.has_frames();
        self.channel.acknowledge();
        Ok(has_more || self.has_work())
    }

    #[inline(always)]
    fn end_receiving(&self) {
        let TxHalf { ring, segment, socket, .. } = &self.channel.pipe;
        // What comes in is often answered.
        ring.prefetch();
        self.ring.prefetch();

        self.ring.release();
        notify(segment, socket, WakeFor::RoomToo);
    }

    #[inline(never)]
    pub fn advance(&mut self, core: &mut Core) -> Result<Progress, Cause> {
        let mut progress = Progress::empty();
        for _ in 0..COPIES_PER_POLL {
            if self.channel.pipe.cma.is_idle() || !self.cma_step(core) {
                break;
            }
            progress = Progress::WORKED;
        }
        if self.channel.pipe.gpu.has_work() {
            progress |= gpu::advance(&mut self.channel, core);
        }
        if self.channel.has_work() {
            progress |= self.channel.advance(core);
        }
        self.channel.pipe.failure.map_or(Ok(progress), Err)
    }

    /// Makes one copy between the processes, and ends those that are over. False if there was neither.
    fn cma_step(&mut self, core: &mut Core) -> bool {
        let TxHalf { cma, segment, .. } = &mut self.channel.pipe;
        let mut worked = cma.sink.get_step(core, segment) || self.put_step(core);
        while let TxHalf { cma, segment, .. } = &mut self.channel.pipe
            && let Some((key, success)) = cma.sink.pop_finished(segment)
        {
            self.channel.finish_get(core, key, success);
            worked = true;
        }
        worked
    }

    fn put_step(&mut self, core: &Core) -> bool {
        let Some(key) = self.channel.pipe.cma.source.next_put() else { return false };
        let source = self.channel.exposed(key).map(|transfer| core.buffer(transfer));
        let TxHalf { cma, segment, socket, .. } = &mut self.channel.pipe;
        cma.source.put_step(segment, source);
        notify(segment, socket, WakeFor::Frames);
        true
    }

    /// Empties the socket. Fails once the peer has hung up.
    pub fn drain_doorbell(&mut self) -> Result<(), Cause> {
        let TxHalf { gpu, socket, .. } = &mut self.channel.pipe;
        for _ in 0..FRAMES_PER_POLL {
            match gpu.read_byte(socket) {
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => break,
                _ => return Err(Cause::Disconnected),
            }
        }
        Ok(())
    }

    /// Gives back the memory of the outgoing ring, if that has fallen idle.
    pub fn trim(&mut self) {
        self.channel.pipe.ring.trim();
    }

    pub fn sleep_flags(&self) -> &SleepFlags {
        &self.channel.pipe.segment.ours.flags().sleep
    }

    /// The flags to arm before a sleep, and what for.
    pub fn prepare_sleep(&mut self) -> (&SleepFlags, WakeFor) {
        let was_full = std::mem::take(&mut self.channel.pipe.was_full);
        (self.sleep_flags(), if was_full { WakeFor::RoomToo } else { WakeFor::Frames })
    }

    /// Takes every buffer back from the peer.
    pub fn invalidate_all(&mut self) {
        let TxHalf { cma, segment, socket, gpu, .. } = &mut self.channel.pipe;
        cma.invalidate(segment, socket, None);
        gpu.wait_for_same_process_readers();
    }
}
