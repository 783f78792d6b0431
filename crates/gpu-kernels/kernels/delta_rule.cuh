// What the kernels of the gated delta rule share: https://arxiv.org/abs/2412.06464
//
// A head's state S has a row of KEY_DIM elements for each of the VALUE_DIM channels of a value. For each
// token, with k scaled to a length of one and q to a length of 1 / sqrt(KEY_DIM):
//
//     delta = beta * (v - decay * S k)
//     S     = decay * S + delta k^T
//     y     = S q
//
// Defines: Q, K, V, A, B and Y, the types; KEY_DIM and VALUE_DIM; GROUP_HEADS, the heads that share a query
// and a key.
#ifndef DELTA_RULE_CUH
#define DELTA_RULE_CUH
#include "step.cuh"

HOST_STRUCT(DeltaRuleArgs);

// The weights of one head, and where its inputs and its state lie.
struct DeltaHead {
    float log_decay_rate, dt_bias;
    // Its first element in a row of `q` or `k`.
    int key_start;
    float* state;

    DEVICE DeltaHead(const DeltaRuleArgs& args, int head, int slot)
        : log_decay_rate(-expf(args.a_log[head])),
          dt_bias(args.dt_bias[head]),
          key_start(head / GROUP_HEADS * KEY_DIM),
          state(args.states + ((u64)slot * args.v.width + head * VALUE_DIM) * KEY_DIM) {}

    DEVICE float log_decay(float a) const {
        return log_decay_rate * softplus(a + dt_bias);
    }
};

// What a key is multiplied by, given the sum of its squares.
DEVICE float key_factor(float squares) {
    constexpr float EPSILON = 1e-6f;
    return 1.0f / sqrtf(squares + EPSILON);
}

// The same for a query.
DEVICE float query_factor(float squares) {
    return key_factor(squares) / sqrtf(KEY_DIM);
}
#endif
