//! What a config says about its weights' formats.

use std::collections::HashMap;

use anyhow::{Context, Result};
use celer_core::{Code, Config, DType, Declared, Format, Role, ScaleType};
use serde_json::Value;

use super::{module_of, supported_group};
use crate::files::canonical;
use crate::{Mode, Quantization};

pub(crate) struct Scheme {
    /// The type of dense weights.
    pub(crate) dtype: DType,
    pub(super) method: Method,
    /// Parts of the names of modules that the method leaves dense. A `*` stands for anything.
    skipped: Vec<String>,
}

pub(super) enum Method {
    Dense,
    /// The section, which has an entry for each module that differs, and those entries' keys by module.
    Mlx {
        section: Config,
        keys: HashMap<String, String>,
    },
    Mxfp4,
    Awq {
        group: Option<usize>,
        has_zeros: bool,
    },
    Gptq {
        bits: u8,
        group: Option<usize>,
        symmetric: bool,
        zero_offset: u8,
    },
    Compressed(Vec<Rule>),
    Fp8 {
        block: Option<[usize; 2]>,
    },
}

/// How compressed-tensors quantized some of the modules.
pub(super) struct Rule {
    targets: Vec<String>,
    bits: u8,
    group: Option<usize>,
    pub(super) symmetric: bool,
}

impl Scheme {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let key = if config.states("dtype") { "dtype" } else { "torch_dtype" };
        let dtype = match config.optional::<Value>(key)?.as_ref().and_then(Value::as_str) {
            Some("float32") => DType::F32,
            Some("float16") => DType::F16,
            _ => DType::Bf16,
        };
        let Some(section) = config.section("quantization")?.or(config.section("quantization_config")?) else {
            return Ok(Self { dtype, method: Method::Dense, skipped: Vec::new() });
        };
        let mut skipped = Vec::new();
        for key in ["modules_to_not_convert", "ignored_layers", "ignore"] {
            skipped
                .extend(section.optional::<Vec<String>>(key)?.iter().flatten().map(|name| canonical(name)));
        }
        Ok(Self { dtype, method: Method::new(section)?, skipped })
    }

    /// The format that a weight would have once loaded, going by the config alone.
    pub(crate) fn format(&self, declared: &Declared, quantize: Option<Quantization>) -> Result<Format> {
        let stored = self.packed(declared)?.unwrap_or(Format::Dense(self.dtype));
        let target = quantize.and_then(|to| to.target(declared, stored, self.dtype));
        Ok(target.map_or(stored, Format::Quantized))
    }

    fn packed(&self, declared: &Declared) -> Result<Option<Format>> {
        let (module, cols) = (module_of(declared.origin.name()), declared.cols);
        // Outside MLX, only the layers' own projections are quantized.
        let converted = declared.role == Role::Matrix
            && module.contains(".layers.")
            && !self.skipped.iter().any(|pattern| matches(pattern, module));
        let group_of = |stated: Option<usize>| supported_group(stated.unwrap_or(cols), cols);
        let affine = |bits, group, symmetric| {
            Some(Format::affine(bits, group_of(group)?, if symmetric { self.dtype } else { DType::F32 }))
        };
        Ok(match self.method {
            Method::Mlx { ref section, ref keys } if matches!(declared.role, Role::Matrix | Role::Router) => {
                let setting = mlx_setting(section, keys.get(module))?;
                setting.and_then(|setting| setting.format(cols, self.dtype)).map(Format::Quantized)
            }
            _ if !converted => None,
            Method::Dense | Method::Mlx { .. } => None,
            Method::Mxfp4 => (module.contains("experts") && cols.is_multiple_of(32)).then_some(Format::MXFP4),
            Method::Awq { group, has_zeros } => affine(4, group, !has_zeros),
            Method::Gptq { bits, group, symmetric, .. } => affine(bits, group, symmetric),
            Method::Compressed(_) => {
                self.method.rule_for(module).and_then(|rule| affine(rule.bits, rule.group, rule.symmetric))
            }
            Method::Fp8 { block } => group_of(block.map(|[_, across]| across))
                .map(|group| Format::quantized(Code::E4m3, group, ScaleType::Float(DType::F32))),
        })
    }
}

