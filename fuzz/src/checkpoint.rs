//! Configs, indexes, weight layouts and adapters, from their files to a bound graph.

use std::path::Path;
use std::sync::LazyLock;

use anyhow::Result;
use arbitrary::{Arbitrary, Unstructured};
use celer_checkpoint::{BindOptions, Checkpoint, Quantization};
use celer_core::{Module, Weight, ops};
use serde_json::Value;

use crate::edit::Samples;
use crate::fixtures::{names, tiny};
use crate::folder::{Folder, describe};

/// Those files of each reference checkpoint that pass the filter.
fn samples(keeps: fn(&str) -> bool) -> Samples {
    let sample =
        |case: &String| describe(&tiny(case), names(&tiny(case)).into_iter().filter(|name| keeps(name)));
    Samples::new(names(&tiny("")).iter().map(sample).collect())
}

/// `config.json` and `generation_config.json`, through to the model's graph and its sizes.
#[derive(Debug)]
pub struct Config(Value);

impl Arbitrary<'_> for Config {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        static SAMPLES: LazyLock<Samples> =
            LazyLock::new(|| samples(|name| ["config.json", "generation_config.json"].contains(&name)));
        Ok(Self(SAMPLES.draw(u)?.1))
    }
}

impl Config {
    /// Quantizing changes no count of parameters, and neither does saving the config as PowerShell would.
    pub fn check(&self) -> bool {
        let folder = Folder::of(&self.0);
        let summary = |to| Checkpoint::open(folder.path())?.summary(to);
        let Ok(plain) = summary(None) else { return false };
        let text = format!("\u{FEFF}{:#}", self.0["config.json"]).replace('\n', "\r\n");
        folder.write("config.json", Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)));
        let quantized = summary(Quantization::affine(4).ok()).unwrap();
        assert_eq!((quantized.parameters, quantized.context), (plain.parameters, plain.context));
        true
    }
}

/// A whole checkpoint: its config, its index, and the names, types and shapes of its tensors in each layout.
#[derive(Debug)]
pub struct Weights(Value);

impl Arbitrary<'_> for Weights {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        static SAMPLES: LazyLock<Samples> =
            LazyLock::new(|| samples(|name| name == "config.json" || name.starts_with("model")));
        Ok(Self(SAMPLES.draw(u)?.1))
    }
}

impl Weights {
    /// Whatever binds can be read, and gives identical bytes however it is cut into pieces.
    pub fn check(&self) -> bool {
        let folder = Folder::of(&self.0);
        let Ok(module) = bind(folder.path(), &BindOptions::default()) else { return false };
        module.declared().iter().for_each(|&(param, _)| read_in_pieces(module.weight(param).unwrap()));
        true
    }
}

const ADAPTED: [&str; 2] = ["llama_lora", "mlx_qwen3_moe_q4_lora"];

/// A PEFT or an mlx-lm adapter, over its base.
#[derive(Debug)]
pub struct Adapter {
    base: &'static str,
    files: Value,
}

impl Arbitrary<'_> for Adapter {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        static SAMPLES: LazyLock<Samples> = LazyLock::new(|| {
            let folders = ADAPTED.map(|case| tiny(case).join("adapter"));
            Samples::new(folders.iter().map(|folder| describe(folder, names(folder))).collect())
        });
        SAMPLES.draw(u).map(|(index, files)| Self { base: ADAPTED[index], files })
    }
}

impl Adapter {
    /// Its factors can be read, and their scales are finite.
    pub fn check(&self) -> bool {
        let folder = Folder::of(&self.files);
        let options = BindOptions { adapter: Some(folder.path().into()), ..BindOptions::default() };
        let Ok(module) = bind(&tiny(self.base), &options) else { return false };
        for node in module.nodes() {
            assert!(node.attrs(ops::ADD).is_none_or(|scale| scale.is_finite()));
            if let Some(matmul) = node.attrs(ops::MATMUL) {
                read_in_pieces(module.weight(matmul.weight).unwrap());
            }
        }
        true
    }
}

fn bind(folder: &Path, options: &BindOptions) -> Result<Module> {
    let checkpoint = Checkpoint::open(folder)?;
    let mut module = checkpoint.describe()?;
    checkpoint.bind(&mut module, options).map(|()| module)
}

/// The last rows, since a wrong stride shows there.
pub(crate) fn read_in_pieces(weight: &Weight) {
    let (start, end) = (weight.rows.saturating_sub(3), weight.rows);
    let whole = weight.read(start..end).unwrap();
    let sizes = [&whole.codes, &whole.scales, &whole.biases].map(Vec::len);
    assert_eq!(sizes, weight.format.row_parts(weight.cols).map(|size| size * (end - start)), "{weight:?}");
    let mut pieces = weight.read(start..start + 1).unwrap();
    weight.read_into(start + 1..end, &mut pieces).unwrap();
    assert!(pieces == whole, "{weight:?}");
}
