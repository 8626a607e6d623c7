//! Defining the `extern "C"` functions that post one operation.

use std::ffi::c_void;

use super::buffer::Memory;
use super::state::Endpoint;
use crate::boundary::{Result, refuse};

pub type In = *const c_void;
pub type Out = *mut c_void;
pub type Desc = *mut c_void;
pub type Context = *mut c_void;

/// What a slot knows of its endpoint, if possible when it is compiled.
#[derive(Clone, Copy)]
pub struct Known {
    pub memory: Memory,
    pub is_connected: bool,
}

/// The arguments of a call that may be small enough for the inline path.
///
/// # Safety
///
/// For both methods, the arguments must be valid as the call's man page says.
pub trait Post {
    /// Posts it without making a call. False if anything stands in the way, or is wrong, and
    /// then nothing has happened.
    unsafe fn try_inline(self, endpoint: &Endpoint, known: Known) -> bool;

    /// Posts it, whatever that takes.
    unsafe fn post(self, endpoint: &Endpoint) -> Result;
}

/// `None` stands for a call whose message argument is null.
impl<P: Post> Post for Option<P> {
    #[inline(always)]
    unsafe fn try_inline(self, endpoint: &Endpoint, known: Known) -> bool {
        // SAFETY: the caller vouches for it.
        self.is_some_and(
            #[inline(always)]
            |post| unsafe { post.try_inline(endpoint, known) },
        )
    }

    #[inline(always)]
    unsafe fn post(self, endpoint: &Endpoint) -> Result {
        let post = self.ok_or_else(|| refuse(libfabric_sys::FI_EINVAL, "the message is NULL"))?;
        // SAFETY: the caller vouches for it.
        unsafe { post.post(endpoint) }
    }
}

/// Defines slots whose first argument is the endpoint, and whose body posts.
macro_rules! slots {
    ($(fn $name:ident($endpoint:ident $(, $argument:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[inline(never)]
        unsafe extern "C" fn $name($endpoint: *mut fid_ep $(, $argument: $type)*) -> isize {
            // SAFETY: by the contract.
            crate::boundary::posted(#[inline(always)] || unsafe {
                let $endpoint: &Endpoint = crate::object::body($endpoint);
                $body
            })
        }
    )*};
}
pub(super) use slots;

/// Defines slots whose body only gathers the arguments into a [`Post`]. With `HOST_ONLY` they are
/// for an endpoint that ignores descriptors, and with `CONNECTED` for one of type `FI_EP_MSG`.
///
/// The general path is a function of its own with the same arguments. So the inline path saves
/// no registers for it, and reaches it by a jump.
macro_rules! inline_slots {
    ($(fn $name:ident($endpoint:ident $(, $argument:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        unsafe extern "C" fn $name<const HOST_ONLY: bool, const CONNECTED: bool>(handle: *mut fid_ep $(, $argument: $type)*) -> isize {
            super::slots::slots! {
                fn general($endpoint $(, $argument: $type)*) { Post::post($body, $endpoint) }
            }
            // SAFETY: by the contract.
            unsafe {
                let $endpoint: &Endpoint = crate::object::body(handle);
                let memory = if HOST_ONLY { Memory::Host } else { $endpoint.memory };
                let known = super::slots::Known { memory, is_connected: CONNECTED };
                crate::boundary::attempt(#[inline(always)] || Post::try_inline($body, $endpoint, known).then_some(0))
                    .unwrap_or_else(#[inline(always)] || general(handle $(, $argument)*))
            }
        }
    )*};
}
pub(super) use inline_slots;
