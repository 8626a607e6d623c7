//! The handle that threads and tasks share. Each method is [`Endpoint`]'s, under the lock.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use weft_fabric::{AddressVector, Event};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::operation::Operation;
use super::state::{Locked, Owner};
use crate::{
    Access, Address, AtomicOp, Block, Buffer, BufferMut, Builder, Claimed, Counter, Endpoint,
    Error, Failed, Filter, Header, Message, Notification, Number, Peer, PeerCounters, Pending,
    Provider, Region, Remote,
};

/// Background progress is the default here, and a busy caller sets a timer once in this time. That
/// takes 20 µs in some virtual machines.
const TAKEOVER: Duration = Duration::from_micros(500);

/// An endpoint that can be cloned and used from any number of threads and tasks at once.
///
/// Its calls are those of [`Endpoint`], but each [`Operation`] is a future. An operation starts when
/// it is made, so messages leave in the order of the calls, whatever order they are awaited in.
///
/// ```
/// use weft::{Filter, SharedEndpoint};
///
/// async fn echo(endpoint: SharedEndpoint) -> Result<(), weft::Error> {
///     loop {
///         let (mut bytes, message) = endpoint.receive(Filter::ANY, vec![0u8; 4096]).await?;
///         bytes.truncate(message.len);
///         if let Some(sender) = message.source {
///             endpoint.send(sender, message.tag, bytes).await?;
///         }
///     }
/// }
/// ```
///
/// It closes once its last clone and its last operation are gone. In a forked child every call fails
/// with [`Error::Inherited`].
///
/// # Panics
///
/// A method that takes a [`Claimed`] or [`Region`] panics if that came from another endpoint.
#[derive(Clone)]
pub struct SharedEndpoint {
    pub(super) owner: Arc<Owner>,
    av: Arc<AddressVector>,
    address: Address,
    provider: Provider,
}

impl Builder {
    /// Opens a shared endpoint. It has [background progress](Self::background_progress) unless that
    /// was declined, and then advances only during calls and while an operation is awaited.
    pub fn open_shared(mut self) -> Result<SharedEndpoint, Error> {
        self.background_progress.get_or_insert(true);
        self.takeover = Some(TAKEOVER);
        let endpoint = self.open()?;
        let (av, address, provider) =
            (endpoint.av.clone(), endpoint.address(), endpoint.provider());
        Ok(SharedEndpoint { owner: Arc::new(Owner::new(endpoint)?), av, address, provider })
    }
}

impl SharedEndpoint {
    /// Opens one on the provider that `FI_PROVIDER` names, or else on [`Provider::Weft`].
    pub fn open() -> Result<Self, Error> {
        Endpoint::builder().open_shared()
    }

    /// Closes it for every clone. Operations under way end with [`Error::Closed`], and peers lose
    /// their access to its regions. Messages whose sends have completed still arrive.
    pub fn close(&self) {
        self.owner.close();
    }

    /// Fails if this is a forked child's copy.
    #[inline]
    pub fn require_own(&self) -> Result<(), Error> {
        self.owner.state.require_own()
    }

    /// The name by which peers reach it.
    pub fn address(&self) -> Address {
        self.address
    }

    /// The provider that it runs on.
    pub fn provider(&self) -> Provider {
        self.provider
    }

    /// See [`Endpoint::add_peer`].
    pub fn add_peer(&self, address: Address) -> Result<Peer, Error> {
        self.lock()?.add_peer(address)
    }

    /// See [`Endpoint::address_of`].
    pub fn address_of(&self, peer: Peer) -> Option<Address> {
        self.require_own().ok()?;
        self.av.get(peer.0).ok().map(Address)
    }

    /// See [`Endpoint::remove_peer`].
    pub fn remove_peer(&self, peer: Peer) -> Result<(), Error> {
        self.lock()?.remove_peer(peer)
    }

    /// See [`Endpoint::counters`].
    pub fn counters(&self) -> Result<Vec<(&'static str, u64)>, Error> {
        self.lock()?.counters()
    }

    /// See [`Endpoint::peer_counters`].
    pub fn peer_counters(&self) -> Result<Vec<PeerCounters>, Error> {
        self.lock()?.peer_counters()
    }

    /// See [`Endpoint::counter`].
    pub fn counter(&self, event: Event) -> Result<Counter, Error> {
        self.lock()?.counter(event)
    }

    /// See [`Endpoint::progress`].
    pub fn progress(&self) -> Result<(), Error> {
        self.lock()?.progress()
    }

    /// Sends all of `buffer` with a tag, or with any other [`Header`]. See [`Endpoint::send`].
    #[inline]
    pub fn send<B: Buffer>(&self, to: Peer, header: impl Into<Header>, buffer: B) -> Operation<B> {
        let header = header.into();
        self.start(buffer, |endpoint, buffer| endpoint.send_with(to, header, buffer))
    }

    /// See [`Endpoint::receive`].
    #[inline]
    pub fn receive<B: BufferMut>(&self, filter: Filter, buffer: B) -> Operation<B, (B, Message)> {
        self.start(buffer, |endpoint, buffer| endpoint.receive(filter, buffer))
    }

    /// See [`Endpoint::receive_whole`].
    #[inline]
    pub fn receive_whole<B: BufferMut>(
        &self,
        filter: Filter,
        buffer: B,
    ) -> Operation<B, (B, Message)> {
        self.start(buffer, |endpoint, buffer| endpoint.receive_whole(filter, buffer))
    }

