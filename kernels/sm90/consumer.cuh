// A warpgroup that takes one block of 64 rows through its tiles: QK, softmax and PV in turn. The overlap
// comes from its siblings, which keep the tensor cores busy while it does its softmax.
#pragma once

#include <type_traits>

#include "sm90/logits.cuh"
#include "sm90/queries.cuh"
#include "sm90/results.cuh"

namespace vea::hopper {

// With long rows of Q the consumers go one at a time, in a ring. Left alone they fall into step, and then the
// tensor cores idle while all of them crowd the ALUs.
template <typename S> struct Turn {
    int consumer;

    __device__ void take() const {
        if (S::TAKES_TURNS)
            asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
    }

    __device__ void pass() const {
        if (S::TAKES_TURNS)
            asm volatile("bar.arrive %0, 256;" ::"r"(consumer == S::CONSUMERS - 1 ? 1 : 2 + consumer)
                         : "memory");
    }
};

template <typename S> struct Block {
    using Score = std::conditional_t<S::WIDE, float, int>;
    using StageCursor = Cursor<S::STAGES>;
    static constexpr bool CAPTURES = S::BUILD == Build::CAPTURE;

    Shared<S> &shared;
    const vea_launch &launch;
    const hopper_plan &plan;
    const int consumer, job_slot;
    const int q_slot = codes_q<S>(launch) ? 2 * S::CODES_APART : S::Q_SLOTS > 1 ? job_slot : 0;

    Rows rows;
    float ro[S::V_DIM / 2]; // indexed as Scores, with channels for columns

    __device__ const typename Shared<S>::Job &job() const {
        return shared.jobs[job_slot];
    }

    __device__ const BlockPlace &place() const {
        return job().place.blocks[consumer];
    }

    __device__ static int row_in_block(int s) {
        return first_row_of(fresh_thread()) + 8 * s;
    }

    __device__ RowPlace row(int s) const {
        return {plan, row_in_block(s)};
    }

    // ---- Checkpoints ----

    __device__ Recorder<S::BUILD> recorder(int s) const {
        return {launch, job().place.sequence.batch, place().head + row(s).head, 0};
    }

    __device__ int64_t record_place(int s, int slot) const {
        const int own = row(s).row, first = job().place.sequence.first_row + place().first_row;
        return own < place().rows ? recorder(s).place(shared.steps[slot].tile, first + own) : -1;
    }

    __device__ void stamp(int slot, Stamp which) const {
        if (S::BUILD != Build::PLAIN && fresh_thread() % 128 == 0)
            shared.stamps[slot][consumer][which] = clock64();
    }

    __device__ void record_scores(const Scores<Score> &scores, const uint32_t (&seen)[2], int slot) const {
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const int64_t at = record_place(s, slot);
            const auto score = [&](int j) {
                return seen[s] >> j & 1 ? static_cast<float>(scores[place_of(s, j)]) : minus_infinity();
            };
#pragma unroll
            for (int j = 0; j < LANE_KEYS; j += 2)
                recorder(s).two(launch.capture.qk, at, TILE_KEYS, key_of_bit(j, fresh_thread() % 4), score(j),
                                score(j + 1));
        }
    }

