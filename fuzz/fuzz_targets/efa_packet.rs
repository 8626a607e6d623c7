//! EFA RDM packets from a peer, against an endpoint with operations under way.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| weft_efa::fuzz::packets(input));
