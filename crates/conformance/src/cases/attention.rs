//! RoPE, the paged cache and attention.

use anyhow::Result;
use celer_core::ops::{self, Attention, Axis, Matmul, Rope, RopeAppend, Stack};
use celer_core::{DType, Format, Paged, PagedId, Value, Values};

use super::{Case, Cases};
use crate::builder::{CaseBuilder, Form};
use crate::compare::Tolerance::{self, Compound, Int8Cache, Rounded, Sum};
use crate::script::Steps;

/// The longest context of most models.
const CONTEXT: usize = 131_072;

pub(super) fn rope(head_dim: usize, start: usize, pairs: usize, interleaved: bool) -> Rope {
    let table =
        |factor: f32| (0..pairs).map(|pair| 1e4f32.powf(-(pair as f32) / pairs as f32) / factor).collect();
    // Where only part of a head is rotated, as in Phi-3, long sequences have a table of their own too.
    let partial = 2 * pairs < head_dim;
    let (long_frequencies, magnitude) = if partial { (Some(table(3.0)), 1.19) } else { (None, 1.0) };
    Rope {
        head_dim,
        start,
        frequencies: table(1.0),
        long_frequencies,
        interleaved,
        magnitude,
        shift: 0,
        axes: None,
    }
}

#[derive(Clone, Copy)]
struct Heads {
    queries: usize,
    cache: Paged,
    cap: Option<f32>,
    sinks: bool,
    int8: bool,
    looks_ahead: bool,
}

impl Heads {
    const fn new(queries: usize, heads: usize, dim: usize) -> Self {
        let cache = Paged { heads, key_dim: dim, values: Values::Own(dim), window: None };
        Self { queries, cache, cap: None, sinks: false, int8: false, looks_ahead: false }
    }

    const fn values(self, values: Values) -> Self {
        Self { cache: Paged { values, ..self.cache }, ..self }
    }

    const fn window(self, window: usize) -> Self {
        Self { cache: Paged { window: Some(window), ..self.cache }, ..self }
    }

    const fn capped(self) -> Self {
        Self { cap: Some(3.0), ..self }
    }

    const fn with_sinks(self) -> Self {
        Self { sinks: true, ..self }
    }

    const fn int8(self) -> Self {
        Self { int8: true, ..self }
    }

    fn tolerance(self, with_floats: Tolerance) -> Tolerance {
        if self.int8 { Int8Cache } else { with_floats }
    }

    fn label(self) -> String {
        let Paged { heads, key_dim, values, window } = self.cache;
        let parts = [
            Some(format!("{}-on-{heads}x{key_dim}", self.queries)),
            (values != Values::Own(key_dim)).then(|| format!("{values:?}").to_lowercase()),
            window.map(|window| format!("window{window}")),
            self.cap.map(|_| "cap".into()),
            self.sinks.then(|| "sinks".into()),
            self.int8.then(|| "int8".into()),
        ];
        Vec::from_iter(parts.into_iter().flatten()).join("/")
    }

    /// Appends to the cache, through the fused op if there is a `rope`, and attends.
    fn build(self, b: &mut CaseBuilder, form: Form, rope: Option<Rope>) -> Result<Value> {
        let Paged { heads, key_dim, values, .. } = self.cache;
        let cache = self.add_cache(b);
        let mut q = b.input(self.queries * key_dim, form)?;
        let mut stored = vec![b.input(heads * key_dim, form)?];
        if let Values::Own(dim) = values {
            stored.push(b.input(heads * dim, Form::Sliced)?);
        }
        match rope {
            Some(rope) => {
                let positions = b.graph.positions();
                q = b.graph.op(
                    ops::FUSED_ROPE_QK_APPEND,
                    [q, stored[0], stored[1], positions],
                    RopeAppend { rope, cache },
                )?
            }
            None => [] = b.graph.op_n(ops::KV_APPEND, stored, cache)?,
        }
        self.attend(b, q, cache)
    }

    fn add_cache(self, b: &mut CaseBuilder) -> PagedId {
        let cache = b.graph.states.add_paged(self.cache);
        b.graph.states.int8.extend(self.int8.then_some(cache.index));
        cache
    }

