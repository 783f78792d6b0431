//! The chat page in real browsers, against the `celer` binary that the tests have built.

use std::process::Command;

use anyhow::{Context, Result};

use crate::outcome::Outcome;
use crate::process;
use crate::runner::{Inputs, Job, JobRunner};

const CHECKS: &str = "crates/server/checks";
/// Each browser with its WebDriver server.
const BROWSERS: [[&str; 2]; 2] = [["chromium", "chromedriver"], ["firefox", "geckodriver"]];

pub(crate) fn in_browsers(runner: &JobRunner) -> Result<Outcome> {
    let workspace = runner.workspace;
    let mut inputs = Inputs::default();
    for program in BROWSERS.into_iter().flatten() {
        if !process::starts(&mut Command::new(program)) {
            return Ok(Outcome::Skipped(format!("needs {program} on the PATH: see docs/chat-page.md")));
        }
        inputs.version(&mut Command::new(program));
    }
    if process::read(Command::new("python3").args(["-c", "import selenium"])).is_err() {
        return Ok(Outcome::skipped("needs Selenium: pip install selenium"));
    }

    let mut programs = runner.test_binaries()?.iter().flat_map(|binary| &binary.programs);
    let celer = programs.find(|program| program.ends_with("celer")).context("the tests built no `celer`")?;
    inputs.executable(celer);
    for file in
        workspace.files.iter().filter(|file| file.starts_with(CHECKS) || file.starts_with("testdata/"))
    {
        inputs.file(&workspace.root.join(file));
    }

    let job = |[browser, _]: [&str; 2]| {
        let mut command = Command::new("python3");
        command.current_dir(workspace.root.join(CHECKS));
        command.args(["-B", "-m", "page", browser, "--celer"]).arg(celer);
        Job::new(format!("the page in {browser}"), command, inputs.clone())
    };
    runner.run(BROWSERS.map(job).into())
}
