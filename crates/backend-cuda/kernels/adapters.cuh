// The adapters in a matmul's epilogue. shrink.cu first multiplies each row's input by its adapter's down
// factor. The matmul then expands that shrunk input with the up factor, and adds the result to its sums.
//
// Both factors are plain rows of bf16, in the order that `AdapterFactors` has a diagram of.
//
// Defines: those of matmul.cuh; ADAPTED, without which the rest mean nothing; ADAPTER_RANK, a multiple of 16;
// ADAPTER_PARTS, of a merged matrix; PART_STARTS, the first row of each.
#ifndef ADAPTERS_CUH
#define ADAPTERS_CUH
#include "matmul.cuh"
#include "ptx.cuh"

constexpr u32 NO_ADAPTER = HOST_NO_ADAPTER;
constexpr int SHRUNK_WIDTH = ADAPTER_PARTS * ADAPTER_RANK;

DEVICE int adapter_part(int feature) {
    if (GATE != UNGATED) return feature % TILE_ROWS / (TILE_ROWS / ADAPTER_PARTS);
    constexpr int STARTS[] = {PART_STARTS};
    int part = 0;
#pragma unroll
    for (int later = 1; later < ADAPTER_PARTS; later++) {
        part += feature >= STARTS[later];
    }
    return part;
}

struct Adapters {
    HOST_FIELDS(Adapters);

    // What a feature's row of the up factor is multiplied by.
    DEVICE bf16* shrunk_input(int row, int feature) const {
        return shrunk + row * SHRUNK_WIDTH + adapter_part(feature) * ADAPTER_RANK;
    }

    // A feature past the last gets the last one's row.
    DEVICE const bf16* up_row(u32 adapter, int feature, int features) const {
        return up + ((u64)adapter * features + min(feature, features - 1)) * ADAPTER_RANK;
    }

    // A GEMM that runs beside shrink.cu can't wait for the kernel before that. So shrink.cu clears this word
    // before it lets the GEMM start, and sets it once that kernel has ended. It lies in the first up factor,
    // which stands for no adapter and is never used.
    DEVICE volatile u32& inputs_exist() const {
        return *(volatile u32*)up;
    }

    // Starts bringing the up factor's rows for N neighbouring features into the L2 cache.
    template <int N>
    DEVICE void prefetch_up(u32 adapter, int feature, int features) const {
        if (adapter == NO_ADAPTER || feature >= features) return;
        prefetch_bytes(up_row(adapter, feature, features),
                       min(N, features - feature) * ADAPTER_RANK * sizeof(bf16));
    }

    // These two serve the kernels for few rows, in which a thread expands for its own N sums.
    template <int N>
    DEVICE void prefetch(const Epilogue& epilogue, Place place) const {
        if (ADAPTED && place.exists) prefetch_up<N>(ids[place.row], place.feature, epilogue.features);
    }

    template <int N>
    DEVICE void expand(const Epilogue& epilogue, Place place, float (&sums)[N]) const {
        constexpr int VECTOR_RANKS = 8;
        typedef Pack<bf16, VECTOR_RANKS> Vector;
        const u32 adapter = ADAPTED && place.exists ? ids[place.row] : NO_ADAPTER;
        if (adapter == NO_ADAPTER) return;
        float changes[N] = {};
#pragma unroll 2
        for (int first = 0; first < ADAPTER_RANK; first += VECTOR_RANKS) {
            const Vector inputs = *(const Vector*)(shrunk_input(place.row, place.feature) + first);
#pragma unroll
            for (int i = 0; i < N; i++) {
                const Vector ups =
                    *(const Vector*)(up_row(adapter, place.feature + i, epilogue.features) + first);
#pragma unroll
                for (int rank = 0; rank < VECTOR_RANKS; rank++) {
                    changes[i] = fmaf(widen(ups.at[rank]), widen(inputs.at[rank]), changes[i]);
                }
            }
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
            sums[i] += changes[i];
        }
    }
};
#endif
