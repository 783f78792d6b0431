//! The embeddings of hashed n-grams. The hash's constants follow from the config, so the checkpoint's copies of them are
//! not read.

use std::sync::Arc;

use celer_core::ops::{self, Embed, NgramHead, Ngrams};
use celer_core::{Config, Declared, Graph, Value, Weights};
use celer_layers::Result;

const MULTIPLIERS: &str = "layer_multipliers";
const STORED_CONSTANTS: [&str; 3] = [MULTIPLIERS, "ngram_heads_vocab_sizes", "ngram_heads_offsets"];
/// How far apart the seeds of successive tables are.
const SEED_STEP: u64 = 10_007;
/// Each head takes a search for a prime, so their number has to be bounded.
const MAX_HEADS: usize = 256;

pub(crate) struct NgramTable {
    multipliers: Arc<[u64]>,
    heads: Arc<[NgramHead]>,
    boundary: u32,
    rows: usize,
    head_dim: usize,
    /// The tensors into which the table is cut.
    shards: usize,
}

impl NgramTable {
    /// Makes the model's tables one after another. Every head of every table has the next prime as its size.
    pub(crate) fn in_turn(config: &Config) -> impl FnMut() -> Result<Self> {
        let (mut number, mut last_size) = (0, 0);
        move || {
            let table = Self::new(config, number, last_size)?;
            (number, last_size) = (number + 1, table.heads.last().map_or(0, |head| head.size));
            Ok(table)
        }
    }

    fn new(config: &Config, number: u64, last_size: u32) -> Result<Self> {
        let (longest, per_length) = (config.count("ngram_size")?, config.count("heads_per_ngram")?);
        let count = (longest - 1) * per_length;
        if !(1..=MAX_HEADS).contains(&count) {
            return Err(
                config.invalid("ngram_size", format_args!("at least 2, with {MAX_HEADS} heads at most"))
            );
        }
        let width = config.maybe("ple_embed_dim", Config::width)?.unwrap_or(config.width("hidden_size")?);
        if !width.is_multiple_of(count) {
            return Err(
                config.invalid("ple_embed_dim", format_args!("a multiple of the {count} n-gram heads"))
            );
        }

        let smallest = config.get::<u32>("ngram_vocab_size_base")?.max(last_size + 1);
        let mut sizes = (smallest..i32::MAX as u32).filter(|&size| is_prime(size));
        let (mut heads, mut offset) = (Vec::new(), 0);
        for index in 0..count {
            let size = sizes.next().filter(|size| offset + size <= i32::MAX as u32);
            let size =
                size.ok_or_else(|| config.invalid("ngram_vocab_size_base", "small enough for 2³¹ rows"))?;
            heads.push(NgramHead { length: 2 + index / per_length, size, offset });
            offset += size;
        }

        let seed = config.get::<u64>("seed")?.wrapping_add(SEED_STEP * number);
        // A multiplier is odd, and its product with any token id fits an i64.
        let bound = i64::MAX as u64 / config.width("vocab_size")? as u64 / 2;
        let drawn = (0..longest as u64).map(|place| 2 * (splitmix64(seed, place + 2) % bound) + 1).collect();
        // A GGUF file has the multipliers, and not their seed.
        let multipliers: Vec<u64> = config.optional(MULTIPLIERS)?.unwrap_or(drawn);
        if multipliers.len() != longest || multipliers.iter().any(|multiplier| multiplier / 2 >= bound) {
            return Err(config.invalid(MULTIPLIERS, format_args!("{longest} numbers below {}", 2 * bound)));
        }
        Ok(Self {
            multipliers: multipliers.into(),
            heads: heads.into(),
            boundary: end_token(config)?,
            rows: (offset as usize).next_multiple_of(config.count("make_ngram_vocab_size_divisible_by")?),
            head_dim: width / count,
            shards: config.count("split_ngram_parts")?,
        })
    }

    /// The rows of all the heads, side by side.
    pub(crate) fn look_up(&self, g: &mut Graph, w: &Weights) -> Result<Value> {
        let Self { rows, head_dim, shards, boundary, .. } = *self;
        STORED_CONSTANTS.into_iter().for_each(|name| g.ignore(w.at(name)));
        let mut origin = w.at("ngram_embedding").weight(&[rows, head_dim]);
        if rows.is_multiple_of(shards) {
            // transformers and mlx-vlm each have their own name for a shard.
            for name in ["ngram_embedding.shard_#", "ngram_embedding.shards.#"] {
                origin = origin.or(w.at(name).weight(&[rows / shards, head_dim]).numbered(shards));
            }
        }
        let table = g.declare(Declared::matrix(rows, head_dim, origin));

        let (multipliers, heads) = (self.multipliers.clone(), self.heads.clone());
        let (tokens, state) = (g.token_ids(), g.states.add_recurrent(multipliers.len() - 1));
        let ids = g.op(ops::NGRAM_IDS, [tokens], Ngrams { multipliers, heads, boundary, state })?;
        g.op(ops::EMBED, [ids], Embed { table, scale: 1.0 })
    }
}

/// The config's end token, or the first if it lists several.
fn end_token(config: &Config) -> Result<u32> {
    let listed = config.get::<Vec<u32>>("eos_token_id").ok().and_then(|ids| ids.first().copied());
    listed.map_or_else(|| config.get("eos_token_id"), Ok)
}

fn is_prime(number: u32) -> bool {
    number > 1 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

/// What [SplitMix64](https://doi.org/10.1145/2714064.2660195) gives at this step from `seed`.
fn splitmix64(seed: u64, step: u64) -> u64 {
    let state = seed.wrapping_add(step.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let mixed = (state ^ (state >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ (mixed >> 31)
}
