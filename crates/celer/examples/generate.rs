//! Streams one reply, from the model that the first argument names.

use std::io::Write;

use celer::{ChatRequest, Model};

fn main() -> celer::Result<()> {
    let name = std::env::args().nth(1).unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let model = Model::load(name)?;
    let request = model.prompter().chat(&ChatRequest::user("Why is the sky blue?"))?;
    for piece in model.generate(request)? {
        print!("{}", piece?.text);
        std::io::stdout().flush()?;
    }
    Ok(())
}
