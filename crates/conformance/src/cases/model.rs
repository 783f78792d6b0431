//! Small decoders, in which the fusion rules fire and each kernel reads what the one before it wrote.

use anyhow::Result;
use celer_core::ops::{self, Activation, Attention, Matmul, PositionScale, Route, Stack};
use celer_core::{DType, Format, Kind, Paged, PagedId, Value, Values};

use super::Cases;
use super::attention::rope;
use super::experts::{PLAIN, route};
use super::fp8::FP8;
use super::matmul::{BF16, Q4};
use crate::builder::{CaseBuilder, Form};
use crate::compare::Tolerance::{Compound, Int8Cache};
use crate::script::Steps;

/// Two layers. The second has a window, and so a pool of its own.
#[derive(Clone, Copy)]
struct Decoder {
    format: Format,
    /// That of the values' projection, if it differs.
    value_format: Option<Format>,
    hidden: usize,
    /// The width inside the first layer's MLP. The second's is always small.
    inner: usize,
    heads: Heads,
    /// The share of a head that RoPE rotates.
    rotary_share: f32,
    interleaved: bool,
    head_norms: bool,
    biases: bool,
    sinks: bool,
    int8_cache: bool,
    /// Caps the scores, normalises each block's result and gates with GELU.
    like_gemma: bool,
    /// Takes the values from the keys and normalises them, shares the first layer's cache with a further attention,
    /// and scales each layer's output.
    like_gemma4: bool,
    scales_queries: bool,
    /// Its MLPs have no gate, and a squared ReLU.
    squared_relu: bool,
    /// A dense MLP runs beside the experts.
    shared_expert: bool,
    /// That MLP's result has a gate, as in Qwen.
    gates_shared_expert: bool,
    experts: Option<Experts>,
}

#[derive(Clone, Copy)]
struct Heads {
    query: usize,
    kv: usize,
    dim: usize,
}

#[derive(Clone, Copy)]
struct Experts {
    count: usize,
    top_k: usize,
}

const SMALL: Decoder = Decoder {
    format: Q4,
    value_format: None,
    hidden: 128,
    inner: 256,
    heads: Heads { query: 4, kv: 2, dim: 32 },
    rotary_share: 1.0,
    interleaved: false,
    head_norms: false,
    biases: false,
    sinks: false,
    int8_cache: false,
    like_gemma: false,
    like_gemma4: false,
    scales_queries: false,
    squared_relu: false,
    shared_expert: false,
    gates_shared_expert: false,
    experts: None,
};

