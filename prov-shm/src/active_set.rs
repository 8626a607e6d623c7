//! Which connections are polled on every pass, so that idle peers cost next to nothing.

use weft_os::PollInterval;

/// This many connections stay hot however quiet they are.
const ALWAYS_HOT: usize = 2;

/// Passes between looks at all cold connections together.
const SWEEP_PERIOD: u32 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    Cold,
    /// Hot, but not used since the last cooling.
    Cooling,
    Used,
}

/// Connections by number. Hot ones are polled on every pass, and cold ones in turn.
#[derive(Default)]
pub struct ActiveSet {
    pub hot: Vec<u32>,
    cold: Vec<u32>,
    activity: Vec<Activity>,
    turn: usize,
    sweep: PollInterval,
}

impl ActiveSet {
    pub fn add(&mut self, index: u32) {
        self.activity.resize(self.activity.len().max(index as usize + 1), Activity::Cold);
        self.activity[index as usize] = Activity::Used;
        self.hot.push(index);
    }

    pub fn remove(&mut self, index: u32) {
        self.hot.retain(|&other| other != index);
        self.cold.retain(|&other| other != index);
    }

    #[inline(always)]
    pub fn mark_used(&mut self, index: u32) {
        if std::mem::replace(&mut self.activity[index as usize], Activity::Used) == Activity::Cold {
            self.heat(index);
        }
    }

    #[cold]
    fn heat(&mut self, index: u32) {
        if let Some(position) = self.cold.iter().position(|&other| other == index) {
            self.hot.push(self.cold.swap_remove(position));
        }
    }

    /// Heats the cold connection whose turn it is, if it `has_frames`. Now and then tries them all.
    #[inline(always)]
    pub fn check_cold(&mut self, has_frames: impl Fn(u32) -> bool) {
        if self.cold.is_empty() {
            return;
        }
        self.turn = if self.turn + 1 < self.cold.len() { self.turn + 1 } else { 0 };
        if self.sweep.is_due() || has_frames(self.cold[self.turn]) {
            self.check_all_cold(has_frames);
        }
    }

    #[inline(never)]
    pub fn check_all_cold(&mut self, has_frames: impl Fn(u32) -> bool) {
        self.sweep.skip(SWEEP_PERIOD);
        for index in self.cold.extract_if(.., |index| has_frames(*index)) {
            self.activity[index as usize] = Activity::Used;
            self.hot.push(index);
        }
    }

    /// Lets go of the connections that have had neither traffic since the last call, nor have work.
    pub fn cool(&mut self, has_work: impl Fn(u32) -> bool) {
        let is_crowded = self.hot.len() > ALWAYS_HOT;
        self.cold.extend(self.hot.extract_if(.., |&mut index| {
            let activity = &mut self.activity[index as usize];
            let is_idle = is_crowded && *activity == Activity::Cooling && !has_work(index);
            *activity = if is_idle { Activity::Cold } else { Activity::Cooling };
            is_idle
        }));
    }
}
