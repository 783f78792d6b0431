//! One tensor, and the rearrangements that undo the converter's. None of them reads any data until its rows are asked for.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use celer_core::{DType, Format, Slab, Weight};
use celer_gguf_file::StoredTensor;

use crate::blocks;

/// One of the model's tensors. Cloning shares its file.
#[derive(Clone)]
pub struct Tensor {
    pub shape: Vec<usize>,
    /// Its rows run along the last axis, but a vector has a row for each value. It has the name that the file gives it.
    weight: Weight,
    /// For each column, the one that it truly is. This is empty unless quantization keeps them from being put in order.
    pub column_order: Vec<u32>,
    /// If the file has it as several tensors, those. Their formats may differ, and then the whole is dequantized.
    parts: Vec<Part>,
    pub path: Arc<Path>,
}

/// For each of `picks` in turn, the rows there within every `period` rows of a tensor.
#[derive(Clone)]
struct Part {
    picks: Vec<Range<usize>>,
    period: usize,
    weight: Weight,
}

impl Tensor {
    pub(crate) fn new(stored: StoredTensor) -> Result<Self> {
        let (shape, path) = (stored.shape.clone(), stored.path.clone());
        let is_vector = shape.len() == 1 && stored.kind.block_values == 1;
        let weight = blocks::weight(stored, if is_vector { 1 } else { shape[shape.len() - 1] })?;
        Ok(Self { shape, weight, column_order: Vec::new(), parts: Vec::new(), path })
    }

    /// What the file calls it.
    pub fn name(&self) -> &str {
        &self.weight.name
    }

    /// Its values, in rows of `cols`. That must divide their number.
    pub fn weight(&self, cols: usize) -> Weight {
        if cols == self.weight.cols {
            return self.weight.clone();
        }
        let (source, rows) = (self.weight.clone(), self.len() / cols);
        computed(&self.weight, rows, cols, self.dense_type().unwrap_or(DType::F32), move |rows| {
            let (start, end) = (rows.start * cols, rows.end * cols);
            let covering = source.read(start / source.cols..end.div_ceil(source.cols))?.to_f32();
            Ok(covering[start % source.cols..][..end - start].to_vec())
        })
    }

    /// [These rows](celer_core::Origin::Rows) in their stored format, if the file has them as a tensor of their own.
    pub fn part(&self, picks: &[Range<usize>], period: usize) -> Option<Weight> {
        let part = self.parts.iter().find(|part| part.picks == picks && part.period == period)?;
        Some(part.weight.clone())
    }

    pub(crate) fn len(&self) -> usize {
        self.weight.rows * self.weight.cols
    }

    /// The rows of a matrix or of each matrix in a stack, or the values of a vector.
    pub(crate) fn height(&self) -> usize {
        if self.shape.len() == 1 { self.weight.rows } else { self.shape[self.height_axis()] }
    }

    /// The length of the last axis.
    pub(crate) fn width(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    fn height_axis(&self) -> usize {
        self.shape.len().saturating_sub(2)
    }

    /// Fails unless its shape `fits` what the model's settings say.
    pub(crate) fn expect(&self, fits: bool) -> Result<()> {
        ensure!(fits, "{self} has the shape {:?}, which does not fit the file's settings", self.shape);
        Ok(())
    }

    /// The values of a tensor that is small enough to be a setting.
    pub fn setting(&self) -> Result<Vec<f32>> {
        const MAX_VALUES: usize = 1 << 14;
        self.expect(self.len() <= MAX_VALUES)?;
        self.weight.to_f32()
    }

    fn with_weight(&self, weight: Weight, shape: Vec<usize>) -> Self {
        Self { weight, shape, parts: Vec::new(), ..self.clone() }
    }

    fn with_height(&self, weight: Weight, height: usize) -> Self {
        let mut shape = self.shape.clone();
        shape[self.height_axis()] = height;
        self.with_weight(weight, shape)
    }

    /// The same values in another shape, which must have as many.
    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        self.expect(shape.iter().try_fold(1usize, |len, &axis| len.checked_mul(axis)) == Some(self.len()))?;
        let cols = if shape.len() == 1 { 1 } else { shape[shape.len() - 1] };
        Ok(self.with_weight(self.weight(cols), shape.to_vec()))
    }

    pub(crate) fn flattened(&self) -> Result<Self> {
        self.reshaped(&[self.len()])
    }

    /// Each value after `change`, in f32.
    pub(crate) fn mapped(&self, change: fn(f32) -> f32) -> Self {
        let source = self.weight.clone();
        let read = move |rows| Ok(source.read(rows)?.to_f32().into_iter().map(change).collect());
        let weight = computed(&self.weight, self.weight.rows, self.weight.cols, DType::F32, read);
        self.with_weight(weight, self.shape.clone())
    }

    /// The first row of a matrix, less its second.
    pub(crate) fn difference_of_rows(&self) -> Result<Self> {
        self.expect(self.shape.len() == 2 && self.height() == 2)?;
        let (source, cols) = (self.weight.clone(), self.width());
        let weight = computed(&self.weight, 1, cols, DType::F32, move |rows| {
            let both = source.to_f32()?;
            Ok((0..rows.len() * cols).map(|col| both[col] - both[cols + col]).collect())
        });
        Ok(self.with_height(weight, 1))
    }

    /// Each row is the one that `source_of` its number gives.
    pub(crate) fn with_rows_from(&self, source_of: impl Fn(usize) -> usize + Send + Sync + 'static) -> Self {
        self.with_weight(gathered(self.weight.clone(), self.weight.rows, source_of), self.shape.clone())
    }

