//! Kinds of memory: classify, copy, share between processes.
