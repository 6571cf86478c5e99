#include "base/output.h"

#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/stat.h>

spw_status output_begin(pending_output *d, const char *target, spw_error *err) {
    d->path[0] = '\0';
    if (!*target)
        return FAIL(err, SPW_INVALID, "the output path is empty");
    TRY(path_join(d->target, "", target, err));
    for (size_t end = strlen(d->target); end > 1 && d->target[end - 1] == '/'; end--)
        d->target[end - 1] = '\0';

    /* The final rename would replace a device such as /dev/null or a pipe, so refuse those. */
    struct stat info;
    if (stat(d->target, &info) == 0 && !S_ISREG(info.st_mode) && !S_ISDIR(info.st_mode))
        return FAIL(err, SPW_INVALID, "cannot write %s: it is not a file or folder", target);

    const char *slash = strrchr(d->target, '/');
    snprintf(d->folder, sizeof d->folder, "%.*s", slash ? (int)(slash - d->target) + 1 : 1,
             slash ? d->target : ".");
    if (!path_is_folder(d->folder))
        return FAIL(err, SPW_IO, "cannot write %s: there is no folder %s", target, d->folder);

    uint64_t unique;
    if (getrandom(&unique, sizeof unique, 0) != sizeof unique)
        return FAIL_ERRNO(err, SPW_IO, "cannot draw a random name");
    char name[64];
    snprintf(name, sizeof name, PENDING_PREFIX "%016" PRIx64, unique);
    return path_join(d->path, d->folder, name, err);
}

spw_status output_commit(pending_output *d, spw_error *err) {
    if (rename(d->path, d->target) != 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot write %s", d->target);
    d->path[0] = '\0';
    return folder_sync(d->folder, err);
}

void output_discard(pending_output *d, spw_error *err) {
    if (!d->path[0])
        return;
    path_remove(d->path);
    const char *mention = err ? strstr(err->message, d->path) : NULL;
    if (mention)
        error_set(err, err->status, "%.*s%s%s", (int)(mention - err->message), err->message,
                  d->target, mention + strlen(d->path));
    d->path[0] = '\0';
}

spw_status output_replace_file(const char *target, slice contents, unsigned mode, spw_error *err) {
    pending_output d;
    TRY(output_begin(&d, target, err));
    spw_status status = file_save(d.path, contents, mode, err);
    if (status == SPW_OK)
        status = output_commit(&d, err);
    output_discard(&d, err);
    return status;
}

static spw_status remove_if_pending(void *folder, const char *name, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, folder, name, err));
    if (text_starts_with(name, PENDING_PREFIX))
        path_remove(path);
    return SPW_OK;
}

spw_status output_sweep(const char *folder, spw_error *err) {
    return folder_visit(folder, remove_if_pending, (void *)folder, err);
}
