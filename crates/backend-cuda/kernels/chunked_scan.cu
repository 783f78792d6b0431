// Mamba-2's selective scan for long spans, as matmuls over chunks of tokens. This is the state space duality
// of https://arxiv.org/abs/2405.21060.
//
// Within a chunk, let L[i] be the logarithm of the decay from its start through token i, and d[j] the time
// step of token j. With S as the state before the chunk, and the tokens as the rows of X, B and C:
//
//     M[i][j] = (C B^T)[i][j] * exp(L[i] - L[j]) * d[j], for j <= i      what token i reads of token j
//     Y       = exp(L) * (C S^T) + M X                                   before the skip and the gate
//     S       = exp(L[last]) * S + (exp(L[last] - L) * d * X)^T B
//
// A block takes one head through a whole span. Each warp keeps 16 channels of S as C fragments (see mma.cuh),
// which have the layout of S^T as a B operand. Each tile is copied while the others are in use:
//
//   copy      | B 0, C 0 | X 0, B 1     | C 1       | X 1, B 2     | C 2       |
//   compute              | M and C S^T  | M X and S | M and C S^T  | M X and S |
//
// Defines: those of chunk.cuh; those of scan.cuh, in which X, B, C and Y are bf16; SHARED_BYTES, the shared
// memory that the launch has.
#include "chunk.cuh"
#include "scan.cuh"

HOST_STRUCT(ChunkedScanArgs);

constexpr int WARPS = HEAD_DIM / MMA_M;

// How a chunk's tokens decay. Each warp has a copy of its own.
struct Decays {
    float log_decay[CHUNK_TOKENS], time_step[CHUNK_TOKENS];

    // Takes the `dt` of this lane's tokens. The tokens from `count` on leave the state as it is.
    DEVICE void compute(const ScanHead& head, const float (&dt)[LANE_TOKENS], int count) {
        __syncwarp();
        RunningSum elapsed;
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++) {
            const int token = i * WARP_SIZE + lane_id();
            const float step = token < count ? head.time_step(dt[i]) : 0.0f;
            time_step[token] = step;
            log_decay[token] = elapsed.add(step) * head.log_decay_rate;
        }
        __syncwarp();
    }

    // What is left at token `to` of the input of token `from`.
    DEVICE float weight(int from, int to) const {
        return from <= to ? __expf(log_decay[to] - log_decay[from]) * time_step[from] : 0.0f;
    }
};

struct SharedMemory {
    TokenTile<STATE_DIM> b[2], c;
    TokenTile<HEAD_DIM> x;
    TokenTile<CHUNK_TOKENS> mixing;
    Decays decays[WARPS];
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

// This warp's 16 channels of S, and of a chunk's Y.
typedef StateRows<STATE_DIM> State;
typedef float Results[TOKEN_TILES][MMA_M / MMA_N][C_REGISTERS];

// Computes the rows of M for one tile of tokens.
DEVICE void compute_mixing(SharedMemory& memory, const TokenTile<STATE_DIM>& b, const Decays& decays,
                           int tile) {
    float products[TOKEN_TILES][2][C_REGISTERS] = {};
#pragma unroll
    for (int k = 0; k < STATE_DIM; k += MMA_K) {
        u32 c[A_REGISTERS];
        memory.c.load(c, tile * MMA_M, k);
#pragma unroll
        for (int source = 0; source < TOKEN_TILES; source++) {
            if (source > tile) break;
            b.multiply_transposed(products[source], c, source * MMA_M, k);
        }
    }
#pragma unroll
    for (int n = 0; n < 2 * TOKEN_TILES; n++) {
        if (n / 2 > tile) break;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int to = tile * MMA_M + fragment_row(lane_id(), half);
            const int from = n * MMA_N + c_column(lane_id(), 0);
            const float* pair = products[n / 2][n % 2] + 2 * half;
            *(u32*)&memory.mixing.at[to][from] =
                to_bf16x2(pair[0] * decays.weight(from, to), pair[1] * decays.weight(from + 1, to));
        }
    }
}

// Y = exp(L) * (C S^T).
DEVICE void recall_state(Results& results, const State& state, const SharedMemory& memory,
                         const Decays& decays) {
#pragma unroll
    for (int k = 0; k < STATE_DIM / MMA_K; k++) {
        u32 channels[2][B_REGISTERS];
#pragma unroll
        for (int i = 0; i < 2 * B_REGISTERS; i++) {
            const float* pair = state.at[2 * k + i % 2] + i / 2 * 2;
            channels[i / 2][i % 2] = to_bf16x2(pair[0], pair[1]);
        }
#pragma unroll
        for (int tile = 0; tile < TOKEN_TILES; tile++) {
            u32 c[A_REGISTERS];
            memory.c.load(c, tile * MMA_M, k * MMA_K);
            mma(results[tile][0], c, channels[0]);
            mma(results[tile][1], c, channels[1]);
        }
    }
#pragma unroll
    for (int tile = 0; tile < TOKEN_TILES; tile++) {
#pragma unroll
        for (int i = 0; i < C_REGISTERS; i++) {
            const float decay = __expf(decays.log_decay[tile * MMA_M + fragment_row(lane_id(), c_half(i))]);
            results[tile][0][i] *= decay;
            results[tile][1][i] *= decay;
        }
    }
}

