//! Writes a quantized copy of a checkpoint, with the tensor names and the layout that mlx-lm expects.

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use celer_core::{DType, Declared, Format, Module, Origin, OwnHead, Role, Slab, Weight, Weights};
use safetensors::Dtype;
use serde_json::json;

use super::companions::write_json;
use super::encode::lazily;
use super::file_names::{CONFIG, shard_name};
use super::mlx_config;
use super::partial::{Partial, check_output_folder};
use super::shard::{self, Entry};
use crate::checkpoint::Checkpoint;
use crate::coverage::check_coverage;
use crate::files::Place;
use crate::formats::Scheme;
use crate::json::Object;
use crate::names::canonical;
use crate::pipeline::Pipeline;
use crate::quantization::Quantization;
use crate::resolve::Resolver;
use crate::vision::VisionPart;
use crate::{files, tied};

/// The most bytes in a weight file, which is the limit that mlx-lm uses.
const SHARD_BYTES: usize = 5 << 30;

impl Checkpoint {
    /// Writes the model, with any vision tower or draft head of its own, to the folder `out`. That must be new or empty,
    /// and stays so unless the model is whole. `progress` gets the bytes written so far, and the total, and can stop the
    /// work with an error.
    pub fn write_quantized(
        &self,
        out: &Path,
        to: Quantization,
        progress: impl FnMut(u64, u64) -> Result<()> + Send,
    ) -> Result<()> {
        to.check_writable()?;
        check_output_folder(out)?;
        let (module, mut entries) = self.contents(to)?;
        let config = mlx_config::convert(self, &module, to, &mut entries)?;

        self.write_files(out, entries, config, progress)
            .with_context(|| format!("can't write {}", out.display()))
    }

    /// The model and its weights. A vision tower that can't be read is left out, as it is when the model runs.
    fn contents(&self, to: Quantization) -> Result<(Module, Vec<Entry>)> {
        if !self.has_tower(false)? {
            return self.contents_with(None, to);
        }
        let with_tower =
            self.vision_part(std::iter::empty()).and_then(|vision| self.contents_with(Some(&vision), to));
        with_tower.or_else(|reason| {
            let contents = self.contents_with(None, to)?;
            tracing::warn!("leaving out the checkpoint's vision tower: {reason:#}");
            Ok(contents)
        })
    }

    /// So is such a draft head.
    fn contents_with(&self, vision: Option<&VisionPart>, to: Quantization) -> Result<(Module, Vec<Entry>)> {
        let read = |own_head| {
            let mut module = self.describe_with(own_head, vision)?;
            let entries = self.entries(&mut module, to)?;
            Ok((module, entries))
        };
        if !self.has_own_head(false)? {
            return read(OwnHead::Absent);
        }
        read(OwnHead::Described).or_else(|reason: anyhow::Error| {
            let contents = read(OwnHead::Absent)?;
            tracing::warn!("leaving out the checkpoint's draft head: {reason:#}");
            Ok(contents)
        })
    }

    fn write_files(
        &self,
        out: &Path,
        entries: Vec<Entry>,
        config: Object,
        progress: impl FnMut(u64, u64) -> Result<()> + Send,
    ) -> Result<()> {
        let own_head = self.own_head()?;
        let is_in_head =
            |entry: &Entry| own_head.as_ref().is_some_and(|head| head.contains(&canonical(&entry.name)));
        let (head, model): (Vec<_>, Vec<_>) = entries.into_iter().partition(is_in_head);

        let partial = Partial::start(out)?;
        write_weights(partial.path(), &model, &head, progress)?;
        self.write_companions(partial.path())?;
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
        let subfolders = self.pipeline().map(Pipeline::weight_folders).unwrap_or_default();
        let mut entries = Vec::new();
        let mut seen = HashSet::new();
        let mut changed = false;
        for (_, declared) in module.declared() {
            let MlxTensor { declared, name, shape } = MlxTensor::holding(declared)?;
            if !seen.insert(name.clone()) {
                continue;
            }
            let stored = resolver.as_stored(&declared)?;
            // These files are copied as they are.
            if subfolders.iter().any(|subfolder| Weights::default().at(subfolder).contains(&name)) {
                continue;
            }
            let is_reordered = !stored.orders.is_empty();
            let mut weight = stored.in_order();
            // Loading widens what it has to compute, GGUF's converter widens every vector, and one f32 tensor would slow
            // all of an MLX model.
            let is_f32 = weight.format == Format::Dense(DType::F32) && scheme.dtype != DType::F32;
            let widened = match &self.place {
                _ if !is_f32 || matches!(declared.role, Role::Ids { .. }) => false,
                Place::Folder(_) => {
                    tensors.peek(&weight.name).is_some_and(|stored| stored.dtype != Dtype::F32)
                }
                Place::Gguf(..) => tied::same_values(&weight, &narrowed(weight.clone(), scheme.dtype))?,
            };
            // A format that MLX lacks can only be written dense, or be quantized again from there.
            let foreign = is_reordered
                || matches!(weight.format, Format::Quantized(format) if Quantization::of(format).is_none());
            if foreign || widened {
                weight = narrowed(weight, scheme.dtype);
            }
            if let Some(target) = to.target(&declared, weight.format, scheme.dtype) {
                weight = lazily(weight, target);
                changed = true;
            }
            entries.push(Entry { name, shape, weight });
        }
        check_coverage(&tensors, module, &self.config, self.model_type())?;
        ensure!(
            changed,
            "there is nothing to quantize: no matrix has both more than {} bits and a width that is a multiple \
             of {}; start from the unquantized model, or try a smaller group size",
            to.bits,
            to.group
        );
        Ok(entries)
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
                Origin::Transposed { of, rows } if *rows == whole.rows => {
                    whole = Declared { rows: whole.cols, cols: whole.rows, origin: (**of).clone(), ..whole };
                    origin = of;
                }
                Origin::OverRoot { of, .. } | Origin::Planar { of, .. } => {
                    whole.origin = (**of).clone();
                    origin = of;
                }
                _ => bail!("this family does not say how MLX stores `{}`", origin.name()),
            }
        }
    }
}

/// A dense weight of type `dtype` with the values of `source`.
pub(crate) fn narrowed(source: Weight, dtype: DType) -> Weight {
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
    model: &[Entry],
    head: &[Entry],
    mut progress: impl FnMut(u64, u64) -> Result<()> + Send,
) -> Result<()> {
    let [model_bytes, head_bytes] =
        [model, head].map(|entries| entries.iter().map(|entry| entry.weight.bytes()).sum::<usize>());
    let mut done = 0;
    let mut report = |bytes| {
        done += bytes as u64;
        progress(done, (model_bytes + head_bytes) as u64)
    };
    if !head.is_empty() {
        shard::write(&folder.join(files::HEAD_FILE), head, &mut report)?;
    }
    let shards = split(model, SHARD_BYTES);
    let mut weight_map = Object::new();
    for (number, shard) in (1..).zip(&shards) {
        let file = shard_name(number, shards.len());
        shard::write(&folder.join(&file), shard, &mut report)?;
        for tensor in shard.iter().flat_map(Entry::tensors) {
            weight_map.insert(tensor.name, file.clone().into());
        }
    }
    write_json(
        &folder.join(files::INDEX),
        &json!({"metadata": {"total_size": model_bytes}, "weight_map": weight_map}),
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
