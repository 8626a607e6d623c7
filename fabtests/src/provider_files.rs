//! Where the files are that libfabric must load.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::path::{Path, PathBuf};
use std::{env, fs, io, process};

use crate::Result;

/// The file that holds all of Weft. The others need it beside them.
pub const MAIN_FILE: &str = "libweft_fi.so";

/// The file that gives Weft the name in `FI_WEFT_ALIAS`.
pub const ALIAS_FILE: &str = "libweft_alias_fi.so";

/// The names and contents of the files that `build.rs` packed, if it did.
const CARRIED: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/carried.rs"));

/// Whether `folder` has them.
pub fn are_in(folder: &Path) -> bool {
    folder.join(MAIN_FILE).is_file()
}

/// Whether `folder` has them, with [`ALIAS_FILE`].
pub fn have_alias(folder: &Path) -> bool {
    are_in(folder) && folder.join(ALIAS_FILE).is_file()
}

/// The folder of those that were installed together with this program.
pub fn installed() -> Option<PathBuf> {
    let lib = env::current_exe().ok()?.parent()?.parent()?.join("lib");
    let debian = format!("{}-linux-gnu/libfabric", env::consts::ARCH);
    [lib.join("libfabric"), lib.join(debian)].into_iter().find(|folder| are_in(folder))
}

/// The folder of those that belong to this program, wherever it came from.
pub fn find() -> Result<PathBuf> {
    if !CARRIED.is_empty() {
        return unpack(CARRIED, &cache()?).map_err(|error| {
            format!("cannot unpack the provider files ({error}); set XDG_CACHE_HOME").into()
        });
    }
    let program = env::current_exe()?;
    let built_beside = program.parent().filter(|folder| are_in(folder)).map(Path::to_owned);
    built_beside.or_else(installed).ok_or_else(|| {
        format!(
            "no {MAIN_FILE} was installed with {}; run `scripts/install.sh PREFIX` in Weft's \
             source and use PREFIX/bin/weft, or name the file's folder in FI_PROVIDER_PATH",
            program.display()
        )
        .into()
    })
}

fn cache() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let cache = chosen.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(cache.ok_or("set HOME or XDG_CACHE_HOME, for the provider files")?.join("weft"))
}

/// Writes `files` to a folder that is named for their contents, unless they are there.
fn unpack(files: &[(&str, &[u8])], cache: &Path) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    files.hash(&mut hasher);
    let folder = cache.join(format!("{:016x}", hasher.finish()));
    fs::create_dir_all(&folder)?;
    for (name, contents) in files.iter().filter(|(name, _)| !folder.join(name).exists()) {
        // Ranks on many hosts may be doing this at once, and none must load half a file.
        let draft = folder.join(format!(".{:x}", RandomState::new().hash_one(process::id())));
        fs::write(&draft, contents)?;
        fs::rename(draft, folder.join(name))?;
    }
    Ok(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_build_unpacks_to_its_own_folder() {
        let cache = env::temp_dir().join(format!("weft-unpack-{}", process::id()));
        let [old, new, again] =
            [b"old", b"new", b"old"].map(|bytes| unpack(&[(MAIN_FILE, bytes)], &cache).unwrap());
        assert_eq!(old, again);
        assert_eq!([old, new].map(|f| fs::read(f.join(MAIN_FILE)).unwrap()), [b"old", b"new"]);
        fs::remove_dir_all(cache).unwrap();
    }
}
