//! A program that registers a model of its own and offers the whole `celer` command for it.
//!
//! Started under the name `celer`, it is that program. Started by `cargo test`, it runs itself under that name.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode, Output};
use std::{env, fs};

use celer::plugin::layers::{Attention, Decoder, Mlp};
use celer::plugin::{Architecture, Config, Graph, Value, Weights, inventory};

inventory::submit!(Architecture::new(&["my_llama"], build));

fn build(g: &mut Graph, config: &Config, w: Weights) -> celer::Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let (attention, mlp) = (Attention::new(config)?, Mlp::new(config)?);

    let mut x = decoder.embed(g)?;
    for layer in decoder.layers() {
        x = decoder.layer(g, x, &layer, &attention, &mlp)?;
    }
    decoder.head(g, x)
}

fn main() -> ExitCode {
    if env::args_os().next().is_some_and(|name| name == "celer") {
        return celer_cli::main();
    }
    only_this_program_runs_its_model();
    println!("test only_this_program_runs_its_model ... ok");
    ExitCode::SUCCESS
}

fn only_this_program_runs_its_model() {
    let llama = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/oracle/tiny/llama");
    let renamed = tempfile::tempdir().unwrap();
    copy_as_my_llama(&llama, renamed.path());
    let stock_program = Path::new(env!("CARGO_BIN_EXE_celer"));

    let refused = generate(stock_program, renamed.path());
    assert_eq!(refused.status.code(), Some(1), "{refused:?}");
    assert!(String::from_utf8_lossy(&refused.stderr).contains("my_llama"), "{refused:?}");

    let own = generate(&env::current_exe().unwrap(), renamed.path());
    assert!(own.status.success() && own.stderr.starts_with(b"note: using cpu: "), "{own:?}");
    assert!(own.stdout.len() > 1 && own.stdout == generate(stock_program, &llama).stdout, "{own:?}");
}

fn copy_as_my_llama(from: &Path, to: &Path) {
    let mut config: serde_json::Value =
        serde_json::from_slice(&fs::read(from.join("config.json")).unwrap()).unwrap();
    config["model_type"] = "my_llama".into();
    fs::write(to.join("config.json"), config.to_string()).unwrap();
    for file in from.read_dir().unwrap().map(Result::unwrap) {
        if file.file_name() != "config.json" {
            fs::copy(file.path(), to.join(file.file_name())).unwrap();
        }
    }
}

fn generate(program: &Path, model: &Path) -> Output {
    let mut command = Command::new(program);
    command.arg0("celer").env_clear().env("HF_HUB_OFFLINE", "1");
    command
        .args("generate --backend cpu -p Hello -n 20 --ignore-eos --temp 3 --seed 1 -m".split(' '))
        .arg(model);
    command.output().unwrap()
}
