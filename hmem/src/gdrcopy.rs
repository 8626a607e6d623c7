//! gdrcopy: device memory mapped for the CPU, so that a short copy needs no GPU call.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};

use gdrcopy_sys::{Api, GDR_ATTR_USING_DMA_BUF_MMAP, GPU_PAGE_SIZE, LIBRARY, gdr_mh_t, gdr_t};

use crate::context::Context;
use crate::driver::Place;
use crate::driver::cuda::call::relaxed;
use crate::error::{Error, Result, check, log_failure, not_loaded};
use crate::kind::Direction;
use crate::range::AddrRange;

/// The opened library.
pub(crate) struct Gdrcopy {
    api: Api,
    /// Whether it works without its kernel module, by mapping a dma-buf for each pin.
    uses_dma_buf: bool,
    /// How many pins there are. Changed only under the lock below.
    pins: AtomicUsize,
    /// Locked around every call but the copies, since the library is not thread-safe.
    connection: Mutex<Connection>,
    /// Live mappings by allocation id and first page, for registrations to share.
    mappings: Mutex<BTreeMap<(u64, usize), Weak<Mapping>>>,
}

struct Connection(gdr_t);

// SAFETY: the connection is tied to no thread.
unsafe impl Send for Connection {}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The library, opened on first use, or why it does not open.
pub(crate) fn load() -> Result<&'static Gdrcopy, &'static Error> {
    static GDRCOPY: LazyLock<Result<Gdrcopy>> = LazyLock::new(|| {
        let api = Api::load().map_err(|error| not_loaded(LIBRARY, &error))?;
        // SAFETY: the call has no preconditions.
        let connection = unsafe { (api.gdr_open)() };
        if connection.is_null() {
            let reason = "gdr_open failed: the gdrdrv module is absent or of another version";
            return Err(Error::Unavailable(reason.to_owned()));
        }
        let mut uses_dma_buf = 0;
        if let Some(get_attribute) = gdrcopy_sys::load_gdr_get_attribute() {
            // SAFETY: the output is a local. Releases before 2.6 refuse, and leave it alone.
            unsafe { get_attribute(connection, GDR_ATTR_USING_DMA_BUF_MMAP, &mut uses_dma_buf) };
        }
        Ok(Gdrcopy {
            api,
            uses_dma_buf: uses_dma_buf != 0,
            pins: AtomicUsize::new(0),
            connection: Mutex::new(Connection(connection)),
            mappings: Mutex::default(),
        })
    });
    GDRCOPY.as_ref()
}

impl Gdrcopy {
    pub fn version(&self) -> String {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the outputs are locals.
        unsafe { (self.api.gdr_runtime_get_version)(&mut major, &mut minor) };
        format!("{major}.{minor}")
    }

    /// Maps the GPU pages under `range`, or shares a mapping that already holds them.
    pub fn map(&'static self, place: Place, range: AddrRange) -> Result<Arc<Mapping>> {
        let context = Context::open(place)?;
        let allocation = context.with(|driver| driver.allocation(range.start))?;
        if !allocation.range.covers(range) {
            return Err(Error::Unsupported("the buffer is not within one allocation"));
        }
        // The kernel module pins whole GPU pages. A dma-buf is made of host pages, and one that
        // was rounded to GPU pages could leave the allocation.
        let page = if self.uses_dma_buf { rustix::param::page_size() } else { GPU_PAGE_SIZE };
        let pages = range.pages(page);
        let key = (allocation.id, pages.start);
        let nearest = lock(&self.mappings)
            .range((allocation.id, 0)..=key)
            .next_back()
            .map(|(_, mapping)| mapping.clone());
        if let Some(mapping) = nearest.and_then(|mapping| mapping.upgrade())
            && mapping.pages.covers(pages)
        {
            return Ok(mapping);
        }
        let mapping = Arc::new(self.pin_and_map(context, key, pages)?);

        lock(&self.mappings).insert(key, Arc::downgrade(&mapping));
        Ok(mapping)
    }

    fn pin_and_map(
        &'static self,
        context: Arc<Context>,
        key: (u64, usize),
        pages: AddrRange,
    ) -> Result<Mapping> {
        let (api, connection) = (&self.api, lock(&self.connection));
        if self.uses_dma_buf && self.pins.load(Ordering::Relaxed) >= descriptor_budget() {
            return Err(Error::Unsupported("its pins hold a quarter of the allowed descriptors"));
        }
        let (mut pin, mut window) = (gdr_mh_t::default(), null_mut());
        // Making a dma-buf calls CUDA.
        let _relaxed = relaxed();
        // SAFETY: the lock is held, and the outputs are locals.
        context.with(|_| unsafe {
            let code =
                (api.gdr_pin_buffer)(connection.0, pages.start as _, pages.len, 0, 0, &mut pin);
            check("gdr_pin_buffer", code)?;
            check("gdr_map", (api.gdr_map)(connection.0, pin, &mut window, pages.len)).inspect_err(
                |_| {
                    log_failure(check(
                        "gdr_unpin_buffer",
                        (api.gdr_unpin_buffer)(connection.0, pin),
                    ))
                },
            )
        })?;
        self.pins.fetch_add(1, Ordering::Relaxed);
        Ok(Mapping { library: self, _context: context, key, pages, pin, window: window as usize })
    }
}

/// How many descriptors pins may hold. The application and the transports need the others.
fn descriptor_budget() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit.map_or(usize::MAX, |limit| limit as usize / 4)
}

/// Whole GPU pages, pinned and mapped until the last registration that uses them is dropped.
pub(crate) struct Mapping {
    library: &'static Gdrcopy,
    _context: Arc<Context>,
    key: (u64, usize),
    pages: AddrRange,
    pin: gdr_mh_t,
    /// Where the CPU sees the first page.
    window: usize,
}

impl Mapping {
    /// # Safety
    /// `host` is valid for `len` bytes.
    pub unsafe fn copy(
        &self,
        direction: Direction,
        device: usize,
        host: *mut u8,
        len: usize,
    ) -> Result<()> {
        if !self.pages.covers(AddrRange::new(device, len)) {
            return Err(Error::OutOfBounds);
        }
        let (api, host) = (&self.library.api, host.cast());
        let window = (self.window + (device - self.pages.start)) as *mut _;
        // SAFETY: the range is within the mapping, which the borrow keeps alive.
        unsafe {
            match direction {
                Direction::ToDevice => check(
                    "gdr_copy_to_mapping",
                    (api.gdr_copy_to_mapping)(self.pin, window, host, len),
                ),
                Direction::FromDevice => check(
                    "gdr_copy_from_mapping",
                    (api.gdr_copy_from_mapping)(self.pin, host, window, len),
                ),
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let mut mappings = lock(&self.library.mappings);
        if mappings.get(&self.key).is_some_and(|entry| entry.strong_count() == 0) {
            mappings.remove(&self.key);
        }
        drop(mappings);
        let (api, connection) = (&self.library.api, lock(&self.library.connection));
        self.library.pins.fetch_sub(1, Ordering::Relaxed);
        // SAFETY: the lock is held, and no copy runs, since a copy borrows the mapping.
        unsafe {
            let code = (api.gdr_unmap)(connection.0, self.pin, self.window as _, self.pages.len);
            log_failure(check("gdr_unmap", code));
            log_failure(check("gdr_unpin_buffer", (api.gdr_unpin_buffer)(connection.0, self.pin)));
        }
    }
}

impl std::fmt::Debug for Mapping {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.pages.fmt(formatter)
    }
}
