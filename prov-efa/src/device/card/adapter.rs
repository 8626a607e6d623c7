//! What all queue pairs of a process share on one card: its protection domain, the memory that is
//! registered there, and the address handles.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::{io, mem};

use foldhash::HashMap;
use rustix::io::Errno;
use weft_fabric::Access;

use super::inventory::CardInfo;
use super::owned::{NotInherited, Owned, check, not_inherited};
use super::placement::Claim;
use super::problem::Problem;
use super::verbs::{self, *};

pub const PORT: u8 = 1;

/// The addresses that Weft gives to registrations start above all virtual ones.
const FIRST_IOVA: u64 = 1 << 57;

/// They keep a byte's place in a page of this size, so that the card can use huge pages.
const IOVA_ALIGNMENT: u64 = 2 << 20;

/// What a card can do.
#[derive(Clone, Copy)]
pub struct Abilities {
    pub gid: [u8; 16],
    /// Its PCI device id.
    pub version: u32,
    pub mtu: usize,
    /// The longest packet that fits into its request.
    pub inline_size: usize,
    /// Whether a packet may have two parts.
    pub gathers: bool,
    pub rdma: Access,
    pub longest_rdma: usize,
    pub names_senders: bool,
    pub limits_retries: bool,
    pub send_depth: u32,
    pub receive_depth: u32,
}

/// Memory that the card reaches.
pub struct Region {
    _registration: Owned<Mr>,
    /// What requests call its first byte.
    pub address: u64,
    pub lkey: u32,
    pub rkey: u32,
    _adapter: Option<Arc<CardAdapter>>,
}

/// Where the pages of a registration come from.
#[derive(Clone, Copy)]
pub enum Pages<'a> {
    /// From its virtual addresses.
    Mapped,
    /// From this offset of a dma-buf.
    DmaBuf(BorrowedFd<'a>, u64),
}

/// The way to another card. It lasts as long as the [`CardAdapter`].
#[derive(Clone, Copy)]
pub struct AddressHandle {
    pub pointer: usize,
    /// What a completion calls the card.
    pub number: u16,
}

type HandlesByGid = HashMap<[u8; 16], (Owned<c_void>, AddressHandle)>;

/// An open card. The fields drop in the order that the library demands.
pub struct CardAdapter {
    handles: Mutex<HandlesByGid>,
    pub pd: Owned<c_void>,
    _descriptors: [NotInherited; 2],
    pub context: Owned<Context>,
    _claim: Claim,
    pub verbs: &'static Verbs,
    pub card: CardInfo,
    pub abilities: Abilities,
    /// Whether a fork leaves this process its pinned pages.
    pub is_fork_safe: bool,
    /// Whether the self-check has found that a registration can be given any address. Otherwise
    /// none of the application's memory is pinned, since no request could be kept from it for good.
    pub takes_iovas: OnceLock<bool>,
    next_iova: AtomicU64,
    itself: Weak<Self>,
}

impl CardAdapter {
    pub fn open(card: &CardInfo, claim: Claim) -> Result<Arc<Self>, Problem> {
        let verbs = verbs::load()?;
        // This keeps registered pages from children altogether, so it is only for kernels that need it.
        // SAFETY: it has no preconditions, and fails if memory is registered already.
        let is_fork_safe = copies_pinned_pages_at_fork() || unsafe { (verbs.ibv_fork_init)() } == 0;
        let context = open_context(verbs, &card.name)?;
        let abilities =
            query(verbs, &context).map_err(|error| Problem::of_call("a query", error))?;
        // SAFETY: the context is valid, and outlives both results.
        let (descriptors, pd) = unsafe {
            let Context { cmd_fd, async_fd, .. } = *context.pointer;
            let pd = Owned::new((verbs.ibv_alloc_pd)(context.pointer), verbs.ibv_dealloc_pd);
            ([not_inherited(cmd_fd), not_inherited(async_fd)], pd)
        };
        let pd = pd.map_err(|error| Problem::of_call("ibv_alloc_pd", error))?;
        Ok(Arc::new_cyclic(|itself| Self {
            handles: Mutex::default(),
            pd,
            _descriptors: descriptors,
            context,
            _claim: claim,
            verbs,
            card: card.clone(),
            abilities,
            is_fork_safe,
            takes_iovas: OnceLock::new(),
            next_iova: AtomicU64::new(FIRST_IOVA),
            itself: itself.clone(),
        }))
    }

