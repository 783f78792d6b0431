//! Test data that is the same on every run and every machine.

use celer_core::{Code, DType, Format, Multiplier, Quantized, ScaleType, Slab};

/// SplitMix64.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn from_name(name: &str) -> Self {
        Self(name.bytes().fold(0, |seed, byte| Self(seed ^ u64::from(byte)).next()))
    }

    pub(crate) fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    pub(crate) fn between(&mut self, low: f32, high: f32) -> f32 {
        low + (high - low) * (self.next() >> 40) as f32 / (1 << 24) as f32
    }

    /// Close to normal, with a spread of one.
    pub(crate) fn normal(&mut self) -> f32 {
        let bits = self.next();
        let sum: u64 = (0..4).map(|part| bits >> (16 * part) & 0xffff).sum();
        (sum as f32 - 131_070.0) / 37_837.0
    }

    /// Normal values of eight significant bits, so that a device loses nothing by holding them in 16.
    pub(crate) fn values(&mut self, count: usize, spread: f32) -> Vec<f32> {
        (0..count).map(|_| f32::from_bits((self.normal() * spread).to_bits() & 0xffff_0000)).collect()
    }

    /// A matrix that keeps the spread of its input at about one.
    pub(crate) fn matrix(&mut self, rows: usize, cols: usize, format: Format) -> Slab {
        let spread = (cols as f32).sqrt().recip();
        let q = match format {
            Format::Quantized(q) => q,
            Format::Dense(dtype) => {
                return Slab::dense(
                    dtype,
                    cols,
                    &(0..rows * cols).map(|_| self.normal() * spread).collect::<Vec<_>>(),
                );
            }
        };
        let mut slab = Slab::empty(format, cols);
        let len = rows * format.row_parts(cols)[0];
        slab.codes = std::iter::repeat_with(|| self.next().to_le_bytes()).flatten().take(len).collect();
        if q.code == Code::E4m3 {
            // No quantizer writes the all-ones code, which some hardware reads as NaN.
            slab.codes.iter_mut().filter(|code| **code & 0x7f == 0x7f).for_each(|code| *code -= 0x21);
        }
        (0..rows * cols / q.section()).for_each(|_| self.push_scale(q, spread, &mut slab));
        slab
    }

    fn push_scale(&mut self, q: Quantized, spread: f32, slab: &mut Slab) {
        let top = ((1 << q.code.bits()) - 1) as f32;
        let code_spread = match q.code {
            Code::Affine(_) => 0.3 * top,
            Code::E2m1 => 3.0,
            Code::E4m3 => 100.0,
            code => code.spread(),
        };
        let scale = spread / code_spread * self.between(0.5, 1.5);
        if let Some(multiplier) = q.multiplier {
            return self.push_two_levels(q, multiplier, scale, slab);
        }
        match q.scale {
            ScaleType::Float(dtype) if q.code.has_bias() => {
                // About half of MLX's scales are negative.
                let scale = if self.below(2) == 0 { scale } else { -scale };
                dtype.push(&mut slab.scales, scale);
                dtype.push(&mut slab.biases, -scale * top * self.between(0.4, 0.6));
            }
            ScaleType::Float(dtype) => dtype.push(&mut slab.scales, scale),
            ScaleType::E8m0 => slab.scales.push((127.0 + scale.log2()).round() as u8),
            // These are the subnormal scales and the first normal ones, where real models' lie.
            ScaleType::E4m3 => slab.scales.push((scale * 512.0).clamp(1.0, 15.0) as u8 + self.below(4) as u8),
        }
    }

    /// Appends a super-block whose groups have scales of about `scale`.
    fn push_two_levels(&mut self, q: Quantized, kind: Multiplier, scale: f32, slab: &mut Slab) {
        let stored = match kind {
            // As a quantizer does, this keeps each bias near the middle of its group's range.
            Multiplier::I8 if q.code.has_bias() => 24..64,
            Multiplier::U4 => 8..16,
            Multiplier::I8 => 0..256,
            Multiplier::Odd4 => 0..16,
        };
        let typical = f32::from(kind.read(&[(stored.start + stored.len() * 3 / 8) as u8], 0));
        let number = if self.below(2) == 0 { scale / typical } else { -scale / typical };
        let groups = 0..Quantized::SUPER_BLOCK / q.group;
        let multipliers = Vec::from_iter(groups.map(|_| (stored.start + self.below(stored.len())) as u8));
        DType::F16.push(&mut slab.scales, number);
        Slab::pack(&multipliers, kind.bits(), &mut slab.scales);
        if q.code.has_bias() {
            let top = ((1 << q.code.bits()) - 1) as f32;
            let nearby =
                Vec::from_iter(multipliers.iter().map(|&own| own - self.below(usize::from(own) / 4) as u8));
            DType::F16.push(&mut slab.biases, -number * top * self.between(0.5, 0.6));
            Slab::pack(&nearby, kind.bits(), &mut slab.biases);
        }
    }
}

/// Every weight format that a checkpoint can hold, apart from ggml's. The first few stand for the rest at the quick level.
pub(crate) fn formats() -> Vec<Format> {
    use DType::{Bf16, F16, F32};
    let mut formats = vec![Format::Dense(Bf16), Format::Dense(F16), Format::Dense(F32)];
    formats.extend([Format::MXFP4, Format::MXFP8, Format::NVFP4]);
    formats.push(Format::quantized(Code::E4m3, 128, ScaleType::Float(F32)));
    formats.extend([Format::affine(4, 32, F16), Format::affine(4, 128, F32)]);
    formats.extend([2, 3, 4, 5, 6, 8].map(|bits| Format::affine(bits, 64, Bf16)));
    formats.extend([Format::affine(4, 64, F16), Format::affine(4, 32, Bf16), Format::affine(4, 128, F16)]);
    formats.push(Format::quantized(Code::E4m3, 128, ScaleType::Float(Bf16)));
    for bits in [2, 3, 5, 6, 8] {
        formats.extend([Format::affine(bits, 32, F32), Format::affine(bits, 128, F16)]);
    }
    formats
}

/// How many of [`formats`] the quick level takes.
pub(crate) const QUICK_FORMATS: usize = 15;

/// A format's name with no spaces, and with all that tells it from the others.
pub(crate) fn label(format: Format) -> String {
    match format {
        _ if format.ggml_name().is_some() => format.to_string().to_lowercase(),
        Format::Quantized(Quantized { group, scale: ScaleType::Float(dtype), fp8_inputs: true, .. }) => {
            format!("w8a8g{group}-{dtype}")
        }
        Format::Quantized(Quantized { code, group, scale: ScaleType::Float(dtype), .. }) => {
            format!("{}{}g{group}-{dtype}", if code.has_bias() { "q" } else { "fp" }, code.bits())
        }
        _ => format.to_string(),
    }
}
