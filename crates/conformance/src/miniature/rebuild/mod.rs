//! Copies a model's nodes into its miniature, with random weights.
//!
//! Factors and scales that suit trained weights are replaced by ones that keep every value's spread near one. Then
//! a wrong kernel shows in the logits, and a right one's rounding is not blown up.

mod sparse;

use std::collections::HashMap;

use anyhow::{Context, Result};
use celer_core::ops::{
    self, Attention, DeltaRule, Embed, GroupRmsNorm, Matmul, PositionScale, RmsNorm, Rope, Route, Scale,
    SelectiveScan, Stack,
};
use celer_core::{DType, Derived, Kind, Module, Node, Paged, PagedId, Param, Rows, Value};

use super::widths::Widths;
use crate::builder::{CaseBuilder, Form, TOKENS};
use crate::cases::steady_logits;

/// A window that the scripts' sequences outgrow.
const LONGEST_WINDOW: usize = 45;
/// A soft cap that values of the usual spread feel.
const CAP: f32 = 3.0;
/// The spread of attention scores. A few keys then dominate, so that a misplaced one shows.
const SCORE_SPREAD: f32 = 1.5;
/// RoPE's magnitude multiplies the scores twice over.
const MAX_MAGNITUDE: f32 = 1.1;
/// A learned factor on the residual stream.
const LAYER_SCALE: f32 = 0.75;
/// A scale on the queries that grows within the scripts' sequences.
const POSITION_SCALE: PositionScale = PositionScale { beta: 0.1, period: 16 };
/// With more experts than this, random biased scores are hardly ever all well apart.
const MAX_BIASED_EXPERTS: usize = 1024;
/// The scripts have few sequences, and one of them should have no adapter.
const MAX_ADAPTERS: usize = 2;

pub(super) struct Rebuilder<'a> {
    model: &'a Module,
    widths: Widths,
    b: CaseBuilder,
    /// The miniature's value for each of the model's.
    values: HashMap<Value, Value>,
    /// The latest cache of each layout, and whether it is int8. Attention may read one whose own layer is left out.
    caches: HashMap<(Paged, bool), PagedId>,
    /// The miniature's values whose spread is far below one, each with that spread.
    faint: HashMap<Value, f32>,
}

impl<'a> Rebuilder<'a> {
    pub(super) fn new(model: &'a Module, widths: Widths) -> Result<Self> {
        let mut rebuilder = Self {
            model,
            widths,
            b: CaseBuilder::new("miniature"),
            values: HashMap::new(),
            caches: HashMap::new(),
            faint: HashMap::new(),
        };
        rebuilder.b.adapters = model.adapters.min(MAX_ADAPTERS);
        for input in &model.main().inputs {
            let derived = model.main().derived.iter().find(|(value, _)| *value == input.value);
            let copy = match (model.shape(input.value).kind, derived) {
                (_, Some(&(_, ids @ Derived::AdapterIds(_)))) => rebuilder.b.graph.derived(ids),
                // The miniature's tables have a row for each token, and not for each position.
                (Kind::TokenId | Kind::Index, _) => rebuilder.b.graph.token_ids(),
                (Kind::Position, _) => rebuilder.b.graph.positions(),
                (_, Some(&(_, derived))) => rebuilder.b.graph.derived(derived),
                _ => rebuilder.random_like(input.value)?,
            };
            rebuilder.values.insert(input.value, copy);
        }
        Ok(rebuilder)
    }

    pub(super) fn copy(&mut self, node: &Node) -> Result<()> {
        let inputs = node.inputs.iter().map(|&input| self.value(input)).collect::<Result<Vec<_>>>()?;
        let outputs = if let Some(&cache) = node.attrs(ops::KV_APPEND) {
            self.append(cache, &inputs)?;
            Vec::new()
        } else if let Some(&route) = node.attrs(ops::ROUTE) {
            self.route(route, inputs[0])?.to_vec()
        } else if let Some(route) = node.attrs(ops::ROUTE_BY_TOKEN) {
            self.b.route_by_token(inputs[0], route.table.cols, moderate(route.scale))?.to_vec()
        } else if let Some(like) = node.attrs(ops::LAYER_NORM) {
            let norm = self.b.layer_norm(self.width(inputs[0]), like.is_in_stream);
            if like.is_in_stream {
                self.b.graph.op_n::<_, 2>(ops::LAYER_NORM, &inputs, norm)?.to_vec()
            } else {
                vec![self.b.graph.op(ops::LAYER_NORM, &inputs, norm)?]
            }
        } else if let Some(output) = self.copy_single(node, &inputs)? {
            vec![output]
        } else {
            node.outputs.iter().map(|&output| self.random_like(output)).collect::<Result<_>>()?
        };
        self.values.extend(node.outputs.iter().copied().zip(outputs));
        Ok(())
    }

