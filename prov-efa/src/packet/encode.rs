//! From a [`Body`] to the bytes that precede its payload.

use bytes::BufMut;
use weft_fabric::{Access, RmaIov, RmaIovs};
use zerocopy::IntoBytes;

use super::kind::*;
use super::{Body, Form, Message, Sender, VERSION, flag};

/// The credit that a long request asks for. Receivers ignore it.
const CREDIT_REQUEST: u32 = 32;

/// The size that libfabric gives a raw address in a request, with its padding.
const RAW_ADDRESS_SIZE: u32 = 36;

struct Writer<'a> {
    out: &'a mut Vec<u8>,
    flags: u16,
    from: Sender,
}

impl Body {
    /// Fills `out` with the headers of a packet that will have `payload` bytes after them.
    #[inline]
    pub fn encode(&self, from: Sender, payload: usize, out: &mut Vec<u8>) {
        out.clear();
        out.put_u32(0);
        let mut writer = Writer { out, flags: 0, from };
        let kind = writer.body(self, payload);
        let [low, high] = writer.flags.to_le_bytes();
        out[..4].copy_from_slice(&[kind, VERSION, low, high]);
    }
}

impl Writer<'_> {
    fn u32s<const N: usize>(&mut self, fields: [u32; N]) -> &mut Self {
        fields.into_iter().for_each(|field| self.out.put_u32_le(field));
        self
    }

    fn u64s<const N: usize>(&mut self, fields: [u64; N]) -> &mut Self {
        fields.into_iter().for_each(|field| self.out.put_u64_le(field));
        self
    }

    fn size(&mut self, size: usize) -> &mut Self {
        self.out.put_u64_le(size as u64);
        self
    }

    fn rma_iovs(&mut self, rma_iovs: &[RmaIov]) -> &mut Self {
        self.out.put_slice(rma_iovs.as_bytes());
        self
    }

    fn flag(&mut self, flag: u16, set: bool) -> &mut Self {
        self.flags |= if set { flag } else { 0 };
        self
    }

    /// A field that holds the connection id, or else padding.
    fn connid(&mut self) -> &mut Self {
        let connid = self.from.connid();
        self.flag(flag::CONNID, connid.is_some()).u32s([connid.unwrap_or(0)])
    }

    /// The connection id, with padding, if there is one.
    fn padded_connid(&mut self) -> &mut Self {
        if self.from == Sender::Unnamed { self } else { self.connid().u32s([0]) }
    }

    /// The optional headers of a request.
    fn options(&mut self, data: Option<u64>) {
        if let Sender::Address(address) = self.from {
            self.flag(flag::RAW_ADDRESS, true).u32s([RAW_ADDRESS_SIZE]);
            self.out.put_slice(&address.to_bytes());
            self.u32s([0]);
        }
        if let Some(data) = data {
            self.flag(flag::CQ_DATA, true).out.put_u64_le(data);
        }
        if let Sender::Connid(_) = self.from {
            self.connid();
        }
    }

    /// Writes all but the base header, and returns the kind.
    #[inline]
    fn body(&mut self, body: &Body, payload: usize) -> u8 {
        let (kind, _) = match *body {
            Body::Message(ref message) => return self.message(message),
            Body::Write { ref rma_iovs, data, ref form } => {
                return self.write(rma_iovs, data, form);
            }
            Body::Read { ref rma_iovs, recv_id, window, short } => {
                let len = RmaIov::total(rma_iovs).unwrap_or(0);
                self.u32s([count(rma_iovs)])
                    .size(len)
                    .u32s([recv_id, window])
                    .rma_iovs(rma_iovs)
                    .options(None);
                return if short { SHORT_READ } else { LONG_CTS_READ };
            }
            Body::Atomic { msg_id, ref rma_iovs, data, atomic, reply_to } => {
                let (datatype, op) = (atomic.datatype() as u32, atomic.op() as u32);
                self.u32s([msg_id, count(rma_iovs), datatype, op, reply_to.unwrap_or(0)]);
                self.flag(flag::ATOMIC, true).rma_iovs(rma_iovs).options(data);
                return match reply_to {
                    _ if atomic.op().compares() => COMPARE_ATOMIC,
                    _ if atomic.fetches() => FETCH_ATOMIC,
                    Some(_) => DC_WRITE_ATOMIC,
                    None => WRITE_ATOMIC,
                };
            }
            Body::Cts { send_id, recv_id, window, of_read } => (
                CTS,
                self.flag(flag::CTS_OF_READ, of_read)
                    .connid()
                    .u32s([send_id, recv_id])
                    .size(window),
            ),
            Body::Data { recv_id, offset } => {
                (CTS_DATA, self.u32s([recv_id]).size(payload).size(offset).padded_connid())
            }
            Body::ReadResponse { send_id, recv_id } => {
                (READ_RESPONSE, self.connid().u32s([recv_id, send_id]).size(payload))
            }
            Body::AtomicResponse { recv_id } => {
                (ATOMIC_RESPONSE, self.connid().u32s([0, recv_id]).size(payload))
            }
            Body::EndOfRead { send_id, recv_id } => {
                (END_OF_READ, self.u32s([send_id, recv_id]).connid())
            }
            Body::ReadNack { send_id, recv_id } => {
                (READ_NACK, self.u32s([send_id, recv_id]).connid())
            }
            Body::Receipt { send_id, msg_id } => (RECEIPT, self.u32s([send_id, msg_id]).connid()),
            Body::PeerError { id, errno } => (PEER_ERROR, self.u32s([id, 0, errno]).connid()),
            Body::Handshake { features, device_version } => {
                // The count of feature words is sent as three more than it is.
                self.u32s([1 + 3]).out.put_u64_le(features.bits());
                (
                    HANDSHAKE,
                    self.padded_connid().flag(flag::DEVICE_VERSION, true).u32s([device_version, 0]),
                )
            }
            Body::Cancel { msg_id, of, is_final } => {
                (CANCEL, self.connid().u32s([msg_id, of, is_final.into()]))
            }
            Body::Matched { send_id } => (MATCHED, self.connid().u32s([send_id])),
            Body::KeyRequest { key } => (KEY_REQUEST, self.connid().u64s([key])),
            Body::KeyResponse { key, region, may_keep } => {
                self.flag(flag::TAKES_OFFSETS, region.takes_offsets).flag(flag::MAY_KEEP, may_keep);
                self.connid().u64s([
                    key,
                    region.base,
                    region.len as u64,
                    region.address,
                    region.serial,
                ]);
                self.u32s([region.rkey])
                    .out
                    .put_slice(&[region.access.bits(), region.counted.bits()]);
                (KEY_RESPONSE, self)
            }
            Body::Accessed { send_id, access, ref rma_iovs, serial, data } => {
                self.flag(flag::WAS_WRITE, access == Access::WRITE)
                    .flag(flag::CQ_DATA, data.is_some());
                self.connid().u32s([send_id, count(rma_iovs)]).u64s([serial, data.unwrap_or(0)]);
                (ACCESSED, self.rma_iovs(rma_iovs))
            }
            Body::Credit(grant) => (
                CREDIT,
                self.connid().u32s([
                    grant.bytes as u32,
                    grant.window as u32,
                    grant.congested.into(),
                ]),
            ),
        };
        kind
    }

    #[inline]
    fn form(&mut self, form: &Form) -> &mut Self {
        if let Form::Eager { receipt: Some(send_id) }
        | Form::Medium { receipt: Some(send_id), .. } = *form
        {
            self.u32s([send_id, 0]);
        }
        match *form {
            Form::Eager { .. } => self,
            Form::Medium { len, offset, .. } => self.size(len).size(offset),
            Form::LongCts { len, send_id, .. } => self.size(len).u32s([send_id, CREDIT_REQUEST]),
            Form::LongRead { len, send_id, ref sources } => {
                self.size(len).u32s([send_id, count(sources)])
            }
            Form::RuntRead { len, send_id, ref sources, offset, runt } => {
                self.size(len).u32s([send_id, count(sources)]).size(offset).size(runt)
            }
        }
    }

    fn sources(&mut self, form: &Form) {
        if let Form::LongRead { sources, .. } | Form::RuntRead { sources, .. } = form {
            self.rma_iovs(sources);
        }
    }

    #[inline]
    fn message(&mut self, message: &Message) -> u8 {
        let Message { msg_id, header, ref form, receipt_when_held, after_nack } = *message;
        self.flag(flag::MESSAGE, true).flag(flag::AFTER_NACK, after_nack);
        self.flag(flag::RECEIPT_WHEN_HELD, receipt_when_held).u32s([msg_id]).form(form);
        if let Some(tag) = header.tag {
            self.flag(flag::TAGGED, true).out.put_u64_le(tag);
        }
        self.options(header.data);
        self.sources(form);
        let untagged = match form {
            Form::Eager { receipt: None } => EAGER,
            Form::Eager { .. } => DC_EAGER,
            Form::Medium { receipt: None, .. } => MEDIUM,
            Form::Medium { .. } => DC_MEDIUM,
            Form::LongCts { receipt: false, .. } => LONG_CTS,
            Form::LongCts { .. } => DC_LONG_CTS,
            Form::LongRead { .. } => LONG_READ,
            Form::RuntRead { .. } => RUNT_READ,
        };
        untagged + u8::from(header.tag.is_some())
    }

    fn write(&mut self, rma_iovs: &RmaIovs, data: Option<u64>, form: &Form) -> u8 {
        self.u32s([count(rma_iovs)]).form(form).rma_iovs(rma_iovs).options(data);
        self.sources(form);
        match form {
            Form::Eager { receipt: None } => EAGER_WRITE,
            Form::Eager { .. } => DC_EAGER_WRITE,
            Form::LongCts { receipt: false, .. } => LONG_CTS_WRITE,
            Form::LongCts { .. } => DC_LONG_CTS_WRITE,
            Form::LongRead { .. } => LONG_READ_WRITE,
            Form::Medium { .. } | Form::RuntRead { .. } => unreachable!("writes have no such form"),
        }
    }
}

fn count(rma_iovs: &[RmaIov]) -> u32 {
    rma_iovs.len() as u32
}
