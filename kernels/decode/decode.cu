// Attention of a few queries over a paged cache. Memory is the limit, so each warp streams its own stretch of
// pages into its registers, and no warp waits for another. schedule.h says how the work is cut up.
#include "common/chain.cuh"
#include "decode/append.h"
#include "decode/rows.cuh"

namespace vea::decode {

// A worker's stretch of the line of slots.
struct Stretch {
    int size, from, to;
    int sequence = 0, sequence_start = 0; // where `from` lies

    __device__ __forceinline__ Stretch(const vea_kv_step_job &job, int worker) {
        const vea_kv_pages &pages = job.books.pages;
        const auto slots_of = [&](int b) {
            return b < pages.batch ? vea_kv_keys_of(&job, b).slots * pages.kv_heads : 0;
        };
        int total = 0;
#pragma unroll 4
        for (int b = lane(); b < pages.batch; b += 32)
            total += slots_of(b);
        total = __reduce_add_sync(ALL_LANES, total);
        size = vea_ceil_div(total, job.workers);
        from = worker * size, to = min(from + size, total);
        for (int before = 32; before == 32 && from < to;) {
            const int own = slots_of(sequence + lane());
            int end = own;
            for (int distance = 1; distance < 32; distance *= 2) {
                const int earlier = __shfl_up_sync(ALL_LANES, end, distance);
                end += lane() >= distance ? earlier : 0;
            }
            const bool is_before = sequence_start + end <= from;
            before = __popc(__ballot_sync(ALL_LANES, is_before));
            sequence_start += __reduce_add_sync(ALL_LANES, is_before ? own : 0);
            sequence += before;
        }
    }
};

// The items of one KV head, from `from` up to `to`. Each is looked up and prefetched one ahead of its use.
template <int Blocks, int Tiles>
__device__ __forceinline__ void attend(const vea_kv_step_job &job, Shared<Blocks, Tiles> &shared,
                                       const vea_kv_keys &keys, int sequence, int head, int row_block,
                                       int from, int to, int part) {
    const vea_kv_pages &pages = job.books.pages;
    const int pages_end = min(to, keys.pages);
    bool is_lost = false;
    const auto page_of = [&](int item) {
        const int page = item < pages_end ? vea_kv_page_at(&pages, sequence, keys.first_page + item) : 0;
        is_lost |= page == VEA_NO_PAGE;
        return max(page, 0);
    };
    const auto prefetch_page = [&](int side, int page) {
        prefetch(vea_kv_page_bytes(&pages, side, page, head), min(pages.sides[side].first_at, job.ahead));
    };
    const char *exact[2] = {};
    const auto find_exact = [&](int item) {
        is_lost |=
            !vea_kv_find_exact(&job, &keys, sequence, head, (item - keys.pages) * VEA_BLOCK + lane(), exact);
        for (int side = 0; side < 2; side++)
            for (int at = 0; exact[side] && at < pages.sides[side].dim * vea_kv_type_bytes(pages.type);
                 at += 128)
                asm volatile("prefetch.global.L2 [%0];" ::"l"(exact[side] + at));
    };

    int page = page_of(from);
    if (from < pages_end)
        prefetch_page(0, page);
    else if (from < to)
        find_exact(from);
    Rows<Blocks, Tiles> rows(job, shared, keys, sequence, head, row_block * job.block_rows);
#pragma unroll 1
    for (int item = from; item < pages_end; item++) {
        const int next = page_of(item + 1);
        prefetch_page(1, page);
        rows.add_page(vea_kv_page_bytes(&pages, 0, page, head), vea_kv_page_bytes(&pages, 1, page, head),
                      (keys.first_page + item) * VEA_PAGE, [&] {
                          if (item + 1 < pages_end)
                              prefetch_page(0, next);
                      });
        page = next;
    }
    if (from < pages_end && pages_end < to)
        find_exact(pages_end);
#pragma unroll 1
    for (int item = max(from, keys.pages); item < to; item++) {
        __syncwarp();
        shared.exact_rows[0][lane()] = exact[0], shared.exact_rows[1][lane()] = exact[1];
        __syncwarp();
        if (item + 1 < to)
            find_exact(item + 1);
        rows.add_exact(keys, (item - keys.pages) * VEA_BLOCK);
    }
    if (is_lost)
        vea_kv_note_lost(&job, sequence);
    rows.store(part, row_block * job.block_rows, __any_sync(ALL_LANES, is_lost));
}

template <int Blocks, int Tiles> __device__ __forceinline__ void decode(const vea_kv_step_job &job) {
    __shared__ Shared<Blocks, Tiles> shared[VEA_DECODE_WARPS];
    wait_for_last_kernel();
    let_next_kernel_start();
    if (job.plans && blockIdx.x == 0)
        return vea_kv_plan_append(&job);

    const int warp = (blockIdx.x - job.plans) * VEA_DECODE_WARPS + threadIdx.x / 32;
    const int worker = warp / job.row_blocks, row_block = warp % job.row_blocks,
              heads = job.books.pages.kv_heads;
    if (worker >= job.workers)
        return;
    const Stretch stretch(job, worker);
    int sequence = stretch.sequence, sequence_start = stretch.sequence_start;
    for (int at = stretch.from; at < stretch.to;) {
        const vea_kv_keys keys = vea_kv_keys_of(&job, sequence);
        const int head = (at - sequence_start) / keys.slots, start = sequence_start + head * keys.slots;
        const int end = min(start + keys.slots, stretch.to), unit = sequence * heads + head;
        if (at == start && row_block == 0 && lane() == 0) {
            job.spans[unit] = vea_kv_span_of(&keys, unit, start, stretch.size);
            if (keys.cause)
                vea_kv_note(&job.books.pages, sequence, keys.cause);
        }
        int from = vea_kv_item_at(&job, &keys, at - start), to = vea_kv_item_at(&job, &keys, end - start);
        vea_kv_narrow_items(&job, &keys, row_block, &from, &to);
        attend(job, shared[threadIdx.x / 32], keys, sequence, head, row_block, from, to, worker + unit);
        at = end;
        if (head + 1 == heads)
            sequence++, sequence_start = at;
    }
}

} // namespace vea::decode

// By the largest head size and the rows of a warp.
#define VEA_DECODE(dim, rows) \
    extern "C" __global__ __launch_bounds__( \
        32 * VEA_DECODE_WARPS, \
        VEA_DECODE_BLOCKS) void vea_decode_##dim##_##rows(const __grid_constant__ vea_kv_step_job job) { \
        vea::decode::decode<dim / VEA_BLOCK, rows / VEA_DECODE_ROWS>(job); \
    }

VEA_DECODE(128, 8)
#ifndef ONLY
VEA_DECODE(64, 8)
VEA_DECODE(64, 16)
VEA_DECODE(128, 16)
VEA_DECODE(256, 8)
#endif