    template <int Count>
    __device__ void record_piece(const float (&pv)[Count], int first_channel, int slot) const {
        const float v_unit = shared.v_changes[slot][consumer].unit;
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const int64_t at = record_place(s, slot);
#pragma unroll
            for (int i = 2 * s; i < PIECE / 2; i += 4) {
                const int channel = first_channel + i / 4 * 8 + 2 * (fresh_thread() % 4);
                const float *total = &ro[first_channel / 2 + i];
                recorder(s).two(static_cast<float *>(launch.capture.pv), at, launch.v_dim, channel,
                                __fmul_rn(pv[i], v_unit), __fmul_rn(pv[i + 1], v_unit));
                recorder(s).two(launch.capture.ro, at, launch.v_dim, channel, __fmul_rn(total[0], v_unit),
                                __fmul_rn(total[1], v_unit));
            }
        }
    }

    __device__ void record_weights(const Codes &p, int slot) const {
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const Recorder<S::BUILD> record = recorder(s);
            const int64_t at = record_place(s, slot);
            const int64_t kept_at = rows.is_second == s ? at : -1;
            record.one(launch.capture.m, kept_at, 1, fresh_thread() % 4 / 2, rows.m());
            record.one(launch.capture.rescale, kept_at, 1, fresh_thread() % 4 / 2, rows.rescale);
            record.one(launch.capture.d, kept_at, 1, fresh_thread() % 4 / 2, rows.d);
#pragma unroll
            for (int step = 0; step < TILE_KEYS / 32; step++) {
                record.p_word(at, TILE_KEYS, 32 * step + 2 * (fresh_thread() % 4), s ? p[step].y : p[step].x);
                record.p_word(at, TILE_KEYS, 32 * step + 16 + 2 * (fresh_thread() % 4),
                              s ? p[step].w : p[step].z);
            }
        }
    }

    // ---- A job ----

    __device__ void sync_warps() const {
        asm volatile("bar.sync %0, 128;" ::"r"(1 + S::CONSUMERS + consumer) : "memory");
    }

    __device__ void code_q(float2 &scales) const {
        Queries<S> queries(shared.q[consumer]);
        if (!S::CODES_APART)
            sync_warps();
        queries.code(shared.q[consumer][q_slot], job().place, place().rows, launch, plan, scales);
        show_to_async_proxy();
        sync_warps();
    }

    __device__ void start(Cursor<JOB_SLOTS> job_at) {
        float2 &q_scale = shared.jobs[job_slot].q_scale[consumer][fresh_thread() % 128 / 4];
        shared.q_rings[consumer].wait_full(q_cursor<S>(launch, job_at));
        if (launch.q_recipe.factors)
            shared.quantized[job_slot].wait(job_at.lap);
        if constexpr (!S::WIDE)
            if (codes_q<S>(launch) && uniform(place().rows) > 0)
                code_q(q_scale);
        if (S::CODES_APART && codes_q<S>(launch))
            shared.q_rings[consumer].empty[0].arrive();
        shared.job_ring.wait_full(job_at);
        const float own = rows.own(q_scale.x, q_scale.y);
        rows.d = __fmul_rn(own, 0); // a NaN scale must reach lse, and P cannot carry it
        __syncwarp();
        if (const int s = fresh_thread() % 4; s < 2)
            (&q_scale.x)[s] = __fmul_rn(own, __fmul_rn(launch.log2_scale, CODES_PER_OCTAVE));
        __syncwarp();
#pragma unroll
        for (float &total : ro) // volatile, or the zeros take registers while Q is coded
            asm volatile("mov.b32 %0, 0;" : "=f"(total));
    }

    template <Input In> __device__ void start_scores(Scores<Score> &scores, int slot) const {
        // Or the compiler keeps the 16 descriptors of the widest Q for the whole kernel.
        const int own = S::ROW_BYTES == 512 ? uniform(unhoisted(consumer)) : consumer;
        wgmma_begin();
#pragma unroll
        for (int byte = 0; byte < S::ROW_BYTES; byte += 32) {
            const int panel = byte / S::WIDTH, within = byte % S::WIDTH;
            wgmma<In>(scores, shared.q[own][q_slot][panel].operand(0, within),
                      shared.k[S::K_SLOTS > 1 ? slot : 0][panel].operand(0, within), byte == 0);
        }
        wgmma_commit();
    }

    // `meanwhile` runs while the tensor cores do.
    template <typename Work>
    __device__ void find_scores(Scores<Score> &scores, float (&slope)[2], int slot, Work meanwhile) const {
        stamp(slot, QK_STAMP);
        const auto multiply = [&](auto input) {
            start_scores<decltype(input)::value>(scores, slot);
            meanwhile();
            const uint32_t thread = fresh_thread();
            const float k_scale = shared.steps[slot].k_scale[S::WIDE ? 0 : thread % 4];
            const float2 of_rows = job().q_scale[consumer][thread % 128 / 4];
            slope[0] = __fmul_rn(of_rows.x, k_scale);
            slope[1] = __fmul_rn(of_rows.y, k_scale);
            wgmma_wait(scores);
        };
        if constexpr (!S::WIDE)
            multiply(std::integral_constant<Input, Input::INT8>{});
        else if (launch.wide_k.type == VEA_FLOATS_BF16)
            multiply(std::integral_constant<Input, Input::BF16>{});
        else
            multiply(std::integral_constant<Input, Input::F16>{});
        if (S::K_SLOTS == 1)
            shared.k_free.arrive();
    }

    // The last piece of the channels has four more results, from the ones: the row sums of P.
    template <int Count>
    __device__ void start_piece(float (&pv)[Count], const Codes &p, int slot, int first_channel) const {
#pragma unroll
        for (int step = 0; step < TILE_KEYS / 32; step++)
            wgmma(pv, p[step], shared.v[slot].operand(first_channel, 32 * step), step == 0);
        wgmma_commit();
    }

    // What the totals of the thread's two rows are multiplied by.
    __device__ float2 kept_shares(int slot) const {
        const float change = shared.v_changes[slot][consumer].factor;
        return {__fmul_rn(Rows::of_row(rows.rescale, 0), change),
                __fmul_rn(Rows::of_row(rows.rescale, 1), change)};
    }

    template <int Count>
    __device__ void add_piece(const float (&pv)[Count], float2 kept, int slot, int first_channel) {
#pragma unroll
        for (int i = 0; i < PIECE / 2; i++)
            ro[first_channel / 2 + i] =
                __fmaf_rn(ro[first_channel / 2 + i], i / 2 % 2 ? kept.y : kept.x, pv[i]);
        if constexpr (Count > PIECE / 2)
            rows.d = __fmaf_rn(rows.d, rows.rescale, rows.own(pv[Count - 4], pv[Count - 2]));
        if constexpr (CAPTURES)
            record_piece(pv, first_channel, slot);
    }

    // If Overlaps, the last piece is multiplied while the one before it is added, which takes every register.
    // `meanwhile` runs once the first is under way.
    template <bool Overlaps, typename Work>
    __device__ void add_values(const Codes &p, int slot, Work meanwhile) {
        constexpr int LAST = S::V_DIM - PIECE, OVERLAPPED = Overlaps && LAST > 0 ? LAST - PIECE : LAST;
        stamp(slot, PV_STAMP);
        const float2 kept = kept_shares(slot);
        float pv[PIECE / 2], last[PIECE / 2 + 4];
        // The condition holds unless V is narrow. As a branch it keeps ptxas from starting more pieces at
        // once.
#pragma unroll
        for (int channel = 0; channel < OVERLAPPED; channel += PIECE) {
            if (channel < launch.v_dim) {
                wgmma_begin();
                start_piece(pv, p, slot, channel);
                wgmma_wait(pv);
                add_piece(pv, kept, slot, channel);
            }
        }
        wgmma_begin();
        if constexpr (OVERLAPPED < LAST)
            start_piece(pv, p, slot, OVERLAPPED);
        meanwhile();
        start_piece(last, p, slot, LAST);
        if constexpr (OVERLAPPED < LAST) {
            wgmma_wait<1>(pv);
            add_piece(pv, kept, slot, OVERLAPPED);
        }
        wgmma_wait(last);
        add_piece(last, kept, slot, LAST);
        if constexpr (CAPTURES)
            record_weights(p, slot);
        release(slot);
    }

    __device__ void release(int slot) const {
        stamp(slot, END_STAMP);
        shared.stage_ring.empty[slot].arrive();
    }

    template <bool Masked>
    __device__ void weigh(Scores<Score> &scores, const float (&slope)[2], const uint32_t (&seen)[2],
                          Codes &p) {
        if constexpr (S::WIDE) {
            if (Masked)
                hide(scores, seen);
            // A slope of 0 would make NaN of a hidden key.
            weigh_floats(scores, {higher(slope[0], 0x1p-149f), higher(slope[1], 0x1p-149f)}, rows, p);
        } else {
            weigh_integers<Masked>(scores, slope, seen, rows, p);
        }
    }

    // The usual tile, which needs no word from the loader.
    __device__ void add_full_tile(StageCursor at) {
        const Turn<S> turn{consumer};
        Scores<Score> scores;
        Codes p;
        float slope[2];
        shared.stage_ring.wait_full(at);
        find_scores(scores, slope, at.slot, [] {});
        if (!S::TURNS_AT_PV)
            turn.take();
        pin(scores);
        stamp(at.slot, SOFTMAX_STAMP);
        weigh<false>(scores, slope, {}, p);
        pin(p);
        S::TURNS_AT_PV ? turn.take() : turn.pass();
        add_values<true>(p, at.slot, [&] {
            if (S::TURNS_AT_PV)
                turn.pass();
        });
    }

    // The narrowest head has the registers to start a tile's QK before it adds the last tile's PV.
    __device__ void add_full_tiles_ahead(StageCursor &at, int &step, int end) {
        Scores<Score> scores;
        Codes p;
        float slope[2], pv[PIECE / 2 + 4];
        const auto find_weights = [&] {
            stamp(at.slot, SOFTMAX_STAMP);
            weigh<false>(scores, slope, {}, p);
            pin(p);
        };
        shared.stage_ring.wait_full(at);
        find_scores(scores, slope, at.slot, [] {});
        for (; step < end - 1; step++) {
            find_weights();
            const int slot = at.slot;
            const float2 kept = kept_shares(slot);
            stamp(slot, PV_STAMP);
            at.advance();
            shared.stage_ring.wait_full(at);
            wgmma_begin();
            start_piece(pv, p, slot, 0);
            find_scores(scores, slope, at.slot, [&] {
                wgmma_wait<1>(pv);
                add_piece(pv, kept, slot, 0);
                release(slot);
            });
        }
        find_weights();
        add_values<true>(p, at.slot, [] {});
        step++, at.advance();
    }

    __device__ void find_seen_keys(uint32_t (&seen)[2], int tile) const {
        const int plane = place().hides_faint ? VEA_NOT_FAINT_PLANE : VEA_FINITE_PLANE;
#pragma unroll
        for (int s = 0; s < 2; s++) {
            const RowPlace own = row(s);
            seen[s] = seen_keys<1>(launch, own.band(place(), job().place.sequence.keys),
                                   job().place.sequence.batch, place().head + own.head,
                                   place().first_row + own.row, tile, fresh_thread() % 4, plane)
                          .words[0];
        }
    }

    __device__ int64_t bias_offset(int row_in_block, int key) const { // such a block holds one head
        return offset_in(launch.mask.bias.stride, job().place.sequence.batch, place().head,
                         place().first_row + row_in_block, key);
    }

    // Each lane of a quad asks for a quarter of its rows' keys.
    __device__ void prefetch_bias(int tile) const {
        const vea_floats &bias = launch.mask.bias;
        const int key = tile * TILE_KEYS + fresh_thread() % 4 * LANE_KEYS;
#pragma unroll
        for (int s = 0; s < 2; s++)
            if (const int own = row_in_block(s); own < place().rows && key < launch.kv_len)
                asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const char *>(bias.data) +
                                                              bias_offset(own, key) *
                                                                  (bias.type == VEA_FLOATS_F32 ? 4 : 2)));
    }

    // From scaled scores to logits. Those of the hidden keys mean nothing.
    __device__ void transform(Scores<float> &x, const uint32_t (&seen)[2], bool biased, int slot) const {
        const auto key_at = [&](int bit) {
            return shared.steps[slot].tile * TILE_KEYS + key_of_bit(bit, fresh_thread() % 4);
        };
        if (launch.key_offset) {
            for_each_slice(x, [&](float(&slice)[SLICE], int s, int first) {
                const vea_sequence &sequence = job().place.sequence;
                const int64_t flat_head = sequence.batch * launch.heads + place().head + row(s).head;
                const float *offsets =
                    launch.key_offset + flat_head * launch.kv_len + sequence.first_key + key_at(first);
                add_nats(slice, seen[s] >> first, [&](int key) { return __ldg(offsets + key); });
            });
        }
#pragma unroll
        for (int s = 0; s < 2 && plan.cap > 0; s++) {
            const RowPlace own = row(s);
            const float offset = launch.lse_offset && own.row < place().rows
                                     ? launch.lse_offset[own.flat_row(launch, place())]
                                     : 0;
#pragma unroll
            for (int j = 0; j < LANE_KEYS; j++)
                x[place_of(s, j)] = capped(__fmaf_rn(offset, CODES_PER_NAT, x[place_of(s, j)]), plan);
        }
        if (biased) {
            for_each_slice(x, [&](float(&slice)[SLICE], int s, int first) {
                add_bias(slice, seen[s] >> first, launch.mask.bias,
                         bias_offset(row_in_block(s), key_at(first)));
            });
        }
    }

    // Making logits takes more registers than there are, so some totals wait where the output will pass
    // later.
    template <bool Parks> __device__ void park_totals() {
        const uint32_t thread = fresh_thread(),
                       place = shared_address(shared.out[thread / 32 - 4]) + thread % 32 * 16;
        if (Parks)
            wait_for_stored_boxes();
#pragma unroll
        for (int i = 0; i < 16; i += 4) {
            if (Parks)
                asm volatile("st.volatile.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(place + 128 * i),
                             "f"(ro[i]), "f"(ro[i + 1]), "f"(ro[i + 2]), "f"(ro[i + 3])
                             : "memory");
            else
                asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                             : "=f"(ro[i]), "=f"(ro[i + 1]), "=f"(ro[i + 2]), "=f"(ro[i + 3])
                             : "r"(place + 128 * i)
                             : "memory");
        }
    }

    __device__ void add_any_tile(StageCursor at) {
        const Turn<S> turn{consumer};
        shared.stage_ring.wait_full(at);
        const uint32_t kinds = uniform(shared.steps[at.slot].kinds);
        const int kind = Step::kind(kinds, consumer);
        const bool in_turns = kinds & Step::IN_TURNS;
        if (kind == VEA_SKIPPED_TILE) {
            if (S::K_SLOTS == 1)
                shared.k_free.arrive();
            if (in_turns) {
                turn.take();
                turn.pass();
            }
            shared.stage_ring.empty[at.slot].arrive();
            return;
        }

        const bool transforms = kind == VEA_BIASED_TILE || transforms_all(launch, plan);
        Scores<Score> scores;
        Codes p;
        float slope[2];
        uint32_t seen[2] = {~0u, ~0u};
        if (kind == VEA_BIASED_TILE)
            prefetch_bias(shared.steps[at.slot].tile);
        find_scores(scores, slope, at.slot, [&] {
            if (kind != VEA_FULL_TILE || launch.key_offset)
                find_seen_keys(seen, shared.steps[at.slot].tile);
        });
        if constexpr (CAPTURES)
            record_scores(scores, seen, at.slot);
        const auto in_turn = [&](auto &values, auto work) {
            if (in_turns)
                turn.take();
            pin(values);
            stamp(at.slot, SOFTMAX_STAMP);
            work();
            pin(p);
            if (in_turns)
                turn.pass();
        };
        if (transforms) {
            Scores<float> x;
            park_totals<true>();
#pragma unroll
            for (int i = 0; i < 2 * LANE_KEYS; i++)
                x[i] = __fmul_rn(static_cast<float>(scores[i]), slope[i / 2 % 2]);
            transform(x, seen, kind == VEA_BIASED_TILE, at.slot);
            if (kind != VEA_FULL_TILE)
                hide(x, seen);
            in_turn(x, [&] { weigh_floats(x, {1, 1}, rows, p); });
            park_totals<false>();
        } else if (kind == VEA_FULL_TILE) {
            in_turn(scores, [&] { weigh<false>(scores, slope, seen, p); });
        } else {
            in_turn(scores, [&] { weigh<true>(scores, slope, seen, p); });
        }
        add_values<false>(p, at.slot, [] {});
    }

    // One run of full tiles is known by its count.
    __device__ void add_tiles(StageCursor &at) {
        const auto &all = job().place;
        const bool has_run =
            !CAPTURES && !transforms_all(launch, plan) && place().full.from < place().full.to;
        const int run_from = uniform(has_run ? place().full.from - all.tiles.from : -1);
        for (int step = 0; step < uniform(all.steps);) {
            if (step == run_from) {
                const int end = uniform(place().full.to - all.tiles.from);
                if constexpr (S::RUNS_AHEAD)
                    add_full_tiles_ahead(at, step, end);
                else
                    for (; step < end; step++, at.advance())
                        add_full_tile(at);
            } else {
                add_any_tile(at);
                step++, at.advance();
            }
        }
    }

    __device__ void finish() const {
        const float v_unit = place().v_unit.size, d = __fmaf_rn(v_unit, 0, rows.d); // a NaN must reach lse
        Results<S>{launch, plan, job(), place(), ro, v_unit}.store(d, rows.m(),
                                                                   shared.out[fresh_thread() / 32 - 4]);
    }
};

template <typename S>
__device__ void consume(Shared<S> &shared, const vea_launch &launch, const hopper_plan &plan, int consumer) {
    Cursor<S::STAGES> at;
    const Turn<S> turn{consumer};
    if (consumer == S::CONSUMERS - 1)
        turn.pass();
    for (Cursor<JOB_SLOTS> job_at;; job_at.advance()) {
        shared.placed[job_at.slot].wait(job_at.lap);
        if (uniform(shared.jobs[job_at.slot].place.steps) < 0)
            break;
        Block<S> block{shared, launch, plan, consumer, static_cast<int>(job_at.slot)};
        block.start(job_at);
        block.add_tiles(at);
        if (!(S::CODES_APART && codes_q<S>(launch)))
            shared.q_rings[consumer].empty[q_cursor<S>(launch, job_at).slot].arrive();
        if (uniform(block.place().written_rows) > 0)
            block.finish();
        shared.job_ring.empty[job_at.slot].arrive();
    }
    wait_for_stored_boxes();
    if (consumer == 0)
        turn.take(); // leaves no barrier half arrived at
}

} // namespace vea::hopper
