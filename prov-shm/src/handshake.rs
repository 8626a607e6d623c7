//! How a connection begins.
//!
//! An endpoint listens on abstract Unix sockets, which vanish with it. The connecting side makes
//! the segment and sends it with one message. The listener replies with one byte. No frame is
//! written before that, so a send never completes on a connection that is then refused.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use weft_fabric::Cause;
use weft_fabric::address::{Address, InstanceId};
use weft_os::Fd;
use weft_prov_util::auth::Identity;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::cma::Credentials;
use crate::folder::{Folder, SocketFile};
use crate::segment::Segment;

/// Names the layout of the segment and of every frame too.
const PROTOCOL: [u8; 16] = *b"weft shm v2\0\0\0\0\0";

const REPLIES: [(u8, Reply); 5] = [
    (b'A', Reply::Accepted),
    (b'L', Reply::TryAgain),
    (b'R', Reply::Refused(Cause::Rejected)),
    (b'V', Reply::Refused(Cause::Version)),
    (b'F', Reply::Refused(Cause::Resources)),
];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Hello {
    protocol: [u8; 16],
    from: [u8; Address::LEN],
    /// The instance that is meant, or zeros for a plain address.
    to: [u8; 8],
    proof: [u8; 32],
}

/// A connection whose two ends have found each other.
pub struct Established {
    pub segment: Segment,
    pub credentials: Credentials,
}

/// The listener's answer to a hello.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Accepted,
    /// The listener is connecting to the caller, or has given up waiting for the hello.
    TryAgain,
    Refused(Cause),
}

/// Why a hello was not sent.
#[derive(Debug)]
pub enum ConnectError {
    /// It may go once listeners have read the hellos that are on their way.
    Congested,
    Failed(Cause),
}

/// Why an accepted socket is not a connection yet.
pub enum HandshakeError {
    /// The hello has not come yet.
    NoHelloYet,
    /// Descriptors or memory are short. The hello stays on the socket for another try.
    NoResources,
    Failed(Cause),
}

/// The rules by which one endpoint connects and accepts.
pub struct Handshake {
    pub identity: Identity,
    pub any_user: bool,
    /// Whether there is no network half, so that a plain address is only a port.
    pub alone: bool,
    pub folder: Option<Folder>,
}

pub fn socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

impl Reply {
    /// False if the caller has gone, or if the cause is not one to tell it.
    pub fn send(self, socket: &Fd) -> bool {
        if self != Self::Accepted {
            // Closing on an unread hello would reset the connection.
            let _ = net::recv(socket, &mut [0; 1], RecvFlags::empty());
        }
        let code = REPLIES.into_iter().find(|(_, reply)| *reply == self);
        code.is_some_and(|(code, _)| net::send(socket, &[code], SendFlags::NOSIGNAL).is_ok())
    }

    /// `None` until it has come.
    pub fn receive(socket: &Fd) -> Option<Self> {
        let mut byte = [0];
        match net::recv(socket, &mut byte, RecvFlags::empty()) {
            // A reset comes before what the peer sent last, which may be its reason.
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNRESET) => None,
            Ok((1, _)) => {
                let known = REPLIES.into_iter().find(|(code, _)| [*code] == byte);
                Some(known.map_or(Self::Refused(Cause::Protocol), |(_, reply)| reply))
            }
            _ => Some(Self::Refused(Cause::Disconnected)),
        }
    }
}

impl From<Cause> for ConnectError {
    fn from(cause: Cause) -> Self {
        Self::Failed(cause)
    }
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        match Errno::from_io_error(&error) {
            // The descriptors in flight between all processes of a user count against one limit,
            // a listener's queue may be full, and a listener drops a caller that was stopped.
            Some(Errno::TOOMANYREFS | Errno::AGAIN | Errno::PIPE | Errno::CONNRESET) => {
                Self::Congested
            }
            Some(Errno::ACCESS) => Self::Failed(Cause::Rejected),
            _ => Self::Failed(Cause::of_io(&error)),
        }
    }
}

impl Handshake {
    fn name(&self, address: &Address) -> String {
        match address.instance_id() {
            Some(instance_id) => format!("{instance_id:016x}"),
            None if self.alone => format!(":{}", address.socket_addr().port()),
            None => address.socket_addr().to_string(),
        }
    }

    fn socket_name(&self, address: &Address) -> io::Result<SocketAddrUnix> {
        Ok(SocketAddrUnix::new_abstract_name(format!("weft/{}", self.name(address)).as_bytes())?)
    }

