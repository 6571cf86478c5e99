/* Atomic output: a file or folder is built under a hidden name beside its target, then renamed. */
#pragma once

#include "base/file.h"

/* Hidden names start with this, so that the owner of a folder can sweep up after a crash. */
#define PENDING_PREFIX ".sparrow-draft-"

typedef struct {
    char path[PATH_MAX]; /* for the caller to create; empty once committed or discarded */
    char folder[PATH_MAX];
    char target[PATH_MAX];
} pending_output;

spw_status output_begin(pending_output *d, const char *target, spw_error *err);
/* The caller has synced what it wrote. Replaces a file, a link or an empty folder. */
spw_status output_commit(pending_output *d, spw_error *err);
/* Removes what was not committed. If `err` is given, it is reworded to name the target. */
void output_discard(pending_output *d, spw_error *err);

/* Replaces a small file in one step. */
spw_status output_replace_file(const char *target, slice contents, unsigned mode, spw_error *err);

/* Removes the pending outputs that a killed process left. The caller holds the folder's lock. */
spw_status output_sweep(const char *folder, spw_error *err);
