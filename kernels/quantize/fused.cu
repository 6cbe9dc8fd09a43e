// The fused quantizer of K and V, for 16-bit tensors on Hopper with `one_pass`. It codes the heads in turn,
// and a count for each head says how far it has got, so attention can start on the first heads meanwhile.
//
// A thread block fills an SM, and has three pipelines that share nothing. In each of them,
//   a loader brings a tile of K or V, and its head's summary, into shared memory (ring.full);
//   a worker of four warps codes it (ring.empty), and says when an item is done (signals.full);
//   a signaller raises the head's count, which takes a slow fence (signals.empty).
#include "common/chain.cuh"
#include "quantize/fused_tile.cuh"

namespace vea::quantize {

constexpr int PIPELINES = VEA_FUSED_PIPELINES;
static_assert(VEA_FUSED_THREADS == (PIPELINES + 2) * CODER_THREADS,
              "loaders and signallers have a warpgroup each");

template <bool Bf16, int Runs> struct Pipeline {
    using OwnWorker = Worker<Bf16, Runs>;
    using OwnStep = typename OwnWorker::OwnStep;
    static constexpr int SLOTS = 32 / Runs, SIGNALS = 2;

    alignas(1024) typename OwnWorker::Tile tiles[SLOTS];
    OwnStep steps[SLOTS];
    Ring<SLOTS> ring;
    Ring<SIGNALS> signals;
    int signalled_heads[SIGNALS]; // negative at the end
    uint32_t exchanged[2][4];
};

template <bool Bf16, int Runs> struct Loader {
    using OwnPipeline = Pipeline<Bf16, Runs>;

    OwnPipeline &pipeline;
    const vea_launch &launch;
    const vea_quantize_job &job;
    const vea_fused_job &fused;
    Cursor<OwnPipeline::SLOTS> at;

    __device__ void send() {
        pipeline.ring.full[at.slot].arrive();
        at.advance();
    }

    __device__ void fetch_tile(const Head &head, bool is_v, int first_key) {
        auto &step = pipeline.steps[at.slot];
        const int rows = first_key < 0 ? 0 : head.extent - first_key;
        if (lane() == 0 && rows > 0) {
            expect_bytes(pipeline.ring.full[at.slot], sizeof pipeline.tiles[0]);
            for (int box = 0; box < Runs / BOX_RUNS; box++)
                Box{is_v ? fused.v : fused.k, box * VEA_FUSED_BOX_CHANNELS, head.first + first_key, head.head,
                    head.batch}
                    .fetch_for_last_time(pipeline.tiles[at.slot][box], pipeline.ring.full[at.slot]);
        }
        bool all_count = !head.live && first_key >= head.band.from && first_key + ROWS <= head.band.to;
        if (!all_count) {
            all_count = true;
#pragma unroll
            for (int row = lane(); row < ROWS; row += 32)
                all_count &= step.counts[row] = head.counts(first_key + row);
            all_count = __all_sync(ALL_LANES, all_count);
        }
        if (lane() == 0)
            step.is_v = is_v, step.all_count = all_count, step.first_key = head.first + first_key,
            step.rows = rows;
    }

    __device__ void fetch_summary(const vea_head_summary &summary, bool is_v) {
        auto &step = pipeline.steps[at.slot];
        const auto quad = [](const float *first) { return __ldcg(reinterpret_cast<const float4 *>(first)); };

#pragma unroll 1
        for (int channel = 4 * lane(); channel < Runs * RUN; channel += 128) {
            const bool has_factors = is_v || launch.q_recipe.factors;
            const float4 mean = is_v ? float4{} : quad(summary.means[0] + channel),
                         factors = has_factors ? quad(summary.factors[is_v] + channel) : float4{};
            reinterpret_cast<float4 &>(step.mean[channel]) = mean;
            reinterpret_cast<float4 &>(step.factors[channel]) = factors;
        }
    }

    // The first item starts before the last kernel has ended.
    __device__ void fetch_item(uint32_t item, bool has_waited) {
        const uint32_t flat_head = item / fused.progress.goal,
                       in_head = item - flat_head * fused.progress.goal;
        const int piece = in_head >> fused.parts_k_and_v;
        const uint32_t batch = flat_head / launch.kv_heads;
        const Head head(launch, job, K,
                        vea_sequence_of_piece(&launch.mask, launch.mask.cu_seqlens_k, batch, piece, ROWS),
                        flat_head - batch * launch.kv_heads);
        // It is negative or past the end if packing left the piece empty.
        const int first_key = (piece - vea_first_piece(&launch.mask, head.sequence, head.first, ROWS)) * ROWS;
        const vea_head_summary &summary = job.summaries[head.sequence * launch.kv_heads + head.head];
        const int last = fused.parts_k_and_v ? in_head % 2 : 1;
        const bool has_one_tile = fused.parts_k_and_v || job.keeps_qk ||
                                  (has_waited && launch.guard.blocks && __ldcg(&summary.reasons));
#pragma unroll 1
        for (int is_v = has_one_tile ? last : 0; is_v <= last; is_v++) {
            auto &step = pipeline.steps[at.slot];
            pipeline.ring.wait_empty(at);
            if (lane() == 0)
                step.stops = false, step.flat_head = flat_head, step.piece = piece,
                step.ends_item = is_v == last;
            fetch_tile(head, is_v, first_key);
            wait_for_last_kernel(); // which makes the summaries; the tile is on its way meanwhile
            fetch_summary(summary, is_v);
            send();
        }
    }

    __device__ void send_no_tile(bool is_v, bool stops) {
        auto &step = pipeline.steps[at.slot];
        pipeline.ring.wait_empty(at);
        if (lane() == 0) {
            step.stops = stops, step.is_v = is_v, step.all_count = true, step.ends_item = false;
            step.flat_head = step.piece = step.rows = 0;
        }
        send();
    }

    __device__ void run(int number) {
        // The first pass through a worker's code takes three times as long as later ones. So two of the
        // pipelines warm the instruction cache while the summaries are made.
        if (number > 0 && !(number == 2 && job.keeps_qk))
            send_no_tile(number == 1, false);
        // SMs differ in speed by a quarter, so only the first items are dealt.
        const uint32_t items = fused.heads * fused.progress.goal, dealt = PIPELINES * gridDim.x;
        for (uint32_t item = number * gridDim.x + blockIdx.x; item < items;) {
            fetch_item(item, item >= dealt);
            item = items <= dealt ? items : uniform(lane() == 0 ? dealt + atomicAdd(job.tickets, 1) : 0);
        }
        send_no_tile(false, true);
    }
};

template <bool Bf16, int Runs>
__device__ void work(Pipeline<Bf16, Runs> &pipeline, const vea_launch &launch, const vea_quantize_job &job,
                     int number) {
    Worker<Bf16, Runs> worker{
        {1 + number, static_cast<int>(threadIdx.x % CODER_THREADS), pipeline.exchanged}, launch, job};
    Cursor<Pipeline<Bf16, Runs>::SLOTS> at;
    Cursor<Pipeline<Bf16, Runs>::SIGNALS> signal_at;
    for (bool stops = false; !stops; at.advance()) {
        pipeline.ring.wait_full(at);
        const auto &step = pipeline.steps[at.slot];
        stops = step.stops;
        if (!stops)
            worker.code(step, pipeline.tiles[at.slot]);
        if (stops || step.ends_item) {
            pipeline.signals.wait_empty(signal_at);
            if (worker.thread == 0)
                pipeline.signalled_heads[signal_at.slot] = stops ? -1 : step.flat_head;
            pipeline.signals.full[signal_at.slot].arrive();
            signal_at.advance();
        }
        pipeline.ring.empty[at.slot].arrive();
    }
}

template <bool Bf16, int Runs>
__device__ void signal_progress(Pipeline<Bf16, Runs> &pipeline, const vea_fused_job &fused) {
    wait_for_last_kernel(); // which cleared the counts, for attention too
    let_next_kernel_start();
    for (Cursor<Pipeline<Bf16, Runs>::SIGNALS> at;; at.advance()) {
        pipeline.signals.wait_full(at);
        const int head = pipeline.signalled_heads[at.slot];
        if (head < 0)
            return;
        pipeline.signals.empty[at.slot].arrive();
        raise_count(vea_count_of(&fused.progress, head));
    }
}

template <bool Bf16, int Runs>
__device__ void run_pipelines(const vea_launch &launch, const vea_quantize_job &job,
                              const vea_fused_job &fused) {
    using OwnPipeline = Pipeline<Bf16, Runs>;
    static_assert(PIPELINES * sizeof(OwnPipeline) <= VEA_FUSED_SHARED_BYTES);
    extern __shared__ __align__(1024) char pipelines_memory[];
    const int warp = uniform(threadIdx.x / 32), helper = warp - 4 * PIPELINES;
    const int number = helper < 0 ? warp / 4 : min(helper % 4, PIPELINES - 1);
    OwnPipeline &pipeline = reinterpret_cast<OwnPipeline *>(pipelines_memory)[number];
    if (helper == number && lane() == 0) {
        prefetch_map(number || job.keeps_qk ? fused.v : fused.k);
        pipeline.ring.init(32, CODER_THREADS);
        pipeline.signals.init(CODER_THREADS, 1);
        show_to_async_proxy();
    }
    __syncthreads();
    if (helper < 0) {
        grow_registers<120>();
        work(pipeline, launch, job, number);
    } else {
        shrink_registers<56>();
        if (helper == number)
            Loader<Bf16, Runs>{pipeline, launch, job, fused}.run(number);
        else if (helper == 4 + number && lane() == 0)
            signal_progress(pipeline, fused);
    }
}

} // namespace vea::quantize

#define KERNEL(type, is_bf16, runs) \
    extern "C" __global__ __launch_bounds__(VEA_FUSED_THREADS, 1) void vea_fused_##type##_##runs( \
        const __grid_constant__ vea_launch launch, const __grid_constant__ vea_quantize_job job, \
        const __grid_constant__ vea_fused_job fused) { \
        vea::quantize::run_pipelines<is_bf16, runs>(launch, job, fused); \
    }

KERNEL(bf16, true, 16)
KERNEL(bf16, true, 8)
KERNEL(bf16, true, 32)
KERNEL(f16, false, 8)
KERNEL(f16, false, 16)
KERNEL(f16, false, 32)
