//! Finds a declared weight among a checkpoint's tensors, by following its origin.

use anyhow::Result;
use celer_core::{DType, Declared, Origin, Slab, Weight};

use crate::files::Tensors;
use crate::formats::{self, Scheme};
use crate::names::numbered;
use crate::reorder::Reordered;
use crate::transpose::{interleaved, transposed};

pub(crate) struct Resolver<'a> {
    tensors: &'a Tensors,
    scheme: &'a Scheme,
}

impl<'a> Resolver<'a> {
    pub(crate) fn new(tensors: &'a Tensors, scheme: &'a Scheme) -> Self {
        Self { tensors, scheme }
    }

    /// The weight with its columns in their true order, even if that takes dequantizing it.
    pub(crate) fn weight(&self, declared: &Declared) -> Result<Weight> {
        Ok(self.as_stored(declared)?.in_order())
    }

    /// The weight in its stored format, for which its columns may have to be in another order.
    pub(crate) fn as_stored(&self, declared: &Declared) -> Result<Reordered> {
        self.follow(&declared.origin, declared.cols, 0)
    }

    /// The matrix at `origin`, which is `cols` wide. `number` stands for the `#` in a name.
    fn follow(&self, origin: &Origin, cols: usize, number: usize) -> Result<Reordered> {
        let computed = |of: &Origin, compute: &dyn Fn(f32) -> f32| {
            let weight = self.follow(of, cols, number)?.in_order();
            let values: Vec<_> = weight.to_f32()?.into_iter().map(compute).collect();
            Ok(Weight::from_slab(&weight.name, Slab::dense(DType::F32, cols, &values)).into())
        };
        match origin {
            Origin::Tensor { name, shape } => {
                formats::load(self.tensors, self.scheme, &numbered(name, number), shape, cols)
            }
            Origin::Rows { of, picks, period } => {
                let whole = self.follow(of, cols, number)?;
                let tensor =
                    self.tensor_name(of).and_then(|name| self.tensors.in_gguf(&numbered(name, number)));
                if let Some(part) =
                    tensor.and_then(|tensor| formats::gguf::part(tensor, picks, *period, cols))
                {
                    return Ok(part);
                }
                Ok(Reordered { weight: whole.weight.pick_rows_in_turn(picks, *period)?, ..whole })
            }
            Origin::Numbered { of, count } => Reordered::stack(
                (0..*count).map(|number| self.follow(of, cols, number)).collect::<Result<_>>()?,
            ),
            Origin::Transposed { of, rows } => {
                Ok(transposed(self.follow(of, *rows, number)?.in_order(), cols).into())
            }
            Origin::Planar { of, channels } => {
                Ok(interleaved(self.follow(of, cols, number)?.in_order(), *channels).into())
            }
            Origin::PlusOne(of) => computed(of, &|value| value + 1.0),
            Origin::OverRoot { of, len } => computed(of, &|value| value / (*len as f32).sqrt()),
            Origin::Beside { of, .. } => self.follow(of, cols, number),
            Origin::FirstOf(spellings) => {
                let Some(found) = spellings.iter().find(|spelling| self.has(spelling)) else {
                    let mut names: Vec<_> =
                        origin.names().into_iter().map(|name| numbered(name, number)).collect();
                    names.dedup();
                    return Err(self.tensors.lacks(&names.join("` or `")));
                };
                self.follow(found, cols, number)
            }
        }
    }

    /// The name of the tensor that an origin stands for as it is, if there is one.
    fn tensor_name<'o>(&self, origin: &'o Origin) -> Option<&'o str> {
        match origin {
            Origin::Tensor { name, .. } => Some(name),
            Origin::Beside { of, .. } => self.tensor_name(of),
            Origin::FirstOf(spellings) => {
                self.tensor_name(spellings.iter().find(|spelling| self.has(spelling))?)
            }
            _ => None,
        }
    }

    /// Whether the checkpoint uses this spelling.
    pub(crate) fn has(&self, origin: &Origin) -> bool {
        match origin {
            Origin::Tensor { name, .. } => formats::is_stored(self.tensors, &numbered(name, 0)),
            Origin::Beside { of, name, shape } => {
                self.tensors.stored(name).is_some_and(|witness| witness.shape() == shape) && self.has(of)
            }
            Origin::FirstOf(spellings) => spellings.iter().any(|spelling| self.has(spelling)),
            Origin::Rows { of, .. }
            | Origin::Numbered { of, .. }
            | Origin::Transposed { of, .. }
            | Origin::Planar { of, .. }
            | Origin::OverRoot { of, .. }
            | Origin::PlusOne(of) => self.has(of),
        }
    }
}
