//! Reads the section of a config that says how its weights were quantized.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use celer_core::Config;
use serde_json::Value;

use super::fp8::{BlockSize, Fp8Setting};
use super::gptq::Writer;
use super::modelopt;
use super::settings::{ConfigGroup, FloatSetting, Setting, Settings};
use crate::names::canonical_in_config;
use crate::quantization::{Mode, Quantization};

/// Sections that ask for activations to be rotated at run time, to match weights that were rotated.
const ROTATIONS: [&str; 5] =
    ["hadamard_config", "rotation", "rotation_config", "spinquant_config", "transform_config"];

pub(super) enum Method {
    Dense,
    Mlx(MlxSettings),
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
    Fp8(Fp8Setting),
    /// ModelOpt, and compressed-tensors with small floats.
    Floats(Settings<FloatSetting>),
}

impl Method {
    pub(super) fn new(section: Config) -> Result<Self> {
        if modelopt::is_modelopt(&section)? {
            return modelopt::settings(&section).map(Self::Floats);
        }
        // MLX is the one writer that does not name itself.
        let Some(method) = section.optional::<String>("quant_method")? else {
            return Ok(Self::Mlx(MlxSettings::new(section)?));
        };
        for key in ROTATIONS {
            let is_off =
                |value: Value| value == false || value.as_object().is_some_and(|keys| keys.is_empty());
            ensure!(section.optional(key)?.is_none_or(is_off), section.invalid(key, "empty"));
        }
        match method.to_lowercase().as_str() {
            "mxfp4" => Ok(Self::Mxfp4),
            "fp8" => Self::fine_grained_fp8(&section),
            "awq" => Self::awq(&section),
            "gptq" => Self::gptq(&section),
            "auto-round" => Self::auto_round(&section),
            "compressed-tensors" => Self::compressed(&section),
            _ => Err(section.invalid(
                "quant_method",
                "auto-round, awq, gptq, compressed-tensors, fp8, modelopt or mxfp4",
            )),
        }
    }

    fn fine_grained_fp8(section: &Config) -> Result<Self> {
        section.only("fmt", "e4m3")?;
        // transformers knows these two schemes, and its default is the first. Either way celer finds each input's
        // scale as it runs, which is at least as exact as a stored one.
        let scheme = section.optional::<String>("activation_scheme")?.map(|name| name.to_lowercase());
        let fp8_inputs = matches!(scheme.as_deref(), None | Some("dynamic" | "static"));
        Ok(Self::Fp8(Fp8Setting { block: block_size(section, "weight_block_size")?, fp8_inputs }))
    }

    fn awq(section: &Config) -> Result<Self> {
        section.only("bits", 4)?;
        one_of(section, &["version", "format"], &["gemm"])?;
        let has_zeros = section.optional("zero_point")?.unwrap_or(true);
        Ok(Self::Awq { settings: Settings::awq(section, !has_zeros)?, has_zeros })
    }

    fn gptq(section: &Config) -> Result<Self> {
        section.only("is_marlin_format", false)?;
        let writer = match one_of(section, &["checkpoint_format", "format"], &["gptq", "gptq_v2"])? {
            "gptq_v2" => Writer::PLAIN,
            _ => Writer::of_gptq(section)?,
        };
        Ok(Self::Gptq { settings: Settings::gptq(section)?, writer })
    }

    /// [AutoRound](https://github.com/intel/auto-round) chooses the codes, and packs them as GPTQ or AWQ
    /// does.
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
        const FORMATS: [&str; 5] = [
            "pack-quantized",
            "float-quantized",
            "nvfp4-pack-quantized",
            "mxfp4-pack-quantized",
            "mixed-precision",
        ];
        let format = one_of(section, &["format"], &FORMATS)?;
        let entries = section.section("config_groups")?.unwrap_or_default();
        let mut groups = Vec::new();
        for name in entries.keys() {
            let entry = entries.section(name)?.unwrap_or_default();
            let Some(weights) = entry.section("weights")? else { continue };
            let targets = entry.optional("targets")?.unwrap_or_default();
            groups.push(ConfigGroup { targets, weights, fp8_inputs: has_fp8_inputs(&entry)? });
        }
        let is_float =
            |group: &ConfigGroup| group.weights.get::<String>("type").is_ok_and(|kind| kind == "float");
        match groups.first() {
            Some(first) if format == "float-quantized" => {
                let fp8_inputs = groups.iter().all(|group| group.fp8_inputs);
                Ok(Self::Fp8(Fp8Setting {
                    block: block_size(&first.weights, "block_structure")?,
                    fp8_inputs,
                }))
            }
            Some(first) if is_float(first) => Settings::compressed(&groups, float_setting).map(Self::Floats),
            _ => Settings::compressed(&groups, Setting::compressed).map(Self::Compressed),
        }
    }

    /// What the config says about a module that holds FP8 codes.
    pub(super) fn fp8(&self, module: &str) -> Result<Fp8Setting> {
        Ok(match self {
            Self::Fp8(setting) => *setting,
            Self::Floats(settings) => match settings.of(module)? {
                Some(FloatSetting::Fp8(setting)) => setting,
                _ => Fp8Setting::default(),
            },
            _ => Fp8Setting::default(),
        })
    }

    /// The settings of a method that has integer codes with zero points.
    pub(super) fn settings(&self) -> Option<&Settings> {
        match self {
            Self::Awq { settings, .. } | Self::Gptq { settings, .. } | Self::Compressed(settings) => {
                Some(settings)
            }
            Self::Dense | Self::Mlx(_) | Self::Mxfp4 | Self::Fp8(_) | Self::Floats(_) => None,
        }
    }

    /// What the config says about a module's integer codes, if it gives the module any.
    pub(super) fn setting(&self, module: &str) -> Result<Option<Setting>> {
        match self.settings() {
            Some(settings) => settings.of(module),
            None => Ok(None),
        }
    }
}

