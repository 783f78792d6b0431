// Expands cached latents to each head's own keys and values, for expanded_attention.cu.
//
// A block takes one head of TILE_KEYS keys in the window, and each warp takes 32 of that head's outputs at a
// time. A head's key is PLAIN_DIM outputs and then the rotary part, which all the heads share.
//
// Defines: those of latent_page.cuh; PLAIN_DIM and HEAD_VALUE_DIM, a head's outputs; TILE_KEYS.
#include "latent_page.cuh"
#include "mma.cuh"

HOST_STRUCT(ExpandedWindow);
HOST_STRUCT(ExpandLatentsArgs);

constexpr int LATENT_DIM = VALUE_DIM, ROTARY_DIM = KEY_DIM - LATENT_DIM;
constexpr int HEAD_KEY_DIM = PLAIN_DIM + ROTARY_DIM, HEAD_OUTPUTS = PLAIN_DIM + HEAD_VALUE_DIM;
constexpr int K_STEPS = LATENT_DIM / MMA_K, KEY_TILES = TILE_KEYS / MMA_M;
constexpr int WARP_SQUARES = 2, WARP_OUTPUTS = WARP_SQUARES * MMA_M;

// Any run of the span that has this key, counted among those of all the long spans, or -1.
DEVICE int run_with_key(const ExpandLatentsArgs& args, int key) {
    u32 found = 0;
    for (int run = lane_id(); run < args.run_count; run += WARP_SIZE) {
        const Row& row = args.rows[args.runs[run].first_row];
        if (u32(key - args.runs[run].first_key) < u32(row.span_position + row.span_rows)) found = run + 1;
    }
    return int(warp_reduce_max(found)) - 1;
}

// Computes WARP_OUTPUTS outputs of every key. `to` is the first of those, in rows of `stride` elements.
DEVICE void expand(const KeyPage* pages, const uint4* squares, bf16* to, int stride) {
    const int lane = lane_id();
    float sums[KEY_TILES][2 * WARP_SQUARES][C_REGISTERS] = {};
#pragma unroll 4
    for (int step = 0; step < K_STEPS; step++) {
        uint4 b[WARP_SQUARES];
#pragma unroll
        for (int square = 0; square < WARP_SQUARES; square++) {
            b[square] = squares[(square * K_STEPS + step) * WARP_SIZE + lane];
        }
#pragma unroll
        for (int tile = 0; tile < KEY_TILES; tile++) {
            const int key = tile * MMA_M + lane % MMA_M;
            u32 a[A_REGISTERS];
            ldmatrix(
                a,
                &pages[key / BLOCK_TOKENS][key % BLOCK_TOKENS][step * MMA_K + lane / MMA_M * LDMATRIX_COLS]);
#pragma unroll
            for (int n = 0; n < 2 * WARP_SQUARES; n++) {
                mma(sums[tile][n], a, (const u32*)b + n * B_REGISTERS);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 2 * KEY_TILES; i++) {
        const int tile = i / 2, half = i % 2;
        bf16* row = to + (tile * MMA_M + fragment_row(lane, half)) * stride + c_column(lane, 0);
#pragma unroll
        for (int n = 0; n < 2 * WARP_SQUARES; n++) {
            *(u32*)(row + n * MMA_N) = to_bf16x2(sums[tile][n][2 * half], sums[tile][n][2 * half + 1]);
        }
    }
}

// The grid is heads, and tiles of the window.
KERNEL(THREADS, 2) expand_latents(const ExpandLatentsArgs args) {
    DYNAMIC_SHARED(shared);
    KeyPage* pages = (KeyPage*)shared;
    const ExpandedWindow& window = args.window;
    const int head = blockIdx.x, place = blockIdx.y * TILE_KEYS;
    const int run = run_with_key(args, window.first_key + place);
    await_previous_kernel();
    if (run < 0) return;

    const Row row = args.rows[args.runs[run].first_row];
    const int start = window.first_key + place - args.runs[run].first_key;
    const int last_key = row.span_position + row.span_rows - 1;
    for (int page = 0; page < TILE_KEYS / BLOCK_TOKENS; page++) {
        const int page_start = start + page * BLOCK_TOKENS;
        const u32 block =
            block_table(args.rows, row, args.cache.pool)[min(page_start, last_key) / BLOCK_TOKENS];
        start_page_copy(pages[page], args.cache, block, last_key - page_start);
    }
    cp_async_wait<0>();
    __syncthreads();

    bf16* keys = window.keys + ((u64)head * window.len + place) * HEAD_KEY_DIM;
    bf16* values = window.values + ((u64)head * window.len + place) * HEAD_VALUE_DIM;
    for (int i = threadIdx.x * VECTOR_LEN; i < TILE_KEYS * ROTARY_DIM; i += THREADS * VECTOR_LEN) {
        const int key = i / ROTARY_DIM, dim = i % ROTARY_DIM;
        const bf16* rotary = &pages[key / BLOCK_TOKENS][key % BLOCK_TOKENS][LATENT_DIM + dim];
        *(uint4*)(keys + key * HEAD_KEY_DIM + PLAIN_DIM + dim) = *(const uint4*)rotary;
    }
    for (int output = warp_id() * WARP_OUTPUTS; output < HEAD_OUTPUTS; output += WARPS * WARP_OUTPUTS) {
        const uint4* squares = args.squares + (head * HEAD_OUTPUTS + output) / MMA_M * K_STEPS * WARP_SIZE;
        const bool is_key = output < PLAIN_DIM;
        expand(pages, squares, is_key ? keys + output : values + output - PLAIN_DIM,
               is_key ? HEAD_KEY_DIM : HEAD_VALUE_DIM);
    }
}
