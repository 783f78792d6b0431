//! One tensor of a file in memory, and the two simplest ways to quantize it.

use celer_gguf_file::StoredTensor;
use half::{bf16, f16};

/// ggml's numbers for the types that the reference files have.
const TYPES: [(&str, u32); 5] =
    [("F32", Tensor::F32), ("F16", Tensor::F16), ("I32", 26), ("BF16", Tensor::BF16), ("MXFP4", 39)];
const BLOCK: usize = 32;

#[derive(Clone, Debug)]
pub struct Tensor {
    pub name: String,
    /// The outermost axis comes first.
    pub shape: Vec<usize>,
    pub type_number: u32,
    pub data: Vec<u8>,
}

impl Tensor {
    pub const F32: u32 = 0;
    pub const F16: u32 = 1;
    pub const Q4_0: u32 = 2;
    pub const Q8_0: u32 = 8;
    pub const BF16: u32 = 30;

    pub(crate) fn read(stored: &StoredTensor) -> Self {
        let blocks = stored.shape.iter().product::<usize>() / stored.kind.block_values;
        let mut data = vec![0; blocks * stored.kind.block_bytes];
        stored.read_blocks(0, &mut data).unwrap();
        let (_, type_number) = TYPES.into_iter().find(|&(name, _)| name == stored.kind.name).unwrap();
        Self { name: stored.name.to_string(), shape: stored.shape.clone(), type_number, data }
    }

    /// The rows of some tensors of one type, one tensor after another.
    pub fn stacked(name: &str, parts: &[Self]) -> Self {
        let mut whole = Self { name: name.into(), ..parts[0].clone() };
        whole.shape[0] = parts.iter().map(|part| part.shape[0]).sum();
        whole.data = parts.iter().flat_map(|part| part.data.clone()).collect();
        whole
    }

    /// Keeps only this many of its outermost rows, and returns the others.
    pub fn split_off(&mut self, rows: usize) -> Self {
        let data = self.data.split_off(self.data.len() / self.shape[0] * rows);
        let mut rest = Self { data, ..self.clone() };
        (rest.shape[0], self.shape[0]) = (self.shape[0] - rows, rows);
        rest
    }

    /// The tensor in Q4_0 or Q8_0, and the same values in F32. Like llama.cpp, it takes only matrices that the converter
    /// has narrowed to 16 bits, and whose rows are whole blocks.
    pub fn quantized(&self, type_number: u32) -> Option<[Self; 2]> {
        let widen: fn([u8; 2]) -> f32 = match self.type_number {
            _ if !self.shape.last()?.is_multiple_of(BLOCK) => return None,
            Self::F16 => |bytes| f16::from_le_bytes(bytes).into(),
            Self::BF16 => |bytes| bf16::from_le_bytes(bytes).into(),
            _ => return None,
        };
        let greatest_code = if type_number == Self::Q4_0 { 7.0 } else { 127.0 };
        let (mut blocks, mut floats) = (Vec::new(), Vec::new());
        for block in self.data.as_chunks::<2>().0.as_chunks::<BLOCK>().0 {
            let values = block.map(widen);
            let greatest = values.iter().fold(0.0, |greatest, value| value.abs().max(greatest));
            let scale = f16::from_f32(greatest / greatest_code);
            let codes = values
                .map(|value| (value / scale.to_f32()).round().clamp(-greatest_code, greatest_code) as i8);
            floats.extend(codes.iter().flat_map(|&code| (f32::from(code) * scale.to_f32()).to_le_bytes()));
            blocks.extend(scale.to_le_bytes());
            if type_number == Self::Q4_0 {
                let nibbles = codes.map(|code| (code + 8).cast_unsigned());
                blocks.extend((0..BLOCK / 2).map(|index| nibbles[index] | nibbles[index + BLOCK / 2] << 4));
            } else {
                blocks.extend(codes.map(i8::cast_unsigned));
            }
        }
        Some([(type_number, blocks), (Self::F32, floats)].map(|(type_number, data)| Self {
            type_number,
            data,
            ..self.clone()
        }))
    }
}
