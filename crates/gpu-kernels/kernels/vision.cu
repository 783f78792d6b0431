// The ops with which a vision tower starts and ends, and the one that brings its features to the text.
//
// Defines: those of fill.cuh; X, the type of the input; FEATURE, that of the feature store; IS_MEAN and
// IS_INTERLEAVED, for how rows are merged.
#include "fill.cuh"

HOST_STRUCT(UnpackPixelsArgs);
HOST_STRUCT(MergeRowsArgs);
HOST_STRUCT(StoreFeaturesArgs);
HOST_STRUCT(SpliceFeaturesArgs);

constexpr int CHANNELS = 3;

KERNEL(THREADS) unpack_pixels(UnpackPixelsArgs args) {
    fill(args.y, [&](int row, int col) {
        const float byte = ((const u8*)args.words[row])[col];
        return (byte - args.mean[col % CHANNELS]) / args.deviation[col % CHANNELS];
    });
}

KERNEL(THREADS) merge_rows(MergeRowsArgs args) {
    fill(args.y, [&](int row, int col) {
        const int first = row * args.group;
        if (IS_INTERLEAVED) return widen(args.x[first + col % args.group][col / args.group]);
        if (!IS_MEAN) return widen(args.x[first + col / args.x.width][col % args.x.width]);
        float sum = 0;
        for (int member = 0; member < args.group; member++) {
            sum += widen(args.x[first + member][col]);
        }
        return sum / args.group;
    });
}

// A block takes a row.
KERNEL(THREADS) store_features(StoreFeaturesArgs args) {
    await_previous_kernel();
    const u32 stored = args.rows[blockIdx.x * args.group].feature_row;
    if (stored == NO_FEATURES) return;
    for (int col = threadIdx.x; col < args.x.width; col += THREADS) {
        assign(args.store[stored][col], widen(args.x[blockIdx.x][col]));
    }
}

KERNEL(THREADS) splice_features(SpliceFeaturesArgs args) {
    const u32 stored = args.rows[blockIdx.x].feature_row;
    fill(args.y, [&](int row, int col) {
        const float x = widen(args.x[row][col]);
        if (stored == NO_FEATURES) return x;
        const float feature = widen(args.store[stored][col]);
        return args.adds ? x + feature : feature;
    });
}
