//! The facts by which model browsers tell one model from another.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::checkpoint::Checkpoint;
use crate::quantization::Quantization;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outline {
    /// The format that holds the most parameters.
    pub weight_format: String,
    pub layers: Option<usize>,
    pub hidden_size: Option<usize>,
}

impl Checkpoint {
    /// The outline of the model as it is stored, or as it would be after `quantize`.
    pub fn outline(&self, quantize: Option<Quantization>) -> Result<Outline> {
        let module = self.describe()?;
        let format = self.source().formats(&module, quantize)?;
        let mut parameters = BTreeMap::<String, usize>::new();
        for (_, declared) in module.declared() {
            *parameters.entry(format(declared)?.to_string()).or_default() += declared.rows * declared.cols;
        }
        let commonest = parameters.into_iter().max_by_key(|&(_, count)| count);
        Ok(Outline {
            weight_format: commonest.map(|(format, _)| format).unwrap_or_default(),
            layers: self.config.count("num_hidden_layers").ok(),
            hidden_size: self.config.width("hidden_size").ok(),
        })
    }
}