    /// A matrix with copies of its first row below it, up to this height.
    pub(crate) fn padded(&self, height: usize) -> Self {
        let own = self.weight.rows;
        self.with_height(
            gathered(self.weight.clone(), height, move |row| if row < own { row } else { 0 }),
            height,
        )
    }

    /// The type of its values, unless they are quantized.
    pub(crate) fn dense_type(&self) -> Option<DType> {
        if let Format::Dense(dtype) = self.weight.format { Some(dtype) } else { None }
    }

    /// Each `run` of columns is the one that `source_of` its number gives.
    pub(crate) fn with_columns_from(&self, run: usize, source_of: impl Fn(usize) -> usize) -> Self {
        let Weight { rows, cols, format, .. } = self.weight;
        let sources = Vec::from_iter((0..cols / run).map(source_of));
        if matches!(format, Format::Quantized(quantized) if !run.is_multiple_of(quantized.section())) {
            let mut column_order = vec![0; cols];
            (0..cols).for_each(|col| column_order[sources[col / run] * run + col % run] = col as u32);
            return Self { column_order, ..self.clone() };
        }
        let (source, run_bytes) = (self.weight.clone(), format.row_parts(run));
        let weight =
            Weight::new(self.name(), rows, cols, format, move |rows: Range<usize>, out: &mut Slab| {
                let stored = source.read(rows)?;
                for row in (0..stored.rows()).map(|row| stored.row(row)) {
                    let targets = [&mut out.codes, &mut out.scales, &mut out.biases];
                    for ((target, stored), bytes) in targets.into_iter().zip(row).zip(run_bytes) {
                        sources.iter().for_each(|source| target.extend(&stored[source * bytes..][..bytes]));
                    }
                }
                Ok(())
            });
        self.with_weight(weight, self.shape.clone())
    }

    /// Cuts each matrix into ones of these heights.
    pub(crate) fn split<const N: usize>(&self, heights: [usize; N]) -> Result<Vec<Self>> {
        self.expect(!heights.contains(&0) && heights.iter().sum::<usize>() == self.height())?;
        let mut start = 0;
        let parts = heights.map(|height| {
            let pick = start..start + height;
            start = pick.end;
            Ok(self.with_height(self.weight.clone().pick_rows_in_turn(&[pick], self.height())?, height))
        });
        parts.into_iter().collect()
    }

    /// One matrix or vector below another.
    pub(crate) fn stacked(parts: &[Self]) -> Result<Self> {
        let mut end = 0;
        let picks = parts.iter().map(|part| {
            end += part.weight.rows;
            Vec::from_iter(std::iter::once(end - part.weight.rows..end))
        });
        Self::woven(parts, picks.collect())
    }

    /// The matrix from which each part was picked. The picks of all the parts together cover one period of its rows.
    pub(crate) fn woven(tensors: &[Self], picks: Vec<Vec<Range<usize>>>) -> Result<Self> {
        let first = &tensors[0];
        let period = picks.iter().flatten().map(Range::len).sum::<usize>();
        let rows = tensors.iter().map(|tensor| tensor.weight.rows).sum::<usize>();
        let periods = rows / period;
        // For each pick, the row of the parts, one below another, at which it starts.
        let (mut starts, mut start, mut parts) = (Vec::new(), 0, Vec::new());
        for (tensor, picks) in tensors.iter().zip(picks) {
            let picked = periods * picks.iter().map(Range::len).sum::<usize>();
            tensor.expect(tensor.weight.rows == picked && tensor.weight.cols == first.weight.cols)?;
            for pick in &picks {
                starts.push((pick.clone(), start));
                start += periods * pick.len();
            }
            parts.push(Part { picks, period, weight: tensor.weight.clone() });
        }
        starts.sort_by_key(|(pick, _)| pick.start);

        let is_uniform = tensors.iter().all(|tensor| tensor.weight.format == first.weight.format);
        let uniform =
            |tensor: &Self| if is_uniform { tensor.clone() } else { tensor.mapped(|value| value) }.weight;
        let whole = gathered(Weight::concat(tensors.iter().map(uniform).collect())?, rows, move |row| {
            let (pick, start) = &starts[starts.partition_point(|(pick, _)| pick.end <= row % period)];
            start + row / period * pick.len() + row % period - pick.start
        });
        Ok(Self { parts, ..first.with_height(whole, rows) })
    }
}

/// A dense weight that is named as `like` is, and whose rows `values` gives.
fn computed(
    like: &Weight,
    rows: usize,
    cols: usize,
    dtype: DType,
    values: impl Fn(Range<usize>) -> Result<Vec<f32>> + Send + Sync + 'static,
) -> Weight {
    Weight::new(&like.name, rows, cols, Format::Dense(dtype), move |rows: Range<usize>, out: &mut Slab| {
        values(rows)?.into_iter().for_each(|value| dtype.push(&mut out.codes, value));
        Ok(())
    })
}

/// Rows that are neighbours in `source` too are read together.
fn gathered(
    source: Weight,
    rows: usize,
    source_of: impl Fn(usize) -> usize + Send + Sync + 'static,
) -> Weight {
    let (name, cols, format) = (source.name.clone(), source.cols, source.format);
    Weight::new(&name, rows, cols, format, move |rows: Range<usize>, out: &mut Slab| {
        let sources = Vec::from_iter(rows.map(&source_of));
        let mut runs = sources.chunk_by(|row, next| row + 1 == *next);
        runs.try_for_each(|run| source.read_into(run[0]..run[0] + run.len(), out))
    })
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the tensor `{}` in {}", self.name(), self.path.file_name().unwrap_or_default().display())
    }
}
