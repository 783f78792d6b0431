//! Writes a quantized copy of a checkpoint, with the tensor names and the layout that mlx-lm expects.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use celer_core::{DType, Declared, Format, Module, Origin, Role, Slab, Weight};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::encode::lazily;
use super::file_names::{CONFIG, is_companion, shard_name};
use super::mlx_config;
use super::partial::{Partial, check_output_folder};
use super::shard::{self, Entry};
use crate::checkpoint::Checkpoint;
use crate::coverage::check_coverage;
use crate::formats::Scheme;
use crate::json::Object;
use crate::quantization::Quantization;
use crate::resolve::Resolver;
use crate::{files, tied};

/// The most bytes in a weight file, which is the limit that mlx-lm uses.
const SHARD_BYTES: usize = 5 << 30;

impl Checkpoint {
    /// Writes the text model to the folder `out`, which must be new or empty, and stays so unless the model
    /// is whole. `progress` gets the bytes written so far, and the total, and can stop the work with an
    /// error.
    pub fn write_quantized(
        &self,
        out: &Path,
        to: Quantization,
        progress: impl FnMut(u64, u64) -> Result<()> + Send,
    ) -> Result<()> {
        to.check_writable()?;
        check_output_folder(out)?;
        let mut module = self.describe()?;
        let mut entries = self.entries(&mut module, to)?;
        let config = mlx_config::convert(self, &module, to, &mut entries)?;

        self.write_files(out, &entries, config, progress)
            .with_context(|| format!("can't write {}", out.display()))
    }

    fn write_files(
        &self,
        out: &Path,
        entries: &[Entry],
        config: Object,
        progress: impl FnMut(u64, u64) -> Result<()> + Send,
    ) -> Result<()> {
        let partial = Partial::start(out)?;
        write_weights(partial.path(), entries, progress)?;
        self.copy_companions(partial.path())?;
        // The config comes last, so that what a killed run leaves behind does not load.
        write_json(&partial.path().join(CONFIG), &config.into())?;
        partial.finish()
    }

    /// Every weight in MLX's spelling, quantized where it can be.
    fn entries(&self, module: &mut Module, to: Quantization) -> Result<Vec<Entry>> {
        let scheme = Scheme::new(&self.config)?;
        let tensors = self.tensors(module)?;
        let resolver = Resolver::new(&tensors, &scheme);
        tied::untie_if_different(module, &resolver)?;
        let mut entries = Vec::new();
        let mut seen = HashSet::new();
        let mut changed = false;
        for (_, declared) in module.declared() {
            let MlxTensor { declared, name, shape } = MlxTensor::holding(declared)?;
            if !seen.insert(name.clone()) {
                continue;
            }
            let stored = resolver.as_stored(&declared)?;
            let is_reordered = !stored.orders.is_empty();
            let mut weight = stored.in_order();
            // Loading widens what it has to compute, and one f32 tensor would slow all of an MLX model.
            let widened = !matches!(declared.role, Role::Ids { .. })
                && tensors.peek(&weight.name).is_some_and(|stored| stored.dtype != Dtype::F32);
            // A format that MLX lacks can only be written dense, or be quantized again from there.
            let foreign = is_reordered
                || matches!(weight.format, Format::Quantized(format) if Quantization::of(format).is_none());
            if foreign || (widened && weight.format == Format::Dense(DType::F32)) {
                weight = narrowed(weight, scheme.dtype);
            }
            if let Some(target) = to.target(&declared, weight.format, scheme.dtype) {
                weight = lazily(weight, target);
                changed = true;
            }
            entries.push(Entry { name, shape, weight });
        }
        check_coverage(&tensors, &self.config, self.model_type())?;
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
        for name in files::visible_names(self.folder())? {
            let source = self.folder().join(&name);
            if is_companion(&name) && source.is_file() {
                // `fs::copy` would carry over a cache's read-only permissions.
                let bytes = fs::read(&source).with_context(|| format!("can't read {}", source.display()))?;
                write_file(&to.join(name), &bytes)?;
            }
        }
        Ok(())
    }
}

/// A whole tensor as MLX stores it.
struct MlxTensor {
    declared: Declared,
    name: String,
    shape: Vec<usize>,
}

impl MlxTensor {
    /// The tensor that holds a weight, which may be only some of its rows. MLX's spelling is a family's
    /// first.
    fn holding(weight: &Declared) -> Result<Self> {
        let mut origin = &weight.origin;
        let mut whole = weight.clone();
        loop {
            match origin {
                Origin::Tensor { name, shape } => {
                    return Ok(Self { declared: whole, name: name.clone(), shape: shape.clone() });
                }
                Origin::FirstOf(spellings) if !spellings.is_empty() => origin = &spellings[0],
                Origin::Beside { of, .. } => origin = of,
                Origin::Rows { of, picks, period } => {
                    let picked: usize = picks.iter().map(Range::len).sum();
                    whole = Declared { rows: whole.rows / picked * period, origin: (**of).clone(), ..whole };
                    origin = of;
                }
                Origin::OverRoot { of, .. } => {
                    whole.origin = (**of).clone();
                    origin = of;
                }
                _ => bail!("this family does not say how MLX stores `{}`", origin.name()),
            }
        }
    }
}

/// A dense weight of type `dtype` with the values of `source`.
fn narrowed(source: Weight, dtype: DType) -> Weight {
    let name = source.name.clone();
    let Weight { rows, cols, .. } = source;
    Weight::new(&name, rows, cols, Format::Dense(dtype), move |rows: Range<usize>, out: &mut Slab| {
        for value in source.read(rows)?.to_f32() {
            dtype.push(&mut out.codes, value);
        }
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
    let mut done = 0;
    let mut weight_map = Object::new();
    for (number, shard) in (1..).zip(&shards) {
        let file = shard_name(number, shards.len());
        shard::write(&folder.join(&file), shard, |bytes| {
            done += bytes as u64;
            progress(done, total as u64)
        })?;
        for tensor in shard.iter().flat_map(Entry::tensors) {
            weight_map.insert(tensor.name, file.clone().into());
        }
    }
    write_json(
        &folder.join(files::INDEX),
        &json!({"metadata": {"total_size": total}, "weight_map": weight_map}),
    )
}

/// Splits the entries into runs of at most `limit` bytes. An entry that is larger than that is a run by
/// itself.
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

/// The file is on the disk before the folder takes its name, so that a power cut can't leave a model with an
/// empty file.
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
