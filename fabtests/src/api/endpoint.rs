//! Endpoints: binding, names and options.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::*;

use super::av::NAME_MAX;
use super::error::{Result, check};
use super::handle::Handle;
use super::{Av, Counter, Cq, Domain, Eq, Info, Op};

/// The three families of atomic calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `fi_atomic`.
    Plain,
    /// `fi_fetch_atomic`.
    Fetch,
    /// `fi_compare_atomic`.
    Compare,
}

/// An active endpoint, or contexts that serve as one.
pub struct Endpoint {
    pub(super) handle: Arc<Handle<fid_ep>>,
    /// Where receives are posted: the same, or a receive context.
    pub(super) receiver: Arc<Handle<fid_ep>>,
    /// What has the address, if these are its contexts.
    pub(super) scalable: Option<Arc<Handle<fid_ep>>>,
    pub(super) tx_cq: Cq,
    pub(super) rx_cq: Cq,
}

impl Domain {
    /// Opens an endpoint and binds it, adding `flags` for the queues. It is not yet enabled.
    pub fn endpoint(&self, av: &Av, tx_cq: &Cq, rx_cq: &Cq, flags: u64) -> Result<Endpoint> {
        let endpoint = self.queueless_endpoint(av, tx_cq, rx_cq, |_, _| {})?;
        endpoint.bind_queue(FI_TRANSMIT | flags)?;
        endpoint.bind_queue(FI_RECV | flags)?;
        Ok(endpoint)
    }

    /// Opens an endpoint with changed attributes, and leaves its queues to [`Endpoint::bind_queue`].
    pub fn queueless_endpoint(
        &self,
        av: &Av,
        tx_cq: &Cq,
        rx_cq: &Cq,
        change: impl FnOnce(&mut fi_info, &mut fi_tx_attr),
    ) -> Result<Endpoint> {
        let endpoint = self.unbound_endpoint(&self.info, tx_cq, rx_cq, change)?;
        endpoint.handle.bind(av.handle.fid(), av.clone(), 0)?;
        Ok(endpoint)
    }

    /// The same from any `info`, and without an address vector.
    pub fn unbound_endpoint(
        &self,
        info: &Info,
        tx_cq: &Cq,
        rx_cq: &Cq,
        change: impl FnOnce(&mut fi_info, &mut fi_tx_attr),
    ) -> Result<Endpoint> {
        let domain = self.handle.raw();
        // SAFETY: the domain is open and the info is valid.
        let handle = Handle::open("fi_endpoint", self.clone(), |out| unsafe {
            info.with_changes(change, |info| {
                call!(domain, ops.endpoint(domain, info, out, null_mut()))
            })
        })?;
        Ok(Endpoint::new(handle, tx_cq, rx_cq))
    }
}

impl Endpoint {
    pub(super) fn new(handle: Arc<Handle<fid_ep>>, tx_cq: &Cq, rx_cq: &Cq) -> Endpoint {
        let (receiver, tx_cq, rx_cq) = (handle.clone(), tx_cq.clone(), rx_cq.clone());
        Endpoint { handle, receiver, scalable: None, tx_cq, rx_cq }
    }

    /// What the queue and the counters of the receive side are bound to.
    fn receive_side(&self) -> &Arc<Handle<fid_ep>> {
        if self.scalable.is_some() { &self.receiver } else { &self.handle }
    }
    /// Binds the queue of the one side that `flags` name.
    pub fn bind_queue(&self, flags: u64) -> Result<()> {
        let (side, cq) = if flags & FI_RECV != 0 {
            (self.receive_side(), &self.rx_cq)
        } else {
            (&self.handle, &self.tx_cq)
        };
        side.bind(cq.handle.fid(), cq.clone(), flags)
    }
    /// Has `counter` count the operations in `flags`.
    pub fn bind_counter(&self, counter: &Counter, flags: u64) -> Result<()> {
        let incoming = flags & (FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE);
        if self.scalable.is_none() {
            return self.handle.bind(counter.0.fid(), counter.clone(), flags);
        }
        self.receiver.bind(counter.0.fid(), counter.clone(), incoming)?;
        self.handle.bind(counter.0.fid(), counter.clone(), flags & !incoming)
    }

    /// Sends the endpoint's events to `eq`.
    pub fn bind_eq(&self, eq: &Eq) -> Result<()> {
        self.handle.bind(eq.0.fid(), eq.clone(), 0)
    }

    /// Makes the endpoint ready for transfers.
    pub fn enable(&self) -> Result<()> {
        // SAFETY: the command takes no argument.
        let enable = |side: &Arc<Handle<_>>| unsafe { side.control(FI_ENABLE, null_mut()) };
        enable(&self.handle)?;
        if Arc::ptr_eq(self.receive_side(), &self.handle) { Ok(()) } else { enable(&self.receiver) }
    }

    /// The address that peers insert.
    pub fn name(&self) -> Vec<u8> {
        let mut name = [0; NAME_MAX];
        let (result, len) = self.name_into(&mut name);
        result.unwrap();
        name[..len].to_vec()
    }

    /// Asks for an address, before the endpoint is enabled.
    pub fn set_name(&self, name: &[u8]) -> Result<()> {
        let (ep, mut name) = (self.handle.raw(), name.to_vec());
        // SAFETY: the endpoint is open, and the name has that length.
        let returned =
            unsafe { call!(ep, cm.setname(ep.cast(), name.as_mut_ptr().cast(), name.len())) };
        check("fi_setname", returned).map(drop)
    }

