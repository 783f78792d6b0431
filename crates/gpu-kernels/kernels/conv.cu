// A causal depthwise convolution over time, as in Mamba: https://arxiv.org/abs/2312.00752
//
// A span is cut into segments, and a thread takes one channel through one of them. A sequence's state is its
// last TAPS - 1 input rows, oldest first. Only a span's first segment reaches back into the state, so that
// one can also replace it.
//
// Defines: X, INPUT_GATE, OUTPUT_GATE and Y, the types; GATED, if it has the two gates; TAPS; SILU, if the
// result goes through that; SEGMENT_ROWS; BATCH_ROWS, the rows whose loads are in flight together; THREADS.
#include "step.cuh"

HOST_STRUCT(CausalConvArgs);

constexpr int HISTORY = TAPS - 1;
static_assert(HISTORY <= SEGMENT_ROWS);

DEVICE float input_at(const CausalConvArgs& args, int row, int channel) {
    const float x = widen(args.x[row][channel]);
    return GATED ? rounded<Y>(widen(args.input_gate[row][channel]) * x) : x;
}

// One channel's weights, and the inputs before the row that it has reached.
struct Filter {
    float weights[TAPS], bias, history[HISTORY];

    DEVICE float advance(float input) {
        float sum = bias;
#pragma unroll
        for (int i = 0; i < TAPS; i++) {
            const float tapped = i < HISTORY ? history[i] : input;
            sum = fmaf(weights[i], tapped, sum);
            if (i > 0) history[i - 1] = tapped;
        }
        return SILU ? sum * sigmoid(sum) : sum;
    }

    DEVICE void store_history(float* state, int channels) const {
#pragma unroll
        for (int i = 0; i < HISTORY; i++) {
            state[i * channels] = history[i];
        }
    }
};

// Convolves up to BATCH_ROWS rows. All the loads come before any store, so that they overlap.
DEVICE void convolve_batch(const CausalConvArgs& args, Filter& filter, int first, int end, int channel,
                           const SpanSlots& slots, float* state) {
    const int channels = args.x.width;
    float inputs[BATCH_ROWS], gates[BATCH_ROWS];
    int slot_offsets[BATCH_ROWS];
#pragma unroll
    for (int i = 0; i < BATCH_ROWS; i++) {
        const int row = min(first + i, end - 1);
        inputs[i] = input_at(args, row, channel);
        gates[i] = GATED ? widen(args.output_gate[row][channel]) : 1.0f;
        slot_offsets[i] = slots.offset(row);
    }
    // Leaving this loop early would make AMD's compiler keep the arrays in scratch memory.
#pragma unroll
    for (int i = 0; i < BATCH_ROWS; i++) {
        if (first + i >= end) continue;
        store_and_forward(args.y[first + i][channel], gates[i] * rounded<Y>(filter.advance(inputs[i])));
        if (slots.has_drafts)
            filter.store_history(state + (long long)slot_offsets[i] * HISTORY * channels, channels);
    }
}

// The grid is spans, runs of channels, and the segments of a run.
KERNEL(THREADS) causal_conv(CausalConvArgs args) {
    const int run_start = args.spans.first_row(blockIdx.x), skipped = blockIdx.z * SEGMENT_ROWS;
    const Row row = args.rows[run_start];
    // Times count from the start of the span.
    const int first = run_start + skipped, time = row.position - row.span_position + skipped;
    if (time % SEGMENT_ROWS != 0 || time >= row.span_rows) return await_previous_kernel();

    const int channels = args.x.width;
    const int own_channel = blockIdx.y * blockDim.x + threadIdx.x;
    // The threads past the last channel come along as far as the wait, which a warp must reach as one.
    const int channel = min(own_channel, channels - 1);
    float* state = args.states + (u64)row.slot * HISTORY * channels + channel;
    Filter filter;
    filter.bias = args.bias ? args.bias[channel] : 0.0f;
#pragma unroll
    for (int i = 0; i < TAPS; i++) {
        filter.weights[i] = args.taps[channel * TAPS + i];
    }
#pragma unroll
    for (int i = 0; i < HISTORY; i++) {
        filter.history[i] = time == 0 && row.position > 0 ? state[i * channels] : 0.0f;
    }
    const SpanSlots slots(args.rows, first - time, row);
    await_previous_kernel();
    if (own_channel >= channels) return;

    const auto load_history_before = [&](int next_row) {
#pragma unroll
        for (int i = 0; i < HISTORY; i++) {
            filter.history[i] = input_at(args, next_row - HISTORY + i, channel);
        }
    };
    const int span_end = first - time + row.span_rows, end = min(first + SEGMENT_ROWS, span_end);
    if (time > 0) load_history_before(first);
#pragma unroll 1
    for (int batch = first; batch < end; batch += BATCH_ROWS) {
        convolve_batch(args, filter, batch, end, channel, slots, state);
    }

    if (time > 0 || slots.has_drafts) return;
    if (end < span_end) load_history_before(span_end);
    filter.store_history(state, channels);
}
