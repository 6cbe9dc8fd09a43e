// Attention of a few queries over a paged cache. Memory is the limit, so each warp streams its own stretch of
// pages, and no warp waits for another. schedule.h says how the work is cut up.
//
// While the memory is busy, a miss in the instruction cache stalls sixteen multiprocessors for some 2 us.
// So the code that a step runs is kept small, and its loops stay rolled.
#include "common/chain.cuh"
#include "decode/append.h"
#include "decode/rows.cuh"

namespace vea::decode {

// A worker's stretch of the line of slots, and the sequence in which it starts.
struct Stretch {
    int size, from = 0, to, sequence = 0, sequence_start = 0;

    // Each lane counts the slots of some sequences. The search goes on among those of one lane.
    __device__ __forceinline__ Stretch(const vea_kv_step_job &job, int worker) {
        const vea_kv_pages &pages = job.books.pages;
        bool is_first = true;
#pragma unroll 1
        for (int each = pages.batch; is_first || each > 1; is_first = false) {
            const int last = min(sequence + each, pages.batch);
            each = vea_ceil_div(each, 32);
            int own = 0;
#pragma unroll 1
            for (int b = sequence + lane() * each, i = 0; i < each && b < last; i++, b++)
                own += vea_kv_keys_of(&job, b).slots * pages.kv_heads;
            int end = own;
            for (int distance = 1; distance < 32; distance *= 2) {
                const int earlier = __shfl_up_sync(ALL_LANES, end, distance);
                end += lane() >= distance ? earlier : 0;
            }
            if (is_first) {
                const int slots = __reduce_add_sync(ALL_LANES, own);
                size = unsigned(slots + job.workers - 1) / job.workers;
                from = worker * size, to = min(from + size, slots);
            }
            const bool is_before = sequence_start + end <= from;
            sequence += __popc(__ballot_sync(ALL_LANES, is_before)) * each;
            sequence_start += __reduce_add_sync(ALL_LANES, is_before ? own : 0);
        }
    }
};

// Where a stretch meets a head: that head's items from `from` up to `to`, as a block of rows needs them.
struct Part {
    vea_kv_keys keys;
    int sequence, head, head_start, end, from, to;

    __device__ __forceinline__ Part(const vea_kv_step_job &job, const Stretch &stretch, int row_block)
        : keys(vea_kv_keys_of(&job, stretch.sequence)), sequence(stretch.sequence) {
        head = unsigned(stretch.from - stretch.sequence_start) / keys.slots;
        head_start = stretch.sequence_start + head * keys.slots;
        end = min(head_start + keys.slots, stretch.to);
        from = vea_kv_item_at(&job, &keys, stretch.from - head_start);
        to = vea_kv_item_at(&job, &keys, end - head_start);
        vea_kv_narrow_items(&job, &keys, row_block, &from, &to);
    }
};

// Finds a part's items, from the newest back. Each lane holds one of the next 32 pages, and sends for it. A
// page that the table has lost spoils the result, and page 0 is read for it.
template <int Blocks> struct Items {
    const vea_kv_step_job &job;
    const Part &part;
    int page, newest = INT_MAX;
    bool is_lost = false;

    __device__ __forceinline__ Item at(int nth) {
        const vea_kv_pages &pages = job.books.pages;
        const vea_kv_keys &keys = part.keys;
        if (nth >= keys.pages && nth >= part.from) {
            const char *rows[2];
            const int first = (nth - keys.pages) * VEA_BLOCK;
            const int count = job.on_tensor_cores ? keys.exact - first : 0;
            is_lost |= !vea_kv_find_exact(&job, &keys, part.sequence, part.head, first + lane(), rows);
            return {chunk_of_rows(pages.sides[0], rows[0], count),
                    chunk_of_rows(pages.sides[1], rows[1], count), first};
        }
        if (nth <= newest - 32) {
            newest = nth;
            page = nth - lane() < part.from
                       ? 0
                       : vea_kv_page_at(&pages, part.sequence, keys.first_page + nth - lane());
            is_lost |= page == VEA_NO_PAGE;
            page = max(page, 0);
        }
        const bool sends = nth >= part.from && lane() == newest - nth;
        const auto bytes = [&](int side) { return vea_kv_page_bytes(&pages, side, page, part.head); };
        return {Shape<Blocks, VEA_PAGE_BLOCKS>::chunk(pages.sides[0], bytes(0), sends, 0),
                Shape<VEA_PAGE_BLOCKS, Blocks>::chunk(pages.sides[1], bytes(1), sends, 0),
                (keys.first_page + nth) * VEA_PAGE};
    }
};

// Each round finds the next item, and adds the one before it. The first starts the pipe instead.
template <int Blocks, int Tiles>
__device__ __forceinline__ void attend(const vea_kv_step_job &job, Shared<Blocks, Tiles> &shared, Pipe &pipe,
                                       const Stretch &stretch, const Part &part, int worker, int row_block) {
    const int unit = part.sequence * job.books.pages.kv_heads + part.head,
              first_row = row_block * job.block_rows;
    Items<Blocks> items{job, part};
    Rows<Blocks, Tiles> rows(job, shared, pipe);
    Item item = {};
#pragma unroll 1
    for (int nth = part.to; nth >= part.from; nth--) {
        const Item next = items.at(nth - 1);
        // Any sooner, the merge's blocks would crowd the multiprocessors that finish first.
        if (part.end == stretch.to && nth == part.from)
            let_next_kernel_start();
        if (nth == unhoisted(part.to)) {
            pipe.swap(next.k);
            rows.take_queries(part.keys, part.sequence, part.head, first_row);
        } else if (nth < part.keys.pages) {
            rows.add_page(item, next.k);
        } else {
            rows.add_exact(item, next.k, part.keys);
        }
        item = next;
    }
    if (items.is_lost)
        vea_kv_note_lost(&job, part.sequence);
    rows.store(worker + unit, first_row, __any_sync(ALL_LANES, items.is_lost));
    if (stretch.from == part.head_start && row_block == 0 && lane() == 0) {
        job.spans[unit] = vea_kv_span_of(&part.keys, unit, part.head_start, stretch.size);
        if (part.keys.cause)
            vea_kv_note(&job.books.pages, part.sequence, part.keys.cause);
    }
}

template <int Blocks, int Tiles> __device__ __forceinline__ void decode(const vea_kv_step_job &job) {
    static_assert(sizeof(Shared<Blocks, Tiles>) == VEA_DECODE_SHARED(Blocks, Tiles * VEA_DECODE_ROWS));
    extern __shared__ __align__(128) char memory[];
    auto &shared = reinterpret_cast<Shared<Blocks, Tiles> *>(memory)[uniform(threadIdx.x / 32)];
    Pipe pipe(shared.stages);
    const unsigned warp = (blockIdx.x - job.plans) * VEA_DECODE_WARPS + uniform(threadIdx.x / 32);
    const int worker = warp / job.row_blocks, row_block = warp % job.row_blocks;
    wait_for_last_kernel();
    if (job.plans && blockIdx.x == 0)
        return vea_kv_plan_append(&job);

    Stretch stretch(job, worker);
    while (stretch.from < stretch.to) {
        const Part part(job, stretch, row_block);
        attend(job, shared, pipe, stretch, part, worker, row_block);
        stretch.from = part.end;
        if (part.head + 1 == job.books.pages.kv_heads)
            stretch.sequence++, stretch.sequence_start = part.end;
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

VEA_DECODE(64, 8)
VEA_DECODE(64, 16)
VEA_DECODE(128, 8)
VEA_DECODE(128, 16)
VEA_DECODE(256, 8)
