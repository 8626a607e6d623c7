//! A queue pair of an EFA card, with its completion queue and its packet buffers.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::{Arc, Once};
use std::{io, mem, ptr};

use foldhash::HashMap;
use rustix::io::Errno;
use weft_fabric::Access;
use weft_os::{Fd, Mapping};

use super::adapter::{Abilities, AddressHandle, CardAdapter, PORT, Pages, Region};
use super::owned::{NotInherited, Owned, check, keep_mappings_from_children, not_inherited};
use super::pin::with_priority;
use super::problem::{Problem, locked_memory_limit};
use super::verbs::*;
use crate::address::{QpAddress, RawAddress};
use crate::device::lent::{Lent, Slot};

/// The most requests that are posted. There are twice as many receives.
const SEND_DEPTH: usize = 512;

/// Where locked memory is short, the queues shrink to this, which leaves room for other endpoints.
const LEAST_SEND_DEPTH: usize = 32;

/// Receives are posted this many at a time.
const RECEIVE_BATCH: usize = 32;

/// How often the card itself tries again when the receiver is not ready.
const RNR_RETRIES: u8 = 3;

/// A queue pair that this one can reach.
#[derive(Clone, Copy)]
pub struct Target {
    handle: AddressHandle,
    pub address: RawAddress,
}

/// The far end of a read or a write.
#[derive(Clone, Copy)]
pub struct Remote {
    pub key: u32,
    pub address: u64,
}

/// What the card is to do. It checks each buffer against its registration.
#[derive(Clone, Copy)]
pub enum Operation {
    /// Sends the first bytes of the request's slot, and then `gathered`.
    Send {
        len: usize,
        gathered: Option<Sge>,
    },
    Read(Sge, Remote),
    Write(Sge, Remote),
}

/// An entry of the send queue. Its completion names its slot.
pub struct Request {
    pub slot: usize,
    pub to: Target,
    pub operation: Operation,
}

/// The end of what was posted. A failure is the card's own number for it.
pub enum Completion {
    Request { slot: usize, status: Result<(), u32> },
    Packet { from: Option<QpAddress>, packet: Lent },
    ReceiveFailed(u32),
}

/// The fields drop in the order that the library demands.
pub struct Queue {
    qp: Owned<Qp>,
    buffers: Region,
    /// Those for sends, and then those for receives.
    slots: Vec<Arc<Slot>>,
    cq: Owned<Cq>,
    /// Readable when armed and there are completions. Old cards have none.
    pub wake: Option<Fd>,
    channel: Option<(NotInherited, Owned<Channel>)>,
    /// The receive slots that are not posted.
    unposted: Vec<usize>,
    gids: HashMap<u16, [u8; 16]>,
    pub adapter: Arc<CardAdapter>,
    pub address: RawAddress,
    pub send_depth: usize,
}

impl Queue {
    /// A queue pair that is ready to send.
    pub fn open(adapter: Arc<CardAdapter>) -> Result<Box<Self>, Problem> {
        let failed = |call| move |error| Problem::of_call(call, error);
        let (send_depth, memory, buffers) = pin_buffers(&adapter)?;
        let slots = Slot::all(memory, adapter.abilities.mtu);
        let (channel, cq) = create_cq(&adapter, slots.len()).map_err(failed("efadv_create_cq"))?;
        let wake = channel.as_ref().map(|(descriptor, _)| wake_descriptor(descriptor));
        let wake = wake.transpose().map_err(failed("dup"))?;
        let qp = create_qp(&adapter, &cq, send_depth).map_err(failed("efadv_create_qp_ex"))?;
        adapter.card.device_file.iter().for_each(|path| keep_mappings_from_children(path));

        let connid = u32::from_ne_bytes(weft_os::random().map_err(failed("getrandom"))?) >> 1;
        let qpn = start_qp(&adapter, &qp, connid).map_err(failed("ibv_modify_qp"))?;
        let address = RawAddress { qp: QpAddress { gid: adapter.abilities.gid, qpn }, connid };
        let (unposted, gids) = ((send_depth..slots.len()).collect(), HashMap::default());
        Ok(Box::new(Self {
            qp,
            buffers,
            slots,
            cq,
            wake,
            channel,
            unposted,
            gids,
            adapter,
            address,
            send_depth,
        }))
    }

