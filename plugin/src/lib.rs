//! Weft behind libfabric's C ABI.
