//! What the fuzz targets share.

pub mod rig;
pub mod script;

use arbitrary::Arbitrary;
use weft_prov_util::auth::Identity;

/// What someone in the middle does to a message.
#[derive(Arbitrary, Debug)]
pub enum Tampering {
    None,
    Flip { at: u16, bits: u8 },
    Truncate(u16),
    Append(Vec<u8>),
    Replace(Vec<u8>),
}

impl Tampering {
    pub fn apply(&self, message: &[u8]) -> Vec<u8> {
        let mut bytes = message.to_vec();
        match self {
            Self::None => {}
            Self::Flip { at, bits } => {
                bytes.iter_mut().skip((*at).into()).take(1).for_each(|byte| *byte ^= bits)
            }
            Self::Truncate(len) => bytes.truncate((*len).into()),
            Self::Append(more) => bytes.extend(more),
            Self::Replace(other) => bytes.clone_from(other),
        }
        bytes
    }
}

/// An endpoint's name and secrets. Nothing listens at its place.
pub fn identity(public: bool, job_key: bool) -> Identity {
    Identity::new(([127, 0, 0, 1], 1).into(), public, vec![job_key.into()]).unwrap()
}
