//! Which connections are checked on every poll, so that idle peers cost next to nothing.

use weft_os::PollInterval;

/// This many connections stay active however quiet they are.
const ALWAYS_ACTIVE: usize = 2;

/// Polls between checks of all idle connections together.
const SWEEP_PERIOD: u32 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    Idle,
    /// Active, but not used since the last [`ActiveSet::deactivate_unused`].
    Unused,
    Used,
}

/// Connections by number. Each poll checks all the active ones, and one idle one.
#[derive(Default)]
pub struct ActiveSet {
    pub active: Vec<u32>,
    idle: Vec<u32>,
    activity: Vec<Activity>,
    next_idle: usize,
    sweep: PollInterval,
}

impl ActiveSet {
    pub fn add(&mut self, index: u32) {
        self.activity.resize(self.activity.len().max(index as usize + 1), Activity::Idle);
        self.activity[index as usize] = Activity::Used;
        self.active.push(index);
    }

    pub fn remove(&mut self, index: u32) {
        self.active.retain(|&other| other != index);
        self.idle.retain(|&other| other != index);
    }

    #[inline(always)]
    pub fn mark_used(&mut self, index: u32) {
        if std::mem::replace(&mut self.activity[index as usize], Activity::Used) == Activity::Idle {
            self.activate(index);
        }
    }

    #[cold]
    fn activate(&mut self, index: u32) {
        if let Some(position) = self.idle.iter().position(|&other| other == index) {
            self.active.push(self.idle.swap_remove(position));
        }
    }

    /// Checks the next idle connection. If that `has_frames`, and now and then, checks them all.
    #[inline(always)]
    pub fn check_idle(&mut self, has_frames: impl Fn(u32) -> bool) {
        if self.idle.is_empty() {
            return;
        }
        self.next_idle = if self.next_idle + 1 < self.idle.len() { self.next_idle + 1 } else { 0 };
        if self.sweep.is_due() || has_frames(self.idle[self.next_idle]) {
            self.check_all_idle(has_frames);
        }
    }

    #[inline(never)]
    pub fn check_all_idle(&mut self, has_frames: impl Fn(u32) -> bool) {
        self.sweep.skip(SWEEP_PERIOD);
        for index in self.idle.extract_if(.., |index| has_frames(*index)) {
            self.activity[index as usize] = Activity::Used;
            self.active.push(index);
        }
    }

    /// Makes idle the connections that have no work, and have had no traffic since the last call.
    pub fn deactivate_unused(&mut self, has_work: impl Fn(u32) -> bool) {
        let is_crowded = self.active.len() > ALWAYS_ACTIVE;
        self.idle.extend(self.active.extract_if(.., |&mut index| {
            let activity = &mut self.activity[index as usize];
            let is_idle = is_crowded && *activity == Activity::Unused && !has_work(index);
            *activity = if is_idle { Activity::Idle } else { Activity::Unused };
            is_idle
        }));
    }
}
