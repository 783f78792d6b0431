//! Rotary position embedding (RoPE): its frequencies, and the scalings that extend a model's context.
//!
//! A config may describe these under `rope_scaling` or under `rope_parameters`.
//!
//! References:
//!
//! - [RoPE](https://arxiv.org/abs/2104.09864)
//! - [Linear scaling](https://arxiv.org/abs/2306.15595), or position interpolation
//! - [M-RoPE](https://arxiv.org/abs/2409.12191), in the interleaved form of [Qwen3-VL](https://arxiv.org/abs/2511.21631)
//! - [YaRN](https://arxiv.org/abs/2309.00071)
//! - [LongRoPE](https://arxiv.org/abs/2402.13753)
//! - [Llama 3](https://arxiv.org/abs/2407.21783), whose scaling formula is in transformers'
//!   [`modeling_rope_utils.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/modeling_rope_utils.py)

use std::f32::consts::TAU;

use anyhow::{Result, ensure};
use celer_core::ops::{self, Axis, PositionScale, Rope};
use celer_core::{Config, Graph, Value};

use crate::layer_types::{FULL, SLIDING};

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const MROPE_SECTION: &str = "mrope_section";
const QUERY_SCALE: &str = "llama_4_scaling_beta";

#[derive(Clone, Debug)]
pub struct Rotary {
    pub rope: Rope,
    /// What YaRN's `mscale_all_dim` asks latent attention to multiply its scores by.
    pub score_scale: f32,
    /// With LongRoPE, the longest sequence that uses the short factors.
    short_limit: Option<usize>,
}

impl Rotary {
    pub fn new(config: &Config, head_dim: usize) -> Result<Self> {
        Self::read(config, &sections(config, FULL)?, "rope_theta", head_dim)
    }

    /// The RoPE of sliding-window layers: from their own section of the config, or else unscaled, with the
    /// base under `theta_key`.
    pub fn local(config: &Config, head_dim: usize, theta_key: &str) -> Result<Self> {
        Self::read(config, &sections(config, SLIDING)?, theta_key, head_dim)
    }

    /// As [`local`](Self::local), but only if the config has a section for those layers.
    pub(crate) fn stated_local(config: &Config, head_dim: usize) -> Result<Option<Self>> {
        let stated = !sections(config, SLIDING)?.is_empty();
        stated.then(|| Self::local(config, head_dim, "rope_theta")).transpose()
    }

    /// How the queries grow beyond the original context, if the RoPE section asks for that.
    pub(crate) fn query_scale(config: &Config) -> Result<Option<PositionScale>> {
        let Some(section) = sections(config, FULL)?.into_iter().next() else { return Ok(None) };
        let Some(beta) = nonzero(&section, QUERY_SCALE)? else { return Ok(None) };
        Ok(Some(PositionScale { beta, period: section.length(ORIGINAL_CONTEXT)? }))
    }

    /// For a block that can't scale its queries.
    pub(crate) fn refuse_query_scale(config: &Config) -> Result<()> {
        sections(config, FULL)?.iter().try_for_each(|section| section.only(QUERY_SCALE, 0))
    }

    /// The RoPE that `section` describes, wherever in the config it stands. Without one, it is unscaled.
    pub fn of_section(
        config: &Config,
        section: Option<Config>,
        head_dim: usize,
        theta_key: &str,
    ) -> Result<Self> {
        Self::read(config, section.as_slice(), theta_key, head_dim)
    }

    /// The same rotation, of the first elements of heads of another size.
    pub fn for_heads_of(&self, head_dim: usize) -> Self {
        Self { rope: Rope { head_dim, ..self.rope.clone() }, ..self.clone() }
    }

    /// For a query that stands for the token after its row.
    pub fn at_next_position(&self) -> Self {
        Self { rope: Rope { shift: 1, ..self.rope.clone() }, ..self.clone() }
    }

