//! The entry point for [`celer_fuzz::Adapter`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::Adapter| {
    input.check();
});
