//! The settings that [NVIDIA's ModelOpt](https://github.com/NVIDIA/Model-Optimizer) writes.

use anyhow::Result;
use celer_core::Config;

use super::fp8::Fp8Setting;
use super::settings::{FloatSetting, Settings};

const ALGORITHM: &str = "quant_algo";

/// Whether a config's section on quantization is ModelOpt's. Some of its releases don't name themselves.
pub(super) fn is_modelopt(section: &Config) -> Result<bool> {
    let method = section.optional::<String>("quant_method")?;
    Ok(method.map_or(section.states(ALGORITHM), |method| method.to_lowercase().starts_with("modelopt")))
}

pub(super) fn settings(section: &Config) -> Result<Settings<FloatSetting>> {
    // This is how the settings stand in their own file.
    let section = section.section("quantization")?.unwrap_or(section.clone());
    if section.get::<String>(ALGORITHM)? != "MIXED_PRECISION" {
        return Ok(Settings::uniform(setting(&section)?));
    }
    let layers = section.section("quantized_layers")?.unwrap_or_default();
    let mut settings = Settings::default();
    for module in layers.keys() {
        settings.add_named(module, setting(&layers.section(module)?.unwrap_or_default())?);
    }
    Ok(settings)
}

fn setting(entry: &Config) -> Result<FloatSetting> {
    match entry.get::<String>(ALGORITHM)?.as_str() {
        "NVFP4" | "W4A16_NVFP4" => Ok(FloatSetting::Nvfp4),
        "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => {
            Ok(FloatSetting::Fp8(Fp8Setting { block: None, fp8_inputs: true }))
        }
        _ => Err(entry.invalid(ALGORITHM, "NVFP4, W4A16_NVFP4, FP8 or FP8_PER_CHANNEL_PER_TOKEN")),
    }
}
