//! Writes one safetensors file, a few rows at a time on every core.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::thread;

use anyhow::Result;
use celer_core::{DType, Format, ScaleType, Weight};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::formats::sibling;

/// A thread reads about this many values at a time.
const RUN_VALUES: usize = 1 << 20;

/// A weight under the name and the unpacked shape that it is written with.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) weight: Weight,
}

impl Entry {
    /// The name, type and shape of its codes, and of its scales and biases if it has them.
    pub(super) fn tensors(&self) -> Vec<(String, Dtype, Vec<usize>)> {
        let stored = |dtype| match dtype {
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::Bf16 => Dtype::BF16,
            DType::U32 => Dtype::U32,
        };
        let format = match self.weight.format {
            Format::Dense(dtype) => return vec![(self.name.clone(), stored(dtype), self.shape.clone())],
            Format::Quantized(format) => format,
        };
        let shape = |width| [&self.shape[..self.shape.len() - 1], &[width]].concat();
        let scale = if let ScaleType::Float(dtype) = format.scale { stored(dtype) } else { Dtype::U8 };
        let codes = (self.name.clone(), Dtype::U32, shape(self.weight.cols * format.code.bits() / 32));
        let leaves = ["scales", "biases"].into_iter().take(1 + usize::from(format.code.has_bias()));
        let rest =
            leaves.map(|leaf| (sibling(&self.name, leaf), scale, shape(self.weight.cols / format.group)));
        [codes].into_iter().chain(rest).collect()
    }
}

/// Calls `wrote` with the bytes of each run of rows, so that an error from it stops even a huge tensor at once.
pub(super) fn write(
    path: &Path,
    entries: &[Entry],
    wrote: impl FnMut(usize) -> Result<()> + Send,
) -> Result<()> {
    let mut tensors: Vec<_> = entries.iter().flat_map(Entry::tensors).collect();
    // Wider elements go first, which keeps every tensor aligned.
    tensors.sort_by_key(|(_, dtype, _)| Reverse(dtype.bitsize()));
    let (mut end, mut infos, mut starts) = (0, Vec::new(), HashMap::new());
    for (name, dtype, shape) in tensors {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        starts.insert(name.clone(), start);
        infos.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let mut header =
        serde_json::to_vec(&Metadata::new(Some([("format".into(), "mlx".into())].into()), infos)?)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let mut file = File::create_new(path)?;
    file.write_all(&(header.len() as u64).to_le_bytes())?;
    file.write_all(&header)?;
    let shared = Mutex::new((&file, wrote));
    for entry in entries {
        let offsets: Vec<_> =
            entry.tensors().iter().map(|(name, ..)| 8 + header.len() + starts[name]).collect();
        write_weight(&shared, &entry.weight, &offsets)?;
    }
    Ok(file.sync_all()?)
}

/// `offsets` says where in the file the codes, the scales and the biases start.
fn write_weight(
    shared: &Mutex<(&File, impl FnMut(usize) -> Result<()> + Send)>,
    weight: &Weight,
    offsets: &[usize],
) -> Result<()> {
    let (run, sizes) = (RUN_VALUES.div_ceil(weight.cols), weight.format.row_parts(weight.cols));
    let threads = thread::available_parallelism().map_or(1, usize::from).min(weight.rows.div_ceil(run));
    let share = |first_run: usize| -> Result<()> {
        for start in (first_run * run..weight.rows).step_by(threads * run) {
            let slab = weight.read(start..weight.rows.min(start + run))?;
            let run_bytes = slab.codes.len() + slab.scales.len() + slab.biases.len();
            let (file, wrote) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
            for ((offset, size), bytes) in
                offsets.iter().zip(sizes).zip([slab.codes, slab.scales, slab.biases])
            {
                file.seek(SeekFrom::Start((offset + start * size) as u64))?;
                file.write_all(&bytes)?;
            }
            wrote(run_bytes)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|index| scope.spawn(move || share(index))).collect();
        share(0)?;
        others
            .into_iter()
            .try_for_each(|other| other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
