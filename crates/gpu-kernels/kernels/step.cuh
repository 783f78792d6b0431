// The step table, in which the host describes a step, and the paged KV cache that it points into.
//
// The table is uploaded before the step's first kernel starts, so a kernel may read it at any time. Its
// layout is in gpu-runtime's step.rs.
#ifndef STEP_CUH
#define STEP_CUH
#include "common.cuh"

// The tokens in one block of the KV cache.
constexpr int BLOCK_TOKENS = HOST_BLOCK_TOKENS;
// In `Row::token`, this bit says that the other bits are a place in the list of chosen tokens.
constexpr u32 CHOSEN = HOST_CHOSEN;
constexpr u32 NO_TOKEN = HOST_NO_TOKEN;
// The `Row::feature_row` of a token of text.
constexpr u32 NO_FEATURES = HOST_NO_FEATURES;
// The bits of `Row::grid` that hold the column.
constexpr int GRID_COLUMN_BITS = HOST_GRID_COLUMN_BITS;

// One token of the step.
struct alignas(16) Row {
    HOST_FIELDS(Row);
};

// A row's token id. `chosen` holds the tokens that earlier steps chose, which may be NO_TOKEN.
DEVICE u32 token_of(const Row& row, const u32* chosen) {
    const u32 token = row.token & CHOSEN ? chosen[row.token & ~CHOSEN] : row.token;
    return token == NO_TOKEN ? 0 : token;
}

// The last position that a row sees. With LOOKS, that may lie after its own, as in some models' pictures.
template <bool LOOKS>
DEVICE int last_key_of(const Row& row) {
    return LOOKS ? row.last_key : row.position;
}

// Where a span leaves its recurrent state. Most leave it once, after their last row. One that checks draft
// tokens leaves it after every row, each draft token's in a slot of its own.
struct SpanSlots {
    const Row* rows;
    int first_slot, last_row;
    bool has_drafts;

    DEVICE SpanSlots(const Row* rows, int first_row, const Row& first)
        : rows(rows), first_slot(first.slot), last_row(first_row + first.span_rows - 1) {
        has_drafts = first.span_rows > 1 && rows[last_row].slot != first_slot;
    }

    DEVICE bool stores_after(int row) const {
        return has_drafts || row == last_row;
    }

    // How many slots this row's lies after the first row's.
    DEVICE int offset(int row) const {
        return has_drafts ? rows[row].slot - first_slot : 0;
    }
};

// Neighbouring rows of one long span, which attend together.
HOST_STRUCT(QueryRun);

// The spans of a kernel that takes each from start to end in one block, along the grid's x.
struct Spans {
    HOST_FIELDS(Spans);

    // The row that a block starts from. It has work only if that is the first of its span.
    DEVICE int first_row(int block) const {
        if (block >= short_span_count) return runs[block - short_span_count].first_row;
        return short_spans ? short_spans[block] : block;
    }
};

// The cache blocks of a row's sequence in one pool. `rows` is the start of the step table.
DEVICE const u32* block_table(const Row* rows, const Row& row, int pool) {
    return (const u32*)rows + row.tables + pool * row.table_len;
}

// A token's scales in an int8 cache. The second is for the elements that serve as values, which may be part
// of the key.
enum ScaleOf { KEY_SCALE, VALUE_SCALE };

// The scale that brings the greatest of a warp's magnitudes to the top of int8's range.
DEVICE float int8_scale(float magnitude) {
    // The floor keeps a head of zeros from being divided by zero.
    constexpr float MIN_MAGNITUDE = 1e-30f, GREATEST_CODE = 127;
    return fmaxf(warp_reduce_max(magnitude), MIN_MAGNITUDE) / GREATEST_CODE;
}

// One layer's paged KV cache. Each block has a page for each KV head, and a page holds BLOCK_TOKENS tokens:
//
//   | keys               | values                   | key scales   | value scales |
//     BLOCK_TOKENS * KEY   BLOCK_TOKENS * OWN_VALUE   BLOCK_TOKENS   BLOCK_TOKENS
//     elements of T        elements of T              floats each, in an int8 cache only
//
// If OWN_VALUE is zero, as in latent attention, a token's value is the start of its key.
//
// PagedAttention: https://arxiv.org/abs/2309.06180
template <class T, int KEY, int OWN_VALUE>
struct Cache {
    HOST_FIELDS(Cache);

    static constexpr bool SCALED = sizeof(T) == 1;
    // The keys and values in a page.
    static constexpr int ELEMENTS = BLOCK_TOKENS * (KEY + OWN_VALUE);
    static constexpr int PAGE_SCALE_BYTES = SCALED ? 2 * BLOCK_TOKENS * sizeof(float) : 0;

    // Where there are scales, an element is one byte.
    DEVICE T* page(u32 block, int head) const {
        return data + ((u64)block * heads + head) * (ELEMENTS + PAGE_SCALE_BYTES);
    }

    DEVICE T* key(u32 block, int head, int position) const {
        return page(block, head) + position % BLOCK_TOKENS * KEY;
    }

    DEVICE T* value(u32 block, int head, int position) const {
        if (OWN_VALUE == 0) return key(block, head, position);
        return page(block, head) + BLOCK_TOKENS * KEY + position % BLOCK_TOKENS * OWN_VALUE;
    }

    DEVICE float* scale(u32 block, int head, int position, ScaleOf which) const {
        return (float*)(page(block, head) + ELEMENTS) + which * BLOCK_TOKENS + position % BLOCK_TOKENS;
    }

    // One element of a key, with its scale applied. The first SHARED elements serve as the value too.
    template <int SHARED>
    DEVICE float key_element(u32 block, int head, int position, int i) const {
        const float stored = widen(key(block, head, position)[i]);
        return SCALED ? stored * *scale(block, head, position, i < SHARED ? VALUE_SCALE : KEY_SCALE) : stored;
    }

    DEVICE float value_element(u32 block, int head, int position, int i) const {
        const float stored = widen(value(block, head, position)[i]);
        return SCALED ? stored * *scale(block, head, position, VALUE_SCALE) : stored;
    }

    // The first position that a query sees.
    DEVICE int window_start(int position) const {
        return max(0, position - window + 1);
    }
};

// A factor that grows with the position.
struct PositionScale {
    HOST_FIELDS(PositionScale);

    DEVICE float at(int position) const {
        return fmaf(beta, log1pf(float(position / period)), 1.0f);
    }
};

// What turns the dot product of a query and a key into a score for the softmax.
struct Scoring {
    HOST_FIELDS(Scoring);

    DEVICE float operator()(float dot) const {
        return cap > 0 ? cap * tanhf(dot * scale / cap) : dot * scale;
    }

    // A sink is a score with no value: it takes a share of the softmax, and adds nothing to the result.
    DEVICE float sink(int head) const {
        return sinks ? sinks[head] : NO_SCORE;
    }
};

#endif
