//! The entry point for [`celer_fuzz::Template`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::Template| {
    input.check();
});
