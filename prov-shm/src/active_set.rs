//! Which connections are polled on every pass, so that idle peers cost next to nothing.

use weft_os::PollInterval;

/// This many connections stay hot however quiet they are.
const ALWAYS_ACTIVE: usize = 2;

/// Passes between looks at all cold connections together.
const SWEEP_PERIOD: u32 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    Idle,
    /// Hot, but not used since the last cooling.
    Unused,
    Used,
}

/// Connections by number. Hot ones are polled on every pass, and cold ones in turn.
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

    /// Heats the cold connection whose turn it is, if it `has_frames`. Now and then tries them all.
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

    /// Lets go of the connections that have had neither traffic since the last call, nor have work.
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