    /// Like [`Self::bind`], for the peers in other network namespaces. `None` without a folder.
    pub fn bind_in_folder(&self, address: &Address) -> io::Result<Option<(OwnedFd, SocketFile)>> {
        let Some(folder) = &self.folder else { return Ok(None) };
        let socket = socket()?;
        match folder.bind(&socket, &self.name(address), self.any_user) {
            Ok(file) => Ok(Some((socket, file))),
            // Containers may well have the same host and port.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && !self.alone => {
                log::warn!("another container listens as {address} in FI_WEFT_SHM_DIR");
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// A socket bound to where peers connect to `address`.
    pub fn bind(&self, address: &Address) -> io::Result<OwnedFd> {
        let socket = socket()?;
        net::bind(&socket, &self.socket_name(address)?)?;
        Ok(socket)
    }

    /// A socket that is connected to the listener at `address`.
    pub fn reach(&self, address: &Address) -> Result<Fd, ConnectError> {
        let is_plain = address.instance_id().is_none();
        if is_plain
            && self.alone
            && !weft_prov_util::interface::is_local(address.socket_addr().ip())
        {
            return Err(Cause::Unreachable.into());
        }
        let socket = Fd::new(socket()?);
        match (net::connect(&socket, &self.socket_name(address)?), &self.folder) {
            (Err(Errno::CONNREFUSED), Some(folder)) => {
                folder.connect(&socket, &self.name(address))?
            }
            (connected, _) => connected.map_err(io::Error::from)?,
        }
        Ok(socket)
    }

    /// Sends a hello to `address`.
    pub fn connect(&self, address: &Address) -> Result<(Fd, Established), ConnectError> {
        let socket = self.reach(address)?;
        let credentials = self.authenticate(&socket)?;
        let (segment, file) = Segment::create().map_err(|_| Cause::Resources)?;

        let from = self.identity.address().without_token().to_bytes();
        let to = address.instance_id().map_or(0, InstanceId::get).to_le_bytes();
        let proof = self.identity.secret_for(address).prove(&[&PROTOCOL, &from, &to]);
        let hello = Hello { protocol: PROTOCOL, from, to, proof };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, files) = (SendAncillaryBuffer::new(&mut space), [file.as_fd()]);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&socket, &[IoSlice::new(hello.as_bytes())], &mut control, SendFlags::NOSIGNAL)
            .map_err(io::Error::from)?;
        Ok((socket, Established { segment, credentials }))
    }

    /// Reads the hello of an accepted connection. Returns the peer's name too.
    pub fn accept(&self, socket: &Fd) -> Result<(Address, Established), HandshakeError> {
        let credentials = self.authenticate(socket).map_err(HandshakeError::Failed)?;
        let mut hello = Hello::new_zeroed();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        // Only a peek, because a descriptor for which there is no room would be lost.
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let parts = &mut [IoSliceMut::new(hello.as_mut_bytes())];
        let received = match net::recvmsg(socket, parts, &mut control, flags) {
            Ok(received) if received.bytes > 0 => received,
            Err(Errno::AGAIN | Errno::INTR) => return Err(HandshakeError::NoHelloYet),
            _ => return Err(HandshakeError::Failed(Cause::Disconnected)),
        };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });

        let name = self.check(&hello).map_err(HandshakeError::Failed)?;
        let segment = match file.map(Segment::attach) {
            Some(Ok(segment)) => segment,
            Some(Err(error)) if Cause::of_io(&error) == Cause::Resources => {
                return Err(HandshakeError::NoResources);
            }
            None if received.flags.contains(ReturnFlags::CTRUNC) => {
                return Err(HandshakeError::NoResources);
            }
            _ => return Err(HandshakeError::Failed(Cause::Protocol)),
        };
        let _ = net::recv(socket, &mut [0; 1], RecvFlags::empty());
        Ok((name, Established { segment, credentials }))
    }

    fn check(&self, Hello { protocol, from, to, proof }: &Hello) -> Result<Address, Cause> {
        if *protocol != PROTOCOL {
            return Err(Cause::Version);
        }
        let secret = self.identity.required_secret(InstanceId::new(u64::from_le_bytes(*to)));
        if !secret.is_some_and(|secret| secret.verify(&[protocol, from, to], proof)) {
            return Err(Cause::Rejected);
        }
        Address::from_bytes(from)
            .ok()
            .filter(|name| name.instance_id().is_some())
            .ok_or(Cause::Protocol)
    }

    /// Both sides check, since anyone can bind an abstract name.
    fn authenticate(&self, socket: &Fd) -> Result<Credentials, Cause> {
        let credentials = Credentials::of_peer(socket).map_err(|error| Cause::of_io(&error))?;
        let is_same_user = credentials.user == rustix::process::geteuid().as_raw();
        if is_same_user || self.any_user { Ok(credentials) } else { Err(Cause::Rejected) }
    }
}
