//! Packs weights into the layout that dequantize.wgsl draws and reads.

use std::ops::Range;

use anyhow::Result;
use celer_core::{Code, DType, Format, Multiplier, Quantized, ScaleType, Weight};

use crate::buffer::{BufferId, SlicedBuffer, WORD_BYTES};
use crate::shader::{Access, Element, Shader};

pub(crate) const PANEL_ROWS: usize = 16;
/// Kernels decode a row this many columns at a time.
pub(crate) const OCTET_COLS: usize = 8;
/// Rows are padded with zeros to a multiple of this many columns.
pub(crate) const COL_ALIGNMENT: usize = 64;
/// Panels are uploaded about this many bytes at a time.
const UPLOAD_BYTES: usize = 8 << 20;

/// The same word of each row in a panel.
type PanelWords = [[u8; WORD_BYTES]; PANEL_ROWS];

/// A weight in device memory, cut into horizontal strips of [`PANEL_ROWS`] rows, which GEMM libraries call panels.
/// It is one matrix or a stack of them, in which each matrix starts a new panel.
#[derive(Clone)]
pub(crate) struct PanelMatrix {
    pub(crate) weight: Weight,
    /// The matrices in the stack.
    pub(crate) count: usize,
    /// Its units are panels.
    pub(crate) memory: SlicedBuffer,
    /// The [`lookup_table`] of its format, if that has one.
    pub(crate) lookup: Option<BufferId>,
}

impl PanelMatrix {
    /// The panels that a weight takes as a stack of `count` matrices.
    pub(crate) fn total_panels(weight: &Weight, count: usize) -> usize {
        count * (weight.rows / count).div_ceil(PANEL_ROWS)
    }

    pub(crate) fn panel_bytes(weight: &Weight) -> usize {
        RowWords::of(weight).total() * size_of::<PanelWords>()
    }

    pub(crate) fn rows_per_matrix(&self) -> usize {
        self.weight.rows / self.count
    }

    pub(crate) fn panels_per_matrix(&self) -> usize {
        self.rows_per_matrix().div_ceil(PANEL_ROWS)
    }

    pub(crate) fn padded_cols(&self) -> usize {
        self.weight.cols.next_multiple_of(COL_ALIGNMENT)
    }

    /// Gives a kernel what dequantize.wgsl needs.
    pub(crate) fn bind(&self, shader: Shader) -> Shader {
        let words = RowWords::of(&self.weight);
        with_format(shader, self.weight.format)
            .table("lookup", self.lookup)
            .u32_arg("scales_start", words.codes)
            .u32_arg("biases_start", words.codes + words.scales)
            .sliced("weights", &self.memory, Element::Vec4(DType::U32), Access::Read)
    }

    /// The ranges of panels to upload at once. None of them crosses from one slice into the next.
    pub(crate) fn upload_ranges(&self) -> Vec<Range<usize>> {
        let panels_per_upload = UPLOAD_BYTES.div_ceil(self.memory.unit_bytes);
        let all_panels = 0..Self::total_panels(&self.weight, self.count);
        split(all_panels, self.memory.units_per_slice)
            .flat_map(|slice| split(slice, panels_per_upload))
            .collect()
    }

    /// Reads a range of panels from the checkpoint, and packs them.
    pub(crate) fn pack(&self, panels: Range<usize>) -> Result<Vec<PanelWords>> {
        let first_row = self.first_row_of(panels.start);
        let slab = self.weight.read(first_row..self.first_row_of(panels.end))?;
        let words = RowWords::of(&self.weight);
        let mut packed = vec![PanelWords::default(); panels.len() * words.total()];
        for (panel, panel_words) in panels.zip(packed.chunks_mut(words.total())) {
            let rows = self.first_row_of(panel)..self.first_row_of(panel + 1);
            for (row_in_panel, row) in rows.enumerate() {
                let [codes, scales, biases] = slab.row(row - first_row);
                interleave(codes, row_in_panel, panel_words);
                interleave(scales, row_in_panel, &mut panel_words[words.codes..]);
                interleave(biases, row_in_panel, &mut panel_words[words.codes + words.scales..]);
            }
        }
        Ok(packed)
    }

    /// The row of the whole weight at which a panel starts.
    fn first_row_of(&self, panel: usize) -> usize {
        let matrix = panel / self.panels_per_matrix();
        matrix * self.rows_per_matrix() + panel % self.panels_per_matrix() * PANEL_ROWS
    }
}

/// Cuts a range into pieces of `len`, of which the last may be shorter.
fn split(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    let end = range.end;
    range.step_by(len).map(move |start| start..end.min(start + len))
}

