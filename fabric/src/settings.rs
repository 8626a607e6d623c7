//! The `FI_WEFT_*` settings, each declared once with its default and help.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{Error, Result};

const PREFIX: &str = "FI_WEFT_";
/// A variable of libfabric's own, which each provider must obey.
const DISABLE_P2P: &str = "FI_HMEM_DISABLE_P2P";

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
            /// Whether other processes and network cards may reach GPU memory directly.
            pub peer_to_peer: bool,
        }

        /// Every setting.
        pub const DECLARATIONS: &[Declaration] = &[
            $(Declaration { name: stringify!($name), default: $default, help: $help.trim_ascii() },)*
        ];

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $parse($default).expect("defaults are valid"),)* peer_to_peer: true }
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
    /// The network interfaces to use, as a list of names, patterns, addresses and subnets. A ^ excludes all that follow it. If unset, the one with the default route
    iface: Option<String> = "", text;
    /// A range such as 50000-50100, from which each endpoint takes one port for both TCP and UDP. If unset, any free port
    ports: Option<RangeInclusive<u16>> = "", ports;
    /// Encrypt network traffic with TLS 1.3, and refuse peers that do not. The EFA protocol cannot encrypt, so it then fails to open
    encrypt: bool = "no", switch;
    /// Extra TCP connections on each interface, for a peer with bulk traffic. If unset, 4 to another host and 1 within this host, but at least one for each thread
    tcp_lanes: Option<usize> = "", optional_count;
    /// Threads for each endpoint that move bulk TCP traffic. They start with the first such traffic. If unset, none, except that NCCL's plugin gets up to 4 on 8 cores or more
    tcp_threads: Option<usize> = "", optional_count;
    /// The network that the provider weft uses for peers on other hosts: tcp or efa
    net: Network = "tcp", network;
    /// What carries the EFA protocol: card, udp, or auto for the card where there is one
    efa_device: EfaDevice = "auto", efa_device;
    /// The EFA cards to choose from, as a list of names. If unset, all. An endpoint takes the one nearest its GPU or core
    efa_card: Option<String> = "", text;
    /// A job key that peers must prove they know. It is never sent
    auth_key: Option<String> = "", text;
    /// How long a host may be silent, or a link cut, before operations fail
    timeout: Duration = "30s", duration;
    /// With automatic or background progress, how soon after the program's last poll Weft's thread takes over. If unset, 60us, but 500us for Python and for Rust's shared endpoints
    takeover: Option<Duration> = "", short_duration;
    /// Memory per endpoint for messages that arrive before their receive. 0 means no limit
    unexpected_limit: usize = "64MiB", limit;
    /// How far the memory for such messages may grow while a receive waits for one that is queued behind them. Beyond this the receive fails. 0 means no limit
    unexpected_hard_limit: usize = "1GiB", limit;
    /// Print a line to standard error when the first endpoint opens, and each endpoint's counters when it closes
    stats: bool = "no", switch;
    /// The provider of libfabric that Weft replaces: tcp, shm or efa. `weft run --as` sets it
    alias: Option<Alias> = "", alias;
    /// Copy large messages straight between processes, where the kernel allows it
    cross_copy: bool = "yes", switch;
    /// The smallest message that is copied straight between processes, unless it fits one frame. If unset, each sender finds a size between 6KiB and 64KiB by timing
    cross_copy_from: Option<usize> = "", optional_size;
    /// How much an endpoint's outgoing shared-memory rings may grow in all, while they are busy
    shm_budget: usize = "4MiB", size;
    /// A folder on this host through which processes in different network namespaces, such as containers, find each other to share memory. Named address vectors are kept there too, in place of `/dev/shm`
    shm_dir: Option<String> = "", text;
    /// Share memory with processes of other users too
    any_user: bool = "no", switch;
    /// Map registered CUDA memory with gdrcopy, where it is installed
    gdrcopy: bool = "yes", switch;
    /// Largest copy to the GPU that gdrcopy makes
    gdrcopy_write_limit: usize = "64KiB", size;
    /// Largest copy from the GPU that gdrcopy makes
    gdrcopy_read_limit: usize = "3KiB", size;
    /// Ask programs to register their GPU buffers (FI_MR_HMEM), if they offer to. If unset, yes, except for Open MPI with PyTorch's expandable segments
    gpu_registration: Option<bool> = "", optional_switch;
    /// Make batches of GPU copies with Weft's own CUDA kernel
    gpu_kernel: bool = "yes", switch;
    /// The number of events for each GPU, which limits the batches of copies in flight
    gpu_events: usize = "64", size;
    /// Set up GPU streams and events when an endpoint opens, not on first use
    gpu_early_setup: bool = "no", switch;
    /// Pinned host memory per endpoint for staging GPU buffers
    gpu_staging: usize = "8MiB", size;
    /// How much of its peers' GPU memory an endpoint keeps mapped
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

