//! A table that exists only because callers do not check for NULL.

use libfabric_sys::fi_ops_collective;

use crate::boundary::unsupported;

pub static COLLECTIVES: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: unsupported!(fi_barrier: A B C),
    broadcast: unsupported!(fi_broadcast: A B C D E F G H I),
    alltoall: unsupported!(fi_alltoall: A B C D E F G H I J),
    allreduce: unsupported!(fi_allreduce: A B C D E F G H I J K),
    allgather: unsupported!(fi_allgather: A B C D E F G H I J),
    reduce_scatter: unsupported!(fi_reduce_scatter: A B C D E F G H I J K),
    reduce: unsupported!(fi_reduce: A B C D E F G H I J K L),
    scatter: unsupported!(fi_scatter: A B C D E F G H I J K),
    gather: unsupported!(fi_gather: A B C D E F G H I J K),
    msg: unsupported!(fi_collective: A B C D E F),
    barrier2: unsupported!(fi_barrier2: A B C D),
};
