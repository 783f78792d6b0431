//! Values in device memory.

use celer_core::{DType, Rows};

use crate::address::Address;
use crate::structs::RowsArg;

/// The widest load that a thread can make, in bytes.
const WIDEST_LOAD: usize = 16;

/// A value in device memory.
#[derive(Clone, Copy, Debug)]
pub struct Tensor {
    pub data: Address,
    /// Elements from the start of one row to the start of the next.
    pub stride: usize,
    /// The elements in a row.
    pub width: usize,
    /// The type of an element. It displays as the name that kernels know it by, such as `bf16`.
    pub dtype: DType,
    /// What it has a row for. [`DeviceStep::count`](crate::DeviceStep::count) says how many that is.
    pub rows: Rows,
}

impl Tensor {
    /// Stands for an optional value that is absent.
    pub const NONE: Self =
        Self { data: Address::NULL, stride: 0, width: 0, dtype: DType::F32, rows: Rows::Tokens };

    /// Rows of `width` elements, with no gaps.
    pub fn packed(data: Address, width: usize, dtype: DType) -> Self {
        Self { data, stride: width, width, dtype, rows: Rows::Tokens }
    }

    /// Whether every row can be read 16 bytes at a time.
    pub fn is_aligned(&self) -> bool {
        let stride_bytes = self.stride * self.dtype.bytes();
        self.data.0.is_multiple_of(WIDEST_LOAD as u64) && stride_bytes.is_multiple_of(WIDEST_LOAD)
    }

    /// Whether a kernel can copy its rows as they are to the operands of a matrix instruction.
    pub fn is_aligned_bf16(&self) -> bool {
        self.dtype == DType::Bf16 && self.is_aligned()
    }

    /// The tensor as a field of a kernel's arguments.
    pub fn arg(self) -> RowsArg {
        RowsArg { data: self.data, stride: self.stride as i32, width: self.width as i32 }
    }
}
