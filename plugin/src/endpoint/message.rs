//! `fi_ops_msg` and `fi_ops_tagged`. Every form comes down to a [`Send`] or a [`Recv`].

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::*;
use weft_fabric::{
    Action, Addr, Buffer, CompletionLevel, Header, Operation, Probe, Receive, SMALL_MESSAGE,
    Selector, SendForm, Task,
};

use super::buffer::{Contiguous, Local, Memory, Vectored};
use super::flags::{self, RECEIVE, SEND, TAGGED_MULTI, UNREPORTED};
use super::slots::{Context, Desc, In, Known, Out, Post, inline_slots};
use super::state::{Endpoint, Role, op_flags};
use crate::boundary::{Result, refuse, require};

const LEVELS: u64 = FI_MATCH_COMPLETE | FI_DELIVERY_COMPLETE | FI_TRANSMIT_COMPLETE;
const PROBES: u64 = FI_PEEK | FI_CLAIM | FI_DISCARD;

/// Any bound will do, and this one fits in a compare instruction.
const INLINE_RECEIVE_LIMIT: usize = 1 << 30;

struct Send<L> {
    local: L,
    to: fi_addr_t,
    header: Header,
    flags: u64,
    context: Context,
}

/// A send by `fi_inject` or one of its kin.
struct Inject(Send<Contiguous>);

struct Recv<L> {
    local: L,
    selector: Selector,
    flags: u64,
    context: Context,
}

impl<L: Local> Post for Send<L> {
    #[inline(always)]
    unsafe fn try_inline(self, endpoint: &Endpoint, known: Known) -> bool {
        let Self { local, to, header, flags, context } = self;
        if flags & (LEVELS | !SEND) == 0
            // SAFETY: the caller vouches for the memory.
            && let Some((start, len)) = unsafe { local.host(known.memory, SMALL_MESSAGE) }
            && let Some(core) = endpoint.core.get()
        {
            // SAFETY: likewise.
            let payload = unsafe { std::slice::from_raw_parts(start, len) };
            core.send_inline(
                SendForm::Small,
                // A connection's one peer has number 0. Any other would take the general path.
                Addr(if known.is_connected { 0 } else { to }),
                header,
                payload,
                context.expose_provenance(),
                op_flags(flags),
            )
        } else {
            false
        }
    }

    #[inline(always)]
    unsafe fn post(self, endpoint: &Endpoint) -> Result {
        let Self { local, to, header, flags, context } = self;
        // SAFETY: the caller vouches for the memory.
        unsafe { endpoint.send(local.buffer(endpoint.memory)?, to, header, flags, context) }
    }
}

impl Post for Inject {
    /// An endpoint that counts its sends has no inline path.
    #[inline(always)]
    unsafe fn try_inline(self, endpoint: &Endpoint, known: Known) -> bool {
        // SAFETY: the caller vouches for it.
        unsafe { self.0.try_inline(endpoint, known) }
    }

    /// The default level applies, but only a counter could tell, so others do not pay for it.
    #[inline(always)]
    unsafe fn post(mut self, endpoint: &Endpoint) -> Result {
        if endpoint.counts_sends.load(Relaxed) {
            self.0.flags |= endpoint.transmit.defaults() & LEVELS;
        }
        // SAFETY: the caller vouches for it.
        unsafe { self.0.post(endpoint) }
    }
}

impl<L: Local> Post for Recv<L> {
    #[inline(always)]
    unsafe fn try_inline(self, endpoint: &Endpoint, known: Known) -> bool {
        let Self { local, selector, flags, context } = self;
        if flags & (PROBES | FI_MATCH_COMPLETE | !RECEIVE) == 0
            // SAFETY: the caller vouches for the memory.
            && let Some((start, len)) = unsafe { local.host(known.memory, INLINE_RECEIVE_LIMIT) }
            && let Some(core) = endpoint.core.get()
        {
            // SAFETY: likewise.
            let buffer = unsafe { Buffer::host(start, len) };
            let (context, flags) = (context.expose_provenance(), op_flags(flags));
            core.receive_inline(&selector, Receive { buffer, context, flags }).is_none()
        } else {
            false
        }
    }

