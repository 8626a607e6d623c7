//! Which card an endpoint takes: one of the nearest, and among those one that the fewest have.

use std::cmp::Reverse;
use std::path::Path;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::thread::{CpuSet, sched_getaffinity};
use weft_os::Fd;

use super::inventory::{CardInfo, attribute, sysfs};

/// Beyond this many processes on each card, they are no longer spread.
const MOST_CLAIMS: usize = 1024;

/// How far a card is from the calling thread. Less is nearer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Distance {
    /// The PCI bridges above both the card and the thread's GPU.
    shared_bridges: Reverse<usize>,
    /// Whether it is on another NUMA node than that GPU or, without one, than all the thread's cores.
    is_on_other_node: bool,
}

/// Groups `cards` into those that are equally near, the nearest first.
pub fn by_distance(cards: Vec<&CardInfo>) -> Vec<Vec<&CardInfo>> {
    if cards.len() < 2 {
        return cards.into_iter().map(|card| vec![card]).collect();
    }
    let gpu = weft_fabric::hmem::current_pci_address()
        .and_then(|address| sysfs().join("bus/pci/devices").join(address).canonicalize().ok());
    let cores = sched_getaffinity(None).ok();
    let distance = |card: &CardInfo| match &gpu {
        Some(gpu) => from_gpu(&card.folder, gpu),
        None => from_cores(&card.folder, cores.as_ref()),
    };
    let mut cards: Vec<_> = cards.into_iter().map(|card| (distance(card), card)).collect();
    cards.sort_by_key(|&(distance, _)| distance);
    let groups = cards.chunk_by(|a, b| a.0 == b.0);
    groups.map(|equals| equals.iter().map(|&(_, card)| card).collect()).collect()
}

fn from_gpu(card: &Path, gpu: &Path) -> Distance {
    let node = |device| attribute(device, "numa_node").ok();
    Distance {
        shared_bridges: Reverse(card.iter().zip(gpu).take_while(|(a, b)| a == b).count()),
        is_on_other_node: node(card) != node(gpu),
    }
}

fn from_cores(card: &Path, cores: Option<&CpuSet>) -> Distance {
    let local = attribute(card, "local_cpulist").unwrap_or_default();
    let is_near = cores.is_some_and(|cores| lists_any(&local, cores));
    Distance { shared_bridges: Reverse(0), is_on_other_node: !is_near }
}

/// Whether a list such as `0-23,48-71` names one of `cores`.
fn lists_any(list: &str, cores: &CpuSet) -> bool {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1))
    };
    list.split(',').filter_map(range).flatten().any(|core| cores.is_set(core))
}

/// Shows other processes that this one uses a card. It is the name of an abstract socket, so it
/// needs no launcher's help and ends with its process.
pub struct Claim {
    _socket: Option<Fd>,
}

/// Claims the one of `equals` that has the fewest claims, and returns its position.
pub fn claim(equals: &[&CardInfo]) -> (usize, Claim) {
    let try_claim = || {
        let flags = SocketFlags::CLOEXEC;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).ok()?;
        let socket = Fd::new(socket);
        for turn in 0..MOST_CLAIMS {
            for (position, card) in equals.iter().enumerate() {
                let name = format!("weft-efa/{}/{turn}", card.pci_address);
                match net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?)
                {
                    Ok(()) => return Some((position, Claim { _socket: Some(socket) })),
                    Err(Errno::ADDRINUSE) => {}
                    Err(_) => return None,
                }
            }
        }
        None
    };
    try_claim().unwrap_or((std::process::id() as usize % equals.len(), Claim { _socket: None }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cores_has_ranges_and_single_ones() {
        let is_listed = |core| {
            let mut cores = CpuSet::new();
            cores.set(core);
            lists_any("2-4,7,1000-99999", &cores)
        };
        assert_eq!([1, 2, 4, 5, 7, 1001].map(is_listed), [false, true, true, false, true, true]);
    }
}
