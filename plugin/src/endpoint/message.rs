//! `fi_ops_msg` and `fi_ops_tagged`. Every form comes down to one `send` and one `receive`.

use std::ffi::c_void;
use std::ptr::null_mut;

use libfabric_sys::*;
use weft_fabric::{Addr, Buffer, CompletionLevel, Header, Probe, Receive, Selector};

use super::{Endpoint, INJECTED, checked};
use crate::boundary::{Errno, Result, given, posted};
use crate::object::body;

/// One run of memory, and its descriptor.
struct Run(In, usize, Desc);

const LEVELS: u64 = FI_MATCH_COMPLETE | FI_DELIVERY_COMPLETE | FI_TRANSMIT_COMPLETE;

impl Endpoint {
    /// Tries the usual case first, in which nothing leaves the registers.
    ///
    /// # Safety
    ///
    /// The run must be valid as fi_msg(3) says.
    #[inline(always)]
    unsafe fn send_one(
        &self,
        Run(start, len, desc): Run,
        to: fi_addr_t,
        header: Header,
        flags: u64,
        context: Context,
    ) -> Result {
        if flags & LEVELS == 0
            && self.memory.is_plain_host(start, len, desc)
            && let Some(id) = self.id
            && let Some(mut state) = self.parent.core.enter_at_once()
        {
            // SAFETY: the caller vouches for it.
            let payload = unsafe { std::slice::from_raw_parts(start.cast(), len) };
            let (options, context) = (self.transmit.options(flags), context.expose_provenance());
            if state.send_at_once(id, Addr(to), &header, payload, context, options) {
                return Ok(());
            }
        }
        std::hint::cold_path();
        // SAFETY: the caller vouches for it.
        let buffer = unsafe { self.memory.one(start, len, desc) }?;
        self.send(buffer, to, header, flags, context)
    }

    /// # Safety
    ///
    /// As for [`Self::send_one`].
    #[inline(always)]
    unsafe fn receive_one(
        &self,
        Run(start, len, desc): Run,
        selector: Selector,
        flags: u64,
        context: Context,
    ) -> Result {
        if self.memory.is_plain_host(start, len, desc)
            && let Some(id) = self.id
            && let Some(mut state) = self.parent.core.enter_at_once()
        {
            // SAFETY: the caller vouches for it.
            let buffer = unsafe { Buffer::host(start.cast(), len) };
            let (options, context) = (self.receive.options(flags), context.expose_provenance());
            if state.receive_at_once(id, &selector, Receive { buffer, context, options }).is_none()
            {
                return Ok(());
            }
        }
        std::hint::cold_path();
        // SAFETY: the caller vouches for it.
        let buffer = unsafe { self.memory.one(start, len, desc) }?;
        // A copy, so that the usual case need not keep the selector in memory.
        let Selector { from, tag, ignore } = selector;
        self.receive(buffer, Selector { from, tag, ignore }, flags, context)
    }

    #[inline(never)]
    fn send(
        &self,
        buffer: Buffer,
        to: fi_addr_t,
        header: Header,
        flags: u64,
        context: *mut c_void,
    ) -> Result {
        let level = match flags & LEVELS {
            0 => CompletionLevel::Inject,
            FI_TRANSMIT_COMPLETE => CompletionLevel::Transmit,
            levels if levels & FI_MATCH_COMPLETE == 0 => CompletionLevel::Delivery,
            _ => CompletionLevel::Match,
        };
        let (options, context) = (self.transmit.options(flags), context.expose_provenance());
        self.call(|state, id| state.send(id, Addr(to), header, level, buffer, context, options))
    }

    #[inline(always)]
    fn selector(&self, from: fi_addr_t, tag: Option<u64>, ignore: u64) -> Selector {
        Selector {
            from: if self.is_directed { Addr(from) } else { Addr::UNSPECIFIED },
            tag,
            ignore,
        }
    }

    /// A default of `FI_MULTI_RECV` is meant for untagged receives.
    #[inline(always)]
    fn tagged_defaults(&self) -> u64 {
        self.receive.defaults & !FI_MULTI_RECV
    }

    #[inline(never)]
    fn receive(
        &self,
        buffer: Buffer,
        selector: Selector,
        flags: u64,
        context: *mut c_void,
    ) -> Result {
        let (options, context) = (self.receive.options(flags), context.expose_provenance());
        self.call(|state, id| state.receive(id, selector, Receive { buffer, context, options }))
    }

