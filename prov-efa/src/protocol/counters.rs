//! The counters that only this transport has. Each link keeps its own [`Traffic`].

use weft_fabric::Access;
use weft_fabric::transport::Traffic;

use super::choice::Method;

macro_rules! counters {
    ($($name:ident),*) => {
        #[derive(Default)]
        pub struct Counters { $(pub $name: u64,)* }

        impl Counters {
            pub fn report(&self, report: &mut dyn FnMut(&'static str, u64)) {
                $(report(concat!("efa_", stringify!($name)), self.$name);)*
            }
        }
    };
}

counters! {
    eager, medium, long_cts, long_read, runt_read,
    read_nacks, reordered, not_ready, copies_at_once, copies_batched, copies_local_read,
    rdma_reads, rdma_writes
}

impl Counters {
    /// Counts a read or a write of `len` bytes that the card has carried out.
    pub fn count_rdma(&mut self, link: &mut Traffic, access: Access, len: usize) {
        let (operations, bytes) = match access {
            Access::WRITE => (&mut self.rdma_writes, &mut link.bytes_sent),
            _ => (&mut self.rdma_reads, &mut link.bytes_received),
        };
        *operations += 1;
        *bytes += len as u64;
    }

    /// Counts a message or a write of `len` bytes.
    #[inline]
    pub fn count_sent(&mut self, link: &mut Traffic, method: Method, len: usize) {
        link.bytes_sent += len as u64;
        *match method {
            Method::Eager => &mut self.eager,
            Method::Medium => &mut self.medium,
            Method::LongCts(_) => &mut self.long_cts,
            Method::LongRead => &mut self.long_read,
            Method::RuntRead(_) => &mut self.runt_read,
        } += 1;
    }
}
