// The guard's last step: attention at full precision on the caller's floats, for the blocks of rows that FP8
// would get wrong. A cluster of thread blocks is a team. Its members take a block of rows each or, so that
// one long block does not hold up a whole call, they share its tiles.
#include "common/chain.cuh"
#include "guard/full_tiles.cuh"

namespace vea::full {

constexpr int TEAM = VEA_FULL_TEAM, MEMBER_ROWS = BLOCK_ROWS / TEAM, ROW_THREADS = THREADS / MEMBER_ROWS;

__device__ __forceinline__ int member() {
    return blockIdx.x % TEAM;
}

// It orders only shared memory. The usual barrier would also wait for the slabs that are on their way.
__device__ __forceinline__ void show_rows_to_team() {
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;\n"
                 "barrier.cluster.arrive.relaxed.aligned;\n"
                 "barrier.cluster.wait.aligned;" ::
                     : "memory");
}

// A thread's share of one row: four channels of each slab.
struct RowTotals {
    float ro[V_SLABS][4] = {}, m = FIRST_M, d = 0;

    __device__ static int channel(int slab) {
        return slab * SLAB_CHANNELS + threadIdx.x % ROW_THREADS * 4;
    }

    __device__ static RowTotals of(const SharedRow &row) {
        RowTotals own;
        own.m = row.m, own.d = row.d;
#pragma unroll
        for (int slab = 0; slab < V_SLABS; slab++) {
            const float4 run = reinterpret_cast<const float4 &>(row.ro[channel(slab)]);
            own.ro[slab][0] = run.x, own.ro[slab][1] = run.y, own.ro[slab][2] = run.z,
            own.ro[slab][3] = run.w;
        }
        return own;
    }

    __device__ void add(const RowTotals &next) {
        const Merge merge(m, next.m);
        merge(d, next.d);
#pragma unroll
        for (int i = 0; i < 4 * V_SLABS; i++)
            merge(ro[i / 4][i % 4], next.ro[i / 4][i % 4]);
    }

    __device__ void store(const Block &block, const Row &own) const {
        using namespace hopper;
        const vea_launch &launch = block.launch;
        const vea_sequence &sequence = block.sequence;
        if (!own.is_written)
            return;
        const bool stores = threadIdx.x % ROW_THREADS == 0;
        const int64_t at = flat_row(launch, sequence, own.head, own.row),
                      out = out_offset(launch, sequence, own.head, own.row);
        const RowNormalizer normalizer =
            own.exists
                ? RowNormalizer::of(launch, own.head, at,
                                    has_visible_key(launch, sequence, own.head, own.row), d, m, 1, stores)
                : RowNormalizer::padded(launch, at, stores);
        if (own.exists && stores)
            block.recorder(own).reciprocal(sequence.first_row + own.row, normalizer.reciprocal);
#pragma unroll
        for (int i = 0; i < 4 * V_SLABS; i++)
            if (const int place = block.first_channel + channel(i / 4) + i % 4; place < launch.v_dim)
                store_out(launch, out + place,
                          normalizer.has_visible_key ? __fmul_rn(ro[i / 4][i % 4], normalizer.reciprocal)
                                                     : 0);
    }
};

// As a team, each member works out one of the next 8 tiles, and then merges all 8 for its own rows.
template <int Type> __device__ void attend(Shared &shared, const Block &block, bool as_team) {
    const vea_span tiles = block.tiles();
    const int own_tile = as_team ? member() : 0, stride = as_team ? TEAM : 1;
    const int own_row = threadIdx.x / ROW_THREADS, team_row = member() * MEMBER_ROWS + own_row;
    __syncthreads();
    TileLoop<Type> loop(block, shared, tiles.from + own_tile, stride);
    RowTotals merged;
    loop.clear();
#pragma unroll 1
    for (int first = tiles.from; first < tiles.to; first += stride) {
        loop.add_tile(first + own_tile);
        if (!as_team)
            continue;
        loop.complete_rows();
        show_rows_to_team();
        RowTotals tiles_of_team[TEAM];
#pragma unroll
        for (int other = 0; other < TEAM; other++)
            if (first + other < tiles.to)
                tiles_of_team[other] = RowTotals::of(*static_cast<const SharedRow *>(
                    __cluster_map_shared_rank(&shared.rows[team_row], other)));
        __cluster_barrier_arrive();
#pragma unroll
        for (const RowTotals &tile : tiles_of_team)
            merged.add(tile);
        __cluster_barrier_wait();
        loop.clear();
    }
    loop.complete_rows();
    asm volatile("cp.async.wait_all;" ::: "memory"); // Q is still on its way if no tile needed it
    __syncthreads();
#pragma unroll 1
    for (int row = as_team ? team_row : own_row; row < BLOCK_ROWS;
         row += as_team ? BLOCK_ROWS : MEMBER_ROWS) {
        if (!as_team) {
            merged = {};
            merged.add(RowTotals::of(shared.rows[row]));
        }
        merged.store(block, block.row(row));
    }
}

