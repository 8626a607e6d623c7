//! Learning when the work that the application has queued on a stream is done.

use std::sync::Arc;

use crate::context::Context;
use crate::driver::{Event, Place, Stream};
use crate::error::{Error, Result, log_failure};
use crate::kind::Iface;
use crate::registration::Registration;

/// Marks a point in a stream of one GPU, and tells when the GPU has passed it. It can be reused.
///
/// It has an idle stream of its own, for libraries that hand over a buffer by making the consumer's
/// stream wait, as DLPack's producers do.
#[derive(Debug)]
pub struct StreamMarker {
    /// Taken only when it is dropped.
    objects: Option<(Stream, Event)>,
    context: Arc<Context>,
    /// Whether the last mark has recorded the event.
    is_recorded: bool,
}

impl StreamMarker {
    /// A marker for the GPU with this ordinal, in CUDA's primary context.
    pub fn on_device(iface: Iface, device: u32) -> Result<Self> {
        Self::open(Place { iface, device, context: 0 })
    }

    /// A marker for the context that owns `memory`.
    pub fn beside(memory: &Registration) -> Result<Self> {
        Self::open(memory.place())
    }

    fn open(place: Place) -> Result<Self> {
        let context = Context::open(place)?;
        let objects = context.with(|driver| {
            let stream = driver.create_stream()?;
            match driver.create_event() {
                Ok(event) => Ok((stream, event)),
                Err(error) => driver.destroy_stream(stream).and(Err(error)),
            }
        })?;
        Ok(Self { objects: Some(objects), context, is_recorded: false })
    }

    /// Whether it is in the context that owns `memory`.
    pub fn serves(&self, memory: &Registration) -> bool {
        self.context.serves(memory.place())
    }

    /// The library and the ordinal of its GPU.
    pub fn device(&self) -> (Iface, u32) {
        let Place { iface, device, .. } = self.context.place();
        (iface, device)
    }

    /// Its own stream, as a `CUstream` or `hipStream_t`.
    pub fn stream(&self) -> usize {
        self.objects().0.raw
    }

    /// Marks the end of what is queued on `stream` now. A stream that is capturing a graph is
    /// refused, and its capture goes on.
    ///
    /// # Safety
    ///
    /// `stream` must be a live stream of the marker's GPU and library.
    pub unsafe fn mark(&mut self, stream: usize) -> Result<()> {
        let (stream, (_, event)) = (Stream::new(stream), self.objects());
        self.is_recorded = self.context.with(|driver| {
            if driver.is_capturing(&stream)? {
                return Err(Error::Unsupported("the buffer's stream is capturing a graph"));
            }
            // An event is work for the GPU, and costs two context switches if a peer is using it.
            if driver.is_drained(&stream)? {
                return Ok(false);
            }
            driver.record(event, &stream).map(|()| true)
        })?;
        Ok(())
    }

    /// Whether a producer has drawn its own stream into a graph capture that is still going on.
    pub fn is_captured(&self) -> bool {
        self.context.with(|driver| driver.is_capturing(&self.objects().0)).unwrap_or(true)
    }

    /// Whether the work before the last mark is done.
    pub fn is_passed(&self) -> Result<bool> {
        Ok(!self.is_recorded || self.context.with(|driver| driver.query(&self.objects().1))?)
    }

    fn objects(&self) -> &(Stream, Event) {
        self.objects.as_ref().expect("a marker has its objects until it is dropped")
    }
}

impl Drop for StreamMarker {
    fn drop(&mut self) {
        // Destroying a stream would end the capture that it is part of, so that one is left behind.
        let is_captured = self.is_captured();
        let Some((stream, event)) = self.objects.take() else { return };
        log_failure(self.context.with(|driver| {
            let destroyed = driver.destroy_event(event);
            if is_captured { destroyed } else { driver.destroy_stream(stream).and(destroyed) }
        }));
    }
}
