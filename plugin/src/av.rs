//! `fid_av`.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use libfabric_sys::*;
use parking_lot::Mutex;
use weft_fabric::address::Address;
use weft_fabric::{Addr, AddressVector, AvSpec, ContextBits};
use weft_os::SharedLog;

use crate::boundary::{
    Errno, Result, array, counted, forbid_flags, given, put, put_bytes, put_text, refuse, require,
    status, string, unsupported,
};
use crate::domain::{Domain, Parent};
use crate::eq::Eq;
use crate::format::Format;
use crate::names::{Names, names};
use crate::object::{self, Class, Use, bind_once, body, expect, fid_of, table};

const FLAGS: Names = names!(FI_READ FI_EVENT FI_AV_USER_ID FI_FIREWALL_ADDR FI_PEER FI_AUTH_KEY);

const INSERT_BATCH: usize = 256;
/// The bounds on the entries behind `map_addr`, of which there are otherwise `count`.
const LEAST_MAP: usize = 1024;
const MOST_MAP: usize = 1 << 20;

pub struct Av {
    pub parent: Parent,
    pub table: Arc<AddressVector>,
    format: Format,
    is_read_only: bool,
    has_user_ids: bool,
    /// What `map_addr` of a named one points to: the `fi_addr_t` of each index.
    map: Box<[fi_addr_t]>,
    eq: Mutex<Option<Use>>,
}

impl Class for Av {
    type Head = fid_av;
    const CLASS: usize = FI_CLASS_AV;

    /// Insertion is synchronous, so the event queue gets no events.
    unsafe fn bind(&self, other: fid_t, flags: u64) -> Result {
        // SAFETY: the caller vouches for it.
        let (_, in_use) = unsafe { expect::<Eq, _>(other) }?;
        forbid_flags(flags, FI_EBADFLAGS, "fi_av_bind", &[])?;
        self.parent.core.require_own()?;
        bind_once(&mut self.eq.lock(), in_use, "the address vector has an event queue already")
    }
}

static OPS: fi_ops_av = fi_ops_av {
    size: size_of::<fi_ops_av>(),
    insert: Some(insert),
    insertsvc: Some(insertsvc),
    insertsym: Some(insertsym),
    remove: Some(remove),
    lookup: Some(lookup),
    straddr: Some(straddr),
    av_set: unsupported!(fi_av_set: A B C D),
    insert_auth_key: unsupported!(fi_av_insert_auth_key: A B C D E),
    lookup_auth_key: unsupported!(fi_av_lookup_auth_key: A B C D),
    set_user_id: Some(set_user_id),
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
        let fi_av_attr { name, flags, type_, rx_ctx_bits, count, map_addr, .. } = *given(attr)?;
        forbid_flags(
            flags & !(FI_SYMMETRIC | FI_READ | FI_AV_USER_ID),
            FI_ENOSYS,
            "fi_av_open",
            FLAGS,
        )?;
        require((0..=32).contains(&rx_ctx_bits), FI_EINVAL, "rx_ctx_bits must be from 0 to 32")?;
        let (is_read_only, has_user_ids) = (flags & FI_READ != 0, flags & FI_AV_USER_ID != 0);
        require(!is_read_only || !name.is_null(), FI_EINVAL, "FI_READ needs a name")?;
        require(type_ <= FI_AV_TABLE, FI_EINVAL, "no such type of address vector")?;
        if type_ == FI_AV_UNSPEC {
            (*attr).type_ = FI_AV_TABLE;
        }

        let head = fid_av { fid: fid_of::<Av>(context), ops: table(&OPS) };
        let log = string(name).map(|name| open_log(domain, name, is_read_only)).transpose()?;
        let wants_map = log.is_some() && map_addr.is_null();
        let map =
            (0..if wants_map { count.clamp(LEAST_MAP, MOST_MAP) as u64 } else { 0 }).collect();
        let spec = AvSpec { context_bits: ContextBits(rx_ctx_bits as u32), has_user_ids, log };
        let (table, format) = (Arc::new(AddressVector::new(spec)), domain.config.format);
        let av =
            Av { parent, table, format, is_read_only, has_user_ids, map, eq: Mutex::default() };
        object::open(out, head, av)?;
        if wants_map {
            (*attr).map_addr = body::<Av, _>(*out).map.as_ptr().cast_mut().cast();
        }
        Ok(())
    })
}

