//! How endpoints name each other.

use std::fmt;
use std::str::FromStr;

use weft_fabric::address;

use crate::Error;

/// The name of an endpoint, to pass to its peers as bytes or as text.
///
/// Both forms hold the token that admits their bearer, so keep them within the job. The `Debug`
/// form leaves the token out.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address(pub(crate) address::Address);

impl Address {
    /// The length of the binary form.
    pub const LEN: usize = address::Address::LEN;

    /// The binary form, which is also what `fi_getname` gives and `fi_av_insert` takes.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        self.0.to_bytes()
    }

    /// Reads the binary form.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        address::Address::from_bytes(bytes).map(Self).map_err(Error::refused)
    }
}

/// The binary form in hexadecimal.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let byte = |at: usize| u8::from_str_radix(text.get(at..at + 2)?, 16).ok();
        let bytes: Option<Vec<u8>> = (0..text.len()).step_by(2).map(byte).collect();
        Self::from_bytes(&bytes.unwrap_or_default())
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
