//! A list in arrival order from which any entry can be taken, and hash indexes into it.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;

/// How many slots a search looks at before it turns to an index.
const SCAN_LIMIT: usize = 24;

/// Gaps that are tolerated however few the entries.
const GAPS: usize = 64;

/// An empty queue keeps room for this many entries.
const SPARE: usize = 4096;

/// Taking an entry leaves a gap. Once gaps outnumber the entries they are squeezed out, by a
/// push that finds no room or by a removal after a search.
pub struct Queue<T> {
    slots: Vec<Option<T>>,
    /// Everything before this is a gap. It is [`BLOCKED`] while the oldest entry may not be taken
    /// without a search, so that the usual case has nothing more to test.
    front: usize,
    /// The front while that is so.
    blocked_front: usize,
    live: usize,
    /// Changes whenever positions do.
    epoch: u64,
    /// For [`Self::find_by_id`].
    by_id: Option<Box<Index>>,
}

const BLOCKED: usize = usize::MAX;

/// The scan gave up.
pub(super) struct TooDeep;

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), front: 0, blocked_front: 0, live: 0, epoch: 0, by_id: None }
    }
}

impl<T> Queue<T> {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.live == 0
    }

    pub fn len(&self) -> usize {
        self.live
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }

    #[inline(always)]
    pub fn push(&mut self, entry: T) {
        if !self.has_room() {
            self.make_room();
        }
        let pushed = weft_os::push_within_capacity(&mut self.slots, Some(entry));
        assert!(pushed.is_ok());
        self.live += 1;
    }

    /// Whether a push would be no more than a few stores.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.slots.len() < self.slots.capacity()
    }

    #[cold]
    fn make_room(&mut self) {
        if self.slots.len() > 2 * self.live {
            self.squeeze();
        }
        self.slots.reserve(GAPS);
    }

    /// The usual result of a search: the entry at the front, unless that is a gap.
    #[inline(always)]
    pub fn oldest(&self) -> Option<&T> {
        self.slots.get(self.front)?.as_ref()
    }

    /// Takes the [oldest](Self::oldest) entry, which must exist and need no drop.
    #[inline(always)]
    pub fn forget_oldest(&mut self) {
        self.live -= 1;
        if self.live == 0 {
            weft_os::forget_all(&mut self.slots);
            (self.front, self.epoch) = (0, self.epoch + 1);
        } else if let Some(slot) = self.slots.get_mut(self.front) {
            std::mem::forget(slot.take());
            self.front += 1;
        }
    }

    /// While it is blocked, [`Self::oldest`] finds nothing.
    pub fn set_blocked(&mut self, is_blocked: bool) {
        self.blocked_front = self.front();
        self.front = if is_blocked { BLOCKED } else { self.blocked_front };
    }

    #[inline(always)]
    fn front(&self) -> usize {
        if self.front == BLOCKED { self.blocked_front } else { self.front }
    }

    #[inline(always)]
    fn set_front(&mut self, front: usize) {
        *if self.front == BLOCKED { &mut self.blocked_front } else { &mut self.front } = front;
    }

    #[inline]
    pub fn get_mut(&mut self, position: usize) -> &mut T {
        self.slots[position].as_mut().expect("a position holds until the next change")
    }

    #[inline(always)]
    pub fn take(&mut self, position: usize) -> T {
        let entry = self.slots[position].take().expect("a position holds until the next change");
        self.live -= 1;
        if self.slots.len() > 2 * self.live + GAPS {
            self.squeeze();
        }
        let mut front = self.front();
        while let Some(None) = self.slots.get(front) {
            front += 1;
        }
        self.set_front(front);
        entry
    }

    /// The position of the oldest entry that is `wanted`, by looking at them all.
    pub fn position(&self, wanted: impl Fn(&T) -> bool) -> Option<usize> {
        (self.front()..self.slots.len()).find(|&at| self.slots[at].as_ref().is_some_and(&wanted))
    }

    /// The position of the oldest entry with `id`. Every call must pass the same `id_of`.
    pub fn find_by_id(&mut self, id: usize, id_of: impl Fn(&T) -> Option<usize>) -> Option<usize> {
        let wanted = |entry: &T| id_of(entry) == Some(id);
        self.scan(wanted).unwrap_or_else(|TooDeep| {
            let mut index = self.by_id.take().unwrap_or_default();
            index.restart_if_stale(self);
            index.extend(self, &id_of);
            let found = index.first(self, Some(id), wanted);
            self.by_id = Some(index);
            found
        })
    }

    /// Takes every entry that is `wanted`, oldest first.
    pub fn take_all(&mut self, wanted: impl Fn(&T) -> bool) -> Vec<T> {
        let slots = self.slots.iter_mut();
        let taken: Vec<T> = slots.filter_map(|slot| slot.take_if(|entry| wanted(entry))).collect();
        if !taken.is_empty() {
            self.live -= taken.len();
            self.squeeze();
        }
        taken
    }

    #[inline]
    pub(super) fn scan(&self, wanted: impl Fn(&T) -> bool) -> Result<Option<usize>, TooDeep> {
        let slots = &self.slots[self.front()..];
        // A deep queue is either served in order, or needs the index anyway.
        let reach = if slots.len() <= SCAN_LIMIT { slots.len() } else { 2 };
        match slots[..reach].iter().position(|slot| slot.as_ref().is_some_and(&wanted)) {
            Some(offset) => Ok(Some(self.front() + offset)),
            None if reach == slots.len() => Ok(None),
            None => Err(TooDeep),
        }
    }

    #[cold]
    fn squeeze(&mut self) {
        self.slots.drain(..self.front());
        self.slots.retain(Option::is_some);
        self.slots.shrink_to(SPARE.max(4 * self.live));
        self.set_front(0);
        self.epoch += 1;
    }
}

