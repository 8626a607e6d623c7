//! `fi_getinfo`: its hints and its results.

use std::ffi::{CStr, CString, c_char, c_void};
use std::mem::offset_of;
use std::net::{IpAddr, SocketAddr};
use std::ptr::{self, null_mut};
use std::sync::Arc;

use libfabric_sys::*;
use rustix::net::AddressFamily;

use super::Provider;
use super::error::{Result, check};

/// The arguments of `fi_getinfo`. Pointers inside the attributes are ignored, except to an open object.
#[derive(Clone, Default)]
#[allow(missing_docs, reason = "each is the argument or hint of the same name")]
pub struct Hints {
    /// The newest, unless set.
    pub version: Option<u32>,
    pub node: Option<CString>,
    pub service: Option<CString>,
    pub flags: u64,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addr: Option<Vec<u8>>,
    pub dest_addr: Option<Vec<u8>>,
    pub auth_key: Option<Vec<u8>>,
    pub domain_auth_key: Option<Vec<u8>>,
    pub fabric: fi_fabric_attr,
    pub tx: fi_tx_attr,
    pub rx: fi_rx_attr,
    pub ep: fi_ep_attr,
    pub domain: fi_domain_attr,
    pub domain_name: Option<CString>,
    pub fabric_name: Option<CString>,
    /// Passes null pointers in place of `tx`, `rx`, `ep` and `domain`.
    pub without_attributes: bool,
}

impl Hints {
    /// Asks for an RDM endpoint with `caps`, and offers the provider no mode bits.
    pub fn new(caps: u64) -> Hints {
        Hints {
            caps,
            ep: fi_ep_attr { type_: FI_EP_RDM, ..Default::default() },
            ..Default::default()
        }
    }

    /// The same, but offers every mode that this wrapper can keep to.
    pub fn undemanding(caps: u64) -> Hints {
        let mut hints = Hints { mode: FI_CONTEXT | FI_CONTEXT2, ..Hints::new(caps) };
        hints.domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
        hints
    }
}

/// An attribute followed by zeroes, which a newer libfabric reads as unset fields.
#[repr(C)]
struct Padded<T>(T, [u64; 8]);

fn padded<T>(attr: T) -> Padded<T> {
    Padded(attr, [0; 8])
}

fn c_text(text: &Option<CString>) -> *mut c_char {
    text.as_ref().map_or(null_mut(), |text| text.as_ptr().cast_mut())
}

impl Provider {
    /// Every answer to `hints`. There is at least one.
    pub fn getinfo(&self, hints: &Hints) -> Result<Vec<Info>> {
        let (mut tx, mut rx) = (padded(hints.tx), padded(hints.rx));
        let mut ep = padded(fi_ep_attr { auth_key: null_mut(), ..hints.ep });
        if let Some(key) = &hints.auth_key {
            (ep.0.auth_key, ep.0.auth_key_size) = (key.as_ptr().cast_mut(), key.len());
        }
        let name = c_text(&hints.domain_name);
        let mut domain = padded(fi_domain_attr { name, auth_key: null_mut(), ..hints.domain });
        if let Some(key) = &hints.domain_auth_key {
            (domain.0.auth_key, domain.0.auth_key_size) = (key.as_ptr().cast_mut(), key.len());
        }
        let mut fabric = padded(fi_fabric_attr {
            name: c_text(&hints.fabric_name),
            prov_name: self.name.as_ptr().cast_mut(),
            ..hints.fabric
        });
        let mut raw = padded(fi_info {
            caps: hints.caps,
            mode: hints.mode,
            addr_format: hints.addr_format,
            fabric_attr: (&raw mut fabric).cast(),
            ..Default::default()
        });
        if let Some(name) = &hints.src_addr {
            (raw.0.src_addr, raw.0.src_addrlen) = (name.as_ptr().cast_mut().cast(), name.len());
        }
        if let Some(name) = &hints.dest_addr {
            (raw.0.dest_addr, raw.0.dest_addrlen) = (name.as_ptr().cast_mut().cast(), name.len());
        }
        if !hints.without_attributes {
            (raw.0.tx_attr, raw.0.rx_attr) = ((&raw mut tx).cast(), (&raw mut rx).cast());
            (raw.0.ep_attr, raw.0.domain_attr) = ((&raw mut ep).cast(), (&raw mut domain).cast());
        }

        let version = hints.version.unwrap_or(self.api_version());
        let (node, service, mut head) = (c_text(&hints.node), c_text(&hints.service), null_mut());
        // SAFETY: everything that the hints point to outlives the call.
        let returned = unsafe {
            (self.getinfo)(version, node, service, hints.flags, (&raw const raw).cast(), &mut head)
        };
        check("fi_getinfo", returned)?;
        assert!(!head.is_null(), "fi_getinfo succeeded and returned nothing");

        let list = Arc::new(List { head, provider: self.clone() });
        let mut answers = Vec::new();
        while !head.is_null() {
            answers.push(Info { raw: head, list: list.clone() });
            // SAFETY: `head` is an entry of the list, which is ours.
            unsafe {
                if self.libfabric.is_none() {
                    (*(*head).fabric_attr).api_version = version;
                }
                head = (*head).next;
            }
        }
        Ok(answers)
    }
}

impl Provider {
    /// # Safety
    /// `raw` must be one of its infos, which nobody else frees.
    pub(super) unsafe fn adopt(&self, raw: *mut fi_info) -> Info {
        Info { raw, list: Arc::new(List { head: raw, provider: self.clone() }) }
    }
}

struct List {
    head: *mut fi_info,
    provider: Provider,
}

