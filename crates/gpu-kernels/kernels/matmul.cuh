// What every matmul kernel shares: which matrix each input is multiplied by, and the epilogue.
//
// Defines: those of weights.cuh; STACK; SLOTS, the slots in a row; Y and R, the types of the result and the
// residual; the epilogue's stages RESCALE, BIAS, SELF_GATE, GATE, RESIDUAL and NEXT_GAIN; ALIGNED, when a
// matrix is whole tiles high and the residual is aligned.
#ifndef MATMUL_CUH
#define MATMUL_CUH
#include "gate.cuh"
#include "weights.cuh"

enum Stack { ONE_MATRIX, PER_HEAD, PER_EXPERT };

// With a stack of matrices a row has several slots, one for each head or chosen expert. Each pair of a row
// and a slot is an item. With one matrix, an item is a row.
struct Slots {
    HOST_FIELDS(Slots);

    DEVICE int row(int item) const {
        return item / SLOTS;
    }
    DEVICE int slot(int item) const {
        return item % SLOTS;
    }
    DEVICE int matrix(int item) const {
        return STACK == PER_EXPERT ? ids[row(item)][slot(item)] : slot(item);
    }

    template <class T>
    DEVICE const T* input(Rows<T> x, int item) const {
        return x[row(item)] + slot(item) * x_step;
    }
};

// Where some neighbouring sums belong.
struct Place {
    int row, slot, matrix;
    // The matrix row of the first sum.
    int feature;
    // False in a thread that has no sums, and takes part only for its neighbours' shuffles.
    bool exists;
};

// The stages that follow a sum, in the order RESCALE, BIAS, SELF_GATE or GATE, RESIDUAL, NEXT_GAIN.
//
// An RMS norm between two matmuls needs no kernel, because its factor is the same for a whole row and so can
// be applied after the second matmul. NEXT_GAIN makes the first one also store its result times the norm's
// gain, and each tile's sum of squares. The second multiplies the former, and RESCALE gets the factor from
// the latter.
//
// FlashNorm defers the factor in the same way: https://arxiv.org/abs/2407.09577
struct Epilogue {
    HOST_FIELDS(Epilogue);

    // What RESCALE multiplies a row by. A whole warp calls this, with LANES neighbours for each row.
    template <int LANES = WARP_SIZE>
    DEVICE float rescale(int row) const {
        // The loads of this many squares overlap, which for most models is all of them.
        constexpr int BATCH = 256;
        const float* own_squares = squares[row] + lane_id() % LANES;
        float sum = 0;
        for (int left = squares.width - lane_id() % LANES; left > 0; left -= BATCH, own_squares += BATCH) {
#pragma unroll
            for (int i = 0; i < BATCH; i += LANES) {
                sum += i < left ? own_squares[i] : 0.0f;
            }
        }
        return inverse_rms(warp_reduce_sum<LANES>(sum), squares.width * TILE_ROWS, eps);
    }
};

// Takes N neighbouring sums through the epilogue. `load` is apart from `store`, so that a kernel can start
// its loads before it has the sums.
//
// The 16 / N lanes that hold a tile's sums are neighbours, and call together. In a gated matrix, the upper
// half of each tile is gates and the lower half is what they multiply. With N = 4:
//
//     feature   0  1  2  3    4  5  6  7    8  9 10 11   12 13 14 15
//     lane    |      0     |      1      |      2      |      3      |
//             |  gates, and the results  |            up             |
template <int N>
struct OutputFragment {
    Place place;
    float bias[N], residual[N], gain[N];

    DEVICE void load(const Epilogue& epilogue, Place at) {
        place = at;
        place.exists &= at.feature < epilogue.features;
        const int count = epilogue.features - at.feature;
        if (BIAS) read(epilogue.bias + at.matrix * epilogue.features + at.feature, count, bias);
        if (RESIDUAL) {
            const int results = GATE == UNGATED ? count : holds_gates() * N;
            read(epilogue.residual[at.row] + column(), results, residual);
        }
        if (NEXT_GAIN) read(epilogue.next_gain + at.feature, count, gain);
    }

