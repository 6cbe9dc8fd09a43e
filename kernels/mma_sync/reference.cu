// `reference`: four warps load a tile together, then each does QK, softmax and PV for its own 32 rows.
#include "mma_sync/softmax.cuh"
#include "mma_sync/totals.cuh"

namespace vea::mma_sync {

template <int Dim, Build B> __device__ void reference(const vea_launch &launch) {
    __shared__ KTile<Dim> k;
    __shared__ VTile<Dim> v;
    const Block block(launch);
    const Recorder<B> record{launch, block.batch, block.head, block.index};
    const int owner = uniform(threadIdx.x / 32);
    const auto track = record.track(owner, lane() == 0);
    const float q_scale = owner_q_scale(block, owner);

    Softmax<Dim> softmax[M_TILES];
    Totals<1, Dim, Fp8Product> totals[] = {{block, block.m_tile_row(owner, 0), 0},
                                           {block, block.m_tile_row(owner, 1), 0}};
#pragma unroll
    for (int m_tile = 0; m_tile < M_TILES; m_tile++)
        softmax[m_tile].start(block, block.m_tile_row(owner, m_tile));

    for (int tile = 0; tile < block.tiles; tile++) {
        int64_t start = record.now();
        fetch_k<REFERENCE_THREADS>(k, block, tile, threadIdx.x);
        fetch_v<REFERENCE_THREADS>(v, block, tile, threadIdx.x);
        const float dq = __fmul_rn(q_scale, block.k_scales()[tile]);
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        if (owner == 0)
            track.span(tile, start, LOAD_CLOCKS);

        start = record.now();
        Weights weights[M_TILES];
#pragma unroll
        for (int m_tile = 0; m_tile < M_TILES; m_tile++) {
            typename Softmax<Dim>::Scores scores;
            softmax[m_tile].multiply(k, scores, [] {});
            weights[m_tile] =
                softmax[m_tile].weigh(scores, block, record, block.m_tile_row(owner, m_tile), tile, dq);
        }
        track.span(tile, start, QK_CLOCKS);

        start = record.now();
#pragma unroll
        for (int m_tile = 0; m_tile < M_TILES; m_tile++)
            totals[m_tile].add_tile({weights[m_tile]}, v, record, tile);
        track.span(tile, start, PV_CLOCKS);
        __syncthreads();
    }

#pragma unroll
    for (int m_tile = 0; m_tile < M_TILES; m_tile++)
        totals[m_tile].store({softmax[m_tile].finish(block, record, block.m_tile_row(owner, m_tile))});
}

} // namespace vea::mma_sync

VEA_MMA_SYNC_BUILDS(reference, REFERENCE_THREADS, 64)
VEA_MMA_SYNC_BUILDS(reference, REFERENCE_THREADS, 128)
