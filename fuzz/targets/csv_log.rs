//! The entry point for [`celer_fuzz::CsvLog`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::CsvLog| {
    input.check();
});
