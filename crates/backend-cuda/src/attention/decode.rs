//! The launch of decode_attention.cu, the split-KV attention for the rows of short spans.

use anyhow::Result;
use celer_core::{BATCH_INVARIANT_ROWS, DType};
use celer_gpu_kernels::{
    Address, Builder, CacheArg, DeviceStep, KernelSource, Launch, PositionScaleArg, RopeAppend, RopeArg,
    RowsArg, SHORT_SPAN, ScoringArg, WARP_SIZE, kernel_file, kernel_struct, whole_gain,
};

use super::problem::Problem;
use super::splitting::{Split, Splitting};
use crate::hardware::{MAILBOX_BYTES, ROW_PADDING_BYTES};
use crate::megakernel::{CONSUMER_THREADS, CONSUMER_WARPS, Phase, Ports, Region};

/// The kernel's `Rotation`: a cosine and a sine.
const ROTATION_BYTES: usize = 2 * size_of::<f32>();
/// Room for the kernel's `Share`.
const SHARE_BYTES: usize = 88;
/// The query heads that a block takes are the rows of one `mma`.
const MAX_BLOCK_HEADS: usize = 16;
/// With huge heads it takes fewer, since merging the splits would otherwise take longer than attending.
const MAX_HUGE_BLOCK_HEADS: usize = 4;

kernel_struct! {
    struct DecodeAttentionArgs {
        rows: Address as "const Row*",
        /// The indices of the rows of short spans, or null to take all the step's rows in order.
        short_rows: Address as "const u32*",
        /// How many of those there are.
        row_count: i32,
        /// The splits of each row and group of query heads, and the blocks that share them.
        max_splits: u16,
        max_shares: u16,
        rope: RopeArg,
        q: RowsArg as "Rows<Q>",
        k: RowsArg as "Rows<K>",
        v: RowsArg as "Rows<V>",
        /// The gains of the queries', the keys' and the values' norms, as far as the last that it has.
        gains: Address as "const float*",
        eps: [f32; 3],
        q_scale: PositionScaleArg,
        cache: CacheArg as "KvCache",
        scoring: ScoringArg,
        /// Where each block leaves its results for the last split. It is all zeros between launches.
        published: Address as "Mailbox*",
        y: RowsArg as "Rows<bf16>",
    }
}

pub(super) struct Decode {
    kernel: KernelSource,
    threads: usize,
    shared_bytes: usize,
    splitting: Splitting,
    few_splits: usize,
    gains: Address,
    published: Address,
}

impl Decode {
    pub(super) fn new(builder: &mut Builder, problem: &Problem) -> Result<Self> {
        // A tile has the same size in bytes, and so keeps the memory as busy, with either type of cache.
        let tile_keys = if problem.has_int8_cache() { 32 } else { 16 };
        let whole_group = problem.heads / problem.kv_heads;
        let max_heads = if problem.has_huge_heads() { MAX_HUGE_BLOCK_HEADS } else { MAX_BLOCK_HEADS };
        let gqa_group = (1..=max_heads).rfind(|&heads| whole_group.is_multiple_of(heads)).unwrap_or(1);
        let keys_bytes = tile_keys * problem.kv_row_bytes();
        // Each query's output is followed by its greatest score and its sum.
        let result_bytes = gqa_group * (problem.head_dim + 2) * size_of::<f32>();
        let warp_bytes = keys_bytes + keys_bytes.max(result_bytes.next_multiple_of(ROW_PADDING_BYTES));
        let mut tile_warps = if problem.has_huge_heads() {
            2
        } else if problem.has_large_heads() {
            4
        } else {
            8
        };
        // The megakernel needs the other half of the shared memory for its ring.
        if 2 * tile_warps * warp_bytes > builder.hardware().shared_memory {
            tile_warps /= 2;
        }
        // So few warps would be slow to prepare huge heads and to merge them, so others help with that.
        let warps = if problem.has_huge_heads() { 8 } else { tile_warps };

        // These are the parts of the kernel's `SharedMemory`, and it checks that they are enough.
        let tile_bytes = tile_warps * warp_bytes;
        let query_bytes = gqa_group * problem.query_row_bytes();
        let rotation_bytes = SHORT_SPAN * (problem.rope_pairs + 1) * ROTATION_BYTES;
        let received_bytes = CONSUMER_WARPS * problem.head_dim * DType::Bf16.bytes();
        let gains = head_gains(builder, problem)?;
        let gain_bytes = gains.len().max(2) * size_of::<f32>();
        let shared_bytes =
            tile_bytes + query_bytes + received_bytes + gain_bytes + rotation_bytes + SHARE_BYTES;

        let few_splits = few_splits(gqa_group * problem.head_dim / 2);
        let kernel = problem
            .kernel(kernel_file!("decode_attention.cu"), "decode_attention")
            .define("KERNEL_WARPS", warps)
            .define("MAX_WARPS", CONSUMER_WARPS)
            .define("TILE_WARPS", tile_warps)
            .define("WARP_TILE_KEYS", tile_keys)
            .define("GQA_GROUP", gqa_group)
            .define("APPEND", problem.appends)
            .define("GROUP_PARTS", whole_group / gqa_group)
            .define("HEAD_NORM", problem.norms[0].is_some())
            .define("GAINS", gains.len())
            .define("MAX_SPAN_ROWS", SHORT_SPAN)
            .define("FEW_SPLITS", few_splits)
            .define("SHARED_BYTES", shared_bytes);

        let splitting =
            Splitting { processors: builder.hardware().processors, groups: problem.heads / gqa_group };
        let states = splitting.max_row_splits(builder.plan) * problem.inputs.q.width / 2;
        let published = builder.shared_zeroed("published attention states", states * MAILBOX_BYTES)?;
        let gains = builder.floats(&gains)?;
        Ok(Self { kernel, threads: warps * WARP_SIZE, shared_bytes, splitting, few_splits, gains, published })
    }