    pub fn abilities(&self) -> &Abilities {
        &self.adapter.abilities
    }

    /// Makes `address` reachable, and its packets recognisable.
    pub fn target(&mut self, address: RawAddress) -> io::Result<Target> {
        let handle = self.adapter.handle(address.qp.gid)?;
        self.gids.insert(handle.number, address.qp.gid);
        Ok(Target { handle, address })
    }

    /// The buffer of a send slot that is not posted.
    pub fn slot(&mut self, slot: usize) -> &mut [u8] {
        let slot = Arc::get_mut(&mut self.slots[..self.send_depth][slot]);
        // SAFETY: the card only reads a send slot, unless it is asked to read into it.
        unsafe { slot.expect("send slots are not lent").bytes() }
    }

    /// The first `len` bytes of a slot as the card names them.
    pub fn iov(&self, slot: usize, len: usize) -> Sge {
        Sge { address: self.slots[slot].address() as u64, len: len as u32, lkey: self.buffers.lkey }
    }

    /// Bytes in a slot as the source of a read.
    pub fn remote(&self, bytes: *const u8) -> Remote {
        Remote { key: self.buffers.rkey, address: bytes.addr() as u64 }
    }

    /// Posts the receive slots that are no longer lent, once there are enough to share a doorbell.
    #[inline]
    pub fn post_receives(&mut self) -> io::Result<()> {
        while self.unposted.len() >= RECEIVE_BATCH.min(self.send_depth / 2) {
            if self.post_receive_batch()? == 0 {
                break;
            }
        }
        Ok(())
    }

    fn post_receive_batch(&mut self) -> io::Result<usize> {
        let is_free = |slot: &mut usize| Arc::get_mut(&mut self.slots[*slot]).is_some();
        let slots: arrayvec::ArrayVec<usize, RECEIVE_BATCH> =
            self.unposted.extract_if(.., is_free).take(RECEIVE_BATCH).collect();
        // SAFETY: both are plain data. The requests are read only during the call.
        unsafe {
            let (mut iovs, mut list): ([Sge; RECEIVE_BATCH], [RecvWr; RECEIVE_BATCH]) =
                mem::zeroed();
            let (iovs, list, mut next) = (iovs.as_mut_ptr(), list.as_mut_ptr(), ptr::null_mut());
            for (index, &slot) in slots.iter().enumerate() {
                let sg_list = iovs.add(index);
                sg_list.write(self.iov(slot, self.abilities().mtu));
                list.add(index).write(RecvWr { wr_id: slot as u64, next, sg_list, num_sge: 1 });
                next = list.add(index);
            }
            if !next.is_null() {
                let post = (*self.adapter.context.pointer).post_recv;
                check(post(self.qp.pointer, next, &mut ptr::null_mut()))?;
            }
        }
        Ok(slots.len())
    }

    /// Posts all of `requests` with as few doorbells as the card allows, or none of them.
    pub fn post(&mut self, requests: &[Request]) -> io::Result<()> {
        let (qp, inline_size) = (self.qp.pointer, self.abilities().inline_size);
        // SAFETY: this is the sequence of ibv_wr_post(3), on valid objects. Inline bytes lie in a slot.
        unsafe {
            ((*qp).start)(qp);
            for &Request { slot, to, operation } in requests {
                ((*qp).wr_id, (*qp).wr_flags) = (slot as u64, 0);
                match operation {
                    Operation::Send { len, gathered } => {
                        let own = self.iov(slot, len);
                        ((*qp).send)(qp);
                        match gathered {
                            Some(rest) => ((*qp).set_sge_list)(qp, 2, [own, rest].as_ptr()),
                            None if len > inline_size => ((*qp).set_sge_list)(qp, 1, &own),
                            None => ((*qp).set_inline_data)(qp, self.slot(slot).as_ptr(), len),
                        }
                    }
                    Operation::Read(local, Remote { key, address }) => {
                        ((*qp).rdma_read)(qp, key, address);
                        ((*qp).set_sge_list)(qp, 1, &local);
                    }
                    Operation::Write(local, Remote { key, address }) => {
                        ((*qp).rdma_write)(qp, key, address);
                        ((*qp).set_sge_list)(qp, 1, &local);
                    }
                }
                let handle = ptr::with_exposed_provenance_mut(to.handle.pointer);
                ((*qp).set_ud_addr)(qp, handle, to.address.qp.qpn.into(), to.address.connid);
            }
            check(((*qp).complete)(qp))
        }
    }