// The cost of redoing a block, in tiles, or 0 if it stands.
__device__ __forceinline__ int cost_of(const vea_launch &launch, const vea_screen_job &job, int index) {
    vea_guard_block *record = &launch.guard.blocks[index];
    wait_for_last_kernel();
    const uint32_t own = __ldcg(&record->reasons) & VEA_FULL_REASONS,
                   before = index > 0 ? __ldcg(&record[-1].reasons) & VEA_FULL_REASONS : 0;
    if (!(own | before))
        return 0;
    const Block block(launch, job, index);
    if (block.rows() <= 0)
        return 0;
    const bool follows = before && vea_follows_last_block(block.first_row, block.rows());
    if (follows)
        atomicOr(&record->reasons, before);
    return own || follows ? 1 + block.tiles().to - block.tiles().from : 0;
}

// The first from there on that has a cost, or THREADS. One by one, the search would take 10 us.
__device__ __forceinline__ int next_flagged(const Shared &shared, int from) {
    int least = THREADS;
#pragma unroll
    for (int i = 0; i < THREADS; i += 32)
        if (const int own = i + lane(); own >= from && shared.costs[own])
            least = min(least, own);
    return __reduce_min_sync(ALL_LANES, least);
}

// Each thread looks at one block's record, and then the team takes the flagged blocks in turn. The last come
// first, since under a causal mask they take longest.
template <int Type>
__device__ void redo_flagged_blocks(Shared &shared, const vea_launch &launch, const vea_screen_job &job) {
    const int teams = gridDim.x / TEAM;
    int turn = 0;
#pragma unroll 1
    for (int first = vea_guard_block_count(&launch.mask) - 1 - blockIdx.x / TEAM; first >= 0;
         first -= THREADS * teams) {
        const int own = first - static_cast<int>(threadIdx.x) * teams;
        const int own_cost = own >= 0 ? cost_of(launch, job, own) : 0;
        if (!__syncthreads_or(own_cost))
            continue;
        shared.costs[threadIdx.x] = own_cost;
        __syncthreads();
        int all_costs = 0;
#pragma unroll
        for (int i = 0; i < THREADS; i += 32)
            all_costs += __reduce_add_sync(ALL_LANES, shared.costs[i + lane()]);
#pragma unroll 1
        for (int i = next_flagged(shared, 0); i < THREADS; i = next_flagged(shared, i + 1)) {
            Block block(launch, job, first - i * teams);
            // Sharing doubles the work, which pays only for a block that the others would wait for.
            const bool as_team = TEAM * (shared.costs[i] - 2) > 2 * all_costs && !block.captures;
            if (!as_team && turn++ % TEAM != member())
                continue;
#pragma unroll 1
            for (; block.first_channel < launch.v_dim; block.first_channel += PASS_CHANNELS)
                attend<Type>(shared, block, as_team);
        }
    }
}

// The short kernel's thread blocks are all running, and give their verdicts before they end.
__device__ __forceinline__ bool has_bad_verdict(const vea_guard &guard) {
    uint32_t reasons = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < guard.verdicts; i += THREADS) {
        uint32_t word;
        do
            asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];"
                         : "=r"(word)
                         : "l"(guard.found + i)
                         : "memory");
        while (word >= VEA_UNCHECKED);
        reasons |= word;
    }
    return __syncthreads_or(reasons);
}

// One thread block always waits, so that this kernel does not end before the last.
__device__ __forceinline__ bool may_have_work(const vea_guard &guard) {
    const bool is_bad = guard.verdicts && has_bad_verdict(guard);
    if (!guard.verdicts || blockIdx.x == 0)
        wait_for_last_kernel();
    return guard.verdicts ? is_bad : __ldcg(guard.found) & VEA_FULL_REASONS;
}

} // namespace vea::full

// The launch must have no lse_offset.
#define VEA_FULL_KERNEL(name, type) \
    extern "C" __global__ __cluster_dims__(VEA_FULL_TEAM) \
        __launch_bounds__(VEA_FULL_THREADS, VEA_FULL_BLOCKS_AN_SM) void \
        name(const __grid_constant__ vea_launch launch, const __grid_constant__ vea_screen_job job) { \
        extern __shared__ __align__(1024) char memory[]; \
        vea::let_next_kernel_start(); \
        if (vea::full::may_have_work(launch.guard)) \
            vea::full::redo_flagged_blocks<type>(*reinterpret_cast<vea::full::Shared *>(memory), launch, \
                                                 job); \
    }

VEA_FULL_KERNEL(vea_full_bf16, VEA_FLOATS_BF16)
VEA_FULL_KERNEL(vea_full_f16, VEA_FLOATS_F16)
VEA_FULL_KERNEL(vea_full_f32, VEA_FLOATS_F32)