    pub(super) fn pass_through(&mut self, input: Value, output: Value) -> Result<()> {
        self.values.insert(output, self.value(input)?);
        Ok(())
    }

    pub(super) fn finish(mut self, result: Value) -> Result<Module> {
        // The other outputs, such as the states that a draft head reads, are not compared. But they bar some fusions.
        for port in self.model.main().outputs.iter().filter(|port| port.value != result) {
            self.b.graph.output(port.name, self.value(port.value)?)?;
        }
        let result = self.value(result)?;
        self.b.finish(result)
    }

    fn value(&self, of_model: Value) -> Result<Value> {
        self.values.get(&of_model).copied().context("an op reads a value that no earlier op gives")
    }

    fn width(&self, value: Value) -> usize {
        self.b.graph.shape(value).width
    }

    /// Copies an op that has one output. It gives `None` for an op that is not built in.
    fn copy_single(&mut self, node: &Node, inputs: &[Value]) -> Result<Option<Value>> {
        let output = if let Some(&embed) = node.attrs(ops::EMBED) {
            self.embed(embed, inputs[0], node.outputs[0])
        } else if let Some(&matmul) = node.attrs(ops::MATMUL).filter(|matmul| matmul.is_plain()) {
            self.matmul(matmul, node, inputs)
        } else if let Some(&norm) = node.attrs(ops::RMS_NORM) {
            self.norm(norm, node, inputs[0])
        } else if let Some(&attention) = node.attrs(ops::ATTENTION) {
            let attention = self.attention(attention)?;
            self.b.graph.op(ops::ATTENTION, inputs, attention)
        } else if let Some(like) = node.attrs(ops::BIDIRECTIONAL_ATTENTION) {
            let heads = self.width(inputs[0]) / like.head_dim;
            let radius = like.radius.map(|radius| radius.min(LONGEST_WINDOW));
            let bias_reach = like.bias.as_ref().map(|bias| bias.reach());
            let attention = self.b.bidirectional(heads, like.head_dim, radius, bias_reach);
            self.b.graph.op(ops::BIDIRECTIONAL_ATTENTION, inputs, attention)
        } else if let Some(&reduction) = node.attrs(ops::POOL) {
            self.b.graph.op(ops::POOL, inputs, reduction)
        } else if let Some(&conv) = node.attrs(ops::CAUSAL_CONV) {
            let conv =
                self.b.conv(conv.taps.rows, conv.taps.cols, conv.bias.is_some(), conv.silu, conv.dilation);
            self.b.graph.op(ops::CAUSAL_CONV, inputs, conv)
        } else if let Some(&scan) = node.attrs(ops::SELECTIVE_SCAN) {
            self.selective_scan(scan, inputs)
        } else if let Some(&GroupRmsNorm { norm, groups }) = node.attrs(ops::GROUP_RMS_NORM) {
            let norm = self.b.norm(norm.gain.rows, norm.offset);
            self.b.graph.op(ops::GROUP_RMS_NORM, inputs, GroupRmsNorm { norm, groups })
        } else if let Some(&orders) = node.attrs(ops::PERMUTE) {
            self.permute(orders, node, inputs)
        } else if node.op == ops::LEARNED_SCALE.name {
            let factor = self.b.dense(DType::F32, 1, &[LAYER_SCALE]);
            self.b.graph.op(ops::LEARNED_SCALE, inputs, factor)
        } else if node.op == ops::CLAMP.name {
            let bounds = self.b.bounds();
            self.b.graph.op(ops::CLAMP, inputs, bounds)
        } else if node.op == ops::SPLICE_FEATURES.name {
            // The miniature has no tower, and for text this is all that the op does.
            self.b.graph.op(ops::SCALE, inputs, Scale::NONE)
        } else if node.op == ops::POSITION_SCALE.name {
            self.b.graph.op(ops::POSITION_SCALE, inputs, POSITION_SCALE)
        } else if let Some(&rule) = node.attrs(ops::DELTA_RULE) {
            self.delta_rule(rule, inputs)
        } else if let Some(&factor) = node.attrs(ops::ADD) {
            self.b.graph.op(ops::ADD, inputs, moderate(factor))
        } else if let Some(&Scale { factor, cap }) = node.attrs(ops::SCALE) {
            self.b.graph.op(ops::SCALE, inputs, Scale { factor: moderate(factor), cap: cap.and(Some(CAP)) })
        } else if let Some(rope) = node.attrs(ops::ROPE) {
            self.b.graph.op(
                ops::ROPE,
                inputs,
                Rope { magnitude: rope.magnitude.min(MAX_MAGNITUDE), ..rope.clone() },
            )
        } else if let Some(&activation) = node.attrs(ops::GATED) {
            self.b.graph.op(ops::GATED, inputs, activation)
        } else if let Some(columns) = node.attrs(ops::SLICE) {
            self.b.graph.op(ops::SLICE, inputs, columns.clone())
        } else if let Some(&heads) = node.attrs(ops::CONCAT) {
            self.b.graph.op(ops::CONCAT, inputs, heads)
        } else if let Some(&how) = node.attrs(ops::ADAPT) {
            self.b.graph.op(ops::ADAPT, inputs, how)
        } else if let Some(&each) = node.attrs(ops::ADAPTER_MATRICES) {
            self.b.graph.op(ops::ADAPTER_MATRICES, inputs, each)
        } else if node.op == ops::EXPERT_SUM.name {
            self.b.graph.op(ops::EXPERT_SUM, inputs, ())
        } else if node.op == ops::SELECT_ROWS.name {
            self.b.graph.op(ops::SELECT_ROWS, inputs, ())
        } else {
            return self.copy_sparse(node, inputs);
        };
        output.map(Some)
    }

