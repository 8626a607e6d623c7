//! The released counters that an endpoint always lists.

use weft::{Endpoint, Provider};

const NAMES: &str = "\
    shm_operations shm_bytes_sent shm_bytes_received shm_bytes_cross_copied tcp_operations
    tcp_bytes_sent tcp_bytes_received efa_operations efa_bytes_sent efa_bytes_received efa_eager
    efa_medium efa_long_cts efa_long_read efa_runt_read efa_read_nacks efa_reordered efa_not_ready
    efa_copies_at_once efa_copies_batched efa_copies_local_read efa_udp_retransmissions
    copies_gdrcopy bytes_gdrcopy copies_cuda bytes_cuda copies_rocm bytes_rocm copies_ipc
    bytes_ipc ipc_opens ipc_fallbacks ipc_mappings gpu_streams bytes_shared_staging
    unexpected_peak";

#[test]
fn every_counter_is_listed() {
    let listed = [Provider::Shm, Provider::Tcp, Provider::Efa]
        .map(|provider| Endpoint::builder().provider(provider).open().unwrap().counters().unwrap())
        .concat();
    for name in NAMES.split_whitespace() {
        assert!(listed.iter().any(|&(known, _)| known == name), "{name} is gone");
    }
}
