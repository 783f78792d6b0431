// What a compiled kernel and the runtime know of each other.
#pragma once

namespace stand_in {

struct Index { unsigned x, y, z; };

// How a matrix instruction spreads its operands and results over a wave.
enum Layout { GFX11, GFX12, MFMA };

struct Block;

// Each loaded module has one, and runs one block at a time.
struct Context {
  Index thread, block_index, block_size, grid_size;
  Block* block;
  void (*barrier)(Block*);
  int (*permute)(Block*, int lane, int value);
  void (*multiply)(Block*, Layout, const void* a, const void* b, float* sums);
  char *shared_start, *shared_end;
  unsigned char* dynamic_shared;
};

struct Entry {
  void (*call)(void* const* arguments);
  int most_threads;
  unsigned sizes[24];  // of the parameters, and then zeros
};

}  // namespace stand_in