    #[inline(always)]
    unsafe fn post(self, endpoint: &Endpoint) -> Result {
        let Self { local, selector, flags, context } = self;
        // A probe has no buffer, and its caller need not fill in one.
        let buffer = match flags & PROBES {
            0 if local.is_null() && endpoint.takes_null_receives() => Buffer::default(),
            // SAFETY: the caller vouches for the memory.
            0 | FI_CLAIM => unsafe { local.buffer(endpoint.memory) }?,
            _ => Buffer::default(),
        };
        // SAFETY: the caller vouches for the context.
        unsafe { endpoint.receive(buffer, selector, flags, context) }
    }
}

/// Posts a receive or a probe on an endpoint of the core, or on a shared receive context.
macro_rules! receive_on {
    ($target:expr, $buffer:expr, $selector:expr, $flags:expr, $context:expr) => {{
        const PEEK_CLAIM: u64 = FI_PEEK | FI_CLAIM;
        const PEEK_DISCARD: u64 = FI_PEEK | FI_DISCARD;
        const CLAIM_DISCARD: u64 = FI_CLAIM | FI_DISCARD;
        let (target, context) = ($target, $context.expose_provenance());
        let receive = Receive { buffer: $buffer, context, flags: op_flags($flags) };
        Ok(match $flags & PROBES {
            0 => target.receive($selector, receive),
            FI_PEEK => target.probe($selector, Probe::Peek, context),
            PEEK_CLAIM => target.probe($selector, Probe::Claim, context),
            PEEK_DISCARD => target.probe($selector, Probe::Discard, context),
            FI_CLAIM => target.receive_claimed(receive),
            CLAIM_DISCARD => target.discard_claimed(context),
            _ => {
                return Err(refuse(
                    FI_EBADFLAGS,
                    "FI_DISCARD goes with either FI_PEEK or FI_CLAIM",
                ));
            }
        }?)
    }};
}

impl Endpoint {
    /// # Safety
    ///
    /// `context` must be valid as [`Self::defer`] says, if `flags` have `FI_TRIGGER`.
    #[inline(never)]
    unsafe fn send(
        &self,
        buffer: Buffer,
        to: fi_addr_t,
        header: Header,
        flags: u64,
        context: Context,
    ) -> Result {
        let level = match flags & LEVELS {
            0 => CompletionLevel::Inject,
            FI_TRANSMIT_COMPLETE => CompletionLevel::Transmit,
            levels if levels & FI_MATCH_COMPLETE == 0 => CompletionLevel::Delivery,
            _ => CompletionLevel::Match,
        };
        if flags & FI_TRIGGER != 0 {
            let (to, action) = (Addr(to), Action::Send { header, level });
            let task =
                |context, flags| Task::Post(Operation { to, action, buffer, context, flags });
            // SAFETY: the caller vouches for it.
            return unsafe { self.defer((flags, SEND), context, task) };
        }
        let (core, context) = (self.core_for(flags, SEND)?, context.expose_provenance());
        Ok(core.send(Addr(to), header, level, buffer, context, op_flags(flags))?)
    }

    /// # Safety
    ///
    /// As for [`Self::send`].
    #[inline(never)]
    unsafe fn receive(
        &self,
        buffer: Buffer,
        selector: Selector,
        flags: u64,
        context: Context,
    ) -> Result {
        let is_multi = flags & TAGGED_MULTI != 0 && self.caps & FI_TAGGED_MULTI_RECV != 0;
        let flags = if is_multi { flags & !TAGGED_MULTI | FI_MULTI_RECV } else { flags };
        if flags & FI_TRIGGER != 0 {
            require(flags & PROBES == 0, FI_ENOSYS, "a peek or a claim cannot be triggered")?;
            let task = |context, flags| Task::Receive(selector, Receive { buffer, context, flags });
            // SAFETY: the caller vouches for it.
            return unsafe { self.defer((flags, RECEIVE), context, task) };
        }
        match &self.role {
            Role::SharedReceive(_) if flags & !RECEIVE != 0 => {
                Err(flags::refusal(flags & !RECEIVE))
            }
            Role::SharedReceive(shared) => receive_on!(shared, buffer, selector, flags, context),
            _ => receive_on!(self.core_for(flags, RECEIVE)?, buffer, selector, flags, context),
        }
    }

    /// libfabric's test of shared contexts receives empty messages into a NULL buffer that has a
    /// length. Such a receive has no room, so any bytes make it fail as truncated.
    fn takes_null_receives(&self) -> bool {
        matches!(self.role, Role::Connected | Role::SharedReceive(_))
    }

    /// A send by a call that takes no flags.
    #[inline(always)]
    fn plain_send<L>(&self, local: L, to: fi_addr_t, header: Header, context: Context) -> Send<L> {
        Send { local, to, header, flags: self.transmit.implied(), context }
    }

