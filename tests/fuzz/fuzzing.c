#include "fuzzing.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static char folder[PATH_MAX];

static void remove_folder(void) {
    path_remove(folder);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    snprintf(folder, sizeof folder, "%s/sparrow-fuzz-XXXXXX",
             access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp");
    assert_non_null(mkdtemp(folder));
    atexit(remove_folder);
    fuzz_set_up();
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_one((slice){data, size});
    return 0;
}

static void replace(const char *path, slice contents) {
    unlink(path);
    assert_ok(file_save(path, contents, 0600, &test_error));
}

void fuzz_add_seed(slice input) {
    static unsigned added;
    const char *seeds = getenv("FUZZ_SEEDS");
    if (!seeds)
        return;
    path_text path;
    snprintf(path.text, sizeof path.text, "%s/seed-%u", seeds, added++);
    replace(path.text, input);
}

path_text fuzz_path(const char *name) {
    path_text path;
    assert_ok(path_join(path.text, folder, name, &test_error));
    return path;
}

void fuzz_write(const char *name, slice contents) {
    replace(fuzz_path(name).text, contents);
}
