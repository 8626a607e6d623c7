//! The cases, one file per topic, and what they all use.

mod address;
mod atomic;
mod atomic_model;
mod completion;
mod counter;
mod endpoint;
mod event;
mod fault;
mod flood;
mod getinfo;
mod gpu;
mod gpu_lifetime;
mod guest;
mod leaving;
mod lifetime;
mod matching;
mod message;
mod multi_recv;
mod order;
mod peek;
mod peer_loss;
mod region;
mod rma;
mod route;
mod scale;
mod stranger;
mod thread;
mod together;
mod wait;

use super::Case;

pub fn all() -> impl Iterator<Item = &'static Case> {
    [
        getinfo::CASES,
        endpoint::CASES,
        address::CASES,
        message::CASES,
        matching::CASES,
        peek::CASES,
        multi_recv::CASES,
        completion::CASES,
        rma::CASES,
        region::CASES,
        atomic::CASES,
        order::CASES,
        counter::CASES,
        event::CASES,
        wait::CASES,
        thread::CASES,
        route::CASES,
        lifetime::CASES,
        leaving::CASES,
        peer_loss::CASES,
        flood::CASES,
        stranger::CASES,
        guest::CASES,
        scale::CASES,
        gpu::CASES,
        gpu_lifetime::CASES,
        together::CASES,
    ]
    .into_iter()
    .flatten()
}

mod prelude {
    pub use libfabric_sys::*;

    pub use crate::api::*;
    pub use crate::job::{Rank, each};
    pub use crate::node::{Node, Setup};
    pub use crate::suite::Case;
    pub use crate::text::{KIB, MIB};

    /// Both kinds of message.
    pub const MESSAGES: u64 = FI_MSG | FI_TAGGED;

    /// No tag, then a tag: for scripts that hold for both kinds of message.
    pub const TAGS: [Option<u64>; 2] = [None, Some(0x8000_0001_0000_0007)];

    /// Completion data that needs all of its 8 bytes.
    pub const DATA: u64 = 0xfedc_ba98_7654_3210;

    /// One size for each likely protocol.
    pub const FEW_SIZES: [usize; 6] = [0, 8, 1001, 12 * KIB + 1, 100 * KIB + 3, MIB + 5];

    /// Sizes on both sides of every likely switch of protocol, and odd ones in between.
    pub fn sizes() -> Vec<usize> {
        let switches = [40, 4 * KIB, 8 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 256 * KIB, MIB];
        let mut sizes = vec![0, 1, 8, 64, 105, 257, 1001, 100_003, 3 * MIB + 17];
        sizes.extend(switches.into_iter().flat_map(|size| [size - 1, size, size + 1]));
        sizes.sort();
        sizes
    }

    /// The sizes that `node` can inject.
    pub fn inject_sizes(node: &Node) -> Vec<usize> {
        let limit = node.info.tx().inject_size.min(MIB);
        sizes().into_iter().filter(|&size| size < limit).chain([limit]).collect()
    }

    /// Returns once the earlier sends of the rank before this one have arrived, matched or not.
    /// Every rank calls it.
    #[track_caller]
    pub fn flush(node: &Node) {
        node.trade(0, 0x7fff_ffff_ffff_ffff);
        node.rank.barrier();
    }

    /// Fails unless the completion has all of the flags `set` and none of `clear`.
    #[track_caller]
    pub fn assert_flags(completion: &Completion, set: u64, clear: u64) {
        let flags = completion.flags;
        assert!(
            flags & (set | clear) == set,
            "flags {flags:#x} need {set:#x} and none of {clear:#x}"
        );
    }
}
