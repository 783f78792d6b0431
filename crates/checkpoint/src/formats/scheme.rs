//! The format that each weight should have, going by the config alone.

use anyhow::Result;
use celer_core::{Config, DType, Declared, Format, Role};
use serde_json::Value;

use super::fp4::{self, MXFP4_GROUP};
use super::fp8::{self, Fp8Setting};
use super::method::Method;
use super::settings::{FloatSetting, Setting, Settings};
use crate::mix::ModelShape;
use crate::names::{canonical_in_config, is_in_layer, module_of, numbered};
use crate::quantization::{Quantization, supported_group};

/// The keys under which different writers list the modules that they left dense.
const SKIP_LISTS: [&str; 4] = ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"];

pub(crate) struct Scheme {
    /// The type of dense weights.
    pub(crate) dtype: DType,
    pub(super) method: Method,
    /// Patterns for the modules that the method leaves dense.
    skipped: Vec<String>,
    /// Whether the routed experts of an FP8 checkpoint are in MXFP4.
    fp4_experts: bool,
    shape: ModelShape,
}

impl Scheme {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let key = if config.states("dtype") { "dtype" } else { "torch_dtype" };
        let dtype = match config.optional::<Value>(key)?.as_ref().and_then(Value::as_str) {
            Some("float32") => DType::F32,
            Some("float16") => DType::F16,
            _ => DType::Bf16,
        };
        // A family outside the workspace need not have these keys.
        let shape = ModelShape {
            layers: config.count("num_hidden_layers").unwrap_or(0),
            is_tied: config.flag("tie_word_embeddings").unwrap_or(false),
        };
        let Some(section) = config.section("quantization")?.or(config.section("quantization_config")?) else {
            return Ok(Self { dtype, method: Method::Dense, skipped: Vec::new(), fp4_experts: false, shape });
        };
        let mut skipped = Vec::new();
        for key in SKIP_LISTS {
            let patterns: Vec<String> = section.optional(key)?.unwrap_or_default();
            skipped.extend(patterns.iter().map(|pattern| canonical_in_config(pattern)));
        }
        let expert_dtype = section.optional::<String>("expert_dtype")?.or(config.optional("expert_dtype")?);
        let fp4_experts = expert_dtype.is_some_and(|name| name == "fp4");
        Ok(Self { dtype, method: Method::new(section)?, skipped, fp4_experts, shape })
    }

    /// The format that a weight would have once it is loaded, and quantized further if that is asked for.
    pub(crate) fn format(&self, declared: &Declared, quantize: Option<Quantization>) -> Result<Format> {
        if let Role::Ids { .. } = declared.role {
            return Ok(Format::Dense(DType::F32));
        }
        if let Some(mix) = quantize.and_then(|to| to.mix) {
            return Ok(mix.format(declared, self.shape).unwrap_or(Format::Dense(self.dtype)));
        }
        let stored = self.packed_format(declared)?.unwrap_or(Format::Dense(self.dtype));
        let target = quantize.and_then(|to| to.target(declared, stored, self.dtype));
        Ok(target.map_or(stored, Format::Quantized))
    }

    /// The format in which a weight is stored, unless it is stored dense.
    fn packed_format(&self, declared: &Declared) -> Result<Option<Format>> {
        let module = module_of(declared.origin.name());
        let cols = declared.cols;
        if !self.quantizes(module, declared.role) {
            return Ok(None);
        }
        Ok(match &self.method {
            Method::Dense => None,
            Method::Mlx(settings) => {
                let setting = settings.of(module)?;
                setting.and_then(|setting| setting.format(cols, self.dtype)).map(Format::Quantized)
            }
            Method::Mxfp4 if module.contains("experts") && cols.is_multiple_of(MXFP4_GROUP) => {
                Some(Format::MXFP4)
            }
            Method::Mxfp4 => None,
            Method::Awq { .. } | Method::Gptq { .. } | Method::Compressed(_) => {
                self.method.setting(module)?.and_then(|setting| self.affine_format(setting, cols))
            }
            Method::Fp8(_) if self.fp4_experts && module.contains(".switch_mlp.") => {
                Some(Format::MXFP4).filter(|_| cols.is_multiple_of(MXFP4_GROUP))
            }
            Method::Fp8(setting) => fp8_format(*setting, cols),
            Method::Floats(settings) => {
                float_setting(settings, declared)?.and_then(|setting| match setting {
                    FloatSetting::Nvfp4 => Some(fp4::NVFP4).filter(|_| cols.is_multiple_of(fp4::NVFP4_GROUP)),
                    FloatSetting::Mxfp4 => Some(Format::MXFP4).filter(|_| cols.is_multiple_of(MXFP4_GROUP)),
                    FloatSetting::Fp8(setting) => fp8_format(setting, cols),
                })
            }
        })
    }

    /// Whether the method applies to this module at all.
    fn quantizes(&self, module: &str, role: Role) -> bool {
        if let Method::Mlx(_) = self.method {
            return matches!(role, Role::Matrix | Role::Router);
        }
        // The other writers quantize only the layers' own projections, and what the config names.
        let is_named = self.method.settings().is_some_and(|settings| settings.names(module));
        let is_skipped = self.skipped.iter().any(|pattern| matches(pattern, module));
        role == Role::Matrix && (is_in_layer(module) || is_named) && !is_skipped
    }

    fn affine_format(&self, setting: Setting, cols: usize) -> Option<Format> {
        let dtype = if setting.symmetric { self.dtype } else { DType::F32 };
        Some(Format::affine(setting.bits, loaded_group(setting.group, cols)?, dtype))
    }
}

/// These configs name modules as transformers does, which is seldom a weight's first spelling.
fn float_setting(settings: &Settings<FloatSetting>, declared: &Declared) -> Result<Option<FloatSetting>> {
    let mut found =
        declared.origin.names().into_iter().map(|name| settings.of(module_of(&numbered(name, 0))));
    found.find_map(Result::transpose).transpose()
}

fn fp8_format(setting: Fp8Setting, cols: usize) -> Option<Format> {
    loaded_group(setting.block.map(|block| block.cols), cols).map(|group| fp8::format(group, setting))
}

/// The group size after loading. If none is stated, a whole row was stored as one group.
fn loaded_group(stated: Option<usize>, cols: usize) -> Option<usize> {
    supported_group(stated.unwrap_or(cols).min(cols), cols)
}

/// Whether the pieces between a pattern's wildcards are in `module`, in order, and the last ends where a part
/// of the name does.
fn matches(pattern: &str, module: &str) -> bool {
    let pattern =
        pattern.trim_start_matches("re:").trim_end_matches('$').replace(".*", "*").replace('\\', "");
    let mut rest = module;
    for piece in pattern.split('*') {
        let Some((_, after)) = rest.split_once(piece) else { return false };
        rest = after;
    }
    rest.is_empty() || rest.starts_with('.') || pattern.ends_with('*')
}