    /// Stands in for a fed input, or the result of an op that can't be copied, so that the rest is still checked.
    fn random_like(&mut self, of_model: Value) -> Result<Value> {
        let shape = self.model.shape(of_model);
        let value = self.b.input(
            self.widths.narrowed(of_model, shape.width),
            if shape.kind == Kind::Exact { Form::Exact } else { Form::Narrow },
        )?;
        self.with_rows(value, shape.rows)
    }

    /// A value that has a row for each token, cut down to these rows.
    fn with_rows(&mut self, value: Value, rows: Rows) -> Result<Value> {
        if rows == Rows::Outputs { self.b.graph.op(ops::SELECT_ROWS, [value], ()) } else { Ok(value) }
    }

    fn embed(&mut self, like: Embed, ids: Value, output: Value) -> Result<Value> {
        let width = self.widths.narrowed(output, like.table.cols);
        let table = self.b.matrix(TOKENS + 1, width, self.model.weight(like.table)?.format);
        self.b.graph.op(ops::EMBED, [ids], Embed { table, scale: (width as f32).sqrt() })
    }

    fn matmul(&mut self, like: Matmul, node: &Node, inputs: &[Value]) -> Result<Value> {
        let Matmul { kind, stack, .. } = like;
        let rows = match stack {
            Stack::PerHead(_) => like.matrix_rows(),
            Stack::One | Stack::PerExpert(_) | Stack::PerAdapter(_) => {
                self.widths.narrowed(node.outputs[0], like.matrix_rows())
            }
        };
        let inputs_in_row = self.model.shape(node.inputs[0]).width / like.weight.cols;
        let cols = self.width(inputs[0]) / inputs_in_row;
        let format = self.model.weight(like.weight)?.format;
        let random = self.b.matmul(stack.matrices() * rows, cols, format, like.bias.is_some());
        self.b.graph.op(ops::MATMUL, inputs, Matmul { kind, stack, ..random })
    }

    fn norm(&mut self, like: RmsNorm, node: &Node, x: Value) -> Result<Value> {
        let runs = self.model.shape(node.inputs[0]).width / like.gain.rows;
        let norm = self.b.norm(self.width(x) / runs, like.offset);
        // The usual epsilon would drown a faint input, and hide the kernel that gave it.
        let eps = self.faint.get(&x).map_or(norm.eps, |spread| spread * spread);
        self.b.graph.op(ops::RMS_NORM, [x], RmsNorm { eps, ..norm })
    }

