//! `fi_ops_msg` and `fi_ops_tagged`. Every form comes down to a [`Send`] or a [`Recv`].

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;

use libfabric_sys::*;
use weft_fabric::{
    Addr, Buffer, CompletionLevel, Header, Probe, Receive, SMALL_MESSAGE, Selector, SendForm,
};

use super::buffer::{Contiguous, Local, Memory, Vectored};
use super::flags::{RECEIVE, SEND, UNREPORTED};
use super::slots::{Context, Desc, In, Out, Post, inline_slots};
use super::state::{Endpoint, op_flags};
use crate::boundary::{Result, refuse};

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
    unsafe fn try_inline(self, endpoint: &Endpoint, memory: Memory) -> bool {
        let Self { local, to, header, flags, context } = self;
        if flags & (LEVELS | !SEND) == 0
            // SAFETY: the caller vouches for the memory.
            && let Some((start, len)) = unsafe { local.host(memory, SMALL_MESSAGE) }
            && let Some(core) = endpoint.core.get()
        {
            // SAFETY: likewise.
            let payload = unsafe { std::slice::from_raw_parts(start, len) };
            core.send_inline(
                SendForm::Small,
                Addr(to),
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
        endpoint.send(unsafe { local.buffer(endpoint.memory) }?, to, header, flags, context)
    }
}

impl Post for Inject {
    /// An endpoint that counts its sends has no inline path.
    #[inline(always)]
    unsafe fn try_inline(self, endpoint: &Endpoint, memory: Memory) -> bool {
        // SAFETY: the caller vouches for it.
        unsafe { self.0.try_inline(endpoint, memory) }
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
    unsafe fn try_inline(self, endpoint: &Endpoint, memory: Memory) -> bool {
        let Self { local, selector, flags, context } = self;
        if flags & (PROBES | FI_MATCH_COMPLETE | !RECEIVE) == 0
            // SAFETY: the caller vouches for the memory.
            && let Some((start, len)) = unsafe { local.host(memory, INLINE_RECEIVE_LIMIT) }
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
            // SAFETY: the caller vouches for the memory.
            0 | FI_CLAIM => unsafe { local.buffer(endpoint.memory) }?,
            _ => Buffer::default(),
        };
        endpoint.receive(buffer, selector, flags, context)
    }
}

impl Endpoint {
    #[inline(never)]
    fn send(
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
        let (core, context) = (self.core_for(flags, SEND)?, context.expose_provenance());
        Ok(core.send(Addr(to), header, level, buffer, context, op_flags(flags))?)
    }

    #[inline(never)]
    fn receive(&self, buffer: Buffer, selector: Selector, flags: u64, context: Context) -> Result {
        const PEEK_CLAIM: u64 = FI_PEEK | FI_CLAIM;
        const PEEK_DISCARD: u64 = FI_PEEK | FI_DISCARD;
        const CLAIM_DISCARD: u64 = FI_CLAIM | FI_DISCARD;
        let (core, context) = (self.core_for(flags, RECEIVE)?, context.expose_provenance());
        let receive = Receive { buffer, context, flags: op_flags(flags) };
        Ok(match flags & PROBES {
            0 => core.receive(selector, receive),
            FI_PEEK => core.probe(selector, Probe::Peek, context),
            PEEK_CLAIM => core.probe(selector, Probe::Claim, context),
            PEEK_DISCARD => core.probe(selector, Probe::Discard, context),
            FI_CLAIM => core.receive_claimed(receive),
            CLAIM_DISCARD => core.discard_claimed(context),
            _ => {
                return Err(refuse(
                    FI_EBADFLAGS,
                    "FI_DISCARD goes with either FI_PEEK or FI_CLAIM",
                ));
            }
        }?)
    }

    /// A send by a call that takes no flags.
    #[inline(always)]
    fn plain_send<L>(&self, local: L, to: fi_addr_t, header: Header, context: Context) -> Send<L> {
        Send { local, to, header, flags: self.transmit.implied(), context }
    }

    /// A receive by a call that takes no flags.
    #[inline(always)]
    fn plain_recv<L>(&self, local: L, selector: Selector, context: Context) -> Recv<L> {
        // A default of `FI_MULTI_RECV` is meant for untagged receives.
        let multi = if selector.tag.is_none() { FI_MULTI_RECV } else { 0 };
        Recv {
            local,
            selector,
            flags: self.receive.implied() & (FI_COMPLETION | UNREPORTED | multi),
            context,
        }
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
        Selector { from: Addr(from | self.ignored_source_bits), tag, ignore }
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

/// The tables of untagged and tagged calls for an endpoint with this kind of memory.
pub fn tables(memory: Memory) -> &'static (fi_ops_msg, fi_ops_tagged) {
    static HOST_ONLY: (fi_ops_msg, fi_ops_tagged) = (untagged_ops::<true>(), tagged_ops::<true>());
    static ANY: (fi_ops_msg, fi_ops_tagged) = (untagged_ops::<false>(), tagged_ops::<false>());
    if memory.has_devices() { &ANY } else { &HOST_ONLY }
}

pub const fn untagged_ops<const HOST_ONLY: bool>() -> fi_ops_msg {
    fi_ops_msg {
        size: size_of::<fi_ops_msg>(),
        recv: Some(recv::<HOST_ONLY>),
        recvv: Some(recvv::<HOST_ONLY>),
        recvmsg: Some(recvmsg::<HOST_ONLY>),
        send: Some(send::<HOST_ONLY>),
        sendv: Some(sendv::<HOST_ONLY>),
        sendmsg: Some(sendmsg::<HOST_ONLY>),
        inject: Some(inject::<HOST_ONLY>),
        senddata: Some(senddata::<HOST_ONLY>),
        injectdata: Some(injectdata::<HOST_ONLY>),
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

pub const fn tagged_ops<const HOST_ONLY: bool>() -> fi_ops_tagged {
    fi_ops_tagged {
        size: size_of::<fi_ops_tagged>(),
        recv: Some(trecv::<HOST_ONLY>),
        recvv: Some(trecvv::<HOST_ONLY>),
        recvmsg: Some(trecvmsg::<HOST_ONLY>),
        send: Some(tsend::<HOST_ONLY>),
        sendv: Some(tsendv::<HOST_ONLY>),
        sendmsg: Some(tsendmsg::<HOST_ONLY>),
        inject: Some(tinject::<HOST_ONLY>),
        senddata: Some(tsenddata::<HOST_ONLY>),
        injectdata: Some(tinjectdata::<HOST_ONLY>),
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
