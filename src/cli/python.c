/* Hands the commands that need PyTorch to the Python package. */
#include "base/file.h"
#include "cli/commands.h"

#include <stdlib.h>
#include <unistd.h>

/* The Python that this program was installed with, or else that of its checkout. */
static const char *find_python(char found[PATH_MAX]) {
    static const char *const candidates[] = {"python3", "../.venv/bin/python"};
    char folder[PATH_MAX] = {0};
    char *slash =
        readlink("/proc/self/exe", folder, sizeof folder - 1) > 0 ? strrchr(folder, '/') : NULL;
    for (size_t i = 0; slash && i < COUNT_OF(candidates); i++) {
        *slash = '\0';
        if (path_join(found, folder, candidates[i], NULL) == SPW_OK && access(found, X_OK) == 0)
            return found;
    }
    return "python3";
}

spw_status hand_to_python(int argc, char **argv, spw_error *err) {
    char found[PATH_MAX];
    const char *python = getenv("SPARROW_PYTHON");
    if (!python || !*python)
        python = find_python(found);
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
