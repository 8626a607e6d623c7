//! The state of the simulation, injected failures, and reports.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{CStr, c_char};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::memory::{Memory, Span};
use crate::objects::{Capture, Event, Physical, Pool, Spin, Stream};
use crate::status::{CAPTURE_UNSUPPORTED, DEVICES, Result, UNKNOWN, require};
use crate::thread::{CAPTURE_MODE, GLOBAL, RELAXED, note_result};

const EXIT_STATUS: i32 = 97;

struct Fault {
    skip: u64,
    times: u64,
    code: i32,
}

#[derive(Default)]
pub struct Machine {
    pub memory: Memory,
    /// Whether `cuInit` has been called.
    pub is_initialised: bool,
    /// References to each device's primary context.
    pub contexts: [u64; DEVICES as usize],
    /// How often each has been started.
    pub context_starts: [u64; DEVICES as usize],
    /// By stream.
    pub captures: HashMap<usize, Capture>,
    /// How many graphs there have been.
    pub graphs: usize,
    pub modules: HashSet<usize>,
    pub streams: HashMap<usize, Stream>,
    pub events: HashMap<usize, Event>,
    pub handles: HashMap<usize, Physical>,
    pub pools: HashMap<usize, Pool>,
    pub gdrcopy_pins: HashMap<usize, (Span, bool)>,
    /// By pin, where each has a dma-buf.
    pub gdrcopy_descriptors: HashMap<usize, std::fs::File>,
    /// The one kernel that the application can have.
    pub kernel: Option<Spin>,
    /// The names of the kernels that have been looked up.
    pub functions: HashMap<usize, String>,
    last_id: usize,
    calls: BTreeMap<&'static str, u64>,
    faults: HashMap<String, Fault>,
    process: u32,
    failed: bool,
}

pub fn machine() -> MutexGuard<'static, Machine> {
    static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(|| {
        let mut machine = Machine { process: std::process::id(), ..Machine::default() };
        for fault in std::env::var("WEFT_STAND_IN_FAIL").unwrap_or_default().split_terminator(',') {
            let mut fields = fault.split(':');
            let call = fields.next().unwrap_or_default().to_owned();
            let mut number =
                |default| fields.next().map_or(default, |n| n.parse().expect("a count"));
            let fault = Fault { skip: number(0), times: number(u64::MAX), code: UNKNOWN };
            machine.faults.insert(call, fault);
        }
        // SAFETY: the handler is a plain function.
        unsafe { libc::atexit(audit) };
        Mutex::new(machine)
    });
    MACHINE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Counts a call, and runs `body` unless the call is to fail.
pub fn call(name: &'static str, body: impl FnOnce(&mut Machine) -> Result) -> i32 {
    let mut machine = machine();
    *machine.calls.entry(name).or_default() += 1;
    let code = match machine.injected_failure(name) {
        Some(code) => code,
        None => machine.check_captures(name).and_then(|()| body(&mut machine)).err().unwrap_or(0),
    };
    note_result(name, code);
    code
}

impl Machine {
    fn injected_failure(&mut self, call: &str) -> Option<i32> {
        let fault = self.faults.get_mut(call)?;
        if fault.skip > 0 {
            fault.skip -= 1;
            return None;
        }
        fault.times = fault.times.checked_sub(1)?;
        Some(fault.code)
    }

    /// Ends the captures that forbid `call`. The real libraries forbid about half of their calls,
    /// and promise nothing about the rest.
    pub fn check_captures(&mut self, call: &str) -> Result {
        let is_harmless = call.contains("Capture") || call.starts_with("gdr_") || call == "cuInit";
        let covers_all_streams = matches!(call, "cuCtxRecordEvent" | "cuCtxSynchronize");
        let (mode, thread) = (CAPTURE_MODE.get(), std::thread::current().id());
        let mut outcome = Ok(());
        for capture in self.captures.values_mut().filter(|_| !is_harmless) {
            let is_own = capture.thread == thread && capture.mode != RELAXED && mode != RELAXED;
            if covers_all_streams || is_own || (capture.mode, mode) == (GLOBAL, GLOBAL) {
                capture.is_ended = true;
                outcome = Err(CAPTURE_UNSUPPORTED);
            }
        }
        outcome
    }

    /// A number that this process has not had before. CUDA gives streams 0 to 2 meanings of their own.
    pub fn new_id(&mut self) -> usize {
        self.last_id += 1;
        self.last_id + 2
    }

    pub fn report(&mut self, topic: &str, detail: &str) {
        let tolerated = std::env::var("WEFT_STAND_IN_TOLERATE").unwrap_or_default();
        if !tolerated.split(',').any(|name| name == topic) {
            eprintln!("GPU stand-in, process {}: {topic}: {detail}", std::process::id());
            self.failed = true;
        }
    }

    /// Unless `condition` holds, fails the call now and the process when it exits.
    pub fn insist(&mut self, condition: bool, misuse: &str) -> Result {
        require(condition).inspect_err(|_| self.report("misuse", misuse))
    }

    fn census(&self) -> [(&'static str, usize); 11] {
        let imports = self.memory.regions.values().filter(|region| region.imported).count();
        [
            ("context", self.contexts.iter().sum::<u64>() as usize),
            ("stream", self.streams.len()),
            ("event", self.events.len()),
            ("copy", self.streams.values().map(|stream| stream.queue.len()).sum()),
            ("allocation", self.memory.regions.len() - imports),
            ("import", imports),
            ("reservation", self.memory.reservations.len()),
            ("handle", self.handles.len()),
            ("pool", self.pools.len()),
            ("page-lock", self.memory.page_locks.len()),
            ("gdrcopy-pin", self.gdrcopy_pins.len()),
        ]
    }
}

extern "C" fn audit() {
    let mut machine = machine();
    if machine.process != std::process::id() {
        return;
    }
    for (what, count) in machine.census().into_iter().filter(|&(_, count)| count > 0) {
        machine.report("leak", &format!("{what} x {count}"));
    }
    if machine.failed {
        // SAFETY: flushing every stream and leaving have no preconditions.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(EXIT_STATUS);
        }
    }
}

/// A name that the C caller has passed.
pub fn text(name: *const c_char) -> String {
    // SAFETY: the caller passes a C string.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned()
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_fail(call: *const c_char, skip: u64, times: u64, code: i32) -> u64 {
    machine().faults.insert(text(call), Fault { skip, times, code });
    0
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_calls(call: *const c_char, _: u64, _: u64, _: i32) -> u64 {
    let (call, machine) = (text(call), machine());
    let wanted = machine.calls.iter().filter(|(name, _)| call.is_empty() || **name == call);
    wanted.map(|(_, count)| count).sum()
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_spin(_: *const c_char, address: u64, value: u64, _: i32) -> u64 {
    machine().kernel =
        Some(Spin { address: address as usize, value: value as u8, fills_gpu: false });
    0
}

#[unsafe(no_mangle)]
extern "C" fn stand_in_live(what: *const c_char, _: u64, _: u64, _: i32) -> u64 {
    let what = text(what);
    let found = machine().census().into_iter().find(|(name, _)| *name == what);
    found.expect("something that the stand-in counts").1 as u64
}
