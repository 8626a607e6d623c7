//! The boundary between the core and whatever moves bytes: ordered envelopes, unordered bytes.
//!
//! The core calls a [`Transport`]; the transport answers through the [`Core`] it is handed.
//!
//! Work that outlasts a call is a *transfer*. A transport gets a [`TransferId`] from
//! [`Transport::start`], [`Core::receive_rts`] or [`Core::open_rma_target`], and gives it back with exactly one
//! [`Core::finish`], after which it must not touch the buffer. When a link fails, the transport
//! finishes the link's transfers and then calls [`Core::link_closed`].

use std::sync::Arc;

pub use weft_os::Descriptors;
use weft_os::RawBytes;

pub use crate::context::{Arena, Envelope};
pub use crate::core::{Arrival, Core, Extent, Staged, Stall, TransferMark};
pub use crate::inline::{Delivery, InlineGrant, InlineLink, NeedsProgress, Served};
pub use crate::link::{Busy, Cancel, Link, Origin, PeerId, Progress, Reach, TransferId};
pub use crate::operation::SendReceipt;
pub use crate::small_rma::{RmaReceipt, SmallAction, SmallRma};
pub use crate::traffic::{CounterNames, Traffic};

use crate::pinning::Adapter;
use crate::{Cause, Header, IOV_LIMIT, SendForm};

