#include "fail.h"

#include "program/process.ffi.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { CANNOT_START = 127, SIGNALLED = 128, LONGEST_NAP_US = 10000, POLL_MS = 50 };

static bool redirect(int descriptor, const char *path, int flags) {
    if (!path)
        return true;
    const int opened = open(path, flags | O_CLOEXEC, 0600);
    return opened >= 0 && dup2(opened, descriptor) >= 0;
}

static _Noreturn void become(const vea_child *child) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL); /* a hung kernel must not outlive its checker */
    for (const char **setting = child->settings; *setting; setting++) {
        if (strchr(*setting, '='))
            putenv((char *)*setting);
        else
            unsetenv(*setting);
    }
    if (redirect(STDIN_FILENO, child->input_path, O_RDONLY) &&
        redirect(STDOUT_FILENO, child->output_path, O_WRONLY | O_CREAT | O_APPEND) &&
        redirect(STDERR_FILENO, child->error_path, O_WRONLY | O_CREAT | O_APPEND) &&
        (!child->folder || chdir(child->folder) == 0))
        execvp(child->words[0], (char *const *)child->words);
    dprintf(STDERR_FILENO, "cannot run %s: %s\n", child->words[0], strerror(errno));
    _exit(CANNOT_START);
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void describe_end(int outcome, vea_child_result *result) {
    result->signal = WIFSIGNALED(outcome) ? WTERMSIG(outcome) : 0;
    result->status = result->signal ? SIGNALLED + result->signal : WEXITSTATUS(outcome);
}

vea_status vea_run_child(const vea_child *child, vea_child_result *result) {
    *result = (vea_child_result){0};
    fflush(NULL);
    const double deadline = seconds_now() + child->timeout;
    const pid_t pid = fork();
    if (pid < 0)
        return vea_fail(VEA_IO_ERROR, "cannot run %s: %s", child->words[0], strerror(errno));
    if (pid == 0)
        become(child);
    setpgid(pid, pid);

    int outcome = 0;
    bool interrupted = false;
    pid_t ended;
    for (useconds_t nap = 100; (ended = waitpid(pid, &outcome, WNOHANG)) == 0;) {
        interrupted = interrupted || vea_interrupt_requested();
        result->timed_out = child->timeout > 0 && seconds_now() > deadline;
        if (interrupted || result->timed_out)
            kill(-pid, SIGKILL);
        usleep(nap);
        nap = nap < LONGEST_NAP_US ? nap + nap / 4 : nap;
    }
    if (ended < 0)
        return vea_fail(VEA_IO_ERROR, "cannot wait for %s: %s", child->words[0], strerror(errno));
    describe_end(outcome, result);
    return interrupted ? vea_fail(VEA_INTERRUPTED, "interrupted") : VEA_OK;
}

static vea_status socket_pair(int ends[2]) {
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return vea_fail(VEA_IO_ERROR, "cannot make a socket: %s", strerror(errno));
    return VEA_OK;
}

vea_status vea_start_server(const vea_child *child, int32_t *channel, int32_t *server_pid) {
    int ends[2];
    VEA_TRY(socket_pair(ends));
    fflush(NULL);
    const pid_t pid = fork();
    if (pid == 0) {
        dup2(ends[1], STDIN_FILENO);
        dup2(STDERR_FILENO, STDOUT_FILENO);
        become(child);
    }
    const int cause = errno;
    close(ends[1]);
    if (pid < 0) {
        close(ends[0]);
        return vea_fail(VEA_IO_ERROR, "cannot run %s: %s", child->words[0], strerror(cause));
    }
    *channel = ends[0];
    *server_pid = pid;
    return VEA_OK;
}

void vea_stop_server(int32_t pid, vea_child_result *result) {
    int outcome = 0;
    kill(pid, SIGKILL);
    while (waitpid(pid, &outcome, 0) < 0 && errno == EINTR)
        continue;
    describe_end(outcome, result);
}

vea_status vea_channel_open(int32_t server, int32_t *channel) {
    int ends[2];
    VEA_TRY(socket_pair(ends));
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct iovec byte = {.iov_base = "", .iov_len = 1};
    const struct msghdr message = {
        .msg_iov = &byte, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    *rights = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &ends[1], sizeof(int));
    (void)sendmsg(server, &message, MSG_NOSIGNAL); /* if the server is gone, the new channel is closed */
    close(ends[1]);
    *channel = ends[0];
    return VEA_OK;
}

vea_status vea_channel_move(int32_t channel, bool sends, void *bytes, size_t count, double timeout,
                            vea_transfer *transfer) {
    const double deadline = seconds_now() + timeout;
    *transfer = VEA_MOVED;
    for (size_t done = 0; done < count && *transfer == VEA_MOVED;) {
        char *next = (char *)bytes + done;
        const ssize_t moved = sends ? send(channel, next, count - done, MSG_DONTWAIT | MSG_NOSIGNAL)
                                    : recv(channel, next, count - done, MSG_DONTWAIT);
        if (moved > 0)
            done += (size_t)moved;
        else if (moved == 0 || (errno != EAGAIN && errno != EINTR))
            *transfer = VEA_CLOSED;
        else if (vea_interrupt_requested())
            return vea_fail(VEA_INTERRUPTED, "interrupted");
        else if (timeout > 0 && seconds_now() > deadline)
            *transfer = VEA_TIMED_OUT;
        else
            poll(&(struct pollfd){.fd = channel, .events = sends ? POLLOUT : POLLIN}, 1, POLL_MS);
    }
    return VEA_OK;
}

void vea_channel_close(int32_t channel) {
    close(channel);
}

vea_status vea_make_temporary_folder(char *pattern) {
    if (!mkdtemp(pattern))
        return vea_fail(VEA_IO_ERROR, "cannot make the temporary folder %s: %s", pattern, strerror(errno));
    return VEA_OK;
}
