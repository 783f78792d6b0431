// How the items of a many-row product are dealt to blocks.
#pragma once
#include "matmul.cuh"

// Neighbouring inputs that meet the same matrix.
struct alignas(16) Job { int matrix, first, count, unused; };

// For a stack, the inputs have been sorted by matrix. A lone matrix needs neither list.
struct Jobs {
  Job* list;
  u32* order;  // the item at each sorted place
  int items, unused;

  DEVICE Job at(int index, int size) const {
    return STACK == ONE_MATRIX ? Job{0, index * size, min(size, items - index * size)} : list[index];
  }
  DEVICE int item(int place) const { return STACK == ONE_MATRIX ? place : order[place]; }
};
