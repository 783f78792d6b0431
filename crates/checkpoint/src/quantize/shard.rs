//! Writes one safetensors file, a few rows at a time on every core.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::thread;

use anyhow::Result;
use celer_core::{DType, Format, ScaleType, Slab, Weight};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::names::sibling;

/// A thread reads about this many values at a time.
const RUN_VALUES: usize = 1 << 20;
/// The header is padded with spaces, so that the data starts at a multiple of this.
const DATA_ALIGNMENT: usize = 8;

/// A weight under the name and the unpacked shape that it is written with.
#[derive(Clone)]
pub(super) struct Entry {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) weight: Weight,
}

/// One tensor of a file.
pub(super) struct StoredTensor {
    pub(super) name: String,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Entry {
    /// The tensors that hold it: its codes, and then its scales and its biases if it has them.
    pub(super) fn tensors(&self) -> Vec<StoredTensor> {
        let name = self.name.clone();
        let format = match self.weight.format {
            Format::Dense(dtype) => {
                return vec![StoredTensor { name, dtype: stored_type(dtype), shape: self.shape.clone() }];
            }
            Format::Quantized(format) => format,
        };
        let row_words = self.weight.cols * format.code.bits() / u32::BITS as usize;
        let codes = StoredTensor { name, dtype: Dtype::U32, shape: self.shape_with(row_words) };
        let per_group = |leaf| StoredTensor {
            name: sibling(&self.name, leaf),
            dtype: if let ScaleType::Float(dtype) = format.scale { stored_type(dtype) } else { Dtype::U8 },
            shape: self.shape_with(self.weight.cols / format.group),
        };
        let mut tensors = vec![codes, per_group("scales")];
        if format.code.has_bias() {
            tensors.push(per_group("biases"));
        }
        tensors
    }

    /// Its shape, with `width` as the last axis.
    fn shape_with(&self, width: usize) -> Vec<usize> {
        [&self.shape[..self.shape.len() - 1], &[width]].concat()
    }
}

fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::Bf16 => Dtype::BF16,
        DType::U32 => Dtype::U32,
    }
}

/// The start of a file, and where in the file each tensor's data goes.
struct Header {
    bytes: Vec<u8>,
    offsets: HashMap<String, usize>,
}

impl Header {
    fn new(entries: &[Entry]) -> Result<Self> {
        let mut tensors: Vec<_> = entries.iter().flat_map(Entry::tensors).collect();
        // Wider elements go first, which keeps every tensor aligned.
        tensors.sort_by_key(|tensor| Reverse(tensor.dtype.bitsize()));
        let mut offsets = HashMap::new();
        let mut infos = Vec::new();
        let mut start = 0;
        for StoredTensor { name, dtype, shape } in tensors {
            let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
            offsets.insert(name.clone(), start);
            infos.push((name, TensorInfo { dtype, shape, data_offsets: (start, end) }));
            start = end;
        }

        let notes = HashMap::from([("format".into(), "mlx".into())]);
        let mut json = serde_json::to_vec(&Metadata::new(Some(notes), infos)?)?;
        json.resize(json.len().next_multiple_of(DATA_ALIGNMENT), b' ');
        let mut bytes = (json.len() as u64).to_le_bytes().to_vec();
        bytes.append(&mut json);
        for offset in offsets.values_mut() {
            *offset += bytes.len();
        }
        Ok(Self { bytes, offsets })
    }
}

/// What the writing threads take turns with.
struct Sink<F> {
    file: File,
    on_written: F,
}

/// Writes the entries to a new file. It calls `on_written` with the size of each run of rows, so that an
/// error from that stops even a huge tensor at once.
pub(super) fn write(
    path: &Path,
    entries: &[Entry],
    on_written: impl FnMut(usize) -> Result<()> + Send,
) -> Result<()> {
    let header = Header::new(entries)?;
    let mut file = File::create_new(path)?;
    file.write_all(&header.bytes)?;
    let sink = Mutex::new(Sink { file, on_written });
    for entry in entries {
        let offsets: Vec<_> = entry.tensors().iter().map(|tensor| header.offsets[&tensor.name]).collect();
        write_weight(&sink, &entry.weight, &offsets)?;
    }
    let Sink { file, .. } = sink.into_inner().unwrap_or_else(PoisonError::into_inner);
    Ok(file.sync_all()?)
}

/// Deals a weight's rows out to the threads in runs. `offsets` says where its codes, scales and biases start.
fn write_weight(
    sink: &Mutex<Sink<impl FnMut(usize) -> Result<()> + Send>>,
    weight: &Weight,
    offsets: &[usize],
) -> Result<()> {
    let run_rows = RUN_VALUES.div_ceil(weight.cols);
    let threads = thread::available_parallelism().map_or(1, usize::from).min(weight.rows.div_ceil(run_rows));
    let write_share = |thread: usize| -> Result<()> {
        for start in (thread * run_rows..weight.rows).step_by(threads * run_rows) {
            let slab = weight.read(start..weight.rows.min(start + run_rows))?;
            sink.lock().unwrap_or_else(PoisonError::into_inner).write_rows(&slab, start, offsets)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|thread| scope.spawn(move || write_share(thread))).collect();
        write_share(0)?;
        for other in others {
            other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        Ok(())
    })
}

impl<F: FnMut(usize) -> Result<()>> Sink<F> {
    fn write_rows(&mut self, slab: &Slab, first_row: usize, offsets: &[usize]) -> Result<()> {
        let parts = [&slab.codes, &slab.scales, &slab.biases];
        let row_bytes = slab.format.row_parts(slab.cols);
        for (part, offset) in offsets.iter().enumerate() {
            self.file.seek(SeekFrom::Start((offset + first_row * row_bytes[part]) as u64))?;
            self.file.write_all(parts[part])?;
        }
        (self.on_written)(parts.iter().map(|part| part.len()).sum())
    }
}