/// MLX's `quantization` section. It holds the default setting, and an entry for each module that differs.
pub(super) struct MlxSettings {
    section: Config,
    /// The key of each entry, by the canonical name of its module.
    keys: HashMap<String, String>,
}

impl MlxSettings {
    fn new(section: Config) -> Result<Self> {
        // Every mode is checked here, because shapes can't tell an unknown mode from a known one.
        mlx_mode(&section)?;
        for key in section.keys() {
            if let Ok(Some(entry)) = section.section(key) {
                mlx_mode(&entry)?;
            }
        }
        let keys = section.keys().map(|key| (canonical_in_config(key), key.to_owned())).collect();
        Ok(Self { section, keys })
    }

    /// A module's setting. Its entry may also be `true` for the default, or `false` to leave it dense.
    pub(super) fn of(&self, module: &str) -> Result<Option<Quantization>> {
        let own_entry = match self.keys.get(module) {
            Some(key) if self.section.optional(key)? == Some(Value::Bool(false)) => return Ok(None),
            Some(key) => self.section.section(key).ok().flatten(),
            None => None,
        };
        let entry = own_entry.as_ref().unwrap_or(&self.section);
        let setting =
            Quantization::new(mlx_mode(entry)?, entry.optional("bits")?, entry.optional("group_size")?);
        setting.map(Some).context("the config's `quantization` is not valid")
    }
}

fn mlx_mode(entry: &Config) -> Result<Mode> {
    let Some(name) = entry.optional::<String>("mode")? else { return Ok(Mode::Affine) };
    let mode = name.parse::<Mode>().ok().filter(|mode| mode.is_in_mlx());
    mode.ok_or_else(|| entry.invalid("mode", "affine, mxfp4, mxfp8 or nvfp4"))
}

/// What one of the `config_groups` of compressed-tensors makes of its weights, if they are small floats.
fn float_setting(group: &ConfigGroup) -> Result<FloatSetting> {
    let ConfigGroup { weights, fp8_inputs, .. } = group;
    weights.only("type", "float")?;
    match (weights.get("num_bits")?, weights.optional("group_size")?) {
        (8, _) => Ok(FloatSetting::Fp8(Fp8Setting {
            block: block_size(weights, "block_structure")?,
            fp8_inputs: *fp8_inputs,
        })),
        (4, Some(16)) => Ok(FloatSetting::Nvfp4),
        (4, Some(32)) => Ok(FloatSetting::Mxfp4),
        (4, _) => Err(weights.invalid("group_size", "16 or 32")),
        _ => Err(weights.invalid("num_bits", "4 or 8")),
    }
}

/// Whether one of the `config_groups` of compressed-tensors quantizes its inputs to 8-bit floats.
fn has_fp8_inputs(group: &Config) -> Result<bool> {
    let Some(inputs) = group.section("input_activations")? else { return Ok(false) };
    let is_float = inputs.optional::<String>("type")?.is_some_and(|kind| kind == "float");
    Ok(is_float && inputs.optional::<u8>("num_bits")?.is_none_or(|bits| bits == 8))
}

/// The value of the first of `keys` that is stated, which must be one of `allowed`. The first of those is the
/// default.
fn one_of<'a>(section: &Config, keys: &[&str], allowed: &[&'a str]) -> Result<&'a str> {
    let Some(key) = keys.iter().find(|key| section.states(key)) else { return Ok(allowed[0]) };
    let value: String = section.get(key)?;
    let found = allowed.iter().copied().find(|name| name.eq_ignore_ascii_case(&value));
    found.ok_or_else(|| section.invalid(key, allowed.join(" or ")))
}

fn block_size(section: &Config, key: &str) -> Result<Option<BlockSize>> {
    let Some([rows, cols]) = section.optional::<[usize; 2]>(key)? else { return Ok(None) };
    ensure!(rows > 0 && cols > 0, section.invalid(key, "two sizes above zero"));
    Ok(Some(BlockSize { rows, cols }))
}
