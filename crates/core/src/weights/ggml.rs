//! The formats of [ggml](https://github.com/ggml-org/ggml)'s types, which GGUF files hold.
//!
//! The files in `grids` list the vectors of the IQ types, as ggml's authors chose them, under the licence beside them.
//! Each word is one vector, and each of its digits is the index of a magnitude.

use super::{Code, Codebook, Format, Levels, Multiplier, Quantized, ScaleType};
use crate::DType;

impl Format {
    pub const Q4_0: Self = one_level(Code::Symmetric(4));
    pub const Q4_1: Self = one_level(Code::Affine(4));
    pub const Q5_0: Self = one_level(Code::Symmetric(5));
    pub const Q5_1: Self = one_level(Code::Affine(5));
    pub const Q8_0: Self = one_level(Code::Symmetric(8));
    pub const Q2_K: Self = two_levels(Code::Affine(2), 16, Multiplier::U4);
    pub const Q3_K: Self = two_levels(Code::Symmetric(3), 16, Multiplier::I8);
    pub const Q4_K: Self = two_levels(Code::Affine(4), 32, Multiplier::I8);
    pub const Q5_K: Self = two_levels(Code::Affine(5), 32, Multiplier::I8);
    pub const Q6_K: Self = two_levels(Code::Symmetric(6), 16, Multiplier::I8);
    pub const IQ4_NL: Self = one_level(Code::Nonlinear(&IQ4));
    pub const IQ4_XS: Self = two_levels(Code::Nonlinear(&IQ4), 32, Multiplier::I8);
    pub const IQ1_S: Self = two_levels(Code::Codebook(&IQ1), 32, Multiplier::Odd4);
    pub const IQ1_M: Self = two_levels(Code::Codebook(&IQ1), 16, Multiplier::Odd4);
    pub const IQ2_XXS: Self = two_levels(Code::Codebook(&IQ2_XXS), 32, Multiplier::Odd4);
    pub const IQ2_XS: Self = two_levels(Code::Codebook(&IQ2_XS), 16, Multiplier::Odd4);
    pub const IQ2_S: Self = two_levels(Code::Codebook(&IQ2_S), 16, Multiplier::Odd4);
    pub const IQ3_XXS: Self = two_levels(Code::Codebook(&IQ3_XXS), 32, Multiplier::Odd4);
    pub const IQ3_S: Self = two_levels(Code::Codebook(&IQ3_S), 32, Multiplier::Odd4);

    /// The formats that only ggml has, by its names for them. Q4_1 and Q5_1 are affine formats that MLX has too.
    pub const GGML: [(&str, Self); 17] = [
        ("Q4_K", Self::Q4_K),
        ("Q6_K", Self::Q6_K),
        ("Q8_0", Self::Q8_0),
        ("Q2_K", Self::Q2_K),
        ("IQ4_XS", Self::IQ4_XS),
        ("IQ3_S", Self::IQ3_S),
        ("Q4_0", Self::Q4_0),
        ("Q5_0", Self::Q5_0),
        ("Q3_K", Self::Q3_K),
        ("Q5_K", Self::Q5_K),
        ("IQ4_NL", Self::IQ4_NL),
        ("IQ1_S", Self::IQ1_S),
        ("IQ1_M", Self::IQ1_M),
        ("IQ2_XXS", Self::IQ2_XXS),
        ("IQ2_XS", Self::IQ2_XS),
        ("IQ2_S", Self::IQ2_S),
        ("IQ3_XXS", Self::IQ3_XXS),
    ];

    pub fn ggml_name(self) -> Option<&'static str> {
        Self::GGML.into_iter().find(|&(_, format)| format == self).map(|(name, _)| name)
    }
}

const SCALE: ScaleType = ScaleType::Float(DType::F16);

const fn one_level(code: Code) -> Format {
    Format::quantized(code, 32, SCALE)
}

