//! Real models through the server, against the Python libraries that people use for retrieval and evaluation.

use std::process::Command;

use anyhow::Result;

use crate::outcome::Outcome;
use crate::process;
use crate::runner::JobRunner;

const SCRIPTS: [&str; 3] = ["vectors.py", "retrieval.py", "evaluation.py"];
const IMPORTS: &str = "import langchain_cohere, langchain_openai, lm_eval, sentence_transformers";

pub(crate) fn with_real_models(JobRunner { workspace, .. }: &JobRunner) -> Result<Outcome> {
    if !Command::new("python3").args(["-c", IMPORTS]).output().is_ok_and(|output| output.status.success()) {
        return Ok(Outcome::skipped(
            "needs Python: pip install sentence-transformers langchain-openai langchain-cohere 'lm-eval[api,hf]'",
        ));
    }
    process::run(&mut workspace.cargo(&["build", "--release", "--package=cli"]))?;
    for script in SCRIPTS {
        let path = format!("crates/server/checks/{script}");
        process::run(Command::new("python3").current_dir(&workspace.root).arg(path))?;
    }
    Ok(Outcome::Passed)
}
