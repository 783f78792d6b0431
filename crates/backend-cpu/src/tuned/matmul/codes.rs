//! Reads scales and codes from a packed panel into vectors.

use celer_core::{Code, DType, Levels, Multiplier, Quantized, ScaleType, e2m1_to_f32};

use crate::matrix::{Field, VECTOR_BYTES, multipliers_start, planes};
use crate::memory::CACHE_LINE;
use crate::simd::{LANES, Simd, prefetch};

/// The largest magnitude of a 4-bit float. All its values are multiples of a half.
const E2M1_MAX: f32 = 6.0;
/// [`Simd::load_e4m3`] gives values that are this many times too small.
const E4M3_SCALE: f32 = 256.0;
const F32_MANTISSA_BITS: usize = 23;
const BF16_BITS: usize = 16;
const BYTE_MASK: u32 = 0xff;
/// A chunk of 32 columns has this many quads.
const CHUNK_QUADS: usize = 8;

/// The values of 4-bit floats, raised by the largest and doubled: whole and unsigned, like affine codes.
const E2M1_AS_CODES: [u8; 16] = {
    let (mut table, mut code) = ([0; 16], 0);
    while code < 16 {
        table[code] = (2.0 * (e2m1_to_f32(code as u8) + E2M1_MAX)) as u8;
        code += 1;
    }
    table
};

/// How far ahead of its work a kernel asks for the weights.
const PREFETCH_BYTES: usize = 4096;

/// Asks for what lies a little further down the stream than `bytes`.
#[inline(always)]
pub(super) fn fetch_ahead(bytes: &[u8]) {
    for line in 0..bytes.len().div_ceil(CACHE_LINE) {
        prefetch(bytes.as_ptr().wrapping_add(PREFETCH_BYTES + line * CACHE_LINE));
    }
}

/// What turns a format's cells into quads of unsigned bytes.
#[derive(Clone, Copy)]
pub(super) struct Unpacker {
    bits: usize,
    /// The byte for each code, unless codes stand for themselves.
    table: Option<[u8; 16]>,
    /// The greatest byte that it can give.
    pub(super) top: u8,
}

impl Unpacker {
    pub(super) const E2M1: Self = Self { bits: 4, table: Some(E2M1_AS_CODES), top: (4.0 * E2M1_MAX) as u8 };

    pub(super) fn of(code: Code) -> Self {
        match code.levels() {
            Some(levels) => Self::levels(levels.as_bytes()),
            None if code == Code::E2m1 => Self::E2M1,
            None => Self::integers(code.bits()),
        }
    }

    #[inline(always)]
    pub(super) const fn integers(bits: usize) -> Self {
        Self { bits, table: None, top: u8::MAX >> (8 - bits) }
    }

    #[inline(always)]
    const fn levels(table: [u8; 16]) -> Self {
        Self { bits: 4, table: Some(table), top: u8::MAX }
    }

    /// The same as `self`, which is of this [kind](Self::kind), with all but a table of levels known to the compiler.
    #[inline(always)]
    pub(super) fn with_kind(self, kind: u8) -> Self {
        match kind {
            E2M1 => Self::E2M1,
            LEVELS => Self::levels(self.table.unwrap_or_default()),
            bits => Self::integers(bits.into()),
        }
    }

    /// A number that a kernel can be compiled for: the width of an integer code, [`E2M1`] or [`LEVELS`].
    pub(super) const fn kind(code: Code) -> u8 {
        match code {
            Code::E2m1 => E2M1,
            Code::Nonlinear(_) | Code::Codebook(_) => LEVELS,
            _ => code.bits() as u8,
        }
    }

    /// The bytes that this many columns of a panel take.
    #[inline(always)]
    pub(super) fn bytes(self, cols: usize) -> usize {
        cols * self.bits / 8 * LANES
    }