    /// `fi_getname` into `room`, and the length that it reported. No room is a null pointer.
    pub fn name_into(&self, room: &mut [u8]) -> (Result<()>, usize) {
        let (ep, mut len) = (self.scalable.as_ref().unwrap_or(&self.handle).raw(), room.len());
        let start = if room.is_empty() { null_mut() } else { room.as_mut_ptr().cast() };
        // SAFETY: `start` has `len` bytes.
        let returned = unsafe { call!(ep, cm.getname(ep.cast(), start, &mut len)) };
        (check("fi_getname", returned).map(drop), len)
    }

    /// Asks the provider to give up on `op`.
    pub fn cancel(&self, op: &Op) -> Result<()> {
        let ep = if op.is_receive() { &self.receiver } else { &self.handle }.raw();
        // SAFETY: the endpoint is open and the context is alive.
        check("fi_cancel", unsafe { call!(ep, ops.cancel(ep.cast(), op.context())) }).map(drop)
    }

    /// Posts an empty receive with a null context, and then tries to cancel it.
    pub fn cancel_without_context(&self) -> Result<()> {
        let (ep, null) = (self.handle.raw(), null_mut());
        // SAFETY: the endpoint is open, and the receive has no memory.
        unsafe {
            check("fi_recv", call!(ep, msg.recv(ep, null, 0, null, FI_ADDR_UNSPEC, null)))?;
            check("fi_cancel", call!(ep, ops.cancel(ep.cast(), null))).map(drop)
        }
    }

    /// Reads an option whose type is `size_t`.
    pub fn size_option(&self, name: c_int) -> Result<usize> {
        let value = self.option(name, size_of::<usize>())?;
        Ok(usize::from_ne_bytes(value.try_into().expect("the option's length")))
    }

    /// Sets an option.
    pub fn set_option(&self, name: c_int, value: &[u8]) -> Result<()> {
        let ep = self.holder_of(name);
        // Aligned for any option's type.
        let mut aligned = [0u64; 2];
        assert!(value.len() <= size_of_val(&aligned));
        let start = aligned.as_mut_ptr().cast::<u8>();
        // SAFETY: the value fits.
        let returned = unsafe {
            start.copy_from_nonoverlapping(value.as_ptr(), value.len());
            call!(ep, ops.setopt(ep.cast(), FI_OPT_ENDPOINT, name, start.cast(), value.len()))
        };
        check("fi_setopt", returned).map(drop)
    }

    /// Weft's counters for this endpoint, such as `shm_bytes_sent`.
    pub fn statistics(&self) -> Result<BTreeMap<String, u64>> {
        let text = self.option(weft_plugin::OPT_COUNTERS, 8192)?;
        let parse = |pair: &str| {
            pair.split_once('=').and_then(|(name, value)| Some((name.into(), value.parse().ok()?)))
        };
        Ok(String::from_utf8_lossy(&text)
            .trim_end_matches('\0')
            .split_whitespace()
            .map(|pair| parse(pair).unwrap_or_else(|| panic!("{pair:?} is not name=value")))
            .collect())
    }

    /// The most elements that one such atomic may have.
    pub fn atomic_valid(&self, family: Family, datatype: fi_datatype, op: fi_op) -> Result<usize> {
        let (ep, mut count) = (self.handle.raw(), 0);
        // SAFETY: the endpoint is open.
        let returned = unsafe {
            match family {
                Family::Plain => call!(ep, atomic.writevalid(ep, datatype, op, &mut count)),
                Family::Fetch => call!(ep, atomic.readwritevalid(ep, datatype, op, &mut count)),
                Family::Compare => call!(ep, atomic.compwritevalid(ep, datatype, op, &mut count)),
            }
        };
        check("fi_atomicvalid", returned).map(|_| count)
    }

    /// The names of this endpoint's tables that are missing or have an empty slot.
    pub fn incomplete_tables(&self) -> Vec<&'static str> {
        // SAFETY: the endpoint is open.
        let ep = unsafe { *self.handle.raw() };
        let tables: [(_, *mut usize); 8] = [
            ("fid", ep.fid.ops.cast()),
            ("ops", ep.ops.cast()),
            ("cm", ep.cm.cast()),
            ("msg", ep.msg.cast()),
            ("rma", ep.rma.cast()),
            ("tagged", ep.tagged.cast()),
            ("atomic", ep.atomic.cast()),
            ("collective", ep.collective.cast()),
        ];
        // SAFETY: a table is a row of words, the first of which is its size.
        let complete = |table: *mut usize| unsafe {
            !table.is_null()
                && !std::slice::from_raw_parts(table, *table / size_of::<usize>()).contains(&0)
        };
        tables.into_iter().filter(|&(_, table)| !complete(table)).map(|(name, _)| name).collect()
    }

    fn holder_of(&self, option: c_int) -> *mut fid_ep {
        if option == FI_OPT_MIN_MULTI_RECV { &self.receiver } else { &self.handle }.raw()
    }

    /// Reads an option of up to `room` bytes.
    pub fn option(&self, name: c_int, room: usize) -> Result<Vec<u8>> {
        let (ep, mut words, mut len) = (self.holder_of(name), vec![0u64; room.div_ceil(8)], room);
        // SAFETY: `words` has `len` bytes.
        check("fi_getopt", unsafe {
            call!(
                ep,
                ops.getopt(ep.cast(), FI_OPT_ENDPOINT, name, words.as_mut_ptr().cast(), &mut len)
            )
        })?;
        Ok(words.into_iter().flat_map(u64::to_ne_bytes).take(len).collect())
    }
}
