/* A consistent copy of a run's folder, taken while its hub may be running. Stored files never
 * change, so it is enough to open them all before copying any. */
#include "base/output.h"
#include "hub/access/identity.h"
#include "hub/hub.h"
#include "hub/jobs/ledger_db.h"
#include "store/store.h"

#include <stdlib.h>

#define MAX_TRIES 5
#define COPY_BYTES (4 * MIB)

typedef struct {
    file *items;
    size_t count, capacity;
} file_list;

static void close_all(file_list *files) {
    while (files->count)
        file_close(&files->items[--files->count]);
}

static spw_status add_file(file_list *files, const char *path, spw_error *err) {
    if (!ARRAY_RESERVE(files->items, files->capacity, files->count))
        return FAIL_MEMORY(err);
    TRY(file_open(&files->items[files->count], path, err));
    files->count++;
    return SPW_OK;
}

/* The newest anchor and the deltas since are all that a hub needs. */
static spw_status open_chain(const blobs *b, const catalog *c, file_list *files, spw_error *err) {
    const int64_t head = catalog_head_number(c);
    const catalog_file *anchor = catalog_anchor_for(c, head);
    if (!anchor)
        return c->count ? FAIL(err, SPW_IO, "an anchor or a delta is missing from %s", b->folder)
                        : SPW_OK;
    for (const catalog_file *f = anchor; f < c->files + c->file_count; f++) {
        TRY(add_file(files, store_path(b, f->key).text, err));
        TRY(add_file(files, store_record_path(b, f->key.to.number).text, err));
    }
    return SPW_OK;
}

static spw_status open_versions(const char *versions, file_list *files, int64_t *newest,
                                spw_error *err) {
    blobs b;
    TRY(blobs_open(&b, versions, err));
    spw_status status = SPW_IO;
    /* The hub's clean-up can get in between listing and opening. */
    for (int tries = 0; status == SPW_IO && tries < MAX_TRIES; tries++) {
        catalog c = {0};
        close_all(files);
        status = store_list(&b, &c, err);
        if (status == SPW_OK)
            status = open_chain(&b, &c, files, err);
        *newest = catalog_head_number(&c);
        catalog_free(&c);
    }
    return status;
}

static spw_status copy_contents(const file *from, file *to, uint8_t *chunk, progress *work,
                                spw_error *err) {
    while (to->size < from->size) {
        size_t size = min_u64(COPY_BYTES, from->size - to->size);
        TRY(file_read(from, to->size, chunk, size, err));
        TRY(file_append(to, chunk, size, err));
        TRY(progress_add(work, size, err));
    }
    return file_sync(to, err);
}

static spw_status copy_all(const file_list *files, const char *folder, progress *work,
                           spw_error *err) {
    uint8_t *chunk = malloc(COPY_BYTES);
    spw_status status = chunk ? folder_create(folder, 0700, err) : FAIL_MEMORY(err);
    for (size_t i = 0; work && i < files->count; i++)
        work->total += files->items[i].size;
    for (size_t i = 0; status == SPW_OK && i < files->count; i++) {
        char path[PATH_MAX];
        file copy = {0};
        status = path_join(path, folder, strrchr(files->items[i].path, '/') + 1, err);
        if (status == SPW_OK)
            status = file_create(&copy, path, 0600, err);
        if (status == SPW_OK)
            status = copy_contents(&files->items[i], &copy, chunk, work, err);
        file_close(&copy);
    }
    free(chunk);
    return status == SPW_OK ? folder_sync(folder, err) : status;
}

static spw_status back_up(const char *run, const char *copy, file_list *files, progress *work,
                          int64_t *newest, spw_error *err) {
    static const char *const names[] = {IDENTITY_FILE, TOKENS_FILE, PUBLISHER_FILE,
                                        STATUS_TOKEN_FILE, INVITATIONS_FILE};
    const size_t always_there = 2;
    char from[PATH_MAX], to[PATH_MAX];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        TRY(path_join(from, run, names[i], err));
        if (i < always_there || path_exists(from))
            TRY(add_file(files, from, err));
    }
    TRY(copy_all(files, copy, work, err));
    /* The ledger goes first, so that every version that it names is in the copy. */
    TRY(path_join(from, run, LEDGER_FILE, err));
    TRY(path_join(to, copy, LEDGER_FILE, err));
    TRY(ledger_db_copy(from, to, err));
    TRY(path_join(from, run, VERSIONS_FOLDER, err));
    TRY(path_join(to, copy, VERSIONS_FOLDER, err));
    TRY(open_versions(from, files, newest, err));
    TRY(copy_all(files, to, work, err));
    return folder_sync(copy, err);
}

spw_status hub_backup(const char *folder, const char *out, progress *work, int64_t *newest,
                      spw_error *err) {
    pending_output d;
    file_list files = {0};
    TRY(folder_check_vacant(out, err));
    TRY(output_begin(&d, out, err));
    spw_status status = back_up(folder, d.path, &files, work, newest, err);
    if (status == SPW_OK)
        status = output_commit(&d, err);
    output_discard(&d, err);
    close_all(&files);
    free(files.items);
    return status;
}
