//! Matmuls in f32, with weights of any format widened in registers.

use anyhow::Result;
use celer_core::{Call, Code, DType, Format, ScaleType};

use super::codes::{Scaling, Unpacker, decode, fetch_ahead, numbers};
use super::{Method, RUN, driver, format_of};
use crate::matrix::{Layout, PANEL_ROWS, VECTOR_BYTES};
use crate::simd::{Math, Simd, with_simd};
use crate::{Kernel, Loader};

crate::provide!(celer_core::ops::MATMUL, "float", with_simd!(build), 10, |query| format_of(query).map(drop));

/// Runs that are summed from zero before they join the total. Short sums round less, and overlap in time.
const BLOCK_RUNS: usize = 4;

/// A word holds two bf16 values, and each is the high half of the f32 that it stands for.
const HIGH_HALF: u32 = 0xffff_0000;

fn build<S: Simd>(s: S, loader: &mut Loader, call: &Call) -> Result<Kernel> {
    match loader.module.weight(call.node.expect(celer_core::ops::MATMUL)?.weight)?.format {
        Format::Dense(DType::Bf16) => driver::build(s, loader, call, |layout| Float { layout, widen: Bf16 }),
        Format::Dense(DType::F16) => driver::build(s, loader, call, |layout| Float { layout, widen: F16 }),
        Format::Dense(_) => driver::build(s, loader, call, |layout| Float { layout, widen: F32 }),
        Format::Quantized(q) if q.code == Code::E4m3 => {
            driver::build(s, loader, call, |layout| Float { layout, widen: E4m3(Scaling::new(q)) })
        }
        Format::Quantized(q) => {
            let widen = Quads(Scaling::new(q), Unpacker::of(q.code));
            driver::build(s, loader, call, |layout| Float { layout, widen })
        }
    }
}

/// A way to widen a section's codes.
trait Widen: Send + Sync + 'static {
    /// Whether `columns` applies the header. If not, the scale multiplies each block's sum.
    const SCALES_ITSELF: bool = false;

    /// The scale and the bias of one group of a section.
    #[inline(always)]
    fn header<S: Simd>(&self, s: S, _section: &[u8], _group: usize) -> [S::Floats; 2] {
        [s.splat(1.0), s.splat(0.0)]
    }

    /// Columns `4 * index` and the next three.
    fn columns<S: Simd>(&self, s: S, codes: &[u8], index: usize, header: [S::Floats; 2]) -> [S::Floats; 4];
}

/// The bytes of four columns whose elements are `size` bytes each.
#[inline(always)]
fn four_columns(codes: &[u8], index: usize, size: usize) -> &[u8] {
    let bytes = &codes[index * 4 * size * PANEL_ROWS..][..4 * size * PANEL_ROWS];
    fetch_ahead(bytes);
    bytes
}

/// Four vectors of plain numbers.
#[inline(always)]
fn plain<S: Simd>(s: S, dtype: DType, bytes: &[u8]) -> [S::Floats; 4] {
    let kind = ScaleType::Float(dtype);
    [
        numbers(s, kind, bytes, 0),
        numbers(s, kind, bytes, 1),
        numbers(s, kind, bytes, 2),
        numbers(s, kind, bytes, 3),
    ]
}

struct F32;

impl Widen for F32 {
    #[inline(always)]
    fn columns<S: Simd>(&self, s: S, codes: &[u8], index: usize, _: [S::Floats; 2]) -> [S::Floats; 4] {
        plain(s, DType::F32, four_columns(codes, index, 4))
    }
}

struct F16;

impl Widen for F16 {
    #[inline(always)]
    fn columns<S: Simd>(&self, s: S, codes: &[u8], index: usize, _: [S::Floats; 2]) -> [S::Floats; 4] {
        plain(s, DType::F16, four_columns(codes, index, 2))
    }
}

struct Bf16;

impl Widen for Bf16 {
    #[inline(always)]
    fn columns<S: Simd>(&self, s: S, codes: &[u8], index: usize, _: [S::Floats; 2]) -> [S::Floats; 4] {
        let pairs = four_columns(codes, index, 2).as_chunks::<VECTOR_BYTES>().0;
        let (a, b, high) = (s.load_words(&pairs[0]), s.load_words(&pairs[1]), s.splat_word(HIGH_HALF));
        [
            s.as_floats(s.shift_left(a, 16)),
            s.as_floats(s.and(a, high)),
            s.as_floats(s.shift_left(b, 16)),
            s.as_floats(s.and(b, high)),
        ]
    }
}

