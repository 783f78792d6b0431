//! Writes a quantized copy of a checkpoint, with the tensor names and the layout that mlx-lm expects.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use celer_core::{DType, Declared, Format, Module, Origin, Slab, Weight};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::partial::{Partial, check_output_folder};
use super::shard::{self, Entry};
use super::{Quantization, lazily, mlx_config};
use crate::formats::Scheme;
use crate::json::Object;
use crate::resolve::Resolver;
use crate::{Checkpoint, files, tied};

/// As in mlx-lm.
const SHARD_BYTES: usize = 5 << 30;

pub(super) const CONFIG: &str = "config.json";

/// The files that are copied as they are, by the start of their names.
const COMPANIONS: [&str; 10] = [
    "LICENSE",
    "NOTICE",
    "added_tokens.json",
    "chat_template",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tiktoken.model",
    "tokenizer",
    "vocab.json",
];

impl Checkpoint {
    /// Writes the text model to the folder `out`, which must be new or empty, and stays so unless the model is
    /// whole. `progress` gets the bytes written so far, and the total, and can stop the work with an error.
    pub fn write_quantized(
        &self,
        out: &Path,
        to: Quantization,
        progress: impl FnMut(u64, u64) -> Result<()> + Send,
    ) -> Result<()> {
        check_output_folder(out)?;
        let mut module = self.describe()?;
        let mut entries = self.entries(&mut module, to)?;
        let config = mlx_config::convert(self, &module, to, &mut entries)?;

        let write = || {
            let partial = Partial::start(out)?;
            write_weights(partial.path(), &entries, progress)?;
            self.copy_companions(partial.path())?;
            // Last of all, so that what a kill leaves behind does not load.
            write_json(&partial.path().join(CONFIG), &config.into())?;
            partial.finish()
        };
        write().with_context(|| format!("can't write {}", out.display()))
    }

    /// Every weight in MLX's spelling, quantized where it can be.
    fn entries(&self, module: &mut Module, to: Quantization) -> Result<Vec<Entry>> {
        let (scheme, tensors) = (Scheme::new(&self.config)?, self.tensors()?);
        let resolver = Resolver::new(&tensors, &scheme);
        tied::untie_if_different(module, &resolver)?;
        let (mut entries, mut seen, mut changed) = (Vec::new(), HashSet::new(), false);
        for (_, declared) in module.declared() {
            let (declared, name, shape) = as_mlx_stores(declared)?;
            if !seen.insert(name.clone()) {
                continue;
            }
            let mut weight = resolver.weight(&declared)?;
            // Loading widens what it has to compute, and one f32 tensor would slow all of an MLX model.
            let widened = tensors.peek(&weight.name).is_some_and(|stored| stored.dtype != Dtype::F32);
            let foreign =
                matches!(weight.format, Format::Quantized(format) if Quantization::of(format).is_none());
            if foreign || widened && weight.format == Format::Dense(DType::F32) {
                weight = narrowed(weight, scheme.dtype);
            }
            if let Some(target) = to.target(&declared, weight.format, scheme.dtype) {
                (weight, changed) = (lazily(weight, target), true);
            }
            entries.push(Entry { name, shape, weight });
        }
        self.check_coverage(&tensors)?;
        ensure!(
            changed,
            "there is nothing to quantize: no matrix has both more than {} bits and a width that is a multiple \
             of {}; start from the unquantized model, or try a smaller group size",
            to.bits,
            to.group
        );
        Ok(entries)
    }

    fn copy_companions(&self, to: &Path) -> Result<()> {
        for name in files::names(self.folder())? {
            let source = self.folder().join(&name);
            if is_companion(&name) && source.is_file() {
                // Not `fs::copy`, which would carry over a cache's read-only permissions.
                let bytes = fs::read(&source).with_context(|| format!("can't read {}", source.display()))?;
                write_file(&to.join(name), &bytes)?;
            }
        }
        Ok(())
    }
}

