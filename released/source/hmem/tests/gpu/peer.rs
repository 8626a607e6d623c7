//! A second process that allocates, exports and frees when told to.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::time::Duration;

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};
use weft_hmem::testing::BufferKind;
use weft_hmem::{Copier, Export, Iface, Import, Result};

use crate::support::*;

const ROLE: &str = "WEFT_TEST_EXPORTER";
const FREE_ALL: u8 = u8::MAX;

/// The peer's incarnation.
pub const PEER: u64 = 42;

/// The peer exports each buffer from this offset to its end.
pub const OFFSET: usize = 1001;

pub struct Piece {
    pub export: Export,
    pub descriptor: Option<OwnedFd>,
}

impl Piece {
    pub fn import(&self, copier: &mut Copier, near: &Memory) -> Result<Import> {
        let descriptor = self.descriptor.as_ref().map(AsFd::as_fd);
        copier.import(PEER, &self.export, descriptor, Some(&near.registration))
    }
}

/// Queues a copy of the first `len` bytes of `import` to `offset` in `into`.
pub fn fetch(
    copier: &mut Copier,
    import: &Import,
    into: &Memory,
    offset: usize,
    len: usize,
) -> Result<()> {
    let address = into.buffer.address() + offset;
    // SAFETY: tests keep their buffers until their copies are reported.
    unsafe { copier.copy_from_peer(import, 0, Some(&into.registration), address, len, 0) }
}

pub struct Exporter {
    iface: Iface,
    socket: UnixStream,
    pub child: Child,
}

impl Exporter {
    /// Runs `test` beside an exporter, which is this same test in another process.
    pub fn beside(iface: Iface, test: impl FnOnce(&mut Exporter)) {
        assert_eq!(Exporter::exit_code(iface, test).unwrap_or(0), 0);
    }

    /// The same, giving the exporter's exit code; in the exporter itself, nothing.
    pub fn exit_code(iface: Iface, test: impl FnOnce(&mut Exporter)) -> Option<i32> {
        if std::env::var_os(ROLE).is_some() {
            serve(iface, std::io::stdin().as_fd().try_clone_to_owned().unwrap().into());
            return None;
        }
        let (socket, theirs) = UnixStream::pair().unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        let child = weft_stand_ins::this_test().env(ROLE, "").stdin(OwnedFd::from(theirs)).spawn();
        let mut exporter = Exporter { iface, socket, child: child.unwrap() };
        test(&mut exporter);
        drop(exporter.socket);
        Some(exporter.child.wait().unwrap().code().unwrap_or(-1))
    }

    fn ask(&mut self, request: [u8; 3]) -> u8 {
        let mut reply = [0];
        self.socket.write_all(&request).unwrap();
        self.socket.read_exact(&mut reply).unwrap();
        reply[0]
    }

    /// Has the peer allocate and fill a buffer. Gives its pieces, if it can be exported, and bytes.
    pub fn export(&mut self, kind: BufferKind, mebibytes: u8, seed: u8) -> (Vec<Piece>, Vec<u8>) {
        let kind = BufferKind::all(self.iface).iter().position(|&other| other == kind).unwrap();
        let pieces = (0..self.ask([kind as u8, mebibytes, seed])).map(|_| self.receive()).collect();
        (pieces, pattern(seed.into(), usize::from(mebibytes) * MIB).split_off(OFFSET))
    }

    pub fn free_all(&mut self) {
        self.ask([FREE_ALL, 0, 0]);
    }

    fn receive(&self) -> Piece {
        let (mut bytes, mut space) = ([0; Export::LEN], [MaybeUninit::uninit(); 64]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = net::RecvFlags::WAITALL | net::RecvFlags::CMSG_CLOEXEC;
        net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)
            .unwrap();
        let descriptor = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Piece { export: Export::from_bytes(&bytes).unwrap(), descriptor }
    }
}

fn serve(iface: Iface, mut socket: UnixStream) {
    let (gpu, mut copier, mut buffers) = (last_gpu(iface), copier(), Vec::new());
    let mut request = [0; 3];
    while socket.read_exact(&mut request).is_ok() {
        let [kind, mebibytes, seed] = request;
        if kind == FREE_ALL {
            buffers.clear();
            socket.write_all(&[0]).unwrap();
            continue;
        }
        let (kind, len) = (BufferKind::all(iface)[usize::from(kind)], usize::from(mebibytes) * MIB);
        let (memory, bytes) = (Memory::new(&gpu, kind, &vec![0; len]), pattern(seed.into(), len));
        // The copy is left queued, so that every test checks that exporting waits for it.
        memory.upload(&mut copier, 0, &bytes, 0).unwrap();
        let exports =
            copier.export(&memory.registration, memory.buffer.address() + OFFSET, len - OFFSET, 0);
        let exports = exports.unwrap_or_else(|error| {
            assert!(error.is_unsupported(), "{kind:?}: {error}");
            Vec::new()
        });
        socket.write_all(&[exports.len() as u8]).unwrap();
        for export in exports {
            let descriptor = export.has_descriptor().then(|| copier.descriptor(&export).unwrap());
            let descriptors: Vec<_> = descriptor.iter().map(AsFd::as_fd).collect();
            let mut space = [MaybeUninit::uninit(); 64];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            let bytes = export.to_bytes();
            net::sendmsg(&socket, &[IoSlice::new(&bytes)], &mut control, net::SendFlags::empty())
                .unwrap();
        }
        // Not settled before the next request, which the importer makes only when it has read.
        net::recv(&socket, &mut [0], net::RecvFlags::PEEK).unwrap();
        settle(&mut copier);
        buffers.push(memory);
    }
}
