//! A static that a forked child starts afresh.

use std::sync::OnceLock;

use crate::fork::watch_forks;

/// One value for each process. A forked child gets another, since it can neither use what its
/// parent opened nor count on the parent's locks being free.
pub struct PerProcess<T>(OnceLock<Box<Generation<T>>>);

struct Generation<T> {
    forks: u32,
    value: T,
    child: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    /// One whose values start as the default.
    #[expect(clippy::new_without_default, reason = "it is only for statics")]
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// This process's value.
    pub fn get(&self) -> &T {
        let (forks, mut slot) = (watch_forks(), self);
        loop {
            let generation = slot.0.get_or_init(|| {
                Box::new(Generation { forks, value: T::default(), child: Self::new() })
            });
            if generation.forks == forks {
                return &generation.value;
            }
            slot = &generation.child;
        }
    }
}
