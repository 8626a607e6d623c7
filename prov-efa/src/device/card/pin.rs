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
        if self.takes_iovas.get() != Some(&true) {
            return Err(PinError::Unsupported);
        }
        let (access, region) = match usage {
            // Read-only pages can still be sent from.
            PinUse::Local { .. } => self.pin_for(memory, usage, Access::all()).or_else(|error| {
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
        let is_remote = self.access_flags(usage, access) & (REMOTE_READ | REMOTE_WRITE) != 0;
        Ok(Pin::new(address, lkey, is_remote.then_some(rkey), access, Box::new(region)))
    }
}

impl CardAdapter {
    fn access_flags(&self, usage: PinUse, access: Access) -> c_int {
        let remote = match usage {
            // A long message is read by its receiver.
            PinUse::Local { is_source: true } => Access::READ & self.abilities.rdma,
            PinUse::Local { is_source: false } => Access::empty(),
            PinUse::Remote(_) => access,
        };
        let flag = |applies: bool, flag| if applies { flag } else { 0 };
        flag(access.contains(Access::WRITE), LOCAL_WRITE)
            | flag(remote.contains(Access::READ), REMOTE_READ)
            | flag(remote.contains(Access::WRITE), REMOTE_WRITE)
    }

    fn pin_for(&self, memory: &Iov, usage: PinUse, access: Access) -> io::Result<(Access, Region)> {
        let &Iov { address, len, ref device } = memory;
        let flags = self.access_flags(usage, access);
        let register = |pages| self.register_at_unused_iova(pages, address, len, flags);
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

/// Runs a registration that an endpoint cannot do without. The application's pins give way to it.
pub fn with_priority(register: impl Fn() -> io::Result<Region>) -> io::Result<Region> {
    register().or_else(|error| match Errno::from_io_error(&error) {
        Some(Errno::NOMEM) => {
            weft_fabric::pinning::unpin_idle_host_memory();
            register()
        }
        _ => Err(error),
    })
}

/// Whether a failure is for want of something, and says nothing against the memory itself.
pub fn may_pass(error: &io::Error) -> bool {
    use Errno as E;
    error.kind() == io::ErrorKind::OutOfMemory
        || matches!(
            E::from_io_error(error),
            Some(E::AGAIN | E::BUSY | E::INTR | E::MFILE | E::NFILE | E::NOSPC | E::TIMEDOUT)
        )
}
