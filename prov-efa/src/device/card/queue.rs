//! A queue pair of an EFA card, with its completion queue and its packet buffers.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::{io, mem, ptr};

use foldhash::HashMap;
use weft_fabric::Access;
use weft_os::{Fd, Mapping};

use super::verbs::{self, *};
use crate::address::{QpAddress, RawAddress};

const PORT: u8 = 1;

/// The most sends and reads, and the most receives, that are posted.
const SEND_DEPTH: u32 = 512;
const RECEIVE_DEPTH: u32 = 1024;

/// How often the card itself tries again when the receiver is not ready.
const RNR_RETRIES: u8 = 3;

/// An object of the library, which is destroyed on drop.
struct Owned<T>(*mut T, unsafe extern "C" fn(*mut T) -> c_int);

// SAFETY: verbs objects may be used from any thread.
unsafe impl<T> Send for Owned<T> {}

impl<T> Owned<T> {
    fn new(object: *mut T, destroy: unsafe extern "C" fn(*mut T) -> c_int) -> io::Result<Self> {
        if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(Self(object, destroy)) }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is not used again, and what depends on it has been dropped.
        unsafe { (self.1)(self.0) };
    }
}

fn check(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status.abs())) }
}

/// Memory that the card reaches. It must be dropped before its [`Queue`].
pub struct Region {
    _registration: Owned<Mr>,
    pub address: usize,
    pub len: usize,
    pub lkey: u32,
    pub rkey: u32,
}

/// Where a read takes its bytes from.
#[derive(Clone, Copy)]
pub struct Remote {
    pub key: u32,
    pub address: u64,
}

/// What a card can do.
#[derive(Clone, Copy)]
pub struct Abilities {
    pub address: RawAddress,
    pub version: u32,
    pub mtu: usize,
    /// The longest read, or zero.
    pub longest_read: usize,
    /// Slots below this number are for sends, and the others for receives.
    pub send_slots: usize,
    pub slots: usize,
}

/// The end of what was posted for a slot.
pub struct Completion {
    pub slot: usize,
    /// The card's own number for a failure.
    pub outcome: Result<(), u32>,
    /// The length and the sender of a received packet.
    pub len: usize,
    pub from: Option<QpAddress>,
}

/// The fields drop in the order that the library demands.
pub struct Queue {
    qp: Owned<Qp>,
    handles: HashMap<[u8; 16], Owned<c_void>>,
    gids: HashMap<u16, [u8; 16]>,
    buffers: Region,
    memory: Mapping,
    cq: Owned<Cq>,
    /// Readable when armed and there are completions. Old cards have none.
    pub wake: Option<Fd>,
    channel: Option<Owned<Channel>>,
    pd: Owned<c_void>,
    context: Owned<Context>,
    verbs: &'static Verbs,
    names_senders: bool,
    pub abilities: Abilities,
}

/// The first EFA card of this host.
fn find_card() -> Option<(&'static Verbs, Owned<Context>, EfaAttr)> {
    let (verbs, mut count) = (verbs::load()?, 0);
    // SAFETY: the list has `count` devices, and an open context outlives it.
    unsafe {
        let list = ptr::NonNull::new((verbs.ibv_get_device_list)(&mut count))?.as_ptr();
        let card = (0..count.max(0) as usize).find_map(|index| {
            let context =
                Owned::new((verbs.ibv_open_device)(*list.add(index)), verbs.ibv_close_device)
                    .ok()?;
            let mut efa: EfaAttr = mem::zeroed();
            check((verbs.efadv_query_device)(context.0, &mut efa, size_of::<EfaAttr>() as u32))
                .ok()?;
            Some((verbs, context, efa))
        });
        (verbs.ibv_free_device_list)(list);
        card
    }
}

/// Whether this host has an EFA card.
pub fn has_card() -> bool {
    find_card().is_some()
}

