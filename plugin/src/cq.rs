//! `fid_cq`.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use libfabric_sys::*;
use parking_lot::Mutex;
use weft::Router;
use weft_fabric::handle::{InlineRead, QueueHandle, ReadStart};
use weft_fabric::{Cause, Completion, Error, Polled};

use crate::boundary::{
    ERROR_TEXT_LIMIT, Errno, Result, attempt, cause_of, counted, errno_of, forbid_flags, given,
    put_error_text, put_start, put_text, refuse, require, status, string,
};
use crate::domain::Parent;
use crate::names::{CAPABILITIES, OPERATION_FLAGS};
use crate::object::{self, Class, body, fid_of, table};
use crate::wait::{self, Readiness, Wait, Waitable};
use crate::wait_set::Membership;

pub struct Cq {
    pub parent: Parent,
    pub queue: QueueHandle<Router>,
    api_version: u32,
    wait: Wait,
    set: Membership,
    /// The calls of `fi_cq_signal` so far, and how many of them a sleeper has answered.
    signals: AtomicU64,
    answered_signals: AtomicU64,
    /// The text of the last error, for a caller that brings no buffer.
    error_text: Mutex<[c_char; ERROR_TEXT_LIMIT]>,
}

impl Class for Cq {
    type Head = fid_cq;
    const CLASS: usize = FI_CLASS_CQ;

    fn close(&self) -> Result {
        self.parent.close_with(|_| {
            self.set.leave(self);
            self.queue.close()
        })
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller vouches for it.
        unsafe { self.wait.control(command, argument) }
    }
}

impl Waitable for Cq {
    fn prepare_sleep(&self) -> Result<Readiness> {
        let was_signalled = self.watch_signals();
        let may_sleep = self.queue.try_wait(self.wait.object()?)?;
        let has_news = if may_sleep { was_signalled() } else { self.queue.has_entries()? };
        Ok(Readiness::new(may_sleep, has_news))
    }
}

impl Cq {
    /// What a read of up to `most` entries returns.
    #[inline(always)]
    fn outcome(&self, polled: Polled, most: usize) -> Result<usize> {
        match polled {
            Polled::Read(0) if most > 0 || !self.queue.has_entries()? => Err(Errno(FI_EAGAIN)),
            Polled::Read(count) => Ok(count),
            Polled::Error => Err(Errno(FI_EAVAIL)),
        }
    }

    /// A test for a signal that no earlier sleeper has answered. One signal ends every sleep that
    /// has begun, or else the next.
    fn watch_signals(&self) -> impl Fn() -> bool {
        let answered = self.answered_signals.load(SeqCst);
        move || {
            let signals = self.signals.load(SeqCst);
            signals > answered && {
                self.answered_signals.fetch_max(signals, SeqCst);
                true
            }
        }
    }
}

/// Every format is a prefix of the tagged one, so a format is the size `E` of its entries.
struct Format<E>(E);

impl<E> Format<E> {
    const OPS: fi_ops_cq = fi_ops_cq {
        size: size_of::<fi_ops_cq>(),
        read: Some(Self::read),
        readfrom: Some(Self::readfrom),
        readerr: Some(readerr),
        sread: Some(Self::sread),
        sreadfrom: Some(Self::sreadfrom),
        signal: Some(signal),
        strerror: Some(strerror),
    };

    /// # Safety
    ///
    /// `out`, and `sources` unless it is null, must have room for each completion written.
    #[inline(always)]
    unsafe fn writer(out: *mut c_void, mut sources: *mut fi_addr_t) -> impl FnMut(Completion) {
        let mut out = out.cast::<E>();
        // SAFETY: the caller vouches for the room.
        #[inline(always)]
        move |completion| unsafe {
            let entry = entry_of(&completion);
            out.write_unaligned(ptr::from_ref(&entry).cast::<E>().read());
            out = out.add(1);
            if !sources.is_null() {
                sources.write_unaligned(completion.source.0);
                sources = sources.add(1);
            }
        }
    }

    /// Each step of a read is a function that the one before jumps to.
    #[inline(always)]
    unsafe fn poll<const FROM: bool>(
        cq: *mut fid_cq,
        out: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
    ) -> isize {
        // SAFETY: by the contract. The first step cannot panic.
        unsafe {
            match body::<Cq, _>(cq).queue.start_read() {
                ReadStart::Empty => -(FI_EAGAIN as isize),
                ReadStart::Arrival(read, position) => {
                    Self::poll_small::<FROM>(cq, out, count, position, read, sources)
                }
                ReadStart::Other => Self::poll_any::<FROM>(cq, out, count, sources),
            }
        }
    }

