//! The entry point for [`celer_fuzz::Environment`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::Environment| {
    input.check();
});
