//! `fid_av`.

use std::ffi::{c_char, c_int, c_void};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use libfabric_sys::*;
use weft_fabric::address::Address;
use weft_fabric::{Addr, AddressVector};

use crate::boundary::{
    Errno, Result, array, counted, given, put, put_bytes, put_text, require, status, string,
    unsupported,
};
use crate::domain::Parent;
use crate::format::{self, Format};
use crate::object::{self, Class, body, fid_of, table};

const INSERT_BATCH: usize = 256;

pub struct Av {
    pub parent: Parent,
    pub table: Arc<AddressVector>,
    format: Format,
}

impl Class for Av {
    type Head = fid_av;
    const CLASS: usize = FI_CLASS_AV;
}

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insertsvc),
    insertsym: Some(insertsym),
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(straddr),
    av_set: unsupported!(A B C D),
    insert_auth_key: unsupported!(A B C D E),
    lookup_auth_key: unsupported!(A B C D),
    set_user_id: unsupported!(A B C D),
};

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attr: *mut fi_av_attr,
    out: *mut *mut fid_av,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let (domain, parent) = Parent::of(domain)?;
        let fi_av_attr { name, flags, type_, rx_ctx_bits, .. } = *given(attr)?;
        require(name.is_null(), FI_ENOSYS, "named address vectors are not supported")?;
        require(rx_ctx_bits == 0, FI_ENOSYS, "scalable endpoints are not supported")?;
        require(
            flags & !FI_SYMMETRIC == 0,
            FI_ENOSYS,
            "of an address vector's flags only FI_SYMMETRIC is supported",
        )?;
        require(type_ <= FI_AV_TABLE, FI_EINVAL, "no such type of address vector")?;
        if type_ == FI_AV_UNSPEC {
            (*attr).type_ = FI_AV_TABLE;
        }

        let head = fid_av { fid: fid_of::<Av>(context), ops: table(&OPS) };
        object::open(out, head, Av { parent, table: Arc::default(), format: domain.format })
    })
}

impl Av {
    /// Inserts what is valid of `addresses`, reports on each, and counts the successes.
    ///
    /// # Safety
    ///
    /// `out`, and under `FI_SYNC_ERR` also `context`, must be null or have room for each.
    unsafe fn insert_all(
        &self,
        addresses: impl Iterator<Item = Result<Address>>,
        out: *mut fi_addr_t,
        flags: u64,
        context: *mut c_void,
    ) -> Result<usize> {
        require(
            flags & !(FI_MORE | FI_SYNC_ERR) == 0,
            FI_EBADFLAGS,
            "a flag of this insertion is not supported",
        )?;
        let errors =
            if flags & FI_SYNC_ERR != 0 { context.cast::<c_int>() } else { std::ptr::null_mut() };
        let (mut addresses, mut index, mut inserted) = (addresses.map(checked).peekable(), 0, 0);
        // In batches, since each one locks every endpoint that is bound.
        while addresses.peek().is_some() {
            let batch: Vec<_> = addresses.by_ref().take(INSERT_BATCH).collect();
            let valid: Vec<_> = batch.iter().flatten().copied().collect();
            let mut addrs = self.parent.core.insert_addresses(&self.table, &valid)?.into_iter();
            inserted += valid.len();
            for address in batch {
                let addr = address.and_then(|_| addrs.next().ok_or(Errno(FI_EOTHER)));
                // SAFETY: the caller vouches for the room.
                unsafe {
                    if !out.is_null() {
                        put(out.add(index), addr.map_or(FI_ADDR_NOTAVAIL, |addr| addr.0))?;
                    }
                    if !errors.is_null() {
                        put(errors.add(index), addr.map_or_else(|Errno(number)| number, |_| 0))?;
                    }
                }
                index += 1;
            }
        }
        Ok(inserted)
    }
}

fn checked(address: Result<Address>) -> Result<Address> {
    let address = address?;
    let is_somewhere = address.instance_id().is_some() || address.socket_addr().port() != 0;
    require(is_somewhere, FI_EADDRNOTAVAIL, "an address has no port")?;
    weft_os::require_memory()?;
    Ok(address)
}

