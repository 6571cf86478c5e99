#include "hub/storage/storage.h"

#include "store/layout.h"
#include "store/listing.h"

#include <assert.h>
#include <stdlib.h>

typedef struct open_file {
    parcel *parcel;
    file_key key;
    const blobs *blobs;
    layout_plan layout;
    bool is_derived;
    uint64_t derived_bytes;
} open_file;

/* An upload that a crash cut short can resume from this file, but only if the disk can spare it. */
static void drop_incoming_if_short_of_room(const storage *s) {
    const blob_path path = store_incoming_path(&s->blobs);
    file leftover;
    if (file_open(&leftover, path.text, NULL) != SPW_OK)
        return;
    if (disk_room_read(&leftover).free < retention_limit_bytes(&s->catalog, 0))
        path_remove(path.text);
    file_close(&leftover);
}

spw_status storage_open(storage *s, loop *l, const char *folder, uint64_t limit, spw_error *err) {
    s->loop = l;
    s->catalog.limit = limit;
    TRY(blobs_open(&s->blobs, folder, err));
    TRY(listing_read_and_mend(&s->blobs, &s->catalog, &s->damage, err));
    drop_incoming_if_short_of_room(s);
    return SPW_OK;
}

spw_status storage_load_head(storage *s, replica *r, spw_error *err) {
    return store_load_head(&s->blobs, &s->catalog, r, &s->damage, err);
}

/* ---- Open files ------------------------------------------------------------------------------ */

static spw_status open_stored(const void *context, file *out, spw_error *err) {
    const open_file *f = context;
    if (key_is_layout(&f->key)) {
        TRY(file_create_scratch(out, f->blobs->folder, err));
        return layout_write(f->blobs, &f->layout, out, err);
    }
    TRY(file_open(out, store_path(f->blobs, f->key).text, err));
    /* HASHES uses a size of zero to mean "not finished", so an empty file cannot be sent. */
    return out->size ? SPW_OK : FAIL(err, SPW_FORMAT, "%s is empty", out->path);
}

static open_file *find_open(const storage *s, file_key key) {
    for (size_t i = 0; i < s->open_count; i++)
        if (key_equal(&s->open_files[i]->key, &key) && !s->open_files[i]->is_derived &&
            !parcel_failed(s->open_files[i]->parcel))
            return s->open_files[i];
    return NULL;
}

/* Allocates an entry and room for it in the list. The caller adds the parcel and the entry. */
static open_file *prepare_open(storage *s, file_key key) {
    open_file *f =
        ARRAY_RESERVE(s->open_files, s->open_capacity, s->open_count) ? malloc(sizeof *f) : NULL;
    if (f)
        *f = (open_file){NULL, key, &s->blobs,
                         .layout = layout_plan_for(&s->catalog, key.to.number)};
    return f;
}

spw_status storage_fetch(storage *s, file_key key, parcel **out, spw_error *err) {
    open_file *f = find_open(s, key);
    if (!f) {
        /* A file keeps its id however often it is opened, so that relays recognise it. */
        const catalog_entry *entry = catalog_find_stored(&s->catalog, key.to.number);
        const file_key step = key_of_step(&entry->version);
        const uint64_t id = entry->upload + parcel_kind_of(&key) - parcel_kind_of(&step);
        f = prepare_open(s, key);
        if (!f || parcel_open(s->loop, id, open_stored, f, &f->parcel, err) != SPW_OK) {
            free(f);
            return FAIL_MEMORY(err);
        }
        s->open_files[s->open_count++] = f;
    }
    *out = parcel_retain(f->parcel);
    return SPW_OK;
}

spw_status storage_open_derived(storage *s, uint64_t id, file_key key, parcel **out,
                                spw_error *err) {
    open_file *f = prepare_open(s, key);
    if (!f ||
        parcel_open(s->loop, id, open_scratch_file, s->blobs.folder, &f->parcel, err) != SPW_OK) {
        free(f);
        return FAIL_MEMORY(err);
    }
    f->is_derived = true;
    s->open_files[s->open_count++] = f;
    *out = parcel_retain(f->parcel);
    return SPW_OK;
}

bool storage_is_retired_base(const storage *s, file_key key) {
    return s->catalog.base_bytes && key_is_anchor(&key) && key.to.number == 0;
}

