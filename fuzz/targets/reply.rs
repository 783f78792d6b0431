//! The entry point for [`celer_fuzz::Reply`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::Reply| {
    input.check();
});
