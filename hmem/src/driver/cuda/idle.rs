//! Finding out whether a context is idle, without ending a graph capture.
//!
//! Unmapping, unpinning and loading code all wait for the running kernels, and meanwhile hold up
//! every other CUDA call. If a kernel is waiting for a message, that is a deadlock, so Weft makes
//! these calls only when the context is idle.
//!
//! The calls that CUDA offers for asking end any capture, in every mode. Unloading a module does
//! not, and it waits for the kernels without holding up other calls. So each context gets a stock
//! of empty modules, and a *probe* unloads one of them on a thread of its own. If that returns
//! promptly, the context is idle, and the stock is refilled. The copy kernel is loaded with it.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cudarc::driver::sys;

use super::call::{cu, symbol};
use super::kernel;
use super::module::{Image, Module, context_id};
use crate::error::{Error, Result, log_failure};

const EMPTY_MODULE: &CStr = c".version 6.0\n.target sm_70\n.address_size 64\n";

/// Long enough for an idle GPU to say so, even if it must first switch to this process.
const TIMEOUT: Duration = Duration::from_micros(400);

/// Each probe that finds the context busy uses up a module, and makes the pause before the next
/// probe longer by this factor. With these numbers a stock lasts through 17 busy hours.
const STOCK: usize = 64;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const PAUSE_GROWTH: f64 = 1.25;

const NOT_READY: i32 = sys::CUresult::CUDA_ERROR_NOT_READY as i32;

/// By context id. The modules go away with their context.
static STOCKS: Mutex<BTreeMap<u64, Stock>> = Mutex::new(BTreeMap::new());

struct Stock {
    image: Image,
    modules: Vec<Module>,
    /// Until then the context is taken to be busy.
    next_probe: Instant,
}

/// Gives the current context its stock, if it has none. Do this as early as possible: see
/// [`Stock::fill_first`].
pub fn prepare() -> Result<()> {
    with_stock(|stock| {
        if stock.modules.is_empty() && Instant::now() >= stock.next_probe {
            stock.fill_first()?;
        }
        Ok(())
    })
}

/// Whether the current context has work running or queued. A probe that finds it so is left in
/// `probe`, and must be joined before the context is released.
pub fn is_busy(probe: &mut Option<JoinHandle<()>>) -> Result<bool> {
    if probe.as_ref().is_some_and(|thread| !thread.is_finished()) {
        return Ok(true);
    }
    with_stock(|stock| {
        if Instant::now() < stock.next_probe {
            return Ok(true);
        }
        let Some(module) = stock.modules.pop() else {
            return stock.fill_first().map(|()| stock.modules.is_empty());
        };
        *probe = unload_promptly(module)?;
        match probe {
            None => stock.fill()?,
            Some(_) => stock.pause(STOCK - 1 - stock.modules.len()),
        }
        Ok(probe.is_some())
    })
}

fn with_stock<T>(action: impl FnOnce(&mut Stock) -> Result<T>) -> Result<T> {
    if symbol::<*const ()>("cuCtxRecordEvent").is_none() {
        return Err(Error::Unsupported("the CUDA driver is older than 12.5"));
    }
    let id = context_id()?;
    let mut stocks = STOCKS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(stock) = stocks.get_mut(&id) {
        return action(stock);
    }
    let image = Image::compile(EMPTY_MODULE)?;
    kernel::compile()?;
    let stock = Stock { image, modules: Vec::new(), next_probe: Instant::now() };
    action(stocks.entry(id).or_insert(stock))
}

impl Stock {
    fn fill(&mut self) -> Result<()> {
        while self.modules.len() < STOCK {
            self.modules.push(self.image.load()?);
        }
        kernel::load()
    }

    /// Fills an empty stock, which leaves nothing to probe with.
    ///
    /// A process that has never made a graph is not capturing one, so there CUDA can be asked.
    /// In any other, this is the one time that Weft waits for the running kernels.
    fn fill_first(&mut self) -> Result<()> {
        if !may_have_graphs() && !all_work_ends_promptly()? {
            self.pause(0);
            return Ok(());
        }
        self.fill()
    }

