// How the inputs of a GEMM are divided among its blocks.
//
// An item is a pair of a row and a slot, such as a token and one of its experts. With a stack of matrices the
// items are first sorted by matrix, so that the matmul becomes a grouped GEMM. Here tiles hold up to 4 items:
//
//   matrix   0  0  0  0  0  0 | 2  2  2 | 3
//   order    1  4  5  7  8  9 | 0  3  6 | 2     the item at each sorted position
//   tiles   [----------][----] [-------] [-]
//
// Defines: those of matmul.cuh.
#ifndef TOKEN_TILES_CUH
#define TOKEN_TILES_CUH
#include "matmul.cuh"

// Neighbouring sorted positions whose items meet the same matrix.
struct alignas(16) TokenTile {
    HOST_FIELDS(TokenTile);
};

// A single matrix needs no sorting, and uses neither list.
struct TokenTiles {
    HOST_FIELDS(TokenTiles);

    DEVICE TokenTile at(int index, int tile_tokens) const {
        if (STACK != ONE_MATRIX) return list[index];
        return {0, index * tile_tokens, min(tile_tokens, items - index * tile_tokens)};
    }

    DEVICE int item_at(int sorted_position) const {
        return STACK == ONE_MATRIX ? sorted_position : order[sorted_position];
    }
};
#endif