    /// Takes up to `most` completions, under one lock and with one doorbell. Returns how many.
    #[inline]
    pub fn poll(&mut self, most: usize, into: &mut VecDeque<Completion>) -> usize {
        let (cq, mut count) = (self.cq.pointer, 0);
        // SAFETY: an entry is read only between a successful start or step and the end of a poll.
        unsafe {
            if ((*cq).start_poll)(cq, &mut 0) != 0 {
                return 0;
            }
            loop {
                into.push_back(self.read_completion());
                count += 1;
                if count >= most || ((*cq).next_poll)(cq) != 0 {
                    break;
                }
            }
            ((*cq).end_poll)(cq);
        }
        count
    }

    /// # Safety
    ///
    /// A poll must stand at an entry.
    unsafe fn read_completion(&mut self) -> Completion {
        let cq = self.cq.pointer;
        // SAFETY: the caller vouches for the entry. A receive slot is posted again only once unshared.
        unsafe {
            let status = if (*cq).status == 0 { Ok(()) } else { Err(((*cq).read_vendor_err)(cq)) };
            let slot = (*cq).wr_id as usize;
            if slot < self.send_depth {
                return Completion::Request { slot, status };
            }
            // A queue pair that has failed would flush the slot again at once.
            if status != Err(FLUSHED) {
                self.unposted.push(slot);
            }
            if let Err(status) = status {
                return Completion::ReceiveFailed(status);
            }
            let gid = self.gids.get(&(((*cq).read_slid)(cq) as u16)).copied().or_else(|| {
                let efa = (self.adapter.verbs.efadv_cq_from_ibv_cq_ex)(cq);
                let (mut gid, can_tell) = (Gid::default(), self.abilities().names_senders);
                (can_tell && ((*efa).read_sgid)(efa, &mut gid) == 0).then_some(gid.0)
            });
            Completion::Packet {
                from: gid.map(|gid| QpAddress { gid, qpn: ((*cq).read_src_qp)(cq) as u16 }),
                packet: Lent::new(self.slots[slot].clone(), ((*cq).read_byte_len)(cq) as usize),
            }
        }
    }

    /// Has the next completion make [`Self::wake`] readable.
    pub fn arm(&mut self) {
        let Some((_, channel)) = &self.channel else { return };
        let (verbs, cq) = (self.adapter.verbs, self.cq.pointer);
        let (mut its_cq, mut its_context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the objects are valid, and the channel does not block.
        unsafe {
            while (verbs.ibv_get_cq_event)(channel.pointer, &mut its_cq, &mut its_context) == 0 {
                (verbs.ibv_ack_cq_events)(cq, 1);
            }
            ((*self.adapter.context.pointer).req_notify_cq)(cq, 0);
        }
    }
}

/// The packet buffers for deep queues or, if locked memory is short, for shallow ones, and that send depth.
fn pin_buffers(adapter: &CardAdapter) -> Result<(usize, Mapping, Region), Problem> {
    let Abilities { mtu, rdma, send_depth, receive_depth, .. } = adapter.abilities;
    let access = LOCAL_WRITE | if rdma.contains(Access::READ) { REMOTE_READ } else { 0 };
    let deepest = SEND_DEPTH.min(send_depth as usize).min(receive_depth as usize / 2);
    let mut depth = deepest;
    loop {
        let len = 3 * depth * mtu;
        let memory = Mapping::private(len).map_err(|error| Problem::of_call("mmap", error))?;
        let address = memory.as_ptr().expose_provenance();
        match with_priority(|| {
            adapter.register(Pages::Mapped, address, len, address as u64, access)
        }) {
            Ok(region) => {
                if depth < deepest {
                    static ANNOUNCED: Once = Once::new();
                    ANNOUNCED.call_once(|| {
                        weft_os::announce(format_args!(
                            "{}, so the queues of EFA card {} are short; run `ulimit -l unlimited`",
                            locked_memory_limit(),
                            adapter.card.name
                        ))
                    });
                }
                return Ok((depth, memory, region));
            }
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::NOMEM) if depth > LEAST_SEND_DEPTH => depth = LEAST_SEND_DEPTH,
                Some(Errno::NOMEM | Errno::PERM) => return Err(Problem::LockedMemory(len)),
                _ => return Err(Problem::of_call("ibv_reg_mr", error)),
            },
        }
    }
}

