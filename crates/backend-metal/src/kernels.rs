//! The built-in WGSL files, and what each one includes.

use crate::source::Source;

macro_rules! wgsl {
    ($name:literal $(, $include:expr)*) => {
        Source::new($name, include_str!(concat!("../kernels/", $name, ".wgsl")))
            .including(&[$($include),*])
            .trusted()
    };
}

// Functions that kernels share.
const MATH: Source = wgsl!("math");
const SPAN_RECURRENCE: Source = wgsl!("span_recurrence");
const REDUCE: Source = wgsl!("reduce");
const ACTIVATION: Source = wgsl!("activation", MATH);
const DEQUANTIZE: Source = wgsl!("dequantize", MATH);
const MATMUL: Source = wgsl!("matmul", ACTIVATION, DEQUANTIZE);
const TILES: Source = wgsl!("tiles", MATMUL);
const KV_CACHE: Source = wgsl!("kv_cache", MATH);
const ROPE: Source = wgsl!("rope", KV_CACHE);
const ATTENTION_COMMON: Source = wgsl!("attention_common", KV_CACHE);
const KEY_DOT: Source = wgsl!("key_dot", KV_CACHE);
const NOISE: Source = wgsl!("noise", MATH);
const DRAW: Source = wgsl!("draw", NOISE);

// Functions that a provider adds, along with the binding that they read.
pub(crate) const STEP_TABLE: Source = wgsl!("step_table");
pub(crate) const TOKENS: Source = wgsl!("tokens", MATH);
pub(crate) const KV_LOAD_FLOAT: Source = wgsl!("kv_load_float", KV_CACHE);
pub(crate) const KV_LOAD_INT8: Source = wgsl!("kv_load_int8", KV_CACHE);

// Kernels that read weights.
pub(crate) const EMBED: Source = wgsl!("embed", DEQUANTIZE);
pub(crate) const GEMV: Source = wgsl!("gemv", MATMUL);
pub(crate) const GEMM: Source = wgsl!("gemm", TILES);
pub(crate) const COOP_GEMM: Source = wgsl!("coop_gemm", TILES);
pub(crate) const INPUTS_TO_F16: Source = wgsl!("inputs_to_f16", TILES, REDUCE);
pub(crate) const SORT_BY_EXPERT: Source = wgsl!("sort_by_expert", MATH);

// Kernels that use the KV cache.
pub(crate) const ROPE_APPEND: Source = wgsl!("rope_append", ROPE);
pub(crate) const ROPE_APPEND_INT8: Source = wgsl!("rope_append_int8", ROPE, REDUCE);
pub(crate) const ATTENTION: Source = wgsl!("attention", ATTENTION_COMMON, REDUCE);
pub(crate) const ATTENTION_MERGE: Source = wgsl!("attention_merge", ATTENTION_COMMON);
pub(crate) const COOP_ATTENTION: Source = wgsl!("coop_attention", ATTENTION_COMMON);
pub(crate) const INDEXER: Source = wgsl!("indexer", KEY_DOT, REDUCE);
pub(crate) const SPARSE_ATTENTION: Source = wgsl!("sparse_attention", KEY_DOT, REDUCE);

// Kernels that sample.
pub(crate) const SUMMARIZE: Source = wgsl!("summarize", DRAW);
pub(crate) const SAMPLE: Source = wgsl!("sample", DRAW, REDUCE);

// The other kernels.
pub(crate) const ADAPT: Source = wgsl!("adapt");
pub(crate) const ADAPTER_MATRICES: Source = wgsl!("adapter_matrices");
pub(crate) const BIDIRECTIONAL_ATTENTION: Source = wgsl!("bidirectional_attention", MATH);
pub(crate) const CAUSAL_CONV: Source = wgsl!("causal_conv", MATH);
pub(crate) const CHUNKED_DELTA_RULE: Source = wgsl!("chunked_delta_rule", MATH);
pub(crate) const COUNT_PASS: Source = wgsl!("count_pass");
pub(crate) const DELTA_RULE: Source = wgsl!("delta_rule", MATH, SPAN_RECURRENCE);
pub(crate) const ELEMENTWISE: Source = wgsl!("elementwise", ACTIVATION);
pub(crate) const EXPAND_LOGITS: Source = wgsl!("expand_logits");
pub(crate) const LAYER_NORM: Source = wgsl!("layer_norm", REDUCE);
pub(crate) const MIX_STREAMS: Source = wgsl!("mix_streams");
pub(crate) const NGRAM_IDS: Source = wgsl!("ngram_ids", MATH);
pub(crate) const PERMUTE: Source = wgsl!("permute");
pub(crate) const POOL: Source = wgsl!("pool", MATH);
pub(crate) const POOL_GROUPS: Source = wgsl!("pool_groups", MATH);
pub(crate) const RMS_NORM: Source = wgsl!("rms_norm", MATH, REDUCE);
pub(crate) const ROUTE: Source = wgsl!("route", MATH, REDUCE);
pub(crate) const ROUTE_BY_TOKEN: Source = wgsl!("route_by_token", MATH);
pub(crate) const SELECTIVE_SCAN: Source = wgsl!("selective_scan", MATH, SPAN_RECURRENCE);
pub(crate) const STREAM_WEIGHTS: Source = wgsl!("stream_weights", MATH);
pub(crate) const TOP_CLUSTERS: Source = wgsl!("top_clusters", REDUCE);
pub(crate) const VISION: Source = wgsl!("vision");