struct E4m3(Scaling);

impl Widen for E4m3 {
    #[inline(always)]
    fn header<S: Simd>(&self, s: S, section: &[u8], group: usize) -> [S::Floats; 2] {
        self.0.of_group(s, section, group)
    }

    #[inline(always)]
    fn columns<S: Simd>(&self, s: S, codes: &[u8], index: usize, _: [S::Floats; 2]) -> [S::Floats; 4] {
        let codes = four_columns(codes, index, 1).as_chunks().0;
        [s.load_e4m3(&codes[0]), s.load_e4m3(&codes[1]), s.load_e4m3(&codes[2]), s.load_e4m3(&codes[3])]
    }
}

/// Codes of any width. Only f32 precision and routers come this way, so one kernel serves them all.
struct Quads(Scaling, Unpacker);

impl Widen for Quads {
    const SCALES_ITSELF: bool = true;

    #[inline(always)]
    fn header<S: Simd>(&self, s: S, section: &[u8], group: usize) -> [S::Floats; 2] {
        self.0.of_group(s, section, group)
    }

    #[inline(always)]
    fn columns<S: Simd>(&self, s: S, codes: &[u8], index: usize, header: [S::Floats; 2]) -> [S::Floats; 4] {
        let quad = self.1.quad_of_section(s, codes, index);
        [
            decode(s, quad, 0, header),
            decode(s, quad, 1, header),
            decode(s, quad, 2, header),
            decode(s, quad, 3, header),
        ]
    }
}

/// A staged tile holds `[run][input]` of 16 floats.
struct Float<W> {
    layout: Layout,
    widen: W,
}

impl<S: Simd, W: Widen> Method<S> for Float<W> {
    fn words(&self) -> usize {
        self.layout.cols.next_multiple_of(RUN)
    }

    #[inline(always)]
    fn stage(&self, s: S, inputs: &[&[f32]], tile: &mut [u32]) {
        for (row, x) in inputs.iter().enumerate() {
            for (x, staged) in x.chunks(RUN).zip(tile.as_chunks_mut::<RUN>().0.chunks_exact_mut(inputs.len()))
            {
                staged[row] = bytemuck::cast(s.to_array(s.load_some(x)));
            }
        }
    }

    #[inline(always)]
    fn multiply<const P: usize, const R: usize>(
        &self,
        s: S,
        panels: [&[u8]; P],
        tile: &[u32],
        totals: &mut [[S::Floats; P]; R],
    ) {
        let Self { layout, widen } = self;
        let runs: &[[[[u32; 4]; 4]; R]] = tile.as_chunks().0.as_chunks().0.as_chunks().0;

        let (mut section_start, mut group) = (0, 0);
        for runs in runs.chunks(layout.group.div_ceil(RUN)) {
            let (mut codes, mut headers) = (panels, [[s.splat(0.0); 2]; P]);
            for (codes, header) in codes.iter_mut().zip(&mut headers) {
                *header = widen.header(s, &codes[section_start..], group);
                *codes = &codes[section_start + layout.header_bytes..];
            }
            let first_quad = group * layout.group / 4;
            group += 1;
            if group * layout.group == layout.section {
                (section_start, group) = (section_start + layout.section_bytes, 0);
            }
            for (block, runs) in runs.chunks(BLOCK_RUNS).enumerate() {
                let mut sums = [[s.splat(0.0); P]; R];
                for index in 0..4 * runs.len() {
                    let mut columns = [[s.splat(0.0); 4]; P];
                    for panel in 0..P {
                        let quad = first_quad + 4 * BLOCK_RUNS * block + index;
                        columns[panel] = widen.columns(s, codes[panel], quad, headers[panel]);
                    }
                    for col in 0..4 {
                        for (sums, x) in sums.iter_mut().zip(&runs[index / 4]) {
                            for (sum, columns) in sums.iter_mut().zip(&columns) {
                                *sum =
                                    s.mul_add(columns[col], s.splat(f32::from_bits(x[index % 4][col])), *sum);
                            }
                        }
                    }
                }
                for (totals, sums) in totals.iter_mut().zip(&sums) {
                    for ((total, &sum), &[scale, _]) in totals.iter_mut().zip(sums).zip(&headers) {
                        *total =
                            if W::SCALES_ITSELF { s.add(sum, *total) } else { s.mul_add(sum, scale, *total) };
                    }
                }
            }
        }
    }
}
