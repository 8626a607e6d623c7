//! Choosing the masks to hash under, when receives use more of them than there can be indexes.
//!
//! An index under a wider mask serves a narrower one too, only with longer chains. So masks that
//! are alike share a *group*, which is hashed under their union. A group only ever widens, and so
//! no sequence of receives can have its index rebuilt again and again.

use foldhash::HashMap;

/// The most groups.
const GROUP_LIMIT: usize = 16;
/// The most masks whose group is remembered.
const KNOWN_LIMIT: usize = 4096;
/// Ignoring the sender lengthens chains about as much as ignoring this many bits of the tag.
const SENDER_BITS: u32 = 8;

/// The parts of a label that a pattern looks at.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Mask {
    pub directed: bool,
    pub ignore: u64,
}

impl Mask {
    fn union(self, other: Self) -> Self {
        Self { directed: self.directed && other.directed, ignore: self.ignore | other.ignore }
    }

    fn distance(self, other: Self) -> u32 {
        (self.ignore ^ other.ignore).count_ones()
            + SENDER_BITS * u32::from(self.directed != other.directed)
    }
}

#[derive(Default)]
pub(super) struct MaskGroups {
    /// The union of each group.
    pub unions: Vec<Mask>,
    known: HashMap<Mask, usize>,
}

impl MaskGroups {
    /// The group of `mask`, and whether that had to be widened for it.
    pub fn join(&mut self, mask: Mask) -> (usize, bool) {
        if self.known.len() == KNOWN_LIMIT {
            self.known.clear();
        }
        let unions = &mut self.unions;
        let group = *self.known.entry(mask).or_insert_with(|| {
            if unions.len() < GROUP_LIMIT {
                unions.push(mask);
            }
            (0..unions.len()).min_by_key(|&group| unions[group].distance(mask)).unwrap_or(0)
        });
        let before = unions[group];
        unions[group] = before.union(mask);
        (group, unions[group] != before)
    }

    pub fn clear(&mut self) {
        self.unions.clear();
        self.known.clear();
    }
}
