//! Mapping the GPU memory that peers have exported.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::cache::{Cache, Key};
use super::export::{Export, process_token};
use super::exporter::own_allocation;
use crate::context::Context;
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
    pub(crate) source: Source,
}

/// Whose memory an import is.
#[derive(Clone, Debug)]
pub(crate) enum Source {
    Peer(Arc<Mapping>),
    /// This process has allocated it in this context.
    Own(Arc<Context>),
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
        let (whole, source) = if export.process == process_token() {
            let (home, allocation) = own_allocation(streams, export)?;
            (allocation.range, Source::Own(streams.context(home)?))
        } else {
            let mapping = self.map(streams, peer, export, descriptor, place)?;
            (mapping.mapped.range, Source::Peer(mapping))
        };
        if export.piece.end() > whole.len {
            return Err(Error::OutOfBounds);
        }
        let range = AddrRange::new(whole.start + export.piece.start, export.piece.len);
        Ok(Import { range, place, source })
    }

    /// All of an allocation of `peer`, if it is mapped for the GPU of `near`.
    pub fn find(
        &mut self,
        streams: &mut Streams,
        peer: u64,
        allocation: u64,
        near: &Registration,
    ) -> Option<Import> {
        let place = streams.get(near.place()).ok()?.context().place();
        let mapping = self.cache.get_kept(&Key { peer, allocation, place })?;
        Some(Import { range: mapping.mapped.range, place, source: Source::Peer(mapping) })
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
        let is_local = place_of(export).is_ok_and(|home| home.device == place.device);
        let mapping = Arc::new(Mapping { context, method, mapped, is_local });
        if self.cache.insert(key, range, mapping.clone()) {
            self.cache.close_retired();
        }
        Ok(mapping)
    }

    fn close_retired_now(&mut self, streams: &mut Streams) -> Result<()> {
        for stream in streams.iter_mut() {
            stream.wait();
            stream.release_imports();
        }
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
