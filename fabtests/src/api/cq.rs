//! Completion queues, and the operations that wait on them.

use std::cell::UnsafeCell;
use std::collections::{HashMap, VecDeque};
use std::ffi::{CStr, c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::{self, null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use libfabric_sys::*;
use smallvec::{SmallVec, smallvec};

use super::error::{Error, Result, check};
use super::handle::Handle;
use super::{Buffer, Domain, Fabric};

/// How many entries a read usually asks for.
const BATCH: usize = 16;

/// The source of an error entry, if the provider left that field alone.
pub const UNWRITTEN: fi_addr_t = 0xdead_beef_dead_beef;

/// A completion or an error entry. Whatever the queue's format lacks is zero.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "each is the field of the same name in fi_cq_err_entry")]
pub struct Completion {
    pub flags: u64,
    pub len: usize,
    pub buf: usize,
    pub data: u64,
    pub tag: u64,
    pub olen: usize,
    pub err: c_int,
    /// From `fi_cq_readfrom`, under `FI_SOURCE`.
    pub source: fi_addr_t,
    /// From `fi_cq_strerror`.
    pub reason: String,
    /// The sender's address, if `err` is `FI_EADDRNOTAVAIL`.
    pub err_data: Vec<u8>,
}

/// One posted operation: its context, and the completions that have named it.
#[derive(Clone, Default)]
pub struct Op(Arc<Context>);

#[derive(Default)]
struct Context {
    scratch: Scratch,
    is_receive: AtomicBool,
    completions: Mutex<VecDeque<Completion>>,
}

/// The memory behind a context, which `FI_CONTEXT2` lets the provider use.
#[derive(Default)]
pub(super) struct Scratch(UnsafeCell<[usize; 8]>);

// SAFETY: the provider alone writes it, and it is read only once the operation is over.
unsafe impl Sync for Scratch {}

impl Scratch {
    pub fn context(&self) -> *mut c_void {
        self.0.get().cast()
    }
}

impl Op {
    /// The context of an operation that waits for `counter` to reach `threshold`.
    pub(super) fn triggered(counter: *mut fid_cntr, threshold: usize) -> Op {
        let op = Op::default();
        let trigger = [counter.cast(), ptr::without_provenance_mut(threshold), null_mut()];
        // SAFETY: the scratch memory is large enough, and nobody else has it yet.
        unsafe {
            op.context()
                .cast::<fi_triggered_context>()
                .write(fi_triggered_context { event_type: FI_TRIGGER_THRESHOLD, trigger })
        };
        op
    }

    pub(super) fn context(&self) -> *mut c_void {
        self.0.scratch.context()
    }

    pub(super) fn is_receive(&self) -> bool {
        self.0.is_receive.load(Relaxed)
    }

    pub(super) fn set_receive(&self, is_receive: bool) {
        self.0.is_receive.store(is_receive, Relaxed);
    }

    /// Takes the oldest completion that has been read for it.
    pub fn take(&self) -> Option<Completion> {
        self.0.completions.lock().unwrap().pop_front()
    }

    /// Whether a completion is waiting to be taken.
    pub fn is_done(&self) -> bool {
        !self.0.completions.lock().unwrap().is_empty()
    }

    /// Whether the provider left the context's memory alone. Ask once the operation is over.
    pub fn context_is_untouched(&self) -> bool {
        // SAFETY: the words are initialised, and nothing writes them any more.
        unsafe { self.0.scratch.0.get().read_volatile() == [0; 8] }
    }
}

struct InFlight {
    op: Op,
    _buffers: Vec<Buffer>,
    multi_recv: bool,
}

#[derive(Default)]
struct Requests {
    in_flight: HashMap<usize, InFlight>,
    unsolicited: VecDeque<Completion>,
}

/// A completion queue. Reading it hands each entry to the [`Op`] that it names.
#[derive(Clone)]
pub struct Cq {
    pub(super) handle: Arc<Handle<fid_cq>>,
    requests: Arc<Mutex<Requests>>,
    entry_size: usize,
    with_sources: bool,
}

impl Fabric {
    /// Whether it is safe to sleep on the queue's descriptor.
    pub fn trywait(&self, cq: &Cq) -> Result<()> {
        let fabric = self.0.raw();
        // SAFETY: both are open, and the list has one entry.
        check("fi_trywait", unsafe { call!(fabric, ops.trywait(fabric, &mut cq.handle.fid(), 1)) })
            .map(drop)
    }
}

impl Domain {
    /// Opens a completion queue.
    pub fn cq(&self, format: fi_cq_format, wait_obj: fi_wait_obj, size: usize) -> Result<Cq> {
        self.cq_with(fi_cq_attr { format, wait_obj, size, ..Default::default() })
    }

    pub(super) fn cq_with(&self, mut attr: fi_cq_attr) -> Result<Cq> {
        let domain = self.handle.raw();
        // SAFETY: the domain is open.
        let handle = Handle::open("fi_cq_open", self.clone(), |out| unsafe {
            call!(domain, ops.cq_open(domain, &mut attr, out, null_mut()))
        })?;
        let entry_size = match attr.format {
            FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
            FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
            FI_CQ_FORMAT_MSG => size_of::<fi_cq_msg_entry>(),
            _ => size_of::<fi_cq_entry>(),
        };
        Ok(Cq {
            handle,
            requests: Arc::default(),
            entry_size,
            with_sources: self.info.caps & FI_SOURCE != 0,
        })
    }
}

impl Cq {
    /// Reads what is there, and returns how many entries that was.
    pub fn poll(&self) -> Result<usize> {
        self.poll_up_to(BATCH)
    }

    /// The same, asking for `count` entries.
    pub fn poll_up_to(&self, count: usize) -> Result<usize> {
        match self.read(count, None) {
            Err(Error { code: FI_EAGAIN, .. }) => Ok(0),
            other => other,
        }
    }

    /// Sleeps in `fi_cq_sread` for at least one entry.
    pub fn sread(&self, timeout_ms: i32) -> Result<usize> {
        self.read(BATCH, Some(timeout_ms))
    }

    /// Makes progress without taking an entry.
    pub fn progress(&self) {
        let cq = self.handle.raw();
        // SAFETY: a count of 0 writes nothing.
        unsafe { call!(cq, ops.read(cq, null_mut(), 0)) };
    }

    /// Takes the oldest entry that named no operation in flight, such as a peer's write with data.
    pub fn take_unsolicited(&self) -> Option<Completion> {
        self.requests.lock().unwrap().unsolicited.pop_front()
    }

    /// Wakes a thread that sleeps on the queue.
    pub fn signal(&self) -> Result<()> {
        let cq = self.handle.raw();
        // SAFETY: the queue is open.
        check("fi_cq_signal", unsafe { call!(cq, ops.signal(cq)) }).map(drop)
    }

    /// The descriptor of a queue that was opened with `FI_WAIT_FD`.
    pub fn wait_fd(&self) -> Result<BorrowedFd<'_>> {
        self.handle.wait_fd()
    }

    /// Fails unless `fi_close` answers `FI_EBUSY`.
    #[track_caller]
    pub fn assert_busy(&self) {
        self.handle.assert_busy();
    }

    /// Holds `op` and its buffers until its last completion.
    pub(super) fn track(&self, op: &Op, buffers: Vec<Buffer>, multi_recv: bool) {
        let entry = InFlight { op: op.clone(), _buffers: buffers, multi_recv };
        self.requests.lock().unwrap().in_flight.insert(op.context().addr(), entry);
    }

    /// Releases an operation that the provider refused.
    pub(super) fn untrack(&self, op: &Op) {
        self.requests.lock().unwrap().in_flight.remove(&op.context().addr());
    }

    fn read(&self, most: usize, timeout_ms: Option<i32>) -> Result<usize> {
        // The word after the last entry shows an overrun. Usually both arrays fit on the stack,
        // because some cases poll while there is no memory.
        let words = most * self.entry_size / size_of::<u64>();
        let mut entries: SmallVec<[u64; 8 * BATCH]> = smallvec![UNWRITTEN; words + 1];
        let mut sources: SmallVec<[fi_addr_t; BATCH]> = smallvec![FI_ADDR_NOTAVAIL; most];
        let (cq, buf, from) =
            (self.handle.raw(), entries.as_mut_ptr().cast(), sources.as_mut_ptr());
        // SAFETY: both arrays hold `most` entries.
        let returned = unsafe {
            match (timeout_ms, self.with_sources) {
                (None, false) => call!(cq, ops.read(cq, buf, most)),
                (None, true) => call!(cq, ops.readfrom(cq, buf, most, from)),
                (Some(timeout), false) => call!(cq, ops.sread(cq, buf, most, null(), timeout)),
                (Some(timeout), true) => {
                    call!(cq, ops.sreadfrom(cq, buf, most, from, null(), timeout))
                }
            }
        };
        let fits = returned <= most as isize && entries[words] == UNWRITTEN;
        assert!(fits, "fi_cq_read wrote more than the {most} entries that it was asked for");
        let count = match check("fi_cq_read", returned) {
            Err(Error { code: FI_EAVAIL, .. }) => return self.read_error(),
            other => other?,
        };
        for (index, &source) in sources[..count].iter().enumerate() {
            let mut entry = fi_cq_err_entry::default();
            // SAFETY: the entry is within the batch, and every format is a prefix of an error entry.
            unsafe {
                let start = buf.cast::<u8>().add(index * self.entry_size);
                ptr::copy_nonoverlapping(start, (&raw mut entry).cast(), self.entry_size);
            }
            self.deliver(&entry, source, String::new());
        }
        Ok(count)
    }

    fn read_error(&self) -> Result<usize> {
        let (cq, mut text) = (self.handle.raw(), [0; 256]);
        let mut entry = fi_cq_err_entry { src_addr: UNWRITTEN, ..Default::default() };
        // SAFETY: the entry is of the newest layout, and the text is used before the next read.
        let reason = unsafe {
            check("fi_cq_readerr", call!(cq, ops.readerr(cq, &mut entry, 0)))?;
            let text = call!(
                cq,
                ops.strerror(cq, entry.prov_errno, entry.err_data, text.as_mut_ptr(), text.len())
            );
            if text.is_null() {
                String::new()
            } else {
                CStr::from_ptr(text).to_string_lossy().into()
            }
        };
        assert!(entry.err > 0, "an error entry needs a positive err: {entry:?}");
        self.deliver(&entry, entry.src_addr, reason);
        Ok(1)
    }

    fn deliver(&self, entry: &fi_cq_err_entry, source: fi_addr_t, reason: String) {
        let &fi_cq_err_entry { op_context, flags, len, buf, data, tag, olen, err, .. } = entry;
        let err_data = match err {
            // SAFETY: the entry has just been read, with this much data.
            FI_EADDRNOTAVAIL => unsafe {
                std::slice::from_raw_parts(entry.err_data.cast(), entry.err_data_size)
            },
            _ => &[],
        }
        .to_vec();
        let completion = Completion {
            flags,
            len,
            buf: buf.addr(),
            data,
            tag,
            olen,
            err,
            source,
            reason,
            err_data,
        };
        let mut requests = self.requests.lock().unwrap();
        let Some(InFlight { op, multi_recv, .. }) = requests.in_flight.get(&op_context.addr())
        else {
            return requests.unsolicited.push_back(completion);
        };
        op.0.completions.lock().unwrap().push_back(completion);
        if !multi_recv || flags & FI_MULTI_RECV != 0 {
            requests.in_flight.remove(&op_context.addr());
        }
    }
}
