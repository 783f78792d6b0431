// Rounds each item's input to FP8 for gemm_fp8.cuh, as `round_to_fp8` in the core crate defines. A block
// takes one item. Like gather_inputs.cu, it pads the rows with zeros and puts them in sorted order, if there
// is one.
//
// An input's scale is one factor for all its sums, as a split norm's is. So the GEMM gets their product, and
// find_rescales.cu is not needed.
//
// Within each run of 16 columns, the codes are in the order in which gemm_fp8.cuh has the weights:
//
//   column   | 0 1 8 9 | 2 3 10 11 | 4 5 12 13 | 6 7 14 15 |
//
// Defines: those of matmul.cuh; X, the input's type; THREADS; THREAD_RUNS, the most runs that a thread takes;
// WHOLE_RUNS, if the input is aligned and ends where a run does.
#include "matmul.cuh"

HOST_STRUCT(QuantizeInputsArgs);

constexpr float E4M3_MAX = 448.0f;
// An input of zeros is scaled as if this were its largest magnitude.
constexpr float MIN_LARGEST = 1e-30f;

constexpr int RUN_COLS = 16;
constexpr int WORD_CODES = sizeof(u32);
typedef Pack<u32, RUN_COLS / WORD_CODES> RunCodes;

// Some neighbouring inputs. bf16 ones stay in pairs until they are encoded, or else they would take too many
// registers for all of a step's blocks to run at once.
struct Run {
    static constexpr bool IN_PAIRS = sizeof(X) == sizeof(bf16);
    static constexpr int WORDS = RUN_COLS * sizeof(X) / sizeof(u32);
    Pack<u32, WORDS> words = {};

    // Columns past the input's end stay zero.
    DEVICE void load(const X* input, int col, int cols) {
        if (WHOLE_RUNS) {
            if (col < cols) words = *(const Pack<u32, WORDS>*)(input + col);
            return;
        }
#pragma unroll
        for (int i = 0; i < RUN_COLS; i++) {
            if (col + i < cols) ((X*)&words)[i] = input[col + i];
        }
    }

    DEVICE float at(int col) const {
        return widen(((const X*)&words)[col]);
    }

    DEVICE float largest_magnitude() const {
        u32 pair = 0;
        float largest = 0;
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            if (IN_PAIRS) {
                asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(words.at[i]));
            } else {
                largest = fmaxf(largest, fabsf(at(i)));
            }
        }
        return IN_PAIRS ? fmaxf(fabsf(widen(bf16{u16(pair)})), fabsf(widen(bf16{u16(pair >> 16)}))) : largest;
    }
};

// Every thread of the block gets the same maximum.
DEVICE float block_reduce_max(float x) {
    constexpr int WARPS = THREADS / WARP_SIZE;
    __shared__ float warp_maxima[WARPS];
    x = warp_reduce_max(x);
    if (lane_id() == 0) warp_maxima[warp_id()] = x;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) {
        x = fmaxf(x, warp_maxima[warp]);
    }
    return x;
}

DEVICE RunCodes encode(const Run& run, float inverse_scale) {
    const auto pair_at = [&](int col) {
        const float first = run.at(col) * inverse_scale, second = run.at(col + 1) * inverse_scale;
        u16 pair;
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
        return u32(pair);
    };
    RunCodes codes;
#pragma unroll
    for (int word = 0; word < RUN_COLS / WORD_CODES; word++) {
        codes.at[word] = pair_at(2 * word) | pair_at(2 * word + RUN_COLS / 2) << 16;
    }
    return codes;
}

KERNEL(THREADS) quantize_inputs(const QuantizeInputsArgs args) {
    await_previous_kernel();
    const int position = blockIdx.x;
    const int item = args.order ? args.order[position] : position;
    const X* input = args.slots.input(args.x, item);
    const auto col_of = [](int run) { return (run * THREADS + (int)threadIdx.x) * RUN_COLS; };

    Run runs[THREAD_RUNS];
#pragma unroll
    for (int run = 0; run < THREAD_RUNS; run++) {
        runs[run].load(input, col_of(run), args.cols);
    }
    const float norm_factor = RESCALE && warp_id() == 0 ? args.epilogue.rescale(args.slots.row(item)) : 1.0f;

    float largest = MIN_LARGEST;
#pragma unroll
    for (int run = 0; run < THREAD_RUNS; run++) {
        largest = fmaxf(largest, runs[run].largest_magnitude());
    }
    largest = block_reduce_max(largest);

    if (threadIdx.x == 0) args.rescales[position] = norm_factor * (largest / E4M3_MAX);
    if (ADAPTED && threadIdx.x == 0) args.input_scales[position] = E4M3_MAX / largest;
#pragma unroll
    for (int run = 0; run < THREAD_RUNS; run++) {
        const int col = col_of(run);
        if (col < args.codes.width)
            *(RunCodes*)(args.codes[position] + col) = encode(runs[run], E4M3_MAX / largest);
    }
}
