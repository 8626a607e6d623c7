//! How many copies and bytes took each path.

/// A way for bytes to travel.
#[derive(Clone, Copy)]
pub(crate) enum Path {
    Gdrcopy,
    Cuda,
    Rocm,
    Ipc,
}

/// The names of each path's two counters, in the order of [`Path`].
const NAMES: [[&str; 2]; 4] = [
    ["copies_gdrcopy", "bytes_gdrcopy"],
    ["copies_cuda", "bytes_cuda"],
    ["copies_rocm", "bytes_rocm"],
    ["copies_ipc", "bytes_ipc"],
];

#[derive(Default)]
pub(crate) struct Counters {
    paths: [[u64; 2]; 4],
    /// Exports and imports that failed, leaving the caller to stage.
    pub ipc_fallbacks: u64,
}

impl Counters {
    pub fn count(&mut self, path: Path, len: usize) {
        let [copies, bytes] = &mut self.paths[path as usize];
        *copies += 1;
        *bytes += len as u64;
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
        let paths = NAMES.into_iter().flatten().zip(self.paths.into_iter().flatten());
        paths.chain([("ipc_fallbacks", self.ipc_fallbacks)])
    }
}
