//! Where progress and results are written.

use std::io::Write;
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};

use crate::Result;

/// A progress bar on standard error, which shows only on a terminal.
pub fn progress_bar(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {wide_msg}").unwrap();
    ProgressBar::new(steps as u64).with_style(style)
}

/// Where a report goes. It is opened before the run, so that a bad path costs no time.
pub struct Output(Box<dyn Write>);

impl Output {
    /// Whether `path` stands for standard output.
    pub fn is_stdout(path: &Option<impl AsRef<Path>>) -> bool {
        path.as_ref().is_some_and(|path| path.as_ref() == "-")
    }

    /// Creates the file at `path`, if there is one.
    pub fn create(path: &Option<impl AsRef<Path>>) -> Result<Output> {
        Ok(Output(match path.as_ref().map(AsRef::as_ref) {
            None => Box::new(std::io::sink()),
            Some(_) if Self::is_stdout(path) => Box::new(std::io::stdout()),
            Some(path) => Box::new(
                std::fs::File::create(path)
                    .map_err(|error| format!("cannot write {}: {error}", path.display()))?,
            ),
        }))
    }

    /// Where text for people goes: standard output, unless a report has taken that.
    pub fn for_people(stdout_is_taken: bool) -> Output {
        Output(if stdout_is_taken {
            Box::new(std::io::stderr())
        } else {
            Box::new(std::io::stdout())
        })
    }

    /// Writes `text` and a newline.
    pub fn line(&mut self, text: impl std::fmt::Display) -> Result<()> {
        Ok(writeln!(self.0, "{text}")?)
    }
}
