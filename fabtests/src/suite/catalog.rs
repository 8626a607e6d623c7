//! Every case, in the order in which they run.

use super::{Case, cases, reshaped, together};

/// All of them.
pub fn all() -> impl Iterator<Item = &'static Case> {
    cases::all().chain(reshaped::CASES).chain(together::CASES)
}

/// The case of that name.
pub fn find(name: &str) -> Option<&'static Case> {
    all().find(|case| case.name() == name)
}
