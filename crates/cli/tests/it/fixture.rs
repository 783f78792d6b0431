//! Runs the binary in a folder of its own, with an empty environment and no network.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;
use walkdir::WalkDir;

pub(crate) fn tiny(case: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/oracle/tiny").join(case)
}

/// The names of the embedders and rerankers, as [`tiny`] takes them.
pub(crate) fn pooled_cases() -> Vec<String> {
    let folders = tiny("../pooled").read_dir().unwrap();
    folders.map(|folder| format!("../pooled/{}", folder.unwrap().file_name().display())).collect()
}

/// The names of the models that see.
pub(crate) fn vision_cases() -> Vec<String> {
    let folders = tiny("../vision").read_dir().unwrap();
    let names = folders.map(|folder| folder.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name != "pictures").collect()
}

/// A working folder, with a copy of one reference checkpoint in `model`.
pub(crate) struct Place(TempDir);

#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Place {
    pub(crate) fn with(case: &str) -> Self {
        let place = Self(tempfile::Builder::new().prefix("celer é ").tempdir().unwrap());
        place.copy(case, "model");
        place
    }

    pub(crate) fn copy(&self, case: &str, to: &str) {
        let from = tiny(case);
        for file in WalkDir::new(&from).into_iter().map(Result::unwrap).filter(|file| file.path().is_file()) {
            let name = file.path().strip_prefix(&from).unwrap();
            self.write(&format!("{to}/{}", name.display()), fs::read(file.path()).unwrap());
        }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// Changes one of the model's JSON files.
    pub(crate) fn edit(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let name = format!("model/{name}");
        let mut value = serde_json::from_slice(&self.read(&name)).unwrap();
        change(&mut value);
        self.write(&name, value.to_string());
    }

    /// The arguments are split at spaces. A command that runs a model runs it on the CPU unless they say otherwise.
    pub(crate) fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_celer"));
        command.args(args.split_whitespace()).current_dir(self.0.path()).env_clear();
        command.env("HF_HOME", self.path("home")).env("HF_HUB_OFFLINE", "1");
        let runs_model =
            ["run", "batch", "generate", "chat", "embed", "inspect", "logit-trace", "bench", "doctor"];
        if runs_model.iter().any(|name| args.starts_with(name)) && !args.contains("--backend") {
            command.args(["--backend", "cpu"]);
        }
        command
    }

    /// Like [`run`](Self::run), with a pipe for stdin that holds `input`.
    pub(crate) fn pipe(&self, input: impl AsRef<[u8]>, args: &str) -> Run {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(input.as_ref()).unwrap();
        drop(writer);
        Run::of(self.command(args).stdin(reader))
    }

    pub(crate) fn run(&self, args: &str) -> Run {
        Run::of(&mut self.command(args))
    }
}

impl Run {
    pub(crate) fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let stdout = String::from_utf8(output.stdout).unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        Self { code: output.status.code(), stdout, stderr }
    }

    /// Its stdout, if it succeeded.
    #[track_caller]
    pub(crate) fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Asserts this exit status, and one error that holds all of `words`.
    #[track_caller]
    pub(crate) fn fails(&self, code: i32, words: &[&str]) {
        let errors: Vec<_> = self.stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(self.code == Some(code) && errors.len() == 1, "{self:?}");
        assert!(words.iter().all(|word| errors[0].contains(word)), "{words:?} in {}", errors[0]);
    }
}

pub(crate) fn keys(object: &Value) -> Vec<&str> {
    object.as_object().unwrap().keys().map(String::as_str).collect()
}
