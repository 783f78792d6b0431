// Which items a block of a product takes. The grid's z picks a run of items that meet the same matrix, and its y
// steps through that run.
//
// Defines: those of matmul.cuh; LISTED, when z is an expert whose items have been listed, rather than a slot.
#pragma once
#include "matmul.cuh"

struct Work {
  u32* lists;  // for each expert, a count and then room for an item of every row
  int rows, unused;

  DEVICE u32* list(int expert) const { return lists + expert * (rows + 1); }
  DEVICE int count() const { return LISTED ? list(blockIdx.z)[0] : rows; }
  DEVICE int item(const Slots& slots, int place) const {
    return LISTED ? list(blockIdx.z)[1 + place] : place * slots.count + blockIdx.z;
  }
  DEVICE int matrix(const Slots& slots, int place) const {
    return LISTED ? blockIdx.z : slots.matrix(item(slots, place));
  }
};
