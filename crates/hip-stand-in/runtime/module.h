// What a compiled kernel and the runtime know of each other.
#pragma once

namespace stand_in {

struct Index {
    unsigned x, y, z;
};

// How a matrix instruction spreads its operands and results over a wave.
enum Layout { GFX11, GFX12, MFMA };

// The bf16 elements of each operand that one lane holds.
constexpr int operand_elements(Layout layout) {
    switch (layout) {
        case GFX11:
            return 16;
        case GFX12:
            return 8;
        default:
            return 4;
    }
}

// The f32 elements of the accumulator that one lane holds.
constexpr int accumulator_elements(Layout layout) {
    return layout == MFMA ? 4 : 8;
}

struct Block;

// Each loaded module has one, and runs one block at a time.
struct Context {
    // The module's `__shared__` variables. The module sets these, and the runtime sets the rest.
    char *shared_start, *shared_end;
    Index thread, block_index, block_size, grid_size;
    Block* block;
    void (*barrier)(Block*);
    int (*permute)(Block*, int lane, int value);
    void (*mma)(Block*, Layout, const void* a, const void* b, float* accumulator);
    unsigned char* dynamic_shared;
};

constexpr int MAX_PARAMETERS = 24;

// A kernel, as the runtime calls it.
struct Entry {
    void (*call)(void* const* arguments);
    int max_threads;
    // The size of each parameter, and then zeros.
    unsigned sizes[MAX_PARAMETERS];
};

} // namespace stand_in