/// The log of the address vector that the processes of this user and provider know as `name`.
fn open_log(domain: &Domain, name: &CStr, is_read_only: bool) -> Result<SharedLog> {
    let escaped = |&byte: &u8| match byte {
        b'_' | b'-' | b'.' => char::from(byte).to_string(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
        _ => format!("%{byte:02x}"),
    };
    let name: String = name.to_bytes().iter().map(escaped).collect();
    // SAFETY: `geteuid` has no preconditions.
    let file = format!("{}-av-{}-{name}", domain.provider.name(), unsafe { libc::geteuid() });
    let folder = domain.core.settings().shm_dir.as_deref().map_or(Path::new("/dev/shm"), Path::new);
    let path = folder.join(file);
    SharedLog::open(&path, !is_read_only).map_err(|error| {
        refuse(error.raw_os_error().unwrap_or(FI_EIO), format!("{}: {error}", path.display()))
    })
}

/// Whether the argument of `fi_av_insert` is the text of an address. fi_av(3) asks for an array of
/// pointers to strings, but older programs pass the strings one after the other.
///
/// # Safety
///
/// `names` must be one of the two.
unsafe fn is_packed_text(names: *const c_void) -> bool {
    let starts_with = |start: &[u8]| {
        // SAFETY: it reads no more than a pointer has, and stops at the end of a string.
        start
            .iter()
            .enumerate()
            .all(|(at, byte)| unsafe { *names.cast::<u8>().add(at) }.eq_ignore_ascii_case(byte))
    };
    // No pointer has these in its upper bytes.
    [&b"weft://"[..], b"fi_socka", b"fi_shm:/"].into_iter().any(starts_with)
}

impl Av {
    fn require_writable(&self) -> Result {
        require(!self.is_read_only, FI_EACCES, "the address vector was opened with FI_READ")
    }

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
        let known = FI_MORE | FI_SYNC_ERR | if self.has_user_ids { 0 } else { FI_AV_USER_ID };
        forbid_flags(flags & !known, FI_EBADFLAGS, "fi_av_insert on this address vector", FLAGS)?;
        self.require_writable()?;
        let has_user_ids = flags & FI_AV_USER_ID != 0;
        require(!has_user_ids || !out.is_null(), FI_EINVAL, "FI_AV_USER_ID needs an array of ids")?;
        let has_room = flags & FI_SYNC_ERR == 0 || !context.is_null();
        require(has_room, FI_EINVAL, "FI_SYNC_ERR needs an array as the context")?;
        let errors =
            if flags & FI_SYNC_ERR != 0 { context.cast::<c_int>() } else { std::ptr::null_mut() };
        let (mut addresses, mut index, mut inserted) = (addresses.map(checked).peekable(), 0, 0);
        // In batches, since each one locks every endpoint that is bound.
        while addresses.peek().is_some() {
            let batch: Vec<_> = addresses.by_ref().take(INSERT_BATCH).collect();
            let valid: Vec<_> = batch.iter().flatten().copied().collect();
            let with_ids =
                batch.iter().zip(index..).filter(|(address, _)| has_user_ids && address.is_ok());
            // SAFETY: the caller vouches for the array.
            let ids: Vec<_> =
                with_ids.map(|(_, at)| Addr(unsafe { out.add(at).read_unaligned() })).collect();
            let mut addrs =
                self.parent.core.insert_with_user_ids(&self.table, &valid, &ids)?.into_iter();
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
        let has_pointers = count > 0 && av.format.is_text() && !is_packed_text(names);
        let addresses = (0..count).map(|index| {
            if has_pointers {
                return av
                    .format
                    .decode(av.format.bytes_at(*names.cast::<*const c_void>().add(index))?);
            }
            let bytes = av.format.bytes_at(names)?;
            names = names.byte_add(bytes.len());
            av.format.decode(bytes)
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
    if let Some((host, scope)) = node.split_once('%') {
        return Some(format!("{}%{scope}", later_node(host, steps)?));
    }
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

fn later_port(address: Address, steps: usize) -> Result<Address> {
    if steps == 0 {
        return Ok(address);
    }
    require(address.instance_id().is_none(), FI_EINVAL, "a full address names one endpoint alone")?;
    let mut socket_addr = address.socket_addr_as_given();
    let port = u16::try_from(steps).ok().and_then(|steps| socket_addr.port().checked_add(steps));
    socket_addr.set_port(port.ok_or_else(|| refuse(FI_EINVAL, "the services go beyond 65535"))?);
    Ok(Address::plain(socket_addr))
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
        let (node, service) = (string(node), string(service));
        require(node.or(service).is_some(), FI_EINVAL, "the node and the service are both NULL")?;

        let hosts = (0..nodes).map(|steps| {
            if steps == 0 {
                return av.format.resolve(node, service, 0);
            }
            let later =
                node.and_then(|node| CString::new(later_node(node.to_str().ok()?, steps)?).ok());
            let later =
                later.ok_or_else(|| refuse(FI_EINVAL, "the node has no number to count up"))?;
            av.format.resolve(Some(&later), service, 0)
        });
        let addresses =
            hosts.flat_map(|host| (0..services).map(move |steps| later_port(host?, steps)));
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
        forbid_flags(flags, FI_EBADFLAGS, "fi_av_remove", FLAGS)?;
        av.require_writable()?;
        let remove = |&addr| av.parent.core.remove_address(&av.table, Addr(addr));
        let results: Vec<_> = addrs.iter().map(remove).collect();
        Ok(results.into_iter().collect::<weft_fabric::Result<()>>()?)
    })
}

unsafe extern "C" fn set_user_id(
    av: *mut fid_av,
    addr: fi_addr_t,
    user_id: fi_addr_t,
    flags: u64,
) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let av: &Av = unsafe { body(av) };
        forbid_flags(flags, FI_EBADFLAGS, "fi_av_set_user_id", FLAGS)?;
        require(av.has_user_ids, FI_EINVAL, "open the address vector with FI_AV_USER_ID")?;
        Ok(av.parent.core.set_user_id(&av.table, Addr(addr), Addr(user_id))?)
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
        let format = body::<Av, _>(av).format;
        let address = format.bytes_at(name).and_then(|bytes| format.decode(bytes));
        let text = address.map_or("invalid address".into(), |address| format.to_text(&address));
        put_text(&text, out, *given(len)?);
        put(len, text.len() + 1)
    });
    out
}
