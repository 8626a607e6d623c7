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

/// What the copy kernel has done on one GPU.
#[derive(Clone, Copy, Default)]
pub(crate) struct KernelCounters {
    copies: u64,
    bytes: u64,
    pub launches: u64,
    pub revocations: u64,
    /// Copies within the GPU that went through the host instead.
    pub bounced: u64,
}

impl KernelCounters {
    pub fn count(&mut self, len: usize) {
        self.copies += u64::from(len > 0);
        self.bytes += len as u64;
    }

    /// The name of each counter, and its sum over `all`.
    pub fn total(all: impl Iterator<Item = Self> + Clone) -> [(&'static str, u64); 5] {
        let sum = |field: fn(Self) -> u64| all.clone().map(field).sum();
        [
            ("copies_kernel", sum(|counters| counters.copies)),
            ("bytes_kernel", sum(|counters| counters.bytes)),
            ("kernel_launches", sum(|counters| counters.launches)),
            ("kernel_revocations", sum(|counters| counters.revocations)),
            ("copies_through_host", sum(|counters| counters.bounced)),
        ]
    }
}
