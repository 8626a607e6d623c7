//! A named file that the processes of one user append to and read. It goes with the last of them.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};

use crate::{Fd, forks};

/// Every process that has the file open holds a shared lock on it, so one that can be locked
/// exclusively is new, or was left by processes that died.
pub struct SharedLog {
    file: Fd<File>,
    path: PathBuf,
    forks: u32,
}

impl SharedLog {
    /// Opens the log at `path`. If no process has it open, it starts empty, or is not found unless
    /// the caller `may_create` it.
    pub fn open(path: &Path, may_create: bool) -> io::Result<Self> {
        loop {
            let mut options = File::options();
            options.read(true).append(true).create(may_create);
            let file = Fd::new(options.mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path)?);
            let metadata = file.metadata()?;
            let is_ours = metadata.uid() == rustix::process::geteuid().as_raw();
            if !is_ours || !metadata.is_file() || metadata.mode() & 0o077 != 0 {
                return Err(io::Error::from_raw_os_error(libc::EACCES));
            }
            let log = Self { file, path: path.into(), forks: forks() };
            if log.is_unused() {
                if !may_create {
                    return Err(io::Error::from_raw_os_error(libc::ENOENT));
                }
                log.file.set_len(0)?;
            }
            rustix::io::retry_on_intr(|| flock(&log.file, FlockOperation::LockShared))?;
            // Otherwise its last user has removed it meanwhile.
            if log.is_at_its_path() {
                return Ok(log);
            }
        }
    }

    /// Adds `records` in one piece, whatever others add at the same time.
    pub fn append(&self, records: &[u8]) -> io::Result<()> {
        match (&*self.file).write(records)? {
            written if written == records.len() => Ok(()),
            _ => Err(io::Error::from_raw_os_error(libc::ENOSPC)),
        }
    }

    /// Reads from `offset`, and returns how many bytes there were.
    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(into, offset)
    }

    fn is_unused(&self) -> bool {
        flock(&self.file, FlockOperation::NonBlockingLockExclusive).is_ok()
    }

    fn is_at_its_path(&self) -> bool {
        let inode = |metadata: io::Result<std::fs::Metadata>| metadata.ok().map(|it| it.ino());
        inode(self.path.symlink_metadata()) == inode(self.file.metadata())
    }
}

impl Drop for SharedLog {
    fn drop(&mut self) {
        if self.forks == forks() && self.is_unused() && self.is_at_its_path() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