/// One of libfabric's providers, whose name Weft can answer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is the provider of that name")]
pub enum Alias {
    Tcp,
    Shm,
    Efa,
}

impl Alias {
    /// Every alias.
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Shm, Self::Efa];

    /// The provider's name.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Shm => "shm",
            Self::Efa => "efa",
        }
    }

    /// Reads this setting alone. A mistake in another must not leave the job to libfabric's provider.
    pub fn from_env() -> Option<Self> {
        let variables = environment();
        let variable = *classify(&variables).0.get("alias")?;
        alias(unquoted(variables[variable].trim())).ok()?
    }
}

/// A variable that starts like a setting, but is not spelled like one. It displays as a warning.
#[derive(Debug, PartialEq, Eq)]
pub enum Misnamed {
    /// It is a setting's name in another case, and counts as that setting.
    WrongCase(String),
    /// The same, but another spelling is set too, and counts instead.
    Overridden(String),
    /// It is no setting in any case.
    Unknown(String),
}

impl fmt::Display for Misnamed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::WrongCase(variable) | Self::Overridden(variable) | Self::Unknown(variable)) =
            self;
        let upper = variable.to_ascii_uppercase();
        match self {
            Self::WrongCase(_) => {
                write!(f, "{variable} is taken as {upper}; write it in upper case")
            }
            Self::Overridden(_) => write!(f, "{variable} is ignored, because {upper} is set too"),
            Self::Unknown(_) => {
                let distance = |known: &String| strsim::osa_distance(known, &upper);
                let nearest = DECLARATIONS.iter().map(Declaration::variable).min_by_key(distance);
                match nearest.filter(|nearest| distance(nearest) <= 2) {
                    Some(nearest) => {
                        write!(f, "{variable} is not a setting; did you mean {nearest}?")
                    }
                    None => write!(f, "{variable} is not a setting; `fi_info -g weft` lists them"),
                }
            }
        }
    }
}

/// Sorted, so that a name in upper case comes before its other spellings.
type Variables = BTreeMap<String, String>;

fn environment() -> Variables {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(variable, value)| (text(variable), text(value))).collect()
}

/// Divides the `FI_WEFT_*` variables into the one that counts for each setting, by the setting's
/// name, and those that are misnamed.
fn classify(variables: &Variables) -> (BTreeMap<&'static str, &String>, Vec<Misnamed>) {
    let (mut given, mut misnamed) = (BTreeMap::new(), Vec::new());
    for (variable, value) in variables {
        let upper = variable.to_ascii_uppercase();
        let Some(name) = upper.strip_prefix(PREFIX) else { continue };
        match DECLARATIONS.iter().find(|known| known.name.eq_ignore_ascii_case(name)) {
            None => misnamed.push(Misnamed::Unknown(variable.clone())),
            Some(_) if value.trim().is_empty() => {}
            Some(known) if given.contains_key(known.name) => {
                misnamed.push(Misnamed::Overridden(variable.clone()));
            }
            Some(known) => {
                given.insert(known.name, variable);
                if *variable != upper {
                    misnamed.push(Misnamed::WrongCase(variable.clone()));
                }
            }
        }
    }
    (given, misnamed)
}

