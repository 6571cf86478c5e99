/* The folder that `follow` keeps: `current` is a link to a plain model folder beside it. */
#pragma once

#include "checkpoint/model.h"

typedef struct {
    char path[PATH_MAX]; /* absolute */
    char current[PATH_MAX];
    char download[PATH_MAX];  /* a partial download, kept so that a restart can resume it */
    char shown[NAME_MAX + 1]; /* what `current` points to, or empty */
    file lock;
} model_folder;

/* Creates the folder if it is missing. Call model_folder_close() even if this fails. */
spw_status model_folder_open(model_folder *f, const char *path, spw_error *err);
void model_folder_close(model_folder *f);

/* Writes a version and points `current` at it. The previous one stays for those loading it. */
spw_status model_folder_show(model_folder *f, const model *weights, const spw_version *version,
                             spw_error *err);
