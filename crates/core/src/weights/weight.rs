//! A bound matrix, read a few rows at a time so that loading never holds a second copy.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::{DType, Format, Slab};

/// Where a matrix's rows come from: a file, a generator or other weights.
pub trait RowSource: Send + Sync {
    /// Appends `rows` to `out`, which has the weight's format and width. Several threads may call this.
    fn read(&self, rows: Range<usize>, out: &mut Slab) -> Result<()>;
}

impl<F: Fn(Range<usize>, &mut Slab) -> Result<()> + Send + Sync> RowSource for F {
    fn read(&self, rows: Range<usize>, out: &mut Slab) -> Result<()> {
        self(rows, out)
    }
}

/// A matrix whose format is known and whose data can be read. Cloning shares the source.
#[derive(Clone)]
pub struct Weight {
    pub name: Arc<str>,
    pub rows: usize,
    pub cols: usize,
    pub format: Format,
    source: Arc<dyn RowSource>,
}

impl Weight {
    pub fn new(
        name: &str,
        rows: usize,
        cols: usize,
        format: Format,
        source: impl RowSource + 'static,
    ) -> Self {
        Self { name: name.into(), rows, cols, format, source: Arc::new(source) }
    }

    /// A weight that is already in memory.
    pub fn from_slab(name: &str, slab: Slab) -> Self {
        Self::new(name, slab.rows(), slab.cols, slab.format, move |rows: Range<usize>, out: &mut Slab| {
            let sizes = slab.format.row_parts(slab.cols);
            let part = |i: usize| rows.start * sizes[i]..rows.end * sizes[i];
            out.codes.extend_from_slice(&slab.codes[part(0)]);
            out.scales.extend_from_slice(&slab.scales[part(1)]);
            out.biases.extend_from_slice(&slab.biases[part(2)]);
            Ok(())
        })
    }

    pub fn zeros(rows: usize, cols: usize, dtype: DType) -> Self {
        Self::new("zeros", rows, cols, Format::Dense(dtype), move |rows: Range<usize>, out: &mut Slab| {
            out.codes.resize(out.codes.len() + rows.len() * cols * dtype.bytes(), 0);
            Ok(())
        })
    }

    pub fn bytes(&self) -> usize {
        self.rows * self.format.row_bytes(self.cols)
    }

