//! The attention of every layer. The last layers may have no keys or values of their own, and then read the cache of
//! the last earlier layer of their type.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use celer_core::{Config, Graph, PagedId, Value, Weights};
use celer_layers::{Attention, Norm, Qkv, QkvNorms, Result, Rotary, windows};

/// Without `layer_types`, the last of every this many layers sees the whole sequence.
const PERIOD: usize = 6;
const GLOBAL_HEAD_DIM: usize = 512;

pub(crate) struct Attentions {
    layers: Vec<Attention>,
    first_shared: usize,
    /// The latest cache, by its window.
    caches: HashMap<Option<usize>, PagedId>,
}

impl Attentions {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        let layers = each_layer(config)?;
        let shared: usize = config.get("num_kv_shared_layers")?;
        ensure!(shared < layers.len(), config.invalid("num_kv_shared_layers", "below `num_hidden_layers`"));
        Ok(Self { first_shared: layers.len() - shared, layers, caches: HashMap::new() })
    }

    /// For an assistant, whose every layer reads the last cache of its type among the model's. Its row is that of the
    /// model's last token, and its query stands for the token after.
    pub(crate) fn reading(config: &Config, model_caches: &[PagedId]) -> Result<Self> {
        let mut layers = each_layer(config)?;
        let mut caches = HashMap::new();
        for (index, layer) in layers.iter_mut().enumerate() {
            layer.rotary = layer.rotary.as_ref().map(Rotary::at_next_position);
            let cache =
                model_caches.iter().rfind(|cache| cache.layout.window.is_some() == layer.window.is_some());
            let fits = |cache: &&PagedId| {
                (cache.layout.heads, cache.layout.key_dim) == (layer.kv_heads, layer.head_dim)
            };
            let cache = cache.filter(fits).with_context(|| {
                format!("the model has no KV cache with the heads of its layer {index}; use the assistant that was made for this model")
            })?;
            caches.insert(layer.window, *cache);
        }
        Ok(Self { layers, first_shared: 0, caches })
    }

    pub(crate) fn shares_cache(&self, index: usize) -> bool {
        index >= self.first_shared
    }

    pub(crate) fn apply(&mut self, g: &mut Graph, x: Value, index: usize, layer: &Weights) -> Result<Value> {
        let attention = &self.layers[index];
        let w = layer.at(attention.name);
        let q = if self.shares_cache(index) {
            // Published checkpoints have these, although they are never used.
            ["k_proj", "v_proj", "k_norm"].into_iter().for_each(|name| g.ignore(w.at(name)));
            attention.queries(g, x, &w)?
        } else {
            let [q, k, v] = attention.project(g, x, &w)?;
            self.caches.insert(attention.window, attention.remember(g, k, v)?);
            q
        };
        let cache = *self.caches.get(&attention.window).with_context(|| {
            format!("the config's `num_kv_shared_layers` leaves layer {index} no earlier layer of its type to share with")
        })?;
        let heads = attention.attend(g, q, cache, &w)?;
        attention.output(g, x, heads, &w)
    }
}

fn each_layer(config: &Config) -> Result<Vec<Attention>> {
    let mut windows = windows(config, |index| (index + 1) % PERIOD > 0)?;
    // transformers makes the last layer a full one, whatever the config says.
    if let Some(last) = windows.last_mut() {
        *last = None;
    }
    windows.iter().enumerate().map(|(index, &window)| attention(config, index, window)).collect()
}

fn attention(config: &Config, index: usize, window: Option<usize>) -> Result<Attention> {
    let keys_as_values = window.is_none() && config.flag("attention_k_eq_v")?;
    let config = match config.states("per_layer_config") {
        true => with_overrides(config, index)?,
        false if window.is_none() => with_global_sizes(config, keys_as_values)?,
        false => config.clone(),
    };
    let plain = Attention::without_rope(&config)?;
    let rotary = match window {
        Some(_) => Rotary::local(&config, plain.head_dim, "rope_theta")?,
        None => Rotary::new(&config, plain.head_dim)?,
    };
    Ok(Attention {
        rotary: Some(rotary),
        window,
        scale: 1.0,
        qkv: if keys_as_values { Qkv::KeysAsValues } else { Qkv::Separate },
        qk_norm: Some(Norm::new(&config)?),
        norms: QkvNorms { values: true, ..QkvNorms::PER_HEAD },
        ..plain
    })
}

/// The config of a full layer, in the published spelling.
fn with_global_sizes(config: &Config, keys_as_values: bool) -> Result<Config> {
    let head_dim = config.maybe("global_head_dim", Config::count)?.unwrap_or(GLOBAL_HEAD_DIM);
    let config = config.with("head_dim", head_dim);
    match config.maybe("num_global_key_value_heads", Config::count)? {
        Some(heads) if keys_as_values => Ok(config.with("num_key_value_heads", heads)),
        _ => Ok(config),
    }
}

/// The config of any layer, as transformers saves it. The layers' numbers are padded with zeros.
fn with_overrides(config: &Config, index: usize) -> Result<Config> {
    let all = config.section("per_layer_config")?.unwrap_or_default();
    let Some(number) = all.keys().find(|number| number.parse() == Ok(index)) else {
        return Ok(config.clone());
    };
    let overrides = all.section(number)?.unwrap_or_default();
    let mut config = config.clone();
    for key in overrides.keys() {
        ensure!(["head_dim", "num_key_value_heads"].contains(&key), overrides.invalid(key, "absent"));
        config = config.with(key, overrides.count(key)?);
    }
    Ok(config)
}