    /// For a key that is made at the last token of a group, but has the position of the first.
    pub fn at_group_start(&self, period: usize) -> Self {
        Self { rope: Rope { shift: 1 - period as i32, ..self.rope.clone() }, ..self.clone() }
    }

    pub fn apply(&self, g: &mut Graph, x: Value) -> Result<Value> {
        g.states.short_limit = g.states.short_limit.or(self.short_limit);
        let positions = g.positions();
        let mut rope = self.rope.clone();
        if let Some(section) = g.tower().and_then(|tower| tower.mrope_section) {
            rope.axes = Some((0..rope.frequencies.len()).map(|pair| mrope_axis(section, pair)).collect());
        }
        g.op(ops::ROPE, [x, positions], rope)
    }

    /// The RoPE of a vision tower, in which each pair has a frequency and turns with a patch's row or its column. The
    /// pairs begin at the element `start` of each head.
    pub fn by_grid(head_dim: usize, start: usize, pairs: impl Iterator<Item = (f32, Axis)>) -> Self {
        let (frequencies, axes): (Vec<_>, Vec<_>) = pairs.unzip();
        let mut rotary = Self::unscaled(head_dim, frequencies);
        (rotary.rope.start, rotary.rope.axes) = (start, Some(axes.into()));
        rotary
    }

    /// The frequencies of this many pairs, from the config's base alone.
    pub fn unscaled_frequencies(config: &Config, pairs: usize) -> Result<Vec<f32>> {
        ensure!(pairs > 0, config.invalid("num_attention_heads", "few enough for heads of four values"));
        let theta = theta(config, &sections(config, FULL)?, "rope_theta")?;
        Ok((0..pairs).map(|pair| frequency(theta, pair, pairs)).collect())
    }

    /// The config's [M-RoPE section](celer_core::Tower::mrope_section), if it states one.
    pub fn mrope_section(config: &Config) -> Result<Option<[usize; 3]>> {
        let stated = sections(config, FULL)?.into_iter().find(|section| section.states(MROPE_SECTION));
        stated.map(|section| section.get(MROPE_SECTION)).transpose()
    }

    fn unscaled(head_dim: usize, frequencies: Vec<f32>) -> Self {
        let rope = Rope {
            head_dim,
            start: 0,
            frequencies: frequencies.into(),
            long_frequencies: None,
            interleaved: false,
            magnitude: 1.0,
            shift: 0,
            axes: None,
        };
        Self { rope, score_scale: 1.0, short_limit: None }
    }

    fn read(config: &Config, sections: &[Config], theta_key: &str, head_dim: usize) -> Result<Self> {
        config.only("rope_traditional", false)?;
        let theta = theta(config, sections, theta_key)?;
        let partial =
            sections.iter().find(|section| section.states("partial_rotary_factor")).unwrap_or(config);
        let share = partial.optional::<f64>("partial_rotary_factor")?.unwrap_or(1.0);
        let pairs = (head_dim as f64 * share) as usize / 2;
        ensure!(
            pairs > 0 && share <= 1.0,
            partial.invalid("partial_rotary_factor", format_args!("a share of a head of {head_dim} values"))
        );
        let mut rotary =
            Self::unscaled(head_dim, (0..pairs).map(|pair| frequency(theta, pair, pairs)).collect());
        if let Some(section) = sections.first() {
            Scaling { config, section, theta }.apply(&mut rotary)?;
        }
        let Rope { frequencies, long_frequencies, magnitude, .. } = &rotary.rope;
        let all = frequencies.iter().chain(long_frequencies.iter().flat_map(|long| long.iter()));
        ensure!(
            all.chain([magnitude, &rotary.score_scale]).all(|value| value.is_finite()),
            "the config's `{theta_key}` and RoPE scaling give angles that are not finite; check their values"
        );
        Ok(rotary)
    }
}

