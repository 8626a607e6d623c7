//! An endpoint's connections, of which only the active ones are checked on every poll.

use std::ops::{Index, IndexMut};

use slab::Slab;

/// This many connections stay active however quiet they are.
const ALWAYS_ACTIVE: usize = 2;

/// Connections by number. Each poll checks all the active ones, and one idle one.
pub struct ActiveSet<C> {
    active: Vec<Box<Member<C>>>,
    idle: Vec<Box<Member<C>>>,
    places: Slab<Place>,
    next_idle: usize,
}

pub struct Member<C> {
    pub connection: C,
    pub index: u32,
    /// Whether it has had traffic since the last [`ActiveSet::deactivate_unused`].
    pub is_used: bool,
}

/// A position in one of the two lists.
#[derive(Clone, Copy)]
enum Place {
    Active(u32),
    Idle(u32),
}

impl<C> Default for ActiveSet<C> {
    fn default() -> Self {
        Self { active: Vec::new(), idle: Vec::new(), places: Slab::new(), next_idle: 0 }
    }
}

impl<C> ActiveSet<C> {
    #[inline]
    pub fn len(&self) -> usize {
        self.places.len()
    }

    #[inline]
    pub fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// The number that the next connection will get.
    pub fn next_index(&self) -> u32 {
        self.places.vacant_key() as u32
    }

    pub fn add(&mut self, connection: C) {
        let index = self.places.insert(Place::Active(self.active.len() as u32)) as u32;
        self.active.push(Box::new(Member { connection, index, is_used: true }));
    }

    /// The last active connection may take the position of the one that is removed.
    pub fn remove(&mut self, index: u32) -> Box<Member<C>> {
        let member = self.take(index);
        self.places.remove(index as usize);
        member
    }

    #[inline(always)]
    pub fn active(&self) -> &[Box<Member<C>>] {
        &self.active
    }

    #[inline(always)]
    pub fn active_mut(&mut self) -> &mut [Box<Member<C>>] {
        &mut self.active
    }

    pub fn iter(&self) -> impl Iterator<Item = &C> {
        self.active.iter().chain(&self.idle).map(|member| &member.connection)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut C> {
        self.active.iter_mut().chain(&mut self.idle).map(|member| &mut member.connection)
    }

    /// Where a connection is among the active ones.
    #[inline(always)]
    pub fn position(&self, index: u32) -> Option<u32> {
        let &Place::Active(position) = self.places.get(index as usize)? else { return None };
        Some(position)
    }

    /// [`Self::use_any`] for a connection that is still at this [position](Self::position).
    #[inline(always)]
    pub fn use_at(&mut self, index: u32, position: u32) -> Option<&mut C> {
        let member = self.active.get_mut(position as usize).filter(|it| it.index == index)?;
        member.is_used = true;
        Some(&mut member.connection)
    }

    /// A connection that is about to have traffic.
    #[inline(always)]
    pub fn use_any(&mut self, index: u32) -> &mut C {
        let position = self.position(index).unwrap_or_else(|| self.activate(index));
        let member = &mut self.active[position as usize];
        member.is_used = true;
        &mut member.connection
    }

    /// Checks the next idle connection, and says whether it is `wanted`.
    #[inline(always)]
    pub fn check_next_idle(&mut self, wanted: impl Fn(&C) -> bool) -> bool {
        if self.idle.is_empty() {
            return false;
        }
        self.next_idle = if self.next_idle + 1 < self.idle.len() { self.next_idle + 1 } else { 0 };
        wanted(&self.idle[self.next_idle].connection)
    }

    /// Activates every idle connection that is `wanted`.
    #[inline(never)]
    pub fn activate_all(&mut self, wanted: impl Fn(&C) -> bool) {
        for position in (0..self.idle.len()).rev() {
            if wanted(&self.idle[position].connection) {
                self.activate(self.idle[position].index);
            }
        }
    }

    /// Makes idle the connections that have no work, and have had no traffic since the last call.
    pub fn deactivate_unused(&mut self, has_work: impl Fn(&C) -> bool) {
        let is_crowded = self.active.len() > ALWAYS_ACTIVE;
        for position in (0..self.active.len()).rev() {
            let Member { connection, index, is_used } = &mut *self.active[position];
            if !std::mem::take(is_used) && is_crowded && !has_work(connection) {
                let index = *index;
                let member = self.take(index);
                self.places[index as usize] = Place::Idle(self.idle.len() as u32);
                self.idle.push(member);
            }
        }
    }

    /// Returns its position.
    #[cold]
    fn activate(&mut self, index: u32) -> u32 {
        let mut member = self.take(index);
        member.is_used = true;
        let position = self.active.len() as u32;
        self.places[index as usize] = Place::Active(position);
        self.active.push(member);
        position
    }

    /// Takes a connection out of its list. The caller must give it a new place, or none.
    fn take(&mut self, index: u32) -> Box<Member<C>> {
        let place = self.places[index as usize];
        let (list, position) = match place {
            Place::Active(position) => (&mut self.active, position as usize),
            Place::Idle(position) => (&mut self.idle, position as usize),
        };
        let member = list.swap_remove(position);
        if let Some(moved) = list.get(position) {
            self.places[moved.index as usize] = place;
        }
        member
    }
}

impl<C> Index<u32> for ActiveSet<C> {
    type Output = C;

    fn index(&self, index: u32) -> &C {
        match self.places[index as usize] {
            Place::Active(position) => &self.active[position as usize].connection,
            Place::Idle(position) => &self.idle[position as usize].connection,
        }
    }
}

impl<C> IndexMut<u32> for ActiveSet<C> {
    #[inline]
    fn index_mut(&mut self, index: u32) -> &mut C {
        match self.places[index as usize] {
            Place::Active(position) => &mut self.active[position as usize].connection,
            Place::Idle(position) => &mut self.idle[position as usize].connection,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_number_keeps_its_connection(steps: Vec<(u8, u8)>) {
            let (mut set, mut model) = (ActiveSet::default(), BTreeMap::new());
            for (serial, (action, pick)) in steps.into_iter().enumerate() {
                let known = model.keys().copied().nth(usize::from(pick) % model.len().max(1));
                match (action % 6, known) {
                    (0, Some(index)) => assert_eq!(Some(set.remove(index).connection), model.remove(&index)),
                    (1, Some(index)) => assert_eq!(*set.use_any(index), model[&index]),
                    (2, _) => set.deactivate_unused(|serial| serial % 5 == 0),
                    (3, _) => set.activate_all(|serial| serial % 3 == usize::from(pick) % 3),
                    _ => {
                        model.insert(set.next_index(), serial);
                        set.add(serial);
                    }
                }
                assert_eq!(set.iter().count(), model.len());
                for (&index, serial) in &model {
                    assert_eq!(set[index], *serial);
                    let is_active = set.active().iter().any(|member| member.index == index);
                    assert!(is_active || serial % 5 != 0, "one with work has been made idle");
                }
            }
        }
    }
}
