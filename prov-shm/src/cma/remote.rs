//! Naming a host buffer to the peer.

use std::io;
use std::ops::Range;

use smallvec::SmallVec;
use weft_fabric::{Buffer, IOV_LIMIT};
use weft_prov_util::channel::RemoteDescriptor;
use zerocopy::{FromBytes, IntoBytes};

/// The first word of a remote descriptor or a put request that names host memory.
const HOST: usize = 1;

/// A buffer in the peer's memory, as pairs of address and length.
pub struct Remote(SmallVec<[[usize; 2]; 1]>);

/// `HOST`, one more word, and the iovs of a host buffer that has few enough.
pub fn describe(word: usize, buffer: &Buffer, len: usize) -> Option<RemoteDescriptor> {
    let mut bytes = RemoteDescriptor::from_slice([HOST, word].as_bytes());
    for (index, iov) in buffer.iovs(0, len).enumerate() {
        if index >= IOV_LIMIT || iov.device.is_some() {
            return None;
        }
        bytes.extend_from_slice([iov.address, iov.len].as_bytes());
    }
    Some(bytes)
}

impl Remote {
    /// Reads what [`describe`] wrote.
    pub fn parse(bytes: &[u8]) -> Option<(usize, Self)> {
        let Ok(([HOST, word], iovs)) = <[usize; 2]>::read_from_prefix(bytes) else { return None };
        let iovs = iovs.chunks(size_of::<[usize; 2]>()).take(IOV_LIMIT);
        Some((word, Self(iovs.map(|p| FromBytes::read_from_bytes(p).ok()).collect::<Option<_>>()?)))
    }

    /// Calls `copy` with an offset, a remote address and a length until `range` is covered.
    pub fn copy(
        &self,
        mut range: Range<usize>,
        mut copy: impl FnMut(usize, usize, usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut start = 0usize;
        for &[address, len] in &self.0 {
            let end = start.saturating_add(len);
            while range.start < range.end.min(end) {
                let remote = address.wrapping_add(range.start - start);
                match copy(range.start, remote, range.end.min(end) - range.start)? {
                    0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    copied => range.start += copied,
                }
            }
            start = end;
        }
        if range.is_empty() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_fails_unless_the_peers_iovs_cover_it() {
        let (_, remote) = Remote::parse([HOST, 0, 4096, 8].as_bytes()).unwrap();
        assert!(remote.copy(0..8, |_, _, len| Ok(len)).is_ok());
        assert!(remote.copy(0..9, |_, _, len| Ok(len)).is_err());
        assert!(Remote::parse([HOST, 0, 4096].as_bytes()).is_none());
        assert!(Remote::parse([HOST + 1, 0, 4096, 8].as_bytes()).is_none());
    }
}
