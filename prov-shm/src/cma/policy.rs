//! Which buffers are copied between the processes, as the settings say.

use weft_fabric::settings::Settings;

#[derive(Clone, Copy)]
pub enum Policy {
    Never,
    /// Those of this length or more.
    From(usize),
    /// Those for which that is quicker than the ring.
    Estimated,
}

impl Policy {
    pub fn of(settings: &Settings) -> Self {
        match settings.cross_copy {
            true => settings.cross_copy_from.map_or(Self::Estimated, Self::From),
            false => Self::Never,
        }
    }
}