/// The base of the frequencies: that of the first section which states one, or else the one under `key`.
fn theta(config: &Config, sections: &[Config], key: &str) -> Result<f32> {
    let section = sections.iter().find(|section| section.states("rope_theta"));
    section.map_or_else(|| config.positive(key), |section| section.positive("rope_theta"))
}

/// The pairs take the position, the row and the column in turn, until the last two have had their number.
fn mrope_axis([_, for_rows, for_columns]: [usize; 3], pair: usize) -> Axis {
    match pair % 3 {
        1 if pair / 3 < for_rows => Axis::Row,
        2 if pair / 3 < for_columns => Axis::Column,
        _ => Axis::Sequence,
    }
}

/// This uses f32 in the same order as transformers, because large positions magnify any rounding.
fn frequency(theta: f32, pair: usize, pairs: usize) -> f32 {
    theta.powf(pair as f32 / pairs as f32).recip()
}

/// The sections for one kind of layer, under the older key and then the newer. As in transformers, the older
/// wins. One that is not keyed by the kind of layer counts as that of full attention.
fn sections(config: &Config, kind: &str) -> Result<Vec<Config>> {
    let section = |key| match config.section(key)? {
        Some(all) if all.keys().any(|key| key.ends_with("_attention")) => all.section(kind),
        flat => Ok(flat.filter(|_| kind != SLIDING)),
    };
    ["rope_scaling", "rope_parameters"].into_iter().filter_map(|key| section(key).transpose()).collect()
}

/// A section of the config that describes a RoPE scaling.
struct Scaling<'a> {
    config: &'a Config,
    section: &'a Config,
    theta: f32,
}