    fn kind_of(&self, cache: PagedId) -> (Paged, bool) {
        (cache.layout, self.model.states.int8.contains(&cache.index))
    }

    fn append(&mut self, like: PagedId, inputs: &[Value]) -> Result<()> {
        let kind @ (layout, int8) = self.kind_of(like);
        let window = layout.window.map(|window| window.min(LONGEST_WINDOW));
        let cache = self.b.graph.states.add_paged(Paged { window, ..layout });
        self.b.graph.states.int8.extend(int8.then_some(cache.index));
        self.caches.insert(kind, cache);
        self.b.graph.op_n(ops::KV_APPEND, inputs, cache).map(|[]| ())
    }

    fn cache_like(&self, like: PagedId) -> Result<PagedId> {
        self.caches.get(&self.kind_of(like)).copied().context("attention reads a cache that nothing fills")
    }

    fn attention(&mut self, like: Attention) -> Result<Attention> {
        let cache = self.cache_like(like.cache)?;
        let scale = SCORE_SPREAD / (cache.layout.key_dim as f32).sqrt();
        let sinks = like.sinks.map(|sinks| self.b.vector(sinks.rows, SCORE_SPREAD));
        Ok(Attention { cache, scale, cap: like.cap.and(Some(CAP)), sinks, looks_ahead: like.looks_ahead })
    }

    /// Rounding could flip a router's choice, and with it a whole row. So the ids follow from the token alone. The
    /// router still has its say in the shares, since its best scores, in order, change only as little as it does.
    fn route(&mut self, like: Route, router: Value) -> Result<[Value; 2]> {
        let (experts, rows) = (self.width(router), self.b.graph.shape(router).rows);
        let scales = like
            .expert_scales
            .map(|_| (0..experts).map(|_| self.b.random.between(0.5, 1.5)).collect::<Vec<_>>());
        let expert_scales = scales.map(|scales| self.b.dense(DType::F32, 1, &scales));
        let plain =
            Route { bias: None, groups: None, expert_scales: None, scale: moderate(like.scale), ..like };
        let biased = like.bias.is_some() && experts <= MAX_BIASED_EXPERTS;
        let groups = like.groups.filter(|_| biased);
        let (logits, op) =
            steady_logits(&mut self.b, experts, Route { groups, expert_scales, ..plain }, biased)?;
        let logits = self.with_rows(logits, rows)?;
        let [ids, steady_shares] = self.b.graph.op_n(ops::ROUTE, [logits], op)?;
        let [_, router_shares] = self.b.graph.op_n(ops::ROUTE, [router], plain)?;
        Ok([ids, self.b.graph.op(ops::ADD, [steady_shares, router_shares], 1.0)?])
    }

    fn permute(&mut self, like: Param, node: &Node, inputs: &[Value]) -> Result<Value> {
        let runs = self.model.shape(node.inputs[0]).width / like.cols;
        let orders = self.b.orders(like.rows, self.width(inputs[0]) / runs);
        self.b.graph.op(ops::PERMUTE, inputs, orders)
    }

    fn selective_scan(&mut self, like: SelectiveScan, inputs: &[Value]) -> Result<Value> {
        let heads = like.a_log.rows;
        let (a_log, dt_bias, skip) =
            (self.b.decay_rates(heads), self.b.vector(heads, 1.0), self.b.vector(heads, 1.0));
        let state = self.b.graph.states.add_recurrent(like.state.len);
        self.b.graph.op(ops::SELECTIVE_SCAN, inputs, SelectiveScan { a_log, dt_bias, skip, state, ..like })
    }

    fn delta_rule(&mut self, like: DeltaRule, inputs: &[Value]) -> Result<Value> {
        let heads = like.a_log.rows;
        let (a_log, dt_bias) = (self.b.decay_rates(heads), self.b.vector(heads, 1.0));
        let state = self.b.graph.states.add_recurrent(like.state.len);
        let output = self.b.graph.op(ops::DELTA_RULE, inputs, DeltaRule { a_log, dt_bias, state, ..like })?;
        // The product of two unit vectors is about the inverse root of their length, and the op divides by that root.
        self.faint.insert(output, (like.key_dim as f32).recip());
        Ok(output)
    }
}

/// A factor that neither drowns nor hides what it multiplies. Fusion rules may look for a factor of one.
fn moderate(factor: f32) -> f32 {
    if factor.abs() == 1.0 { factor } else { 0.5 }
}
