//! Codes that stand for the entries of a table.

use std::fmt;

/// The values of 4-bit codes that are not evenly spaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Levels {
    pub values: [i8; 16],
    /// The values are fixed-point numbers, with this many bits after the point.
    pub fraction_bits: u8,
}

impl Levels {
    /// What is added to a value to make an unsigned byte of it.
    pub const ZERO_POINT: u8 = 128;

    /// What a value of one stands for.
    pub const fn unit(&self) -> f32 {
        1.0 / (1 << self.fraction_bits) as f32
    }

    /// The values as the codes of an 8-bit [symmetric](crate::Code::Symmetric) format, which is how kernels take them.
    pub fn as_bytes(&self) -> [u8; 16] {
        self.values.map(|value| Self::ZERO_POINT.wrapping_add_signed(value))
    }
}

/// Quantizes eight neighbouring weights, an *octet*, as one vector.
///
/// An octet's code is an index into each of the tables, from its lowest bits up. The union of those entries is eight
/// 4-bit codes for the `levels`, with the first weight's lowest. Typically one table gives magnitudes, and another signs.
#[derive(PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Codebook {
    pub levels: Levels,
    /// There are two or three, and the length of each is a power of two.
    pub tables: &'static [&'static [u32]],
}

impl Codebook {
    /// The weights that share one code.
    pub const OCTET: usize = 8;

    /// The bits of an octet's code. Their number is even.
    pub fn bits(&self) -> usize {
        self.index_bits().sum()
    }

    /// How many of those index each table.
    pub fn index_bits(&self) -> impl Iterator<Item = usize> {
        self.tables.iter().map(|table| table.len().ilog2() as usize)
    }

    /// The eight 4-bit codes that an octet's code stands for. Any higher bits of `code` are ignored.
    #[inline]
    pub fn expand(&self, mut code: u32) -> u32 {
        let mut nibbles = 0;
        for table in self.tables {
            nibbles |= table[code as usize & (table.len() - 1)];
            code >>= table.len().ilog2();
        }
        nibbles
    }
}

impl fmt::Debug for Codebook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a codebook with indices of {:?} bits", Vec::from_iter(self.index_bits()))
    }
}
