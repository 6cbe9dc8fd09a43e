/* Part of vea.h: what GPUs there are. */

typedef struct vea_gpu_info {
    char name[256];
    int32_t architecture; /* 90 for sm_90 */
    int32_t multiprocessors;
    int32_t clock_khz;
    int32_t driver_version; /* the newest CUDA that the driver runs: 13000 for 13.0 */
    int64_t memory_bytes, free_bytes, l2_bytes;
} vea_gpu_info;

/* The nvcc version that compiled the kernels (13000 for 13.0), or 0 in a build with the CPU models only. */
int32_t vea_cuda_version(void);

/* The GPUs that this build has kernels for, as VEA_GPUS names them: "89 90a", or "" for none. */
const char *vea_built_gpus(void);

/* Fails, and says why, where there is no usable GPU. */
vea_status vea_gpu_count(int32_t *count);

vea_status vea_gpu_query(int32_t index, vea_gpu_info *info);

/* Waits for the stream (NULL is the default one), and reports a kernel's fault. */
vea_status vea_gpu_synchronize(int32_t index, void *stream);