    /// See [`Endpoint::arrival`].
    pub fn arrival(&self, filter: Filter) -> Operation<(), Message> {
        self.start((), |endpoint, ()| endpoint.arrival(filter))
    }

    /// See [`Endpoint::peek`].
    pub fn peek(&self, filter: Filter) -> Result<Option<Message>, Error> {
        self.lock()?.peek(filter)
    }

    /// See [`Endpoint::claim`].
    pub fn claim(&self, filter: Filter) -> Result<Option<Claimed>, Error> {
        self.lock()?.claim(filter)
    }

    /// See [`Endpoint::receive_claimed`].
    pub fn receive_claimed<B: BufferMut>(
        &self,
        claimed: Claimed,
        buffer: B,
    ) -> Operation<B, (B, Message)> {
        self.start(buffer, |endpoint, buffer| endpoint.receive_claimed(claimed, buffer))
    }

    /// See [`Endpoint::open_region`].
    pub fn open_region<B: BufferMut>(
        &self,
        buffer: B,
        access: Access,
    ) -> Result<Region<B>, Failed<B>> {
        match self.lock() {
            Ok(mut endpoint) => endpoint.open_region(buffer, access),
            Err(error) => Err(Failed { error, buffer }),
        }
    }

    /// See [`Endpoint::close_region`].
    pub fn close_region<B: BufferMut>(&self, region: Region<B>) -> B {
        match self.owner.state.lock() {
            Ok(mut endpoint) => endpoint.close_region(region),
            Err(_) => region.request.into_inherited_buffer(),
        }
    }

    /// See [`Endpoint::copy_from_region`].
    pub fn copy_from_region<T>(
        &self,
        region: &Region<Vec<T>>,
        offset: usize,
        into: &mut [T],
    ) -> Result<(), Error>
    where
        T: FromBytes + IntoBytes + Immutable + Send + 'static,
    {
        self.lock()?.copy_from_region(region, offset, into)
    }

    /// See [`Endpoint::copy_to_region`].
    pub fn copy_to_region<T>(
        &self,
        region: &Region<Vec<T>>,
        offset: usize,
        from: &[T],
    ) -> Result<(), Error>
    where
        T: FromBytes + IntoBytes + Immutable + Send + 'static,
    {
        self.lock()?.copy_to_region(region, offset, from)
    }

    /// See [`Endpoint::write`].
    pub fn write<B: Buffer>(&self, to: Remote, buffer: B) -> Operation<B> {
        self.start(buffer, |endpoint, buffer| endpoint.write(to, buffer))
    }

    /// See [`Endpoint::write_with_data`].
    pub fn write_with_data<B: Buffer>(&self, to: Remote, buffer: B, data: u64) -> Operation<B> {
        self.start(buffer, |endpoint, buffer| endpoint.write_with_data(to, buffer, data))
    }

    /// See [`Endpoint::receive_write_data`].
    pub fn receive_write_data(&self) -> Operation<(), Message> {
        self.start((), |endpoint, ()| endpoint.receive_write_data())
    }

    /// See [`Endpoint::read`].
    pub fn read<B: BufferMut>(&self, from: Remote, buffer: B) -> Operation<B> {
        self.start(buffer, |endpoint, buffer| endpoint.read(from, buffer))
    }

    /// See [`Endpoint::write_blocks`].
    pub fn write_blocks<B: Buffer>(
        &self,
        to: Remote,
        buffer: B,
        blocks: &[Block],
        notification: Option<Notification>,
    ) -> Operation<B> {
        self.start(buffer, |endpoint, buffer| {
            endpoint.write_blocks(to, buffer, blocks, notification)
        })
    }

    /// See [`Endpoint::read_blocks`].
    pub fn read_blocks<B: BufferMut>(
        &self,
        from: Remote,
        buffer: B,
        blocks: &[Block],
        notification: Option<Notification>,
    ) -> Operation<B> {
        self.start(buffer, |endpoint, buffer| {
            endpoint.read_blocks(from, buffer, blocks, notification)
        })
    }

    /// See [`Endpoint::atomic`].
    pub fn atomic<T: Number>(
        &self,
        at: Remote,
        op: AtomicOp,
        operands: Vec<T>,
    ) -> Operation<Vec<T>> {
        self.start(operands, |endpoint, operands| endpoint.atomic(at, op, operands))
    }

    /// See [`Endpoint::compare_swap`].
    pub fn compare_swap<T: Number>(
        &self,
        at: Remote,
        expected: &[T],
        new: Vec<T>,
    ) -> Operation<Vec<T>> {
        self.start(new, |endpoint, new| endpoint.compare_swap(at, expected, new))
    }

    #[inline]
    fn lock(&self) -> Result<Locked<'_>, Error> {
        self.owner.state.lock_open()
    }

    #[inline]
    fn start<B: Buffer, T>(
        &self,
        mut buffer: B,
        start: impl FnOnce(&mut Endpoint, B) -> Result<Pending<B, T>, Failed<B>>,
    ) -> Operation<B, T> {
        // Waiting for a stream under the lock would hold up the message that its kernel waits for.
        let settled = self.require_own().and_then(|()| buffer.settle().map_err(Error::refused));
        let started = match settled.and_then(|()| self.lock()) {
            Ok(mut endpoint) => start(&mut endpoint, buffer),
            Err(error) => Err(Failed { error, buffer }),
        };
        Operation::new(self.owner.clone(), started)
    }
}

impl fmt::Debug for SharedEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("SharedEndpoint");
        fields.field("provider", &self.provider).field("address", &self.address);
        fields.finish_non_exhaustive()
    }
}
