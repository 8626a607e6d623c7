//! Listening in `FI_WEFT_SHM_DIR`, for peers in other network namespaces, which cannot see our
//! abstract sockets. Only sockets go there: segments still have no name.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::sync::Once;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use weft_fabric::Error;

const PREFIX: &str = "weft-";
/// A socket's file appears a moment before it can be reached, so a new one is never swept away.
const LEAST_STALE_AGE: Duration = Duration::from_secs(10);

pub struct Folder(PathBuf);

/// A socket's name in the folder, which is removed on drop.
pub struct SocketFile {
    path: PathBuf,
    forks: u32,
}

impl Folder {
    /// The first in a process also removes the sockets that killed processes have left.
    pub fn open(path: &str) -> weft_fabric::Result<Self> {
        static SWEPT: Once = Once::new();
        let folder = Self(std::path::absolute(path)?);
        let usable =
            rustix::fs::access(path, rustix::fs::Access::WRITE_OK).map_err(io::Error::from);
        let entries = usable.and_then(|()| fs::read_dir(path)).map_err(|error| {
            Error::Setting(format!(
                "FI_WEFT_SHM_DIR is \"{path}\", but must be a folder to write in: {error}"
            ))
        })?;
        SWEPT.call_once(|| entries.flatten().for_each(|entry| folder.sweep(&entry)));
        Ok(folder)
    }

    fn sweep(&self, entry: &fs::DirEntry) {
        let file_name = entry.file_name();
        let Some(name) = file_name.to_str().and_then(|name| name.strip_prefix(PREFIX)) else {
            return;
        };
        let age = entry.metadata().ok().and_then(|file| file.modified().ok()?.elapsed().ok());
        if age > Some(LEAST_STALE_AGE) {
            self.remove_if_stale(name);
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.join(format!("{PREFIX}{name}"))
    }

    /// Calls `call` with the address of `name`, which has room for only a short path.
    fn at(
        &self,
        name: &str,
        call: impl FnOnce(&SocketAddrUnix) -> Result<(), Errno>,
    ) -> io::Result<()> {
        if let Ok(address) = SocketAddrUnix::new(self.path(name)) {
            return Ok(call(&address)?);
        }
        let folder = File::open(&self.0)?;
        let shortcut = format!("/proc/self/fd/{}/{PREFIX}{name}", folder.as_raw_fd());
        Ok(call(&SocketAddrUnix::new(shortcut)?)?)
    }

    /// True if `name` was a socket that no process has any more.
    fn remove_if_stale(&self, name: &str) -> bool {
        // A live listener turns this type of socket down with another error, and is not woken.
        let probed = UnixDatagram::unbound().and_then(|probe| self.connect(probe, name));
        probed.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
            && fs::symlink_metadata(self.path(name)).is_ok_and(|file| file.file_type().is_socket())
            && fs::remove_file(self.path(name)).is_ok()
    }

    pub fn bind(&self, socket: impl AsFd, name: &str, any_user: bool) -> io::Result<SocketFile> {
        self.remove_if_stale(name);
        self.at(name, |address| net::bind(socket, address))?;
        let file = SocketFile { path: self.path(name), forks: weft_os::watch_forks() };
        fs::set_permissions(
            &file.path,
            Permissions::from_mode(if any_user { 0o666 } else { 0o600 }),
        )?;
        Ok(file)
    }

    pub fn connect(&self, socket: impl AsFd, name: &str) -> io::Result<()> {
        self.at(name, |address| net::connect(socket, address))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.forks == weft_os::watch_forks() {
            let _ = fs::remove_file(&self.path);
        }
    }
}