fn register(
    verbs: &Verbs,
    pd: &Owned<c_void>,
    address: usize,
    len: usize,
    access: c_int,
) -> io::Result<Region> {
    // SAFETY: the domain is valid. Registering touches no memory, and fails if there is none.
    unsafe {
        let registration =
            Owned::new((verbs.ibv_reg_mr)(pd.0, address, len, access), verbs.ibv_dereg_mr)?;
        let Mr { lkey, rkey, .. } = *registration.0;
        Ok(Region { _registration: registration, address, len, lkey, rkey })
    }
}

/// A completion queue, with a channel for waking up where the card has those.
fn create_cq(
    verbs: &Verbs,
    context: &Owned<Context>,
    size: u32,
    names_senders: bool,
) -> io::Result<(Option<Owned<Channel>>, Owned<Cq>)> {
    // SAFETY: the context is valid, and the attributes are plain data with the sizes given.
    unsafe {
        let create = |channel| {
            let mut init: CqInit = mem::zeroed();
            (init.cqe, init.channel, init.wc_flags) = (size, channel, WC_STANDARD_FLAGS);
            let mut efa = [0, if names_senders { WC_WITH_SGID } else { 0 }];
            Owned::new(
                (verbs.efadv_create_cq)(context.0, &mut init, &mut efa, 16),
                verbs.ibv_destroy_cq,
            )
        };
        Owned::new((verbs.ibv_create_comp_channel)(context.0), verbs.ibv_destroy_comp_channel)
            .and_then(|channel| create(channel.0).map(|cq| (Some(channel), cq)))
            .or_else(|_| Ok((None, create(ptr::null_mut())?)))
    }
}

/// A descriptor of our own for `channel`, which then no longer blocks.
fn wake_descriptor(channel: &Owned<Channel>) -> io::Result<Fd> {
    // SAFETY: the channel is valid, and keeps its descriptor open.
    let wake = unsafe { BorrowedFd::borrow_raw((*channel.0).fd) }.try_clone_to_owned()?;
    rustix::io::ioctl_fionbio(&wake, true)?;
    Ok(Fd::new(wake))
}

/// A queue pair that has yet to be [started](start_qp).
fn create_qp(
    verbs: &Verbs,
    context: &Owned<Context>,
    pd: &Owned<c_void>,
    cq: &Owned<Cq>,
    sends: u32,
    receives: u32,
    reads: bool,
) -> io::Result<Owned<Qp>> {
    // SAFETY: the attributes are plain data with the sizes given, and each object is valid.
    unsafe {
        let mut init: QpInit = mem::zeroed();
        (init.send_cq, init.recv_cq, init.cap) = (cq.0, cq.0, [sends, receives, 1, 1, 0]);
        (init.qp_type, init.sq_sig_all, init.pd) = (QPT_DRIVER, 1, pd.0);
        init.comp_mask = INIT_PD | INIT_SEND_OPS;
        init.send_ops_flags = WITH_SEND | if reads { WITH_RDMA_READ } else { 0 };
        let plain = (verbs.efadv_create_qp_ex)(context.0, &mut init, &mut [0; 2], 16);
        let qp = if plain.is_null() { ptr::null_mut() } else { (verbs.ibv_qp_to_qp_ex)(plain) };
        Owned::new(qp, verbs.ibv_destroy_qp)
    }
}

/// Takes a new queue pair through its states until it is ready to send. Returns its number.
fn start_qp(verbs: &Verbs, qp: &Owned<Qp>, qkey: u32, limits_retries: bool) -> io::Result<u16> {
    // SAFETY: the attributes are plain data, and the queue pair is valid.
    unsafe {
        let mut attr: QpAttr = mem::zeroed();
        (attr.port_num, attr.qkey, attr.rnr_retry) = (PORT, qkey, RNR_RETRIES);
        for (state, mask) in [
            (STATE_INIT, QP_PKEY_INDEX | QP_PORT | QP_QKEY),
            (STATE_READY_TO_RECEIVE, 0),
            (STATE_READY_TO_SEND, QP_SQ_PSN | if limits_retries { QP_RNR_RETRY } else { 0 }),
        ] {
            attr.qp_state = state;
            check((verbs.ibv_modify_qp)(qp.0, &mut attr, QP_STATE | mask))?;
        }
        Ok((*qp.0).qp_num as u16)
    }
}