    #[inline(never)]
    #[expect(improper_ctypes_definitions, reason = "the ABI only says that it never unwinds")]
    unsafe extern "C" fn poll_small<const FROM: bool>(
        cq: *mut fid_cq,
        out: *mut c_void,
        count: usize,
        position: usize,
        read: InlineRead<Router>,
        sources: *mut fi_addr_t,
    ) -> isize {
        let sources = if FROM { sources } else { ptr::null_mut() };
        // SAFETY: by the contract.
        unsafe {
            let (queue, writer) = (&body::<Cq, _>(cq).queue, Self::writer(out, sources));
            attempt(
                #[inline(always)]
                || queue.read_small(read, position, count, writer).then_some(1),
            )
            .unwrap_or_else(
                #[inline(always)]
                || Self::poll_any::<FROM>(cq, out, count, sources),
            )
        }
    }

    #[inline(never)]
    unsafe extern "C" fn poll_any<const FROM: bool>(
        cq: *mut fid_cq,
        out: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
    ) -> isize {
        // SAFETY: by the contract.
        counted(
            #[inline(always)]
            || unsafe {
                let cq: &Cq = body(cq);
                let sources = if FROM { sources } else { ptr::null_mut() };
                cq.outcome(cq.queue.read_any(count, Self::writer(out, sources))?, count)
            },
        )
    }

    unsafe extern "C" fn read(cq: *mut fid_cq, out: *mut c_void, count: usize) -> isize {
        // SAFETY: by the contract.
        unsafe { Self::poll::<false>(cq, out, count, ptr::null_mut()) }
    }

    unsafe extern "C" fn readfrom(
        cq: *mut fid_cq,
        out: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
    ) -> isize {
        // SAFETY: by the contract.
        unsafe { Self::poll::<true>(cq, out, count, sources) }
    }

    unsafe extern "C" fn sread(
        cq: *mut fid_cq,
        out: *mut c_void,
        count: usize,
        condition: *const c_void,
        timeout: c_int,
    ) -> isize {
        // SAFETY: by the contract.
        unsafe { Self::sreadfrom(cq, out, count, ptr::null_mut(), condition, timeout) }
    }

    /// fi_cq(3) lets a provider return before a threshold is reached.
    unsafe extern "C" fn sreadfrom(
        cq: *mut fid_cq,
        out: *mut c_void,
        count: usize,
        sources: *mut fi_addr_t,
        _threshold: *const c_void,
        timeout: c_int,
    ) -> isize {
        // SAFETY: by the contract.
        counted(|| unsafe {
            let cq: &Cq = body(cq);
            let (timeout, wakers) = (wait::timeout(timeout), cq.parent.core.wakers());
            let (stop, writer) = (cq.watch_signals(), Self::writer(out, sources));
            match cq.queue.read_blocking(count, timeout, wakers, stop, writer) {
                Err(Error::Interrupted) => Err(Errno(FI_EAGAIN)),
                polled => cq.outcome(polled?, count),
            }
        })
    }
}

#[inline(always)]
fn entry_of(completion: &Completion) -> fi_cq_tagged_entry {
    fi_cq_tagged_entry {
        op_context: ptr::with_exposed_provenance_mut(completion.context),
        flags: completion.flags.bits(),
        len: completion.len,
        buf: ptr::with_exposed_provenance_mut(completion.buffer),
        data: completion.data,
        tag: completion.tag,
    }
}

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let (domain, parent) = Parent::of(domain)?;
        let attr = given(attr)?;
        require(
            attr.wait_cond <= FI_CQ_COND_THRESHOLD || attr.wait_obj == FI_WAIT_NONE,
            FI_EINVAL,
            "no such wait_cond",
        )?;
        forbid_flags(attr.flags & !FI_AFFINITY, FI_ENOSYS, "fi_cq_open", CAPABILITIES)?;
        let ops = match attr.format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => table(&Format::<fi_cq_entry>::OPS),
            FI_CQ_FORMAT_MSG => table(&Format::<fi_cq_msg_entry>::OPS),
            FI_CQ_FORMAT_DATA => table(&Format::<fi_cq_data_entry>::OPS),
            FI_CQ_FORMAT_TAGGED => table(&Format::<fi_cq_tagged_entry>::OPS),
            _ => return Err(refuse(FI_EINVAL, "no such format of completion queue")),
        };
        let cq = Cq {
            parent,
            queue: QueueHandle::open(),
            api_version: domain.api_version,
            wait: Wait::new(attr.wait_obj)?,
            set: Membership::new(attr.wait_obj, attr.wait_set)?,
            signals: AtomicU64::new(0),
            answered_signals: AtomicU64::new(0),
            error_text: Mutex::new([0; _]),
        };
        object::open(out, fid_cq { fid: fid_of::<Cq>(context), ops }, cq)?;
        let cq: &Cq = body(*out);
        cq.set.join(cq, cq.wait.fd()).inspect_err(|_| object::free::<Cq>(*out))
    })
}

