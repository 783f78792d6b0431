// Rotary position embedding (RoPE), with the RMS norm of each head that some families apply first.
//
// ROPE_PAIRS pairs of a head's elements are rotated, from element ROPE_START on. With pairs a, b and c:
//
//     in halves (GPT-NeoX)        | not rotated | a0 b0 c0 a1 b1 c1 | not rotated |
//     ROPE_INTERLEAVED (GPT-J)    | not rotated | a0 a1 b0 b1 c0 c1 | not rotated |
//
// RoFormer: https://arxiv.org/abs/2104.09864
//
// Defines: KEY_DIM, the head size; ROPE_START, ROPE_PAIRS and ROPE_INTERLEAVED; ROPE_HAS_AXES, if some
// pairs follow a picture's rows or columns; SCALE_QUERIES, if queries grow with their position; VALUE_NORM,
// if each head of the values is normalised too.
#ifndef ROPE_CUH
#define ROPE_CUH
#include "step.cuh"

struct Rotation {
    float cos, sin;
};

struct Rope {
    HOST_FIELDS(Rope);

    enum Axis { SEQUENCE, GRID_ROW, GRID_COLUMN };

    // What a pair adds to a row's position.
    DEVICE int along_axis(const Row& row, int pair) const {
        if (!ROPE_HAS_AXES) return 0;
        const int axis = int(frequencies[2 * ROPE_PAIRS + pair]);
        if (axis == SEQUENCE) return 0;
        return axis == GRID_ROW ? row.grid >> GRID_COLUMN_BITS : row.grid % (1u << GRID_COLUMN_BITS);
    }

    // The rotation of one pair at a row's position.
    DEVICE Rotation rotation(const Row& row, int pair) const {
        const int position = max(row.rope_position + along_axis(row, pair) + shift, 0);
        const float angle = position * frequencies[row.is_long * ROPE_PAIRS + pair];
        Rotation unit;
        sincosf(angle, &unit.sin, &unit.cos);
        return {unit.cos * magnitude, unit.sin * magnitude};
    }
};

// One head, spread over a warp: a lane holds every 32nd element. It also loads the other element of each
// one's pair, so the lanes exchange nothing to rotate.
struct Head {
    static constexpr int EACH = (KEY_DIM + WARP_SIZE - 1) / WARP_SIZE;

    float own[EACH], partner[EACH];

    // Where this lane's element `i` lies in the head.
    DEVICE static int element(int i) {
        return i * WARP_SIZE + lane_id();
    }

    DEVICE static bool is_rotated(int e) {
        return e >= ROPE_START && e < ROPE_START + 2 * ROPE_PAIRS;
    }

    // Whether an element is the second of its pair.
    DEVICE static bool is_second(int e) {
        return ROPE_INTERLEAVED ? (e - ROPE_START) % 2 : e - ROPE_START >= ROPE_PAIRS;
    }

    DEVICE static int pair_of(int e) {
        return ROPE_INTERLEAVED ? (e - ROPE_START) / 2 : e - ROPE_START - is_second(e) * ROPE_PAIRS;
    }

    // An element that is not rotated is its own partner.
    DEVICE static int partner_of(int e) {
        if (!is_rotated(e)) return e;
        const int distance = ROPE_INTERLEAVED ? 1 : ROPE_PAIRS;
        return is_second(e) ? e - distance : e + distance;
    }

    // Takes a pointer, or anything else that can be indexed.
    template <class Elements>
    DEVICE void load(Elements head) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int e = element(i);
            own[i] = e < KEY_DIM ? widen(head[e]) : 0.0f;
            partner[i] = e < KEY_DIM ? widen(head[partner_of(e)]) : 0.0f;
        }
    }

    DEVICE void normalise(Norm norm) {
        if (!norm.gain) return;
        Head gain;
        gain.load(norm.gain);
        float squares = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            squares = fmaf(own[i], own[i], squares);
        }
        const float factor = inverse_rms(warp_reduce_sum(squares), KEY_DIM, norm.eps);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            own[i] = own[i] * factor * gain.own[i];
            partner[i] = partner[i] * factor * gain.partner[i];
        }
    }

    DEVICE void scale(float factor) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            own[i] *= factor;
            partner[i] *= factor;
        }
    }

    // Takes the rotation of each pair.
    DEVICE void rotate(const Rotation* rotations) {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int e = element(i);
            if (!is_rotated(e)) continue;
            const Rotation by = rotations[pair_of(e)];
            own[i] = fmaf(own[i], by.cos, (is_second(e) ? partner[i] : -partner[i]) * by.sin);
        }
    }

    // Brings the elements at `first..end` into the range of int8, and gives their scale. They are first
    // rounded to the type of activations, as they would be if RoPE were a kernel of its own.
    template <class Stored>
    DEVICE float fit_int8(int first, int end) {
        const auto within = [&](int i) { return element(i) >= first && element(i) < end; };
        float peak = 0;
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            peak = fmaxf(peak, within(i) ? fabsf(rounded<Stored>(own[i])) : 0.0f);
        }
        const float scale = int8_scale(peak);
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            own[i] = within(i) ? rounded<Stored>(own[i]) / scale : own[i];
        }
        return scale;
    }

    template <class T>
    DEVICE void store(T* head) const {
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            if (element(i) < KEY_DIM) assign(head[element(i)], own[i]);
        }
    }
};

#endif