    /// The handle for the card with `gid`. One serves all its queue pairs.
    pub fn handle(&self, gid: [u8; 16]) -> io::Result<AddressHandle> {
        let mut handles = self.handles.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(_, handle)) = handles.get(&gid) {
            return Ok(handle);
        }
        let verbs = self.verbs;
        // SAFETY: the attributes are plain data, with the size given.
        unsafe {
            let (mut attr, mut efa): (AhAttr, EfaAhAttr) = mem::zeroed();
            (attr.dgid, attr.is_global, attr.port_num) = (Gid(gid), 1, PORT);
            let owned = Owned::new(
                (verbs.ibv_create_ah)(self.pd.pointer, &mut attr),
                verbs.ibv_destroy_ah,
            )?;
            check((verbs.efadv_query_ah)(owned.pointer, &mut efa, size_of::<EfaAhAttr>() as u32))?;
            let handle =
                AddressHandle { pointer: owned.pointer.expose_provenance(), number: efa.ahn };
            handles.insert(gid, (owned, handle));
            Ok(handle)
        }
    }

    /// Registers `len` bytes at `address`, under an address that no other registration has had. The
    /// card gives out the keys of closed registrations again, so only this keeps an outdated request
    /// from reaching a new one.
    pub fn register_at_unused_iova(
        &self,
        pages: Pages,
        address: usize,
        len: usize,
        access: c_int,
    ) -> io::Result<Region> {
        let skip = address as u64 % IOVA_ALIGNMENT;
        let span = skip
            .checked_add(len as u64)
            .and_then(|end| end.checked_next_multiple_of(IOVA_ALIGNMENT));
        let span = span.ok_or(Errno::OVERFLOW)?;
        let start = self.next_iova.try_update(Relaxed, Relaxed, |next| next.checked_add(span));
        let start = start.map_err(|_| Errno::OVERFLOW)?;
        self.register(pages, address, len, start + skip, access).inspect_err(|_| {
            // A few absurd lengths would otherwise use up all addresses.
            let _ = self.next_iova.compare_exchange(start + span, start, Relaxed, Relaxed);
        })
    }

    /// Registers `len` bytes at `address`, which requests will call `iova`.
    pub fn register(
        &self,
        pages: Pages,
        address: usize,
        len: usize,
        iova: u64,
        access: c_int,
    ) -> io::Result<Region> {
        let (verbs, pd) = (self.verbs, self.pd.pointer);
        // SAFETY: the domain is valid. Registering touches no memory, and fails if there is none.
        unsafe {
            let registration = match pages {
                Pages::Mapped => (verbs.ibv_reg_mr_iova)(pd, address, len, iova, access),
                Pages::DmaBuf(file, offset) => {
                    (verbs.ibv_reg_dmabuf_mr)(pd, offset, len, iova, file.as_raw_fd(), access)
                }
            };
            let registration = Owned::new(registration, verbs.ibv_dereg_mr)?;
            let Mr { lkey, rkey, .. } = *registration.pointer;
            let _adapter = self.itself.upgrade();
            Ok(Region { _registration: registration, address: iova, lkey, rkey, _adapter })
        }
    }
}

/// Before Linux 5.12, the first write after a fork could move the parent off a pinned page.
fn copies_pinned_pages_at_fork() -> bool {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse::<u32>().unwrap_or(0));
    (numbers.next(), numbers.next()) >= (Some(5), Some(12))
}

fn open_context(verbs: &Verbs, name: &str) -> Result<Owned<Context>, Problem> {
    let mut count = 0;
    // SAFETY: the list has `count` devices, each with a name, and an open context outlives it.
    unsafe {
        let list = (verbs.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return Err(blame(Problem::of_call("ibv_get_device_list", io::Error::last_os_error())));
        }
        let mut devices = (0..count.max(0) as usize).map(|index| *list.add(index));
        let context = devices
            .find(|&device| {
                CStr::from_ptr((verbs.ibv_get_device_name)(device)).to_bytes() == name.as_bytes()
            })
            .map(|device| Owned::new((verbs.ibv_open_device)(device), verbs.ibv_close_device));
        (verbs.ibv_free_device_list)(list);
        let context = context.ok_or(Problem::Unlisted).map_err(blame)?;
        context.map_err(|error| blame(Problem::of_call("ibv_open_device", error)))
    }
}

/// The library reads sysfs with a few descriptors, and gives other errors or none when it lacks them.
fn blame(problem: Problem) -> Problem {
    let spares = [(); 4].map(|()| rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC));
    if spares.iter().any(Result::is_err) { Problem::Descriptors } else { problem }
}

fn query(verbs: &Verbs, context: &Owned<Context>) -> io::Result<Abilities> {
    // SAFETY: the context is valid, and each output is plain data with room for the answer.
    let (efa, device, port, gid) = unsafe {
        let (mut efa, mut device, mut port, mut gid): (EfaAttr, DeviceAttr, PortAttr, Gid) =
            mem::zeroed();
        check((verbs.efadv_query_device)(context.pointer, &mut efa, size_of::<EfaAttr>() as u32))?;
        check((verbs.ibv_query_device)(context.pointer, &mut device))?;
        check((verbs.ibv_query_port)(context.pointer, PORT, &mut port))?;
        check((verbs.ibv_query_gid)(context.pointer, PORT, 0, &mut gid))?;
        (efa, device, port, gid)
    };
    let can = |ability| efa.device_caps & ability != 0;
    let mut rdma = Access::empty();
    rdma.set(Access::READ, can(CAN_READ));
    rdma.set(Access::WRITE, can(CAN_WRITE));
    Ok(Abilities {
        gid: gid.0,
        version: device.vendor_part_id,
        mtu: port.max_msg_sz as usize,
        inline_size: efa.inline_buf_size.into(),
        gathers: efa.max_sq_sge >= 2,
        rdma,
        longest_rdma: efa.max_rdma_size as usize,
        names_senders: can(CAN_NAME_SENDERS),
        limits_retries: can(CAN_LIMIT_RETRIES),
        send_depth: efa.max_sq_wr,
        receive_depth: efa.max_rq_wr,
    })
}