static void set_derived_bytes(storage *s, open_file *f, uint64_t bytes) {
    s->catalog.derived_bytes += bytes - f->derived_bytes;
    f->derived_bytes = bytes;
}

/* Fails the file's transfers, since a deleted file keeps its disk space while it is open. */
static void withdraw(storage *s, file_key key) {
    const open_file *f = find_open(s, key);
    if (f)
        error_set(&f->parcel->failure, SPW_CANCELLED, "the hub no longer has the file");
}

/* This list has one reference, and a task that hashes the file has another. Neither is a reader. A
 * task that opens the file does count, because it uses `f`. */
static bool is_in_use(const open_file *f) {
    const bool hashing = f->parcel->opened && parcel_waits_for_disk(f->parcel);
    return f->parcel->references > 1U + hashing;
}

static void close_open(storage *s, size_t index) {
    set_derived_bytes(s, s->open_files[index], 0);
    parcel_release(&s->open_files[index]->parcel);
    free(s->open_files[index]);
    s->open_files[index] = s->open_files[--s->open_count];
}

void storage_tick(storage *s) {
    for (size_t i = s->open_count; i-- > 0;) {
        parcel *p = s->open_files[i]->parcel;
        if (!is_in_use(s->open_files[i]))
            close_open(s, i);
        else if (p->opened && !p->sealed && !p->scan_is_final && !s->open_files[i]->is_derived)
            parcel_scan(p, p->file.size, true);
    }
}

void storage_close(storage *s) {
    while (s->open_count)
        close_open(s, 0);
    free(s->open_files);
    catalog_free(&s->catalog);
}

/* ---- Adding and deleting --------------------------------------------------------------------- */

void storage_add_version(storage *s, const catalog_entry *entry, parcel *uploaded) {
    const spw_version *v = &entry->version;
    assert(loop_is_held(s->loop) && entry_parent_number(entry) == storage_newest(s));
    spw_error err;
    if (catalog_add(&s->catalog, entry, &err) != SPW_OK ||
        catalog_add_file(&s->catalog, key_of_step(v), v->delta_bytes, &err) != SPW_OK) {
        loop_fail(s->loop, &err);
        return;
    }
    if (!uploaded->sealed)
        parcel_scan(uploaded, v->delta_bytes, true);
    open_file *f = prepare_open(s, key_of_step(v));
    if (f) {
        f->parcel = parcel_retain(uploaded);
        s->open_files[s->open_count++] = f;
    }
}

void storage_add_anchor(storage *s, const spw_version *v, uint64_t bytes) {
    spw_error err;
    withdraw(s, key_of_anchor(v));
    if (catalog_add_file(&s->catalog, key_of_anchor(v), bytes, &err) != SPW_OK)
        loop_fail(s->loop, &err);
}

typedef struct {
    task task;
    storage *storage;
    size_t count; /* zero means the incoming file */
    removal removals[];
} deletion;

static void delete_files(task *t) {
    const deletion *d = (deletion *)t;
    if (d->count)
        store_remove(&d->storage->blobs, d->removals, d->count);
    else
        path_remove(store_incoming_path(&d->storage->blobs).text);
}

static void on_deleted(task *t) {
    ((deletion *)t)->storage->deletions--;
    free(t);
}

/* If memory runs out the files stay, and the next start of the hub finds them. */
static void delete_later(storage *s, const removal *removals, size_t count) {
    deletion *d = malloc(sizeof *d + count * sizeof *removals);
    if (!d)
        return;
    *d = (deletion){{.run = delete_files, .done = on_deleted}, s, count};
    for (size_t i = 0; i < count; i++) {
        d->removals[i] = removals[i];
        withdraw(s, removals[i].key);
        if (removals[i].is_record)
            withdraw(s, (file_key){removals[i].key.to, removals[i].key.to});
    }
    s->deletions++;
    loop_submit(s->loop, WORKER_FILES, &d->task);
}

void storage_discard(storage *s, file_key key) {
    catalog_remove_file(&s->catalog, key);
    delete_later(s, &(removal){.key = key}, 1);
}

static void pin_open_files(storage *s) {
    retention_unpin_all(&s->catalog);
    for (size_t i = 0; i < s->open_count; i++) {
        const open_file *f = s->open_files[i];
        /* A cumulative delta follows these, so they need no stored deltas. */
        const bool is_base =
            (f->is_derived && key_is_layout(&f->key)) || storage_is_retired_base(s, f->key);
        if (is_in_use(f) && !parcel_failed(f->parcel) && !is_base)
            retention_pin(&s->catalog, f->key);
    }
}

