//! Packs the provider files into the command when `cargo install --git` builds it, since Cargo
//! installs programs and nothing else. In every other build this does nothing.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("..");

    let mut entries = String::new();
    // Cargo leaves this mark in the checkouts that it makes, and never changes them.
    if root.join(".cargo-ok").exists() {
        for file in build_provider_files(&root, &out)?.read_dir()? {
            let (path, name) = file.map(|file| (file.path(), file.file_name()))?;
            if name.to_string_lossy().ends_with("_fi.so") {
                entries += &format!("({name:?}, include_bytes!({path:?})),");
            }
        }
    }
    Ok(fs::write(out.join("carried.rs"), format!("&[{entries}]"))?)
}

/// Returns the folder that holds them.
fn build_provider_files(root: &Path, out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.current_dir(root).args(["build", "--locked", "-p", "weft*-fi", "--target", &target]);
    cargo.args((profile == "release").then_some("--release"));
    // The outer build holds the lock on its own folders.
    cargo.env("CARGO_TARGET_DIR", out).env("CARGO_BUILD_BUILD_DIR", out);
    match cargo.status()?.success() {
        true => Ok(out.join(target).join(profile)),
        false => Err("the provider files did not build".into()),
    }
}
