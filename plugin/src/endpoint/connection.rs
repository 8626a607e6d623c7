//! `fi_ops_cm`: an endpoint's name, and its connection.

use std::ffi::{c_int, c_void};

use libfabric_sys::*;

use super::state::{Endpoint, Role};
use crate::boundary::{
    Result, array, forbid_flags, put_bytes, refuse, require, status, unsupported,
};
use crate::listener::require_fit;
use crate::object::body;

pub static OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: Some(setname),
    getname: Some(getname),
    getpeer: Some(getpeer),
    connect: Some(connect),
    listen: unsupported!(fi_listen: A),
    accept: Some(accept),
    reject: unsupported!(fi_reject: A B C D),
    shutdown: Some(shutdown),
    join: unsupported!(fi_join: A B C D E),
};

/// # Safety
///
/// `handle` must be an open endpoint.
unsafe fn connected<'a>(handle: *mut fid_ep) -> Result<&'a Endpoint> {
    // SAFETY: the caller vouches for it.
    let endpoint = unsafe { body::<Endpoint, _>(handle) }.original();
    require(matches!(endpoint.role, Role::Connected), FI_ENOSYS, "this call needs FI_EP_MSG")?;
    Ok(endpoint)
}

unsafe extern "C" fn setname(endpoint: fid_t, name: *mut c_void, len: usize) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let (endpoint, name): (&Endpoint, _) =
            unsafe { (body(endpoint), array(name.cast(), len)?) };
        let mut setup = endpoint.owner().setup()?;
        require(
            setup.accepted_at.is_none(),
            FI_EOPBADSTATE,
            "an accepting endpoint has its listener's name",
        )?;
        setup.naming()?.set_name(name, endpoint.parent.core.settings())
    })
}

unsafe extern "C" fn getname(endpoint: fid_t, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let endpoint: &Endpoint = body(endpoint);
        let mut setup = endpoint.owner().setup()?;
        match setup.accepted_at {
            Some(address) => put_bytes(&endpoint.format().encode(&address), out, len),
            None => setup.naming()?.get_name(endpoint.parent.core.settings(), out, len),
        }
    })
}

unsafe extern "C" fn getpeer(endpoint: *mut fid_ep, out: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: by the contract.
    status(|| unsafe {
        let endpoint = connected(endpoint)?;
        let peer = endpoint
            .setup()?
            .peer
            .ok_or_else(|| refuse(FI_ENOTCONN, "the endpoint has no peer"))?;
        put_bytes(&endpoint.format().encode(&peer), out, len)
    })
}

unsafe extern "C" fn connect(
    endpoint: *mut fid_ep,
    name: *const c_void,
    data: *const c_void,
    len: usize,
) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let (endpoint, listener, data) = unsafe {
            let endpoint = connected(endpoint)?;
            let format = endpoint.format();
            (endpoint, format.decode(format.bytes_at(name)?)?, array(data.cast(), len)?)
        };
        require_fit(data)?;
        endpoint.enable()?;
        let mut setup = endpoint.setup()?;
        require(setup.accepted_at.is_none(), FI_EOPBADSTATE, "the endpoint was opened to accept")?;
        let own = setup.naming()?.address(endpoint.parent.core.settings())?;
        endpoint.enabled()?.connect(&own, listener, data)?;
        setup.peer = Some(listener);
        Ok(())
    })
}

unsafe extern "C" fn accept(endpoint: *mut fid_ep, data: *const c_void, len: usize) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let (endpoint, data) = unsafe { (connected(endpoint)?, array(data.cast(), len)?) };
        require_fit(data)?;
        endpoint.enable()?;
        let mut setup = endpoint.setup()?;
        let own = setup.naming()?.address(endpoint.parent.core.settings())?;
        let no_request =
            || refuse(FI_EOPBADSTATE, "fi_accept needs an endpoint that was opened for a request");
        let claim = setup.claim.take().ok_or_else(no_request)?;
        claim.accept(endpoint.enabled()?, &own, data)?;
        setup.peer = Some(claim.client);
        Ok(())
    })
}

unsafe extern "C" fn shutdown(endpoint: *mut fid_ep, flags: u64) -> c_int {
    status(|| {
        // SAFETY: by the contract.
        let endpoint = unsafe { connected(endpoint) }?;
        forbid_flags(flags, FI_EBADFLAGS, "fi_shutdown", &[])?;
        require(endpoint.setup()?.peer.is_some(), FI_ENOTCONN, "the endpoint has no peer")?;
        Ok(endpoint.parent.core.shut_down(endpoint.enabled()?)?)
    })
}
