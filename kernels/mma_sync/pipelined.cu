// `pipelined`: the work of `reference`, split by role, so that a tile's PV overlaps the next one's softmax.
//
//   K loaders --> softmax warps --P, rescale--> PV warps <-- V loaders
//
// An owner has two softmax warps, with an M-tile each, and two PV warps, with half of the channels each.
#include "mma_sync/softmax.cuh"
#include "mma_sync/totals.cuh"

namespace vea::mma_sync {

constexpr int SLOTS = PIPELINED_SLOTS;
constexpr int PAIR = 64; // the threads of two warps
enum Warp { FIRST_PV_WARP = 2 * OWNERS, FIRST_K_LOADER = 4 * OWNERS, FIRST_V_LOADER = FIRST_K_LOADER + 2 };

#if __CUDA_ARCH__ == 900
using Product = WidenedProduct;
#else
using Product = Fp8Product;
#endif

// From an owner's softmax warps to the same lanes of its PV warps. After the last tile, `factors` holds the
// reciprocals instead of the rescales.
struct Handover {
    uint4 p[M_TILES][2][32];
    float2 factors[M_TILES][32];
};

template <int Dim> struct Shared {
    KTile<Dim> k[SLOTS];
    VTile<Dim> v[SLOTS];
    Handover handover[OWNERS][SLOTS];
    Ring<SLOTS> k_ring, v_ring, p_rings[OWNERS];
    int64_t first_clock;
};

__device__ __forceinline__ bool is_spread() {
    return gridDim.y > 1; // each owner of the block has an SM to itself
}

// The clocks of different SMs do not agree, but a block's parts start at nearly the same time.
template <int Dim, Build B>
__device__ void align_clocks(const Shared<Dim> &shared, const Block &block,
                             const typename Recorder<B>::Track &track) {
    if (B != Build::PLAIN && is_spread())
        track.count_from(shared.first_clock, block.tiles);
}

// `fetch` starts the copies of a tile into a slot, which is full when they have all landed.
template <int Dim, Build B, typename Fetch>
__device__ void load(Shared<Dim> &shared, const Block &block, const Recorder<B> &record, int clock_slot,
                     Ring<SLOTS> &ring, Fetch fetch) {
    const auto track = record.track(clock_slot, threadIdx.x % PAIR == 0 && blockIdx.y == 0);
    Cursor<SLOTS> at;
    for (int tile = 0; tile < block.tiles; tile++, at.advance()) {
        ring.wait_empty(at);
        const int64_t start = record.now();
        fetch(at.slot, tile, threadIdx.x % PAIR);
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(&ring.full[at.slot]))
            : "memory");
        track.span(tile, start);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    align_clocks<Dim, B>(shared, block, track);
}

template <int Dim, Build B>
__device__ void weigh(Shared<Dim> &shared, const Block &block, const Recorder<B> &record, int owner,
                      int m_tile) {
    Ring<SLOTS> &p_ring = shared.p_rings[owner];
    const int first_row = block.m_tile_row(owner, m_tile);
    const float q_scale = owner_q_scale(block, owner);
    const float *k_scales = block.k_scales();
    float k_scale = __ldg(k_scales);
    const auto track = record.track(QK_CLOCKS + owner, threadIdx.x % PAIR == 0);
    Softmax<Dim> softmax;
    softmax.start(block, first_row);

    Cursor<SLOTS> at;
    for (int tile = 0; tile < block.tiles; tile++, at.advance()) {
        const float dq = __fmul_rn(q_scale, k_scale);
        k_scale = __ldg(k_scales + min(tile + 1, block.tiles - 1));
        shared.k_ring.wait_full(at);
        p_ring.wait_empty(at);
        const int64_t start = record.now();
        typename Softmax<Dim>::Scores scores;
        softmax.multiply(shared.k[at.slot], scores, [&] { shared.k_ring.wait_full(at); });
        const Weights weights = softmax.weigh(scores, block, record, first_row, tile, dq);
        Handover &handover = shared.handover[owner][at.slot];
        handover.p[m_tile][0][lane()] = weights.p[0];
        handover.p[m_tile][1][lane()] = weights.p[1];
        handover.factors[m_tile][lane()] = weights.rescale;
        p_ring.full[at.slot].arrive();
        shared.k_ring.empty[at.slot].arrive();
        track.span(tile, start);
    }

    p_ring.wait_empty(at);
    shared.handover[owner][at.slot].factors[m_tile][lane()] = softmax.finish(block, record, first_row);
    p_ring.full[at.slot].arrive();
    align_clocks<Dim, B>(shared, block, track);
}

