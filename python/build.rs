//! Builds the `weft` command and the provider files for the wheel to carry, under the `carry` feature.
//! `WEFT_PREBUILT` may name a folder that has them already.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var_os("CARGO_FEATURE_CARRY").is_none() {
        return Ok(());
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    // A file that does not exist has this run every time, and Cargo then finds what is out of date.
    println!("cargo::rerun-if-changed={}", out.join("never").display());
    let built = match env::var_os("WEFT_PREBUILT") {
        Some(folder) => folder.into(),
        None => build(&out.join("target"))?,
    };

    let bin = out.join("bin");
    if bin.exists() {
        fs::remove_dir_all(&bin)?;
    }
    fs::create_dir(&bin)?;
    fs::copy(built.join("weft"), bin.join("weft"))?;
    for file in built.read_dir()? {
        let name = file?.file_name();
        if name.to_string_lossy().ends_with("_fi.so") {
            fs::copy(built.join(&name), bin.join(&name))?;
        }
    }
    Ok(())
}

/// Returns the folder that holds them.
fn build(target_dir: &Path) -> Result<PathBuf, Box<dyn Error>> {
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["build", "--locked", "-p", "weft-fabtests", "-p", "weft*-fi", "--target", &target]);
    cargo.args((profile == "release").then_some("--release"));
    // The outer build holds the lock on its own folders.
    cargo.env("CARGO_TARGET_DIR", target_dir).env("CARGO_BUILD_BUILD_DIR", target_dir);
    cargo.env("CARGO_PROFILE_RELEASE_STRIP", "true");
    match cargo.status()?.success() {
        true => Ok(target_dir.join(target).join(profile)),
        false => Err("the command and the provider files did not build".into()),
    }
}