// Two neighbouring tokens' inputs, as they will stand at the end of the chunk.
DEVICE u32 decayed_pair(u32 inputs, const Decays& decays, int token) {
    constexpr int LAST = CHUNK_TOKENS - 1;
    return to_bf16x2(widen(bf16{u16(inputs)}) * decays.weight(token, LAST),
                     widen(bf16{u16(inputs >> 16)}) * decays.weight(token + 1, LAST));
}

// Adds M X to Y, and brings S to the end of the chunk.
DEVICE void add_inputs(Results& results, State& state, const SharedMemory& memory,
                       const TokenTile<STATE_DIM>& b, const Decays& decays) {
    state.scale(__expf(decays.log_decay[CHUNK_TOKENS - 1]));
#pragma unroll
    for (int source = 0; source < TOKEN_TILES; source++) {
        u32 x[2 * B_REGISTERS];
        memory.x.load_by_token(x, source * MMA_K, warp_id() * MMA_M);
#pragma unroll
        for (int tile = source; tile < TOKEN_TILES; tile++) {
            u32 mixing[A_REGISTERS];
            memory.mixing.load(mixing, tile * MMA_M, source * MMA_K);
            mma(results[tile][0], mixing, x);
            mma(results[tile][1], mixing, x + B_REGISTERS);
        }

        // The two B operands are the halves of X^T as an A operand.
        const int early = source * MMA_K + c_column(lane_id(), 0), late = early + MMA_K / 2;
        const u32 decayed[A_REGISTERS] = {decayed_pair(x[0], decays, early),
                                          decayed_pair(x[2], decays, early), decayed_pair(x[1], decays, late),
                                          decayed_pair(x[3], decays, late)};
        state.add_product(decayed, b, source * MMA_K);
    }
}

// Calls `visit(pair, token, channel)` with each pair of neighbouring channels that this lane holds of Y. The
// pairs are numbered in the order of `Results`.
template <class Visit>
DEVICE void for_each_result_pair(Visit visit) {
#pragma unroll
    for (int pair = 0; pair < 4 * TOKEN_TILES; pair++) {
        visit(pair, pair / 4 * MMA_M + fragment_row(lane_id(), pair % 2),
              warp_id() * MMA_M + pair / 2 % 2 * MMA_N + c_column(lane_id(), 0));
    }
}

// The grid is heads, and runs. Only the blocks of a span's first run have work.
KERNEL(THREADS) chunked_scan(const ChunkedScanArgs launch) {
    DYNAMIC_SHARED(shared);
    SharedMemory& memory = *(SharedMemory*)shared;
    const ScanArgs& args = launch.scan;
    const int first_row = launch.runs[blockIdx.y].first_row;
    const Row row = args.rows[first_row];
    const ScanHead head(args, blockIdx.x, row.slot);
    await_previous_kernel();
    if (row.position != row.span_position) return;

    const int end = first_row + row.span_rows;
    float dt[LANE_TOKENS];
    const auto load_dt = [&](int start) {
#pragma unroll
        for (int i = 0; i < LANE_TOKENS; i++) {
            dt[i] = widen(args.dt[min(start + i * WARP_SIZE + lane_id(), end - 1)][blockIdx.x]);
        }
    };
    memory.b[0].start_copy(args.b, first_row, head.group_start, row.span_rows);
    memory.c.start_copy(args.c, first_row, head.group_start, row.span_rows);
    load_dt(first_row);
    State state;
    float* stored = head.state + warp_id() * MMA_M * STATE_DIM;
    if (row.position > 0) state.load(stored);

    Decays& decays = memory.decays[warp_id()];
    for (int start = first_row, parity = 0; start < end; start += CHUNK_TOKENS, parity ^= 1) {
        const int next = start + CHUNK_TOKENS;
        decays.compute(head, dt, end - start);
        load_dt(next);
        Pack<Z, 2> gates[4 * TOKEN_TILES];
        for_each_result_pair([&](int pair, int token, int channel) {
            gates[pair] = *(Pack<Z, 2>*)(args.z[min(start + token, end - 1)] + head.first_channel + channel);
        });

        wait_for_copies();
        memory.x.start_copy(args.x, start, head.first_channel, end - start);
        if (next < end) memory.b[parity ^ 1].start_copy(args.b, next, head.group_start, end - next);
        for (int tile = warp_id(); tile < TOKEN_TILES; tile += WARPS) {
            compute_mixing(memory, memory.b[parity], decays, tile);
        }
        Results results = {};
        recall_state(results, state, memory, decays);

        wait_for_copies();
        if (next < end) memory.c.start_copy(args.c, next, head.group_start, end - next);
        add_inputs(results, state, memory, memory.b[parity], decays);
        for_each_result_pair([&](int pair, int token, int channel) {
            const float* recalled = results[pair / 4][pair / 2 % 2] + pair % 2 * 2;
            const auto result = [&](int i) {
                return head.result(recalled[i], widen(memory.x.at[token][channel + i]),
                                   widen(gates[pair].at[i]));
            };
            if (start + token >= end) return;
            *(u32*)(args.y[start + token] + head.first_channel + channel) = to_bf16x2(result(0), result(1));
        });
    }
    state.store(stored);
}
