/* A consistent copy of a run's folder, taken while its hub may be running. Stored files never
 * change, so it is enough to open them all before copying any. What is checked is the copy, so
 * that damage on the way is found too. */
#include "base/output.h"
#include "hub/access/identity.h"
#include "hub/hub.h"
#include "hub/jobs/ledger_db.h"
#include "hub/storage/credentials.h"
#include "store/listing.h"
#include "store/scan.h"
#include "store/version_record.h"

#include <stdlib.h>

#define MAX_TRIES 5
#define COPY_BYTES (4 * MIB)
#define MEND_ADVICE                                                                                \
    "Nothing was backed up. A running hub mends this from RAM: keep it running, and back up "      \
    "again once its log says \"mended\""

typedef struct {
    file *items;
    size_t count, capacity;
} file_list;

typedef struct {
    const char *run, *copy;
    progress *work;
    damage_log damage;
    file_list files;
    catalog catalog;
} backup;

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

/* ---- Versions -------------------------------------------------------------------------------- */

/* The newest anchor and the deltas since are all that a hub needs. They end the catalog's list. */
static size_t chain_start(const catalog *c) {
    const catalog_file *anchor = catalog_anchor_for(c, catalog_head_number(c));
    return anchor ? (size_t)(anchor - c->files) : c->file_count;
}

static spw_status open_chain(backup *b, const blobs *from, spw_error *err) {
    catalog *c = &b->catalog;
    catalog_free(c);
    close_all(&b->files);
    TRY(listing_read(from, c, &b->damage, err));
    if (c->count && chain_start(c) == c->file_count)
        return FAIL(err, SPW_IO, "an anchor or a delta is missing from %s. " MEND_ADVICE,
                    from->folder);
    for (size_t i = chain_start(c); i < c->file_count; i++)
        TRY(add_file(&b->files, store_path(from, c->files[i].key).text, err));
    return SPW_OK;
}

static spw_status check_copy(const blobs *from, const blobs *to, file_key key, spw_error *err) {
    const spw_status status = store_check(to, key, err);
    if (status != SPW_FORMAT)
        return status;
    if (store_check(from, key, NULL) == SPW_OK)
        return FAIL(err, SPW_IO, "the copy of %s came out damaged: check its disk, and try again",
                    store_path(from, key).text);
    scan_request(from, key.to.number);
    return FAIL(err, SPW_FORMAT, "%s is damaged. " MEND_ADVICE, store_path(from, key).text);
}

static spw_status open_versions(const char *run, blobs *out, spw_error *err) {
    char path[PATH_MAX];
    TRY(path_join(path, run, VERSIONS_FOLDER, err));
    return blobs_open(out, path, err);
}

static spw_status copy_versions(backup *b, spw_error *err) {
    const catalog *c = &b->catalog;
    blobs from, to;
    TRY(open_versions(b->run, &from, err));
    TRY(open_versions(b->copy, &to, err));
    spw_status status = SPW_IO;
    /* The hub's clean-up can get in between listing and opening. */
    for (int tries = 0; status == SPW_IO && tries < MAX_TRIES; tries++)
        status = open_chain(b, &from, err);
    TRY(status);
    TRY(copy_all(&b->files, to.folder, b->work, err));
    for (size_t i = chain_start(c); i < c->file_count; i++) {
        const int64_t number = c->files[i].key.to.number;
        TRY(check_copy(&from, &to, c->files[i].key, err));
        TRY(version_record_write(store_record_path(&to, number).text, catalog_find(c, number),
                                 err));
        TRY(progress_add(b->work, 0, err));
    }
    return SPW_OK;
}

/* ---- The rest -------------------------------------------------------------------------------- */

static spw_status copy_credentials(backup *b, spw_error *err) {
    static const char *const names[] = {SECRET_FILES};
    const size_t always_there = 2;
    char from[PATH_MAX];
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        TRY(path_join(from, b->run, names[i], err));
        if (i < always_there || path_exists(from))
            TRY(add_file(&b->files, from, err));
    }
    TRY(copy_all(&b->files, b->copy, b->work, err));
    for (size_t i = 0; i < b->files.count; i++) {
        const char *path = b->files.items[i].path;
        if (!credential_is_sound(b->copy, strrchr(path, '/') + 1))
            return FAIL(err, SPW_FORMAT,
                        "%s is damaged. Nothing was backed up. The hub mends it, or says in its "
                        "log what to do: then back up again",
                        path);
    }
    return SPW_OK;
}

/* A hub can do without its ledger, so a damaged one must not cost the weights their backup. */
static spw_status copy_ledger(backup *b, spw_error *err) {
    char from[PATH_MAX], to[PATH_MAX];
    TRY(path_join(from, b->run, LEDGER_FILE, err));
    TRY(path_join(to, b->copy, LEDGER_FILE, err));
    spw_error damage = {0};
    TRY(ledger_db_copy(from, to, &damage, err));
    if (damage.status != SPW_OK)
        damage_found(&b->damage, DAMAGE_LEDGER,
                     "%s: %s. The backup leaves it out: the trainer submits its open batches again",
                     from, damage.message);
    return SPW_OK;
}

static spw_status back_up(backup *b, spw_error *err) {
    TRY(copy_credentials(b, err));
    /* The ledger goes first, so that every version that it names is in the copy. */
    TRY(copy_ledger(b, err));
    TRY(copy_versions(b, err));
    return folder_sync(b->copy, err);
}

spw_status hub_backup(const char *folder, const char *out, const logger *log, progress *work,
                      int64_t *newest, spw_error *err) {
    pending_output d;
    TRY(folder_check_vacant(out, err));
    TRY(output_begin(&d, out, err));
    backup b = {folder, d.path, work, .damage.log = log};
    spw_status status = back_up(&b, err);
    if (status == SPW_OK)
        status = output_commit(&d, err);
    output_discard(&d, err);
    *newest = catalog_head_number(&b.catalog);
    catalog_free(&b.catalog);
    close_all(&b.files);
    free(b.files.items);
    return status;
}
