//! The entry point for [`celer_fuzz::Weights`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::Weights| {
    input.check();
});
