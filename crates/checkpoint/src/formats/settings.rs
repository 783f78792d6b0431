//! The kind of code and the group size that a config gives each module.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use celer_core::Config;
use fancy_regex::Regex;

use super::fp8::Fp8Setting;
use crate::names::canonical_in_config;
use crate::quantization::AFFINE_BITS;
use crate::towers::tower_of;

/// How a module's integer codes are laid out.
#[derive(Clone, Copy)]
pub(super) struct Setting {
    pub(super) bits: u8,
    /// This is `None` if a whole row is one group.
    pub(super) group: Option<usize>,
    pub(super) symmetric: bool,
}

/// The kind of small float that a module holds.
#[derive(Clone, Copy)]
pub(super) enum FloatSetting {
    Nvfp4,
    Mxfp4,
    Fp8(Fp8Setting),
}

/// The setting of every module. A setting of `None` leaves a module dense.
pub(super) struct Settings<S = Setting> {
    usual: Option<S>,
    /// These are kept apart from the patterns, because a model with experts may name tens of thousands of
    /// modules.
    named: HashMap<String, Option<S>>,
    patterns: Vec<Pattern<S>>,
}

impl<S> Default for Settings<S> {
    fn default() -> Self {
        Self { usual: None, named: HashMap::new(), patterns: Vec::new() }
    }
}

struct Pattern<S> {
    regex: Regex,
    setting: Option<S>,
}

/// One of the `config_groups` of compressed-tensors.
pub(super) struct ConfigGroup {
    /// The names of its modules, or patterns for them.
    pub(super) targets: Vec<String>,
    pub(super) weights: Config,
    pub(super) fp8_inputs: bool,
}

/// Where in a module's name a pattern must match.
#[derive(Clone, Copy)]
enum Anchor {
    /// As with Python's `re.match`.
    Start,
    /// As with `re.search`.
    Anywhere,
}

impl Setting {
    /// Reads the keys that GPTQ and AutoRound share.
    fn new(section: &Config) -> Result<Self> {
        let symmetric = section.optional("sym")?.unwrap_or(true);
        Ok(Self { bits: bits(section, "bits")?, group: group(section)?, symmetric })
    }

    pub(super) fn compressed(ConfigGroup { weights, .. }: &ConfigGroup) -> Result<Self> {
        weights.only("type", "int")?;
        let symmetric = weights.optional("symmetric")?.unwrap_or(true);
        Ok(Self { bits: bits(weights, "num_bits")?, group: group(weights)?, symmetric })
    }

    /// This setting with whatever one module's entry changes.
    fn overridden(self, entry: &Config) -> Result<Option<Self>> {
        if entry.optional::<u64>("bits")?.is_some_and(|bits| bits >= 16) {
            return Ok(None);
        }
        Ok(Some(Self {
            bits: entry.maybe("bits", bits)?.unwrap_or(self.bits),
            group: if entry.states("group_size") { group(entry)? } else { self.group },
            symmetric: entry.optional("sym")?.unwrap_or(self.symmetric),
        }))
    }
}

impl Settings {
    pub(super) fn awq(section: &Config, symmetric: bool) -> Result<Self> {
        Ok(Self::uniform(Setting { bits: 4, group: group(section)?, symmetric }))
    }

    /// In GPTQModel's `dynamic`, a pattern after `-:` leaves its modules dense, and any other changes them.
    pub(super) fn gptq(section: &Config) -> Result<Self> {
        let usual = Setting::new(section)?;
        let mut settings = Self::uniform(usual);
        if section.flag("lm_head")? {
            settings.named.insert("lm_head".into(), Some(usual));
        }
        let dynamic = section.section("dynamic")?.unwrap_or_default();
        for key in dynamic.keys() {
            let added = if let Some(pattern) = key.strip_prefix("-:") {
                settings.add(pattern, Anchor::Start, None)
            } else {
                let setting = usual.overridden(&dynamic.section(key)?.unwrap_or_default())?;
                settings.add(key.strip_prefix("+:").unwrap_or(key), Anchor::Start, setting)
            };
            added.context("in the config's `dynamic`")?;
        }
        Ok(settings)
    }