    /// A receive by a call that takes no flags.
    #[inline(always)]
    fn plain_recv<L>(&self, local: L, selector: Selector, context: Context) -> Recv<L> {
        let multi = if selector.tag.is_none() { FI_MULTI_RECV } else { TAGGED_MULTI };
        let flags = self.receive.implied() & (FI_COMPLETION | FI_TRIGGER | UNREPORTED | multi);
        Recv { local, selector, flags, context }
    }

    #[inline(always)]
    fn described_send(&self, msg: &fi_msg_tagged, tag: Option<u64>, flags: u64) -> Send<Vectored> {
        Send {
            local: Vectored(msg.msg_iov, msg.desc, msg.iov_count),
            to: msg.addr,
            header: Header { tag, data: (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data) },
            flags: self.transmit.given(flags),
            context: msg.context,
        }
    }

    #[inline(always)]
    fn described_recv(&self, msg: &fi_msg_tagged, tag: Option<u64>, flags: u64) -> Recv<Vectored> {
        Recv {
            local: Vectored(msg.msg_iov, msg.desc, msg.iov_count),
            selector: self.selector(msg.addr, tag, msg.ignore),
            flags: self.receive.given(flags),
            context: msg.context,
        }
    }

    #[inline(always)]
    fn selector(&self, from: fi_addr_t, tag: Option<u64>, ignore: u64) -> Selector {
        let ignored =
            if tag.is_some() { self.ignored_tagged_source_bits } else { self.ignored_source_bits };
        Selector { from: Addr(from | ignored), tag, ignore }
    }
}

#[inline(always)]
fn injected(start: In, len: usize, to: fi_addr_t, header: Header) -> Inject {
    let local = Contiguous(start, len, null_mut());
    Inject(Send { local, to, header, flags: FI_INJECT, context: null_mut() })
}

#[inline(always)]
fn untagged(&fi_msg { msg_iov, desc, iov_count, addr, context, data }: &fi_msg) -> fi_msg_tagged {
    fi_msg_tagged { msg_iov, desc, iov_count, addr, context, data, tag: 0, ignore: 0 }
}

/// The tables of untagged and tagged calls that suit `endpoint`.
pub fn tables(endpoint: &Endpoint) -> &'static (fi_ops_msg, fi_ops_tagged) {
    const fn both<const HOST_ONLY: bool, const CONNECTED: bool>() -> (fi_ops_msg, fi_ops_tagged) {
        (untagged_ops::<HOST_ONLY, CONNECTED>(), tagged_ops::<HOST_ONLY, CONNECTED>())
    }
    static TABLES: [[(fi_ops_msg, fi_ops_tagged); 2]; 2] = [
        [both::<false, false>(), both::<false, true>()],
        [both::<true, false>(), both::<true, true>()],
    ];
    let is_connected = matches!(endpoint.owner().role, Role::Connected);
    &TABLES[usize::from(!endpoint.memory.reads_descriptors())][usize::from(is_connected)]
}

pub const fn untagged_ops<const HOST_ONLY: bool, const CONNECTED: bool>() -> fi_ops_msg {
    fi_ops_msg {
        size: size_of::<fi_ops_msg>(),
        recv: Some(recv::<HOST_ONLY, CONNECTED>),
        recvv: Some(recvv::<HOST_ONLY, CONNECTED>),
        recvmsg: Some(recvmsg::<HOST_ONLY, CONNECTED>),
        send: Some(send::<HOST_ONLY, CONNECTED>),
        sendv: Some(sendv::<HOST_ONLY, CONNECTED>),
        sendmsg: Some(sendmsg::<HOST_ONLY, CONNECTED>),
        inject: Some(inject::<HOST_ONLY, CONNECTED>),
        senddata: Some(senddata::<HOST_ONLY, CONNECTED>),
        injectdata: Some(injectdata::<HOST_ONLY, CONNECTED>),
    }
}

