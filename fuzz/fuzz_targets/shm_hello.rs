//! A real hello, tampered with and sent along with some descriptor. It is accepted only if it is
//! intact, proves the secret, and brings a segment that cannot shrink.
#![no_main]

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use arbitrary::Arbitrary;
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::net::{self, *};
use weft_fuzz::{Tampering, identity};
use weft_os::Fd;
use weft_shm::fuzzing::Handshake;

#[derive(Arbitrary, Debug, PartialEq)]
enum Attachment {
    Segment,
    None,
    Socket,
    /// A file that lacks a seal, or else has another size.
    Unsealed,
    Resized(u16),
}

/// The hello with which `client` calls `server`, and its segment.
fn overhear(client: &Handshake, server: &Handshake) -> (Vec<u8>, OwnedFd) {
    let listener = server.bind(server.identity.address()).unwrap();
    listen(&listener, 1).unwrap();
    let _call = client.connect(server.identity.address()).unwrap();
    let (mut bytes, mut space) =
        (vec![0; 1024], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(&mut bytes)];
    let len =
        recvmsg(accept(&listener).unwrap(), parts, &mut control, RecvFlags::empty()).unwrap().bytes;
    bytes.truncate(len);
    let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
        panic!("a hello without a segment");
    };
    (bytes, files.next().unwrap())
}

fn file_of(len: u64, seals: SealFlags) -> OwnedFd {
    let file = fs::memfd_create("fuzz", MemfdFlags::ALLOW_SEALING).unwrap();
    fs::ftruncate(&file, len).and(fs::fcntl_add_seals(&file, seals)).unwrap();
    file
}

libfuzzer_sys::fuzz_target!(|input: ([bool; 2], Tampering, Attachment)| {
    let (job_keys, tampering, attachment) = input;
    let handshake = |key| Handshake {
        identity: identity(false, key),
        any_user: false,
        alone: true,
        folder: None,
    };
    let [client, server] = job_keys.map(handshake);
    let (hello, segment) = overhear(&client, &server);
    let (len, seals) =
        (fs::fstat(&segment).unwrap().st_size as u64, fs::fcntl_get_seals(&segment).unwrap());
    let (theirs, ours) =
        net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::NONBLOCK, None)
            .unwrap();
    let file = match attachment {
        Attachment::Segment => Some(segment),
        Attachment::None => None,
        Attachment::Socket => theirs.try_clone().ok(),
        Attachment::Unsealed => Some(file_of(len, seals - SealFlags::SHRINK)),
        Attachment::Resized(len) => Some(file_of(len.into(), seals)),
    };

    let (mut sent, files) =
        (tampering.apply(&hello), Vec::from_iter(file.as_ref().map(AsFd::as_fd)));
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(&theirs, &[IoSlice::new(&sent)], &mut control, SendFlags::empty()).unwrap();

    sent.resize(hello.len(), 0);
    let belongs = sent == hello && job_keys[0] == job_keys[1] && attachment == Attachment::Segment;
    let admitted = server.accept(&Fd::new(ours)).ok().map(|(name, _)| name);
    assert_eq!(admitted, belongs.then(|| client.identity.address().without_token()));
});
