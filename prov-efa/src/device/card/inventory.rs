//! The EFA cards of this host, as sysfs shows them.
//!
//! libibverbs would leave out a card that it cannot use, and hides why one does not open.

use std::fs::{self, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use rustix::io::Errno;
use weft_fabric::settings::Settings;

use super::problem::Problem;
use super::verbs;

const AMAZON: u16 = 0x1d0f;

/// The PCI device ids of EFA cards count up from this one.
const FIRST_DEVICE_ID: u16 = 0xefa0;

/// An EFA card that is plugged into this host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CardInfo {
    /// Its name in verbs, such as `rdmap16s27`. A card without a driver goes by its PCI address.
    pub name: String,
    /// Such as `0000:10:1b.0`.
    pub pci_address: String,
    /// Its PCI device id, which tells the generation.
    pub device_id: u16,
    /// Its address on the network, in the form of an IPv6 address.
    pub gid: Option<String>,
    /// Whether its port is active.
    pub is_up: bool,
    /// The rate of its link.
    pub bits_per_second: u64,
    /// Its folder under `/sys/devices`, whose path is its place in the PCI tree.
    pub(super) folder: PathBuf,
    /// Such as `/dev/infiniband/uverbs0`, if it has a driver.
    pub(super) device_file: Option<PathBuf>,
}

impl CardInfo {
    /// Why it cannot be opened, as far as that shows without starting it.
    pub fn problem(&self) -> Option<String> {
        self.check().err().map(|problem| problem.to_string())
    }

    /// Whether `FI_WEFT_EFA_CARD` lets an endpoint take it.
    pub fn is_allowed(&self, settings: &Settings) -> bool {
        let names = settings.efa_card.as_deref();
        names.is_none_or(|names| names.split(',').any(|name| name.trim() == self.name))
    }

    pub(super) fn check(&self) -> Result<(), Problem> {
        let path = self.device_file.as_ref().ok_or(Problem::NoDriver)?;
        if let Err(error) = OpenOptions::new().read(true).write(true).open(path) {
            return Err(match Errno::from_io_error(&error) {
                Some(Errno::NOENT) => Problem::NoDeviceFile(path.clone()),
                Some(Errno::ACCESS | Errno::PERM) => Problem::Denied(path.clone()),
                _ => Problem::of_call("opening its device file", error),
            });
        }
        verbs::load()?;
        if self.is_up { Ok(()) } else { Err(Problem::Down) }
    }
}

/// Where sysfs is. libibverbs heeds the same variable.
pub fn sysfs() -> PathBuf {
    std::env::var_os("SYSFS_PATH").unwrap_or("/sys".into()).into()
}

/// The line in one of sysfs's files.
pub fn attribute(folder: &Path, name: &str) -> io::Result<String> {
    Ok(fs::read_to_string(folder.join(name))?.trim().into())
}

/// Every card, in the order of their PCI addresses.
pub fn cards() -> Result<&'static [CardInfo], Problem> {
    static CARDS: OnceLock<Vec<CardInfo>> = OnceLock::new();
    if let Some(cards) = CARDS.get() {
        return Ok(cards);
    }
    let cards = scan(&sysfs()).map_err(|error| Problem::of_call("reading sysfs", error))?;
    Ok(CARDS.get_or_init(|| cards))
}

fn scan(sysfs: &Path) -> io::Result<Vec<CardInfo>> {
    let mut cards = Vec::new();
    for device in entries(&sysfs.join("bus/pci/devices"))? {
        let id = |name| {
            let text = if_present(attribute(&device, name))?;
            io::Result::Ok(u16::from_str_radix(text.trim_start_matches("0x"), 16).unwrap_or(0))
        };
        if id("vendor")? == AMAZON
            && let device_id = id("device")?
            && device_id & !0xf == FIRST_DEVICE_ID
        {
            cards.push(describe(device.canonicalize()?, device_id)?);
        }
    }
    Ok(cards)
}

fn describe(folder: PathBuf, device_id: u16) -> io::Result<CardInfo> {
    let name_of = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let device = entries(&folder.join("infiniband"))?.pop();
    let verbs = entries(&folder.join("infiniband_verbs"))?.pop();
    let port = |name| match &device {
        Some(device) => if_present(attribute(&device.join("ports/1"), name)),
        None => Ok(String::new()),
    };
    // Such as "100 Gb/sec (4X EDR)".
    let gigabits = port("rate")?.split(' ').next().and_then(|number| number.parse::<f64>().ok());
    Ok(CardInfo {
        name: name_of(device.as_ref().unwrap_or(&folder)),
        pci_address: name_of(&folder),
        device_id,
        gid: port("gids/0")?.parse().ok().map(|gid: std::net::Ipv6Addr| gid.to_string()),
        is_up: port("state")?.ends_with("ACTIVE"),
        bits_per_second: (gigabits.unwrap_or(0.0) * 1e9) as u64,
        device_file: device.as_ref().map(|_| {
            Path::new("/dev/infiniband").join(verbs.map_or("uverbs*".into(), |path| name_of(&path)))
        }),
        folder,
    })
}

/// The paths in a folder, sorted.
fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let listed = fs::read_dir(folder).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = if_present(listed)?;
    paths.sort();
    Ok(paths)
}

/// Sandboxes hide parts of sysfs, and that means no card. A lack of descriptors does not.
fn if_present<T: Default>(read: io::Result<T>) -> io::Result<T> {
    match read.as_ref().err().and_then(Errno::from_io_error) {
        Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => read,
        _ => Ok(read.unwrap_or_default()),
    }
}
