// Groups a step's items by expert, so that an expert's weights are read once for all its items.
//
// Every block of the megakernel does this for itself, which is quicker than a phase that does it once. The
// blocks must agree on the groups, so each expert's items stay in the order of their rows. Here a group holds
// up to 4 items:
//
//   expert   0  0  0  0  0  0 | 2  2  2 | 3
//   order    1  4  5  7  8  9 | 0  3  6 | 2     the item at each sorted position
//   groups  [----------][----] [-------] [-]
//
// Defines: those of matmul.cuh; MATRICES, the size of the stack; ONE_ROW, if the step has only one.
#ifndef EXPERT_GROUPS_CUH
#define EXPERT_GROUPS_CUH
#include "matmul.cuh"
#include "mma.cuh"

// Neighbouring sorted positions whose items meet the same matrix.
struct alignas(8) ItemGroup {
    u16 matrix, first, count;
};

// A view of the table in shared memory, which holds these arrays in this order.
struct ExpertGroups {
    static constexpr int SET_WORD_BITS = 32;

    const Slots& slots;
    int items, set_words;
    int* group_count;
    ItemGroup* groups;
    // For each expert, the set of the rows that chose it. A row chooses an expert at most once.
    u32* row_sets;
    // For each expert, the sorted position of its first item.
    u16* starts;
    u16* order;

    DEVICE ExpertGroups(u8* table, int rows, const Slots& slots)
        : slots(slots),
          items((ONE_ROW ? 1 : rows) * SLOTS),
          set_words(ONE_ROW ? 1 : ceil_div(rows, SET_WORD_BITS)) {
        group_count = (int*)table;
        groups = (ItemGroup*)table + 1;
        row_sets = (u32*)(groups + min(items, items / MMA_N + MATRICES));
        starts = (u16*)(row_sets + MATRICES * set_words);
        order = starts + MATRICES;
    }

    // With one row, each item is a group of its own, so the table holds only their matrices.
    DEVICE int size() const {
        return ONE_ROW ? SLOTS : *group_count;
    }
    DEVICE ItemGroup group(u16 index) const {
        return ONE_ROW ? ItemGroup{groups[index].matrix, index, 1} : groups[index];
    }
    DEVICE int item_at(int position) const {
        return ONE_ROW ? position : order[position];
    }

    // Fills the table with groups of at most GROUP_ITEMS. All the consumer threads call this.
    template <int GROUP_ITEMS>
    DEVICE void sort() const {
        static_assert(GROUP_ITEMS >= MMA_N, "the table has no room for more groups");
        if (ONE_ROW) return list_one_row();
        fill_row_sets();
        list_groups<GROUP_ITEMS>();
        for_each_below(items, [&](int item) {
            const int expert = slots.matrix(item);
            order[starts[expert] + rows_before(expert, slots.row(item))] = item;
        });
    }

private:
    template <class Visit>
    DEVICE static void for_each_below(int count, Visit visit) {
#pragma unroll 1
        for (int i = threadIdx.x; i < count; i += CONSUMER_THREADS) {
            visit(i);
        }
    }

    DEVICE void list_one_row() const {
        for_each_below(items, [&](int item) { groups[item].matrix = slots.ids[0][item]; });
    }

    DEVICE void fill_row_sets() const {
        for_each_below(MATRICES * set_words, [&](int word) { row_sets[word] = 0; });
        sync_first_threads(CONSUMER_THREADS);
        for_each_below(items, [&](int item) {
            const u32 row = slots.row(item);
            atomicOr(&row_sets[slots.matrix(item) * set_words + row / SET_WORD_BITS],
                     1u << row % SET_WORD_BITS);
        });
        sync_first_threads(CONSUMER_THREADS);
    }

    // How many of the rows before `row` chose this expert.
    DEVICE int rows_before(int expert, int row) const {
        int count = 0;
#pragma unroll 1
        for (const u32* word = row_sets + expert * set_words; row > 0; word++, row -= SET_WORD_BITS) {
            count += __popc(*word << max(SET_WORD_BITS - row, 0));
        }
        return count;
    }

    // The sum of `own` over the consumer threads before this one.
    DEVICE static u32 exclusive_scan(u32 own) {
        __shared__ u32 warp_sums[CONSUMER_WARPS];
        u32 sum = own;
#pragma unroll
        for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
            const u32 earlier = __shfl_up_sync(ALL_LANES, sum, distance);
            if (lane_id() >= distance) sum += earlier;
        }
        if (lane_id() == WARP_SIZE - 1) warp_sums[warp_id()] = sum;
        sync_first_threads(CONSUMER_THREADS);
        return sum - own + __reduce_add_sync(ALL_LANES, lane_id() < warp_id() ? warp_sums[lane_id()] : 0);
    }

    // Each thread takes a run of experts, and finds their groups and first positions.
    template <int GROUP_ITEMS>
    DEVICE void list_groups() const {
        constexpr int THREAD_EXPERTS = ceil_div(MATRICES, CONSUMER_THREADS);
        // One scan counts both, with the groups above the items.
        constexpr u32 ONE_GROUP = 1 << 16;
        const int begin = threadIdx.x * THREAD_EXPERTS;
        const int end = min(begin + THREAD_EXPERTS, MATRICES);
        const auto items_of = [&](int expert) { return rows_before(expert, set_words * SET_WORD_BITS); };
        u32 own = 0;
        for (int expert = begin; expert < end; expert++) {
            const int count = items_of(expert);
            own += count + ceil_div(count, GROUP_ITEMS) * ONE_GROUP;
        }

        const u32 earlier = exclusive_scan(own);
        int position = earlier % ONE_GROUP, next_group = earlier / ONE_GROUP;
        for (int expert = begin; expert < end; expert++) {
            starts[expert] = position;
#pragma unroll 1
            for (int left = items_of(expert); left > 0; left -= GROUP_ITEMS) {
                const int count = min(left, GROUP_ITEMS);
                groups[next_group++] = {u16(expert), u16(position), u16(count)};
                position += count;
            }
        }
        if (threadIdx.x == CONSUMER_THREADS - 1) *group_count = next_group;
        sync_first_threads(CONSUMER_THREADS);
    }
};
#endif
