//! Which connections are polled on every pass, so that idle peers cost next to nothing.

use weft_fabric::os::Cadence;

/// This many connections stay hot however quiet they are.
const ALWAYS_HOT: usize = 2;

/// Passes between looks at all cold connections together.
const SWEEP_PERIOD: u32 = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Warmth {
    Cold,
    /// Hot, but not used since the last cooling.
    Cooling,
    Used,
}

/// Connections by number. Hot ones are polled on every pass, and cold ones in turn.
#[derive(Default)]
pub struct Roster {
    pub hot: Vec<u32>,
    cold: Vec<u32>,
    warmth: Vec<Warmth>,
    turn: usize,
    sweep: Cadence,
}

impl Roster {
    pub fn add(&mut self, index: u32) {
        self.warmth.resize(self.warmth.len().max(index as usize + 1), Warmth::Cold);
        self.warmth[index as usize] = Warmth::Used;
        self.hot.push(index);
    }

    pub fn remove(&mut self, index: u32) {
        self.hot.retain(|&other| other != index);
        self.cold.retain(|&other| other != index);
    }

    #[inline(always)]
    pub fn mark_used(&mut self, index: u32) {
        if std::mem::replace(&mut self.warmth[index as usize], Warmth::Used) == Warmth::Cold {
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
            self.warmth[index as usize] = Warmth::Used;
            self.hot.push(index);
        }
    }

    /// Lets go of the connections that have had neither traffic since the last call, nor have work.
    pub fn cool(&mut self, has_work: impl Fn(u32) -> bool) {
        let is_crowded = self.hot.len() > ALWAYS_HOT;
        self.cold.extend(self.hot.extract_if(.., |&mut index| {
            let warmth = &mut self.warmth[index as usize];
            let is_idle = is_crowded && *warmth == Warmth::Cooling && !has_work(index);
            *warmth = if is_idle { Warmth::Cold } else { Warmth::Cooling };
            is_idle
        }));
    }
}
