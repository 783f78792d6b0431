//! Streams one reply.

use celer::{ChatRequest, Model};

fn main() -> celer::Result<()> {
    let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
    let request = model.prompter().chat(&ChatRequest::user("Why is the sky blue?"))?;
    for piece in model.generate(request)? {
        print!("{}", piece?.text);
    }
    Ok(())
}
