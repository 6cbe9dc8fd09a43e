// K and V's quantizer for large calls on Hopper. One launch surveys, summarises and codes the heads in turn.
// A count for each head says how far it has got, so attention can start on the first heads meanwhile.
//
// A block fills an SM, and has three pipelines that share nothing:
//   a loader takes the next item of work, and brings its tiles into shared memory;
//   a worker of four warps surveys or codes them;
//   a signaller raises the head's count, which takes a fence that the worker should not wait for.
// An item waits only for items with earlier tickets, which running blocks hold. With `one_pass` the launch
// before has made the summaries, so no item waits for another, and they are dealt in turn.
#include "common/chain.cuh"
#include "quantize/fused_tile.cuh"

namespace vea::quantize {

constexpr int PIPELINES = VEA_FUSED_PIPELINES;
static_assert(VEA_FUSED_THREADS == (PIPELINES + 2) * WORKER_THREADS,
              "loaders and signallers have a warpgroup each");

template <bool Bf16, int Runs> struct Pipeline {
    using OwnWorker = Worker<Bf16, Runs>;
    using OwnStep = typename OwnWorker::OwnStep;
    static constexpr int SLOTS = 32 / Runs;

    alignas(1024) typename OwnWorker::Tile tiles[SLOTS];
    OwnStep steps[SLOTS];
    Ring<SLOTS> ring;
    Barrier done[SLOTS];
    uint32_t exchanged[2][4];
};

// A chunk of K or V to survey, a sequence to summarise, or a tile of both to code.
struct Item {
    Task task = Task::STOP;
    int flat_head, index;