    pub(super) fn launch(&self, problem: &Problem, step: &DeviceStep) -> Launch {
        let rows = step.shape.short_rows;
        let Split { splits, shares } = self.splitting.for_step(&step.shape);
        // A few rows gain less from the list's order than they lose by the wait for it.
        let needs_list = step.shape.runs > 0 || rows > BATCH_INVARIANT_ROWS;
        let inputs = &problem.inputs;
        let args = DecodeAttentionArgs {
            rows: step.rows,
            short_rows: if needs_list { step.short_rows } else { Address::NULL },
            row_count: rows as i32,
            max_splits: splits as u16,
            max_shares: shares as u16,
            rope: inputs.rope,
            q: inputs.q.arg(),
            k: inputs.k.arg(),
            v: inputs.v.arg(),
            gains: self.gains,
            eps: [inputs.q_norm.eps, inputs.k_norm.eps, inputs.v_norm.eps],
            q_scale: inputs.q_scale,
            cache: problem.cache,
            scoring: problem.scoring,
            published: self.published,
            y: problem.y.arg(),
        };
        let blocks_per_share = if shares > 1 && splits > self.few_splits { 2 } else { 1 };
        self.kernel
            .launch([self.splitting.groups * rows * shares * blocks_per_share, 1, 1], self.threads)
            .shared(self.shared_bytes)
            .args(args)
            .attach(Phase::Prefetching { ports: ports(problem, step) })
    }
}

/// The most splits that one block merges alone, if it has this many pairs of dims.
fn few_splits(pairs: usize) -> usize {
    /// Each thread polls this many of the other splits at once, for one pair.
    const STATES_PER_POLL: usize = 8;
    /// With more polls than this one after another, it is quicker for all the blocks to share them.
    const MAX_POLLS: usize = 2;
    1 + MAX_POLLS / pairs.div_ceil(CONSUMER_THREADS) * STATES_PER_POLL
}

fn head_gains(builder: &Builder, problem: &Problem) -> Result<Vec<f32>> {
    let mut gains = Vec::new();
    for (index, norm) in problem.norms.iter().enumerate() {
        if let Some(norm) = *norm {
            gains.resize(index * problem.head_dim, 0.0);
            gains.extend(whole_gain(&builder.plan.module, norm)?);
        }
    }
    Ok(gains)
}

fn ports(problem: &Problem, step: &DeviceStep) -> Ports {
    // Beside a prompt, this kernel has only some of the rows.
    if step.shape.runs > 0 {
        return Ports::default();
    }
    let region = |tensor| Region::of(tensor, step.shape.rows);
    let RopeAppend { q, k, v, .. } = problem.inputs;
    let new_heads = if problem.appends { &[k, v][..] } else { &[] };
    let input = region(q).and_then(|q| new_heads.iter().try_fold(q, |all, &next| all.union(region(next)?)));
    // Unless it appends to the cache itself, it reads what another phase has appended.
    Ports { input, has_other_input: !problem.appends, output: region(problem.y), has_other_output: false }
}
