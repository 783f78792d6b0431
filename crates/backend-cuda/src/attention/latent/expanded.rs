//! Latent attention in its expanded form, for the rows of long spans.
//!
//! Every head's keys and values for a whole context would take gigabytes, so they are expanded and attended to one
//! [window](KEY_WINDOW) at a time. The workspace holds:
//!
//! ```text
//! | both weights, unpacked | a window's keys | its values | the weight of each result so far |
//! ```

use anyhow::Result;
use celer_core::{Call, DType, Rows};
use celer_gpu_kernels::{
    Address, Builder, CacheArg, DeviceStep, KEY_ALIGNMENT, KEY_WINDOW, KernelSource, Launch, QUERY_RUN,
    RowsArg, ScoringArg, TiledMatrix, TiledMatrixArg, WARP_SIZE, kernel_file, kernel_struct, with_cache,
};

use super::LatentLayer;
use crate::attention::TILE_QUERIES;
use crate::hardware::padded_row_bytes;

/// A warp expands this many of a head's outputs at a time.
pub(super) const OUTPUT_STEP: usize = 32;
const UNPACK_WARPS: usize = 2;
const EXPAND_WARPS: usize = 8;
/// With values up to this size, a warp has the registers for two tiles of queries and 64 keys.
const SMALL_VALUE_DIM: usize = 128;

kernel_struct! {
    struct UnpackExpansionArgs {
        weight: TiledMatrixArg,
        cols: i32,
        latent_dim: i32,
        /// Where its outputs start among all those of a head.
        first_output: i32,
        head_outputs: i32,
        squares: Address as "uint4*",
    }

    /// Some of the long spans' keys. Each head has a key and a value for each of them.
    #[derive(Default)]
    struct ExpandedWindow {
        keys: Address as "bf16*",
        values: Address as "bf16*",
        first_key: i32,
        len: i32,
    }

    struct ExpandLatentsArgs {
        rows: Address as "const Row*",
        runs: Address as "const QueryRun*",
        run_count: i32,
        cache: CacheArg as "KvCache",
        squares: Address as "const uint4*",
        window: ExpandedWindow,
    }

    struct ExpandedAttentionArgs {
        rows: Address as "const Row*",
        runs: Address as "const QueryRun*",
        q_plain: RowsArg as "Rows<bf16>",
        /// The queries of the absorbed form, of which only the rotary parts are read.
        q: RowsArg as "Rows<bf16>",
        scoring: ScoringArg,
        window: ExpandedWindow,
        /// For each row and head, in base 2.
        log_weights: Address as "float*",
        y: RowsArg as "Rows<bf16>",
    }
}

pub(super) struct Expanded {
    layer: LatentLayer,
    /// The weight of the keys, and that of the values.
    weights: [TiledMatrix; 2],
    expand: KernelSource,
    cache: CacheArg,
    attention: AttentionKernel,
    /// The arguments that are the same in every step.
    args: ExpandedAttentionArgs,
    /// The keys that the workspace has room for, which is fewer than a window's if no step can have that many.
    window_len: usize,
    /// Where each part of the workspace after the first starts.
    offsets: [usize; 3],
}

struct AttentionKernel {
    source: KernelSource,
    threads: usize,
    blocks_per_run: usize,
    shared_bytes: usize,
}

impl AttentionKernel {
    fn new(layer: &LatentLayer, shared_memory: usize) -> Self {
        let (warp_q_tiles, tile_keys) = if layer.value_dim() <= SMALL_VALUE_DIM { (2, 64) } else { (1, 32) };
        // It holds the queries, a tile of keys and a tile of values.
        let shared_bytes = |queries: usize| (queries + 2 * tile_keys) * padded_row_bytes(layer.key_dim());
        let queries = if shared_bytes(QUERY_RUN) <= shared_memory { QUERY_RUN } else { QUERY_RUN / 4 };
        let source = KernelSource::new(kernel_file!("expanded_attention.cu"), "expanded_attention")
            .define("KV", DType::Bf16)
            .define("KEY_DIM", layer.key_dim())
            .define("PLAIN_DIM", layer.plain_dim())
            .define("HEAD_VALUE_DIM", layer.value_dim())
            .define("LATENT_DIM", layer.unembed.weight.cols)
            .define("BLOCK_QUERIES", queries)
            .define("WARP_Q_TILES", warp_q_tiles)
            .define("KV_TILE_KEYS", tile_keys)
            .define("BLOCKS_PER_SM", warp_q_tiles);
        let threads = queries / (warp_q_tiles * TILE_QUERIES) * WARP_SIZE;
        Self { source, threads, blocks_per_run: QUERY_RUN / queries, shared_bytes: shared_bytes(queries) }
    }
}

