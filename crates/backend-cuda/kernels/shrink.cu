// Multiplies each row's input by the down factor of its adapter, ahead of the matmul that expands the result.
//
// The rows are taken in tiles of 32, and need not be sorted. A block takes the rows of a tile that have one
// adapter, 16 rows of that adapter's factor, and one split of K, which its warps share out. The last split
// adds up the others. The grid is:
//
//   x   the split, and then which 16 rows of the factor
//   y   which of the adapters that the tile has, and after those a layer of blocks for the split norm
//   z   the tile
//
// Defines: those of adapters.cuh; X, the input's type; WHOLE_VECTORS, if that is aligned bf16 in whole tiles;
// WARPS; FRAGMENTS, the groups of 8 rows that a block takes at once; MAX_SPLITS; BESIDE_GEMM, if that
// runs at the same time.
#include "adapters.cuh"
#include "bf16x2.cuh"
#include "mailbox.cuh"
#include "mma.cuh"

HOST_STRUCT(ShrinkArgs);

constexpr int THREADS = WARPS * WARP_SIZE;
constexpr int TILE_TOKENS = WARP_SIZE;
constexpr int PASS_TOKENS = FRAGMENTS * MMA_N;
// A lane loads 8 neighbouring columns, for two `mma`. Those don't mind the order of K, if both operands
// agree.
constexpr int LANE_COLS = sizeof(uint4) / sizeof(bf16);
constexpr int STEP_COLS = QUAD_LANES * LANE_COLS;
// The loads of this many steps overlap.
constexpr int BATCH_STEPS = FRAGMENTS == 1 ? 4 : 2;
// A thread finishes this many neighbouring results.
constexpr int THREAD_RANKS = sizeof(float4) / sizeof(float);
constexpr int TOKEN_THREADS = MMA_M / THREAD_RANKS;

struct SharedMemory {
    float sums[WARPS][PASS_TOKENS][MMA_M];
};

// The place of the lowest set bit after the first `skipped`, or a negative number if there is none.
DEVICE int nth_lane(u32 lanes, int skipped) {
    return __fns(lanes, 0, skipped + 1);
}

DEVICE bool tells_gemm() {
    return BESIDE_GEMM && blockIdx.x == 0 && blockIdx.y == 0 && blockIdx.z == 0;
}

DEVICE void let_gemm_start(const ShrinkArgs& args) {
    if (tells_gemm()) {
        args.adapters.inputs_exist() = false;
        __threadfence();
        __syncthreads();
    }
    start_next_kernel();
}

DEVICE void await_and_tell_gemm(const ShrinkArgs& args) {
    await_inputs();
    if (tells_gemm() && threadIdx.x == 0) args.adapters.inputs_exist() = true;
}

// What one block multiplies.
struct Share {
    int split, first_rank, first_row;
    // This warp's steps along K.
    int first_step, end_step;

    DEVICE explicit Share(const ShrinkArgs& args)
        : split(blockIdx.x % args.splits),
          first_rank(blockIdx.x / args.splits * MMA_M),
          first_row(blockIdx.z * TILE_TOKENS) {
        const int steps = args.down_pitch / STEP_COLS, warps = args.splits * WARPS;
        const int warp = split * WARPS + warp_id();
        first_step = steps * warp / warps;
        end_step = steps * (warp + 1) / warps;
    }

    DEVICE const bf16* down_row(const ShrinkArgs& args, u32 adapter, int rank) const {
        return args.down + ((u64)adapter * SHRUNK_WIDTH + first_rank + rank) * args.down_pitch;
    }

    DEVICE void prefetch(const ShrinkArgs& args, u32 adapter) const {
        if (lane_id() >= MMA_M) return;
        prefetch_bytes(down_row(args, adapter, lane_id()) + first_step * STEP_COLS,
                       (end_step - first_step) * STEP_COLS * sizeof(bf16));
    }
};

DEVICE uint4 load_inputs(const ShrinkArgs& args, int row, int col) {
    if (WHOLE_VECTORS) return *(const uint4*)(args.x[row] + col);
    Pack<bf16, LANE_COLS> inputs;
#pragma unroll
    for (int i = 0; i < LANE_COLS; i++) {
        assign(inputs.at[i], col + i < args.x.width ? widen(args.x[row][col + i]) : 0.0f);
    }
    return *(const uint4*)&inputs;
}

// Adds this warp's steps to `sums`. `rows` has the row that the lane loads for each fragment.
DEVICE void multiply(const ShrinkArgs& args, const Share& share, u32 adapter, const int (&rows)[FRAGMENTS],
                     float (&sums)[FRAGMENTS][C_REGISTERS]) {
#pragma unroll 1
    for (int first = share.first_step; first < share.end_step; first += BATCH_STEPS) {
        uint4 factors[BATCH_STEPS][2], inputs[BATCH_STEPS][FRAGMENTS];
#pragma unroll
        for (int i = 0; i < BATCH_STEPS; i++) {
            const int col =
                min(first + i, share.end_step - 1) * STEP_COLS + lane_id() % QUAD_LANES * LANE_COLS;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                factors[i][half] =
                    *(const uint4*)(share.down_row(args, adapter, fragment_row(lane_id(), half)) + col);
            }
#pragma unroll
            for (int n = 0; n < FRAGMENTS; n++) {
                inputs[i][n] = load_inputs(args, rows[n], col);
            }
        }
#pragma unroll
        for (int i = 0; i < BATCH_STEPS; i++) {
            const uint4 upper = factors[i][0], lower = factors[i][1];
            const u32 a[2][A_REGISTERS] = {{upper.x, lower.x, upper.y, lower.y},
                                           {upper.z, lower.z, upper.w, lower.w}};
#pragma unroll
            for (int n = 0; n < FRAGMENTS; n++) {
                // A step past the end has repeated the last one's loads.
                const uint4 x = first + i < share.end_step ? inputs[i][n] : uint4{};
                const u32 b[2][B_REGISTERS] = {{x.x, x.y}, {x.z, x.w}};
                mma(sums[n], a[0], b[0]);
                mma(sums[n], a[1], b[1]);
            }
        }
    }
}

