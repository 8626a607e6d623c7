//! Two simulated GPUs behind the C interfaces of CUDA, HIP and gdrcopy. For tests only.
//!
//! One shared library answers to all three names, so they share one machine. It is stricter
//! than the real thing: device addresses fault under the CPU, a copy reads and writes nothing
//! until it is waited for, a batch runs backwards, freed addresses come back at once, and misuse
//! or a leak fails the process. `weft-stand-ins` says how to use it.

/// Defines C functions whose bodies run on the locked machine, and fail with `?`.
/// Outputs are declared as references, so a caller must pass valid ones.
macro_rules! exports {
    ($gpu:ident; $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_variables)]
        extern "C" fn $name($($argument: $type),*) -> i32 {
            $crate::machine::call(stringify!($name), |$gpu| {
                $body;
                Ok(())
            })
        }
    )*};
}

mod allocations;
mod cuda;
mod cudarc;
mod gdrapi;
mod graphs;
mod hip;
mod kernels;
mod machine;
mod memory;
mod objects;
mod status;
mod streams;
mod thread;
mod vmm;
