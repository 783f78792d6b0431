//! The entry point for [`celer_fuzz::Tokenizer`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::Tokenizer| {
    input.check();
});