type WakeChannel = (NotInherited, Owned<Channel>);

/// A completion queue, with a channel for waking up where the card has those.
fn create_cq(adapter: &CardAdapter, size: usize) -> io::Result<(Option<WakeChannel>, Owned<Cq>)> {
    let (verbs, context) = (adapter.verbs, adapter.context.pointer);
    // SAFETY: the context is valid, and the attributes are plain data with the sizes given.
    unsafe {
        let create = |channel| {
            let mut init: CqInit = mem::zeroed();
            (init.cqe, init.channel, init.wc_flags) = (size as u32, channel, WC_STANDARD_FLAGS);
            let mut efa = [0, if adapter.abilities.names_senders { WC_WITH_SGID } else { 0 }];
            Owned::new(
                (verbs.efadv_create_cq)(context, &mut init, &mut efa, 16),
                verbs.ibv_destroy_cq,
            )
        };
        let channel =
            Owned::new((verbs.ibv_create_comp_channel)(context), verbs.ibv_destroy_comp_channel)?;
        match create(channel.pointer) {
            Ok(cq) => Ok((Some((not_inherited((*channel.pointer).fd), channel)), cq)),
            Err(_) => Ok((None, create(ptr::null_mut())?)),
        }
    }
}

/// A descriptor of our own for a channel, which then no longer blocks.
fn wake_descriptor(channel: &NotInherited) -> io::Result<Fd> {
    let wake = Fd::new(channel.as_fd().try_clone_to_owned()?);
    rustix::io::ioctl_fionbio(&wake, true)?;
    Ok(wake)
}

/// A queue pair that has yet to be [started](start_qp).
fn create_qp(adapter: &CardAdapter, cq: &Owned<Cq>, depth: usize) -> io::Result<Owned<Qp>> {
    let (verbs, Abilities { rdma, gathers, inline_size, .. }) = (adapter.verbs, adapter.abilities);
    let with = |access, flag| if rdma.contains(access) { flag } else { 0 };
    // SAFETY: the attributes are plain data with the sizes given, and each object is valid.
    unsafe {
        let mut init: QpInit = mem::zeroed();
        init.cap =
            [depth, 2 * depth, 1 + usize::from(gathers), 1, inline_size].map(|cap| cap as u32);
        (init.send_cq, init.recv_cq, init.pd) = (cq.pointer, cq.pointer, adapter.pd.pointer);
        (init.qp_type, init.sq_sig_all, init.comp_mask) = (QPT_DRIVER, 1, INIT_PD | INIT_SEND_OPS);
        init.send_ops_flags =
            WITH_SEND | with(Access::READ, WITH_RDMA_READ) | with(Access::WRITE, WITH_RDMA_WRITE);
        let plain = (verbs.efadv_create_qp_ex)(adapter.context.pointer, &mut init, &mut [0; 2], 16);
        let qp = if plain.is_null() { ptr::null_mut() } else { (verbs.ibv_qp_to_qp_ex)(plain) };
        Owned::new(qp, verbs.ibv_destroy_qp)
    }
}

/// Takes a new queue pair through its states until it is ready to send. Returns its number.
fn start_qp(adapter: &CardAdapter, qp: &Owned<Qp>, qkey: u32) -> io::Result<u16> {
    let retries = if adapter.abilities.limits_retries { QP_RNR_RETRY } else { 0 };
    // SAFETY: the attributes are plain data, and the queue pair is valid.
    unsafe {
        let mut attr: QpAttr = mem::zeroed();
        (attr.port_num, attr.qkey, attr.rnr_retry) = (PORT, qkey, RNR_RETRIES);
        for (state, mask) in [
            (STATE_INIT, QP_PKEY_INDEX | QP_PORT | QP_QKEY),
            (STATE_READY_TO_RECEIVE, 0),
            (STATE_READY_TO_SEND, QP_SQ_PSN | retries),
        ] {
            attr.qp_state = state;
            check((adapter.verbs.ibv_modify_qp)(qp.pointer, &mut attr, QP_STATE | mask))?;
        }
        Ok((*qp.pointer).qp_num as u16)
    }
}
