//! Graph captures, and the modules whose loading waits for kernels.

use std::ffi::{CStr, c_char};
use std::time::Duration;

use crate::cuda::current;
use crate::machine::{Machine, call, machine};
use crate::objects::Capture;
use crate::status::{CAPTURE_INVALIDATED, INVALID_HANDLE, INVALID_VALUE, Result, require};
use crate::thread::{CAPTURE_MODE, note_result};

impl Machine {
    fn begin_capture(&mut self, stream: usize, mode: u32) -> Result {
        require(self.streams.contains_key(&stream))?;
        self.graphs += 1;
        let capture = Capture { mode, thread: std::thread::current().id(), is_ended: false };
        require(self.captures.insert(stream, capture).is_none())
    }

    fn end_capture(&mut self, stream: usize) -> Result<usize> {
        let capture = self.captures.remove(&stream).ok_or(INVALID_VALUE)?;
        if capture.is_ended { Err(CAPTURE_INVALIDATED) } else { Ok(self.graphs) }
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) -> i32 {
    *mode = CAPTURE_MODE.replace(*mode);
    0
}

#[unsafe(no_mangle)]
extern "C" fn hipThreadExchangeStreamCaptureMode(mode: &mut u32) -> i32 {
    note_result("hipThreadExchangeStreamCaptureMode", 0);
    cuThreadExchangeStreamCaptureMode(mode)
}

/// Unlike the other calls that wait for kernels, this one lets other threads go on.
#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: usize) -> i32 {
    while machine().is_running_kernel() {
        std::thread::sleep(Duration::from_micros(200));
    }
    call("cuModuleUnload", |gpu| {
        current()?;
        if gpu.modules.remove(&module) { Ok(()) } else { Err(INVALID_HANDLE) }
    })
}

/// What the linker makes of any program.
static IMAGE: [u8; 4] = *b"\x7fELF";

exports! { gpu;
    fn cuStreamBeginCapture_v2(stream: usize, mode: u32) { gpu.begin_capture(stream, mode)? }
    fn cuStreamEndCapture(stream: usize, graph: &mut usize) { *graph = gpu.end_capture(stream)? }
    fn cuStreamIsCapturing(stream: usize, status: &mut u32) {
        *status = gpu.captures.contains_key(&stream).into();
    }
    fn hipStreamBeginCapture(stream: usize, mode: u32) { gpu.begin_capture(stream, mode)? }
    fn hipStreamEndCapture(stream: usize, graph: &mut usize) { *graph = gpu.end_capture(stream)? }
    fn hipStreamIsCapturing(stream: usize, status: &mut u32) {
        *status = gpu.captures.contains_key(&stream).into();
    }
    fn hipGraphDestroy(graph: usize) {}

    fn cuGraphCreate(graph: &mut usize, flags: u32) {
        gpu.graphs += 1;
        *graph = gpu.graphs;
    }
    fn cuGraphDestroy(graph: usize) {}
    fn cuGraphDebugDotPrint(graph: usize, path: *const c_char, flags: u32) {
        // SAFETY: the C caller passes a string.
        let path = unsafe { CStr::from_ptr(path) }.to_string_lossy();
        let text = format!("digraph dot {{\nsubgraph cluster_{graph} {{\nlabel=\"graph_{graph}\"\n}}\n}}\n");
        std::fs::write(&*path, text).or(Err(INVALID_VALUE))?;
    }

    fn cuLinkCreate_v2(count: u32, names: usize, values: usize, linker: &mut usize) {
        current()?;
        *linker = gpu.new_id();
    }
    fn cuLinkAddData_v2(linker: usize, kind: u32, text: *const c_char, len: usize) {
        // SAFETY: the C caller passes PTX as a string.
        require(kind == 1 && unsafe { CStr::from_ptr(text) }.count_bytes() + 1 == len)?;
    }
    fn cuLinkComplete(linker: usize, code: &mut *const u8, len: &mut usize) {
        (*code, *len) = (IMAGE.as_ptr(), IMAGE.len());
    }
    fn cuLinkDestroy(linker: usize) {}
    fn cuModuleLoadData(module: &mut usize, code: usize) {
        current()?;
        gpu.wait_for_kernels()?;
        *module = gpu.new_id();
        gpu.modules.insert(*module);
    }
}
