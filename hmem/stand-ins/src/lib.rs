//! Puts stand-ins for the GPU libraries under a test.
//!
//! A process finds them as it would the real ones, through `LD_LIBRARY_PATH`. Start one with
//! [`StandIn::apply`], or wrap a test in [`run`]; a script gets the directory from
//! `cargo run -q -p weft-stand-ins -- cuda`. A process that misuses the simulated GPUs, or exits
//! with something leaked, says so on stderr and exits with status 97.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `WEFT_STAND_IN_FAIL` | `CALL[:SKIP[:TIMES]],...`: after `SKIP` successes, `CALL` fails `TIMES` times, or always |
//! | `GDRCOPY_USE_DMABUF_MMAP` | `1` has gdrcopy work by dma-buf, as the real one does |
//! | `WEFT_STAND_IN_TOLERATE` | What is not reported: `leak`, `free-while-imported` |

use std::ffi::{CString, c_char};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

const LIBRARY: &str = "libweft_simulated_gpu.so";

/// Tells a test that was started by [`run`] which stand-in it is on.
const CHOICE: &str = "WEFT_STAND_IN";

const DEADLINE: Duration = Duration::from_secs(120);

/// A set of stand-in libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StandIn {
    /// CUDA and gdrcopy.
    CudaGdrcopy,
    /// CUDA alone.
    Cuda,
    /// HIP 7.
    Rocm,
    /// HIP 6.
    Rocm6,
    /// HIP 5.
    Rocm5,
}

impl StandIn {
    /// Every set.
    pub const ALL: [StandIn; 5] =
        [Self::CudaGdrcopy, Self::Cuda, Self::Rocm, Self::Rocm6, Self::Rocm5];

    /// The name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::CudaGdrcopy => "cuda-gdrcopy",
            Self::Cuda => "cuda",
            Self::Rocm => "rocm",
            Self::Rocm6 => "rocm6",
            Self::Rocm5 => "rocm5",
        }
    }

    fn files(self) -> &'static [&'static str] {
        match self {
            Self::CudaGdrcopy => &["libcuda.so", "libcuda.so.1", "libgdrapi.so.2"],
            Self::Cuda => &["libcuda.so", "libcuda.so.1"],
            Self::Rocm => &["libamdhip64.so.7"],
            Self::Rocm6 => &["libamdhip64.so.6"],
            Self::Rocm5 => &["libamdhip64.so.5"],
        }
    }

    /// A directory, within Cargo's target directory, that holds these libraries and no others.
    pub fn directory(self) -> PathBuf {
        let directory = build_directory().join("stand-ins").join(self.name());
        fs::create_dir_all(&directory).expect("the target directory is writable");
        for file in self.files() {
            match std::os::unix::fs::symlink(format!("../../{LIBRARY}"), directory.join(file)) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => panic!("{file}: {error}"),
                _ => {}
            }
        }
        directory
    }

    /// The file that stands in for CUDA or HIP.
    pub fn library(self) -> PathBuf {
        self.directory().join(self.files()[0])
    }

    /// Makes `command` find these libraries first.
    pub fn apply(self, command: &mut Command) -> &mut Command {
        let mut path = self.directory().into_os_string();
        if let Some(inherited) = env::var_os("LD_LIBRARY_PATH") {
            path.extend([":".into(), inherited]);
        }
        command.env("LD_LIBRARY_PATH", path).env(CHOICE, self.name())
    }

    /// The set that this process was started on by [`apply`](StandIn::apply).
    pub fn current() -> Option<StandIn> {
        let name = env::var(CHOICE).ok()?;
        StandIn::ALL.into_iter().find(|stand_in| stand_in.name() == name)
    }
}

/// Where Cargo put the shared library, seen from a test, an example or a program.
fn build_directory() -> PathBuf {
    let program = env::current_exe().expect("the program has a path");
    let mut places =
        ["deps", ".", "../deps"].into_iter().map(|place| program.with_file_name(place));
    let found = places.find(|place| place.join(LIBRARY).exists());
    found.unwrap_or_else(|| panic!("{LIBRARY} was not built beside {}", program.display()))
}

/// A command that runs the calling test, and no other, in a new process.
pub fn this_test() -> Command {
    let mut command = Command::new(env::current_exe().expect("the test has a path"));
    let thread = thread::current();
    let name = thread.name().filter(|&name| name != "main").expect("called on a test's own thread");
    command.args(["--exact", name, "--nocapture", "--include-ignored"]);
    command.stdout(std::process::Stdio::null());
    command
}

/// Runs `command` to its end, or kills it after two minutes. Gives its exit code, if it has one.
pub fn finish(command: &mut Command) -> Option<i32> {
    let (mut child, start) = (command.spawn().expect("the program starts"), Instant::now());
    while start.elapsed() < DEADLINE && child.try_wait().expect("it is our child").is_none() {
        thread::sleep(Duration::from_millis(2));
    }
    // Killing a child that has ended does nothing.
    let _ = child.kill();
    child.wait().expect("it is our child").code()
}

/// Runs `test` once on each of `stand_ins`, each time in a process of its own.
pub fn run(stand_ins: &[StandIn], test: impl FnOnce(StandIn)) {
    if let Some(stand_in) = StandIn::current() {
        return test(stand_in);
    }
    for stand_in in stand_ins {
        assert_eq!(finish(stand_in.apply(&mut this_test())), Some(0), "on {stand_in:?}");
    }
}

/// Calls one of the library's control functions, which all have the same type.
fn control(function: &str, name: &str, skip: u64, times: u64, code: i32) -> u64 {
    type Control = unsafe extern "C" fn(*const c_char, u64, u64, i32) -> u64;
    let stand_in = StandIn::current().expect("this process runs on a stand-in");
    let name = CString::new(name).expect("a name has no NUL");
    // SAFETY: the library is ours and has this function. It is never unloaded.
    unsafe {
        let library = libloading::Library::new(stand_in.files()[0]).expect("the stand-in loads");
        let library = std::mem::ManuallyDrop::new(library);
        library.get::<Control>(function).expect("it is the stand-in")(
            name.as_ptr(),
            skip,
            times,
            code,
        )
    }
}

/// Lets `call` succeed `skip` times, then has it do nothing but return `code`, `times` times.
pub fn fail(call: &str, skip: u64, times: u64, code: i32) {
    control("stand_in_fail", call, skip, times, code);
}

/// How often this process has made `call`; with an empty name, any call.
pub fn calls(call: &str) -> u64 {
    control("stand_in_calls", call, 0, 0, 0)
}

/// Starts a kernel that runs while the byte of GPU memory at `address` is `value`.
pub fn spin(address: usize, value: u8) {
    control("stand_in_spin", "", address as u64, value.into(), 0);
}

/// How many exist in this process of one of: `context`, `stream`, `event`, `copy` (queued),
/// `allocation`, `import`, `reservation`, `handle`, `pool`, `page-lock`, `gdrcopy-pin`.
pub fn live(what: &str) -> u64 {
    control("stand_in_live", what, 0, 0, 0)
}