    fn attend(self, b: &mut CaseBuilder, q: Value, cache: PagedId) -> Result<Value> {
        // Scores this spread out let a few keys dominate, so that one misplaced key shows.
        let scale = 2.0 / (self.cache.key_dim as f32).sqrt();
        let sinks = self.sinks.then(|| b.vector(self.queries, 3.0));
        b.graph.op(
            ops::ATTENTION,
            [q],
            Attention { cache, scale, cap: self.cap, sinks, looks_ahead: self.looks_ahead },
        )
    }
}

pub(super) fn add(cases: &mut Cases) {
    ropes(cases);
    attention(cases);
    stale_blocks(cases);
    long_contexts(cases);
    appends(cases);
    latent_layers(cases);
    pictures(cases);
}

const WINDOWED_WITH_CAP: Heads = Heads::new(4, 2, 48).window(32).capped();
const WINDOWED_WITH_SINKS: Heads = Heads::new(8, 1, 64).window(45).with_sinks();
const MULTI_QUERY: Heads = Heads::new(4, 1, 64);
const NARROW_VALUES: Heads = Heads::new(2, 1, 48).values(Values::Own(32));
const LATENT: Heads = Heads::new(4, 1, 40).values(Values::KeyPrefix(32));
/// Its sizes are multiples of 16, as the tensor cores need.
const TILED_LATENT: Heads = Heads::new(5, 1, 48).values(Values::KeyPrefix(32));

const fn published_latent(queries: usize) -> Heads {
    Heads::new(queries, 1, 576).values(Values::KeyPrefix(512))
}

fn attention(cases: &mut Cases) {
    let quick = [
        MULTI_QUERY,
        Heads::new(2, 2, 128),
        Heads::new(3, 1, 24),
        Heads::new(14, 2, 32).window(7),
        WINDOWED_WITH_CAP,
        WINDOWED_WITH_SINKS,
        NARROW_VALUES,
        LATENT,
    ];
    let full = [
        Heads::new(9, 3, 64),
        Heads::new(32, 8, 64),
        Heads::new(3, 3, 96),
        Heads::new(8, 2, 128),
        Heads::new(14, 2, 128),
        Heads::new(8, 1, 128).window(1),
        Heads::new(16, 2, 64).window(128).with_sinks(),
        Heads::new(12, 1, 128).with_sinks(),
        Heads::new(4, 1, 256).window(257),
        Heads::new(4, 2, 256).capped(),
        Heads::new(16, 2, 512),
        Heads::new(34, 1, 64).with_sinks(),
        Heads::new(2, 2, 192).values(Values::Own(128)),
        published_latent(16),
        published_latent(20),
        published_latent(40),
    ];
    let forms = || [Form::Narrow, Form::Sliced].into_iter().cycle();
    for (heads, form) in cases.pick(&quick, &full).into_iter().zip(forms()) {
        attend(cases, heads, "", form);
    }

    let quick_int8 = [Heads::new(2, 2, 128), Heads::new(3, 1, 24), WINDOWED_WITH_CAP, NARROW_VALUES];
    let full_int8 = [
        Heads::new(32, 8, 64),
        Heads::new(3, 3, 96),
        Heads::new(14, 2, 128),
        Heads::new(12, 1, 128).with_sinks(),
        Heads::new(4, 1, 256).window(257),
        Heads::new(6, 1, 512),
        Heads::new(2, 2, 192).values(Values::Own(128)),
        published_latent(16),
    ];
    for (heads, form) in cases.pick(&quick_int8, &full_int8).into_iter().zip(forms()) {
        attend(cases, heads.int8(), "", form);
    }
}

fn stale_blocks(cases: &mut Cases) {
    let quick =
        [MULTI_QUERY, WINDOWED_WITH_SINKS, LATENT, WINDOWED_WITH_SINKS.int8(), LATENT.int8(), TILED_LATENT];
    for heads in cases.pick(&quick, &[TILED_LATENT.int8()]) {
        attend(cases, heads, "/stale", Form::Narrow).steps(Steps::Stale);
    }
}

