/* Child processes, channels to them, and temporary folders. */

typedef struct vea_child {
    const char **words;    /* the program, found on the PATH, and its arguments; ends with NULL */
    const char **settings; /* "NAME=VALUE" to set and "NAME" to unset; ends with NULL */
    const char *folder;    /* NULL: the current one */
    const char *input_path, *output_path, *error_path; /* NULL: this process's own */
    double timeout;                                    /* in seconds; 0: none */
} vea_child;

typedef struct vea_child_result {
    int32_t status; /* 128 + the signal if one ended it; 127 if it could not start */
    int32_t signal;
    bool timed_out;
} vea_child_result;

/* Waits for the child. A timeout or an interrupt kills it, with the processes that it started. */
vea_status vea_run_child(const vea_child *child, vea_child_result *result);

/* Starts a child that lives no longer than this process. Its stdin is the other end of `channel`, a socket,
 * and its stdout is by default this process's stderr. */
vea_status vea_start_server(const vea_child *child, int32_t *channel, int32_t *server_pid);

/* Kills that child unless it has ended, and says how it ended. */
void vea_stop_server(int32_t pid, vea_child_result *result);

/* Makes a new channel, and sends its other end down `server`. */
vea_status vea_channel_open(int32_t server, int32_t *channel);

typedef enum vea_transfer { VEA_MOVED = 0, VEA_CLOSED, VEA_TIMED_OUT } vea_transfer;

/* Sends or receives all the bytes. A `timeout` of 0 is none. */
vea_status vea_channel_move(int32_t channel, bool sends, void *bytes, size_t count, double timeout,
                            vea_transfer *transfer);
void vea_channel_close(int32_t channel);

/* Replaces the XXXXXX at the end of `pattern`. */
vea_status vea_make_temporary_folder(char *pattern);
