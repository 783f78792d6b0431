//! `cargo xtask new-model`: a family's crate, linked and documented, that starts out as Llama.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::workspace::Workspace;

const MANIFEST: &str = r#"[package]
name = "celer-FOLDER"
description = "The MODEL_TYPE family"
version.workspace = true
edition.workspace = true
rust-version.workspace = true
license.workspace = true
publish.workspace = true

[lib]
test = false
doctest = false

[dependencies]
celer-core.workspace = true
celer-layers.workspace = true

[dev-dependencies]
celer.workspace = true
safetensors.workspace = true

[lints]
workspace = true
"#;

const LIBRARY: &str = r##"//! The `MODEL_TYPE` family. It starts out as Llama, so replace this link with the family's own paper.
//!
//! Paper: <https://arxiv.org/abs/2302.13971>

use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Decoder, Mlp, Result};

const NAME: &str = "MODEL_TYPE";
const DEFAULTS: &str = r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}"#;

inventory::submit!(Architecture::new(&[NAME], build).with_defaults(DEFAULTS));

fn build(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    let decoder = Decoder::new(config, w)?;
    let attention = Attention::new(config)?;
    let mlp = Mlp::new(config)?;

    let mut x = decoder.embed(g)?;
    for layer in decoder.layers() {
        x = decoder.layer(g, x, &layer, &attention, &mlp)?;
    }
    decoder.head(g, x)
}
"##;

const TEST: &str = r#"//! Holds this family against its reference logits.

use celer::{LoadOptions, Loader, Precision, Result, Settings};
use safetensors::SafeTensors;

const CASE: &str = "../../../testdata/oracle/tiny/MODEL_TYPE";

#[test]
#[ignore = "needs reference logits: see docs/adding-a-model.md"]
fn logits_match_the_reference() -> Result<()> {
    let file = std::fs::read(format!("{CASE}/expected.safetensors"))?;
    let file = SafeTensors::deserialize(&file)?;
    let words = |name| file.tensor(name).map(|tensor| tensor.data().as_chunks::<4>().0.iter().copied());
    let tokens: Vec<_> = words("tokens")?.map(u32::from_le_bytes).collect();
    let expected: Vec<_> = words("logits")?.map(f32::from_le_bytes).collect();

    let mut options = LoadOptions::new(Settings::default());
    (options.backend, options.precision) = (Some("cpu".into()), Precision::F32);
    options.score_width = tokens.len();
    Loader::open(CASE, options)?.engine()?.score(&[&tokens], tokens.len(), |_, position, logits| {
        let expected = &expected[position * logits.len()..][..logits.len()];
        let distance: f32 = logits.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (distance / expected.iter().map(|b| b * b).sum::<f32>()).sqrt();
        assert!(error <= 1e-4, "the error at position {position} is {error}");
        Ok(())
    })
}
"#;

pub(crate) fn run(workspace: &Workspace, name: &str) -> Result<()> {
    let model_type = name.replace('-', "_");
    let is_word =
        |word: &str| !word.is_empty() && word.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit());
    ensure!(
        name.len() <= 40 && model_type.split('_').all(is_word),
        "`{name}` must be a model type of up to 40 lower-case letters, digits and underscores, such as glm4_moe"
    );
    let folder = model_type.replace('_', "-");
    let (package, path) = (format!("celer-{folder}"), format!("crates/models/{folder}"));
    let taken =
        workspace.root.join(&path).exists() || workspace.packages.iter().any(|known| known.name == package);
    ensure!(!taken, "{package} already exists");

    // Every edit is worked out before the first is written, so that a failure changes nothing.
    let read = |file: &str| {
        fs::read_to_string(workspace.root.join(file)).with_context(|| format!("can't read {file}"))
    };
    let page = read("docs/models.md")?;
    ensure!(!page.contains(&format!("`{model_type}`")), "docs/models.md lists `{model_type}` already");
    let fill = |template: &str| template.replace("FOLDER", &folder).replace("MODEL_TYPE", name);
    let mut files = vec![
        (format!("{path}/Cargo.toml"), fill(MANIFEST)),
        (format!("{path}/src/lib.rs"), fill(LIBRARY)),
        (format!("{path}/tests/it/main.rs"), fill(TEST)),
    ];
    for (file, sibling, line) in [
        ("Cargo.toml", "{ path = \"crates/models/", format!("{package} = {{ path = \"{path}\" }}")),
        ("crates/celer/Cargo.toml", "celer-llama3.", format!("{package}.workspace = true")),
        ("crates/celer/src/plugins.rs", "use celer_llama3 ", format!("use celer_{model_type} as _;")),
        ("docs/models.md", "| `llama`", format!("| `{name}` | | |")),
    ] {
        let text = insert(&read(file)?, sibling, &line)
            .with_context(|| format!("{file} has no `{sibling}` line"))?;
        files.push((file.into(), text));
    }
    for (file, text) in files {
        let target = workspace.root.join(&file);
        target.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::write(target, text).with_context(|| format!("can't write {file}"))?;
        println!("wrote {file}");
    }
    println!("docs/adding-a-model.md has the next steps");
    Ok(())
}

/// Adds `line`, in order, to the run of like lines that holds `sibling`.
fn insert(text: &str, sibling: &str, line: &str) -> Option<String> {
    let mut lines: Vec<_> = text.lines().collect();
    let anchor = lines.iter().position(|known| known.contains(sibling))?;
    let is_like = |known: &&&str| known.get(..3) == line.get(..3);
    let start = anchor - lines[..anchor].iter().rev().take_while(is_like).count();
    let before = lines[start..].iter().take_while(is_like).take_while(|known| **known < line).count();
    lines.insert(start + before, line);
    Some(lines.join("\n") + "\n")
}
