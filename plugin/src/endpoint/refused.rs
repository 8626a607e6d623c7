//! A table that exists only because callers do not check for NULL.

use libfabric_sys::fi_ops_collective;

use crate::boundary::unsupported;

pub static COLLECTIVES: fi_ops_collective = fi_ops_collective {
    size: size_of::<fi_ops_collective>(),
    barrier: unsupported!(A B C),
    broadcast: unsupported!(A B C D E F G H I),
    alltoall: unsupported!(A B C D E F G H I J),
    allreduce: unsupported!(A B C D E F G H I J K),
    allgather: unsupported!(A B C D E F G H I J),
    reduce_scatter: unsupported!(A B C D E F G H I J K),
    reduce: unsupported!(A B C D E F G H I J K L),
    scatter: unsupported!(A B C D E F G H I J K),
    gather: unsupported!(A B C D E F G H I J K),
    msg: unsupported!(A B C D E F),
    barrier2: unsupported!(A B C D),
};