const fn two_levels(code: Code, group: usize, multiplier: Multiplier) -> Format {
    Format::Quantized(Quantized {
        code,
        group,
        scale: SCALE,
        multiplier: Some(multiplier),
        fp8_inputs: false,
    })
}

const IQ4: Levels = Levels {
    values: [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113],
    fraction_bits: 0,
};

/// Its vectors hold -1, 0 and 1. One more bit says whether an eighth is added to all of them, or subtracted.
static IQ1: Codebook = Codebook {
    levels: Levels { values: [-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0], fraction_bits: 3 },
    tables: &[&grid::<2048>(include_bytes!("grids/iq1.txt"), 0), &[0, ALL_SIGNS]],
};

const IQ2_LEVELS: Levels = signed(&[8, 25, 43], 3);

/// Its files hold seven signs. All eight are kept, which makes a code a whole number of bytes.
static IQ2_XXS: Codebook =
    Codebook { levels: IQ2_LEVELS, tables: &[&grid::<256>(include_bytes!("grids/iq2_xxs.txt"), 0), &SIGNS] };

static IQ2_XS: Codebook = Codebook {
    levels: IQ2_LEVELS,
    tables: &[&grid::<512>(include_bytes!("grids/iq2_xs.txt"), 0), &EVEN_SIGNS],
};

static IQ2_S: Codebook =
    Codebook { levels: IQ2_LEVELS, tables: &[&grid::<1024>(include_bytes!("grids/iq2_s.txt"), 0), &SIGNS] };

/// A vector of the IQ3 types is half an octet. This type keeps all eight signs too.
static IQ3_XXS: Codebook = {
    const GRID: &[u8] = include_bytes!("grids/iq3_xxs.txt");
    Codebook {
        levels: signed(&[4, 12, 20, 28, 36, 44, 52, 62], 2),
        tables: &[&grid::<256>(GRID, 0), &grid::<256>(GRID, 4), &SIGNS],
    }
};

static IQ3_S: Codebook = {
    const GRID: &[u8] = include_bytes!("grids/iq3_s.txt");
    Codebook {
        levels: signed(&[1, 3, 5, 7, 9, 11, 13, 15], 0),
        tables: &[&grid::<512>(GRID, 0), &grid::<512>(GRID, 4), &SIGNS],
    }
};

/// The bit of a 4-bit code that is its sign, and that bit in each of eight codes.
const SIGN: usize = 8;
const ALL_SIGNS: u32 = 0x8888_8888;

/// Each bit of the index is the sign of one weight.
const SIGNS: [u32; 256] = signs();
/// The same for the first seven weights. The last has the sign that makes the number of negative ones even.
const EVEN_SIGNS: [u32; 128] = signs();

const fn signs<const N: usize>() -> [u32; N] {
    let (mut table, mut index) = ([0; N], 0);
    while index < N {
        let bits = if N == 128 && index.count_ones() % 2 == 1 { index + N } else { index };
        let mut weight = 0;
        while weight < Codebook::OCTET {
            table[index] |= (((bits >> weight & 1) * SIGN) as u32) << (4 * weight);
            weight += 1;
        }
        index += 1;
    }
    table
}

const fn signed(magnitudes: &[i8], fraction_bits: u8) -> Levels {
    let (mut values, mut code) = ([0; 16], 0);
    while code < magnitudes.len() {
        (values[code], values[code | SIGN]) = (magnitudes[code], -magnitudes[code]);
        code += 1;
    }
    Levels { values, fraction_bits }
}

/// The table for a file of `N` vectors, which are to start at the octet's weight `first`.
const fn grid<const N: usize>(text: &[u8], first: usize) -> [u32; N] {
    let word_bytes = text.len() / N;
    let (mut table, mut at) = ([0; N], 0);
    while at < text.len() {
        if text[at].is_ascii_digit() {
            table[at / word_bytes] |= ((text[at] - b'0') as u32) << (4 * (first + at % word_bytes));
        }
        at += 1;
    }
    table
}
