//! The measurements that `weft bench` makes, and its reports.

mod distance;
mod idle;
mod limit;
mod measurement;
pub mod plot;
pub mod report;
mod run;
mod side;

pub use distance::Distance;
pub use limit::Limit;
pub use measurement::{Kind, Measurement, Threading, median};