impl Scaling<'_> {
    fn apply(&self, rotary: &mut Rotary) -> Result<()> {
        let section = self.section;
        let key = if section.states("type") && !section.states("rope_type") { "type" } else { "rope_type" };
        match section.optional::<String>(key)?.as_deref() {
            None if !section.states("factor") => Ok(()),
            Some("default") => Ok(()),
            Some("linear") => section.positive("factor").map(|factor| stretch(rotary, factor, |_, _| 1.0)),
            Some("llama3") => self.llama3(rotary),
            Some("proportional") => self.proportional(rotary),
            // Early Phi-3 checkpoints call longrope by two other names.
            Some("yarn") if section.states("long_factor") => self.longrope(rotary),
            Some("longrope" | "su") => self.longrope(rotary),
            Some("yarn") => self.yarn(rotary),
            _ => Err(section.invalid(key, "default, linear, llama3, proportional, yarn or longrope")),
        }
    }

    /// The context that the model was first trained with.
    fn original_context(&self) -> Result<usize> {
        match [self.config, self.section].into_iter().find(|holder| holder.states(ORIGINAL_CONTEXT)) {
            Some(holder) => holder.length(ORIGINAL_CONTEXT),
            None => Ok(self
                .config
                .maybe(ORIGINAL_CONTEXT, Config::length)?
                .unwrap_or(self.config.length("max_position_embeddings")?)),
        }
    }

    fn factor(&self) -> Result<f32> {
        let growth = self.config.length("max_position_embeddings")? as f32 / self.original_context()? as f32;
        Ok(self.section.maybe("factor", Config::positive)?.unwrap_or(growth))
    }

    /// Llama 3's scaling divides the frequencies that complete few rotations within the original context by
    /// `factor`. It keeps the high frequencies, and interpolates over a band between the two.
    fn llama3(&self, rotary: &mut Rotary) -> Result<()> {
        let (low, high) =
            (self.section.positive("low_freq_factor")?, self.section.positive("high_freq_factor")?);
        ensure!(low <= high, self.section.invalid("high_freq_factor", "at least `low_freq_factor`"));
        let context = self.original_context()? as f32;
        stretch(rotary, self.section.positive("factor")?, |_, frequency| {
            1.0 - (context * frequency / TAU - low) / (high - low).max(f32::EPSILON)
        });
        Ok(())
    }

    /// Proportional RoPE pairs the elements and spaces the frequencies as if it rotated the whole head, and then stops
    /// all but the first pairs.
    fn proportional(&self, rotary: &mut Rotary) -> Result<()> {
        let (rotated, pairs) = (rotary.rope.frequencies.len(), rotary.rope.head_dim / 2);
        let factor = self.section.maybe("factor", Config::positive)?.unwrap_or(1.0);
        let frequency = |pair| if pair < rotated { frequency(self.theta, pair, pairs) / factor } else { 0.0 };
        rotary.rope.frequencies = (0..pairs).map(frequency).collect();
        Ok(())
    }

    /// YaRN also divides only the low frequencies, but its ramp is linear in the pair's index. It scales the
    /// rotated values too, which acts as a temperature on attention.
    fn yarn(&self, rotary: &mut Rotary) -> Result<()> {
        let (factor, context) = (self.factor()?, self.original_context()? as f32);
        let pairs = rotary.rope.frequencies.len() as f32;
        let pair_with_rotations =
            |rotations: f32| pairs * (context / (rotations * TAU)).ln() / self.theta.ln();
        let mut low = pair_with_rotations(nonzero(self.section, "beta_fast")?.unwrap_or(32.0));
        let mut high = pair_with_rotations(nonzero(self.section, "beta_slow")?.unwrap_or(1.0));
        if self.section.optional("truncate")?.unwrap_or(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
        let band = if high == low { 0.001 } else { high - low };
        stretch(rotary, factor, |pair, _| (pair as f32 - low) / band);

        let magnitude = |mscale: f32| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
        let all_dims = nonzero(self.section, "mscale_all_dim")?;
        let usual = match nonzero(self.section, "mscale")?.zip(all_dims) {
            Some((mscale, all)) => magnitude(mscale) / magnitude(all),
            None => magnitude(1.0),
        };
        rotary.rope.magnitude = self.section.maybe("attention_factor", Config::positive)?.unwrap_or(usual);
        rotary.score_scale = all_dims.map_or(1.0, |all| magnitude(all).powi(2));
        Ok(())
    }

    /// LongRoPE divides each frequency by its own factor, from one list for short sequences and another for
    /// long ones.
    fn longrope(&self, rotary: &mut Rotary) -> Result<()> {
        let plain = rotary.rope.frequencies.clone();
        let divided = |key| {
            let factors: Vec<f32> = self.section.get(key)?;
            let fits = factors.len() == plain.len() && factors.iter().all(|&factor| factor > 0.0);
            ensure!(fits, self.section.invalid(key, format_args!("{} numbers above zero", plain.len())));
            Ok(plain.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect())
        };
        let context = self.original_context()?;
        let usual = (1.0 + self.factor()?.max(1.0).ln() / (context.max(2) as f32).ln()).sqrt();
        rotary.rope.frequencies = divided("short_factor")?;
        rotary.rope.long_frequencies =
            Some(divided("long_factor")?).filter(|long| *long != rotary.rope.frequencies);
        rotary.rope.magnitude = self.section.maybe("attention_factor", Config::positive)?.unwrap_or(usual);
        rotary.short_limit = rotary.rope.long_frequencies.is_some().then_some(context);
        Ok(())
    }
}

/// A number for which zero means that it is not set.
fn nonzero(section: &Config, key: &str) -> Result<Option<f32>> {
    if section.optional(key)? == Some(0.0) { Ok(None) } else { section.maybe(key, Config::positive) }
}

/// Moves each frequency towards `frequency / factor`, by `share(pair, frequency)` held between 0 and 1.
fn stretch(rotary: &mut Rotary, factor: f32, share: impl Fn(usize, f32) -> f32) {
    let blend = |(pair, &frequency): (usize, &f32)| {
        let share = share(pair, frequency).clamp(0.0, 1.0);
        frequency / factor * share + frequency * (1.0 - share)
    };
    rotary.rope.frequencies = rotary.rope.frequencies.iter().enumerate().map(blend).collect();
}
