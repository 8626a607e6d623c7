//! Pairs messages with receives, each side in its own order.
//!
//! Both sides scan while the answer is near the front. Beyond that they hash, by source and tag
//! under each mask in use, since MPI sets ignore bits on every receive.

mod queue;
#[cfg(test)]
mod tests;

use queue::{Index, Queue};

use crate::Selector;
use crate::link::PeerId;

/// The most masks under which waiting messages are hashed at once.
const MESSAGE_INDEXES: usize = 4;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub peer: PeerId,
    pub tag: u64,
}

/// The labels that a receive accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub peer: Option<PeerId>,
    pub tag: u64,
    pub ignore: u64,
}

/// The parts of a label that a pattern looks at.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Mask {
    directed: bool,
    ignore: u64,
}

type Key = (Option<PeerId>, u64, u64);

impl Pattern {
    /// What `selector` accepts, given the peer behind its address.
    #[inline(always)]
    pub fn of(&Selector { tag, ignore, .. }: &Selector, peer: Option<PeerId>) -> Self {
        Self { peer, tag: tag.unwrap_or(0), ignore }
    }

    #[inline(always)]
    pub fn accepts(&self, label: Label) -> bool {
        (self.tag ^ label.tag) & !self.ignore == 0 && self.peer.is_none_or(|p| p == label.peer)
    }

    fn mask(&self) -> Mask {
        Mask { directed: self.peer.is_some(), ignore: self.ignore }
    }

    fn key(&self) -> Key {
        (self.peer, self.tag | self.ignore, self.ignore)
    }
}

impl Mask {
    /// The key of the patterns with this mask that accept `label`.
    fn key(self, label: Label) -> Key {
        (self.directed.then_some(label.peer), label.tag | self.ignore, self.ignore)
    }
}

/// Receives that wait for a message.
pub struct Posted<R> {
    pub queue: Queue<(Pattern, R)>,
    index: Index,
    masks: foldhash::HashSet<Mask>,
}

impl<R> Default for Posted<R> {
    fn default() -> Self {
        Self { queue: Queue::default(), index: Index::default(), masks: Default::default() }
    }
}

impl<R> Posted<R> {
    /// The position of the oldest receive that accepts `label`.
    #[inline]
    pub fn find(&mut self, label: Label) -> Option<usize> {
        self.queue.scan(|(pattern, _)| pattern.accepts(label)).unwrap_or_else(|_| self.hash(label))
    }

    #[inline(never)]
    fn hash(&mut self, label: Label) -> Option<usize> {
        if self.index.restart_if_stale(&self.queue) {
            self.masks.clear();
        }
        self.index.extend(&self.queue, |(pattern, _)| {
            self.masks.insert(pattern.mask());
            pattern.key()
        });
        let accepts = |(pattern, _): &(Pattern, R)| pattern.accepts(label);
        let masks = self.masks.iter();
        masks.filter_map(|mask| self.index.first(&self.queue, mask.key(label), accepts)).min()
    }
}

/// Messages that wait for a receive.
pub struct Unexpected<M> {
    pub queue: Queue<(Label, M)>,
    /// The most recently used comes last.
    indexes: Vec<(Mask, Index)>,
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        Self { queue: Queue::default(), indexes: Vec::new() }
    }
}

impl<M> Unexpected<M> {
    /// The position of the oldest message that `pattern` accepts.
    #[inline]
    pub fn find(&mut self, pattern: Pattern) -> Option<usize> {
        self.queue.scan(|(label, _)| pattern.accepts(*label)).unwrap_or_else(|_| self.hash(pattern))
    }

    #[inline(never)]
    fn hash(&mut self, pattern: Pattern) -> Option<usize> {
        let mask = pattern.mask();
        match self.indexes.iter().position(|(known, _)| *known == mask) {
            Some(position) => self.indexes[position..].rotate_left(1),
            None => {
                if self.indexes.len() == MESSAGE_INDEXES {
                    self.indexes.remove(0);
                }
                self.indexes.push((mask, Index::default()));
            }
        }
        let (_, index) = self.indexes.last_mut()?;
        index.restart_if_stale(&self.queue);
        index.extend(&self.queue, |(label, _)| mask.key(*label));
        index.first(&self.queue, pattern.key(), |(label, _)| pattern.accepts(*label))
    }
}