pub(super) fn add(cases: &mut Cases) {
    let medium = Decoder { hidden: 512, inner: 1024, ..SMALL };
    let gemma4 = Decoder { like_gemma: true, like_gemma4: true, head_norms: true, ..SMALL };
    let q4_k_m = Decoder { format: Format::Q4_K, value_format: Some(Format::Q6_K), ..medium };
    let few_experts = Some(Experts { count: 6, top_k: 2 });
    let quick = [
        ("plain", SMALL),
        ("bf16", Decoder { format: BF16, hidden: 64, inner: 96, biases: true, ..SMALL }),
        (
            "gemma",
            Decoder {
                heads: Heads { query: 2, kv: 1, dim: 64 },
                like_gemma: true,
                head_norms: true,
                ..SMALL
            },
        ),
        (
            "experts",
            Decoder {
                heads: Heads { query: 2, kv: 1, dim: 64 },
                inner: 64,
                experts: Some(Experts { count: 6, top_k: 2 }),
                ..SMALL
            },
        ),
        (
            "int8-cache",
            Decoder {
                heads: Heads { query: 2, kv: 1, dim: 64 },
                head_norms: true,
                int8_cache: true,
                ..SMALL
            },
        ),
        ("w8a8", Decoder { format: FP8, ..SMALL }),
        ("two-formats", Decoder { value_format: Some(Format::Q8_0), ..SMALL }),
    ];
    let full = [
        (
            "4096x14336",
            Decoder { hidden: 4096, inner: 14336, heads: Heads { query: 32, kv: 8, dim: 128 }, ..SMALL },
        ),
        ("576", Decoder { hidden: 576, inner: 1536, heads: Heads { query: 9, kv: 3, dim: 64 }, ..SMALL }),
        (
            "bf16-960",
            Decoder {
                format: BF16,
                hidden: 960,
                inner: 2560,
                heads: Heads { query: 15, kv: 5, dim: 64 },
                ..SMALL
            },
        ),
        ("head-norms", Decoder { heads: Heads { query: 32, kv: 8, dim: 128 }, head_norms: true, ..medium }),
        ("biases", Decoder { heads: Heads { query: 28, kv: 4, dim: 128 }, biases: true, ..medium }),
        (
            "int8-cache-128",
            Decoder { heads: Heads { query: 32, kv: 8, dim: 128 }, int8_cache: true, ..medium },
        ),
        ("gemma-256", Decoder { heads: Heads { query: 8, kv: 4, dim: 256 }, like_gemma: true, ..medium }),
        ("gemma4-256", Decoder { heads: Heads { query: 4, kv: 2, dim: 256 }, ..gemma4 }),
        ("gemma4-512", Decoder { heads: Heads { query: 8, kv: 1, dim: 512 }, ..gemma4 }),
        (
            "gemma4-int8-experts",
            Decoder { int8_cache: true, experts: few_experts, shared_expert: true, ..gemma4 },
        ),
        (
            "gated-shared-expert",
            Decoder { experts: few_experts, shared_expert: true, gates_shared_expert: true, ..SMALL },
        ),
        ("q4_k_m", Decoder { heads: Heads { query: 8, kv: 2, dim: 128 }, ..q4_k_m }),
        (
            "q4_k_m-4096",
            Decoder { hidden: 4096, heads: Heads { query: 32, kv: 8, dim: 128 }, biases: true, ..q4_k_m },
        ),
        ("squared-relu", Decoder { squared_relu: true, ..medium }),
        (
            "squared-relu-experts",
            Decoder { squared_relu: true, experts: few_experts, shared_expert: true, ..SMALL },
        ),
        (
            "scaled-queries",
            Decoder { heads: Heads { query: 8, kv: 2, dim: 128 }, scales_queries: true, ..medium },
        ),
        (
            "sinks",
            Decoder {
                heads: Heads { query: 64, kv: 8, dim: 64 },
                sinks: true,
                biases: true,
                experts: Some(Experts { count: 8, top_k: 4 }),
                ..medium
            },
        ),
        ("partial", Decoder { heads: Heads { query: 4, kv: 4, dim: 128 }, rotary_share: 0.75, ..medium }),
        (
            "interleaved",
            Decoder {
                heads: Heads { query: 8, kv: 2, dim: 128 },
                rotary_share: 0.5,
                interleaved: true,
                head_norms: true,
                ..medium
            },
        ),
        (
            "experts-2048",
            Decoder {
                hidden: 2048,
                inner: 256,
                heads: Heads { query: 8, kv: 1, dim: 128 },
                experts: Some(Experts { count: 32, top_k: 8 }),
                ..SMALL
            },
        ),
    ];
    for (index, (name, decoder)) in cases.pick(&quick, &full).into_iter().enumerate() {
        let steps = if index < 2 { Steps::Varied } else { Steps::Decoding };
        decoder.add_case(cases, format!("model/{name}"), steps);
    }
    let [plain, bf16, gemma, experts, int8_cache, fp8, two_formats] = quick;
    let others = [&[bf16, gemma, int8_cache, fp8, two_formats], &full[..]].concat();
    for (name, decoder) in cases.pick(&[plain, experts], &others) {
        decoder.add_case(cases, format!("deterministic/{name}"), Steps::Deterministic);
    }
}

impl Decoder {
    fn add_case(self, cases: &mut Cases, name: String, steps: Steps) {
        let tolerance = if self.int8_cache { Int8Cache } else { Compound };
        cases.push(name, None, tolerance, Box::new(move |b| self.build(b))).inputs_may_round().steps(steps);
    }

    fn build(self, b: &mut CaseBuilder) -> Result<Value> {
        let mut x = b.input(self.hidden, Form::Exact)?;
        for (window, inner) in [(None, self.inner), (Some(200), self.inner.min(256))] {
            let h = norm(b, x, self.hidden)?;
            let h = self.attention(b, h, window)?;
            x = self.join(b, x, h, 0.5)?;
            if self.like_gemma4 && window.is_some() {
                let h = norm(b, x, self.hidden)?;
                let q = self.project(b, h, self.heads.query * self.heads.dim, false)?;
                let h = self.attend(b, q, None, b.graph.states.paged[0])?;
                x = self.join(b, x, h, 0.5)?;
            }
            let h = norm(b, x, self.hidden)?;
            let mut result = self.mlp(b, h, inner)?;
            if self.shared_expert {
                let mut shared = Self { experts: None, ..self }.mlp(b, h, inner)?;
                if self.gates_shared_expert {
                    let logit = Matmul { kind: Kind::Exact, ..b.matmul(1, self.hidden, self.format, false) };
                    let logit = b.graph.op(ops::MATMUL, [h], logit)?;
                    shared = b.graph.op(ops::GATED, [logit, shared], Activation::Sigmoid)?;
                }
                let branches = [self.after_block(b, result)?, self.after_block(b, shared)?];
                result = b.graph.op(ops::ADD, branches, 1.0)?;
            }
            x = self.join(b, x, result, 1.0)?;
            if self.like_gemma4 {
                let factor = b.dense(DType::F32, 1, &[0.75]);
                x = b.graph.op(ops::LEARNED_SCALE, [x], factor)?;
            }
        }
        let x = b.graph.op(ops::SELECT_ROWS, [x], ())?;
        let (x, head) = (norm(b, x, self.hidden)?, b.matmul(203, self.hidden, self.format, false));
        b.graph.op(ops::MATMUL, [x], Matmul { kind: Kind::Exact, ..head })
    }

