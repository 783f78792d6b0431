//! Streams one reply, from the model that the first argument names.

use std::io::Write;

use celer::{ChatEvent, Conversation, Model};

fn main() -> celer::Result<()> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let model = Model::load(name)?;
    for event in model.chat(&Conversation::user("Why is the sky blue?"))? {
        if let ChatEvent::Text(text) = event? {
            print!("{text}");
            std::io::stdout().flush()?;
        }
    }
    Ok(())
}
