//! One tensor's entry in a header, and the types that it may have.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::reader::{AGAIN, Reader};

const MAX_AXES: u32 = 4;

/// One of ggml's types. A row is a whole number of its blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorType {
    pub name: &'static str,
    pub block_values: usize,
    pub block_bytes: usize,
}

impl TensorType {
    fn numbered(number: u32) -> Option<Self> {
        let (name, block_values, block_bytes) = match number {
            0 => ("F32", 1, 4),
            1 => ("F16", 1, 2),
            2 => ("Q4_0", 32, 18),
            3 => ("Q4_1", 32, 20),
            6 => ("Q5_0", 32, 22),
            7 => ("Q5_1", 32, 24),
            8 => ("Q8_0", 32, 34),
            9 => ("Q8_1", 32, 36),
            10 => ("Q2_K", 256, 84),
            11 => ("Q3_K", 256, 110),
            12 => ("Q4_K", 256, 144),
            13 => ("Q5_K", 256, 176),
            14 => ("Q6_K", 256, 210),
            15 => ("Q8_K", 256, 292),
            16 => ("IQ2_XXS", 256, 66),
            17 => ("IQ2_XS", 256, 74),
            18 => ("IQ3_XXS", 256, 98),
            19 => ("IQ1_S", 256, 50),
            20 => ("IQ4_NL", 32, 18),
            21 => ("IQ3_S", 256, 110),
            22 => ("IQ2_S", 256, 82),
            23 => ("IQ4_XS", 256, 136),
            24 => ("I8", 1, 1),
            25 => ("I16", 1, 2),
            26 => ("I32", 1, 4),
            27 => ("I64", 1, 8),
            28 => ("F64", 1, 8),
            29 => ("IQ1_M", 256, 56),
            30 => ("BF16", 1, 2),
            34 => ("TQ1_0", 256, 54),
            35 => ("TQ2_0", 256, 66),
            39 => ("MXFP4", 32, 17),
            40 => ("NVFP4", 64, 36),
            41 => ("Q1_0", 128, 18),
            42 => ("Q2_0", 64, 18),
            43 => ("F8_E4M3", 1, 1),
            _ => return None,
        };
        Some(Self { name, block_values, block_bytes })
    }
}

/// A tensor that lies wholly within its file. Cloning shares the file.
#[derive(Clone)]
pub struct StoredTensor {
    pub name: Arc<str>,
    pub kind: TensorType,
    /// The outermost axis comes first, as in NumPy. The file lists them the other way round. None is empty.
    pub shape: Vec<usize>,
    pub path: Arc<Path>,
    file: Arc<File>,
    pub(crate) offset: u64,
    pub(crate) bytes: u64,
}

impl StoredTensor {
    pub(crate) fn read(reader: &mut Reader, file: &Arc<File>, path: &Arc<Path>) -> Result<Self> {
        let name = reader.name()?;
        let axes = reader.u32()?;
        ensure!(
            axes <= MAX_AXES,
            "its tensor `{name}` has {axes} axes, and the limit is {MAX_AXES}; {AGAIN}"
        );
        let mut shape = (0..axes).map(|_| Ok(reader.u64()? as usize)).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        if shape.is_empty() {
            shape.push(1);
        }
        let number = reader.u32()?;
        let kind = TensorType::numbered(number)
            .with_context(|| format!("its tensor `{name}` has the type number {number}, which is unknown"))?;
        let bytes = stored_bytes(&shape, kind).with_context(|| {
            format!("its tensor `{name}` has the shape {shape:?}, which no {} tensor can; {AGAIN}", kind.name)
        })?;
        let (file, path, offset) = (file.clone(), path.clone(), reader.u64()?);
        Ok(Self { name: name.into(), kind, shape, path, file, offset, bytes })
    }

    /// Fills `out` with the tensor's blocks, from the one numbered `first`.
    pub fn read_blocks(&self, first: usize, out: &mut [u8]) -> Result<()> {
        let start = self.offset + (first * self.kind.block_bytes) as u64;
        self.file.read_exact_at(out, start).with_context(|| format!("can't read {self}"))
    }
}

fn stored_bytes(shape: &[usize], kind: TensorType) -> Option<u64> {
    let values = shape.iter().try_fold(1usize, |values, &length| values.checked_mul(length))?;
    let is_possible = values > 0 && shape.last()?.is_multiple_of(kind.block_values);
    (values / kind.block_values)
        .checked_mul(kind.block_bytes)
        .filter(|_| is_possible)
        .map(|bytes| bytes as u64)
}

impl fmt::Display for StoredTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the tensor `{}` in {}", self.name, self.path.file_name().unwrap_or_default().display())
    }
}