static void delete_listed(storage *s, buffer *removals) {
    if (removals->size)
        delete_later(s, (const removal *)removals->data, removals->size / sizeof(removal));
    buffer_free(removals);
}

static spw_status make_room(storage *s, bool urgent, spw_error *err) {
    assert(loop_is_held(s->loop));
    buffer removals = {0};
    const uint64_t extra = s->reserved[WRITING_UPLOAD] + s->reserved[WRITING_ANCHOR];
    const bool had_base = catalog_base(&s->catalog);
    const spw_status status = retention_make_room(&s->catalog, extra, urgent, &removals, err);
    if (had_base && !catalog_base(&s->catalog))
        log_line(s->damage.log,
                 "the disk limit has no room for version 0, so followers can no "
                 "longer join from the base model: give a later run a higher --max-disk");
    delete_listed(s, &removals);
    return status;
}

static void drop_derived(storage *s) {
    for (size_t i = 0; i < s->open_count; i++) {
        if (!s->open_files[i]->is_derived)
            continue;
        parcel_fail(s->open_files[i]->parcel,
                    &(spw_error){SPW_CANCELLED, "the hub needs its disk for a new version"});
        set_derived_bytes(s, s->open_files[i], 0);
    }
}

spw_status storage_reserve(storage *s, writing_kind kind, uint64_t bytes, bool urgent,
                           spw_error *err) {
    s->reserved[kind] = bytes;
    pin_open_files(s);
    /* The deltas that a slow client will need go before a derived file, and the base after it. */
    if (urgent && s->catalog.derived_bytes && make_room(s, false, NULL) != SPW_OK) {
        retention_unpin_steps(&s->catalog);
        if (make_room(s, false, NULL) != SPW_OK)
            drop_derived(s);
    }
    return make_room(s, urgent, err);
}

spw_status storage_grow_derived(storage *s, const parcel *p, uint64_t bytes, spw_error *err) {
    TRY(error_copy(err, &p->failure));
    size_t i = 0;
    while (s->open_files[i]->parcel != p)
        i++;
    const uint64_t before = s->open_files[i]->derived_bytes;
    set_derived_bytes(s, s->open_files[i], bytes);
    pin_open_files(s);
    const spw_status status = make_room(s, false, err);
    if (status != SPW_OK)
        set_derived_bytes(s, s->open_files[i], before);
    return status;
}

void storage_doubt_base(storage *s, const spw_error *why) {
    const catalog_entry *base = catalog_base(&s->catalog);
    if (!base)
        return;
    const file_key key = key_of_anchor(&base->version);
    if (catalog_find_file(&s->catalog, key)) {
        storage_suspect(s, key);
        return;
    }
    const blob_path path = store_path(&s->blobs, key);
    damage_found(&s->damage, DAMAGE_ANCHOR, "%s: %s", path.text, why->message);
    buffer removals = {0};
    retention_drop_base(&s->catalog, &removals);
    delete_listed(s, &removals);
    damage_mended(&s->damage, DAMAGE_ANCHOR,
                  "%s is deleted, so followers can no longer join from the base model", path.text);
}

void storage_end_reservation(storage *s, writing_kind kind) {
    s->reserved[kind] = 0;
}

/* ---- Uploads and damage ---------------------------------------------------------------------- */

static spw_status reopen_incoming(const void *context, file *out, spw_error *err) {
    return file_reopen(out, store_incoming_path(context).text, err);
}

static spw_status create_incoming(const void *context, file *out, spw_error *err) {
    path_remove(store_incoming_path(context).text);
    return delta_file_create(out, store_incoming_path(context).text, err);
}

spw_status storage_open_incoming(storage *s, uint64_t id, bool fresh, parcel **out,
                                 spw_error *err) {
    return parcel_open(s->loop, id, fresh ? create_incoming : reopen_incoming, &s->blobs, out, err);
}

void storage_discard_incoming(storage *s) {
    delete_later(s, NULL, 0);
}

void storage_suspect(storage *s, file_key key) {
    if (key_is_layout(&key) || s->has_suspect)
        return;
    s->has_suspect = true;
    s->suspect = key;
}

void storage_clear_suspect(storage *s) {
    s->has_suspect = false;
}
