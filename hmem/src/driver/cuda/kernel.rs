//! The kernel that makes a list of copies: loading it, and launching it.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys;

use super::call::cu;
use super::module::{Function, Image, context_id};
use crate::driver::interface::Transfer;
use crate::error::{Error, Result, log_failure};

const PROGRAM: &CStr =
    match CStr::from_bytes_with_nul(concat!(include_str!("copy_list.ptx"), "\0").as_bytes()) {
        Ok(program) => program,
        Err(_) => panic!("the program has a NUL in it"),
    };

/// The most copies in one launch. The list is an argument, and those take up to 4 KiB.
pub const LIST_LIMIT: usize = 168;

// The program is written for these numbers.
const WARPS: usize = 7;
const TILE: usize = 2048;
const STREAM_LIMIT: u32 = 1024;

/// Enough to keep the memory of a large GPU busy. It is prime, so that evenly spaced targets fall
/// to different warps.
const BLOCK_LIMIT: usize = 251;

const NOT_READY: i32 = sys::CUresult::CUDA_ERROR_NOT_READY as i32;

static IS_DISABLED: AtomicBool = AtomicBool::new(false);

/// By context id. The code goes away with its context.
static PROGRAMS: Mutex<BTreeMap<u64, Program>> = Mutex::new(BTreeMap::new());

enum Program {
    Compiled(Image),
    Loaded { function: Function, free_numbers: Vec<u32> },
    Failed(Error),
}

fn programs() -> MutexGuard<'static, BTreeMap<u64, Program>> {
    PROGRAMS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps this process from compiling the kernel, and from using it on further streams.
pub fn disable() {
    IS_DISABLED.store(true, Ordering::Relaxed);
}

/// Compiles the kernel for the current context, which waits for nothing on the GPU.
pub fn compile() -> Result<()> {
    if !IS_DISABLED.load(Ordering::Relaxed) {
        let program = Image::compile(PROGRAM).map_or_else(Program::Failed, Program::Compiled);
        programs().insert(context_id()?, program);
    }
    Ok(())
}

/// Loads the kernel, if it is compiled. That waits for all running kernels.
pub fn load() -> Result<()> {
    if let Some(program) = programs().get_mut(&context_id()?)
        && let Program::Compiled(image) = program
    {
        *program = match image.load().and_then(|module| module.function(c"copy_list")) {
            Ok(function) => Program::Loaded { function, free_numbers: (0..STREAM_LIMIT).collect() },
            Err(error) => Program::Failed(error),
        };
    }
    Ok(())
}

/// A stream that runs nothing but the kernel. Its methods need its context to be current.
pub struct KernelStream {
    raw: usize,
    function: Function,
    /// Which of the program's counters are this stream's.
    number: u32,
}

impl KernelStream {
    /// `None` while the kernel has yet to be [loaded](load).
    pub fn create() -> Result<Option<KernelStream>> {
        let (id, mut programs) = (context_id()?, programs());
        let program = programs.get_mut(&id).filter(|_| !IS_DISABLED.load(Ordering::Relaxed));
        let (function, free_numbers) = match program {
            Some(Program::Loaded { function, free_numbers }) => (*function, free_numbers),
            Some(Program::Compiled(_)) => return Ok(None),
            Some(Program::Failed(error)) => return Err(error.clone()),
            None => return Err(Error::Unsupported("the kernel is turned off or not supported")),
        };
        let number = free_numbers.pop().ok_or(Error::Unsupported("too many streams use it"))?;

        // The driver rounds this to its highest priority. The kernel's blocks then get their turn
        // as soon as some of the application's end.
        let priority = -100;
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the output is a local.
        unsafe { cu!(cuStreamCreateWithPriority(&mut raw, flags, priority)) }
            .inspect_err(|_| free_numbers.push(number))?;
        Ok(Some(KernelStream { raw: raw as usize, function, number }))
    }

    /// Queues up to [`LIST_LIMIT`] copies, none of which reads what another writes.
    ///
    /// # Safety
    /// Every range is [reachable](super::classify::reachable), and so is `status`. The ranges stay
    /// so until the launch is done or revoked, and `status` until the stream has passed it.
    pub unsafe fn launch(&self, transfers: &[Transfer], mut status: usize) -> Result<()> {
        let mut list = [[0usize; 3]; LIST_LIMIT];
        for (entry, transfer) in list[..transfers.len()].iter_mut().zip(transfers) {
            *entry = [transfer.to, transfer.from, transfer.len];
        }
        let tiles: usize = transfers.iter().map(|transfer| transfer.len.div_ceil(TILE)).sum();
        let (blocks, threads) = (BLOCK_LIMIT.min((tiles / WARPS) | 1) as u32, 32 * WARPS as u32);
        let (mut count, mut number) = (transfers.len() as u32, self.number);
        let mut arguments = [
            (&raw mut list).cast(),
            (&raw mut status).cast(),
            (&raw mut count).cast(),
            (&raw mut number).cast(),
        ];
        let (function, stream) = (self.function.0 as _, self.raw as _);
        let (arguments, extra) = (arguments.as_mut_ptr(), null_mut());
        // SAFETY: the arguments are those that the program declares, and the caller vouches for
        // the addresses in them.
        unsafe {
            cu!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, extra))
        }
    }

    /// Whether the stream has passed every launch.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: the stream is live.
        match unsafe { cu!(cuStreamQuery(self.raw as _)) } {
            Err(Error::Call { code: NOT_READY, .. }) => Ok(false),
            other => other.map(|()| true),
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamSynchronize(self.raw as _)) }
    }

    /// Waits for the launches, and destroys the stream.
    pub fn destroy(self) -> Result<()> {
        log_failure(self.synchronize());
        // SAFETY: the stream is live.
        unsafe { cu!(cuStreamDestroy_v2(self.raw as _)) }?;
        if let Some(Program::Loaded { free_numbers, .. }) = programs().get_mut(&context_id()?) {
            free_numbers.push(self.number);
        }
        Ok(())
    }
}
