//! Declarations of libfabric's C ABI, 1.17 to 2.6.
