#ifndef VEA_SYSTEM_ATOMIC_FILE_H
#define VEA_SYSTEM_ATOMIC_FILE_H

#include "vea.h"

#include <stdio.h>

/* For libraries that write and seek by themselves. vea_atomic_close notices their failures, and closes it. */
FILE *vea_atomic_stream(vea_atomic_file *file);

#endif
