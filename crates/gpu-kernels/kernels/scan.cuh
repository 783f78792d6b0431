// What the kernels of Mamba-2's selective scan share: https://arxiv.org/abs/2405.21060
//
// A head's state S has a row of STATE_DIM elements for each of its HEAD_DIM channels. For each token:
//
//     S = decay * S + time_step * x b^T
//     y = (S c + skip * x) * silu(z)
//
// Defines: X, B, C, DT, Z and Y, the types; HEAD_DIM and STATE_DIM; GROUP_HEADS, the heads that share a `b`
// and a `c`.
#ifndef SCAN_CUH
#define SCAN_CUH
#include "step.cuh"

HOST_STRUCT(ScanArgs);

// The weights of one head, and where its inputs and its state lie.
struct ScanHead {
    // The logarithm of a token's decay is its time step times this.
    float log_decay_rate;
    float dt_bias, skip, min_step, max_step;
    // Its first element in a row of `b` or `c`.
    int group_start;
    float* state;

    DEVICE ScanHead(const ScanArgs& args, int head, int slot)
        : log_decay_rate(-expf(args.a_log[head])),
          dt_bias(args.dt_bias[head]),
          skip(args.skip[head]),
          min_step(args.min_step),
          max_step(args.max_step),
          group_start(head / GROUP_HEADS * STATE_DIM),
          state(args.states + ((u64)slot * args.x.width + head * HEAD_DIM) * STATE_DIM) {}

    DEVICE float time_step(float dt) const {
        return fminf(fmaxf(softplus(dt + dt_bias), min_step), max_step);
    }

    // A channel's result before the gate, given its element of S c.
    DEVICE float with_skip(float recalled, float x) const {
        return fmaf(skip, x, recalled);
    }
};

DEVICE float silu_gated(float y, float z) {
    return y * z * sigmoid(z);
}
#endif
