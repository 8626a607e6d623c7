//! Queueing CUDA copies so that they stay on the copy engines.
//!
//! The driver gives a short upload to the compute engine. If another process used that engine
//! last, the GPU first switches contexts, which takes 140 µs. A copy of two or more rows always
//! goes to a copy engine, which serves all processes at once.

use std::ptr::{null, null_mut};

use cudarc::driver::sys::{self, CUdeviceptr, CUmemcpyAttributes, CUstream};

use super::byte_table;
use super::call::{cu, relaxed, symbol};
use crate::driver::interface::{BATCH_LIMIT, Stream, Transfer};
use crate::error::Result;

/// The longest upload that the driver gives to the compute engine.
const COMPUTE_ENGINE_LIMIT: usize = 24 << 10;

/// A batch may run on the compute engine. With this many copies the traffic is a stream, not an
/// exchange, and the five-fold saving on each is worth the risk of one switch.
const WORTH_A_SWITCH: usize = 16;

/// A longer copy takes more time than queueing it by itself does.
const ROW_LIMIT: usize = 4 << 20;

/// Any two copies are rows, but seldom of one allocation.
const FEWEST_ROWS: usize = 3;

/// The widest distance between rows that every GPU takes.
const PITCH_LIMIT: usize = i32::MAX as usize;

fn is_short_upload(transfer: &Transfer) -> bool {
    transfer.is_upload && transfer.len <= COMPUTE_ENGINE_LIMIT
}

/// # Safety
/// Both ranges stay valid until the stream has passed the copy.
pub unsafe fn single(batch: Option<BatchCall>, stream: &Stream, transfer: &Transfer) -> Result<()> {
    let Transfer { to, from, len, .. } = *transfer;
    // SAFETY: every call stays within the two ranges.
    unsafe {
        let is_queued = is_short_upload(transfer)
            && match len {
                1 => batch.is_some_and(|batch| from_table(batch, stream, transfer)),
                _ => as_rows(stream, transfer).is_ok(),
            };
        if is_queued {
            Ok(())
        } else {
            cu!(cuMemcpyAsync(to as u64, from as u64, len, stream.raw as _))
        }
    }
}

/// Uploads one byte by way of the stream's [byte table](byte_table), if it has one.
///
/// # Safety
/// As for [`single`], and the transfer is an upload.
unsafe fn from_table(batch: BatchCall, stream: &Stream, transfer: &Transfer) -> bool {
    let Some(table) = stream.byte_table.get_or_init(|| byte_table::create().ok()) else {
        return false;
    };
    // SAFETY: an upload's source may be read now, and the table lives as long as the stream.
    unsafe {
        let from = table.closed.start + usize::from(*(transfer.from as *const u8));
        batch.queue(stream, &[Transfer { from, is_upload: false, ..*transfer }; 2])
    }
}

/// Equal copies at even distances, which one call can queue and a copy engine makes.
#[derive(Clone, Copy)]
struct Rows {
    first: Transfer,
    count: usize,
    to_pitch: usize,
    from_pitch: usize,
}

impl Rows {
    /// The leading `transfers`, as far as they are rows.
    fn leading(transfers: &[Transfer]) -> Option<Rows> {
        let [first, second, ..] = *transfers else { return None };
        let pitch = |start: usize, next: usize| {
            next.checked_sub(start).filter(|pitch| (first.len..=PITCH_LIMIT).contains(pitch))
        };
        let (to_pitch, from_pitch) = (pitch(first.to, second.to)?, pitch(first.from, second.from)?);
        let is_row = |&(row, copy): &(usize, &Transfer)| {
            (copy.to, copy.from, copy.len)
                == (first.to + row * to_pitch, first.from + row * from_pitch, first.len)
        };
        let count = transfers.iter().enumerate().take_while(is_row).count();
        Some(Rows { first, count, to_pitch, from_pitch })
    }

    /// # Safety
    /// Every row stays valid until the stream has passed the copy.
    unsafe fn queue(self, stream: &Stream) -> Result<()> {
        let rows = sys::CUDA_MEMCPY2D {
            srcXInBytes: 0,
            srcY: 0,
            srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            srcHost: null(),
            srcDevice: self.first.from as u64,
            srcArray: null_mut(),
            srcPitch: self.from_pitch,
            dstXInBytes: 0,
            dstY: 0,
            dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_UNIFIED,
            dstHost: null_mut(),
            dstDevice: self.first.to as u64,
            dstArray: null_mut(),
            dstPitch: self.to_pitch,
            WidthInBytes: self.first.len,
            Height: self.count,
        };
        // SAFETY: the caller's promise.
        unsafe { cu!(cuMemcpy2DAsync_v2(&rows, stream.raw as _)) }
    }
}

