//! File descriptors on a connection's socket, among its doorbells. Each is sent before the control
//! message that uses it.

use std::collections::VecDeque;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use rustix::io::{Errno, Result};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use weft_os::Fd;

/// The most descriptors that a source has sent and the sink has not acknowledged.
pub const WINDOW: usize = 16;

/// The byte that a descriptor comes with.
const DESCRIPTOR_BYTE: u8 = b'D';

/// More doorbells than a socket holds.
const DOORBELL_LIMIT: usize = 4096;

pub fn send(socket: &Fd, descriptor: impl AsFd) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, files) = (SendAncillaryBuffer::new(&mut space), [descriptor.as_fd()]);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(socket, &[IoSlice::new(&[DESCRIPTOR_BYTE])], &mut control, SendFlags::NOSIGNAL)
        .map(drop)
}

/// The descriptors received. `None` stands for one that this process had no room for.
#[derive(Default)]
pub struct DescriptorQueue(VecDeque<Option<Fd>>);

impl DescriptorQueue {
    /// The next byte on the socket, or `None` at its end.
    pub fn read_byte(&mut self, socket: &Fd) -> Result<Option<u8>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
        let parts = &mut [IoSliceMut::new(&mut byte)];
        if net::recvmsg(socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes == 0 {
            return Ok(None);
        }
        if byte == [DESCRIPTOR_BYTE] {
            (self.0.len() < WINDOW).then_some(()).ok_or(Errno::PROTO)?;
            self.0.push_back(control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next().map(Fd::new),
                _ => None,
            }));
        }
        Ok(Some(byte[0]))
    }

    /// The descriptor of the control message in hand, unless it was lost or never sent.
    pub fn next(&mut self, socket: &Fd) -> Option<Fd> {
        for _ in 0..DOORBELL_LIMIT {
            if !self.0.is_empty()
                || !matches!(
                    self.read_byte(socket),
                    Ok(Some(_)) | Err(Errno::INTR | Errno::CONNRESET)
                )
            {
                break;
            }
        }
        self.0.pop_front()?
    }
}
