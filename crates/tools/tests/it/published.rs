//! The dialects of published templates.

use celer_chat::Chat;
use celer_text_fixtures::byte_level;
use celer_text_fixtures::published::llama_cpp_templates;

#[test]
#[ignore = "needs llama.cpp's templates"]
fn llama_cpp_templates_round_trip_their_calls() {
    let mut rendering = 0;
    let mut passing = 0;
    for (name, template) in llama_cpp_templates() {
        let outcome = crate::round_trip::check(&template);
        let dialect = Chat::new(byte_level(&[], &[]), template).unwrap().dialect();
        match &outcome {
            None => println!("{name} ({dialect}): renders no call"),
            Some(Ok(())) => println!("{name} ({dialect}): passes"),
            Some(Err(fault)) => println!("{name} ({dialect}): FAILS: {fault}"),
        }
        rendering += usize::from(outcome.is_some());
        passing += usize::from(outcome == Some(Ok(())));
    }
    println!("{passing} of the {rendering} templates that render a call pass");
    assert!(passing >= 60);
}
