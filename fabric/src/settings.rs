//! The `FI_WEFT_*` settings, each declared once with its default and help.

use std::ffi::OsString;
use std::time::Duration;

use crate::{Error, Result};

const PREFIX: &str = "FI_WEFT_";

/// One setting, as users see it.
#[derive(Debug)]
pub struct Declaration {
    /// The name after `FI_WEFT_`, in lower case.
    pub name: &'static str,
    /// The default, as a user would type it.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
}

impl Declaration {
    /// The name of the environment variable.
    pub fn variable(&self) -> String {
        format!("{PREFIX}{}", self.name.to_uppercase())
    }
}

macro_rules! settings {
    ($(#[doc = $help:literal] $name:ident: $type:ty = $default:literal, $parse:ident;)*) => {
        /// The value of every setting.
        #[derive(Clone)]
        #[non_exhaustive]
        pub struct Settings {
            $(#[doc = $help] pub $name: $type,)*
        }

        /// Every setting.
        pub const DECLARATIONS: &[Declaration] = &[
            $(Declaration { name: stringify!($name), default: $default, help: $help.trim_ascii() },)*
        ];

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $parse($default).expect("defaults are valid"),)* }
            }
        }

        impl Settings {
            fn set(&mut self, name: &str, value: &str) -> Result<(), Expected> {
                match name {
                    $(stringify!($name) => self.$name = $parse(value)?,)*
                    _ => {}
                }
                Ok(())
            }
        }
    };
}

settings! {
    /// Network interface to use, by name or address. Unset, the one with the default route
    iface: Option<String> = "", text;
    /// What weft uses for peers on other hosts: tcp or efa
    net: Network = "tcp", network;
    /// What carries the EFA protocol: card, udp, or auto for the card where there is one
    efa_device: EfaDevice = "auto", efa_device;
    /// Job key that peers must prove they know. It is never sent
    auth_key: Option<String> = "", text;
    /// How long a silent host or a cut link is tolerated
    timeout: Duration = "30s", duration;
    /// Memory per endpoint for messages that arrive before their receive. 0 means no limit
unexpected_limit: usize = "64MiB", limit;
/// How far that memory may grow while a receive waits for a message that is queued behind the others. Beyond it the receive fails. 0 means no limit
unexpected_hard_limit: usize = "1GiB", limit;
    /// Print each endpoint's counters to standard error when it closes
    stats: bool = "no", switch;
    /// Copy large messages straight between processes, where the kernel allows it
    cross_copy: bool = "yes", switch;
    /// Least size that is copied that way, if it does not go in one frame. Unset, each sender finds it by timing, between 6KiB and 64KiB
    cross_copy_from: Option<usize> = "", optional_size;
    /// Memory per endpoint by which its outgoing shared-memory rings may grow while they are busy
    shm_budget: usize = "4MiB", size;
    /// Share memory with processes of other users too
    any_user: bool = "no", switch;
    /// Map registered CUDA memory with gdrcopy, where it is installed
    gdrcopy: bool = "yes", switch;
    /// Largest copy to the GPU that gdrcopy makes
    gdrcopy_write_limit: usize = "64KiB", size;
    /// Largest copy from the GPU that gdrcopy makes
    gdrcopy_read_limit: usize = "3KiB", size;
    /// Ask programs that can to register their GPU buffers (FI_MR_HMEM). Unset, yes, except for Open MPI with PyTorch's expandable segments
    gpu_registration: Option<bool> = "", optional_switch;
    /// Events per GPU, which bounds the batches of copies in flight
    gpu_events: usize = "64", size;
    /// Set up GPU streams and events when an endpoint opens, not on first use
    gpu_early_setup: bool = "no", switch;
    /// Pinned host memory per endpoint for staging GPU buffers
    gpu_staging: usize = "8MiB", size;
    /// Peers' GPU memory that an endpoint keeps mapped
    gpu_ipc_cache: usize = "16GiB", size;
}

/// The transport for peers on other hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// TCP.
    Tcp,
    /// The EFA RDM protocol, on a card or over UDP.
    Efa,
}

/// What carries the EFA protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EfaDevice {
    /// A card if there is one that works, and otherwise UDP.
    Auto,
    /// A card.
    Card,
    /// UDP.
    Udp,
}

