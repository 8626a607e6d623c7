//! Registering the application's memory with a card.

use std::ffi::c_int;
use std::io;
use std::os::fd::AsFd;
use std::sync::Once;

use rustix::io::Errno;
use weft_fabric::pinning::{Adapter, Pin, PinError, PinUse};
use weft_fabric::{Access, Iov};

use super::adapter::{CardAdapter, Pages, Region};
use super::problem::locked_memory_limit;
use super::verbs::{LOCAL_WRITE, REMOTE_READ, REMOTE_WRITE};

impl Adapter for CardAdapter {
    fn name(&self) -> &str {
        &self.card.name
    }
    fn pin(&self, memory: &Iov, usage: PinUse) -> Result<Pin, PinError> {
        let (access, region) = match usage {
            // Read-only pages can still be sent from.
            PinUse::Local => self.pin_for(memory, usage, Access::all()).or_else(|error| {
                match Errno::from_io_error(&error) {
                    Some(Errno::FAULT) => self.pin_for(memory, usage, Access::READ),
                    _ => Err(error),
                }
            }),
            PinUse::Remote(access) if access.intersects(self.abilities.rdma) => {
                self.pin_for(memory, usage, access & self.abilities.rdma)
            }
            PinUse::Remote(_) => return Err(PinError::Unsupported),
        }
        .map_err(|error| self.explain(memory, &error))?;
        let Region { address, lkey, rkey, .. } = region;
        Ok(Pin::new(address, lkey, rkey, access, Box::new(region)))
    }
}

impl CardAdapter {
    /// Whether a key that a peer has kept can never reach other memory than it was for.
    pub fn has_lasting_keys(&self) -> bool {
        self.takes_iovas.get() == Some(&true)
    }

    fn access_flags(&self, usage: PinUse, access: Access) -> c_int {
        let flag = |applies: bool, flag| if applies { flag } else { 0 };
        let is_written = access.contains(Access::WRITE);
        // A long message is read by its receiver.
        flag((access & self.abilities.rdma).contains(Access::READ), REMOTE_READ)
            | flag(is_written, LOCAL_WRITE)
            | flag(is_written && usage != PinUse::Local, REMOTE_WRITE)
    }

    fn pin_for(&self, memory: &Iov, usage: PinUse, access: Access) -> io::Result<(Access, Region)> {
        let &Iov { address, len, ref device } = memory;
        let iova =
            if self.has_lasting_keys() { self.unused_iova(address, len) } else { address as u64 };
        let register =
            |pages| self.register(pages, address, len, iova, self.access_flags(usage, access));
        let region = match device {
            None if self.is_fork_safe => register(Pages::Mapped),
            None => Err(io::Error::other("ibv_fork_init came too late; set RDMAV_FORK_SAFE=1")),
            Some(gpu) if gpu.is_resident() => {
                let exported = gpu.dma_buf(address, len);
                let by_dma_buf = match &exported {
                    Ok((file, offset)) => register(Pages::DmaBuf(file.as_fd(), *offset)),
                    Err(error) if error.is_unsupported() => {
                        Err(io::Error::other(error.to_string()))
                    }
                    Err(error) => {
                        Err(io::Error::new(io::ErrorKind::OutOfMemory, error.to_string()))
                    }
                };
                // Amazon's own driver can also get the pages from NVIDIA's. Where it cannot, the
                // error is always EFAULT, which says nothing.
                by_dma_buf.or_else(|first| {
                    register(Pages::Mapped)
                        .map_err(|second| if may_pass(&second) { second } else { first })
                })
            }
            Some(_) => Err(io::Error::other("managed memory moves, and cannot be pinned")),
        };
        Ok((access, region?))
    }

    /// Says what the first failure of each kind costs.
    fn explain(&self, memory: &Iov, error: &io::Error) -> PinError {
        static HOST: Once = Once::new();
        static GPU: Once = Once::new();
        let (card, len) = (&self.card.name, memory.len);
        let kind = if memory.device.is_some() { "GPU" } else { "host" };
        let text = format!(
            "EFA card {card} cannot pin {len} bytes of {kind} memory, which are copied instead: {error}"
        );
        log::info!("{text}");
        match memory.device {
            None if may_pass(error) => HOST.call_once(|| {
                weft_os::announce(format_args!("{text}; {}", locked_memory_limit()));
            }),
            _ => GPU.call_once(|| log::warn!("{text}")),
        }
        if may_pass(error) { PinError::NotNow } else { PinError::Unsupported }
    }
}

/// Whether a failure is for want of something, and says nothing against the memory itself.
fn may_pass(error: &io::Error) -> bool {
    use Errno as E;
    error.kind() == io::ErrorKind::OutOfMemory
        || matches!(
            E::from_io_error(error),
            Some(E::AGAIN | E::BUSY | E::INTR | E::MFILE | E::NFILE | E::NOSPC | E::TIMEDOUT)
        )
}
