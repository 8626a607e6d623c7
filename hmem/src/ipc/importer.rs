//! Mapping the GPU memory that peers have exported.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::cache::{Cache, Key};
use super::export::{Export, process_token};
use super::exporter::own_allocation;
use crate::copy_stream::CopyStream;
use crate::driver::{self, Allocation, Place};
use crate::error::{Error, Result};
use crate::mapping::Mapping;
use crate::range::AddrRange;
use crate::registration::Registration;
use crate::streams::Streams;

/// The bytes of an [`Export`], readable here. It keeps them mapped, so drop it when done.
#[derive(Clone, Debug)]
pub struct Import {
    pub(crate) range: AddrRange,
    pub(crate) place: Place,
    /// `None` for memory of this process.
    pub(crate) mapping: Option<Arc<Mapping>>,
}

pub(crate) struct Importer {
    pub cache: Cache,
    /// Imports that the cache could not serve.
    pub opens: usize,
}

impl Importer {
    pub fn new(cache_limit: usize) -> Importer {
        Importer { cache: Cache::new(cache_limit), opens: 0 }
    }

    pub fn import(
        &mut self,
        streams: &mut Streams,
        peer: u64,
        export: &Export,
        descriptor: Option<BorrowedFd>,
        near: Option<&Registration>,
    ) -> Result<Import> {
        streams.check_permitted()?;
        let place = match near.filter(|memory| !memory.is_host()) {
            Some(memory) if memory.iface() == export.iface => memory.place(),
            Some(_) => return Err(Error::Unsupported("the two GPUs are of different makes")),
            None => place_of(export)?,
        };
        let (whole, mapping) = if export.process == process_token() {
            (own_allocation(streams, export)?.1.range, None)
        } else {
            let mapping = self.map(streams, peer, export, descriptor, place)?;
            (mapping.mapped.range, Some(mapping))
        };
        if export.piece.end() > whole.len {
            return Err(Error::OutOfBounds);
        }
        let range = AddrRange::new(whole.start + export.piece.start, export.piece.len);
        Ok(Import { range, place, mapping })
    }

    fn map(
        &mut self,
        streams: &mut Streams,
        peer: u64,
        export: &Export,
        descriptor: Option<BorrowedFd>,
        place: Place,
    ) -> Result<Arc<Mapping>> {
        let context = streams.context(place)?;
        let Allocation { id, range, method } = export.allocation;
        let key = Key { peer, allocation: id, place: context.place() };
        if let Some(mapping) = self.cache.get(&key) {
            return Ok(mapping);
        }
        // The peer has freed whatever it used to have at these addresses. Drivers refuse or hang
        // if that is still mapped, and it stays mapped until the copies from it have completed.
        let is_stale = |old: &Key, origin: AddrRange| {
            old.peer == peer && old.allocation != id && origin.overlaps(range)
        };
        if self.cache.retire(is_stale) {
            self.close_retired_now(streams)?;
        }
        let open = || {
            let device = place.device;
            context
                .with(|driver| driver.open(method, &export.handle, descriptor, range.len, device))
        };
        let mapped = match open() {
            // Another of the peer's freed allocations may be in the way.
            Err(Error::Call { .. }) if self.cache.retire(|old, _| old.peer == peer) => {
                self.close_retired_now(streams)?;
                open()?
            }
            other => other?,
        };
        self.opens += 1;
        let mapping = Arc::new(Mapping { context, method, mapped });
        if self.cache.insert(key, range, mapping.clone()) {
            self.cache.close_retired();
        }
        Ok(mapping)
    }

    fn close_retired_now(&mut self, streams: &mut Streams) -> Result<()> {
        streams.iter_mut().for_each(CopyStream::wait);
        self.cache.close_retired().then_some(()).ok_or(Error::Busy)
    }
}

/// The exporter's GPU, by the ordinal that it has here.
fn place_of(export: &Export) -> Result<Place> {
    let uuids = driver::load(export.iface).map_err(Error::clone)?.uuids();
    let device = uuids.iter().position(|uuid| *uuid == export.gpu);
    let device = device.ok_or(Error::Unsupported("the peer's GPU is not visible here"))?;
    Ok(Place { iface: export.iface, device: device as u32, context: 0 })
}