/// Queues all of `transfers`, unless they are better queued singly or the driver refuses.
///
/// # Safety
/// As for [`single`].
pub unsafe fn several(batch: Option<BatchCall>, stream: &Stream, transfers: &[Transfer]) -> bool {
    let (mut rest, mut loose) = (transfers, Vec::new());
    while let [first, ..] = rest {
        // Messages from or into an array of buffers. The driver refuses rows of several allocations.
        let rows =
            Rows::leading(rest).filter(|rows| rows.count >= FEWEST_ROWS && first.len <= ROW_LIMIT);
        let count = rows.map_or(1, |rows| rows.count);
        // SAFETY: the caller's promise.
        if rows.is_none_or(|rows| unsafe { rows.queue(stream) }.is_err()) {
            loose.extend_from_slice(&rest[..count]);
        }
        rest = &rest[count..];
    }
    // SAFETY: the caller's promise.
    unsafe {
        (loose.len() >= WORTH_A_SWITCH && batch.is_some_and(|call| call.queue(stream, &loose)))
            || (loose.len() < transfers.len()
                && loose.iter().all(|transfer| single(batch, stream, transfer).is_ok()))
    }
}

/// Copies at least two bytes as equal rows that follow one another.
///
/// # Safety
/// As for [`single`].
unsafe fn as_rows(stream: &Stream, transfer: &Transfer) -> Result<()> {
    let Transfer { to, from, len, .. } = *transfer;
    let queue = |offset: usize, width: usize, count: usize| {
        let first = Transfer { to: to + offset, from: from + offset, len: width, ..*transfer };
        // SAFETY: the rows lie within the caller's ranges.
        unsafe { Rows { first, count, to_pitch: width, from_pitch: width }.queue(stream) }
    };
    // Rows must be equal, and a pitch of 0 means "the width", not "the same row again".
    // A row costs about 10 ns and a second call 2 µs, so a fair number of rows is still a gain.
    match (2..=len.min(127)).find(|&height| len.is_multiple_of(height)) {
        Some(height) => queue(0, len / height, height),
        None => queue(0, len / 2, 2).and_then(|()| queue(len - 2, 1, 2)),
    }
}

type Addresses = *const CUdeviceptr;
type Sizes = *const usize;
type Attributes = *const CUmemcpyAttributes;
type Batch12 = unsafe extern "C" fn(
    Addresses,
    Addresses,
    Sizes,
    usize,
    Attributes,
    Sizes,
    usize,
    *mut usize,
    CUstream,
) -> i32;
type Batch13 = unsafe extern "C" fn(
    Addresses,
    Addresses,
    Sizes,
    usize,
    Attributes,
    Sizes,
    usize,
    CUstream,
) -> i32;

/// `cuMemcpyBatchAsync`, which came with CUDA 12.8 and lost a parameter in 13.0.
#[derive(Clone, Copy)]
pub enum BatchCall {
    Cuda12(Batch12),
    Cuda13(Batch13),
}

impl BatchCall {
    pub fn find() -> Option<BatchCall> {
        let newer = symbol("cuMemcpyBatchAsync_v2").map(BatchCall::Cuda13);
        newer.or_else(|| symbol("cuMemcpyBatchAsync").map(BatchCall::Cuda12))
    }

    /// # Safety
    /// As for [`single`].
    unsafe fn queue(self, stream: &Stream, transfers: &[Transfer]) -> bool {
        let count = transfers.len();
        if count > BATCH_LIMIT {
            return false;
        }
        let (mut to, mut from, mut len) = ([0; BATCH_LIMIT], [0; BATCH_LIMIT], [0; BATCH_LIMIT]);
        for (index, transfer) in transfers.iter().enumerate() {
            to[index] = transfer.to as u64;
            from[index] = transfer.from as u64;
            len[index] = transfer.len;
        }
        // SAFETY: a zeroed location is the valid "none".
        let nowhere = unsafe { std::mem::zeroed() };
        let attributes = CUmemcpyAttributes {
            srcAccessOrder: sys::CUmemcpySrcAccessOrder::CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
            srcLocHint: nowhere,
            dstLocHint: nowhere,
            flags: sys::CUmemcpyFlags::CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE as u32,
        };
        let (to, from, len, stream) = (to.as_ptr(), from.as_ptr(), len.as_ptr(), stream.raw as _);
        let _relaxed = relaxed();
        // SAFETY: the arrays hold `count` entries, whose ranges the caller vouches for.
        let code = unsafe {
            match self {
                Self::Cuda12(call) => {
                    call(to, from, len, count, &attributes, &0, 1, &mut 0, stream)
                }
                Self::Cuda13(call) => call(to, from, len, count, &attributes, &0, 1, stream),
            }
        };
        code == 0
    }
}
