#include "cli/hook.h"

#include "base/file.h"
#include "base/thread.h"
#include "checkpoint/digest.h"
#include "cli/console.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define POLL_US 5000

static int spawn(const char *script, char *const *environment, pid_t *child) {
    posix_spawnattr_t attributes;
    posix_spawn_file_actions_t actions;
    sigset_t ignored;
    sigemptyset(&ignored);
    sigaddset(&ignored, SIGPIPE);
    sigaddset(&ignored, SIGXFSZ);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigdefault(&attributes, &ignored);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETPGROUP);
    /* Standard output is for this program's results. */
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    char *const line[] = {"sh", "-c", (char *)script, NULL};
    int failure = posix_spawn(child, "/bin/sh", &actions, &attributes, line, environment);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return failure;
}

static spw_status await_exit(pid_t child, spw_error *err) {
    int64_t deadline = clock_ms() + HOOK_LIMIT_MS;
    int outcome = 0;
    while (waitpid(child, &outcome, WNOHANG) == 0) {
        if (console_interrupted() || clock_ms() > deadline) {
            kill(-child, SIGKILL);
            waitpid(child, &outcome, 0);
            TRY(console_check_interrupt(err));
            return FAIL(err, SPW_TIMEOUT, "--exec was ended after %d minutes",
                        HOOK_LIMIT_MS / 60000);
        }
        usleep(POLL_US);
    }
    if (WIFSIGNALED(outcome))
        return FAIL(err, SPW_IO, "--exec was killed by signal %d", WTERMSIG(outcome));
    if (WEXITSTATUS(outcome))
        return FAIL(err, SPW_IO, "--exec exited with status %d", WEXITSTATUS(outcome));
    return SPW_OK;
}

spw_status hook_run(const char *script, const char *model_path, const spw_version *version,
                    spw_error *err) {
    char own[3][PATH_MAX + 32];
    snprintf(own[0], sizeof own[0], "SPARROW_MODEL=%s", model_path);
    snprintf(own[1], sizeof own[1], "SPARROW_VERSION=%" PRId64, version->number);
    snprintf(own[2], sizeof own[2], "SPARROW_DIGEST=%s", digest_hex(&version->digest).text);
    /* Other threads read the environment, so extend a copy. In sh, the last duplicate wins. */
    size_t count = 0;
    while (environ[count])
        count++;
    char **environment = calloc(count + COUNT_OF(own) + 1, sizeof *environment);
    if (!environment)
        return FAIL_MEMORY(err);
    memcpy(environment, environ, count * sizeof *environment);
    for (size_t i = 0; i < COUNT_OF(own); i++)
        environment[count + i] = own[i];
    pid_t child;
    int failure = spawn(script, environment, &child);
    free(environment);
    errno = failure;
    return failure ? FAIL_ERRNO(err, SPW_IO, "cannot run --exec") : await_exit(child, err);
}