inline_slots! {
    fn recv(ep, start: Out, len: usize, desc: Desc, from: fi_addr_t, context: Context) {
        ep.plain_recv(Contiguous(start, len, desc), ep.selector(from, None, 0), context)
    }

    fn recvv(ep, iov: *const iovec, desc: *mut Desc, count: usize, from: fi_addr_t, context: Context) {
        ep.plain_recv(Vectored(iov, desc, count), ep.selector(from, None, 0), context)
    }

    fn recvmsg(ep, msg: *const fi_msg, flags: u64) {
        msg.as_ref().map(|msg| ep.described_recv(&untagged(msg), None, flags))
    }

    fn send(ep, start: In, len: usize, desc: Desc, to: fi_addr_t, context: Context) {
        ep.plain_send(Contiguous(start, len, desc), to, Header::default(), context)
    }

    fn sendv(ep, iov: *const iovec, desc: *mut Desc, count: usize, to: fi_addr_t, context: Context) {
        ep.plain_send(Vectored(iov, desc, count), to, Header::default(), context)
    }

    fn sendmsg(ep, msg: *const fi_msg, flags: u64) {
        msg.as_ref().map(|msg| ep.described_send(&untagged(msg), None, flags))
    }

    fn inject(ep, start: In, len: usize, to: fi_addr_t) {
        injected(start, len, to, Header::default())
    }

    fn senddata(ep, start: In, len: usize, desc: Desc, data: u64, to: fi_addr_t, context: Context) {
        ep.plain_send(Contiguous(start, len, desc), to, Header { tag: None, data: Some(data) }, context)
    }

    fn injectdata(ep, start: In, len: usize, data: u64, to: fi_addr_t) {
        injected(start, len, to, Header { tag: None, data: Some(data) })
    }
}

pub const fn tagged_ops<const HOST_ONLY: bool, const CONNECTED: bool>() -> fi_ops_tagged {
    fi_ops_tagged {
        size: size_of::<fi_ops_tagged>(),
        recv: Some(trecv::<HOST_ONLY, CONNECTED>),
        recvv: Some(trecvv::<HOST_ONLY, CONNECTED>),
        recvmsg: Some(trecvmsg::<HOST_ONLY, CONNECTED>),
        send: Some(tsend::<HOST_ONLY, CONNECTED>),
        sendv: Some(tsendv::<HOST_ONLY, CONNECTED>),
        sendmsg: Some(tsendmsg::<HOST_ONLY, CONNECTED>),
        inject: Some(tinject::<HOST_ONLY, CONNECTED>),
        senddata: Some(tsenddata::<HOST_ONLY, CONNECTED>),
        injectdata: Some(tinjectdata::<HOST_ONLY, CONNECTED>),
    }
}

inline_slots! {
    fn trecv(
        ep, start: Out, len: usize, desc: Desc, from: fi_addr_t, tag: u64, ignore: u64,
        context: Context,
    ) {
        ep.plain_recv(Contiguous(start, len, desc), ep.selector(from, Some(tag), ignore), context)
    }

    fn trecvv(
        ep, iov: *const iovec, desc: *mut Desc, count: usize, from: fi_addr_t, tag: u64, ignore: u64,
        context: Context,
    ) {
        ep.plain_recv(Vectored(iov, desc, count), ep.selector(from, Some(tag), ignore), context)
    }

    fn trecvmsg(ep, msg: *const fi_msg_tagged, flags: u64) {
        msg.as_ref().map(|msg| ep.described_recv(msg, Some(msg.tag), flags))
    }

    fn tsend(ep, start: In, len: usize, desc: Desc, to: fi_addr_t, tag: u64, context: Context) {
        ep.plain_send(Contiguous(start, len, desc), to, Header { tag: Some(tag), data: None }, context)
    }

    fn tsendv(
        ep, iov: *const iovec, desc: *mut Desc, count: usize, to: fi_addr_t, tag: u64,
        context: Context,
    ) {
        ep.plain_send(Vectored(iov, desc, count), to, Header { tag: Some(tag), data: None }, context)
    }

    fn tsendmsg(ep, msg: *const fi_msg_tagged, flags: u64) {
        msg.as_ref().map(|msg| ep.described_send(msg, Some(msg.tag), flags))
    }

    fn tinject(ep, start: In, len: usize, to: fi_addr_t, tag: u64) {
        injected(start, len, to, Header { tag: Some(tag), data: None })
    }

    fn tsenddata(
        ep, start: In, len: usize, desc: Desc, data: u64, to: fi_addr_t, tag: u64, context: Context,
    ) {
        let header = Header { tag: Some(tag), data: Some(data) };
        ep.plain_send(Contiguous(start, len, desc), to, header, context)
    }

    fn tinjectdata(ep, start: In, len: usize, data: u64, to: fi_addr_t, tag: u64) {
        injected(start, len, to, Header { tag: Some(tag), data: Some(data) })
    }
}