impl Method {
    fn new(section: Config) -> Result<Self> {
        let Some(method) = section.optional::<String>("quant_method")? else {
            let keys = section.keys().map(|key| (canonical(key), key.to_owned())).collect();
            // Shapes can't tell a mode that is not known from one that is.
            mode(&section)?;
            for key in section.keys() {
                section.section(key).ok().flatten().as_ref().map(mode).transpose()?;
            }
            return Ok(Self::Mlx { section, keys });
        };
        match method.to_lowercase().as_str() {
            "mxfp4" => Ok(Self::Mxfp4),
            "fp8" => {
                section.only("fmt", "e4m3")?;
                Ok(Self::Fp8 { block: block(&section, "weight_block_size")? })
            }
            "awq" => {
                section.only("bits", 4)?;
                one_of(&section, &["version", "format"], &["gemm"])?;
                Ok(Self::Awq {
                    group: group(&section)?,
                    has_zeros: section.optional("zero_point")?.unwrap_or(true),
                })
            }
            "gptq" => {
                section.only("is_marlin_format", false)?;
                let version = one_of(&section, &["checkpoint_format", "format"], &["gptq", "gptq_v2"])?;
                Ok(Self::Gptq {
                    bits: bits(&section, "bits")?,
                    group: group(&section)?,
                    symmetric: section.optional("sym")?.unwrap_or(true),
                    zero_offset: u8::from(version == 0),
                })
            }
            "compressed-tensors" => Self::compressed(&section),
            _ => Err(section.invalid("quant_method", "awq, gptq, compressed-tensors, fp8 or mxfp4")),
        }
    }

    fn compressed(section: &Config) -> Result<Self> {
        if section.section("transform_config")?.is_some() {
            return Err(section.invalid("transform_config", "empty"));
        }
        let is_float = one_of(section, &["format"], &["pack-quantized", "float-quantized"])? == 1;
        let groups = section.section("config_groups")?.unwrap_or_default();
        let mut rules = Vec::new();
        for name in groups.keys() {
            let entry = groups.section(name)?.unwrap_or_default();
            let Some(weights) = entry.section("weights")? else { continue };
            if is_float {
                return Ok(Self::Fp8 { block: block(&weights, "block_structure")? });
            }
            weights.only("type", "int")?;
            rules.push(Rule {
                targets: entry.optional("targets")?.unwrap_or_default(),
                bits: bits(&weights, "num_bits")?,
                group: group(&weights)?,
                symmetric: weights.optional("symmetric")?.unwrap_or(true),
            });
        }
        Ok(Self::Compressed(rules))
    }

    /// The compressed-tensors rule for a module. One that names it wins over one for its class.
    pub(super) fn rule_for(&self, module: &str) -> Option<&Rule> {
        let Self::Compressed(rules) = self else { return None };
        let named = rules.iter().find(|rule| rule.targets.iter().any(|target| matches(target, module)));
        named.or_else(|| rules.iter().find(|rule| rule.targets.iter().any(|target| target == "Linear")))
    }
}

/// A module's own entry, which may be a switch, or else the section's setting.
fn mlx_setting(section: &Config, key: Option<&String>) -> Result<Option<Quantization>> {
    let own = match key {
        Some(key) if section.optional(key)? == Some(Value::Bool(false)) => return Ok(None),
        Some(key) => section.section(key).ok().flatten(),
        None => None,
    };
    let entry = own.as_ref().unwrap_or(section);
    let setting = Quantization::new(mode(entry)?, entry.optional("bits")?, entry.optional("group_size")?);
    setting.map(Some).context("the config's `quantization` is not valid")
}

fn mode(entry: &Config) -> Result<Mode> {
    let name = entry.optional::<String>("mode")?;
    name.map_or(Ok(Mode::Affine), |name| {
        name.parse().map_err(|_| entry.invalid("mode", "affine, mxfp4, mxfp8 or nvfp4"))
    })
}

/// The place in `allowed` of the first of `keys` that is stated, or else 0.
fn one_of(section: &Config, keys: &[&str], allowed: &[&str]) -> Result<usize> {
    let Some(key) = keys.iter().find(|key| section.states(key)) else { return Ok(0) };
    let value: String = section.get(key)?;
    let found = allowed.iter().position(|name| name.eq_ignore_ascii_case(&value));
    found.ok_or_else(|| section.invalid(key, allowed.join(" or ")))
}

fn bits(section: &Config, key: &str) -> Result<u8> {
    let bits = section.get(key)?;
    Quantization::affine(bits).map(|_| bits).map_err(|_| section.invalid(key, "2, 3, 4, 5, 6 or 8"))
}

/// None where a whole row is one group, which is written as -1.
fn group(section: &Config) -> Result<Option<usize>> {
    Ok(section
        .optional::<i64>("group_size")?
        .and_then(|group| group.try_into().ok())
        .filter(|&group| group > 0))
}

fn block(section: &Config, key: &str) -> Result<Option<[usize; 2]>> {
    match section.optional::<[usize; 2]>(key)? {
        Some(block) if block.contains(&0) => Err(section.invalid(key, "two sizes above zero")),
        block => Ok(block),
    }
}

/// Whether a pattern's pieces are in `module`, in order, with the last ending where a part of the name does.
fn matches(pattern: &str, module: &str) -> bool {
    let pattern =
        pattern.trim_start_matches("re:").trim_end_matches('$').replace(".*", "*").replace('\\', "");
    let rest = pattern.split('*').try_fold(module, |rest, piece| Some(rest.split_once(piece)?.1));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.') || pattern.ends_with('*'))
}