    /// Four columns of a chunk.
    #[inline(always)]
    fn quad<S: Simd>(self, s: S, chunk: &[u8], index: usize) -> S::Words {
        let mut bytes = s.splat_word(0);
        for plane in planes(self.bits) {
            if plane.bits > 0 {
                let (cell, shift) = plane.place(index);
                let cell = s.load_words(&chunk.as_chunks::<VECTOR_BYTES>().0[cell]);
                let placed = match shift.checked_sub(plane.low_bit) {
                    Some(down) => s.shift_right(cell, down),
                    None => s.shift_left(cell, plane.low_bit - shift),
                };
                bytes = s.or(bytes, s.and(placed, s.splat_word(plane.mask() << plane.low_bit)));
            }
        }
        match &self.table {
            Some(table) => s.look_up(table, bytes),
            None => bytes,
        }
    }

    /// Sixteen columns of a chunk, from its quad `first` on.
    #[inline(always)]
    pub(super) fn run<S: Simd>(self, s: S, chunk: &[u8], first: usize) -> [S::Words; 4] {
        // Spelt out, so that every shift and offset is a constant.
        [
            self.quad(s, chunk, first),
            self.quad(s, chunk, first + 1),
            self.quad(s, chunk, first + 2),
            self.quad(s, chunk, first + 3),
        ]
    }

    /// One column of a section's codes, in the low byte of each lane.
    #[inline(always)]
    pub(super) fn column<S: Simd>(self, s: S, codes: &[u8], col: usize) -> S::Words {
        let (chunk, quad) = (col / 4 / CHUNK_QUADS, col / 4 % CHUNK_QUADS);
        let mut code = s.splat_word(0);
        for plane in planes(self.bits) {
            if plane.bits > 0 {
                let (cell, shift) = plane.place(quad);
                let cell = s.load_words(&codes.as_chunks::<VECTOR_BYTES>().0[chunk * self.bits + cell]);
                let bits =
                    s.and(s.shift_right(cell, 8 * (col % 4) + shift), s.splat_word(plane.mask() & BYTE_MASK));
                code = s.or(code, s.shift_left(bits, plane.low_bit));
            }
        }
        match &self.table {
            Some(table) => s.and(s.look_up(table, code), s.splat_word(BYTE_MASK)),
            None => code,
        }
    }

    /// The four columns of a section's codes from `4 * index` on.
    #[inline(always)]
    pub(super) fn quad_of_section<S: Simd>(self, s: S, codes: &[u8], index: usize) -> S::Words {
        self.quad(s, &codes[index / CHUNK_QUADS * self.bits * VECTOR_BYTES..], index % CHUNK_QUADS)
    }
}

/// The kinds of [`Unpacker`] that have a table.
pub(super) const E2M1: u8 = 0;
pub(super) const LEVELS: u8 = 1;

/// The weights in one byte of a quad.
#[inline(always)]
pub(super) fn decode<S: Simd>(s: S, quad: S::Words, byte: usize, [scale, bias]: [S::Floats; 2]) -> S::Floats {
    s.mul_add(s.convert(s.and(s.shift_right(quad, 8 * byte), s.splat_word(BYTE_MASK))), scale, bias)
}

/// What turns a section's header into a scale and a bias, for codes as an [`Unpacker`] or [`Simd::load_e4m3`] gives them.
#[derive(Clone, Copy)]
pub(super) struct Scaling {
    q: Quantized,
    /// Where no bias is stored, the stored scale times these gives the scale and the bias.
    factors: [f32; 2],
    multipliers_starts: [usize; 2],
}

impl Scaling {
    pub(super) fn new(q: Quantized) -> Self {
        let factors = match q.code {
            Code::Affine(_) => [1.0, 0.0],
            Code::Symmetric(_) => [1.0, q.code.value(0)],
            Code::Nonlinear(levels) => [levels.unit(), -f32::from(Levels::ZERO_POINT) * levels.unit()],
            Code::Codebook(codebook) => {
                return Self::new(Quantized { code: Code::Nonlinear(&codebook.levels), ..q });
            }
            Code::E2m1 => [0.5, -E2M1_MAX],
            Code::E4m3 => [E4M3_SCALE, 0.0],
        };
        Self { q, factors, multipliers_starts: Self::multipliers_starts(q) }
    }

