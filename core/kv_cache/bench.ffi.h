/* Timing a step of a cache, for the variant "decode". */

/* The cache is cropped to `lengths` before each sample. It needs room for the step, and for 64 tokens. */
vea_status vea_kv_bench(const vea_kv_cache *cache, const vea_kv_step *step, const vea_tensor *lengths,
                        const vea_bench_options *options, vea_timing *timing);
