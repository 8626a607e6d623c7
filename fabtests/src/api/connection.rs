//! Passive endpoints, connections and their events.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use libfabric_sys::*;

use super::av::NAME_MAX;
use super::error::{Error, Result, check};
use super::handle::Handle;
use super::{Endpoint, Eq, Fabric, Info, Provider};

/// Room for any provider's connection data.
const DATA_MAX: usize = 1024;

/// An endpoint that listens.
pub struct Passive(Arc<Handle<fid_pep>>);

/// An event of a connection, or an error entry.
pub struct Event {
    /// Such as `FI_CONNECTED`. For an error entry it is `FI_NOTIFY`.
    pub kind: u32,
    /// That of an error entry, or else 0.
    pub err: c_int,
    /// The handle of the endpoint that it concerns.
    pub fid: fid_t,
    /// That of an `FI_CONNREQ`.
    pub info: Option<Info>,
    /// What the peer sent along.
    pub data: Vec<u8>,
}

impl Fabric {
    /// Opens a passive endpoint that raises its events on `eq`. It does not listen yet.
    pub fn passive(&self, info: &Info, eq: &Eq) -> Result<Passive> {
        let fabric = self.0.raw();
        // SAFETY: the fabric is open and the info is valid.
        let handle = Handle::open("fi_passive_ep", (self.clone(), info.clone()), |out| unsafe {
            call!(fabric, ops.passive_ep(fabric, info.raw, out, null_mut()))
        })?;
        handle.bind(eq.0.fid(), eq.clone(), 0)?;
        Ok(Passive(handle))
    }
}

impl Passive {
    /// Its handle, as events and an `fi_info` have it.
    pub fn fid(&self) -> fid_t {
        self.0.fid()
    }

    /// Has it take requests.
    pub fn listen(&self) -> Result<()> {
        let pep = self.0.raw();
        // SAFETY: it is open.
        check("fi_listen", unsafe { call!(pep, cm.listen(pep)) }).map(drop)
    }

    /// The address to connect to.
    pub fn name(&self) -> Vec<u8> {
        let (pep, mut name, mut len) = (self.0.raw(), [0; NAME_MAX], NAME_MAX);
        // SAFETY: `name` has `len` bytes.
        let returned =
            unsafe { call!(pep, cm.getname(pep.cast(), name.as_mut_ptr().cast(), &mut len)) };
        check("fi_getname", returned).unwrap();
        name[..len].to_vec()
    }

    /// Limits the requests that have no answer yet.
    pub fn set_backlog(&self, mut backlog: c_int) -> Result<()> {
        // SAFETY: the command takes an `int`.
        unsafe { self.0.control(FI_BACKLOG, (&raw mut backlog).cast()) }
    }

    /// Turns down the request that came with `info`.
    pub fn reject(&self, info: &Info, data: &[u8]) -> Result<()> {
        let pep = self.0.raw();
        // SAFETY: it is open, and the data has that length.
        let returned =
            unsafe { call!(pep, cm.reject(pep, info.handle, data.as_ptr().cast(), data.len())) };
        check("fi_reject", returned).map(drop)
    }
}

impl Endpoint {
    /// Its handle, as events have it.
    pub fn fid(&self) -> fid_t {
        self.handle.fid()
    }

    /// Asks the listener at `name` for a connection.
    pub fn connect(&self, name: &[u8], data: &[u8]) -> Result<()> {
        let (ep, name) = (self.handle.raw(), [name, &[0; NAME_MAX]].concat());
        // SAFETY: it is open, no name is longer than this one, and the data has that length.
        let returned = unsafe {
            call!(ep, cm.connect(ep, name.as_ptr().cast(), data.as_ptr().cast(), data.len()))
        };
        check("fi_connect", returned).map(drop)
    }

    /// Accepts the request that it was opened for.
    pub fn accept(&self, data: &[u8]) -> Result<()> {
        let ep = self.handle.raw();
        // SAFETY: it is open, and the data has that length.
        check("fi_accept", unsafe { call!(ep, cm.accept(ep, data.as_ptr().cast(), data.len())) })
            .map(drop)
    }

    /// Ends its connection.
    pub fn shutdown(&self) -> Result<()> {
        let ep = self.handle.raw();
        // SAFETY: it is open.
        check("fi_shutdown", unsafe { call!(ep, cm.shutdown(ep, 0)) }).map(drop)
    }

    /// The address at the other end.
    pub fn peer_name(&self) -> Result<Vec<u8>> {
        let (ep, mut name, mut len) = (self.handle.raw(), [0; NAME_MAX], NAME_MAX);
        // SAFETY: `name` has `len` bytes.
        check("fi_getpeer", unsafe {
            call!(ep, cm.getpeer(ep, name.as_mut_ptr().cast(), &mut len))
        })?;
        Ok(name[..len].to_vec())
    }
}

impl Eq {
    /// Sleeps for the next event of a connection that `provider` has.
    pub fn event(&self, provider: &Provider, timeout_ms: i32) -> Result<Event> {
        #[repr(C)]
        struct Entry(fi_eq_cm_entry, [u8; DATA_MAX]);
        let (eq, mut kind, mut entry) = (self.0.raw(), 0, Entry(Default::default(), [0; _]));
        // SAFETY: the entry has that size.
        let returned = unsafe {
            call!(
                eq,
                ops.sread(
                    eq,
                    &mut kind,
                    (&raw mut entry).cast(),
                    size_of::<Entry>(),
                    timeout_ms,
                    0
                )
            )
        };
        let len = match check("fi_eq_sread", returned) {
            Err(Error { code: FI_EAVAIL, .. }) => return self.error(),
            other => other? - size_of::<fi_eq_cm_entry>(),
        };
        let Entry(fi_eq_cm_entry { fid, info }, data) = entry;
        // SAFETY: the info of a request is its reader's to free.
        let info = (kind == FI_CONNREQ).then(|| unsafe { provider.adopt(info) });
        Ok(Event { kind, err: 0, fid, info, data: data[..len].to_vec() })
    }

    fn error(&self) -> Result<Event> {
        let (eq, mut data) = (self.0.raw(), [0; DATA_MAX]);
        let mut entry = fi_eq_err_entry {
            err_data: data.as_mut_ptr().cast(),
            err_data_size: DATA_MAX,
            ..Default::default()
        };
        // SAFETY: the entry's buffer has that size.
        check("fi_eq_readerr", unsafe { call!(eq, ops.readerr(eq, &mut entry, 0)) })?;
        let data = data[..entry.err_data_size].to_vec();
        Ok(Event { kind: FI_NOTIFY, err: entry.err, fid: entry.fid, info: None, data })
    }
}
