//! The table in `docs/settings.md` is the code's own list of settings.

use std::{env, fs};

use weft_fabric::settings::DECLARATIONS;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");
const HEAD: &str = "| Setting | Default | Meaning |\n|---|---|---|\n";

#[test]
fn the_manual_lists_every_setting() {
    let rows = DECLARATIONS.iter().map(|setting| {
        let default = match setting.default {
            "" => "unset".into(),
            default => format!("`{default}`"),
        };
        format!("| `{}` | {default} | {} |\n", setting.variable(), setting.help)
    });
    let page = fs::read_to_string(PAGE).unwrap();
    let (before, rest) = page.split_once(HEAD).expect("the page has the table");
    let after = &rest[rest.find("\n\n").expect("a blank line follows the table") + 1..];
    let wanted = [before, HEAD, &rows.collect::<String>(), after].concat();

    if env::var_os("WEFT_UPDATE_DOCS").is_some() {
        fs::write(PAGE, wanted).unwrap();
    } else {
        let remedy = "WEFT_UPDATE_DOCS=1 cargo test -p weft --test settings";
        assert!(page == wanted, "docs/settings.md is out of date; run `{remedy}`");
    }
}
