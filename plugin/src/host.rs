//! The libfabric that loaded us: its log and its list of settings.
//!
//! Its functions are looked up rather than linked, so that one binary serves every version.

use std::ffi::{CStr, CString, c_void};
use std::sync::OnceLock;

use libfabric_sys::*;
use log::{Level, Log, Metadata, Record};
use weft_fabric::settings::DECLARATIONS;

struct Host {
    provider: usize,
    log: fi_log,
    log_enabled: fi_log_enabled,
}

/// For a program that has Weft built in, and no libfabric to log through.
struct StandardError;

/// # Safety
///
/// `F` must be the type of the function `name`.
unsafe fn function<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: `RTLD_NOLOAD` loads nothing, and the caller vouches for the type.
    unsafe {
        // It may have been loaded with `RTLD_LOCAL`, or else be part of the program.
        let library = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let address: *mut c_void = libc::dlsym(library, name.as_ptr());
        if !library.is_null() {
            libc::dlclose(library);
        }
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// Declares the settings, and sends the log to libfabric.
pub fn introduce(provider: *mut fi_provider) {
    static HOST: OnceLock<Host> = OnceLock::new();
    // SAFETY: the types are those of libfabric's headers, and each format matches its arguments.
    unsafe {
        if let Some(define) = function::<fi_param_define>(c"fi_param_define") {
            for setting in DECLARATIONS {
                let default = if setting.default.is_empty() { "unset" } else { setting.default };
                let help = c_string(format!("{} (default: {default})", setting.help));
                let name = c_string(setting.name.into());
                define(provider, name.as_ptr(), FI_PARAM_STRING, c"%s".as_ptr(), help.as_ptr());
            }
        }
        if let (Some(log), Some(log_enabled)) = (function(c"fi_log"), function(c"fi_log_enabled")) {
            let provider = provider.expose_provenance();
            install(HOST.get_or_init(|| Host { provider, log, log_enabled }), Level::Debug);
        }
    }
}

/// Honours `FI_LOG_LEVEL` without libfabric.
pub fn log_to_standard_error() {
    if let Ok(level) = std::env::var("FI_LOG_LEVEL") {
        let level = level.parse().ok().filter(|&level| level != Level::Trace);
        install(&StandardError, level.unwrap_or(Level::Warn));
    }
}

fn install(logger: &'static dyn Log, level: Level) {
    if log::set_logger(logger).is_ok() {
        log::set_max_level(level.to_level_filter());
    }
}

fn c_string(text: String) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

fn fi_level(level: Level) -> fi_log_level {
    match level {
        Level::Error | Level::Warn => FI_LOG_WARN,
        Level::Info => FI_LOG_INFO,
        Level::Debug | Level::Trace => FI_LOG_DEBUG,
    }
}

impl Log for Host {
    fn enabled(&self, metadata: &Metadata) -> bool {
        let provider = std::ptr::with_exposed_provenance(self.provider);
        // SAFETY: the provider is static, and libfabric outlives its providers' objects.
        unsafe { (self.log_enabled)(provider, fi_level(metadata.level()), FI_LOG_CORE) != 0 }
    }

    fn log(&self, record: &Record) {
        if self.enabled(record.metadata()) {
            let provider = std::ptr::with_exposed_provenance(self.provider);
            let (place, text) =
                (c_string(record.target().into()), c_string(record.args().to_string()));
            let (level, line) = (fi_level(record.level()), record.line().unwrap_or(0) as i32);
            // SAFETY: as above, and the format matches its argument.
            unsafe {
                (self.log)(
                    provider,
                    level,
                    FI_LOG_CORE,
                    place.as_ptr(),
                    line,
                    c"%s\n".as_ptr(),
                    text.as_ptr(),
                )
            };
        }
    }

    fn flush(&self) {}
}

impl Log for StandardError {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        eprintln!("weft:{}: {}", std::process::id(), record.args());
    }

    fn flush(&self) {}
}