fn long_contexts(cases: &mut Cases) {
    let quick = [
        (Heads::new(2, 1, 32), 2080),
        (Heads::new(2, 1, 32).int8(), 2080),
        (Heads::new(2, 1, 64).window(300).with_sinks(), CONTEXT),
    ];
    let full = [
        (Heads::new(4, 1, 128), CONTEXT),
        (Heads::new(4, 1, 128).int8(), 40_000),
        (Heads::new(8, 2, 64).window(4096), 8200),
        (LATENT, 1030),
        (Heads::new(8, 1, 256), 4200),
        (Heads::new(8, 1, 512).with_sinks(), 1500),
        (published_latent(20), 9000),
    ];
    for (heads, length) in cases.pick(&quick, &full) {
        attend(cases, heads, &format!("/at-{}", length - 1), Form::Narrow).steps(Steps::Far(length));
    }
}

/// A picture's tokens may see those after them, or be rotated by their row and their column.
fn pictures(cases: &mut Cases) {
    let quick = [MULTI_QUERY, Heads::new(3, 1, 24).window(7), Heads::new(2, 2, 128).int8()];
    let full =
        [Heads::new(4, 2, 256).window(100), Heads::new(8, 2, 128), Heads::new(4, 1, 512), WINDOWED_WITH_CAP];
    for heads in cases.pick(&quick, &full) {
        attend(cases, Heads { looks_ahead: true, ..heads }, "/looks-ahead", Form::Narrow)
            .steps(Steps::Pictures);
    }
    for (heads, pairs) in
        cases.pick(&[(MULTI_QUERY, 32)], &[(Heads::new(8, 2, 128), 64), (Heads::new(4, 1, 256), 32)])
    {
        let dim = heads.cache.key_dim;
        let axes = (0..pairs).map(|pair| [Axis::Sequence, Axis::Row, Axis::Column][pair % 3]).collect();
        let mrope = Rope { axes: Some(axes), ..rope(dim, 0, pairs, false) };
        let (detail, fused_mrope) = (format!("{}/m-rope", heads.label()), mrope.clone());
        let rotate = move |b: &mut CaseBuilder| {
            b.input(heads.queries * dim, Form::Sliced).and_then(|x| b.rope(x, mrope.clone()))
        };
        cases.add(ops::ROPE, &detail, Rounded, rotate).steps(Steps::Pictures);
        let append = move |b: &mut CaseBuilder| heads.build(b, Form::Sliced, Some(fused_mrope.clone()));
        cases.add(ops::FUSED_ROPE_QK_APPEND, &detail, Compound, append).optional(true).steps(Steps::Pictures);
    }
}

/// What an append stored is seen through the attention that follows it.
fn appends(cases: &mut Cases) {
    for (heads, form) in [
        (Heads::new(3, 3, 32), Form::Exact),
        (NARROW_VALUES, Form::Narrow),
        (LATENT, Form::Sliced),
        (LATENT.int8(), Form::Narrow),
    ] {
        let build = move |b: &mut CaseBuilder| heads.build(b, form, None);
        cases.add(ops::KV_APPEND, heads.label(), heads.tolerance(Sum), build).optional(form == Form::Exact);
    }

    let quick =
        [(MULTI_QUERY, 32, false), (WINDOWED_WITH_CAP, 12, true), (WINDOWED_WITH_CAP.int8(), 12, true)];
    let full = [(Heads::new(8, 2, 128), 64, false), (Heads::new(3, 3, 96), 36, false)];
    for (heads, pairs, interleaved) in cases.pick(&quick, &full) {
        let build = move |b: &mut CaseBuilder| {
            heads.build(b, Form::Sliced, Some(rope(heads.cache.key_dim, 0, pairs, interleaved)))
        };
        cases.add(ops::FUSED_ROPE_QK_APPEND, heads.label(), heads.tolerance(Compound), build).optional(true);
    }
}

