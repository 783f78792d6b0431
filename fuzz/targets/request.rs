//! The entry point for [`celer_fuzz::Request`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::Request| {
    input.check();
});
