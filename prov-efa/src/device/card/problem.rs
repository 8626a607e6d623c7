//! Why a card that is present cannot be used, and what to do about it.

use std::error::Error;
use std::path::PathBuf;
use std::{fmt, io};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

#[derive(Debug)]
pub enum Problem {
    NoDriver,
    Down,
    NoDeviceFile(PathBuf),
    Denied(PathBuf),
    Descriptors,
    /// Not even this many bytes of packet buffers could be pinned.
    LockedMemory(usize),
    NoLibrary(String),
    OldLibrary {
        file: &'static str,
        symbol: &'static str,
    },
    /// The kernel has the card, and libibverbs does not list it.
    Unlisted,
    SelfCheck(String),
    /// A call has failed for some other reason.
    Failed(&'static str, io::Error),
}

impl Problem {
    pub fn of_call(call: &'static str, error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE) => Self::Descriptors,
            _ => Self::Failed(call, error),
        }
    }

    /// The nearest error number, for a caller who gets no more than that.
    pub fn errno(&self) -> Errno {
        match self {
            Self::Descriptors => Errno::MFILE,
            Self::Denied(_) => Errno::ACCESS,
            Self::LockedMemory(_) => Errno::NOMEM,
            Self::SelfCheck(_) | Self::Failed(..) => Errno::IO,
            _ => Errno::NODEV,
        }
    }

    pub fn no_library(error: libloading::Error) -> Self {
        Self::NoLibrary(error.source().unwrap_or(&error).to_string())
    }
}

/// The limit on locked memory, as a user would set it.
pub fn locked_memory_limit() -> String {
    match getrlimit(Resource::Memlock).current {
        Some(bytes) => format!("`ulimit -l` is {}", bytes >> 10),
        None => "`ulimit -l` is unlimited".into(),
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoDriver => write!(f, "no driver has it; run `modprobe efa`"),
            Self::Down => write!(f, "its port is down"),
            Self::NoDeviceFile(path) => write!(
                f,
                "{} does not exist; give a container that device, or run `modprobe ib_uverbs`",
                path.display()
            ),
            Self::Denied(path) => write!(
                f,
                "this user may not open {}; check its mode, and a container's device rules",
                path.display()
            ),
            Self::Descriptors => write!(f, "descriptors have run out; raise `ulimit -n`"),
            Self::LockedMemory(bytes) => write!(
                f,
                "{} KiB of memory cannot be locked for it, and {}; run `ulimit -l unlimited`",
                bytes >> 10,
                locked_memory_limit()
            ),
            Self::NoLibrary(error) => {
                write!(f, "{error}; install rdma-core, or Debian's ibverbs-providers")
            }
            Self::OldLibrary { file, symbol } => {
                write!(f, "{file} lacks {symbol}; install rdma-core 43 or later")
            }
            Self::Unlisted => {
                write!(f, "this rdma-core does not know the card; install a newer one")
            }
            Self::SelfCheck(what) => write!(f, "it failed its self-check: {what}"),
            Self::Failed(call, error) => write!(f, "{call} failed: {error}"),
        }
    }
}
