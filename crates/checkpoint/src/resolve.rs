//! Finds a declared weight among a checkpoint's tensors, by following its origin.

use anyhow::Result;
use celer_core::{DType, Declared, Origin, Slab, Weight};

use crate::files::Tensors;
use crate::formats::{self, Scheme};
use crate::names::numbered;
use crate::transpose::transposed;

pub(crate) struct Resolver<'a> {
    tensors: &'a Tensors,
    scheme: &'a Scheme,
}

impl<'a> Resolver<'a> {
    pub(crate) fn new(tensors: &'a Tensors, scheme: &'a Scheme) -> Self {
        Self { tensors, scheme }
    }

    pub(crate) fn weight(&self, declared: &Declared) -> Result<Weight> {
        self.follow(&declared.origin, declared.cols, 0)
    }

    /// The matrix at `origin`, which is `cols` wide. `number` stands for the `#` in a name.
    fn follow(&self, origin: &Origin, cols: usize, number: usize) -> Result<Weight> {
        match origin {
            Origin::Tensor { name, shape } => {
                formats::load(self.tensors, self.scheme, &numbered(name, number), shape, cols)
            }
            Origin::Rows { of, pick, period } => {
                self.follow(of, cols, number)?.pick_rows(pick.clone(), *period)
            }
            Origin::Numbered { of, count } => {
                let mut parts = Vec::new();
                for number in 0..*count {
                    parts.push(self.follow(of, cols, number)?);
                }
                Weight::concat(parts)
            }
            Origin::Transposed { of, rows } => Ok(transposed(self.follow(of, *rows, number)?, cols)),
            Origin::PlusOne(of) => {
                let weight = self.follow(of, cols, number)?;
                let values: Vec<_> = weight.to_f32()?.iter().map(|value| value + 1.0).collect();
                Ok(Weight::from_slab(&weight.name, Slab::dense(DType::F32, cols, &values)))
            }
            Origin::Beside { of, .. } => self.follow(of, cols, number),
            Origin::FirstOf(spellings) => {
                let Some(found) = spellings.iter().find(|spelling| self.has(spelling)) else {
                    let mut names: Vec<_> =
                        spellings.iter().map(|each| numbered(each.name(), number)).collect();
                    names.dedup();
                    return Err(self.tensors.lacks(&names.join("` or `")));
                };
                self.follow(found, cols, number)
            }
        }
    }

    /// Whether the checkpoint uses this spelling.
    pub(crate) fn has(&self, origin: &Origin) -> bool {
        match origin {
            Origin::Tensor { name, .. } => formats::is_stored(self.tensors, &numbered(name, 0)),
            Origin::Beside { of, name, shape } => {
                self.tensors.peek(name).is_some_and(|witness| witness.shape == *shape) && self.has(of)
            }
            Origin::FirstOf(spellings) => spellings.iter().any(|spelling| self.has(spelling)),
            Origin::Rows { of, .. }
            | Origin::Numbered { of, .. }
            | Origin::Transposed { of, .. }
            | Origin::PlusOne(of) => self.has(of),
        }
    }
}