impl Expanded {
    pub(super) fn new(builder: &mut Builder, layer: &LatentLayer, call: &Call) -> Result<Self> {
        let [q, q_plain] = builder.tensors(&call.inputs);
        let [y, _] = builder.tensors(&call.outputs);
        let (heads, limits) = (layer.heads(), &builder.plan.limits);
        let window_len = KEY_WINDOW.min(limits.spans * limits.context.next_multiple_of(KEY_ALIGNMENT));

        let bytes = |rows: usize, dim: usize| heads * rows * dim * DType::Bf16.bytes();
        let keys = bytes(layer.plain_dim() + layer.value_dim(), layer.unembed.weight.cols);
        let values = keys + bytes(window_len, layer.key_dim());
        let log_weights = values + bytes(window_len, layer.value_dim());
        builder.need_workspace(log_weights + builder.max_rows(Rows::Tokens) * heads * size_of::<f32>());

        let expand = KernelSource::new(kernel_file!("expand_latents.cu"), "expand_latents")
            .define("PLAIN_DIM", layer.plain_dim())
            .define("HEAD_VALUE_DIM", layer.value_dim())
            .define("TILE_KEYS", KEY_ALIGNMENT)
            .define("WARPS", EXPAND_WARPS);
        Ok(Self {
            layer: layer.clone(),
            weights: [
                builder.matrix(layer.embed.weight, heads)?,
                builder.matrix(layer.unembed.weight, heads)?,
            ],
            expand: with_cache(expand, builder, layer.attention.cache),
            cache: CacheArg::new(builder, layer.attention.cache)?,
            attention: AttentionKernel::new(layer, builder.hardware().shared_memory),
            args: ExpandedAttentionArgs {
                rows: Address::NULL,
                runs: Address::NULL,
                q_plain: q_plain.arg(),
                q: q.arg(),
                scoring: ScoringArg::new(builder, &layer.attention)?,
                window: ExpandedWindow::default(),
                log_weights: Address::NULL,
                y: y.arg(),
            },
            window_len,
            offsets: [keys, values, log_weights],
        })
    }

    pub(super) fn launch(&self, step: &DeviceStep, out: &mut Vec<Launch>) {
        out.extend([self.unpack(step, true), self.unpack(step, false)]);
        let [keys, values, log_weights] = self.offsets.map(|offset| step.workspace.plus(offset));
        for index in 0..=step.shape.later_key_windows {
            let window = ExpandedWindow {
                keys,
                values,
                first_key: (index * KEY_WINDOW) as i32,
                len: self.window_len as i32,
            };
            out.push(self.expand(step, window));

            let AttentionKernel { ref source, threads, blocks_per_run, shared_bytes } = self.attention;
            let args =
                ExpandedAttentionArgs { rows: step.rows, runs: step.runs, window, log_weights, ..self.args };
            let grid = [self.layer.heads(), step.shape.runs, blocks_per_run];
            out.push(source.launch(grid, threads).shared(shared_bytes).args(args));
        }
    }

    fn unpack(&self, step: &DeviceStep, is_of_keys: bool) -> Launch {
        let (layer, weight) = (&self.layer, self.weights[usize::from(!is_of_keys)]);
        let args = UnpackExpansionArgs {
            weight: weight.arg(),
            cols: weight.cols as i32,
            latent_dim: layer.unembed.weight.cols as i32,
            first_output: if is_of_keys { 0 } else { layer.plain_dim() as i32 },
            head_outputs: (layer.plain_dim() + layer.value_dim()) as i32,
            squares: step.workspace,
        };
        let kernel = weight
            .kernel(kernel_file!("unpack_expansion.cu"), "unpack_expansion")
            .define("TRANSPOSED", is_of_keys)
            .define("WARPS", UNPACK_WARPS);
        let grid = [layer.heads(), weight.tile_rows(), weight.chunks().div_ceil(UNPACK_WARPS)];
        kernel.launch(grid, UNPACK_WARPS * WARP_SIZE).args(args)
    }

    fn expand(&self, step: &DeviceStep, window: ExpandedWindow) -> Launch {
        let args = ExpandLatentsArgs {
            rows: step.rows,
            runs: step.runs,
            run_count: step.shape.runs as i32,
            cache: self.cache,
            squares: step.workspace,
            window,
        };
        let grid = [self.layer.heads(), self.window_len / KEY_ALIGNMENT, 1];
        let shared_bytes = KEY_ALIGNMENT * padded_row_bytes(self.layer.attention.cache.layout.key_dim);
        self.expand.launch(grid, EXPAND_WARPS * WARP_SIZE).shared(shared_bytes).args(args)
    }
}
