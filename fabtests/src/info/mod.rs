//! `weft info`: what works on this machine, why the rest does not, and what to do about it.

mod paths;
pub mod probe;

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};

use weft::Provider;
use weft_fabric::Access;
use weft_fabric::settings::{EfaDevice, Network, Settings};

use crate::text::format_size;
use crate::{Result, launch};

/// The lines so far.
#[derive(Default)]
struct Report {
    text: String,
    is_broken: bool,
}

impl Report {
    fn line(&mut self, topic: &str, mark: &str, detail: impl Display) {
        self.text += &format!("{topic:<20}{mark:<8}{detail}\n");
    }

    fn works(&mut self, topic: &str, detail: impl Display) {
        self.line(topic, "ok", detail);
    }

    /// Something that Weft does without.
    fn lacks(&mut self, topic: &str, reason: impl Display, remedy: &str) {
        self.line(topic, "no", reason);
        self.line("", "", format_args!("-> {remedy}"));
    }

    fn fails(&mut self, topic: &str, reason: impl Display, remedy: &str) {
        self.line(topic, "FAILED", reason);
        self.line("", "", format_args!("-> {remedy}"));
        self.is_broken = true;
    }
}

/// Prints the report. Returns whether nothing is broken; what is merely absent does not count.
pub fn run() -> Result<bool> {
    let mut report = Report::default();
    report.text += &format!("Weft {}\n\n", env!("CARGO_PKG_VERSION"));
    if let Some(settings) = settings(&mut report) {
        libfabric(&mut report);
        let cross_copy = providers(&mut report, &settings);
        let card_reads = efa_card(&mut report, &settings);
        gpus(&mut report);
        report.text += &paths::describe(&settings, cross_copy, card_reads);
    }
    match io::stdout().write_all(report.text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(!report.is_broken),
    }
}

/// Checks the settings and the interface. `None` if no endpoint can open.
fn settings(report: &mut Report) -> Option<Settings> {
    for misnamed in Settings::misnamed_variables() {
        report.fails("settings", misnamed, "correct its name, or unset it");
    }
    let checked = Settings::from_env().and_then(|settings| {
        Ok((
            weft_prov_util::interface::local_ip(settings.iface.as_deref(), |_| true)?,
            weft_prov_util::interface::interfaces()?,
            settings,
        ))
    });
    let (chosen, all, settings) =
        checked.map_err(|error| report.fails("settings", error, "correct it, or unset it")).ok()?;

    let name = |interface: &weft_prov_util::interface::Interface| {
        format!("{} ({})", interface.name, interface.ip)
    };
    if chosen.ip.is_loopback() {
        let reason = format_args!("{} reaches only this host", name(&chosen));
        report.lacks("interface", reason, "for other hosts, name another in FI_WEFT_IFACE");
    } else {
        report.works("interface", name(&chosen));
    }
    let rails =
        weft_prov_util::interface::rails(settings.iface.as_deref(), chosen.ip).unwrap_or_default();
    if let [_, further @ ..] = &rails[..]
        && !further.is_empty()
    {
        report.works("lanes also on", further.iter().map(name).collect::<Vec<_>>().join(", "));
    }
    let others: Vec<_> = all.iter().filter(|&other| !rails.contains(other)).map(name).collect();
    if !others.is_empty() {
        report.line("other interfaces", "", others.join(", "));
    }
    Some(settings)
}

fn libfabric(report: &mut Report) {
    let found = match probe::libfabric(None) {
        Ok(found) => found,
        Err(reason) => {
            let remedy = "MPI needs it (Debian: libfabric1), or its folder in LD_LIBRARY_PATH; \
                          Rust programs, `weft test` and `weft bench` do not";
            return report.lacks("libfabric", reason, remedy);
        }
    };
    report.works("libfabric", format_args!("{}, from {}", found.version, found.file));
    if let Some(plugin) = found.plugin {
        return report.works("plugin", format_args!("FI_PROVIDER=weft loads {plugin}"));
    }
    let path = match launch::provider_path() {
        Ok(path) => path,
        Err(remedy) => {
            return report.lacks("plugin", "libfabric does not offer weft", &remedy.to_string());
        }
    };
    if let Ok(probe::Libfabric { plugin: Some(plugin), .. }) = probe::libfabric(Some(&path)) {
        report.works("plugin", format_args!("`weft run` loads {plugin}"));
        let hint = format_args!("without `weft run`, set FI_PROVIDER_PATH={}", path.display());
        report.line("", "", hint);
    } else {
        let reason = format_args!("libfabric takes no weft from {}", path.display());
        let remedy = "it needs libfabric 1.17 or later; `FI_LOG_LEVEL=info weft info` shows why";
        report.fails("plugin", reason, remedy);
    }
}

