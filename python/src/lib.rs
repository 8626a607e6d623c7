//! `weft._native`: translates between Python and the `weft` crate. `python/weft` is the package around it.
//!
//! No thread of Weft's ever takes the GIL. A Python object that is let go of without it waits in
//! PyO3's pool for the next call, and asyncio is woken through a pipe. So no thread can deadlock on
//! the GIL, or run into an interpreter that is exiting.
#![deny(unsafe_code)]

mod address;
mod blocks;
mod deadline;
mod dlpack;
mod doorbell;
mod endpoint;
mod errors;
mod export;
mod listener;
mod loan;
mod message;
mod region;
mod request;
mod word;
mod work;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<address::Address>()?;
    module.add_class::<doorbell::Doorbell>()?;
    module.add_class::<blocks::Blocks>()?;
    module.add_class::<endpoint::Endpoint>()?;
    module.add_class::<listener::Listener>()?;
    module.add_class::<loan::Loan>()?;
    module.add_class::<message::Message>()?;
    module.add_class::<region::Region>()?;
    module.add_class::<request::Request>()
}
