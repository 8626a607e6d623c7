//! Prints the directory to put on `LD_LIBRARY_PATH` for one set of stand-in GPU libraries.

use std::process::ExitCode;

use weft_stand_ins::StandIn;

fn main() -> ExitCode {
    let name = std::env::args().nth(1).unwrap_or_default();
    let Some(stand_in) = StandIn::ALL.into_iter().find(|stand_in| stand_in.name() == name) else {
        eprintln!("usage: weft-stand-ins {}", StandIn::ALL.map(StandIn::name).join("|"));
        return ExitCode::FAILURE;
    };
    println!("{}", stand_in.directory().display());
    ExitCode::SUCCESS
}