/// Files of variables, such as Docker's, pass on the quotes that a shell would take off.
fn unquoted(value: &str) -> &str {
    let within = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    within('"').or_else(|| within('\'')).map_or(value, str::trim)
}

impl Settings {
    /// Reads the environment. The error names every value that cannot be used.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(&environment())
    }

    fn from_variables(variables: &Variables) -> Result<Self> {
        let (mut settings, mut mistakes) = (Self::default(), Vec::new());
        for (name, variable) in classify(variables).0 {
            let typed = variables[variable].trim();
            // Every character of a key counts.
            let value = if name == "auth_key" { typed } else { unquoted(typed) };
            if !value.is_empty()
                && let Err(expected) = settings.set(name, value)
            {
                mistakes.push(format!("{variable} is \"{value}\", but must be {expected}"));
            }
        }
        if !mistakes.is_empty() {
            return Err(Error::Setting(mistakes.join("; ")));
        }
        // libfabric itself warns of a value that is no switch, and takes it for no.
        let disabled = variables.get(DISABLE_P2P).map(|value| switch(unquoted(value.trim())));
        Ok(Self { peer_to_peer: disabled != Some(Ok(true)), ..settings })
    }

    /// The variables in the environment that are worth a warning.
    pub fn misnamed_variables() -> Vec<Misnamed> {
        classify(&environment()).1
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

fn ports(value: &str) -> Result<Option<RangeInclusive<u16>>, Expected> {
    if value.is_empty() {
        return Ok(None);
    }
    let (first, last) = value.split_once(['-', ':']).unwrap_or((value, value));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(Some(first..=last)),
        _ => Err("a range of ports such as 50000-50100"),
    }
}

fn count(value: &str) -> Result<usize, Expected> {
    value.parse().ok().filter(|&count| count <= 32).ok_or("a number from 0 to 32")
}

