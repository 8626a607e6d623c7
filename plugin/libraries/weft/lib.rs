//! `libweft_fi.so`: all of Weft, behind libfabric's one entry point.

#[global_allocator]
static ALLOCATOR: weft_plugin::Allocator = weft_plugin::Allocator;

/// libfabric's entry point.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut libfabric_sys::fi_provider {
    weft_plugin::load()
}