    /// Appends `rows` to `out`.
    pub fn read_into(&self, rows: Range<usize>, out: &mut Slab) -> Result<()> {
        ensure!(rows.end <= self.rows, "{} has {} rows, not {}", self.name, self.rows, rows.end);
        self.source.read(rows, out)
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Slab> {
        let mut slab = Slab::empty(self.format, self.cols);
        self.read_into(rows, &mut slab)?;
        Ok(slab)
    }

    /// Every value, decoded. Meant for gains, biases and other small tensors.
    pub fn to_f32(&self) -> Result<Vec<f32>> {
        Ok(self.read(0..self.rows)?.to_f32())
    }

    /// The rows of `parts`, one part after another.
    pub fn concat(parts: Vec<Weight>) -> Result<Self> {
        let (name, cols, format) = common_layout(&parts)?;
        let total = parts.iter().map(|part| part.rows).sum();
        Ok(Self::new(&name, total, cols, format, move |rows: Range<usize>, out: &mut Slab| {
            let mut first = 0;
            for part in &parts {
                let (start, end) = (rows.start.max(first), rows.end.min(first + part.rows));
                if start < end {
                    part.read_into(start - first..end - first, out)?;
                }
                first += part.rows;
            }
            Ok(())
        }))
    }

    /// `run` rows of each part in turn, until all are used up.
    pub fn interleave(parts: Vec<Weight>, run: usize) -> Result<Self> {
        let (name, cols, format) = common_layout(&parts)?;
        let each = parts[0].rows;
        let even = each.is_multiple_of(run) && parts.iter().all(|part| part.rows == each);
        ensure!(even, "{name} can't be interleaved {run} rows at a time");
        Ok(Self::new(&name, each * parts.len(), cols, format, move |rows: Range<usize>, out: &mut Slab| {
            runs(rows, run).try_for_each(|(index, within)| {
                let first = index / parts.len() * run;
                parts[index % parts.len()].read_into(first + within.start..first + within.end, out)
            })
        }))
    }

    /// For a stack of `count` matrices: the same as `dtype`, with zeros added to each until it is `height` by `width`.
    pub fn padded(self, count: usize, [height, width]: [usize; 2], dtype: DType) -> Self {
        let (name, own_height, format) = (self.name.clone(), self.rows / count, Format::Dense(dtype));
        if (own_height, self.cols, self.format) == (height, width, format) {
            return self;
        }
        Self::new(&name, count * height, width, format, move |rows: Range<usize>, out: &mut Slab| {
            for (matrix, within) in runs(rows, height) {
                let stored_row = |row: usize| matrix * own_height + row.min(own_height);
                let stored = self.read(stored_row(within.start)..stored_row(within.end))?.to_f32();
                let mut stored = stored.chunks(self.cols);
                for _ in within {
                    let end = out.codes.len() + width * dtype.bytes();
                    stored.next().into_iter().flatten().for_each(|&value| dtype.push(&mut out.codes, value));
                    out.codes.resize(end, 0);
                }
            }
            Ok(())
        })
    }

    /// For each of `picks` in turn, the rows there within every `period` rows.
    pub fn pick_rows_in_turn(self, picks: &[Range<usize>], period: usize) -> Result<Self> {
        let parts = picks.iter().map(|pick| self.clone().pick_rows(pick.clone(), period));
        Ok(Self { name: self.name.clone(), ..Self::concat(parts.collect::<Result<_>>()?)? })
    }

    pub(crate) fn pick_rows(self, pick: Range<usize>, period: usize) -> Result<Self> {
        let fits = !pick.is_empty() && pick.end <= period && self.rows.is_multiple_of(period);
        ensure!(fits, "{} has {} rows, so rows {pick:?} of every {period} don't exist", self.name, self.rows);
        let (name, total) = (self.name.clone(), self.rows / period * pick.len());
        Ok(Self::new(&name, total, self.cols, self.format, move |rows: Range<usize>, out: &mut Slab| {
            runs(rows, pick.len()).try_for_each(|(index, within)| {
                let first = index * period + pick.start;
                self.read_into(first + within.start..first + within.end, out)
            })
        }))
    }
}

/// Cuts `rows` at multiples of `run`, giving each piece's run index and its range within that run.
fn runs(rows: Range<usize>, run: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (rows.start / run..rows.end.div_ceil(run)).map(move |index| {
        let first = index * run;
        (index, rows.start.max(first) - first..rows.end.min(first + run) - first)
    })
}

/// The name, width and format of a matrix made of `parts`, which must agree on the last two.
fn common_layout(parts: &[Weight]) -> Result<(String, usize, Format)> {
    let first = parts.first().context("a merged weight needs at least one part")?;
    for part in parts {
        ensure!(
            (part.cols, part.format) == (first.cols, first.format),
            "{first:?} and {part:?} belong to one matrix, so their widths and formats must match"
        );
    }
    let name = match parts.len() {
        1 => first.name.to_string(),
        count => format!("{} and {} more", first.name, count - 1),
    };
    Ok((name, first.cols, first.format))
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} x {}, {})", self.name, self.rows, self.cols, self.format)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn column(values: Range<u8>) -> Weight {
        Weight::from_slab("w", Slab::dense(DType::F32, 1, &values.map(f32::from).collect::<Vec<_>>()))
    }

    #[test]
    fn composed_weights_read_any_range() {
        let read = |weight: Result<Weight>, rows| weight.unwrap().read(rows).unwrap().to_f32();
        assert_eq!(read(Weight::concat(vec![column(0..3), column(10..14)]), 2..5), [2.0, 10.0, 11.0]);
        let woven = Weight::interleave(vec![column(0..4), column(10..14)], 2);
        assert_eq!(read(woven, 1..7), [1.0, 10.0, 11.0, 2.0, 3.0, 12.0]);
        assert_eq!(read(column(0..12).pick_rows(1..3, 4), 1..5), [2.0, 5.0, 6.0, 9.0]);
        let padded = column(1..5).padded(2, [3, 2], DType::Bf16);
        assert_eq!(read(Ok(padded), 1..5), [2.0, 0.0, 0.0, 0.0, 3.0, 0.0, 4.0, 0.0]);
    }

    #[test]
    fn parts_of_different_formats_do_not_merge() {
        let half = Weight::from_slab("half", Slab::dense(DType::F16, 1, &[1.0]));
        let error = Weight::concat(vec![column(0..1), half]).unwrap_err();
        assert!(error.to_string().contains("half (1 x 1, f16)"), "{error}");
    }
}
