//! Declarations of libgdrapi, loaded at run time.