impl Queue {
    /// A queue pair on the first card, ready to send, or `None` if there is no card.
    pub fn open() -> io::Result<Option<Self>> {
        let Some((verbs, context, efa)) = find_card() else { return Ok(None) };
        let can = |ability| efa.device_caps & ability != 0;
        let (reads, names_senders) = (can(CAN_READ), can(CAN_NAME_SENDERS));
        let (sends, receives) = (SEND_DEPTH.min(efa.max_sq_wr), RECEIVE_DEPTH.min(efa.max_rq_wr));
        let qkey = u32::from_ne_bytes(weft_os::random()?) >> 1;
        // SAFETY: the context is valid, and each output is plain data with room for the answer.
        let (version, mtu, gid) = unsafe {
            let (mut device, mut port, mut gid): (DeviceAttr, PortAttr, Gid) = mem::zeroed();
            check((verbs.ibv_query_device)(context.0, &mut device))?;
            check((verbs.ibv_query_port)(context.0, PORT, &mut port))?;
            check((verbs.ibv_query_gid)(context.0, PORT, 0, &mut gid))?;
            (device.vendor_part_id, port.max_msg_sz as usize, gid.0)
        };
        // SAFETY: the context is valid.
        let pd = Owned::new(unsafe { (verbs.ibv_alloc_pd)(context.0) }, verbs.ibv_dealloc_pd)?;
        let (channel, cq) = create_cq(verbs, &context, sends + receives, names_senders)?;
        let wake = channel.as_ref().map(wake_descriptor).transpose()?;

        let slots = (sends + receives) as usize;
        let memory = Mapping::private(slots * mtu)?;
        let access = LOCAL_WRITE | if reads { REMOTE_READ } else { 0 };
        let buffers =
            register(verbs, &pd, memory.as_ptr().expose_provenance(), slots * mtu, access)?;

        let qp = create_qp(verbs, &context, &pd, &cq, sends, receives, reads)?;
        let qpn = start_qp(verbs, &qp, qkey, can(CAN_LIMIT_RETRIES))?;
        let abilities = Abilities {
            address: RawAddress { qp: QpAddress { gid, qpn }, connid: qkey },
            version,
            mtu,
            longest_read: if reads { efa.max_rdma_size as usize } else { 0 },
            send_slots: sends as usize,
            slots,
        };
        Ok(Some(Self {
            qp,
            handles: HashMap::default(),
            gids: HashMap::default(),
            buffers,
            memory,
            cq,
            wake,
            channel,
            pd,
            context,
            verbs,
            names_senders,
            abilities,
        }))
    }

    /// Makes the card with `gid` reachable. One handle serves all its queue pairs.
    pub fn learn(&mut self, gid: [u8; 16]) -> io::Result<()> {
        if !self.handles.contains_key(&gid) {
            // SAFETY: the attributes are plain data, with the size given.
            unsafe {
                let (mut attr, mut efa): (AhAttr, EfaAhAttr) = mem::zeroed();
                (attr.dgid, attr.is_global, attr.port_num) = (Gid(gid), 1, PORT);
                let handle = Owned::new(
                    (self.verbs.ibv_create_ah)(self.pd.0, &mut attr),
                    self.verbs.ibv_destroy_ah,
                )?;
                check((self.verbs.efadv_query_ah)(
                    handle.0,
                    &mut efa,
                    size_of::<EfaAhAttr>() as u32,
                ))?;
                self.gids.insert(efa.ahn, gid);
                self.handles.insert(gid, handle);
            }
        }
        Ok(())
    }

    /// Lets peers read the memory, or lets this card write it.
    pub fn register(&self, address: usize, len: usize, access: Access) -> io::Result<Region> {
        let access = if access == Access::READ { REMOTE_READ } else { LOCAL_WRITE };
        register(self.verbs, &self.pd, address, len, access)
    }

