//! What memory the kernel may touch.
//!
//! The driver is asked about each allocation. Its answer holds for as long as a copy of that
//! allocation is queued, since the memory is on loan until then.

use std::ops::Range;

use crate::context::Context;
use crate::driver::cuda::classify;
use crate::range::AddrRange;

/// The most allocations that are remembered.
const LIMIT: usize = 16;

/// Each allocation, with the number of the last copy that uses it.
#[derive(Default)]
pub(super) struct Reachable(Vec<(AddrRange, u64)>);

impl Reachable {
    /// Whether the kernel may touch all of `range`. The copies that are queued have the numbers in
    /// `queued`, and the one that uses the range comes next.
    #[inline]
    pub fn covers(&mut self, context: &Context, range: AddrRange, queued: Range<u64>) -> bool {
        let is_known = |(allocation, user): &&mut (AddrRange, u64)| {
            *user >= queued.start && allocation.covers(range)
        };
        match self.0.iter_mut().find(is_known) {
            Some((_, user)) => *user = queued.end,
            None => return self.look_up(context, range, queued),
        }
        true
    }

    #[inline(never)]
    fn look_up(&mut self, context: &Context, range: AddrRange, queued: Range<u64>) -> bool {
        let mut next = range.start;
        while next < range.end() {
            let first_byte = AddrRange::new(next, 1);
            let holds = |&(allocation, user): &(AddrRange, u64)| {
                user >= queued.start && allocation.covers(first_byte)
            };
            let Some(known) = self.0.iter().position(holds).or_else(|| {
                let allocation = context.with(|_| Ok(classify::reachable(next))).ok()??;
                self.0.retain(|&(_, user)| user >= queued.start);
                self.0.truncate(LIMIT - 1);
                self.0.insert(0, (allocation, queued.end));
                allocation.covers(first_byte).then_some(0)
            }) else {
                return false;
            };
            self.0[known].1 = queued.end;
            next = self.0[known].0.end();
        }
        true
    }
}
