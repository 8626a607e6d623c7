//! Saying which attribute asks for more than Weft has.

use std::fmt::Display;

use crate::names::{self, Names};

/// Why attributes cannot be met. It names the field, and the value in it.
pub struct Unmet(pub String);

pub type Result<T = ()> = std::result::Result<T, Unmet>;

pub fn offer_if(condition: bool, otherwise: &str) -> Result {
    if condition { Ok(()) } else { Err(Unmet(otherwise.into())) }
}

pub fn at_most<T: PartialOrd + Display>(field: &str, asked: T, limit: T) -> Result {
    if asked <= limit {
        return Ok(());
    }
    Err(Unmet(format!("{field} is {asked}, and at most {limit} is supported")))
}

pub fn only_flags(field: &str, asked: u64, offered: u64, names: Names) -> Result {
    match asked & !offered {
        0 => Ok(()),
        other => Err(Unmet(format!(
            "{field} has {}, which is not supported",
            names::of_flags(other, names)
        ))),
    }
}

pub fn unsupported(field: &str, asked: impl Into<i64>, names: Names) -> Unmet {
    Unmet(format!("{field} is {}, which is not supported", names::of_value(asked, names)))
}