    /// The buffer of a slot for which nothing is posted.
    pub fn slot(&mut self, slot: usize) -> &mut [u8] {
        assert!(slot < self.abilities.slots);
        let mtu = self.abilities.mtu;
        // SAFETY: the range is within the mapping, and the card is not using it.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_ptr().add(slot * mtu), mtu) }
    }

    /// The first `len` bytes of a slot as the card names them.
    pub fn iov(&self, slot: usize, len: usize) -> Sge {
        let address = (self.buffers.address + slot * self.abilities.mtu) as u64;
        Sge { address, len: len as u32, lkey: self.buffers.lkey }
    }

    /// A slot as the source of a read.
    pub fn remote(&self, slot: usize) -> Remote {
        Remote { key: self.buffers.rkey, address: self.iov(slot, 0).address }
    }

    pub fn post_receive(&mut self, slot: usize) -> io::Result<()> {
        let iov = self.iov(slot, self.abilities.mtu);
        let mut request =
            RecvWr { wr_id: slot as u64, next: ptr::null_mut(), sg_list: &iov, num_sge: 1 };
        // SAFETY: the request is read only during the call.
        check(unsafe {
            ((*self.context.0).post_recv)(self.qp.0, &mut request, &mut ptr::null_mut())
        })
    }

    /// Sends `local` to a card that has been [learnt](Self::learn) or, given `remote`, reads
    /// into it from there. The card checks both against their registrations.
    pub fn post(
        &mut self,
        slot: usize,
        to: RawAddress,
        local: Sge,
        remote: Option<Remote>,
    ) -> io::Result<()> {
        let (qp, handle) =
            (self.qp.0, self.handles.get(&to.qp.gid).ok_or(io::ErrorKind::NotFound)?);
        // SAFETY: this is the sequence of ibv_wr_post(3), on valid objects.
        unsafe {
            ((*qp).start)(qp);
            ((*qp).wr_id, (*qp).wr_flags) = (slot as u64, 0);
            match remote {
                Some(Remote { key, address }) => ((*qp).rdma_read)(qp, key, address),
                None => ((*qp).send)(qp),
            }
            ((*qp).set_sge_list)(qp, 1, &local);
            ((*qp).set_ud_addr)(qp, handle.0, to.qp.qpn.into(), to.connid);
            check(((*qp).complete)(qp))
        }
    }

    pub fn poll(&mut self) -> Option<Completion> {
        let cq = self.cq.0;
        // SAFETY: an entry is read only between a successful start and the end of a poll.
        unsafe {
            check(((*cq).start_poll)(cq, &mut 0)).ok()?;
            let outcome = if (*cq).status == 0 { Ok(()) } else { Err(((*cq).read_vendor_err)(cq)) };
            let mut completion =
                Completion { slot: (*cq).wr_id as usize, outcome, len: 0, from: None };
            if outcome.is_ok() && completion.slot >= self.abilities.send_slots {
                completion.len = self.abilities.mtu.min(((*cq).read_byte_len)(cq) as usize);
                let gid = self.gids.get(&(((*cq).read_slid)(cq) as u16)).copied().or_else(|| {
                    let (efa, mut gid) = ((self.verbs.efadv_cq_from_ibv_cq_ex)(cq), Gid::default());
                    (self.names_senders && ((*efa).read_sgid)(efa, &mut gid) == 0).then_some(gid.0)
                });
                completion.from =
                    gid.map(|gid| QpAddress { gid, qpn: ((*cq).read_src_qp)(cq) as u16 });
            }
            ((*cq).end_poll)(cq);
            Some(completion)
        }
    }

    /// Has the next completion make [`Self::wake`] readable.
    pub fn arm(&mut self) {
        let Some(channel) = &self.channel else { return };
        // SAFETY: the objects are valid, and the channel does not block.
        unsafe {
            while (self.verbs.ibv_get_cq_event)(
                channel.0,
                &mut ptr::null_mut(),
                &mut ptr::null_mut(),
            ) == 0
            {
                (self.verbs.ibv_ack_cq_events)(self.cq.0, 1);
            }
            ((*self.context.0).req_notify_cq)(self.cq.0, 0);
        }
    }
}
