//! Datagrams from an admitted peer, against the UDP device of such an endpoint.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| weft_efa::fuzz::datagrams(input));
