//! Messages.

use std::fmt;

use weft_fabric::{Addr, Cause, CompletionLevel, OpFlags, Probe, Receive, Selector};

use crate::requests::{Entry, Request};
use crate::{Buffer, BufferMut, Endpoint, Error, Failed, Header, Message, Peer, Pending};

/// Which messages a receive accepts.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Filter(Selector);

impl Filter {
    /// Every tagged message.
    pub const ANY: Self = Self::tag(0).ignoring(u64::MAX);

    /// Every untagged message.
    pub const UNTAGGED: Self = Self(Selector { from: Addr::UNSPECIFIED, tag: None, ignore: 0 });

    /// Those with this tag, from anyone.
    pub const fn tag(tag: u64) -> Self {
        Self(Selector { from: Addr::UNSPECIFIED, tag: Some(tag), ignore: 0 })
    }

    /// The same, whatever these bits of the tag are.
    pub const fn ignoring(self, bits: u64) -> Self {
        Self(Selector { ignore: bits, ..self.0 })
    }

    /// The same, but only from `peer`. Such a receive fails if the peer dies.
    pub const fn from(self, peer: Peer) -> Self {
        Self(Selector { from: peer.0, ..self.0 })
    }
}

/// A receive under way. It ends with the buffer, whose length is unchanged, and the message that
/// is now at its start.
pub type Receiving<B> = Pending<B, (B, Message)>;

/// A message that is set aside for [`Endpoint::receive_claimed`]. Dropping it discards the message.
#[must_use = "dropping it discards the message"]
pub struct Claimed {
    request: Request<()>,
    message: Message,
}

impl Claimed {
    /// The message, whose length says how long a buffer it needs.
    pub fn message(&self) -> Message {
        self.message
    }
}

impl fmt::Debug for Claimed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claimed").field(&self.message).finish()
    }
}

impl Endpoint {
    /// Starts to send all of `buffer`. Messages to one peer are matched in the order of sending.
    ///
    /// A send completes once its buffer is free, which for a long message is once it is received.
    #[inline]
    pub fn send<B: Buffer>(
        &mut self,
        to: Peer,
        tag: u64,
        buffer: B,
    ) -> Result<Pending<B>, Failed<B>> {
        self.send_with(to, Header::tag(tag), buffer)
    }

    /// [`send`](Self::send) for a message that is untagged, or has completion data.
    #[inline(always)]
    pub fn send_with<B: Buffer>(
        &mut self,
        to: Peer,
        Header(header): Header,
        buffer: B,
    ) -> Result<Pending<B>, Failed<B>> {
        let request = self.lend(
            Entry::Transfer,
            buffer,
            #[inline(always)]
            |this, memory, context| {
                this.core.send(
                    to.0,
                    header,
                    CompletionLevel::Inject,
                    memory,
                    context,
                    OpFlags::REPORT,
                )
            },
        );
        request.map(Pending::of_buffer)
    }

    /// Starts to receive the oldest message that `filter` accepts.
    #[inline]
    pub fn receive<B: BufferMut>(
        &mut self,
        filter: Filter,
        buffer: B,
    ) -> Result<Receiving<B>, Failed<B>> {
        let request = self.lend(
            Entry::Receive,
            buffer,
            #[inline(always)]
            |this, buffer, context| {
                this.core.receive(filter.0, Receive { buffer, context, flags: OpFlags::REPORT })
            },
        );
        request.map(Pending::of_message)
    }

    /// Like [`receive`](Self::receive), but loses nothing of a message that is too long. It fails
    /// with [`Error::Truncated`] and an untouched buffer, and the message waits for the next receive.
    #[inline]
    pub fn receive_whole<B: BufferMut>(
        &mut self,
        filter: Filter,
        buffer: B,
    ) -> Result<Receiving<B>, Failed<B>> {
        let request = self.lend(Entry::Receive, buffer, |this, buffer, context| {
            this.core.receive_whole(filter.0, buffer, context)
        });
        request.map(Pending::of_message)
    }

    /// Starts a [`peek`](Self::peek) that ends once there is a message to describe. In all else it
    /// is like a receive.
    pub fn arrival(&mut self, filter: Filter) -> Result<Pending<(), Message>, Failed<()>> {
        let request = self.lend(Entry::Receive, (), |this, _, context| {
            this.core.await_arrival(filter.0, context)
        });
        request.map(Pending::of_envelope)
    }

    /// Cancels a receive that has no message yet, so that it fails with [`Error::Cancelled`].
    /// Returns false if it is too late for that.
    pub fn cancel<B: BufferMut>(&mut self, receiving: &Receiving<B>) -> bool {
        self.cancel_any(receiving)
    }

    /// Cancels a send that has neither been matched nor left, so that it fails with
    /// [`Error::Cancelled`]. Returns false if it is too late for that. After true it can still
    /// succeed, if its receiver turns out to have matched it.
    pub fn cancel_send<B: Buffer>(&mut self, sending: &Pending<B>) -> bool {
        self.cancel_any(sending)
    }

    /// Cancels an operation of any kind on those terms. A read, write or atomic can be cancelled
    /// until it starts, and a list of blocks not at all.
    pub fn cancel_any<B: Buffer, T>(&mut self, pending: &Pending<B, T>) -> bool {
        let context = self.requests.context(&pending.request);
        !self.requests.is_done(context)
            && (self.requests.cancel_data_receive(context)
                || self.call(|this| this.core.cancel(context)).is_ok())
    }

    /// Describes the oldest message that has arrived and that `filter` accepts, and leaves it.
    pub fn peek(&mut self, filter: Filter) -> Result<Option<Message>, Error> {
        let Some((request, message)) = self.probe(filter, Probe::Peek)? else { return Ok(None) };
        self.requests.close(request);
        Ok(Some(message))
    }

    /// Like [`peek`](Self::peek), but sets the message aside, so that no other receive takes it.
    pub fn claim(&mut self, filter: Filter) -> Result<Option<Claimed>, Error> {
        let Some((request, message)) = self.probe(filter, Probe::Claim)? else { return Ok(None) };
        self.requests.replace(&request, Entry::Claim);
        Ok(Some(Claimed { request, message }))
    }

    /// Starts to receive a message that was claimed.
    pub fn receive_claimed<B: BufferMut>(
        &mut self,
        claimed: Claimed,
        buffer: B,
    ) -> Result<Receiving<B>, Failed<B>> {
        let context = self.requests.context(&claimed.request);
        let request = self.lend(Entry::Transfer, buffer, |this, buffer, _| {
            this.core.receive_claimed(Receive { buffer, context, flags: OpFlags::REPORT })
        });
        // The core completes it under the claim's context.
        Ok(Pending::of_message(self.requests.take_over(claimed.request, request?)))
    }

    fn probe(
        &mut self,
        filter: Filter,
        probe: Probe,
    ) -> Result<Option<(Request<()>, Message)>, Error> {
        let request = self.requests.open(Entry::Probe, ());
        let context = self.requests.context(&request);
        let asked = self.call(|this| this.core.probe(filter.0, probe, context));
        let answered = asked.and_then(|()| self.drive(context, None));
        if let Some(message) = self.requests.found(context) {
            return Ok(Some((request, message)));
        }
        match self.requests.close(request).0 {
            Entry::Done(Err(entry)) if entry.cause != Cause::NoMessage => {
                Err(Error::of_entry(&entry))
            }
            _ => answered.map(|_| None),
        }
    }
}