    /// The same as `self`, for a kernel that is compiled for formats like `q`.
    #[inline(always)]
    pub(super) fn with_format(self, q: Quantized, multipliers_starts: [usize; 2]) -> Self {
        Self { q, multipliers_starts, ..self }
    }

    /// The scale and the bias of a whole section.
    #[inline(always)]
    pub(super) fn of_section<S: Simd>(&self, s: S, header: &[u8]) -> [S::Floats; 2] {
        // Each arm has its own copy of the code, in which the type is a constant.
        match self.q.scale {
            kind @ ScaleType::Float(DType::Bf16) => self.stored_as(s, kind, header),
            kind @ ScaleType::Float(DType::F16) => self.stored_as(s, kind, header),
            kind => self.stored_as(s, kind, header),
        }
    }

    #[inline(always)]
    fn stored_as<S: Simd>(&self, s: S, kind: ScaleType, header: &[u8]) -> [S::Floats; 2] {
        let scale = numbers(s, kind, header, Field::Scale as usize);
        match self.q.code {
            Code::Affine(_) => [scale, numbers(s, kind, header, Field::Bias as usize)],
            _ => [s.mul(scale, s.splat(self.factors[0])), s.mul(scale, s.splat(self.factors[1]))],
        }
    }

    /// The scale and the bias of one of a section's groups.
    #[inline(always)]
    pub(super) fn of_group<S: Simd>(&self, s: S, header: &[u8], group: usize) -> [S::Floats; 2] {
        let [scale, bias] = self.of_section(s, header);
        let Some(multiplier) = self.q.multiplier else { return [scale, bias] };
        let [of_scales, of_biases] = self.multipliers_starts;
        [
            s.mul(scale, s.convert(multipliers(s, multiplier, &header[of_scales..], group))),
            s.mul(bias, s.convert(multipliers(s, multiplier, &header[of_biases..], group))),
        ]
    }

    /// Where a header has the multipliers of its scale and of its bias. A bias that is not stored follows the scale.
    #[inline(always)]
    pub(super) const fn multipliers_starts(q: Quantized) -> [usize; 2] {
        let of_bias = if q.code.has_bias() { Field::Bias } else { Field::Scale };
        [multipliers_start(q, Field::Scale), multipliers_start(q, of_bias)]
    }
}

/// Each row's multiplier for one group.
#[inline(always)]
pub(super) fn multipliers<S: Simd>(s: S, kind: Multiplier, bytes: &[u8], group: usize) -> S::Words {
    const NIBBLE_MASK: u32 = 0xf;
    let vectors = bytes.as_chunks::<LANES>().0;
    if let Multiplier::I8 = kind {
        return s.load_i8(bytemuck::cast_ref(&vectors[group]));
    }
    let nibbles =
        s.and(s.shift_right(s.load_u8(&vectors[group / 2]), group % 2 * 4), s.splat_word(NIBBLE_MASK));
    if let Multiplier::Odd4 = kind { s.or(s.shift_left(nibbles, 1), s.splat_word(1)) } else { nibbles }
}

/// Vector number `index` of an array of numbers.
#[inline(always)]
pub(super) fn numbers<S: Simd>(s: S, kind: ScaleType, bytes: &[u8], index: usize) -> S::Floats {
    match kind {
        ScaleType::Float(DType::Bf16) => {
            s.as_floats(s.shift_left(s.load_u16(&bytes.as_chunks().0[index]), BF16_BITS))
        }
        ScaleType::Float(DType::F16) => s.load_f16(&bytes.as_chunks().0[index]),
        ScaleType::Float(DType::F32) => s.as_floats(s.load_words(&bytes.as_chunks().0[index])),
        ScaleType::Float(DType::U32) => s.convert(s.load_words(&bytes.as_chunks().0[index])),
        // The smallest scale reads as zero rather than 2^-127, which no sum can tell apart.
        ScaleType::E8m0 => {
            s.as_floats(s.shift_left(s.load_u8(&bytes.as_chunks::<LANES>().0[index]), F32_MANTISSA_BITS))
        }
        ScaleType::E4m3 => s.mul(s.load_e4m3(&bytes.as_chunks().0[index]), s.splat(E4M3_SCALE)),
    }
}