    pub(super) fn auto_round(section: &Config) -> Result<Self> {
        let usual = Setting::new(section)?;
        let mut settings = Self::uniform(usual);
        let extra = section.section("extra_config")?.unwrap_or_default();
        for key in extra.keys() {
            let setting = usual.overridden(&extra.section(key)?.unwrap_or_default())?;
            settings.add(key, Anchor::Anywhere, setting).context("in the config's `extra_config`")?;
        }
        Ok(settings)
    }
}

impl<S: Copy> Settings<S> {
    pub(super) fn compressed(groups: &[ConfigGroup], read: fn(&ConfigGroup) -> Result<S>) -> Result<Self> {
        let mut targets = Vec::new();
        for group in groups {
            let setting = Some(read(group)?);
            targets.extend(group.targets.iter().map(|name| (name.as_str(), setting)));
        }
        // compressed-tensors tries its patterns in alphabetical order.
        targets.sort_by_key(|&(target, _)| target);
        let mut settings = Self::default();
        for (target, setting) in targets {
            if target == "Linear" {
                settings.usual = setting;
            } else {
                let pattern = target.strip_prefix("re:").unwrap_or(target);
                settings.add(pattern, Anchor::Start, setting).context("in the config's `targets`")?;
            }
        }
        Ok(settings)
    }

    pub(super) fn uniform(setting: S) -> Self {
        Self { usual: Some(setting), ..Self::default() }
    }

    pub(super) fn add_named(&mut self, module: &str, setting: S) {
        self.named.insert(canonical_in_config(module), Some(setting));
    }

    fn add(&mut self, pattern: &str, anchor: Anchor, setting: Option<S>) -> Result<()> {
        let name = canonical_in_config(&without_pattern_syntax(pattern));
        let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "._".contains(letter));
        let is_whole = name.starts_with("model.") || name == "lm_head" || tower_of(&name).is_some();
        if is_plain && is_whole {
            self.named.entry(name).or_insert(setting);
            return Ok(());
        }
        let regex = match anchor {
            Anchor::Start => Regex::new(&format!("^(?:{pattern})")),
            Anchor::Anywhere => Regex::new(pattern),
        };
        let regex = regex.with_context(|| format!("`{pattern}` is no regular expression"))?;
        self.patterns.push(Pattern { regex, setting });
        Ok(())
    }

    /// Whether the config lists this module by its whole name.
    pub(super) fn names(&self, module: &str) -> bool {
        self.named.contains_key(module)
    }

    /// A module's setting. An entry that names the module or one of its parents wins over a pattern, and a
    /// pattern wins over the usual setting.
    pub(super) fn of(&self, module: &str) -> Result<Option<S>> {
        let mut ancestors = std::iter::successors(Some(module), |name| Some(name.rsplit_once('.')?.0));
        if let Some(setting) = ancestors.find_map(|name| self.named.get(name)) {
            return Ok(*setting);
        }
        for Pattern { regex, setting } in &self.patterns {
            for name in spellings(module) {
                let is_match = regex.is_match(&name);
                if is_match.with_context(|| format!("can't match `{regex}` with `{name}`"))? {
                    return Ok(*setting);
                }
            }
        }
        Ok(self.usual)
    }
}

/// Writers that list modules one by one dress each name as a pattern, with escapes, anchors or wildcards.
fn without_pattern_syntax(pattern: &str) -> String {
    let bare = pattern.trim_start_matches('^').trim_start_matches(".*").trim_end_matches('$');
    // After any other word, a wildcard may stand for more of it: `layers.1.*` covers layer 10 too.
    let bare = bare.strip_suffix(".*").filter(|rest| rest.ends_with("_proj")).unwrap_or(bare);
    bare.replace("\\.", ".")
}

/// A canonical name, and what the two kinds of multimodal wrapper make of it.
fn spellings(module: &str) -> [String; 3] {
    [module.into(), format!("language_model.{module}"), module.replacen("model.", "model.language_model.", 1)]
}

fn bits(section: &Config, key: &str) -> Result<u8> {
    let bits = section.get(key)?;
    ensure!(AFFINE_BITS.contains(&bits), section.invalid(key, "2, 3, 4, 5, 6 or 8"));
    Ok(bits)
}

/// A whole row as one group is written as -1.
fn group(section: &Config) -> Result<Option<usize>> {
    match section.optional::<i64>("group_size")? {
        Some(group @ 1..) => Ok(group.try_into().ok()),
        _ => Ok(None),
    }
}
