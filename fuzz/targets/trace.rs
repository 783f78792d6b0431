//! The entry point for [`celer_fuzz::Trace`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::Trace| {
    input.check();
});
