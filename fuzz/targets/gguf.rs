//! The entry point for [`celer_fuzz::Gguf`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::Gguf| {
    input.check();
});
