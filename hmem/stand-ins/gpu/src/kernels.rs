//! `libcuda`: the two kernels that there are, known by their names. Their PTX is not run.

use std::ffi::c_char;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crate::cuda::{array, current};
use crate::machine::{Machine, text};
use crate::memory::{Sort, Span, overlap};
use crate::objects::{Launch, Spin};
use crate::status::{INVALID_HANDLE, NOT_READY, Result, require};

/// The threads that a simulated GPU can hold at once.
const RESIDENT_THREADS: u32 = 132 * 2048;

/// The argument at `index`.
fn argument<T: Copy>(arguments: *const usize, index: usize) -> T {
    array(array(arguments, index + 1)[index] as *const T, 1)[0]
}

impl Machine {
    /// The allocation under `address`, if a kernel on `device` may touch it.
    pub fn reachable(&mut self, address: usize, device: u32) -> Option<Span> {
        let locked = self.memory.page_locks.values().find(|span| span.contains(&address)).cloned();
        let region = self.memory.at(address).ok().filter(|region| match region.sort {
            // Nothing enables peer access, so a plain allocation is open to its own GPU alone.
            Sort::Device => region.device == device,
            _ => region.gpu_access[device as usize],
        });
        region.map(|region| region.span.clone()).or(locked)
    }

    fn reaches(&mut self, span: &Span, device: u32) -> bool {
        let mut next = span.start;
        while next < span.end {
            let Some(allocation) = self.reachable(next, device) else { return false };
            next = allocation.end;
        }
        true
    }

    fn queue_launch(&mut self, arguments: *const usize, stream: usize, device: u32) -> Result {
        let list: [[usize; 3]; 168] = argument(arguments, 0);
        let (status, count) = (argument::<usize>(arguments, 1), argument::<u32>(arguments, 2));
        let spans = |&[to, from, len]: &[usize; 3]| (to..to + len, from..from + len);
        let copies: Vec<_> = list[..count as usize].iter().map(spans).collect();
        let has_no_hazard =
            copies.iter().all(|(to, _)| copies.iter().all(|(_, from)| !overlap(to, from)));
        self.insist(has_no_hazard, "a copy of a launch reads what another writes")?;
        self.stream(stream, device)?.launches.push_back(Launch { copies, status });
        Ok(())
    }

    /// Runs the launches of a stream, unless the GPU has no room for them.
    pub fn run_launches(&mut self, stream: usize, device: u32) -> Result {
        while !self.stream(stream, device)?.launches.is_empty() {
            if self.is_full() {
                return Err(NOT_READY);
            }
            let Some(Launch { copies, status }) = self.stream(stream, device)?.launches.pop_front()
            else {
                break;
            };
            let has_status = self.reaches(&(status..status + 128), device);
            self.insist(has_status, "a kernel faulted on its status")?;
            // SAFETY: the status is aligned, and lies in host memory that is still allocated.
            let [state, revocation] =
                [0, 64].map(|at| unsafe { AtomicU32::from_ptr((status + at) as _) });
            state.store(1, SeqCst);
            let is_revoked = revocation.load(SeqCst) != 0;
            for (to, from) in copies.iter().filter(|_| !is_revoked) {
                let is_reachable = self.reaches(to, device) && self.reaches(from, device);
                self.insist(is_reachable, "a kernel faulted")?;
                self.copy(to, from, device)?;
            }
            state.store(2 + u32::from(is_revoked), SeqCst);
        }
        Ok(())
    }
}

exports! { gpu;
    fn cuModuleGetFunction(function: &mut usize, module: usize, name: *const c_char) {
        require(gpu.modules.contains(&module))?;
        // The driver loads a kernel's code only now.
        gpu.wait_for_kernels()?;
        *function = gpu.new_id();
        gpu.functions.insert(*function, text(name));
    }
    fn cuLaunchKernel(
        function: usize, blocks: u32, _y: u32, _z: u32, threads: u32, _j: u32, _k: u32, _shared: u32,
        stream: usize, arguments: *const usize, _extra: usize
    ) {
        if gpu.functions.get(&function).ok_or(INVALID_HANDLE)? == "copy_list" {
            require(threads == 224 && blocks > 0)?;
            return gpu.queue_launch(arguments, stream, current()?);
        }
        let (address, value) = (argument(arguments, 0), argument::<u32>(arguments, 1) as u8);
        gpu.kernel = Some(Spin { address, value, fills_gpu: blocks * threads >= RESIDENT_THREADS });
    }
    fn cuStreamQuery(stream: usize) {
        gpu.run_launches(stream, current()?)?;
        if !gpu.stream(stream, current()?)?.queue.is_empty() {
            return Err(NOT_READY);
        }
    }
}
