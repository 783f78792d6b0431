// Manifold-constrained hyper-connections between STREAMS residual streams: https://arxiv.org/abs/2512.24880
//
// Defines: X, the type of the logits or of the streams; R, that of a block's result; STREAMS; THREADS.
#include "common.cuh"

HOST_STRUCT(StreamWeightsArgs);
HOST_STRUCT(MixStreamsArgs);

typedef float Matrix[STREAMS * STREAMS];

// Divides each row, or each column, by its sum plus `eps`.
template <bool BY_ROW>
DEVICE void normalise(Matrix& matrix, float eps) {
#pragma unroll
    for (int line = 0; line < STREAMS; line++) {
        const auto at = [&](int i) -> float& {
            return matrix[BY_ROW ? line * STREAMS + i : i * STREAMS + line];
        };
        float sum = 0;
#pragma unroll
        for (int i = 0; i < STREAMS; i++) {
            sum += at(i);
        }
#pragma unroll
        for (int i = 0; i < STREAMS; i++) {
            at(i) /= sum + eps;
        }
    }
}

DEVICE void softmax_rows(Matrix& matrix) {
#pragma unroll
    for (int first = 0; first < STREAMS * STREAMS; first += STREAMS) {
        float greatest = NO_SCORE;
#pragma unroll
        for (int i = first; i < first + STREAMS; i++) {
            greatest = fmaxf(greatest, matrix[i]);
        }
#pragma unroll
        for (int i = first; i < first + STREAMS; i++) {
            matrix[i] = expf(matrix[i] - greatest);
        }
    }
    normalise<true>(matrix, 0);
}

// A thread takes a row.
KERNEL(THREADS) stream_weights(StreamWeightsArgs args) {
    await_previous_kernel();
    const int row = blockIdx.x * THREADS + threadIdx.x;
    if (row >= args.rows) return;
    const auto logit = [&](int part, int i) {
        return fmaf(widen(args.logits[row][part * STREAMS + i]), args.scales[part],
                    args.bias[part * STREAMS + i]);
    };

    float* weights = args.weights[row];
    for (int i = 0; i < STREAMS; i++) {
        weights[i] = sigmoid(logit(0, i)) + args.eps;
    }
    if (args.weights.width == STREAMS) return;
    for (int i = 0; i < STREAMS; i++) {
        weights[STREAMS + i] = 2 * sigmoid(logit(1, i));
    }

    Matrix matrix;
#pragma unroll
    for (int i = 0; i < STREAMS * STREAMS; i++) {
        matrix[i] = logit(2, i);
    }
    softmax_rows(matrix);
#pragma unroll
    for (int i = 0; i < STREAMS * STREAMS; i++) {
        matrix[i] += args.eps;
    }
    for (int iteration = 0; iteration < args.iterations; iteration++) {
        if (iteration > 0) normalise<true>(matrix, args.eps);
        normalise<false>(matrix, args.eps);
    }
#pragma unroll
    for (int i = 0; i < STREAMS * STREAMS; i++) {
        weights[2 * STREAMS + i] = matrix[i];
    }
}

// A thread takes one column of all the streams. The grid is rows, and runs of columns.
KERNEL(THREADS) mix_streams(MixStreamsArgs args) {
    await_previous_kernel();
    const int row = blockIdx.x, col = blockIdx.y * THREADS + threadIdx.x, width = args.result.width;
    if (col >= width) return;
    const float* weights = args.weights[row];
#pragma unroll
    for (int to = 0; to < STREAMS; to++) {
        float sum = weights[to] * widen(args.result[row][col]);
#pragma unroll
        for (int from = 0; from < STREAMS; from++) {
            sum = fmaf(weights[(1 + from) * STREAMS + to], widen(args.streams[row][from * width + col]), sum);
        }
        args.y[row][to * width + col] = sum;
    }
}