/// Programs meet the others in their normal course, some with an uninitialised entry.
fn has_text(cause: Cause) -> bool {
    !matches!(cause, Cause::Truncated | Cause::Canceled | Cause::NoMessage | Cause::UnknownSource)
}

unsafe extern "C" fn readerr(cq: *mut fid_cq, out: *mut fi_cq_err_entry, flags: u64) -> isize {
    // SAFETY: by the contract. The caller's struct is only as long as its version had it.
    counted(|| unsafe {
        let cq: &Cq = body(cq);
        require(!out.is_null(), FI_EINVAL, "the error entry is NULL")?;
        // fi_cq(3) defines none, but one of libfabric's tests names the side that it expects.
        forbid_flags(flags & !(FI_SEND | FI_RECV), FI_EBADFLAGS, "fi_cq_readerr", OPERATION_FLAGS)?;
        let error = cq.queue.take_error()?.ok_or(Errno(FI_EAGAIN))?;
        let fi_cq_tagged_entry { op_context, flags, len, buf, data, tag } =
            entry_of(&error.completion);
        let (olen, err, src_addr) =
            (error.excess, errno_of(error.cause), error.completion.source.0);
        let mut entry = fi_cq_err_entry {
            op_context,
            flags,
            len,
            buf,
            data,
            tag,
            olen,
            err,
            prov_errno: err,
            src_addr,
            ..Default::default()
        };

        let (entry_len, has_buffer) = match cq.api_version {
            version if version < FI_VERSION(1, 5) => {
                (offset_of!(fi_cq_err_entry, err_data_size), false)
            }
            version if version < FI_VERSION(1, 20) => {
                (offset_of!(fi_cq_err_entry, src_addr), (*out).err_data_size > 0)
            }
            _ => (size_of::<fi_cq_err_entry>(), (*out).err_data_size > 0),
        };
        if has_buffer {
            entry.err_data = (*out).err_data;
        }
        let source = error.peer.filter(|_| error.cause == Cause::UnknownSource);
        if has_text(error.cause) || source.is_some() {
            let mut text = cq.error_text.lock();
            let ours = text.as_mut_ptr().cast();
            let room = if has_buffer && entry.err_data != ours {
                (*out).err_data_size
            } else {
                ERROR_TEXT_LIMIT
            };
            entry.err_data = if has_buffer { entry.err_data } else { ours };
            entry.err_data_size = match source {
                Some(source) => {
                    put_start(&cq.parent.domain.config.format.encode(&source), entry.err_data, room)
                }
                None => put_text(&error.to_string(), entry.err_data.cast(), room),
            };
        }
        ptr::copy((&raw const entry).cast::<u8>(), out.cast(), entry_len);
        Ok(1)
    })
}

unsafe extern "C" fn signal(cq: *mut fid_cq) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let cq: &Cq = unsafe { body(cq) };
        cq.signals.fetch_add(1, SeqCst);
        Ok(cq.queue.wake()?)
    })
}

unsafe extern "C" fn strerror(
    _cq: *mut fid_cq,
    errno: c_int,
    data: *const c_void,
    out: *mut c_char,
    len: usize,
) -> *const c_char {
    let text = || match cause_of(errno) {
        Some(cause) if !has_text(cause) => cause.to_string(),
        // SAFETY: by the contract, `data` came with the error. Only some errors bring any.
        Some(cause) => unsafe { string(data.cast()) }
            .map_or(cause.to_string(), |text| text.to_string_lossy().into()),
        None => "unknown error".into(),
    };
    // SAFETY: by the contract.
    unsafe { put_error_text(text, out, len) }
}
