/* Part of vea.h: the version, errors and interruption. */

/* 10000 * major + 100 * minor + patch. */
enum { VEA_VERSION = 300 };

int32_t vea_version(void);

typedef enum vea_status {
    VEA_OK = 0,
    VEA_INVALID,       /* a wrong argument */
    VEA_UNSUPPORTED,   /* a valid request that this variant, build or GPU cannot serve */
    VEA_OUT_OF_MEMORY, /* host or device */
    VEA_IO_ERROR,
    VEA_DEVICE_ERROR, /* no GPU, an old driver, or a CUDA error */
    VEA_INTERRUPTED
} vea_status;

/* The message of this thread's latest failure. */
const char *vea_last_error(void);

/* While set, long loops stop with VEA_INTERRUPTED. Safe in a signal handler. */
void vea_set_interrupt(bool requested);
