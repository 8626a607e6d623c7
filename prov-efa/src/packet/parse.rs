//! From bytes to a [`Packet`], trusting nothing.

use weft_fabric::atomic::{Atomic, Datatype, Op};
use weft_fabric::{Access, Header, RemoteRegion, RmaIov, RmaIovs};
use weft_prov_util::credit::Grant;
use zerocopy::FromBytes;

use super::kind::*;
use super::{Body, Features, Form, Message, Packet, Sender, VERSION, flag};
use crate::address::RawAddress;

struct Reader<'a> {
    rest: &'a [u8],
    flags: u16,
    from: Sender,
}

impl<'a> Packet<'a> {
    /// `None` unless `bytes` are a well-formed packet.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let &[kind, VERSION, low, high, ref rest @ ..] = bytes else { return None };
        let flags = u16::from_le_bytes([low, high]);
        let mut reader = Reader { rest, flags, from: Sender::Unnamed };
        let body = if kind < FIRST_REQUEST { reader.reply(kind) } else { reader.request(kind) }?;
        Some(Self { from: reader.from, body, payload: reader.rest })
    }
}

impl Reader<'_> {
    fn take<T: FromBytes>(&mut self) -> Option<T> {
        let value;
        (value, self.rest) = T::read_from_prefix(self.rest).ok()?;
        Some(value)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Option<u64> {
        self.take().map(u64::from_le_bytes)
    }

    /// A length or an offset, small enough for two to be added.
    fn size(&mut self) -> Option<usize> {
        isize::try_from(self.u64()?).ok().map(isize::cast_unsigned)
    }

    /// A field that is followed by four bytes of padding.
    fn padded(&mut self) -> Option<u32> {
        self.u64().map(|field| field as u32)
    }

    fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    fn optional<T>(
        &mut self,
        present: bool,
        read: fn(&mut Self) -> Option<T>,
    ) -> Option<Option<T>> {
        if present { read(self).map(Some) } else { Some(None) }
    }

    /// A field that holds the connection id, or else padding.
    fn connid(&mut self) -> Option<()> {
        let connid = self.u32()?;
        if self.has(flag::CONNID) {
            self.from = Sender::Connid(connid);
        }
        Some(())
    }

    /// The connection id, with padding, where the flag says so.
    fn padded_connid(&mut self) -> Option<()> {
        if self.has(flag::CONNID) {
            self.from = Sender::Connid(self.padded()?);
        }
        Some(())
    }

    fn rma_iovs(&mut self, count: u32) -> Option<RmaIovs> {
        (count as usize <= super::RMA_IOV_LIMIT).then_some(())?;
        (0..count).map(|_| self.take()).collect()
    }

    fn payload_of(&self, len: usize) -> Option<()> {
        (self.rest.len() == len).then_some(())
    }

    fn reply(&mut self, kind: u8) -> Option<Body> {
        Some(match kind {
            CTS => {
                self.connid()?;
                let (send_id, recv_id) = (self.u32()?, self.u32()?);
                let window = self.size().filter(|&window| window > 0)?;
                Body::Cts { send_id, recv_id, window, of_read: self.has(flag::CTS_OF_READ) }
            }
            CTS_DATA => {
                let (recv_id, len, offset) = (self.u32()?, self.size()?, self.size()?);
                self.padded_connid()?;
                self.payload_of(len)?;
                Body::Data { recv_id, offset }
            }
            READ_RESPONSE | ATOMIC_RESPONSE => {
                self.connid()?;
                let (first, second, len) = (self.u32()?, self.u32()?, self.size()?);
                self.payload_of(len)?;
                match kind {
                    READ_RESPONSE => Body::ReadResponse { recv_id: first, send_id: second },
                    _ => Body::AtomicResponse { recv_id: second },
                }
            }
            END_OF_READ | READ_NACK | RECEIPT => {
                let (send_id, second) = (self.u32()?, self.u32()?);
                self.connid()?;
                match kind {
                    END_OF_READ => Body::EndOfRead { send_id, recv_id: second },
                    READ_NACK => Body::ReadNack { send_id, recv_id: second },
                    _ => Body::Receipt { send_id, msg_id: second },
                }
            }
            PEER_ERROR => {
                // The other kinds of reference go only to peers that have asked for them.
                let (id, 0, errno) = (self.u32()?, self.u32()?, self.u32()?) else { return None };
                self.connid()?;
                Body::PeerError { id, errno }
            }
            HANDSHAKE => {
                let words = self.u32()?.checked_sub(3)? as usize;
                let first;
                (first, self.rest) = self.rest.split_at_checked(words.checked_mul(8)?)?;
                let first = first.first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
                self.padded_connid()?;
                self.optional(self.has(flag::HOST_ID), Self::u64)?;
                let version = self.optional(self.has(flag::DEVICE_VERSION), Self::padded)?;
                self.optional(self.has(flag::SECOND_QP), Self::u64)?;
                let peer_to_peer = self.optional(self.has(flag::PEER_TO_PEER), Self::u64)?;
                let mut features = Features::from_bits_truncate(first);
                // The keys of its GPU regions are then not its card's, and nothing tells those apart.
                if peer_to_peer.is_some_and(|field| field as u8 == 0) {
                    features.set(Features::READS_SOURCES, features.contains(Features::RDMA_READ));
                    features -= Features::RDMA_READ | Features::RDMA_WRITE;
                }
                Body::Handshake { features, device_version: version.unwrap_or(0) }
            }
            CANCEL => {
                self.connid()?;
                Body::Cancel { msg_id: self.u32()?, of: self.u32()?, is_final: self.u32()? != 0 }
            }
            MATCHED => {
                self.connid()?;
                Body::Matched { send_id: self.u32()? }
            }
            KEY_REQUEST => {
                self.connid()?;
                Body::KeyRequest { key: self.u64()? }
            }
            KEY_RESPONSE => {
                self.connid()?;
                let (key, base, len, address) =
                    (self.u64()?, self.u64()?, self.size()?, self.u64()?);
                let (serial, rkey) = (self.u64()?, self.u32()?);
                let (access, counted) =
                    (Access::from_bits(self.take()?)?, Access::from_bits(self.take()?)?);
                let takes_offsets = self.has(flag::TAKES_OFFSETS);
                let region = RemoteRegion {
                    base,
                    takes_offsets,
                    len,
                    access,
                    counted,
                    address,
                    rkey,
                    serial,
                };
                Body::KeyResponse { key, region, may_keep: self.has(flag::MAY_KEEP) }
            }
            ACCESSED => {
                self.connid()?;
                let (send_id, count) = (self.u32()?, self.u32()?);
                let (serial, data) = (self.u64()?, self.u64()?);
                let access = if self.has(flag::WAS_WRITE) { Access::WRITE } else { Access::READ };
                let data = (self.has(flag::CQ_DATA) && access == Access::WRITE).then_some(data);
                Body::Accessed { send_id, access, rma_iovs: self.rma_iovs(count)?, serial, data }
            }
            CREDIT => {
                self.connid()?;
                let (bytes, window, congested) = (self.u32()?, self.u32()?, self.u32()? != 0);
                Body::Credit(Grant { bytes: bytes as usize, window: window as usize, congested })
            }
            _ => return None,
        })
    }

    #[inline]
    fn request(&mut self, kind: u8) -> Option<Body> {
        match kind {
            // The untagged kind of a message is even in these runs, and odd in the next.
            EAGER..EAGER_WRITE | LONG_READ..LONG_READ_WRITE => {
                self.message(kind & !1, kind & 1 == 1)
            }
            DC_EAGER..DC_EAGER_WRITE | RUNT_READ..=TAGGED_RUNT_READ => {
                self.message((kind - 1) | 1, kind & 1 == 0)
            }
            EAGER_WRITE | DC_EAGER_WRITE | LONG_CTS_WRITE | DC_LONG_CTS_WRITE | LONG_READ_WRITE => {
                self.write(kind)
            }
            SHORT_READ | LONG_CTS_READ => self.read(kind == SHORT_READ),
            WRITE_ATOMIC | FETCH_ATOMIC | COMPARE_ATOMIC | DC_WRITE_ATOMIC => self.atomic(kind),
            _ => None,
        }
    }

    /// Reads the optional headers of a request, and returns its completion data.
    #[inline]
    fn options(&mut self) -> Option<Option<u64>> {
        if self.has(flag::RAW_ADDRESS) {
            let (size, address);
            size = self.u32()? as usize;
            (address, self.rest) = self.rest.split_at_checked(size)?;
            self.from = Sender::Address(RawAddress::from_bytes(address)?);
        }
        let data = self.optional(self.has(flag::CQ_DATA), Self::u64)?;
        if self.has(flag::CONNID) {
            (self.from == Sender::Unnamed).then_some(())?;
            self.connid()?;
        }
        Some(data)
    }

    /// The fields that all long forms share. The last is a number of sources, or of no interest.
    fn long(&mut self) -> Option<(usize, u32, u32)> {
        Some((self.size()?, self.u32()?, self.u32()?))
    }

    /// Reads the sources of `form`, which follow the optional headers, and checks its payload.
    #[inline]
    fn complete(&mut self, form: &mut Form, count: u32) -> Option<()> {
        if let Form::LongRead { len, sources, .. } | Form::RuntRead { len, sources, .. } = form {
            *sources = self.rma_iovs(count)?;
            (RmaIov::total(sources) == Some(*len)).then_some(())?;
        }
        let payload = self.rest.len();
        let eager_len = form.eager_len(payload);
        (form.segment().unwrap_or(0) + payload <= eager_len && eager_len <= form.len(payload))
            .then_some(())
    }

    #[inline]
    fn message(&mut self, kind: u8, tagged: bool) -> Option<Body> {
        let msg_id = self.u32()?;
        let receipt = self.optional(matches!(kind, DC_EAGER | DC_MEDIUM), Self::padded)?;
        let (mut form, count) = match kind {
            EAGER | DC_EAGER => (Form::Eager { receipt }, 0),
            MEDIUM | DC_MEDIUM => {
                (Form::Medium { len: self.size()?, offset: self.size()?, receipt }, 0)
            }
            _ => {
                let ((len, send_id, count), sources) = (self.long()?, RmaIovs::new());
                let form = match kind {
                    LONG_READ => Form::LongRead { len, send_id, sources },
                    RUNT_READ => {
                        let (offset, runt) = (self.size()?, self.size()?);
                        Form::RuntRead { len, send_id, sources, offset, runt }
                    }
                    _ => Form::LongCts { len, send_id, receipt: kind == DC_LONG_CTS },
                };
                (form, count)
            }
        };
        let header = Header { tag: self.optional(tagged, Self::u64)?, data: self.options()? };
        self.complete(&mut form, count)?;
        let after_nack = self.has(flag::AFTER_NACK) && matches!(form, Form::LongCts { .. });
        let receipt_when_held = self.has(flag::RECEIPT_WHEN_HELD);
        Some(Body::Message(Message { msg_id, header, form, receipt_when_held, after_nack }))
    }

    fn write(&mut self, kind: u8) -> Option<Body> {
        let rma_iov_count = self.u32()?;
        let (mut form, count) = match kind {
            EAGER_WRITE => (Form::Eager { receipt: None }, 0),
            DC_EAGER_WRITE => (Form::Eager { receipt: Some(self.padded()?) }, 0),
            _ => match (self.long()?, kind) {
                ((len, send_id, count), LONG_READ_WRITE) => {
                    (Form::LongRead { len, send_id, sources: RmaIovs::new() }, count)
                }
                ((len, send_id, _), _) => {
                    (Form::LongCts { len, send_id, receipt: kind == DC_LONG_CTS_WRITE }, 0)
                }
            },
        };
        let (rma_iovs, data) = (self.rma_iovs(rma_iov_count)?, self.options()?);
        self.complete(&mut form, count)?;
        (RmaIov::total(&rma_iovs)? == form.len(self.rest.len())).then_some(Body::Write {
            rma_iovs,
            data,
            form,
        })
    }

    fn read(&mut self, short: bool) -> Option<Body> {
        let (count, (len, recv_id, window)) = (self.u32()?, self.long()?);
        let rma_iovs = self.rma_iovs(count)?;
        self.options()?;
        let is_sound = RmaIov::total(&rma_iovs)? == len && (window > 0 || len == 0);
        is_sound.then_some(Body::Read { rma_iovs, recv_id, window, short })
    }

    fn atomic(&mut self, kind: u8) -> Option<Body> {
        let (msg_id, count) = (self.u32()?, self.u32()?);
        let (datatype, op) = (Datatype::from_number(self.u32()?)?, Op::from_number(self.u32()?)?);
        let atomic = Atomic::new(datatype, op, matches!(kind, FETCH_ATOMIC | COMPARE_ATOMIC))?;
        let reply_to = Some(self.u32()?).filter(|_| kind != WRITE_ATOMIC);
        let (rma_iovs, data) = (self.rma_iovs(count)?, self.options()?);
        if op == Op::Read {
            // libfabric sends operands even here.
            self.rest = &[];
        }
        let operands =
            atomic.operands_len(RmaIov::total(&rma_iovs).filter(|&len| len <= u32::MAX as usize)?);
        self.payload_of(operands)?;
        (op.compares() == (kind == COMPARE_ATOMIC)).then_some(Body::Atomic {
            msg_id,
            rma_iovs,
            data,
            atomic,
            reply_to,
        })
    }
}