/// Moves bytes for one endpoint. No call blocks.
pub trait Transport: Send + 'static {
    /// Opens a link to `peer`, on first use. The link may still be connecting, and busy until then.
    /// A transport whose links are never busy that way returns [`Link::DEFERRED`] instead. It is then
    /// asked again after each full poll, until the peer has a route or [`Core::connect_failed`].
    fn connect(&mut self, core: &mut Core, peer: PeerId) -> Result<Link, Cause>;

    /// Takes a whole message by copying it, or declines if it is too long or there is no room.
    /// A transport that holds it back must call [`Core::schedule_progress`].
    fn inject(&mut self, core: &mut Core, link: Link, header: &Header, payload: &[u8]) -> bool;

    /// Like [`Self::inject`], but completes the send too. A transport from which an injected message
    /// can still be lost if the process ends calls [`Core::defer_send`] instead.
    #[inline(always)]
    fn send(
        &mut self,
        core: &mut Core,
        link: Link,
        header: &Header,
        payload: &[u8],
        receipt: SendReceipt,
    ) -> bool {
        let sent = self.inject(core, link, header, payload);
        if sent {
            core.report_send(receipt, Ok(()));
        }
        sent
    }

    /// Sends a small read, write or atomic at once, and later calls [`Core::complete_small`]. If it
    /// declines, the operation comes again through [`Self::start`]. On a [local](Reach::Local) link
    /// this is part of the inline path, and must leave the transport no work. The operation must take
    /// effect at the target before whatever starts on the link after it.
    fn start_small(&mut self, _core: &mut Core, _link: Link, _rma: SmallRma) -> bool {
        false
    }

    /// Starts the [`Core::action`] of `transfer`. Messages and atomics must reach the peer's core
    /// in the order in which they were injected or started.
    fn start(&mut self, core: &mut Core, link: Link, transfer: TransferId) -> Result<(), Busy>;

    /// The most RMA iovs in an operation that it takes.
    fn rma_iov_limit(&self) -> usize {
        IOV_LIMIT
    }

    /// An unmatched rendezvous message now has its buffer, which is empty if it is discarded.
    fn resume(&mut self, core: &mut Core, origin: Origin);

    /// The region under a peer's read or write is closing. On return nobody may touch its memory.
    fn revoke(&mut self, core: &mut Core, origin: Origin);

    /// Takes a `step` towards cancelling the send that it gave to [`Core::allow_cancel`] with `handle`.
    /// False if it is too late for that.
    fn cancel(&mut self, _core: &mut Core, _handle: Origin, _step: Cancel) -> bool {
        false
    }

    /// A peer with a link [is removed](Core::is_removed). Its links are to be closed once they are idle.
    fn release_links(&mut self) {}

    /// Moves what can be moved. This is the hot path, and may look at descriptors only now and then.
    fn progress(&mut self, core: &mut Core) -> Progress;

    /// Like [`Self::progress`], but looks at every descriptor.
    fn full_poll(&mut self, core: &mut Core) -> Progress;

    /// Prepares for sleep on [`Descriptors::wake`]. False if there is work to do first.
    fn arm(&mut self, core: &mut Core) -> bool;

    /// The descriptors to watch. They stay the same for the transport's life.
    fn descriptors(&self) -> Descriptors;

    /// The network adapter on which the domain's registered memory is to be pinned.
    fn adapter(&self) -> Option<Arc<dyn Adapter>> {
        None
    }

    /// What the counters of its links of this `reach` are called, if it has such links.
    fn counter_names(&self, _reach: Reach) -> Option<CounterNames> {
        None
    }

    /// Reports what has passed on each open link. For a closed one, see [`Core::keep_traffic`].
    fn link_traffic(&self, _report: &mut dyn FnMut(PeerId, Reach, Traffic)) {}

    /// Reports the counters that only this transport has, by name.
    fn counters(&self, report: &mut dyn FnMut(&'static str, u64));

    /// The process is exiting: sees to it that what was reported sent still arrives, without
    /// touching any buffer or GPU library. It is called until it returns true, or time is up.
    /// Other calls may follow.
    fn flush_at_exit(&mut self) -> bool {
        true
    }

    /// Lets go of every buffer, and sees to it that what was reported sent still arrives.
    /// Transfers need not be finished, but [small](Self::start_small) operations are to end as
    /// cancelled. No other call follows.
    fn close(&mut self, core: &mut Core);

    /// How to reach `link` on the inline path.
    #[inline(always)]
    fn inline_link(&self, _link: Link) -> InlineLink {
        InlineLink::NONE
    }

    /// [`Self::inject`] on the inline path. The message must then outlive this process.
    #[inline(always)]
    fn inject_inline(
        &mut self,
        _form: SendForm,
        _link: InlineLink,
        _header: Header,
        _payload: &[u8],
    ) -> bool {
        false
    }

    /// Lets the next polls be inline ones, if only an arrival can give the transport work.
    fn inline_grant(&self, _core: &Core) -> Option<InlineGrant> {
        None
    }

    /// Says how many inline polls there have been since the last general one.
    fn count_inline_polls(&mut self, _polls: u32) {}

    /// Under a grant: the [position](InlineLink::position) of the last link on which something has
    /// arrived.
    #[inline(always)]
    fn find_arrival(&self) -> Option<usize> {
        Some(0)
    }

    /// Under a grant: offers `deliver` what has [arrived](Self::find_arrival), if that is an eager
    /// message and [small](crate::SMALL_MESSAGE). Unless the caller `wants_one` only, nothing else
    /// may have arrived. True if `deliver` has taken it.
    #[inline(always)]
    fn receive_small(
        &mut self,
        _position: usize,
        _wants_one: bool,
        _deliver: impl FnMut(PeerId, Header, RawBytes) -> bool,
    ) -> bool
    where
        Self: Sized,
    {
        false
    }

    /// Under a grant: gives the idle links their turn, so that [`Self::poll_inline`] sees what
    /// has arrived on them.
    #[inline(always)]
    fn check_idle_links(&mut self) {}

    /// Under a grant: offers `deliver` the eager messages that have arrived, each link's in order,
    /// and hands the rest to `core`. It offers no message after that, whose completion would overtake.
    #[inline(always)]
    fn poll_inline(
        &mut self,
        _core: &mut Core,
        _deliver: impl FnMut(&mut Core, PeerId, Header, RawBytes) -> Delivery,
    ) -> Result<Served, NeedsProgress>
    where
        Self: Sized,
    {
        Err(NeedsProgress)
    }
}
