//! Gives each weight that a module declares its source.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use celer_core::{Config, DType, Declared, Format, Module, Role, Weight};

use crate::coverage::check_coverage;
use crate::files::{Place, Tensors};
use crate::formats::Scheme;
use crate::names::is_in_layer;
use crate::quantization::Quantization;
use crate::quantize::{lazily, narrowed};
use crate::reorder::reorder_inputs;
use crate::resolve::Resolver;
use crate::{adapter, synthetic, tied};

/// Where [`Checkpoint::bind`](crate::Checkpoint::bind) gets the weights, and what it does to them.
#[derive(Clone, Debug, Default)]
pub struct BindOptions {
    /// Draws random weights, in the formats that the config describes, and opens no weight file.
    pub synthetic: bool,
    /// Quantizes each matrix that has more bits than this, as it is read.
    pub quantize: Option<Quantization>,
    /// Rounds to bf16 each matrix that stays dense.
    pub to_bf16: bool,
    /// A PEFT or mlx-lm LoRA folder.
    pub adapter: Option<PathBuf>,
    /// More such folders, among which each span chooses.
    pub adapters: Vec<PathBuf>,
}

/// The weights in one place, with the config that describes them.
pub(crate) struct WeightSource<'a> {
    pub(crate) place: &'a Place,
    /// Those that have weights of their own.
    pub(crate) subfolders: Vec<&'a str>,
    pub(crate) config: &'a Config,
    /// What messages call the model.
    pub(crate) model_type: &'a str,
}

impl WeightSource<'_> {
    pub(crate) fn tensors(&self, module: &Module) -> Result<Tensors> {
        self.place.tensors(module, &self.subfolders)
    }

    /// The format that each weight will have, for which no weight file is opened. A config says that, and so does the
    /// header of a GGUF file.
    pub(crate) fn formats(
        &self,
        module: &Module,
        quantize: Option<Quantization>,
    ) -> Result<impl Fn(&Declared) -> Result<Format> + use<>> {
        let scheme = Scheme::new(self.config)?;
        let has_types = matches!(self.place, Place::Gguf(..)) && quantize.is_none_or(|to| to.mix.is_none());
        let tensors = has_types.then(|| self.tensors(module)).transpose()?;
        Ok(move |declared: &Declared| {
            let Some(tensors) = &tensors else { return scheme.format(declared, quantize) };
            let stored = Resolver::new(tensors, &scheme).as_stored(declared)?.weight.format;
            let target = quantize.and_then(|to| to.target(declared, stored, scheme.dtype));
            Ok(target.map_or(stored, Format::Quantized))
        })
    }

    pub(crate) fn bind(&self, module: &mut Module, options: &BindOptions) -> Result<()> {
        let scheme = Scheme::new(self.config)?;
        let quantized = |declared: &Declared, weight: Weight| {
            let target = options.quantize.and_then(|to| to.target(declared, weight.format, scheme.dtype));
            match target {
                Some(target) => lazily(weight, target),
                None => narrowed_if_asked(declared, weight, options),
            }
        };
        let mut orders = HashMap::new();
        if options.synthetic {
            let format = self.formats(module, options.quantize)?;
            module.bind(|declared| {
                let weight = synthetic::weight(declared, format(declared)?);
                Ok(narrowed_if_asked(declared, weight, options))
            })?;
        } else {
            options.quantize.map_or(Ok(()), Quantization::check_encodable)?;
            let tensors = self.tensors(module)?;
            let resolver = Resolver::new(&tensors, &scheme);
            tied::untie_if_different(module, &resolver)?;
            let params: HashMap<_, _> =
                module.declared().iter().map(|(param, declared)| (declared.clone(), *param)).collect();
            let mut changed = false;
            module.bind(|declared| {
                let mut stored = resolver.as_stored(declared)?;
                // The head may be the embedding table too, or be replaced by an adapter's.
                if !is_in_layer(declared.origin.name()) {
                    stored = stored.in_order().into();
                }
                if !stored.orders.is_empty() {
                    orders.insert(params[declared], stored.orders);
                }
                let weight = quantized(declared, stored.weight.clone());
                changed |=
                    weight.format != stored.weight.format && !matches!(weight.format, Format::Dense(_));
                Ok(weight)
            })?;
            if options.quantize.is_some() && !changed {
                tracing::info!("nothing was quantized, as no matrix has more bits than were asked for");
            }
            check_coverage(&tensors, module, self.config, self.model_type)?;
        }
        if let Some(folder) = &options.adapter {
            adapter::apply(folder, module, quantized)
                .with_context(|| format!("can't apply the adapter {}", folder.display()))?;
        }
        adapter::add_named(&options.adapters, module, quantized)?;
        // This comes last, since an adapter's factors read their input in its true order.
        reorder_inputs(module, orders)
    }
}

fn narrowed_if_asked(declared: &Declared, weight: Weight, options: &BindOptions) -> Weight {
    let is_wider = matches!(weight.format, Format::Dense(dtype) if dtype != DType::Bf16);
    if options.to_bf16 && is_wider && declared.role == Role::Matrix {
        narrowed(weight, DType::Bf16)
    } else {
        weight
    }
}
