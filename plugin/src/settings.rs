//! Reading the settings, and telling the user of mistakes in them.

use std::sync::Once;

use weft_fabric::settings::Settings;

use crate::boundary::Result;

/// Reads the settings. A mistake in them is worth a message whatever the log level.
pub fn read() -> Result<Settings> {
    static TYPOS: Once = Once::new();
    TYPOS.call_once(|| {
        for variable in Settings::unknown_variables() {
            eprintln!("weft: {variable} is not a setting; `fi_info -g weft` lists them");
        }
    });
    Ok(Settings::from_env().inspect_err(announce)?)
}

/// Prints the first bad setting.
pub fn announce(error: &weft_fabric::Error) {
    static MISTAKE: Once = Once::new();
    if let weft_fabric::Error::Setting(message) = error {
        MISTAKE.call_once(|| eprintln!("weft: {message}"));
    }
}
