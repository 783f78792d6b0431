// Layer normalization: https://arxiv.org/abs/1607.06450. A warp takes a row, and holds it in registers, with
// each lane taking PACK neighbouring elements at a time.
//
// Defines: X and Y, the types; WIDTH; PACK; WARPS.
#include "common.cuh"

HOST_STRUCT(LayerNormArgs);

constexpr int LANE_PACKS = ceil_div(WIDTH, PACK* WARP_SIZE);

// Calls `visit(index, col)` for each of this lane's packs.
template <class Visit>
DEVICE void each_pack(Visit visit) {
#pragma unroll
    for (int index = 0; index < LANE_PACKS; index++) {
        const int col = (index * WARP_SIZE + lane_id()) * PACK;
        if (col < WIDTH) visit(index, col);
    }
}

KERNEL(WARPS* WARP_SIZE) layer_norm(LayerNormArgs args) {
    await_previous_kernel();
    const int row = blockIdx.x * WARPS + warp_id();
    // A warp with no row of its own still shuffles, since it may share its wave with another.
    const X* x = args.x[min(row, args.rows - 1)];

    Pack<X, PACK> own[LANE_PACKS] = {};
    each_pack([&](int index, int col) { own[index] = *(const Pack<X, PACK>*)(x + col); });
    const auto sum_over_row = [&](auto term) {
        float sum = 0;
        each_pack([&](int index, int) {
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                sum += term(widen(own[index].at[i]));
            }
        });
        return warp_reduce_sum(sum);
    };
    const float mean = sum_over_row([](float element) { return element; }) / WIDTH;
    const float squares = sum_over_row([&](float element) { return (element - mean) * (element - mean); });
    const float factor = inverse_rms(squares, WIDTH, args.eps);
    if (row >= args.rows) return;

    each_pack([&](int index, int col) {
        const auto gain = *(const Pack<float, PACK>*)(args.gain + col);
        const auto bias = *(const Pack<float, PACK>*)(args.bias + col);
        Pack<float, PACK> exact;
        Pack<Y, PACK> y;
#pragma unroll
        for (int i = 0; i < PACK; i++) {
            exact.at[i] = fmaf((widen(own[index].at[i]) - mean) * factor, gain.at[i], bias.at[i]);
            assign(y.at[i], exact.at[i]);
        }
        *(Pack<Y, PACK>*)(args.y[row] + col) = y;
        if (args.exact_y.data) *(Pack<float, PACK>*)(args.exact_y[row] + col) = exact;
    });
}