template <int Dim, Build B>
__device__ void accumulate(Shared<Dim> &shared, const Block &block, const Recorder<B> &record, int owner,
                           int half) {
    Ring<SLOTS> &p_ring = shared.p_rings[owner];
    Totals<M_TILES, Dim / 2, Product> totals{block, block.m_tile_row(owner, 0), half * Dim / 2};
    const auto track = record.track(PV_CLOCKS + owner, threadIdx.x % PAIR == 0);
    // The epilogue's scales: a short run would otherwise end by waiting for them.
    const int channel = min(4 * lane(), block.launch.head_dim - 1);
    asm volatile("prefetch.global.L1 [%0];" ::"l"(block.launch.v_scale +
                                                  block.flat_kv_head * block.launch.head_dim + channel));

    Cursor<SLOTS> at;
    for (int tile = 0; tile < block.tiles; tile++, at.advance()) {
        const Handover &handover = shared.handover[owner][at.slot];
        shared.v_ring.wait_full(at);
        p_ring.wait_full(at);
        const int64_t start = record.now();
        Weights weights[M_TILES];
#pragma unroll
        for (int m_tile = 0; m_tile < M_TILES; m_tile++)
            weights[m_tile] = {{handover.p[m_tile][0][lane()], handover.p[m_tile][1][lane()]},
                               handover.factors[m_tile][lane()]};
        totals.add_tile(weights, shared.v[at.slot], record, tile);
        p_ring.empty[at.slot].arrive();
        shared.v_ring.empty[at.slot].arrive();
        track.span(tile, start);
    }

    const Handover &last = shared.handover[owner][at.slot];
    p_ring.wait_full(at);
    totals.store({last.factors[0][lane()], last.factors[1][lane()]});
    align_clocks<Dim, B>(shared, block, track);
}

template <int Dim, Build B> __device__ void pipelined(const vea_launch &launch) {
    static_assert(sizeof(Shared<Dim>) == PIPELINED_SHARED_BYTES(Dim));
    extern __shared__ __align__(128) char memory[];
    Shared<Dim> &shared = *reinterpret_cast<Shared<Dim> *>(memory);
    const Block block(launch);
    const int warp = uniform(threadIdx.x / 32);
    const bool spread = is_spread();

    if (lane() == 0) {
        if (warp < OWNERS)
            shared.p_rings[warp].init(PAIR, PAIR);
        else if (warp == FIRST_K_LOADER || warp == FIRST_V_LOADER)
            (warp == FIRST_K_LOADER ? shared.k_ring : shared.v_ring)
                .init(PAIR, spread ? PAIR : OWNERS * PAIR);
        else if (warp == FIRST_PV_WARP && B != Build::PLAIN)
            shared.first_clock = clock64();
    }
    __syncthreads();
    const Recorder<B> record{launch, block.batch, block.head, block.index};

    if (warp < FIRST_PV_WARP) {
        shrink_registers<88>();
        if (const int owner = warp / 2; !spread || owner == blockIdx.y)
            weigh(shared, block, record, owner, warp % 2);
    } else if (warp < FIRST_K_LOADER) {
        grow_registers<136>();
        // Swapping neighbours puts an owner's four warps on four schedulers.
        if (const int owner = (warp - FIRST_PV_WARP) / 2 ^ 1; !spread || owner == blockIdx.y)
            accumulate(shared, block, record, owner, warp % 2);
    } else {
        shrink_registers<32>();
        if (warp < FIRST_V_LOADER)
            load(shared, block, record, LOAD_CLOCKS, shared.k_ring,
                 [&](int slot, int tile, int thread) { fetch_k<PAIR>(shared.k[slot], block, tile, thread); });
        else
            load(shared, block, record, LOAD_CLOCKS + 1, shared.v_ring,
                 [&](int slot, int tile, int thread) { fetch_v<PAIR>(shared.v[slot], block, tile, thread); });
    }
}

} // namespace vea::mma_sync

VEA_MMA_SYNC_BUILDS(pipelined, PIPELINED_THREADS, 64)
VEA_MMA_SYNC_BUILDS(pipelined, PIPELINED_THREADS, 128)
