// K and V's quantizer for large calls on Hopper. One launch surveys, summarises and codes the heads in turn.
// A count for each head says how far it has got, so attention can start on the first heads meanwhile.
//
// A block fills an SM, and has three crews that share nothing:
//   a fetcher takes the next item of work, and brings its tiles into shared memory;
//   a worker of four warps surveys or codes them;
//   a herald raises the head's count, which takes a fence that the worker should not wait for.
// An item waits only for items with earlier tickets, which running blocks hold. With `one_pass` the launch
// before has made the summaries, so no item waits for another, and they are dealt in turn.
#include "common/chain.cuh"
#include "quantize/flow_tile.cuh"

namespace vea::quantize {

constexpr int CREWS = VEA_FLOW_CREWS;
static_assert(VEA_FLOW_THREADS == (CREWS + 2) * WORKER_THREADS, "fetchers and heralds have a warpgroup each");

template <bool Bf16, int Runs> struct Crew {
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
    __device__ Item(const vea_flow &flow, uint32_t ticket) {
        const auto before = [&](int round) {
            uint32_t tickets = 0;
#pragma unroll
            for (int stage = 0; stage < VEA_FLOW_STAGES; stage++)
                tickets += flow.items[stage] * vea_clamp(round - flow.lags[stage], 0, flow.heads);
            return tickets;
        };
        int round = 0;
        for (int stride = 1 << (31 - __clz(flow.heads + flow.lags[VEA_FLOW_STAGES - 1])) / 5 * 5; stride;
             stride /= 32)
            round +=
                stride * (__popc(__ballot_sync(ALL_LANES, before(round + lane() * stride) <= ticket)) - 1);
        index = ticket - before(round);
#pragma unroll
        for (int stage = 0; stage < VEA_FLOW_STAGES && task == Task::STOP; stage++) {
            flat_head = round - flow.lags[stage];
            const int items = flat_head >= 0 && flat_head < flow.heads ? flow.items[stage] : 0;
            if (index < items)
                task = static_cast<Task>(stage);
            else
                index -= items;
        }
    }
};

template <bool Bf16, int Runs> struct Fetcher {
    using OwnCrew = Crew<Bf16, Runs>;

    OwnCrew &crew;
    const vea_launch &launch;
    const vea_quantize_job &job;
    const vea_flow &flow;
    Cursor<OwnCrew::SLOTS> at;

    __device__ auto &open(Task task, int flat_head, int piece, bool ends_item) {
        auto &step = crew.steps[at.slot];
        crew.ring.wait_empty(at);
        if (lane() == 0)
            step.task = task, step.flat_head = flat_head, step.piece = piece, step.ends_item = ends_item,
            step.rows = 1;
        return step;
    }

    __device__ void send() {
        crew.ring.full[at.slot].arrive();
        at.advance();
    }

    __device__ void fetch_tile(const Head &head, bool is_v, int first_key, bool codes) {
        auto &step = crew.steps[at.slot];
        const int rows = first_key < 0 ? 0 : head.extent - first_key;
        if (lane() == 0 && rows > 0) {
            expect_bytes(crew.ring.full[at.slot], sizeof crew.tiles[0]);
            for (int run = 0; run < Runs; run += is_v ? PANEL_RUNS : Runs) {
                const Box box{is_v ? flow.v : flow.k, run * RUN, head.first + first_key, head.head,
                              head.batch};
                if (codes)
                    box.fetch_for_last_time(crew.tiles[at.slot][0] + run * ROWS, crew.ring.full[at.slot]);
                else
                    box.fetch(crew.tiles[at.slot][0] + run * ROWS, crew.ring.full[at.slot]);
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
        auto &step = crew.steps[at.slot];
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
                wait_for_count(vea_count_of(&flow.progress, item.flat_head), flow.items[0] + flow.items[1]);
            if (codes)
                fetch_summary(head, is_v);
            send();
        }
    }

    __device__ void order_summary(const Item &item) {
        open(item.task, item.flat_head,
             launch.mask.cu_seqlens_k ? item.index : item.flat_head / launch.kv_heads, true);
        wait_for_count(vea_count_of(&flow.progress, item.flat_head), flow.items[0]);
        send();
    }

    // The first pass through a worker's code takes three times as long as later ones, and the first head
    // waits for each stage in turn. So two crews first run those stages on nothing.
    __device__ void rehearse(Task task, bool is_v) {
        auto &step = open(task, 0, 0, false);
        if (lane() == 0)
            step.rows = 0, step.is_v = is_v, step.all_count = step.sound = true;
        send();
    }

    __device__ void run(int number) {
        if (number > 0 && !(number == 2 && job.keeps_qk))
            rehearse(Task::CODE, number == 1);
        if (!job.one_pass) {
            if (number == 1)
                rehearse(Task::SUMMARISE, false);
            wait_for_last_kernel(); // which cleared the tickets
        }
        for (uint32_t dealt = number * gridDim.x + blockIdx.x;; dealt += CREWS * gridDim.x) {
            const Item item(flow,
                            job.one_pass ? dealt : uniform(lane() == 0 ? atomicAdd(flow.tickets, 1) : 0));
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
__device__ void work(Crew<Bf16, Runs> &crew, const vea_launch &launch, const vea_quantize_job &job,
                     int number) {
    Worker<Bf16, Runs> worker{launch, job, number, static_cast<int>(threadIdx.x % WORKER_THREADS),
                              crew.exchanged};
    Cursor<Crew<Bf16, Runs>::SLOTS> at;
    const auto next_step = [&]() -> const auto & {
        crew.ring.wait_full(at);
        return crew.steps[at.slot];
    };
    for (Task task = Task::SURVEY; task != Task::STOP; crew.done[at.slot].arrive(), at.advance()) {
        const auto &step = next_step();
        task = step.task;
        if (task == Task::SUMMARISE)
            worker.summarise(step, crew.tiles[at.slot]);
        else if (task == Task::CODE)
            worker.code(step, crew.tiles[at.slot]);
        if (task != Task::SURVEY)
            continue;
        for (worker.start_chunk();; crew.done[at.slot].arrive(), at.advance(), next_step()) {
            const auto &own = crew.steps[at.slot];
            if (own.is_v)
                worker.template survey_tile<false>(own, crew.tiles[at.slot]);
            else
                worker.template survey_tile<true>(own, crew.tiles[at.slot]);
            if (own.ends_item)
                break;
        }
        worker.end_chunk(crew.steps[at.slot], crew.tiles[at.slot]);
    }
}

template <bool Bf16, int Runs> __device__ void announce(Crew<Bf16, Runs> &crew, const vea_flow &flow) {
    wait_for_last_kernel(); // which cleared the counts, for attention too
    let_next_kernel_start();
    for (Cursor<Crew<Bf16, Runs>::SLOTS> at;; at.advance()) {
        crew.done[at.slot].wait(at.lap);
        const auto &step = crew.steps[at.slot];
        if (step.task == Task::STOP)
            return;
        uint32_t *count = step.ends_item ? vea_count_of(&flow.progress, step.flat_head) : nullptr;
        crew.ring.empty[at.slot].arrive();
        if (count)
            raise_count(count);
    }
}

template <bool Bf16, int Runs>
__device__ void flow_through(const vea_launch &launch, const vea_quantize_job &job, const vea_flow &flow) {
    using OwnCrew = Crew<Bf16, Runs>;
    static_assert(CREWS * sizeof(OwnCrew) <= VEA_FLOW_SHARED_BYTES);
    extern __shared__ __align__(1024) char crews_memory[];
    const int warp = uniform(threadIdx.x / 32), helper = warp - 4 * CREWS;
    const int number = helper < 0 ? warp / 4 : min(helper % 4, CREWS - 1);
    OwnCrew &crew = reinterpret_cast<OwnCrew *>(crews_memory)[number];
    if (helper == number && lane() == 0) {
        prefetch_map(number || job.keeps_qk ? flow.v : flow.k);
        crew.ring.init(32, 1);
        for (Barrier &barrier : crew.done)
            barrier.init(WORKER_THREADS);
        show_to_async_proxy();
    }
    __syncthreads();
    if (helper < 0) {
        grow_registers<120>();
        work(crew, launch, job, number);
    } else {
        shrink_registers<56>();
        if (helper == number)
            Fetcher<Bf16, Runs>{crew, launch, job, flow}.run(number);
        else if (helper == 4 + number && lane() == 0)
            announce(crew, flow);
    }
}

} // namespace vea::quantize

// Clears the counts, since a workspace may hold anything. With `one_pass`, each row of threads summarises a
// head.
extern "C" __global__ void vea_start_flow(const __grid_constant__ vea_launch launch,
                                          const __grid_constant__ vea_quantize_job job,
                                          const __grid_constant__ vea_flow flow) {
    vea::let_next_kernel_start();
    const int head = blockIdx.x * blockDim.y + threadIdx.y, sequence = head / launch.kv_heads;
    if (head < flow.heads && threadIdx.x == 0)
        *vea_count_of(&flow.progress, head) = 0;
    if (head == 0 && threadIdx.x == 0)
        *launch.counter = *flow.tickets = 0;
    if (job.one_pass && sequence < launch.mask.sequences)
        vea::quantize::ChannelSummary(launch, job, sequence, head % launch.kv_heads, threadIdx.x,
                                      job.channels)
            .store(launch, job, head, threadIdx.x, true, true, job.summaries[head]);
}

#define KERNEL(type, is_bf16, runs) \
    extern "C" __global__ __launch_bounds__(VEA_FLOW_THREADS, 1) void vea_flow_##type##_##runs( \
        const __grid_constant__ vea_launch launch, const __grid_constant__ vea_quantize_job job, \
        const __grid_constant__ vea_flow flow) { \
        vea::quantize::flow_through<is_bf16, runs>(launch, job, flow); \
    }

KERNEL(bf16, true, 16)
KERNEL(bf16, true, 8)
KERNEL(bf16, true, 32)
KERNEL(f16, false, 8)
KERNEL(f16, false, 16)
KERNEL(f16, false, 32)