// SAFETY: the list is plain heap memory, and is only read once it has been built.
unsafe impl Send for List {}
// SAFETY: as above.
unsafe impl Sync for List {}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: the same provider allocated the list, and no `Info` refers to it any more.
        unsafe { (self.provider.free_info)(self.head) }
    }
}

/// One answer of `fi_getinfo`. It dereferences to the C struct.
#[derive(Clone)]
pub struct Info {
    pub(super) raw: *mut fi_info,
    list: Arc<List>,
}

// SAFETY: `raw` points into `list`.
unsafe impl Send for Info {}
// SAFETY: as above.
unsafe impl Sync for Info {}

impl std::ops::Deref for Info {
    type Target = fi_info;

    fn deref(&self) -> &fi_info {
        // SAFETY: `list` keeps the entry alive.
        unsafe { &*self.raw }
    }
}

/// A `fid_nic` by value. The pointers in `link` lead nowhere.
#[allow(missing_docs, reason = "each is the attribute of the same name")]
pub struct Nic {
    pub name: Option<String>,
    pub driver: Option<String>,
    pub address: Option<String>,
    pub bus: fi_bus_attr,
    pub link: fi_link_attr,
}

impl Info {
    pub(super) fn provider(&self) -> &Provider {
        &self.list.provider
    }

    /// The sending side.
    pub fn tx(&self) -> fi_tx_attr {
        // SAFETY: every answer has all of its attributes.
        unsafe { *self.tx_attr }
    }

    /// The receiving side.
    pub fn rx(&self) -> fi_rx_attr {
        // SAFETY: as in `tx`.
        unsafe { *self.rx_attr }
    }

    /// The endpoint.
    pub fn ep(&self) -> fi_ep_attr {
        // SAFETY: as in `tx`.
        unsafe { *self.ep_attr }
    }

    /// The domain, without the fields that libfabric 1.17 lacks.
    pub fn domain(&self) -> fi_domain_attr {
        let mut attr = fi_domain_attr::default();
        let oldest = offset_of!(fi_domain_attr, max_ep_auth_key);
        // SAFETY: the struct is at least that long in every version.
        unsafe {
            ptr::copy_nonoverlapping(self.domain_attr.cast::<u8>(), (&raw mut attr).cast(), oldest)
        };
        attr
    }

    /// The open fabric and domain that it refers to, or null.
    pub fn instances(&self) -> (*mut fid_fabric, *mut fid_domain) {
        // SAFETY: as in `tx`.
        (unsafe { (*self.fabric_attr).fabric }, self.domain().domain)
    }

    /// Calls `open` with a copy that `change` has altered.
    pub(super) fn with_changes<R>(
        &self,
        change: impl FnOnce(&mut fi_info, &mut fi_tx_attr),
        open: impl FnOnce(*mut fi_info) -> R,
    ) -> R {
        let (mut info, mut tx) = (padded(**self), padded(self.tx()));
        change(&mut info.0, &mut tx.0);
        info.0.tx_attr = (&raw mut tx).cast();
        open((&raw mut info).cast())
    }

    /// The names of the fabric and of the domain.
    pub fn names(&self) -> [Option<CString>; 2] {
        // SAFETY: each is null or a C string.
        unsafe {
            [(*self.fabric_attr).name, self.domain().name]
                .map(|name| (!name.is_null()).then(|| CStr::from_ptr(name).to_owned()))
        }
    }

    /// What its `nic` says, read from a copy such as `fi_dupinfo` makes.
    pub fn nic(&self) -> Option<Nic> {
        // SAFETY: a `nic` has its table and its three parts, and each text is null or a C string.
        unsafe {
            let (original, mut copy) = (self.nic.as_ref()?, null_mut::<fid_nic>());
            let ops = *original.fid.ops;
            assert_eq!(ops.control?(self.nic.cast(), FI_DUP, (&raw mut copy).cast()), 0);
            assert_ne!(copy, self.nic);
            let text = |text: *mut c_char| {
                (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
            };
            let (device, link) = (*(*copy).device_attr, *(*copy).link_attr);
            let nic = Nic {
                name: text(device.name),
                driver: text(device.driver),
                address: text(link.address),
                bus: *(*copy).bus_attr,
                link,
            };
            assert_eq!(ops.close?(copy.cast()), 0);
            Some(nic)
        }
    }

    /// The local address, or nothing.
    pub fn source(&self) -> Vec<u8> {
        // SAFETY: the provider gave this address and length together.
        unsafe { bytes(self.src_addr, self.src_addrlen) }
    }

    /// The peer's address, or nothing.
    pub fn destination(&self) -> Vec<u8> {
        // SAFETY: as in `source`.
        unsafe { bytes(self.dest_addr, self.dest_addrlen) }
    }
}

/// # Safety
/// `start` must be null or point to `len` bytes.
unsafe fn bytes(start: *const c_void, len: usize) -> Vec<u8> {
    if start.is_null() {
        return Vec::new();
    }
    // SAFETY: the caller's promise.
    unsafe { std::slice::from_raw_parts(start.cast(), len) }.to_vec()
}

/// Reads a `sockaddr_in` or `sockaddr_in6`.
pub fn socket_address(name: &[u8]) -> Option<SocketAddr> {
    let family = AddressFamily::from_raw(u16::from_ne_bytes(*name.first_chunk()?));
    let ip = match (family, name.len()) {
        (AddressFamily::INET, 16) => IpAddr::from(*name[4..].first_chunk::<4>()?),
        (AddressFamily::INET6, 28) => IpAddr::from(*name[8..].first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes([name[2], name[3]])))
}
