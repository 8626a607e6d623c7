//! Address vectors.

use std::ffi::CStr;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use libfabric_sys::*;

use super::Domain;
use super::error::{Result, check};
use super::handle::Handle;

/// Room for any provider's address, or for its text.
pub(super) const NAME_MAX: usize = 512;

/// An address vector.
#[derive(Clone)]
pub struct Av {
    pub(super) handle: Arc<Handle<fid_av>>,
    textual: bool,
}

impl Domain {
    /// Opens an address vector, which other processes may share if it has a name.
    pub fn av(&self, type_: fi_av_type, name: Option<&CStr>) -> Result<Av> {
        self.av_with(fi_av_attr { type_, ..Default::default() }, name)
    }

    /// The same with other attributes, whose pointers are ignored.
    pub fn av_with(&self, attr: fi_av_attr, name: Option<&CStr>) -> Result<Av> {
        let domain = self.handle.raw();
        let mut attr =
            fi_av_attr { name: name.map_or(null(), CStr::as_ptr), map_addr: null_mut(), ..attr };
        // SAFETY: the domain is open.
        let handle = Handle::open("fi_av_open", self.clone(), |out| unsafe {
            call!(domain, ops.av_open(domain, &mut attr, out, null_mut()))
        })?;
        Ok(Av { handle, textual: self.info.addr_format == FI_ADDR_STR })
    }
}

/// Packs names, with zeroes after them so that a short one is never read past its end.
fn packed(names: &[Vec<u8>]) -> Vec<u8> {
    [names.concat(), vec![0; NAME_MAX * names.len()]].concat()
}

impl Av {
    /// Inserts one address.
    pub fn insert(&self, name: &[u8]) -> Result<fi_addr_t> {
        Ok(self.insert_all(&[name.to_vec()])?[0])
    }

    /// Inserts addresses in one call. One that was refused comes back as `FI_ADDR_NOTAVAIL`.
    pub fn insert_all(&self, names: &[Vec<u8>]) -> Result<Vec<fi_addr_t>> {
        // Providers disagree on how several strings are laid out.
        if self.textual && names.len() > 1 {
            return names.iter().map(|name| self.insert(name)).collect();
        }
        let (av, bytes) = (self.handle.raw(), packed(names));
        let mut peers = vec![FI_ADDR_NOTAVAIL; names.len()];
        // SAFETY: both arrays have an entry for each name.
        let returned = unsafe {
            call!(
                av,
                ops.insert(
                    av,
                    bytes.as_ptr().cast(),
                    names.len(),
                    peers.as_mut_ptr(),
                    0,
                    null_mut()
                )
            )
        };
        let accepted = peers.iter().filter(|&&peer| peer != FI_ADDR_NOTAVAIL).count();
        assert_eq!(
            check("fi_av_insert", returned)?,
            accepted,
            "the count that fi_av_insert returned"
        );
        Ok(peers)
    }

    /// Inserts addresses in text, as an array of pointers.
    pub fn insert_strings(&self, names: &[&CStr]) -> Result<Vec<fi_addr_t>> {
        let (av, pointers): (_, Vec<_>) =
            (self.handle.raw(), names.iter().map(|name| name.as_ptr()).collect());
        let mut peers = vec![FI_ADDR_NOTAVAIL; names.len()];
        // SAFETY: both arrays have an entry for each name.
        check("fi_av_insert", unsafe {
            call!(
                av,
                ops.insert(
                    av,
                    pointers.as_ptr().cast(),
                    names.len(),
                    peers.as_mut_ptr(),
                    0,
                    null_mut()
                )
            )
        })?;
        Ok(peers)
    }

    /// Inserts an address that completions are to call `user_id`.
    pub fn insert_with_user_id(&self, name: &[u8], mut user_id: fi_addr_t) -> Result<fi_addr_t> {
        let (av, name) = (self.handle.raw(), packed(&[name.to_vec()]));
        // SAFETY: both arrays have one entry.
        check("fi_av_insert", unsafe {
            call!(
                av,
                ops.insert(av, name.as_ptr().cast(), 1, &mut user_id, FI_AV_USER_ID, null_mut())
            )
        })?;
        Ok(user_id)
    }

    /// Has completions call `peer` by `user_id`.
    pub fn set_user_id(&self, peer: fi_addr_t, user_id: fi_addr_t) -> Result<()> {
        let av = self.handle.raw();
        // SAFETY: the vector is open, and its provider has this slot if it takes `FI_AV_USER_ID`.
        check("fi_av_set_user_id", unsafe { call!(av, ops.set_user_id(av, peer, user_id, 0)) })
            .map(drop)
    }

    /// Inserts the address of a host and port, or the one that `node` alone spells out.
    pub fn insert_service<'a>(
        &self,
        node: &CStr,
        service: impl Into<Option<&'a CStr>>,
    ) -> Result<fi_addr_t> {
        let service = service.into().map_or(null(), CStr::as_ptr);
        let (av, mut peer) = (self.handle.raw(), FI_ADDR_NOTAVAIL);
        // SAFETY: the vector is open, and each is null or a C string.
        check("fi_av_insertsvc", unsafe {
            call!(av, ops.insertsvc(av, node.as_ptr(), service, &mut peer, 0, null_mut()))
        })?;
        Ok(peer)
    }

    /// Removes one peer.
    pub fn remove(&self, mut peer: fi_addr_t) -> Result<()> {
        let av = self.handle.raw();
        // SAFETY: the vector is open, and the list has one entry.
        check("fi_av_remove", unsafe { call!(av, ops.remove(av, &mut peer, 1, 0)) }).map(drop)
    }

    /// The address that was inserted as `peer`.
    pub fn lookup(&self, peer: fi_addr_t) -> Result<Vec<u8>> {
        let (av, mut name, mut len) = (self.handle.raw(), [0; NAME_MAX], NAME_MAX);
        // SAFETY: `name` has `len` bytes.
        check("fi_av_lookup", unsafe {
            call!(av, ops.lookup(av, peer, name.as_mut_ptr().cast(), &mut len))
        })?;
        Ok(name[..len].to_vec())
    }

    /// As much of an address's text as fits in `room`, and the room that all of it needs.
    pub fn straddr(&self, name: &[u8], room: usize) -> (String, usize) {
        let (av, name) = (self.handle.raw(), packed(&[name.to_vec()]));
        let (mut text, mut len) = (vec![b'?'; room + 1], room);
        // SAFETY: `text` has more than `len` bytes.
        unsafe {
            call!(av, ops.straddr(av, name.as_ptr().cast(), text.as_mut_ptr().cast(), &mut len))
        };
        assert_eq!(text.pop(), Some(b'?'), "fi_av_straddr overran its buffer");
        let text = CStr::from_bytes_until_nul(&text).expect("fi_av_straddr left its text open");
        (text.to_string_lossy().into(), len)
    }

    /// Fails unless `fi_close` answers `FI_EBUSY`.
    #[track_caller]
    pub fn assert_busy(&self) {
        self.handle.assert_busy();
    }
}