fn is_companion(name: &str) -> bool {
    COMPANIONS.iter().any(|start| name.starts_with(start))
}

/// Whether an unfinished copy may have a file of this name.
pub(super) fn is_written_before_config(name: &str) -> bool {
    is_companion(name) || name == files::INDEX || name.starts_with("model") && name.ends_with(".safetensors")
}

/// The whole tensor that holds a weight in MLX's spelling, with its name and shape.
fn as_mlx_stores(declared: &Declared) -> Result<(Declared, String, Vec<usize>)> {
    let (mut origin, mut whole) = (&declared.origin, declared.clone());
    loop {
        match origin {
            Origin::Tensor { name, shape } => return Ok((whole, name.clone(), shape.clone())),
            Origin::FirstOf(spellings) if !spellings.is_empty() => origin = &spellings[0],
            Origin::Beside { of, .. } => origin = of,
            Origin::Rows { of, pick, period } => {
                whole = Declared { rows: whole.rows / pick.len() * period, origin: (**of).clone(), ..whole };
                origin = of;
            }
            _ => bail!("this family does not say how MLX stores `{}`", origin.name()),
        }
    }
}

fn narrowed(source: Weight, dtype: DType) -> Weight {
    let (name, rows, cols) = (source.name.clone(), source.rows, source.cols);
    Weight::new(&name, rows, cols, Format::Dense(dtype), move |rows: Range<usize>, out: &mut Slab| {
        source.read(rows)?.to_f32().into_iter().for_each(|value| dtype.push(&mut out.codes, value));
        Ok(())
    })
}

fn write_weights(
    folder: &Path,
    entries: &[Entry],
    mut progress: impl FnMut(u64, u64) -> Result<()> + Send,
) -> Result<()> {
    let total: usize = entries.iter().map(|entry| entry.weight.bytes()).sum();
    let shards = split(entries, SHARD_BYTES);
    let (mut done, mut weight_map) = (0, Object::new());
    for (number, shard) in (1..).zip(&shards) {
        let file = match shards.len() {
            1 => "model.safetensors".to_owned(),
            count => format!("model-{number:05}-of-{count:05}.safetensors"),
        };
        shard::write(&folder.join(&file), shard, |bytes| {
            done += bytes as u64;
            progress(done, total as u64)
        })?;
        weight_map
            .extend(shard.iter().flat_map(Entry::tensors).map(|(name, ..)| (name, file.clone().into())));
    }
    write_json(
        &folder.join(files::INDEX),
        &json!({"metadata": {"total_size": total}, "weight_map": weight_map}),
    )
}

/// Runs of at most `limit` bytes, but for an entry that is larger by itself.
fn split(mut entries: &[Entry], limit: usize) -> Vec<&[Entry]> {
    let mut shards = Vec::new();
    while !entries.is_empty() {
        let mut bytes = 0;
        let fitting = entries.iter().take_while(|entry| {
            bytes += entry.weight.bytes();
            bytes <= limit
        });
        let (shard, rest) = entries.split_at(fitting.count().max(1));
        shards.push(shard);
        entries = rest;
    }
    shards
}

fn write_json(path: &Path, value: &Value) -> Result<()> {
    write_file(path, format!("{value:#}\n").as_bytes())
}

/// It is on the disk before the folder takes its name, so that a power cut can't leave a model with an empty file.
fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = File::create_new(path)?;
    file.write_all(bytes)?;
    Ok(file.sync_all()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_stay_within_the_limit_unless_one_tensor_exceeds_it() {
        let entries = [2, 1, 1, 9, 3].map(|len| {
            let weight = Weight::from_slab("w", Slab::dense(DType::F32, 1, &vec![0.0; len]));
            Entry { name: "w".into(), shape: vec![len], weight }
        });
        let lengths: Vec<_> = split(&entries, 12).iter().map(|shard| shard.len()).collect();
        assert_eq!(lengths, [2, 1, 1, 1]);
    }
}
