// Sorts the items of a grouped GEMM by matrix, and divides them into token tiles. It does the job of vLLM's
// `moe_align_block_size`, with a counting sort in one block. The tiles that are left over are empty.
//
// The order within a matrix varies from run to run, which changes no result.
//
// Defines: those of token_tiles.cuh.
#include "token_tiles.cuh"

HOST_STRUCT(SortItemsArgs);

// Lists the tiles of one matrix, and returns the sorted position of its first item.
DEVICE int list_tiles(const SortItemsArgs& args, const u32* counts, int matrix) {
    int first_position = 0;
    int tile = 0;
#pragma unroll 8
    for (int earlier = 0; earlier < matrix; earlier++) {
        first_position += counts[earlier];
        tile += ceil_div(counts[earlier], args.tile_tokens);
    }
    for (int done = 0; done < counts[matrix]; done += args.tile_tokens) {
        args.tiles.list[tile++] = {matrix, first_position + done,
                                   min(args.tile_tokens, (int)counts[matrix] - done)};
    }
    return first_position;
}

KERNEL(1024) sort_items(const SortItemsArgs args) {
    DYNAMIC_SHARED(shared);
    // The compiler reads the counts four at a time, and its last read must not reach what others are writing.
    constexpr int COUNTS_PER_LOAD = 4;
    u32* counts = (u32*)shared;
    u32* next_positions = counts + ceil_div(args.matrices, COUNTS_PER_LOAD) * COUNTS_PER_LOAD;

    for (int matrix = threadIdx.x; matrix < args.matrices; matrix += blockDim.x) {
        counts[matrix] = 0;
    }
    __syncthreads();
    await_previous_kernel();

    for (int item = threadIdx.x; item < args.tiles.items; item += blockDim.x) {
        atomicAdd(&counts[args.slots.matrix(item)], 1);
    }
    for (int tile = threadIdx.x; tile < args.max_tiles; tile += blockDim.x) {
        args.tiles.list[tile] = {};
    }
    __syncthreads();

    for (int matrix = threadIdx.x; matrix < args.matrices; matrix += blockDim.x) {
        next_positions[matrix] = list_tiles(args, counts, matrix);
    }
    __syncthreads();

    for (int item = threadIdx.x; item < args.tiles.items; item += blockDim.x) {
        const u32 position = atomicAdd(&next_positions[args.slots.matrix(item)], 1);
        args.tiles.order[position] = item;
    }
}
