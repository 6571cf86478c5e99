/* Hands the commands that need PyTorch to the Python package. */
#include "base/file.h"
#include "cli/commands.h"

#include <errno.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static bool has_package(const char *python) {
    const char *const line[] = {
        python, "-c", "import importlib.util as u, sys; sys.exit(not u.find_spec('sparrowrl'))",
        NULL};
    pid_t child;
    int outcome = 0;
    if (posix_spawnp(&child, python, NULL, NULL, (char *const *)line, environ) != 0)
        return false;
    /* If SIGCHLD is ignored there is no exit status. Assume success, and let Python complain. */
    while (waitpid(child, &outcome, 0) < 0 && errno == EINTR)
        continue;
    return outcome == 0;
}

/* Returns the first Python that has the package: the one installed beside this program, the
 * checkout's .venv, or the one on PATH. */
static const char *find_python(char found[PATH_MAX]) {
    static const char *const candidates[] = {"python3", "../.venv/bin/python"};
    char folder[PATH_MAX] = {0};
    char *slash =
        readlink("/proc/self/exe", folder, sizeof folder - 1) > 0 ? strrchr(folder, '/') : NULL;
    for (size_t i = 0; slash && i < COUNT_OF(candidates); i++) {
        *slash = '\0';
        if (path_join(found, folder, candidates[i], NULL) == SPW_OK && has_package(found))
            return found;
    }
    return has_package("python3") ? "python3" : NULL;
}

spw_status hand_to_python(int argc, char **argv, spw_error *err) {
    char found[PATH_MAX];
    const char *python = getenv("SPARROW_PYTHON");
    if (!python || !*python)
        python = find_python(found);
    if (!python)
        return FAIL(err, SPW_IO,
                    "%s needs the Python package sparrowrl: run pip install '.[train]' in a "
                    "checkout, or set $SPARROW_PYTHON to a Python that has it",
                    argv[0]);
    const char **line = calloc((size_t)argc + 4, sizeof *line);
    if (!line)
        return FAIL_MEMORY(err);
    line[0] = python;
    line[1] = "-m";
    line[2] = "sparrowrl";
    memcpy(line + 3, argv, (size_t)argc * sizeof *argv);
    execvp(python, (char *const *)line);
    spw_status status =
        FAIL_ERRNO(err, SPW_IO, "%s needs Python, and %s does not start", argv[0], python);
    free(line);
    return status;
}
