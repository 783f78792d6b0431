//! Builds a case's graph, with random inputs and weights.

use anyhow::Result;
use celer_core::ops::{
    self, BidirectionalAttention, CausalConv, Embed, LayerNorm, Matmul, NgramHead, Ngrams, Normalization,
    PoolGroups, RelativeBias, RmsNorm, Rope, RouteByToken,
};
use celer_core::{DType, Format, Graph, Module, Param, Rows, Slab, Tower, Value, Vision, Weight};

use crate::random::Random;
use crate::script::Script;

/// Token ids below this stand for ordinary inputs.
pub(crate) const TOKENS: usize = 127;
/// This token's inputs are all NaN.
pub(crate) const POISON: u32 = TOKENS as u32;

/// How an input reaches the op under test.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// As f32.
    Exact,
    /// In the device's activation type.
    Narrow,
    /// As `Narrow`, but as part of a wider row, like the result of a merged projection.
    Sliced,
    /// As `Sliced`, starting at an odd element.
    Unaligned,
}

impl Form {
    /// The forms that models give to most ops.
    pub(crate) const USUAL: [Self; 3] = [Self::Exact, Self::Narrow, Self::Sliced];

    pub(crate) fn label(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// A case's graph, with helpers that make random inputs and weights. They follow from the case's name alone.
pub struct CaseBuilder {
    pub graph: Graph,
    pub(crate) random: Random,
    /// How many adapters the case's sequences choose among.
    pub(crate) adapters: usize,
}

impl CaseBuilder {
    pub(crate) fn new(name: &str) -> Self {
        Self { graph: Graph::default(), random: Random::from_name(name), adapters: 0 }
    }

    /// An input whose values have a standard deviation of one.
    pub fn input(&mut self, width: usize, form: Form) -> Result<Value> {
        self.scaled_input(width, 1.0, form)
    }

    /// An input whose values have this standard deviation.
    pub fn scaled_input(&mut self, width: usize, spread: f32, form: Form) -> Result<Value> {
        let values = self.random.values(TOKENS * width, spread);
        self.input_of(values, form)
    }

    /// An input that has a row of `values` for each token.
    pub(crate) fn input_of(&mut self, values: Vec<f32>, form: Form) -> Result<Value> {
        let width = values.len() / TOKENS;
        // What lies beside a slice is NaN, so that a kernel which lets it in is found out.
        let (before, after) = match form {
            Form::Exact => return self.table(values, width),
            Form::Narrow if width > 1 => (0, 0),
            Form::Sliced => (16, 32),
            Form::Narrow | Form::Unaligned => (3, 2),
        };
        let total = before + width + after;
        let padded = values
            .chunks(width)
            .flat_map(|row| [&vec![f32::NAN; before], row, &vec![f32::NAN; after]].concat());
        let wide = self.table(padded.collect(), total)?;
        // Joining two parts is the plainest op whose result has the activation type.
        let cut = if total > 16 { 16 } else { 1 };
        let parts =
            [self.graph.op(ops::SLICE, [wide], 0..cut)?, self.graph.op(ops::SLICE, [wide], cut..total)?];
        let narrow = self.graph.op(ops::CONCAT, parts, 1)?;
        if total == width { Ok(narrow) } else { self.graph.op(ops::SLICE, [narrow], before..before + width) }
    }

    fn table(&mut self, mut values: Vec<f32>, width: usize) -> Result<Value> {
        values.extend(vec![f32::NAN; width]);
        let table = self.dense(DType::F32, width, &values);
        self.embed(table, 1.0)
    }

    pub(crate) fn embed(&mut self, table: Param, scale: f32) -> Result<Value> {
        let ids = self.graph.token_ids();
        self.graph.op(ops::EMBED, [ids], Embed { table, scale })
    }

    pub(crate) fn rope(&mut self, x: Value, rope: Rope) -> Result<Value> {
        let positions = self.graph.positions();
        self.graph.op(ops::ROPE, [x, positions], rope)
    }

    /// Gives the model a tower, in whose graph `describe` builds. The result has the width of each level of features.
    pub(crate) fn tower(
        &mut self,
        tower: Tower,
        describe: impl FnOnce(&mut Self, Value) -> Result<Vec<Value>>,
    ) -> Result<Vec<usize>> {
        let normalization = Normalization { mean: [120.0, 100.0, 140.0], deviation: [60.0, 75.0, 90.0] };
        let levels = self.graph.add_tower(&tower, normalization, |graph, patches| {
            let mut inner =
                Self { graph: std::mem::take(graph), random: Random(self.random.next()), ..*self };
            let features = describe(&mut inner, patches);
            *graph = inner.graph;
            features
        })?;
        let (tile_tokens, feature_rows) = (Script::TILE_TOKENS, Script::FEATURE_ROWS);
        self.graph.set_vision(Vision {
            tower,
            levels: levels.clone(),
            tile_tokens,
            feature_rows,
            prefixes: &[],
        });
        Ok(levels)
    }

    /// The bounds of a [`CLAMP`](ops::CLAMP), which cut off a good share of the usual inputs.
    pub(crate) fn bounds(&mut self) -> [Param; 2] {
        [-1.25, 1.5].map(|bound| self.dense(DType::F32, 1, &[bound]))
    }

    /// The model whose logits are the selected rows of `result`.
    pub(crate) fn finish(mut self, mut result: Value) -> Result<Module> {
        if self.graph.shape(result).rows != Rows::Outputs {
            result = self.graph.op(ops::SELECT_ROWS, [result], ())?;
        }
        let mut module = self.graph.finish(result)?;
        module.adapters = self.adapters;
        Ok(module)
    }

    pub(crate) fn weight(&mut self, slab: Slab) -> Param {
        self.graph.add_weight(Weight::from_slab("a test weight", slab))
    }

    pub(crate) fn dense(&mut self, dtype: DType, cols: usize, values: &[f32]) -> Param {
        self.weight(Slab::dense(dtype, cols, values))
    }

    /// A weight of one column, whose values have this standard deviation.
    pub fn vector(&mut self, len: usize, spread: f32) -> Param {
        let values = self.random.values(len, spread);
        self.dense(DType::Bf16, 1, &values)
    }

    pub(crate) fn matrix(&mut self, rows: usize, cols: usize, format: Format) -> Param {
        let slab = self.random.matrix(rows, cols, format);
        self.weight(slab)
    }

    pub(crate) fn matmul(&mut self, rows: usize, cols: usize, format: Format, bias: bool) -> Matmul {
        let bias = bias.then(|| self.vector(rows, 0.5));
        Matmul { bias, ..Matmul::new(self.matrix(rows, cols, format)) }
    }

    /// The weight of a [`PERMUTE`](ops::PERMUTE), with a random order for each matrix.
    pub(crate) fn orders(&mut self, matrices: usize, len: usize) -> Param {
        let mut orders = Vec::new();
        for _ in 0..matrices {
            let keys = self.random.values(len, 1.0);
            let mut order = Vec::from_iter(0..len);
            order.sort_by(|&a, &b| keys[a].total_cmp(&keys[b]));
            orders.extend(order.into_iter().map(|source| source as f32));
        }
        self.dense(DType::F32, len, &orders)
    }

    /// A convolution with a state of its own.
    pub(crate) fn conv(
        &mut self,
        width: usize,
        taps: usize,
        bias: bool,
        silu: bool,
        dilation: usize,
    ) -> CausalConv {
        let values = self.random.values(width * taps, 0.5);
        let state = self.graph.states.add_recurrent(width * (taps - 1) * dilation);
        let bias = bias.then(|| self.vector(width, 0.5));
        CausalConv { taps: self.dense(DType::Bf16, taps, &values), bias, silu, dilation, state }
    }

    /// An input of small whole numbers, whose products and sums are exact in every type.
    pub(crate) fn whole_input(&mut self, width: usize, form: Form) -> Result<Value> {
        let values = self.random.values(TOKENS * width, 1.5).into_iter().map(f32::round).collect();
        self.input_of(values, form)
    }

    /// A pooling of inputs this wide, with a state of its own.
    pub(crate) fn pooling(
        &mut self,
        width: usize,
        period: usize,
        overlaps: bool,
        biased: bool,
    ) -> PoolGroups {
        let biases = self.random.values(period * width, 1.0);
        let gate_bias = biased.then(|| self.dense(DType::F32, width, &biases));
        let state = self.graph.states.add_recurrent(PoolGroups::STATE_PER_CHANNEL * width);
        PoolGroups { period, overlaps, gate_bias, state }
    }

    /// The ids of n-grams of up to `longest` tokens, which are all below [`TOKENS`].
    pub(crate) fn ngram_ids(&mut self, longest: usize, heads: usize) -> Result<Value> {
        let multipliers = (0..longest).map(|_| self.random.next() >> 8 | 1).collect();
        let head = |index: usize| NgramHead {
            length: 2 + index % (longest - 1),
            size: [53, 59, 61][index % 3],
            offset: (index % 64) as u32,
        };
        let (tokens, state) = (self.graph.token_ids(), self.graph.states.add_recurrent(longest - 1));
        let ngrams = Ngrams { multipliers, heads: (0..heads).map(head).collect(), boundary: 5, state };
        self.graph.op(ops::NGRAM_IDS, [tokens], ngrams)
    }

    /// Routes each token to `top_k` different experts, by a random table.
    pub(crate) fn route_by_token(&mut self, logits: Value, top_k: usize, scale: f32) -> Result<[Value; 2]> {
        let experts = self.graph.shape(logits).width;
        let firsts: Vec<_> = (0..=TOKENS).map(|_| self.random.below(experts)).collect();
        let ids =
            firsts.iter().flat_map(|first| (0..top_k).map(move |place| ((first + place) % experts) as f32));
        let table = self.dense(DType::F32, top_k, &ids.collect::<Vec<_>>());
        let inputs = [logits, self.graph.token_ids()];
        self.graph.op_n(ops::ROUTE_BY_TOKEN, inputs, RouteByToken { table, scale })
    }

    /// The `a_log` of a recurrent op. Some heads forget slowly, so that old tokens still count.
    pub(crate) fn decay_rates(&mut self, heads: usize) -> Param {
        let a_log: Vec<_> = (0..heads).map(|head| (head % 5) as f32 - 4.0).collect();
        self.dense(DType::F32, 1, &a_log)
    }

    /// A norm whose whole gain is about one, and whose epsilon is large enough to matter.
    pub(crate) fn norm(&mut self, len: usize, offset: f32) -> RmsNorm {
        let gain: Vec<_> = (0..len).map(|_| self.random.between(0.5, 1.5) - offset).collect();
        RmsNorm { gain: self.dense(DType::Bf16, 1, &gain), eps: 0.1, offset }
    }

    pub(crate) fn layer_norm(&mut self, len: usize, is_in_stream: bool) -> LayerNorm {
        let RmsNorm { gain, eps, .. } = self.norm(len, 0.0);
        LayerNorm { gain, bias: self.vector(len, 0.5), eps, is_in_stream }
    }

    /// An attention in which a few keys dominate, so that a misplaced one shows.
    pub(crate) fn bidirectional(
        &mut self,
        heads: usize,
        head_dim: usize,
        radius: Option<usize>,
        bias_reach: Option<usize>,
    ) -> BidirectionalAttention {
        const BUCKETS: usize = 32;
        let bias = bias_reach.map(|reach| {
            let biases = self.random.values(BUCKETS * heads, 1.0);
            let buckets = (0..=2 * reach).map(|_| self.random.below(BUCKETS)).collect();
            RelativeBias { table: self.dense(DType::F32, heads, &biases), buckets }
        });
        BidirectionalAttention { head_dim, scale: 1.5 / (head_dim as f32).sqrt(), radius, bias }
    }
}