DEVICE float4 plus(float4 a, float4 b) {
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

// Passes a thread's sums on to the last split, which stores the results.
DEVICE void finish(const ShrinkArgs& args, const Share& share, int row, int rank, float4 sums) {
    const int result = row * SHRUNK_WIDTH + share.first_rank + rank, others = args.splits - 1;
    Mailbox* mailboxes = args.mailboxes + result / THREAD_RANKS * others;
    if (share.split < others) return mailboxes[share.split].publish(sums);

    const float factor = args.input_scales ? args.input_scales[row] : 1.0f;
    float4 received[MAX_SPLITS - 1];
    receive(mailboxes, 1, others, {}, received);
#pragma unroll
    for (const float4& other : received) {
        sums = plus(sums, other);
    }
    *(uint2*)(args.adapters.shrunk + result) = {to_bf16x2(sums.x * factor, sums.y * factor),
                                                to_bf16x2(sums.z * factor, sums.w * factor)};
}

// Shrinks the tile's rows that are in `members`, after the first `done`, as many as fit a pass.
DEVICE void shrink_pass(const ShrinkArgs& args, const Share& share, u32 adapter, u32 members, int done) {
    DYNAMIC_SHARED(shared);
    SharedMemory& memory = *(SharedMemory*)shared;
    const int count = min(__popc(members) - done, PASS_TOKENS);
    // The columns of B that have no row repeat the last one.
    const auto row_of = [&](int token) {
        return share.first_row + nth_lane(members, done + min(token, count - 1));
    };
    int rows[FRAGMENTS];
#pragma unroll
    for (int n = 0; n < FRAGMENTS; n++) {
        rows[n] = row_of(n * MMA_N + lane_id() / QUAD_LANES);
    }
    const int token = threadIdx.x / TOKEN_THREADS, rank = threadIdx.x % TOKEN_THREADS * THREAD_RANKS;
    const int own_row = row_of(token);

    await_and_tell_gemm(args);
    float sums[FRAGMENTS][C_REGISTERS] = {};
    multiply(args, share, adapter, rows, sums);
#pragma unroll
    for (int i = 0; i < FRAGMENTS * C_REGISTERS; i++) {
        const int n = i / C_REGISTERS, c = i % C_REGISTERS;
        memory.sums[warp_id()][n * MMA_N + c_column(lane_id(), c)][fragment_row(lane_id(), c_half(c))] =
            sums[n][c];
    }
    __syncthreads();
    if (token < count) {
        float4 total = {};
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            total = plus(total, *(const float4*)&memory.sums[warp][token][rank]);
        }
        finish(args, share, own_row, rank, total);
    }
    __syncthreads();
}

// This spares a GEMM the launch of find_rescales.cu.
DEVICE void find_rescales(const ShrinkArgs& args, const Share& share) {
    await_and_tell_gemm(args);
    const int end = min(share.first_row + TILE_TOKENS, args.rows);
    for (int row = share.first_row + blockIdx.x * WARPS + warp_id(); row < end; row += gridDim.x * WARPS) {
        args.rescales[row] = args.epilogue.rescale(row);
    }
}

KERNEL(THREADS) shrink(const ShrinkArgs args) {
    let_gemm_start(args);
    const Share share(args);
    const int adapter_blocks = gridDim.y - (args.rescales != nullptr);
    if (RESCALE && blockIdx.y == adapter_blocks) return find_rescales(args, share);

    const int row = share.first_row + lane_id();
    const u32 own_adapter = row < args.rows ? args.adapters.ids[row] : NO_ADAPTER;
    const u32 peers = __match_any_sync(ALL_LANES, own_adapter);
    // The first row of each adapter.
    const u32 leaders = __ballot_sync(ALL_LANES, own_adapter != NO_ADAPTER && lane_id() == __ffs(peers) - 1);
#pragma unroll 1
    for (int index = blockIdx.y; index < __popc(leaders); index += adapter_blocks) {
        const int leader = nth_lane(leaders, index);
        const u32 adapter = __shfl_sync(ALL_LANES, own_adapter, leader);
        const u32 members = __shfl_sync(ALL_LANES, peers, leader);
        share.prefetch(args, adapter);
#pragma unroll 1
        for (int done = 0; done < __popc(members); done += PASS_TOKENS) {
            shrink_pass(args, share, adapter, members, done);
        }
    }
    // The next kernel counts on this one to have waited, even if no row has an adapter.
    if (blockIdx.y == 0) await_and_tell_gemm(args);
}