fn optional_count(value: &str) -> Result<Option<usize>, Expected> {
    (!value.is_empty()).then(|| count(value)).transpose()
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

fn alias(value: &str) -> Result<Option<Alias>, Expected> {
    let known = Alias::ALL.into_iter().find(|alias| alias.name().eq_ignore_ascii_case(value));
    if known.is_some() || value.is_empty() { Ok(known) } else { Err("tcp, shm or efa") }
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
    match value.to_lowercase().as_str() {
        "none" | "unlimited" | "inf" => Ok(usize::MAX),
        _ => size(value).map(|bytes| if bytes == 0 { usize::MAX } else { bytes }),
    }
}

fn optional_size(value: &str) -> Result<Option<usize>, Expected> {
    (!value.is_empty()).then(|| size(value)).transpose()
}

fn time_within(range: RangeInclusive<Duration>, value: &str) -> Option<Duration> {
    let value = value.to_lowercase();
    let (number, units) = value.split_at(value.find(char::is_alphabetic).unwrap_or(value.len()));
    // Printing the number again completes one such as ".5".
    let time = number.trim().parse::<f64>().ok().and_then(|number| {
        let units = if units.is_empty() { "s" } else { units };
        humantime::parse_duration(&format!("{number}{units}")).ok()
    });
    time.filter(|time| range.contains(time))
}

fn duration(value: &str) -> Result<Duration, Expected> {
    time_within(Duration::from_millis(1)..=Duration::from_secs(86_400), value)
        .ok_or("a time such as 30s or 1h, from 1ms to a day")
}

fn short_duration(value: &str) -> Result<Option<Duration>, Expected> {
    let time = time_within(Duration::from_micros(20)..=Duration::from_millis(100), value);
    (!value.is_empty()).then(|| time.ok_or("a time such as 500us, from 20us to 100ms")).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(variable: &str, value: &str) -> Result<Settings> {
        Settings::from_variables(&[(variable.into(), value.into())].into())
    }

    fn timeout_and_warnings(variables: &[(&str, &str)]) -> (u64, Vec<String>) {
        let variables =
            variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let warnings = classify(&variables).1.iter().map(Misnamed::to_string).collect();
        (Settings::from_variables(&variables).unwrap().timeout.as_secs(), warnings)
    }

    #[test]
    fn a_name_in_the_wrong_case_counts_and_draws_one_warning() {
        for name in ["FI_WEFT_timeout", "fi_weft_timeout"] {
            let warning = format!("{name} is taken as FI_WEFT_TIMEOUT; write it in upper case");
            assert_eq!(timeout_and_warnings(&[(name, "5")]), (5, vec![warning]));
            let warning = format!("{name} is ignored, because FI_WEFT_TIMEOUT is set too");
            let both = [(name, "soon"), ("FI_WEFT_TIMEOUT", "6")];
            assert_eq!(timeout_and_warnings(&both), (6, vec![warning]));
        }
    }

    #[test]
    fn a_mistyped_name_is_told_the_nearest() {
        let warning = "FI_WEFT_TIMOUT is not a setting; did you mean FI_WEFT_TIMEOUT?";
        assert_eq!(timeout_and_warnings(&[("FI_WEFT_TIMOUT", "5")]), (30, vec![warning.into()]));
    }

    #[test]
    fn quotes_are_taken_off_all_but_the_key() {
        assert_eq!(with("FI_WEFT_NET", "\"EFA\"").unwrap().net, Network::Efa);
        assert_eq!(with("FI_WEFT_NET", "''").unwrap().net, Network::Tcp);
        assert_eq!(with("FI_WEFT_AUTH_KEY", "'Key'").unwrap().auth_key.unwrap(), "'Key'");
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
        for (value, millis) in [
            ("2", 2000),
            ("1.5s", 1500),
            (".5S", 500),
            ("+5.", 5000),
            ("0.001", 1),
            ("0.5ms 500us", 1),
            ("250 MS", 250),
            ("30 Seconds", 30_000),
            ("1min", 60_000),
            ("2M", 120_000),
            ("1m30s", 90_000),
            ("1h", 3_600_000),
            ("1.5 Hours", 5_400_000),
            ("1d", 86_400_000),
        ] {
            assert_eq!(with("FI_WEFT_TIMEOUT", value).unwrap().timeout.as_millis(), millis);
        }
    }

    #[test]
    fn the_takeover_is_a_short_time() {
        assert_eq!(Settings::default().takeover, None);
        for value in ["500us", "500 µs", "500usec", "0.5ms"] {
            let takeover = with("FI_WEFT_TAKEOVER", value).unwrap().takeover;
            assert_eq!(takeover, Some(Duration::from_micros(500)), "{value}");
        }
    }

    #[test]
    fn a_mistyped_value_is_named() {
        for (variable, value) in [
            ("FI_WEFT_TAKEOVER", "500"),
            ("FI_WEFT_TAKEOVER", "0us"),
            ("FI_WEFT_UNEXPECTED_LIMIT", "64q"),
            ("FI_WEFT_STATS", "maybe"),
            ("FI_WEFT_TIMEOUT", "-1"),
            ("FI_WEFT_TIMEOUT", "1,5s"),
            ("FI_WEFT_TIMEOUT", "2d"),
            ("FI_WEFT_TIMEOUT", "nan"),
            ("FI_WEFT_NET", "udp"),
            ("FI_WEFT_PORTS", "9-8"),
            ("FI_WEFT_PORTS", "0-8"),
            ("FI_WEFT_PORTS", "60000-70000"),
            ("FI_WEFT_TCP_THREADS", "33"),
        ] {
            let message = with(variable, value).err().unwrap().to_string();
            assert!(message.contains(variable) && message.contains(value), "{message}");
        }
    }
}