    fn pause(&mut self, earlier_pauses: usize) {
        let pause = FIRST_PAUSE.mul_f64(PAUSE_GROWTH.powi(earlier_pauses as i32));
        self.next_probe = Instant::now() + pause;
    }
}

/// Unloads `module` on a new thread. Returns that thread if it is held up.
fn unload_promptly(module: Module) -> Result<Option<JoinHandle<()>>> {
    let mut context = null_mut();
    // SAFETY: the output is a local.
    unsafe { cu!(cuCtxGetCurrent(&mut context)) }?;
    let (context, started) = (context as usize, Arc::new(OnceLock::new()));
    let (start, (sender, outcome)) = (started.clone(), mpsc::channel());
    let unload = move || {
        // SAFETY: the context outlives the thread.
        let entered = unsafe { cu!(cuCtxSetCurrent(context as _)) };
        start.get_or_init(Instant::now);
        // Nobody listens to a probe that was held up.
        let _ = sender.send(entered.and_then(|()| module.unload()));
    };
    let thread = thread::Builder::new().name("weft-gpu-probe".into()).spawn(unload);
    let thread = thread.map_err(|error| Error::Unavailable(format!("no thread: {error}")))?;
    loop {
        // The time that the thread takes to be scheduled says nothing about the GPU.
        let is_last_wait = started.get().is_some();
        match outcome.recv_timeout(TIMEOUT) {
            Ok(result) => return thread.join().map_or(Ok(None), |()| result.map(|()| None)),
            Err(RecvTimeoutError::Timeout) if !is_last_wait => {}
            Err(_) => return Ok(Some(thread)),
        }
    }
}

/// Asks CUDA directly, which ends any capture in this context.
fn all_work_ends_promptly() -> Result<bool> {
    let (mut context, mut event, start) = (null_mut(), null_mut(), Instant::now());
    let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
    // SAFETY: the outputs are locals, and the event lives until it is destroyed here.
    unsafe {
        cu!(cuCtxGetCurrent(&mut context))?;
        cu!(cuEventCreate(&mut event, flags))?;
        let has_ended = cu!(cuCtxRecordEvent(context, event)).and_then(|()| {
            loop {
                let is_last_query = start.elapsed() > TIMEOUT;
                match cu!(cuEventQuery(event)) {
                    Err(Error::Call { code: NOT_READY, .. }) if is_last_query => return Ok(false),
                    Err(Error::Call { code: NOT_READY, .. }) => {}
                    other => return other.map(|()| true),
                }
            }
        });
        log_failure(cu!(cuEventDestroy_v2(event)));
        has_ended
    }
}

/// False only if the application has never made a graph. CUDA numbers the graphs of a process
/// from 1, those of captures too, so the number of a new one tells.
fn may_have_graphs() -> bool {
    static OUR_GRAPHS: Mutex<u64> = Mutex::new(0);
    let mut ours = OUR_GRAPHS.lock().unwrap_or_else(PoisonError::into_inner);
    *ours += 1;
    !describe_new_graph().is_some_and(|text| text.contains(&format!("\"graph_{ours}\"")))
}

/// CUDA shows the number of a graph only in its drawing, which it writes only to a named file.
fn describe_new_graph() -> Option<String> {
    let (mut reader, writer) = std::io::pipe().ok()?;
    let path = CString::new(format!("/proc/self/fd/{}", writer.as_raw_fd())).ok()?;
    let mut graph = null_mut();
    // SAFETY: the output is a local, and the graph lives until it is destroyed here.
    unsafe {
        cu!(cuGraphCreate(&mut graph, 0)).ok()?;
        let printed = cu!(cuGraphDebugDotPrint(graph, path.as_ptr(), 0));
        log_failure(cu!(cuGraphDestroy(graph)));
        printed.ok()?;
    }
    // The extra byte keeps the read from blocking if the driver wrote nothing.
    std::io::Write::write_all(&mut &writer, b"\n").ok()?;
    let mut text = [0; 512];
    let len = reader.read(&mut text).ok()?;
    Some(String::from_utf8_lossy(&text[..len]).into_owned())
}