const END: u32 = u32::MAX;

/// Chains the entries of a queue that share a key. It catches up only when it is used, so a
/// queue that is served in order never pays for it.
#[derive(Default)]
pub(super) struct Index {
    epoch: u64,
    /// The first and last position for each hashed key. Keys that collide share a chain.
    chains: HashMap<u32, (u32, u32)>,
    /// For each position indexed so far, the next in its chain.
    next: Vec<u32>,
}

impl Index {
    /// Whether the queue's positions have changed since it was built.
    pub fn is_stale<T>(&self, queue: &Queue<T>) -> bool {
        self.epoch != queue.epoch
    }

    pub fn restart_if_stale<T>(&mut self, queue: &Queue<T>) -> bool {
        let is_stale = self.is_stale(queue);
        if is_stale {
            self.restart(queue);
        }
        is_stale
    }

    pub fn restart<T>(&mut self, queue: &Queue<T>) {
        self.epoch = queue.epoch;
        self.chains.clear();
        self.chains.shrink_to(SPARE.max(4 * queue.live));
        self.chains.reserve(queue.live);
        self.next.clear();
    }

    pub fn extend<T, K: Hash>(&mut self, queue: &Queue<T>, mut key: impl FnMut(&T) -> K) {
        for slot in &queue.slots[self.next.len()..] {
            let position = self.next.len() as u32;
            self.next.push(END);
            let Some(entry) = slot else { continue };
            let hash = self.hash(key(entry));
            let (first, last) = self.chains.entry(hash).or_insert((END, END));
            match *first {
                END => *first = position,
                _ => self.next[*last as usize] = position,
            }
            *last = position;
        }
    }

    /// The position of the oldest entry under `key` that is `wanted`.
    pub fn first<T>(
        &mut self,
        queue: &Queue<T>,
        key: impl Hash,
        wanted: impl Fn(&T) -> bool,
    ) -> Option<usize> {
        let hash = self.hash(key);
        let (first, _) = self.chains.get_mut(&hash)?;
        let mut position = *first;
        while position != END {
            match &queue.slots[position as usize] {
                Some(entry) if wanted(entry) => return Some(position as usize),
                None if position == *first => *first = self.next[position as usize],
                _ => {}
            }
            position = self.next[position as usize];
        }
        None
    }

    fn hash(&self, key: impl Hash) -> u32 {
        self.chains.hasher().hash_one(key) as u32
    }
}