    DEVICE void store(const Epilogue& epilogue, float (&sums)[N], float rescale) const {
        rescale_and_add_bias(sums, rescale);
        float ups[N] = {};
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (GATE != UNGATED) ups[i] = shuffle_xor(sums[i], GATES_IN_TILE / N);
        }
        finish(epilogue, sums, ups);
    }

    // The two halves of `store`, for a thread that holds both some gates and the `ups` that they multiply.
    DEVICE void rescale_and_add_bias(float (&sums)[N], float rescale) const {
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (RESCALE) sums[i] *= rescale;
            if (BIAS) sums[i] += bias[i];
        }
    }

    DEVICE void finish(const Epilogue& epilogue, float (&sums)[N], const float (&ups)[N]) const {
        float gained[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (SELF_GATE != UNGATED)
                sums[i] = gated<SELF_GATE>(sums[i], sums[i], epilogue.alpha, epilogue.limit);
            if (GATE != UNGATED) sums[i] = gated<GATE>(sums[i], ups[i], epilogue.alpha, epilogue.limit);
            if (RESIDUAL) sums[i] = fmaf(epilogue.factor, sums[i], residual[i]);
            if (NEXT_GAIN) gained[i] = sums[i] * gain[i];
        }
        const float squares = NEXT_GAIN ? sum_tile_squares(sums) : 0.0f;
        if (!has_results()) return;

        write(results_at(epilogue), width(epilogue) - column(), sums);
        if (!NEXT_GAIN) return;
        write(gained_at(epilogue), N, gained);
        if (place.feature % TILE_ROWS == 0) {
            epilogue.next_squares[place.row][place.feature / TILE_ROWS] = squares;
        }
    }

    // Calls `visit(address, values)` with what `store` left for the next op to read, given the sums as it
    // left them. That is the results, or with NEXT_GAIN those times the gain, and it must be aligned bf16.
    template <class Visit>
    DEVICE void visit_next_input(const Epilogue& epilogue, const float (&results)[N], Visit visit) const {
        Pack<bf16, N> values;
#pragma unroll
        for (int i = 0; i < N; i++) {
            assign(values.at[i], NEXT_GAIN ? results[i] * gain[i] : results[i]);
        }
        if (has_results()) visit(NEXT_GAIN ? (void*)gained_at(epilogue) : results_at(epilogue), values);
    }

private:
    static constexpr int GATES_IN_TILE = TILE_ROWS / 2;

    // Adds neighbours in pairs, then those sums in pairs, and so on. That order is the same for every N, so a
    // row's result doesn't depend on which kernel it is given to.
    DEVICE static float sum_tile_squares(const float (&results)[N]) {
        float sums[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            sums[i] = results[i] * results[i];
        }
#pragma unroll
        for (int count = N / 2; count > 0; count /= 2) {
#pragma unroll
            for (int i = 0; i < count; i++) {
                sums[i] = sums[2 * i] + sums[2 * i + 1];
            }
        }
#pragma unroll
        for (int lanes = 1; lanes < TILE_ROWS / N; lanes *= 2) {
            sums[0] += shuffle_xor(sums[0], lanes);
        }
        return sums[0];
    }

    DEVICE bool holds_gates() const {
        return place.feature % TILE_ROWS < GATES_IN_TILE;
    }

    // Where the first sum goes in the result.
    DEVICE int column() const {
        if (GATE == UNGATED) return place.feature;
        return place.feature / TILE_ROWS * GATES_IN_TILE + place.feature % GATES_IN_TILE;
    }

    DEVICE bool has_results() const {
        return place.exists && (GATE == UNGATED || holds_gates());
    }

    // The results of one item.
    DEVICE static int width(const Epilogue& epilogue) {
        return GATE == UNGATED ? epilogue.features : epilogue.features / 2;
    }

    DEVICE Y* results_at(const Epilogue& epilogue) const {
        return epilogue.y[place.row] + place.slot * width(epilogue) + column();
    }

    DEVICE bf16* gained_at(const Epilogue& epilogue) const {
        return epilogue.gained[place.row] + place.feature;
    }

    // Reads the first `count` of N elements, and takes the rest as zero. If ALIGNED, that is all or none.
    template <class T>
    DEVICE void read(const T* from, int count, float (&to)[N]) const {
        Pack<T, N> pack = {};
        if (ALIGNED && place.exists && count > 0) pack = *(const Pack<T, N>*)from;
#pragma unroll
        for (int i = 0; i < N; i++) {
            to[i] = !ALIGNED && place.exists && i < count ? widen(from[i]) : widen(pack.at[i]);
        }
    }

    // Writes the first `count` of N elements. If ALIGNED, that is all of them.
    template <class T>
    DEVICE static void write(T* to, int count, const float (&from)[N]) {
        Pack<T, N> pack;
#pragma unroll
        for (int i = 0; i < N; i++) {
            assign(pack.at[i], from[i]);
            if (!ALIGNED && i < count) to[i] = pack.at[i];
        }
        if (ALIGNED) *(Pack<T, N>*)to = pack;
    }
};

#endif
