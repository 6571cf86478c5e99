#include "store/blobs.h"

#include "base/output.h"

#include <stdio.h>
#include <sys/stat.h>

spw_status blobs_open(blobs *b, const char *folder, spw_error *err) {
    if (snprintf(b->folder, sizeof b->folder, "%s", folder) >= (int)sizeof b->folder)
        return FAIL(err, SPW_INVALID, "the path %s is too long", folder);
    return SPW_OK;
}

spw_status blobs_visit(const blobs *b,
                       spw_status (*visit)(void *context, const char *name, spw_error *err),
                       void *context, spw_error *err) {
    return folder_visit(b->folder, visit, context, err);
}

blob_path blobs_path(const blobs *b, const char *name) {
    blob_path path;
    snprintf(path.text, sizeof path.text, "%s/%.*s", b->folder, MAX_BLOB_NAME, name);
    return path;
}

uint64_t blobs_size(const blobs *b, const char *name) {
    struct stat info;
    return stat(blobs_path(b, name).text, &info) == 0 ? (uint64_t)info.st_size : 0;
}

spw_status blobs_put(const blobs *b, const char *name, const char *path, spw_error *err) {
    const blob_path target = blobs_path(b, name);
    if (rename(path, target.text) != 0)
        return FAIL_ERRNO(err, SPW_IO, "cannot write %s", target.text);
    return folder_sync(b->folder, err);
}

spw_status blobs_put_bytes(const blobs *b, const char *name, slice bytes, spw_error *err) {
    return output_replace_file(blobs_path(b, name).text, bytes, 0666, err);
}

void blobs_remove(const blobs *b, const char *name) {
    path_remove(blobs_path(b, name).text);
}