/// Tries each provider. Returns whether large messages are copied straight between processes.
fn providers(report: &mut Report, settings: &Settings) -> bool {
    let mut cross_copied = None;
    for &provider in Provider::ALL {
        let (name, size) = (provider.name(), format_size(probe::MESSAGE));
        if provider == Provider::Efa && settings.encrypt {
            report.lacks(name, "FI_WEFT_ENCRYPT is set, and it cannot encrypt", "use weft_tcp");
            continue;
        }
        match probe::transfer(name) {
            Ok(counters) => {
                report.works(name, format_args!("carried {size} between two processes"));
                if provider == Provider::Shm {
                    cross_copied = Some(!counters.contains_key("fallback_double_copy"));
                }
            }
            Err(reason) => report.fails(name, reason, "`FI_LOG_LEVEL=info weft test` shows more"),
        }
    }
    let topic = "cross-process copy";
    match cross_copied {
        None => {}
        _ if !settings.cross_copy => report.lacks(topic, "turned off", "unset FI_WEFT_CROSS_COPY"),
        Some(true) => report.works(topic, "the kernel allows process_vm_readv"),
        Some(false) => {
            let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
            let remedy = match scope.as_deref().map(str::trim) {
                Ok("0") | Err(_) => "in a container, allow it with --cap-add SYS_PTRACE",
                Ok(_) => "allow it with `sudo sysctl kernel.yama.ptrace_scope=0`",
            };
            report.lacks(topic, "the kernel denies it, so large messages are copied twice", remedy);
        }
    }
    settings.cross_copy && cross_copied == Some(true)
}

/// Returns whether a card is used that can read its peers' memory.
fn efa_card(report: &mut Report, settings: &Settings) -> bool {
    let topic = "EFA card";
    if settings.efa_device == EfaDevice::Udp {
        report.lacks(topic, "turned off, so weft_efa runs over UDP", "unset FI_WEFT_EFA_DEVICE");
        return false;
    }
    let cards = weft_efa::diagnosis::all_cards().unwrap_or_else(|reason| {
        report.fails(topic, reason, "run this again");
        &[]
    });
    if cards.is_empty() {
        let remedy = "on AWS, attach an EFA to the instance";
        report.lacks(topic, "none found; without one, weft_efa runs over UDP", remedy);
    }
    let mut reads = false;
    for card in cards.iter().filter(|card| card.is_allowed(settings)) {
        let (name, address) = (&card.name, &card.pci_address);
        match weft_efa::diagnosis::check_card(card) {
            Ok(rdma) => {
                reads |= rdma.contains(Access::READ);
                let rdma = match (rdma.contains(Access::READ), rdma.contains(Access::WRITE)) {
                    (true, true) => "RDMA read and write",
                    (true, false) => "RDMA read (write needs a card that has it, and rdma-core 46)",
                    _ => "no RDMA",
                };
                let gigabits = card.bits_per_second / 1_000_000_000;
                let hint = if settings.net == Network::Efa {
                    ""
                } else {
                    "; FI_WEFT_NET=efa has weft use it"
                };
                report.works(
                    topic,
                    format!(
                        "{name} at {address}, {gigabits} Gb/s, {rdma}, passed its self-check{hint}"
                    ),
                );
            }
            Err(problem) => {
                let (reason, remedy) = problem.split_once("; ").unwrap_or((&problem, "see dmesg"));
                report.fails(topic, format!("{name} at {address}: {reason}"), remedy);
            }
        }
    }
    reads
}

fn gpus(report: &mut Report) {
    for (name, finding) in weft_hmem::diagnose() {
        let remedy = match name {
            "CUDA" => "for NVIDIA GPUs, install the driver; `nvidia-smi` must list a device",
            "ROCm" => "for AMD GPUs, put the folder of libamdhip64.so in LD_LIBRARY_PATH",
            _ => "for faster short CUDA copies, install gdrcopy and load its gdrdrv module",
        };
        match finding {
            Ok(detail) => report.works(name, detail),
            Err(reason) => report.lacks(name, reason, remedy),
        }
    }
}
