//! The factors that several adapters have for one weight, as two stacks that a row's adapter id chooses from.
//!
//! Each is padded with zeros to the largest rank. An adapter that leaves the weight alone has only zeros, and so do
//! the rows that have no adapter, whose id is the first.

use std::ops::Range;

use anyhow::{Result, ensure};
use celer_core::{DType, Format, Param, Slab, Weight};

use super::folder::Factors;

/// A GPU sorts a step's rows by matrix, with a counter for each in one block's shared memory.
const MAX_MATRICES: usize = 4096;

/// An adapter changes the weight by `up · down`, so `up` includes its scale.
pub(super) struct FactorStacks {
    pub(super) down: Weight,
    pub(super) up: Weight,
}

impl FactorStacks {
    /// For a weight that has `each` matrices, and what each adapter has for it. Gives `None` if that is nothing.
    pub(super) fn new(adapters: Vec<Option<Factors>>, weight: Param, each: usize) -> Result<Option<Self>> {
        let Some(widest) = adapters.iter().flatten().max_by_key(|factors| factors.up.cols) else {
            return Ok(None);
        };
        let (rank, most) = (widest.up.cols, (MAX_MATRICES / each).saturating_sub(1));
        ensure!(
            adapters.len() <= most,
            "at most {most} named adapters can be loaded if one has the tensor `{}`, not {}",
            widest.up.name,
            adapters.len()
        );
        let dtype = if adapters.iter().flatten().all(is_exact_in_bf16) { DType::Bf16 } else { DType::F32 };

        let (mut downs, mut ups) = (Vec::new(), Vec::new());
        for factors in [None].into_iter().chain(adapters) {
            let Some(Factors { down, up, scale }) = factors else {
                downs.push(Weight::zeros(each * rank, weight.cols, dtype));
                ups.push(Weight::zeros(weight.rows, rank, dtype));
                continue;
            };
            downs.push(scaled(down, 1.0, dtype).padded(each, [rank, weight.cols], dtype));
            ups.push(scaled(up, scale, dtype).padded(1, [weight.rows, rank], dtype));
        }
        Ok(Some(Self { down: Weight::concat(downs)?, up: Weight::concat(ups)? }))
    }
}

fn is_exact_in_bf16(Factors { down, up, scale }: &Factors) -> bool {
    const MANTISSA: u32 = (1 << (f32::MANTISSA_DIGITS - 1)) - 1;
    let is_power_of_two = scale.to_bits() & MANTISSA == 0;
    is_power_of_two && [down, up].iter().all(|factor| factor.format == Format::Dense(DType::Bf16))
}

/// Reading it fails at a value that is not finite. A kernel may keep a factor from other adapters' rows by
/// multiplying it by zero, which would not keep such a value from them.
fn scaled(factor: Weight, scale: f32, dtype: DType) -> Weight {
    let name = factor.name.clone();
    Weight::new(
        &name,
        factor.rows,
        factor.cols,
        Format::Dense(dtype),
        move |rows: Range<usize>, out: &mut Slab| {
            for value in factor.read(rows)?.to_f32().into_iter().map(|value| scale * value) {
                ensure!(
                    value.is_finite(),
                    "an adapter's tensor `{}` has a value that is not finite",
                    factor.name
                );
                dtype.push(&mut out.codes, value);
            }
            Ok(())
        },
    )
}