/// The heads are put together as a model does it, which a rule may fuse with the append. Some cases have the matmuls
/// into the latent space and out of it too, for heads whose plain keys and whose values have these sizes.
fn latent_layers(cases: &mut Cases) {
    const Q4: Format = Format::affine(4, 32, DType::Bf16);
    let quick =
        [(TILED_LATENT, true, None, Steps::Varied), (TILED_LATENT, true, Some((32, 32, Q4)), Steps::Varied)];
    let full = [
        (LATENT.int8(), false, None, Steps::Stale),
        (published_latent(20), true, None, Steps::Decoding),
        (published_latent(16), false, None, Steps::Deterministic),
        (TILED_LATENT.int8(), false, Some((64, 32, Format::Dense(DType::Bf16))), Steps::Stale),
        (published_latent(2), true, Some((128, 128, Q4)), Steps::FarPrompts),
        (published_latent(3), false, Some((192, 256, Q4)), Steps::LongPrompt),
    ];
    for (heads, interleaved, expansion, steps) in cases.pick(&quick, &full) {
        let build = move |b: &mut CaseBuilder| {
            let latent_dim = heads.cache.value_dim();
            let rotary_dim = heads.cache.key_dim - latent_dim;
            let join_rotary = |b: &mut CaseBuilder, latent: Value, count: usize| {
                let rotary = b.input(count * rotary_dim, Form::Sliced)?;
                let rotary = b.rope(rotary, rope(rotary_dim, 0, rotary_dim / 2, interleaved))?;
                b.graph.op(ops::CONCAT, [latent, rotary], count)
            };
            let per_head = |b: &mut CaseBuilder, x: Value, rows: usize, format| {
                let matmul =
                    b.matmul(heads.queries * rows, b.graph.shape(x).width / heads.queries, format, false);
                b.graph.op(ops::MATMUL, [x], Matmul { stack: Stack::PerHead(heads.queries), ..matmul })
            };
            let mut q = b.input(
                heads.queries * expansion.map_or(latent_dim, |(plain_dim, ..)| plain_dim),
                Form::Narrow,
            )?;
            if let Some((.., format)) = expansion {
                q = per_head(b, q, latent_dim, format)?;
            }
            let q = join_rotary(b, q, heads.queries)?;
            let (k, norm) = (b.input(latent_dim, Form::Sliced)?, b.norm(latent_dim, 0.0));
            let k = b.graph.op(ops::RMS_NORM, [k], norm)?;
            let k = join_rotary(b, k, 1)?;
            let cache = heads.add_cache(b);
            let [] = b.graph.op_n(ops::KV_APPEND, [k], cache)?;
            let result = heads.attend(b, q, cache)?;
            expansion.map_or(Ok(result), |(_, value_dim, format)| per_head(b, result, value_dim, format))
        };
        let sizes =
            expansion.map(|(plain_dim, value_dim, _)| format!("/expanded-to-{plain_dim}+{value_dim}"));
        let name = format!("latent/{}{}", heads.label(), sizes.unwrap_or_default());
        cases.add_fusion(name, heads.tolerance(Compound), build).steps(steps);
    }
}

fn attend<'a>(cases: &'a mut Cases, heads: Heads, suffix: &str, form: Form) -> &'a mut Case {
    cases.add(ops::ATTENTION, heads.label() + suffix, heads.tolerance(Sum), move |b| {
        heads.build(b, form, None)
    })
}

fn ropes(cases: &mut Cases) {
    for (name, shift) in [("lagging", -3), ("leading", 1)] {
        cases.add(ops::ROPE, name, Rounded, move |b| {
            let x = b.input(64, Form::Narrow)?;
            b.rope(x, Rope { shift, ..rope(32, 16, 8, true) })
        });
    }
    cases.add(ops::ROPE, "backwards", Rounded, |b| {
        let (x, forwards) = (b.input(64, Form::Narrow)?, rope(32, 16, 8, true));
        let frequencies = forwards.frequencies.iter().map(|frequency| -frequency).collect();
        b.rope(x, Rope { frequencies, ..forwards })
    });
    let shapes = cases.pick(
        &[(3, 64, 0, 32, false), (2, 24, 0, 9, false), (2, 48, 32, 8, true)],
        &[
            (8, 128, 0, 64, false),
            (3, 96, 0, 48, false),
            (4, 256, 0, 32, false),
            (4, 192, 128, 32, true),
            (2, 128, 0, 64, true),
        ],
    );
    for (index, (heads, dim, start, pairs, interleaved)) in shapes.into_iter().enumerate() {
        let detail = format!("{heads}x{dim}/{pairs}-pairs{}", if interleaved { "/interleaved" } else { "" });
        let build = move |b: &mut CaseBuilder| {
            let x = b.input(heads * dim, Form::USUAL[(index + 1) % 3])?;
            b.rope(x, rope(dim, start, pairs, interleaved))
        };
        cases.add(ops::ROPE, &detail, Rounded, build);
        if index % 3 == 0 {
            cases
                .add(ops::ROPE, format!("{detail}/at-{}", CONTEXT - 1), Rounded, build)
                .steps(Steps::Far(CONTEXT));
        }
    }
}
