// Which items a block of a matmul takes. An item is one slot of one row; see matmul.cuh.
//
// The items are divided into batches. The grid's z picks a batch, and its y steps through that batch's items.
// Usually batch z is slot z of every row. With BY_EXPERT it is the items that were routed to expert z, which
// group_by_expert.hip has listed:
//
//                  1 word   `rows` words, since an expert has at most one item of each row
//                 +-------+------+------+------+-- - - --+
//     expert 0    | count | item | item | item |  unused |
//                 +-------+------+------+------+-- - - --+
//     expert 1    | count | item |         unused        |
//                 +-------+------+-------------- - - - --+
//
// Defines: those of matmul.cuh, and BY_EXPERT.
#pragma once
#include "matmul.cuh"

struct Work {
    HOST_FIELDS(Work);

    DEVICE u32& expert_count(int expert) const {
        return lists[expert * (1 + rows)];
    }

    DEVICE u32& expert_item(int expert, int index) const {
        return (&expert_count(expert))[1 + index];
    }

    // The items in this block's batch.
    DEVICE int count() const {
        return BY_EXPERT ? expert_count(blockIdx.z) : rows;
    }

    DEVICE int item(int index) const {
        return BY_EXPERT ? expert_item(blockIdx.z, index) : index * SLOTS + blockIdx.z;
    }

    // The matrix of the stack that an item of the batch is multiplied by.
    DEVICE int matrix(const Slots& slots, int index) const {
        return BY_EXPERT ? blockIdx.z : slots.matrix(item(index));
    }
};
