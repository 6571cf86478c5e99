#include "cli/model_folder.h"

#include "base/output.h"
#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "net/tls.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Folders are named version-NUMBER-TAG. The tag is new each time, since a version is written again
 * after a restart, in case it was damaged. */
#define NAME_START "version-"
#define TAG_DIGITS 8

static bool is_ours(const char *name) {
    if (!text_starts_with(name, NAME_START))
        return false;
    const char *dash = name + strlen(NAME_START) + strspn(name + strlen(NAME_START), "0123456789");
    return *dash == '-' && strlen(dash + 1) == TAG_DIGITS &&
           strspn(dash + 1, "0123456789abcdef") == TAG_DIGITS;
}

static spw_status remove_unless_shown(void *context, const char *name, spw_error *err) {
    const model_folder *f = context;
    char path[PATH_MAX];
    TRY(path_join(path, f->path, name, err));
    if (is_ours(name) && strcmp(name, f->shown) != 0)
        path_remove(path);
    return SPW_OK;
}

spw_status model_folder_open(model_folder *f, const char *path, spw_error *err) {
    *f = (model_folder){0};
    TRY(folder_create(path, 0777, err));
    if (!realpath(path, f->path))
        return FAIL_ERRNO(err, SPW_IO, "cannot open the folder %s", path);
    TRY(folder_lock(&f->lock, f->path, err));
    TRY(path_join(f->current, f->path, "current", err));
    TRY(path_join(f->download, f->path, ".download", err));
    if (path_exists(f->current) &&
        (readlink(f->current, f->shown, sizeof f->shown - 1) < 0 || !is_ours(f->shown)))
        return FAIL(err, SPW_INVALID,
                    "%s was not made by `sparrow follow`, and would be replaced: move it away",
                    f->current);
    return output_sweep(f->path, err);
}

void model_folder_close(model_folder *f) {
    file_close(&f->lock);
}

static spw_status write_and_link(model_folder *f, const model *weights, const char *name,
                                 pending_output *d, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, f->path, name, err));
    TRY(output_begin(d, path, err));
    TRY(checkpoint_save(weights, d->path, err));
    TRY(output_commit(d, err));
    TRY(output_begin(d, f->current, err));
    if (symlink(name, d->path) != 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot create the link %s", f->current);
    return output_commit(d, err);
}

spw_status model_folder_show(model_folder *f, const model *weights, const spw_version *version,
                             spw_error *err) {
    uint32_t tag;
    char name[NAME_MAX + 1];
    TRY(random_fill(&tag, sizeof tag, err));
    snprintf(name, sizeof name, NAME_START "%" PRId64 "-%0*" PRIx32, version->number, TAG_DIGITS,
             tag);
    /* Cleaning up first keeps the folder to two models. */
    TRY(folder_visit(f->path, remove_unless_shown, f, err));
    pending_output d = {0};
    spw_status status = write_and_link(f, weights, name, &d, err);
    output_discard(&d, err);
    if (status == SPW_OK)
        memcpy(f->shown, name, sizeof name);
    return status;
}
