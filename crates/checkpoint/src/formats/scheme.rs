//! What a config says about its weights' formats.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use celer_core::{Code, Config, DType, Declared, Format, Role, ScaleType};
use serde_json::Value;

use super::gptq::Writer;
use super::settings::{Setting, Settings};
use super::{module_of, supported_group};
use crate::files::canonical;
use crate::{Mode, Quantization};

/// Sections that ask for activations to be rotated at run time, to match weights that were rotated.
const ROTATIONS: [&str; 5] =
    ["hadamard_config", "rotation", "rotation_config", "spinquant_config", "transform_config"];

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
        settings: Settings,
        has_zeros: bool,
    },
    Gptq {
        settings: Settings,
        writer: Writer,
    },
    Compressed(Settings),
    Fp8 {
        block: Option<[usize; 2]>,
    },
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
        // Outside MLX, only the layers' own projections are quantized, and what the config names.
        let is_named = self.method.settings().is_some_and(|settings| settings.names(module));
        let converted = declared.role == Role::Matrix
            && (module.contains(".layers.") || is_named)
            && !self.skipped.iter().any(|pattern| matches(pattern, module));
        let group_of = |stated: Option<usize>| supported_group(stated.unwrap_or(cols).min(cols), cols);
        let affine = |Setting { bits, group, symmetric }| {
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
            Method::Awq { .. } | Method::Gptq { .. } | Method::Compressed(_) => {
                self.method.setting(module)?.and_then(affine)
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
        for key in ROTATIONS {
            let is_off =
                |value: Value| value == false || value.as_object().is_some_and(|keys| keys.is_empty());
            ensure!(section.optional(key)?.is_none_or(is_off), section.invalid(key, "empty"));
        }
        match method.to_lowercase().as_str() {
            "mxfp4" => Ok(Self::Mxfp4),
            "fp8" => {
                section.only("fmt", "e4m3")?;
                Ok(Self::Fp8 { block: block(&section, "weight_block_size")? })
            }
            "awq" => {
                section.only("bits", 4)?;
                one_of(&section, &["version", "format"], &["gemm"])?;
                let has_zeros = section.optional("zero_point")?.unwrap_or(true);
                Ok(Self::Awq { settings: Settings::awq(&section, !has_zeros)?, has_zeros })
            }
            "gptq" => {
                section.only("is_marlin_format", false)?;
                let is_v2 = one_of(&section, &["checkpoint_format", "format"], &["gptq", "gptq_v2"])? == 1;
                let writer = if is_v2 { Writer::PLAIN } else { Writer::of_gptq(&section)? };
                Ok(Self::Gptq { settings: Settings::gptq(&section)?, writer })
            }
            "auto-round" => Self::auto_round(&section),
            "compressed-tensors" => Self::compressed(&section),
            _ => {
                Err(section
                    .invalid("quant_method", "auto-round, awq, gptq, compressed-tensors, fp8 or mxfp4"))
            }
        }
    }

    /// AutoRound chooses the codes, and packs them as GPTQ or AWQ does.
    fn auto_round(section: &Config) -> Result<Self> {
        const KEY: &str = "packing_format";
        // It has several names for integers, such as `int_sym`, and `mx_int` is none of them.
        let is_integer = |name: String| name.contains("int") && !name.contains("mx");
        ensure!(section.optional("data_type")?.is_none_or(is_integer), section.invalid("data_type", "int"));
        let settings = Settings::auto_round(section)?;
        let stated = section.optional::<String>(KEY)?.unwrap_or_else(|| "auto".into());
        match stated.strip_prefix("auto_round:").unwrap_or(&stated) {
            "auto" | "auto_gptq" | "gptq" => {
                Ok(Self::Gptq { settings, writer: Writer::of_auto_round(section)? })
            }
            "auto_round" | "gptqmodel" => Ok(Self::Gptq { settings, writer: Writer::PLAIN }),
            "auto_awq" | "awq" => {
                section.only("bits", 4)?;
                Ok(Self::Awq { settings, has_zeros: true })
            }
            _ => Err(section.invalid(
                KEY,
                "auto_round, auto_round:auto_gptq, auto_round:gptqmodel or auto_round:auto_awq",
            )),
        }
    }

    fn compressed(section: &Config) -> Result<Self> {
        let is_float = one_of(section, &["format"], &["pack-quantized", "float-quantized"])? == 1;
        let all = section.section("config_groups")?.unwrap_or_default();
        let mut groups = Vec::new();
        for name in all.keys() {
            let entry = all.section(name)?.unwrap_or_default();
            let Some(weights) = entry.section("weights")? else { continue };
            if is_float {
                return Ok(Self::Fp8 { block: block(&weights, "block_structure")? });
            }
            groups.push((entry.optional("targets")?.unwrap_or_default(), weights));
        }
        Ok(Self::Compressed(Settings::compressed(&groups)?))
    }

    fn settings(&self) -> Option<&Settings> {
        match self {
            Self::Awq { settings, .. } | Self::Gptq { settings, .. } | Self::Compressed(settings) => {
                Some(settings)
            }
            Self::Dense | Self::Mlx { .. } | Self::Mxfp4 | Self::Fp8 { .. } => None,
        }
    }

    /// What the config says of a module's integer codes, if it gives it any.
    pub(super) fn setting(&self, module: &str) -> Result<Option<Setting>> {
        self.settings().map_or(Ok(None), |settings| settings.of(module))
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
