//! Describing this process's GPU memory to peers.

use std::os::fd::OwnedFd;

use foldhash::HashMap;

use super::export::{Export, process_token};
use crate::driver::{Allocation, Driver, Handle, IpcMethod, Place};
use crate::error::{Error, Result};
use crate::kind::Iface;
use crate::range::AddrRange;
use crate::registration::Registration;
use crate::streams::Streams;

/// Handles are cheap to make again, so they are all forgotten when there are this many.
const HANDLE_LIMIT: usize = 1024;

#[derive(Default)]
pub(crate) struct Exporter {
    /// The handles of our own allocations, by id.
    handles: HashMap<(Iface, u64), Handle>,
}

impl Exporter {
    pub fn export(
        &mut self,
        streams: &mut Streams,
        memory: &Registration,
        range: AddrRange,
        peer_process: u64,
    ) -> Result<Vec<Export>> {
        let gpu = memory.gpu_uuid().filter(|_| !memory.is_host());
        let gpu = gpu.ok_or(Error::Unsupported("host memory is not shared through the GPU"))?;
        let (iface, process) = (memory.iface(), process_token());
        let context = streams.context(memory.place())?;
        context.with(|driver| {
            let (mut exports, mut next) = (Vec::new(), range.start);
            while next < range.end() {
                let mut allocation = driver.allocation(next)?;
                if !allocation.range.covers(AddrRange::new(next, 1)) {
                    return Err(Error::Unsupported("the driver does not report the allocation"));
                }
                let handle = if peer_process == process {
                    allocation.method = IpcMethod::Pointer;
                    [0; _]
                } else {
                    self.handle(driver, iface, &allocation)?
                };
                let end = range.end().min(allocation.range.end());
                let piece = AddrRange::new(next - allocation.range.start, end - next);
                exports.push(Export { iface, process, gpu, allocation, handle, piece });
                next = end;
            }
            Ok(exports)
        })
    }

    fn handle(&mut self, driver: &dyn Driver, iface: Iface, of: &Allocation) -> Result<Handle> {
        if of.method == IpcMethod::Pointer {
            return Err(Error::Unsupported("the memory was not allocated as shareable"));
        }
        if let Some(handle) = self.handles.get(&(iface, of.id)) {
            return Ok(*handle);
        }
        if self.handles.len() >= HANDLE_LIMIT {
            self.handles.clear();
        }
        Ok(*self.handles.entry((iface, of.id)).or_insert(driver.handle(of)?))
    }
}

/// A new descriptor for one of our own exports.
pub(crate) fn descriptor(streams: &mut Streams, export: &Export) -> Result<OwnedFd> {
    let (place, allocation) = own_allocation(streams, export)?;
    streams.context(place)?.with(|driver| driver.descriptor(&allocation))
}

/// Finds the allocation of this process that `export` names, as the driver knows it now.
pub(super) fn own_allocation(
    streams: &mut Streams,
    export: &Export,
) -> Result<(Place, Allocation)> {
    streams.check_permitted()?;
    let base = export.allocation.range.start;
    let gone = Error::Malformed("no such allocation in this process");
    let memory = Registration::detect(base, 1)?;
    let memory = memory.filter(|_| export.process == process_token()).ok_or(gone.clone())?;
    let actual = streams.context(memory.place())?.with(|driver| driver.allocation(base))?;
    if (actual.id, actual.range) != (export.allocation.id, export.allocation.range) {
        return Err(gone);
    }
    Ok((memory.place(), actual))
}