/// Writes one row's bytes, a word at a time, among those of the other rows in its panel.
fn interleave(bytes: &[u8], row_in_panel: usize, panel_words: &mut [PanelWords]) {
    let (words, rest) = bytes.as_chunks();
    for (out, word) in panel_words.iter_mut().zip(words) {
        out[row_in_panel] = *word;
    }
    if !rest.is_empty() {
        panel_words[words.len()][row_in_panel][..rest.len()].copy_from_slice(rest);
    }
}

/// The words that each part of a padded row takes.
#[derive(Clone, Copy)]
struct RowWords {
    codes: usize,
    scales: usize,
    biases: usize,
}

impl RowWords {
    fn of(weight: &Weight) -> Self {
        let cols = weight.cols.next_multiple_of(COL_ALIGNMENT);
        let section = match weight.format {
            Format::Dense(_) => 1,
            Format::Quantized(q) => q.section(),
        };
        let [code_bytes, _, _] = weight.format.row_parts(cols);
        // The padding may start a group, which then needs a scale too.
        let [_, scale_bytes, bias_bytes] = weight.format.row_parts(cols.next_multiple_of(section));
        Self {
            codes: code_bytes.div_ceil(WORD_BYTES),
            scales: scale_bytes.div_ceil(WORD_BYTES),
            biases: bias_bytes.div_ceil(WORD_BYTES),
        }
    }

    fn total(self) -> usize {
        self.codes + self.scales + self.biases
    }
}

/// For a format whose codes are looked up: its sixteen levels, and then the entries of any codebook. Each entry is two
/// floats, for its low and its high half, since a table holds only floats.
pub(crate) fn lookup_table(format: Format) -> Option<Vec<f32>> {
    let Format::Quantized(Quantized { code, .. }) = format else { return None };
    code.levels()?;
    let mut table = Vec::from_iter((0..16).map(|level| code.value(level)));
    if let Code::Codebook(codebook) = code {
        let entries = codebook.tables.concat();
        table.extend(
            entries.into_iter().flat_map(|entry| [entry as u16, (entry >> u16::BITS) as u16].map(f32::from)),
        );
    }
    Some(table)
}

/// Sets the constants that describe a format to dequantize.wgsl.
fn with_format(shader: Shader, format: Format) -> Shader {
    // A dense weight has no scales, so any will do.
    let unscaled = Quantized {
        code: Code::E4m3,
        group: 1,
        scale: ScaleType::Float(DType::F32),
        multiplier: None,
        fp8_inputs: false,
    };
    let (q, code_type, code_bits) = match format {
        Format::Dense(dtype) => (unscaled, float_type_name(dtype), 8 * dtype.bytes()),
        Format::Quantized(q) => (q, code_type_name(q.code).into(), q.code.bits()),
    };
    let mut index_bits = [0; 3];
    if let Code::Codebook(codebook) = q.code {
        index_bits.iter_mut().zip(codebook.index_bits()).for_each(|(own, bits)| *own = bits);
    }
    shader
        .define("CODE_TYPE", code_type)
        .constant("CODE_BITS", code_bits)
        .constant("OCTET_WORDS", (OCTET_COLS * code_bits).div_ceil(u32::BITS as usize))
        .define("INDEX_BITS", format!("vec3u({}u, {}u, {}u)", index_bits[0], index_bits[1], index_bits[2]))
        .constant("GROUP_SIZE", q.group)
        .constant("SECTION_SIZE", q.section())
        .constant("SECTION_SCALE_BITS", 8 * q.section_scale_bytes())
        .define("SCALE_TYPE", scale_type_name(q.scale))
        .constant("SCALE_BITS", 8 * q.scale.bytes())
        .constant("MULTIPLIER_BITS", q.multiplier.map_or(0, Multiplier::bits))
        .define("ODD_MULTIPLIERS", q.multiplier == Some(Multiplier::Odd4))
}

fn code_type_name(code: Code) -> &'static str {
    match code {
        Code::Affine(_) => "AFFINE",
        Code::Symmetric(_) => "SYMMETRIC",
        Code::Nonlinear(_) => "NONLINEAR",
        Code::Codebook(_) => "CODEBOOK",
        Code::E2m1 => "E2M1",
        Code::E4m3 => "E4M3",
    }
}

fn float_type_name(dtype: DType) -> String {
    dtype.to_string().to_uppercase()
}

fn scale_type_name(scale: ScaleType) -> String {
    match scale {
        ScaleType::Float(dtype) => float_type_name(dtype),
        ScaleType::E8m0 => "E8M0".into(),
        ScaleType::E4m3 => "E4M3".into(),
    }
}
