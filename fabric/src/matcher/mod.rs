//! Pairs messages with receives, each side in its own order.
//!
//! Both sides scan while the answer is near the front. Beyond that they hash, by source and tag
//! under each mask in use, since MPI sets ignore bits on every receive.

mod masks;
mod queue;
#[cfg(test)]
mod tests;

use masks::{Mask, MaskGroups};
use queue::{Index, Queue};

use crate::Selector;
use crate::link::PeerId;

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

    /// Its key under `mask`, which ignores at least what it does.
    fn key(&self, mask: Mask) -> Key {
        (self.peer.filter(|_| mask.directed), self.tag | mask.ignore, mask.ignore)
    }
}

impl Label {
    /// The key under `mask` of the patterns that may accept it.
    fn key(self, mask: Mask) -> Key {
        (mask.directed.then_some(self.peer), self.tag | mask.ignore, mask.ignore)
    }
}

/// Receives that wait for a message.
pub struct Posted<R> {
    pub queue: Queue<(Pattern, R)>,
    index: Index,
    groups: MaskGroups,
}

impl<R> Default for Posted<R> {
    fn default() -> Self {
        Self { queue: Queue::default(), index: Index::default(), groups: MaskGroups::default() }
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
            self.groups.clear();
        }
        loop {
            let mut has_widened = false;
            self.index.extend(&self.queue, |(pattern, _)| {
                let (group, is_wider) = self.groups.join(pattern.mask());
                has_widened |= is_wider;
                pattern.key(self.groups.unions[group])
            });
            if !has_widened {
                break;
            }
            self.index.restart(&self.queue);
        }
        let accepts = |(pattern, _): &(Pattern, R)| pattern.accepts(label);
        let masks = self.groups.unions.iter();
        masks.filter_map(|&mask| self.index.first(&self.queue, label.key(mask), accepts)).min()
    }
}

/// Messages that wait for a receive.
pub struct Unexpected<M> {
    pub queue: Queue<(Label, M)>,
    groups: MaskGroups,
    /// One for each group.
    indexes: Vec<Index>,
}

impl<M> Default for Unexpected<M> {
    fn default() -> Self {
        Self { queue: Queue::default(), groups: MaskGroups::default(), indexes: Vec::new() }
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
        if self.indexes.first().is_some_and(|index| index.is_stale(&self.queue)) {
            self.groups.clear();
        }
        let (group, is_wider) = self.groups.join(pattern.mask());
        let is_new = self.indexes.len() != self.groups.unions.len();
        self.indexes.resize_with(self.groups.unions.len(), Index::default);
        let (mask, index) = (self.groups.unions[group], &mut self.indexes[group]);
        if is_new || is_wider || index.is_stale(&self.queue) {
            index.restart(&self.queue);
        }
        index.extend(&self.queue, |(label, _)| label.key(mask));
        index.first(&self.queue, pattern.key(mask), |(label, _)| pattern.accepts(*label))
    }
}
