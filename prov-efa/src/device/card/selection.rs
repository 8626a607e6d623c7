//! Finding a card that works, and telling the user of each that does not.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rustix::io::Errno;
use weft_fabric::settings::Settings;
use weft_fabric::{Error, Result};
use weft_os::PerProcess;

use super::adapter::CardAdapter;
use super::inventory::{self, CardInfo};
use super::problem::Problem;
use super::queue::Queue;
use super::{check, placement};

/// The cards that this process has open. Its endpoints share them, and so its memory is pinned once.
static OPEN: PerProcess<Mutex<Vec<Weak<CardAdapter>>>> = PerProcess::new();

/// The cards that the settings allow and that show no problem, the nearest first.
pub fn usable_cards(settings: &Settings) -> Vec<CardInfo> {
    let mut passed_over = PassedOver::default();
    let usable = passed_over.keep_usable(settings).unwrap_or_default();
    passed_over.announce();
    placement::by_distance(usable).into_iter().flatten().cloned().collect()
}

/// A queue pair on the best card that works. `None` if this host has no card.
pub fn open_queue(settings: &Settings) -> Result<Option<Box<Queue>>> {
    let mut passed_over = PassedOver::default();
    let usable = passed_over.keep_usable(settings)?;
    let queue = placement::by_distance(usable)
        .into_iter()
        .find_map(|equals| open_one_of(equals, &mut passed_over));
    match (queue, passed_over.announce()) {
        (None, Some(errno)) => Err(errno.into()),
        (queue, _) => Ok(queue),
    }
}

/// A queue pair on `card`, which has passed its self-check.
pub fn try_card(card: &CardInfo) -> Result<Box<Queue>, Problem> {
    card.check()?;
    start(take_one_of(&[card]).1?)
}

fn open_one_of(mut equals: Vec<&CardInfo>, passed_over: &mut PassedOver) -> Option<Box<Queue>> {
    while !equals.is_empty() {
        let (position, adapter) = take_one_of(&equals);
        match adapter.and_then(start) {
            Ok(queue) => return Some(queue),
            Err(problem) => passed_over.add(&equals.remove(position).name, &problem),
        }
    }
    None
}

/// Loading the libraries takes much of a small stack, so the large frames are kept apart from it.
#[inline(never)]
fn start(adapter: Arc<CardAdapter>) -> Result<Box<Queue>, Problem> {
    let mut queue = Queue::open(adapter)?;
    check::start(&mut queue)?;
    Ok(queue)
}

#[inline(never)]
fn take_one_of(equals: &[&CardInfo]) -> (usize, Result<Arc<CardAdapter>, Problem>) {
    // The lock is held while a card opens, so that the first endpoints of two threads share that.
    let mut open = OPEN.get().lock().unwrap_or_else(PoisonError::into_inner);
    for adapter in open.iter().filter_map(Weak::upgrade) {
        if let Some(position) = equals.iter().position(|card| card.name == adapter.card.name) {
            return (position, Ok(adapter));
        }
    }
    let (position, claim) = placement::claim(equals);
    let adapter = CardAdapter::open(equals[position], claim);
    if let Ok(adapter) = &adapter {
        open.retain(|known| known.strong_count() > 0);
        open.push(Arc::downgrade(adapter));
    }
    (position, adapter)
}

/// The cards that could not be used: the first with its reason, and how many there are.
#[derive(Default)]
struct PassedOver {
    first: Option<(String, Errno)>,
    count: usize,
}

impl PassedOver {
    fn add(&mut self, name: &str, problem: &Problem) {
        let text = format!("EFA card {name} cannot be used: {problem}");
        log::info!("{text}");
        self.first.get_or_insert((text, problem.errno()));
        self.count += 1;
    }

    fn keep_usable(&mut self, settings: &Settings) -> Result<Vec<&'static CardInfo>> {
        let cards = inventory::cards().map_err(|problem| {
            log::warn!("EFA cards cannot be listed: {problem}");
            problem.errno()
        })?;
        let mut named = settings.efa_card.iter().flat_map(|names| names.split(',')).map(str::trim);
        if let Some(unknown) = named.find(|name| !cards.iter().any(|card| card.name == *name)) {
            let names: Vec<_> = cards.iter().map(|card| card.name.as_str()).collect();
            let present = if names.is_empty() { "no EFA card".into() } else { names.join(", ") };
            return Err(Error::Setting(format!(
                "FI_WEFT_EFA_CARD names {unknown:?}, and this host has {present}"
            )));
        }
        let allowed = cards.iter().filter(|card| card.is_allowed(settings));
        Ok(allowed
            .filter(|card| card.check().map_err(|problem| self.add(&card.name, &problem)).is_ok())
            .collect())
    }

    /// Prints one line, unless this process has printed it before, and returns the first error.
    fn announce(self) -> Option<Errno> {
        static ANNOUNCED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let (mut text, errno) = self.first?;
        if self.count > 1 {
            text += &format!(". Nor can {} more, which `weft info` lists", self.count - 1);
        }
        if ANNOUNCED.try_lock().map_or(true, |mut announced| announced.insert(text.clone())) {
            weft_os::announce(&text);
        }
        Some(errno)
    }
}