    // Round r has the surveys of head r, and the summaries and the coding of heads some rounds earlier.
    __device__ Item(const vea_fused_job &fused, uint32_t ticket) {
        const auto before = [&](int round) {
            uint32_t tickets = 0;
#pragma unroll
            for (int stage = 0; stage < VEA_FUSED_STAGES; stage++)
                tickets += fused.items[stage] * vea_clamp(round - fused.lags[stage], 0, fused.heads);
            return tickets;
        };
        int round = 0;
        for (int stride = 1 << (31 - __clz(fused.heads + fused.lags[VEA_FUSED_STAGES - 1])) / 5 * 5; stride;
             stride /= 32)
            round +=
                stride * (__popc(__ballot_sync(ALL_LANES, before(round + lane() * stride) <= ticket)) - 1);
        index = ticket - before(round);
#pragma unroll
        for (int stage = 0; stage < VEA_FUSED_STAGES && task == Task::STOP; stage++) {
            flat_head = round - fused.lags[stage];
            const int items = flat_head >= 0 && flat_head < fused.heads ? fused.items[stage] : 0;
            if (index < items)
                task = static_cast<Task>(stage);
            else
                index -= items;
        }
    }
};

template <bool Bf16, int Runs> struct Loader {
    using OwnPipeline = Pipeline<Bf16, Runs>;

    OwnPipeline &pipeline;
    const vea_launch &launch;
    const vea_quantize_job &job;
    const vea_fused_job &fused;
    Cursor<OwnPipeline::SLOTS> at;

    __device__ auto &open(Task task, int flat_head, int piece, bool ends_item) {
        auto &step = pipeline.steps[at.slot];
        pipeline.ring.wait_empty(at);
        if (lane() == 0)
            step.task = task, step.flat_head = flat_head, step.piece = piece, step.ends_item = ends_item,
            step.rows = 1;
        return step;
    }

    __device__ void send() {
        pipeline.ring.full[at.slot].arrive();
        at.advance();
    }

    __device__ void fetch_tile(const Head &head, bool is_v, int first_key, bool codes) {
        auto &step = pipeline.steps[at.slot];
        const int rows = first_key < 0 ? 0 : head.extent - first_key;
        if (lane() == 0 && rows > 0) {
            expect_bytes(pipeline.ring.full[at.slot], sizeof pipeline.tiles[0]);
            for (int run = 0; run < Runs; run += is_v ? BOX_RUNS : Runs) {
                const Box box{is_v ? fused.v : fused.k, run * RUN, head.first + first_key, head.head,
                              head.batch};
                if (codes)
                    box.fetch_for_last_time(pipeline.tiles[at.slot][0] + run * ROWS,
                                            pipeline.ring.full[at.slot]);
                else
                    box.fetch(pipeline.tiles[at.slot][0] + run * ROWS, pipeline.ring.full[at.slot]);
            }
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

    __device__ void fetch_summary(const Head &head, bool is_v) {
        auto &step = pipeline.steps[at.slot];
        const vea_head_summary &summary = job.summaries[int64_t{head.sequence} * launch.kv_heads + head.head];
        const auto quad = [](const float *first) { return __ldcg(reinterpret_cast<const float4 *>(first)); };
        const int32_t sound = __ldcg(&summary.sound);
#pragma unroll 1
        for (int channel = 4 * lane(); channel < Runs * RUN; channel += 128) {
            const bool has_factors = is_v || launch.q_recipe.factors;
            const float4 mean = is_v ? float4{} : quad(summary.means[0] + channel),
                         factors = has_factors ? quad(summary.factors[is_v] + channel) : float4{};
            reinterpret_cast<float4 &>(step.mean[channel]) = mean;
            reinterpret_cast<float4 &>(step.factors[channel]) = factors;
        }
        if (lane() == 0)
            step.sound = sound;
    }

    // A survey takes a chunk's tiles of one tensor, and coding one tile of each.
    __device__ void fetch_tiles(const Item &item) {
        const bool codes = item.task == Task::CODE, has_k = !job.keeps_qk;
        const int piece = codes ? item.index : item.index >> has_k, piece_keys = codes ? ROWS : CHUNK;
        const int batch = item.flat_head / launch.kv_heads;
        const Head head(
            launch, job, K,
            vea_sequence_of_piece(&launch.mask, launch.mask.cu_seqlens_k, batch, piece, piece_keys),
            item.flat_head - batch * launch.kv_heads);
        // It is negative or past the end if packing left the piece empty.
        int first_key =
            (piece - vea_first_piece(&launch.mask, head.sequence, head.first, piece_keys)) * piece_keys;
        const int filled =
            first_key < 0 ? 1 : vea_clamp((head.extent - first_key + ROWS - 1) / ROWS, 1, CHUNK / ROWS);
        const int tiles = codes ? 1 + has_k : filled;
        bool is_v = !has_k || (!codes && item.index % 2);
#pragma unroll 1
        for (int tile = 0; tile < tiles; tile++, is_v |= codes, first_key += codes ? 0 : ROWS) {
            open(item.task, item.flat_head, piece, tile == tiles - 1);
            fetch_tile(head, is_v, first_key, codes);
            if (job.one_pass) // the tile is on its way meanwhile
                wait_for_last_kernel();
            else if (codes && tile == 0)
                wait_for_count(vea_count_of(&fused.progress, item.flat_head),
                               fused.items[0] + fused.items[1]);
            if (codes)
                fetch_summary(head, is_v);
            send();
        }
    }

    __device__ void order_summary(const Item &item) {
        open(item.task, item.flat_head,
             launch.mask.cu_seqlens_k ? item.index : item.flat_head / launch.kv_heads, true);
        wait_for_count(vea_count_of(&fused.progress, item.flat_head), fused.items[0]);
        send();
    }

    // The first pass through a worker's code takes three times as long as later ones, and the first head
    // waits for each stage in turn. So two pipelines first run those stages on nothing.
    __device__ void warm_up(Task task, bool is_v) {
        auto &step = open(task, 0, 0, false);
        if (lane() == 0)
            step.rows = 0, step.is_v = is_v, step.all_count = step.sound = true;
        send();
    }

    __device__ void run(int number) {
        if (number > 0 && !(number == 2 && job.keeps_qk))
            warm_up(Task::CODE, number == 1);
        if (!job.one_pass) {
            if (number == 1)
                warm_up(Task::SUMMARISE, false);
            wait_for_last_kernel(); // which cleared the tickets
        }
        for (uint32_t dealt = number * gridDim.x + blockIdx.x;; dealt += PIPELINES * gridDim.x) {
            const Item item(fused,
                            job.one_pass ? dealt : uniform(lane() == 0 ? atomicAdd(fused.tickets, 1) : 0));
            if (item.task == Task::STOP)
                break;
            if (item.task == Task::SUMMARISE)
                order_summary(item);
            else
                fetch_tiles(item);
        }
        open(Task::STOP, 0, 0, false);
        send();
    }
};

template <bool Bf16, int Runs>
__device__ void work(Pipeline<Bf16, Runs> &pipeline, const vea_launch &launch, const vea_quantize_job &job,
                     int number) {
    Worker<Bf16, Runs> worker{launch, job, number, static_cast<int>(threadIdx.x % WORKER_THREADS),
                              pipeline.exchanged};
    Cursor<Pipeline<Bf16, Runs>::SLOTS> at;
    const auto next_step = [&]() -> const auto & {
        pipeline.ring.wait_full(at);
        return pipeline.steps[at.slot];
    };
    for (Task task = Task::SURVEY; task != Task::STOP; pipeline.done[at.slot].arrive(), at.advance()) {
        const auto &step = next_step();
        task = step.task;
        if (task == Task::SUMMARISE)
            worker.summarise(step, pipeline.tiles[at.slot]);
        else if (task == Task::CODE)
            worker.code(step, pipeline.tiles[at.slot]);
        if (task != Task::SURVEY)
            continue;
        for (worker.start_chunk();; pipeline.done[at.slot].arrive(), at.advance(), next_step()) {
            const auto &own = pipeline.steps[at.slot];
            if (own.is_v)
                worker.template survey_tile<false>(own, pipeline.tiles[at.slot]);
            else
                worker.template survey_tile<true>(own, pipeline.tiles[at.slot]);
            if (own.ends_item)
                break;
        }
        worker.end_chunk(pipeline.steps[at.slot], pipeline.tiles[at.slot]);
    }
}

template <bool Bf16, int Runs>
__device__ void signal_progress(Pipeline<Bf16, Runs> &pipeline, const vea_fused_job &fused) {
    wait_for_last_kernel(); // which cleared the counts, for attention too
    let_next_kernel_start();
    for (Cursor<Pipeline<Bf16, Runs>::SLOTS> at;; at.advance()) {
        pipeline.done[at.slot].wait(at.lap);
        const auto &step = pipeline.steps[at.slot];
        if (step.task == Task::STOP)
            return;
        uint32_t *count = step.ends_item ? vea_count_of(&fused.progress, step.flat_head) : nullptr;
        pipeline.ring.empty[at.slot].arrive();
        if (count)
            raise_count(count);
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
        pipeline.ring.init(32, 1);
        for (Barrier &barrier : pipeline.done)
            barrier.init(WORKER_THREADS);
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

// Clears the counts, since a workspace may hold anything. With `one_pass`, each row of threads summarises a
// head.
extern "C" __global__ void vea_start_fused(const __grid_constant__ vea_launch launch,
                                           const __grid_constant__ vea_quantize_job job,
                                           const __grid_constant__ vea_fused_job fused) {
    vea::let_next_kernel_start();
    const int head = blockIdx.x * blockDim.y + threadIdx.y, sequence = head / launch.kv_heads;
    if (head < fused.heads && threadIdx.x == 0)
        *vea_count_of(&fused.progress, head) = 0;
    if (head == 0 && threadIdx.x == 0)
        *launch.counter = *fused.tickets = 0;
    if (job.one_pass && sequence < launch.mask.sequences)
        vea::quantize::ChannelSummary(launch, job, sequence, head % launch.kv_heads, threadIdx.x,
                                      job.channels)
            .store(launch, job, head, threadIdx.x, true, true, job.summaries[head]);
}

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
