// A router whose table gives each token's experts, so that the logits only decide their shares. A warp takes
// a row.
//
// Defines: X, the logits' type.
#include "step.cuh"

HOST_STRUCT(RouteByTokenArgs);

KERNEL(WARP_SIZE) route_by_token(RouteByTokenArgs args) {
    await_previous_kernel();
    const int row = blockIdx.x, top_k = args.ids.width;
    const float* experts = args.table + (u64)token_of(args.rows[row], args.chosen) * top_k;
    const auto score = [&](int slot) { return sqrtf(softplus(widen(args.logits[row][int(experts[slot])]))); };

    float total = 0;
    for (int slot = lane_id(); slot < top_k; slot += WARP_SIZE) {
        total += score(slot);
    }
    total = warp_reduce_sum(total) + args.epsilon;
    for (int slot = lane_id(); slot < top_k; slot += WARP_SIZE) {
        args.ids[row][slot] = u32(experts[slot]);
        args.shares[row][slot] = score(slot) / total * args.scale;
    }
}
