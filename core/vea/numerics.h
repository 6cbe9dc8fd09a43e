/* Part of vea.h: the FP64 truth, and the CPU's settings. */

/* FP64 attention of the selection (NULL for all; `tiles` is unused), computed on `device`. Makes `out`,
 * f64 in the layout of q, and `lse`, f64 [batch, head, row], both on that device. */
vea_status vea_exact(const vea_problem *problem, const vea_selection *only, vea_device device,
                     vea_tensor *out, vea_tensor *lse);

/* ---- How the CPU computes. No result depends on these settings. ---- */

/* Each path needs what the ones before it need. */
typedef enum vea_cpu_path {
    VEA_CPU_PLAIN = 0,
    VEA_CPU_AVX2,
    VEA_CPU_AVX512, /* with VNNI */
    VEA_CPU_PATH_COUNT
} vea_cpu_path;

const char *vea_cpu_path_name(vea_cpu_path path);
vea_cpu_path vea_cpu_best_path(void);

/* For the whole process; at first, the best one. */
vea_cpu_path vea_cpu_path_in_use(void);
vea_status vea_cpu_use_path(vea_cpu_path path);

/* For calls from this thread; at first, what OMP_NUM_THREADS says, or one for each processor. */
int32_t vea_cpu_threads(void);
vea_status vea_cpu_use_threads(int32_t threads);
