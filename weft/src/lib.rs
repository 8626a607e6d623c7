//! Tagged messages and RMA between processes, from host or GPU memory.