    /// # Safety
    ///
    /// `msg` must be valid as fi_tagged(3) says.
    #[inline(always)]
    unsafe fn send_described(&self, msg: &fi_msg_tagged, tag: Option<u64>, flags: u64) -> Result {
        // SAFETY: the caller vouches for it.
        let buffer = unsafe { self.memory.vector(msg.msg_iov, msg.iov_count, msg.desc) }?;
        let data = (flags & FI_REMOTE_CQ_DATA != 0).then_some(msg.data);
        self.send(buffer, msg.addr, Header { tag, data }, checked(flags)?, msg.context)
    }

    /// # Safety
    ///
    /// As for [`Self::send_described`].
    unsafe fn receive_described(
        &self,
        msg: &fi_msg_tagged,
        tag: Option<u64>,
        flags: u64,
    ) -> Result {
        const PEEK_CLAIM: u64 = FI_PEEK | FI_CLAIM;
        const PEEK_DISCARD: u64 = FI_PEEK | FI_DISCARD;
        const CLAIM_DISCARD: u64 = FI_CLAIM | FI_DISCARD;
        let (flags, context) = (checked(flags)?, msg.context.expose_provenance());
        let selector = self.selector(msg.addr, tag, msg.ignore);
        // SAFETY: the caller vouches for it.
        let buffer = || unsafe { self.memory.vector(msg.msg_iov, msg.iov_count, msg.desc) };
        let probe = |probe| self.call(|state, id| state.probe(id, selector, probe, context));
        match flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) {
            0 => self.receive(buffer()?, selector, flags, msg.context),
            FI_PEEK => probe(Probe::Peek),
            PEEK_CLAIM => probe(Probe::Claim),
            PEEK_DISCARD => probe(Probe::Discard),
            FI_CLAIM => {
                let receive =
                    Receive { buffer: buffer()?, context, options: self.receive.options(flags) };
                self.call(|state, id| state.receive_claimed(id, receive))
            }
            CLAIM_DISCARD => self.call(|state, id| state.discard_claimed(id, context)),
            _ => Err(Errno(FI_EBADFLAGS)),
        }
    }
}

fn untagged(&fi_msg { msg_iov, desc, iov_count, addr, context, data }: &fi_msg) -> fi_msg_tagged {
    fi_msg_tagged { msg_iov, desc, iov_count, addr, context, data, tag: 0, ignore: 0 }
}

