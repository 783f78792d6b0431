// How decode_attention.cu divides the keys among its blocks and warps.
//
// The keys of one KV head of one row are cut into splits, which are attended to apart and then merged. The
// query heads of that head's GQA group are the rows of one `mma` tile, so the cache is read once for all of
// them. A group that is too large for that is cut into GROUP_PARTS, each of which is treated as a KV head of
// its own. Within a split, the first TILE_WARPS warps take tiles in turn:
//
//          first_key                                       first_new   position
//            v                                                      v    v
//   keys   |  ..............................|.............................  |
//          | split 0                        | split 1, the last             |
//          | round 0       | round 1        | round 0       | round 1       |
//   warp   | 0 | 1 | 2 | 3 | 0 | 1 | 2 | 3  | 0 | 1 | 2 | 3 | 0 | 1 | 2 | 3 |
//
// A block takes a share of neighbouring splits: one if the row is alone, and more the more rows the GPU has
// to serve. Its first round is prefetched before the queries exist. The block of the last split merges the
// others, unless they are so many that it needs help. Where the splits lie depends only on the row's
// position, and so does the order of its sums.
//
// Defines: those of kv_tile.cuh and rope.cuh; Q, K and V, the types of the inputs; WARP_TILE_KEYS;
// KERNEL_WARPS, the warps that it has as a kernel of its own; MAX_WARPS, those that it has as a phase;
// TILE_WARPS; GROUP_PARTS.
#ifndef DECODE_SHARE_CUH
#define DECODE_SHARE_CUH
#include "kv_tile.cuh"
#include "mailbox.cuh"
#include "rope.cuh"

#ifdef IN_MEGAKERNEL
constexpr int WARPS = MAX_WARPS;
#else
constexpr int WARPS = KERNEL_WARPS;
#endif
constexpr int ROUND_KEYS = TILE_WARPS * WARP_TILE_KEYS;
constexpr int THREADS = WARPS * WARP_SIZE;

HOST_STRUCT(DecodeAttentionArgs);
typedef DecodeAttentionArgs Args;

// One block's work.
struct Share {
    const u32* page_table;
    // Its group of query heads, counting each part as one.
    int group;
    int row, position;
    // Which pair of a row and a group this is.
    int row_head;
    // Its place among the shares of that pair.
    int index;
    // The first of its splits, and how many the row has. A row with few keys has fewer than it might.
    int first_split, row_splits;
    int split_keys;
    // The first key that the row sees.
    int first_key;
    // The keys of this share. `begin` is a multiple of WARP_TILE_KEYS.
    int begin, last;
    // The share's keys from this one on are computed in this step.
    int first_new;
    // The new keys lie in at most two pages.
    u32 first_new_page, last_page;

    DEVICE int kv_head() const {
        return group / GROUP_PARTS;
    }
    DEVICE bool is_empty() const {
        return first_split >= row_splits;
    }
    DEVICE u32 page_of(int key) const {
        return page_table[key / BLOCK_TOKENS];
    }
    DEVICE u32 page_if_own(int key) const {
        return key <= last ? page_of(key) : 0;
    }
};

// The shares of all the rows and groups.
DEVICE int share_count(const Args& args) {
    return args.cache.heads * GROUP_PARTS * args.row_count * args.max_shares;
}

// Blocks count through groups, then rows, then shares. They start in that order, so a last split never
// waits for a block that has yet to start.
DEVICE Share find_share(const Args& args, int block) {
    const int groups = args.cache.heads * GROUP_PARTS;
    const int row_heads = groups * args.row_count;
    Share share;
    share.row_head = block % row_heads;
    share.group = block % groups;
    share.row = share.row_head / groups;
    if (args.short_rows) share.row = args.short_rows[share.row];

    const Row row = args.rows[share.row];
    share.page_table = block_table(args.rows, row, args.cache.pool);
    share.position = row.position;
    share.first_key = args.cache.window_start(row.position);

    const int origin = share.first_key / WARP_TILE_KEYS * WARP_TILE_KEYS;
    const int keys = row.position + 1 - origin;
    share.split_keys = ceil_div(keys, args.max_splits * ROUND_KEYS) * ROUND_KEYS;
    share.row_splits = ceil_div(keys, share.split_keys);
    const int own_splits = ceil_div(share.row_splits, args.max_shares);
    share.index = block / row_heads;
    share.first_split = share.index * own_splits;
    share.begin = origin + share.first_split * share.split_keys;
    share.last = min(row.position, share.begin + own_splits * share.split_keys - 1);
    share.first_new = max(share.begin, row.span_position);
    return share;
}
#endif
