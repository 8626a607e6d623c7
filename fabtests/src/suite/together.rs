//! Many cases in one pair of processes, since a real GPU is far slower to start than they are.

use super::{Case, cases};
use crate::job::{Rank, each};

pub const CASES: &[Case] = &[case!(gpu_cases).weft_only().any_device_memory().one_host().slow(300)];

/// These end a rank, by killing it or by skipping, change its surroundings for good, or rely on no
/// timer being due.
const EXCLUDED: [&str; 5] = [
    "host/containers_share_a_folder",
    "gpu_lifetime/death_unmaps",
    "gpu_lifetime/kernel_waits_for_the_message",
    "gpu_lifetime/kernel_fills_the_gpu_and_waits",
    "completion/delivery_waits_for_the_receiver",
];

fn gpu_cases(rank: Rank) {
    let placement = rank.job().placement;
    let cases = cases::all().filter(|case| case.suits(placement) && case.can_share_ranks());
    for name in each(cases.map(Case::name).filter(|name| !EXCLUDED.contains(&&**name))) {
        (cases::all().find(|case| case.name() == name).unwrap().script)(rank);
        rank.leave();
    }
}