/// Defines slots whose first argument is the endpoint, and which post one operation.
macro_rules! slots {
    ($(fn $name:ident($endpoint:ident $(, $argument:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        unsafe extern "C" fn $name($endpoint: *mut fid_ep $(, $argument: $type)*) -> isize {
            // SAFETY: by the contract.
            posted(#[inline(always)] || unsafe {
                let $endpoint: &Endpoint = body($endpoint);
                $body
            })
        }
    )*};
}
pub(super) use slots;

pub(super) type In = *const c_void;
pub(super) type Out = *mut c_void;
pub(super) type Desc = *mut c_void;
pub(super) type Context = *mut c_void;

pub static UNTAGGED: fi_ops_msg = fi_ops_msg {
    size: size_of::<fi_ops_msg>(),
    recv: Some(recv),
    recvv: Some(recvv),
    recvmsg: Some(recvmsg),
    send: Some(send),
    sendv: Some(sendv),
    sendmsg: Some(sendmsg),
    inject: Some(inject),
    senddata: Some(senddata),
    injectdata: Some(injectdata),
};

slots! {
    fn recv(ep, start: Out, len: usize, desc: Desc, from: fi_addr_t, context: Context) {
        ep.receive_one(Run(start, len, desc), ep.selector(from, None, 0), ep.receive.defaults, context)
    }

    fn recvv(ep, iov: *const iovec, desc: *mut Desc, count: usize, from: fi_addr_t, context: Context) {
        let buffer = ep.memory.vector(iov, count, desc)?;
        ep.receive(buffer, ep.selector(from, None, 0), ep.receive.defaults, context)
    }

    fn recvmsg(ep, msg: *const fi_msg, flags: u64) {
        ep.receive_described(&untagged(given(msg)?), None, flags)
    }

    fn send(ep, start: In, len: usize, desc: Desc, to: fi_addr_t, context: Context) {
        ep.send_one(Run(start, len, desc), to, Header::default(), ep.transmit.defaults, context)
    }

    fn sendv(ep, iov: *const iovec, desc: *mut Desc, count: usize, to: fi_addr_t, context: Context) {
        let buffer = ep.memory.vector(iov, count, desc)?;
        ep.send(buffer, to, Header::default(), ep.transmit.defaults, context)
    }

    fn sendmsg(ep, msg: *const fi_msg, flags: u64) {
        ep.send_described(&untagged(given(msg)?), None, flags)
    }

    fn inject(ep, start: In, len: usize, to: fi_addr_t) {
        ep.send_one(Run(start, len, null_mut()), to, Header::default(), INJECTED, null_mut())
    }

    fn senddata(ep, start: In, len: usize, desc: Desc, data: u64, to: fi_addr_t, context: Context) {
        let header = Header { tag: None, data: Some(data) };
        ep.send_one(Run(start, len, desc), to, header, ep.transmit.defaults, context)
    }

    fn injectdata(ep, start: In, len: usize, data: u64, to: fi_addr_t) {
        let header = Header { tag: None, data: Some(data) };
        ep.send_one(Run(start, len, null_mut()), to, header, INJECTED, null_mut())
    }
}

pub static TAGGED: fi_ops_tagged = fi_ops_tagged {
    size: size_of::<fi_ops_tagged>(),
    recv: Some(trecv),
    recvv: Some(trecvv),
    recvmsg: Some(trecvmsg),
    send: Some(tsend),
    sendv: Some(tsendv),
    sendmsg: Some(tsendmsg),
    inject: Some(tinject),
    senddata: Some(tsenddata),
    injectdata: Some(tinjectdata),
};

slots! {
    fn trecv(
        ep, start: Out, len: usize, desc: Desc, from: fi_addr_t, tag: u64, ignore: u64,
        context: Context,
    ) {
        let selector = ep.selector(from, Some(tag), ignore);
        ep.receive_one(Run(start, len, desc), selector, ep.tagged_defaults(), context)
    }

    fn trecvv(
        ep, iov: *const iovec, desc: *mut Desc, count: usize, from: fi_addr_t, tag: u64,
        ignore: u64, context: Context,
    ) {
        let selector = ep.selector(from, Some(tag), ignore);
        ep.receive(ep.memory.vector(iov, count, desc)?, selector, ep.tagged_defaults(), context)
    }

    fn trecvmsg(ep, msg: *const fi_msg_tagged, flags: u64) {
        let msg = given(msg)?;
        ep.receive_described(msg, Some(msg.tag), flags)
    }

    fn tsend(ep, start: In, len: usize, desc: Desc, to: fi_addr_t, tag: u64, context: Context) {
        let header = Header { tag: Some(tag), data: None };
        ep.send_one(Run(start, len, desc), to, header, ep.transmit.defaults, context)
    }

    fn tsendv(
        ep, iov: *const iovec, desc: *mut Desc, count: usize, to: fi_addr_t, tag: u64,
        context: Context,
    ) {
        let header = Header { tag: Some(tag), data: None };
        ep.send(ep.memory.vector(iov, count, desc)?, to, header, ep.transmit.defaults, context)
    }

    fn tsendmsg(ep, msg: *const fi_msg_tagged, flags: u64) {
        let msg = given(msg)?;
        ep.send_described(msg, Some(msg.tag), flags)
    }

    fn tinject(ep, start: In, len: usize, to: fi_addr_t, tag: u64) {
        let header = Header { tag: Some(tag), data: None };
        ep.send_one(Run(start, len, null_mut()), to, header, INJECTED, null_mut())
    }

    fn tsenddata(
        ep, start: In, len: usize, desc: Desc, data: u64, to: fi_addr_t, tag: u64, context: Context,
    ) {
        let header = Header { tag: Some(tag), data: Some(data) };
        ep.send_one(Run(start, len, desc), to, header, ep.transmit.defaults, context)
    }

    fn tinjectdata(ep, start: In, len: usize, data: u64, to: fi_addr_t, tag: u64) {
        let header = Header { tag: Some(tag), data: Some(data) };
        ep.send_one(Run(start, len, null_mut()), to, header, INJECTED, null_mut())
    }
}
