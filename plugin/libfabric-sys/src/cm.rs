//! `rdma/fi_cm.h`: multicast groups.

use crate::{fi_addr_t, fid};

structs! {
    /// A multicast group.
    struct fid_mc { fid: fid, fi_addr: fi_addr_t, }
}
