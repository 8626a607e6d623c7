//! Declarations of libfabric's C ABI, 1.17 to 2.6, for providers and their clients.
//!
//! Everything has its C name and its 2.6 layout, and means what libfabric's man pages say. There is
//! one module per header, and one for the objects that several headers share. All are re-exported
//! here. Nothing is linked.
//!
//! | In C | Here |
//! |---|---|
//! | flags | `u64` |
//! | `mr_mode` bits, errors, commands, options | `c_int` |
//! | a named enum | a `u32` alias and its constants |
//! | a function slot | `Option<unsafe extern "C" fn(..)>` |
//! | a field called `type` | `type_` |
//! | a union | its widest member |
//!
//! Every struct is `Copy`, and its `Default` is all zeroes. libfabric only ever appends fields, so
//! a struct that an older library or program allocated may be shorter than the one declared here:
//! reach the fields marked "Since" through raw pointers, after checking the version.

#![allow(non_camel_case_types, non_snake_case)]

#[macro_use]
mod declare;
#[cfg(test)]
mod layout;

mod atomic;
mod cm;
mod collective;
mod domain;
mod endpoint;
mod eq;
mod errno;
mod fabric;
mod log;
mod objects;
mod prov;
mod rma;
mod tagged;
mod trigger;

pub use libc::iovec;

pub use self::{
    atomic::*, cm::*, collective::*, domain::*, endpoint::*, eq::*, errno::*, fabric::*, log::*,
    objects::*, prov::*, rma::*, tagged::*, trigger::*,
};
