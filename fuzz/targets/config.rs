//! The entry point for [`celer_fuzz::Config`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::Config| {
    input.check();
});
