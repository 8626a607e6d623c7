//! The path that each size of message takes, as the transports declare it.

use weft_fabric::settings::Settings;
use weft_hmem::{Iface, Traffic, available, gdrcopy_available, prefers_ipc};

use crate::text::format_size;

/// The tables, for the memory that this machine has.
pub fn describe(settings: &Settings, cross_copy: bool, card_reads: bool) -> String {
    let mut text = table("On this host, by shared memory", &weft_shm::paths(settings, cross_copy));
    text += &table("By TCP", &weft_tcp::PATHS);
    text += &table("By EFA", &weft_efa::diagnosis::paths(card_reads));

    if available(Iface::Cuda) || available(Iface::Rocr) {
        for (title, shared_gpu, traffic) in [
            ("From GPU to GPU on this host", false, Traffic::Stream),
            ("Between peers that take turns on one GPU", true, Traffic::Exchange),
        ] {
            let ipc = least(|len| prefers_ipc(len, shared_gpu, traffic));
            let paths = [(0, "staged in pinned host memory"), (ipc, "copied once, by IPC")];
            text += &table(title, &paths);
        }
    }
    if settings.gdrcopy && gdrcopy_available() {
        for (title, limit) in [
            ("Copies to registered CUDA memory", settings.gdrcopy_write_limit),
            ("Copies from registered CUDA memory", settings.gdrcopy_read_limit),
        ] {
            text += &table(title, &[(0, "gdrcopy"), (limit.saturating_add(1), "CUDA")]);
        }
    }
    text
}

/// Each path is given with the least length that takes it.
fn table(title: &str, paths: &[(usize, &str)]) -> String {
    let mut text = format!("\n{title}:\n");
    for (index, &(least, path)) in paths.iter().enumerate() {
        // Whichever wording has the round number.
        let sizes = match paths.get(index + 1) {
            Some(&(next, _)) if next % 2 == 1 => format!("up to {}", format_size(next - 1)),
            Some(&(next, _)) => format!("under {}", format_size(next)),
            None if least % 2 == 1 => format!("over {}", format_size(least - 1)),
            None => format!("from {}", format_size(least)),
        };
        text += &format!("  {sizes:<18}{path}\n");
    }
    text
}

/// The least length from which `holds` does.
fn least(holds: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, usize::MAX);
    while low < high {
        let middle = low.midpoint(high);
        if holds(middle) { high = middle } else { low = middle + 1 }
    }
    low
}