unsafe extern "C" fn insert(
    av: *mut fid_av,
    mut names: *const c_void,
    count: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    counted(|| unsafe {
        let av: &Av = body(av);
        require(count == 0 || !names.is_null(), FI_EINVAL, "the addresses are NULL")?;
        let addresses = (0..count).map(|_| {
            let bytes = av.format.bytes_at(names)?;
            names = names.byte_add(bytes.len());
            format::decode(bytes)
        });
        av.insert_all(addresses, out, flags, context)
    }) as c_int
}

unsafe extern "C" fn insertsvc(
    av: *mut fid_av,
    node: *const c_char,
    service: *const c_char,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    unsafe { insertsym(av, node, 1, service, 1, out, flags, context) }
}

/// fi_av(3): the host `steps` after `node`, by its address or the number that ends its name.
fn later_node(node: &str, steps: usize) -> Option<String> {
    let stem = node.trim_end_matches(|c: char| c.is_ascii_digit());
    let digits = &node[stem.len()..];
    Some(match node.parse() {
        _ if steps == 0 => node.into(),
        Ok(IpAddr::V4(ip)) => {
            std::net::Ipv4Addr::from(ip.to_bits().checked_add(steps.try_into().ok()?)?).to_string()
        }
        Ok(IpAddr::V6(ip)) => {
            std::net::Ipv6Addr::from(ip.to_bits().checked_add(steps as u128)?).to_string()
        }
        Err(_) => {
            format!("{stem}{:01$}", digits.parse::<usize>().ok()?.checked_add(steps)?, digits.len())
        }
    })
}

unsafe extern "C" fn insertsym(
    av: *mut fid_av,
    node: *const c_char,
    nodes: usize,
    service: *const c_char,
    services: usize,
    out: *mut fi_addr_t,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: by the contract.
    counted(|| unsafe {
        let av: &Av = body(av);
        let node = string(node).and_then(|node| node.to_str().ok()).ok_or(Errno(FI_EINVAL))?;

        let hosts: Vec<Result<SocketAddr>> = Vec::from_iter((0..nodes).map(|steps| {
            let node = later_node(node, steps).and_then(|node| std::ffi::CString::new(node).ok());
            format::resolve(Some(&node.ok_or(Errno(FI_EINVAL))?), string(service), 0, av.format)
        }));
        let addresses = hosts.into_iter().flat_map(|host| {
            (0..services).map(move |steps| {
                let port = u16::try_from(usize::from(host?.port()) + steps)
                    .map_err(|_| Errno(FI_EINVAL))?;
                Ok(Address::plain(SocketAddr::new(host?.ip(), port)))
            })
        });
        av.insert_all(addresses, out, flags, context)
    }) as c_int
}

unsafe extern "C" fn remove(
    av: *mut fid_av,
    addrs: *mut fi_addr_t,
    count: usize,
    flags: u64,
) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let (av, addrs): (&Av, _) = unsafe { (body(av), array(addrs, count)?) };
        require(flags == 0, FI_EBADFLAGS, "removal takes no flags")?;
        let remove = |&addr| av.parent.core.remove_address(&av.table, Addr(addr));
        let results: Vec<_> = addrs.iter().map(remove).collect();
        Ok(results.into_iter().collect::<weft_fabric::Result<()>>()?)
    })
}

unsafe extern "C" fn lookup(
    av: *mut fid_av,
    addr: fi_addr_t,
    out: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let av: &Av = body(av);
        av.parent.core.require_own()?;
        let address = av.table.get(Addr(addr))?;
        match put_bytes(&av.format.encode(&address), out, len) {
            // fi_av(3): the address is truncated, and the length tells.
            Err(Errno(FI_ETOOSMALL)) => Ok(()),
            result => result,
        }
    })
}

unsafe extern "C" fn straddr(
    av: *mut fid_av,
    name: *const c_void,
    out: *mut c_char,
    len: *mut usize,
) -> *const c_char {
    // SAFETY: by the contract.
    status(|| unsafe {
        let address = body::<Av, _>(av).format.bytes_at(name).and_then(format::decode);
        let text = address.map_or("invalid address".into(), |address| address.to_string());
        put_text(&text, out, *given(len)?);
        put(len, text.len() + 1)
    });
    out
}
