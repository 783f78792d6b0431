//! The entry point for [`celer_fuzz::Conversation`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: celer_fuzz::Conversation| {
    input.check();
});