impl Settings {
    /// Reads the environment.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(std::env::vars_os())
    }

    fn from_variables(variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Self> {
        let mut settings = Self::default();
        for (variable, value) in variables {
            let (variable, value) = (variable.to_string_lossy(), value.to_string_lossy());
            let Some(name) = variable.strip_prefix(PREFIX) else { continue };
            if !value.trim().is_empty() {
                settings.set(&name.to_lowercase(), value.trim()).map_err(|expected| {
                    Error::Setting(format!("{variable} is \"{value}\", but must be {expected}"))
                })?;
            }
        }
        Ok(settings)
    }

    /// The `FI_WEFT_*` variables in the environment that are no setting, and so probably typos.
    pub fn unknown_variables() -> Vec<String> {
        std::env::vars_os()
            .map(|(variable, _)| variable.to_string_lossy().into_owned())
            .filter(|variable| variable.starts_with(PREFIX))
            .filter(|variable| DECLARATIONS.iter().all(|known| known.variable() != *variable))
            .collect()
    }

    /// The part that concerns GPU memory.
    pub fn hmem(&self) -> weft_hmem::Config {
        weft_hmem::Config {
            gdrcopy: self.gdrcopy,
            gdrcopy_to_device_limit: self.gdrcopy_write_limit,
            gdrcopy_from_device_limit: self.gdrcopy_read_limit,
            event_pool: self.gpu_events,
            early_setup: self.gpu_early_setup,
            ipc_cache_limit: self.gpu_ipc_cache,
        }
    }
}

/// What a value should have looked like.
type Expected = &'static str;

fn text(value: &str) -> Result<Option<String>, Expected> {
    Ok((!value.is_empty()).then(|| value.to_owned()))
}

fn network(value: &str) -> Result<Network, Expected> {
    match value.to_lowercase().as_str() {
        "tcp" => Ok(Network::Tcp),
        "efa" => Ok(Network::Efa),
        _ => Err("tcp or efa"),
    }
}

fn efa_device(value: &str) -> Result<EfaDevice, Expected> {
    match value.to_lowercase().as_str() {
        "auto" => Ok(EfaDevice::Auto),
        "card" => Ok(EfaDevice::Card),
        "udp" => Ok(EfaDevice::Udp),
        _ => Err("auto, card or udp"),
    }
}

fn switch(value: &str) -> Result<bool, Expected> {
    match value.to_lowercase().as_str() {
        "1" | "y" | "yes" | "on" | "t" | "true" | "enable" | "enabled" => Ok(true),
        "0" | "n" | "no" | "off" | "f" | "false" | "disable" | "disabled" => Ok(false),
        _ => Err("yes or no"),
    }
}

fn optional_switch(value: &str) -> Result<Option<bool>, Expected> {
    (!value.is_empty()).then(|| switch(value)).transpose()
}

/// Reads a size. The error says what one looks like.
pub fn size(value: &str) -> Result<usize, Expected> {
    let bytes = parse_size::Config::new().with_binary().parse_size(value).ok();
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or("a size such as 4096, 64k or 64MiB")
}

fn limit(value: &str) -> Result<usize, Expected> {
    size(value).map(|bytes| if bytes == 0 { usize::MAX } else { bytes })
}

fn optional_size(value: &str) -> Result<Option<usize>, Expected> {
    (!value.is_empty()).then(|| size(value)).transpose()
}

fn duration(value: &str) -> Result<Duration, Expected> {
    let (number, unit) = value.split_at(value.find(char::is_alphabetic).unwrap_or(value.len()));
    let scale = match unit.to_lowercase().as_str() {
        "ms" => 1e-3,
        "" | "s" | "sec" => 1.0,
        "m" | "min" => 60.0,
        _ => f64::NAN,
    };
    let seconds = number.trim().parse().map_or(f64::NAN, |number: f64| number * scale);
    let sensible = (0.001..=86_400.0).contains(&seconds);
    sensible.then(|| Duration::from_secs_f64(seconds)).ok_or("a time such as 30s, up to a day")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variable: &str, value: &str) -> Result<Settings> {
        Settings::from_variables([(variable.into(), value.into())].into_iter())
    }

    #[test]
    fn sizes_take_the_usual_spellings() {
        for value in ["65536", "64k", "64K", "64KB", "64KiB", " 64 kib\r"] {
            assert_eq!(with("FI_WEFT_UNEXPECTED_LIMIT", value).unwrap().unexpected_limit, 65536);
        }
    }

    #[test]
    fn switches_take_the_usual_spellings() {
        for (yes, no) in [("1", "0"), ("Yes", "NO"), ("on", "off"), ("TRUE", "false"), ("y", "n")] {
            assert!(with("FI_WEFT_STATS", yes).unwrap().stats);
            assert!(!with("FI_WEFT_CROSS_COPY", no).unwrap().cross_copy);
        }
    }

    #[test]
    fn times_are_seconds_unless_they_say_otherwise() {
        for (value, millis) in [("2", 2000), ("1.5s", 1500), ("250 ms", 250), ("1min", 60_000)] {
            assert_eq!(with("FI_WEFT_TIMEOUT", value).unwrap().timeout.as_millis(), millis);
        }
    }

    #[test]
    fn a_mistyped_value_is_named() {
        for (variable, value) in [
            ("FI_WEFT_UNEXPECTED_LIMIT", "64q"),
            ("FI_WEFT_STATS", "maybe"),
            ("FI_WEFT_TIMEOUT", "-1"),
            ("FI_WEFT_NET", "udp"),
        ] {
            let message = with(variable, value).err().unwrap().to_string();
            assert!(message.contains(variable) && message.contains(value), "{message}");
        }
    }
}