    fn join(self, b: &mut CaseBuilder, x: Value, result: Value, factor: f32) -> Result<Value> {
        let result = self.after_block(b, result)?;
        b.graph.op(ops::ADD, [x, result], factor)
    }

    fn after_block(self, b: &mut CaseBuilder, result: Value) -> Result<Value> {
        if self.like_gemma { norm(b, result, self.hidden) } else { Ok(result) }
    }

    /// An MLP's activations, from one or two of the projections that `project` makes.
    fn activate(
        self,
        b: &mut CaseBuilder,
        project: impl Fn(&mut CaseBuilder) -> Result<Value>,
    ) -> Result<Value> {
        let gate = project(b)?;
        let (up, activation) = match (self.squared_relu, self.like_gemma) {
            (true, _) => (gate, Activation::Relu),
            (false, true) => (project(b)?, Activation::GeluTanh),
            (false, false) => (project(b)?, Activation::Silu),
        };
        b.graph.op(ops::GATED, [gate, up], activation)
    }

    fn project(self, b: &mut CaseBuilder, x: Value, rows: usize, bias: bool) -> Result<Value> {
        let matmul = b.matmul(rows, b.graph.shape(x).width, self.format, bias);
        b.graph.op(ops::MATMUL, [x], matmul)
    }

    fn attention(self, b: &mut CaseBuilder, x: Value, window: Option<usize>) -> Result<Value> {
        let Heads { query: queries, kv: heads, dim } = self.heads;
        let cache = b.graph.states.add_paged(Paged { heads, key_dim: dim, values: Values::Own(dim), window });
        b.graph.states.int8.extend(self.int8_cache.then_some(cache.index));
        let q = self.project(b, x, queries * dim, self.biases)?;
        let k = self.project(b, x, heads * dim, self.biases)?;
        let of_values = Self { format: self.value_format.unwrap_or(self.format), ..self };
        let v = if self.like_gemma4 {
            norm(b, k, dim)?
        } else {
            of_values.project(b, x, heads * dim, self.biases)?
        };
        self.attend(b, q, Some([k, v]), cache)
    }

    /// Appends the `new` keys and values to the cache, if there are any, and attends to it.
    fn attend(
        self,
        b: &mut CaseBuilder,
        mut q: Value,
        new: Option<[Value; 2]>,
        cache: PagedId,
    ) -> Result<Value> {
        let Heads { query: queries, dim, .. } = self.heads;
        let rope = rope(dim, 0, (self.rotary_share * dim as f32) as usize / 2, self.interleaved);
        if self.head_norms {
            q = norm(b, q, dim)?;
        }
        if self.scales_queries {
            let positions = b.graph.positions();
            q = b.graph.op(ops::POSITION_SCALE, [q, positions], PositionScale { beta: 0.2, period: 7 })?;
        }
        let q = b.rope(q, rope.clone())?;
        if let Some([k, v]) = new {
            let k = if self.head_norms { norm(b, k, dim)? } else { k };
            let k = b.rope(k, rope)?;
            let [] = b.graph.op_n(ops::KV_APPEND, [k, v], cache)?;
        }
        let (cap, sinks) = (self.like_gemma.then_some(3.0), self.sinks.then(|| b.vector(queries, 3.0)));
        let mixed = b.graph.op(
            ops::ATTENTION,
            [q],
            Attention { cache, scale: (dim as f32).sqrt().recip(), cap, sinks, looks_ahead: false },
        )?;
        self.project(b, mixed, self.hidden, self.sinks)
    }

    fn mlp(self, b: &mut CaseBuilder, x: Value, inner: usize) -> Result<Value> {
        let Some(Experts { count: experts, top_k }) = self.experts else {
            let gated = self.activate(b, |b| self.project(b, x, inner, false))?;
            return self.project(b, gated, self.hidden, false);
        };
        // Rounding could flip a real router's choice. So the ids follow from the token alone, and a router
        // that reads `x`, and keeps every one of its few outputs, gives the shares.
        let [ids, _] = route(b, experts, Route { top_k, ..PLAIN }, false)?;
        let router = Matmul { kind: Kind::Exact, ..b.matmul(top_k, self.hidden, self.format, false) };
        let logits = b.graph.op(ops::MATMUL, [x], router)?;
        let [_, shares] = b.graph.op_n(ops::ROUTE, [logits], Route { top_k, ..PLAIN })?;
        let project = |b: &mut CaseBuilder, x: Value, rows: usize, cols: usize| {
            let matmul = b.matmul(experts * rows, cols, self.format, self.biases);
            b.graph.op(ops::MATMUL, [x, ids], Matmul { stack: Stack::PerExpert(experts), ..matmul })
        };
        let gated = self.activate(b, |b| project(b, x, inner, self.hidden))?;
        let results = project(b, gated, self.hidden, inner)?;
        b.graph.op(ops::EXPERT_SUM, [results, shares], ())
    }
}

fn norm(b: &mut CaseBuilder, x: Value, len: usize) -> Result<Value> {
    let norm = b.norm(len, 0.0);
    b.graph.op(ops::RMS_NORM, [x], norm)
}
