//! Reading the settings, and telling the user of mistakes in them.

use std::sync::Once;

use weft_fabric::settings::Settings;

use crate::boundary::Result;

/// Reads the settings. A mistake in them is worth a message whatever the log level.
pub fn read() -> Result<Settings> {
    static NAMES: Once = Once::new();
    let settings = Settings::from_env().inspect_err(announce)?;
    NAMES.call_once(|| {
        for misnamed in Settings::misnamed_variables() {
            eprintln!("weft: {misnamed}");
        }
    });
    Ok(settings)
}

/// Prints the first bad setting.
pub fn announce(error: &weft_fabric::Error) {
    static MISTAKE: Once = Once::new();
    if let weft_fabric::Error::Setting(message) = error {
        MISTAKE.call_once(|| eprintln!("weft: {message}"));
    }
}
