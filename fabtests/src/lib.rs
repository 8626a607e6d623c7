//! The weft command: conformance suite, benchmarks and diagnosis.
