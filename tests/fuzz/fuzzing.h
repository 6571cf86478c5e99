/* What the fuzz targets share. A failed cmocka check counts as a crash. */
#pragma once

#include "../c/helpers/deltas.h"
#include "../c/helpers/synthetic.h"
#include "../c/helpers/testing.h"

/* Each target defines these two. The first runs once, and adds the seeds. */
void fuzz_set_up(void);
void fuzz_one(slice input);

/* Saves an input in the folder $FUZZ_SEEDS, if that is set. */
void fuzz_add_seed(slice input);

/* Returned by value, so that `fuzz_path("name").text` can be an argument. */
typedef struct {
    char text[PATH_MAX];
} path_text;

/* A path in a private folder, in RAM where possible, that goes when the process exits. */
path_text fuzz_path(const char *name);

/* Writes a file there, in place of any with that name. */
void fuzz_write(const char *name, slice contents);
