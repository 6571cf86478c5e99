/* The stored files that are being served. All who fetch one share its parcel and its hashes. */
#include "hub/state.h"

#include <stdlib.h>

static bool is_stored_as(const shelved *item, int64_t number, parcel_kind kind) {
    return item->version.number == number && item->kind == kind && !parcel_failed(item->parcel);
}

static stored_kind stored_kind_of(parcel_kind kind) {
    return kind == PARCEL_ANCHOR ? STORED_ANCHOR : STORED_DELTA;
}

static parcel_kind uploaded_kind(int64_t number) {
    return store_uploaded_kind(number) == STORED_ANCHOR ? PARCEL_ANCHOR : PARCEL_DELTA;
}

static bool shelve(hub *h, parcel *p, parcel_kind kind, const spw_version *version) {
    if (!ARRAY_RESERVE(h->shelf, h->shelf_capacity, h->shelf_count))
        return false;
    h->shelf[h->shelf_count++] = (shelved){parcel_retain(p), kind, *version};
    return true;
}

void shelf_put(hub *h, parcel *p, const spw_version *version) {
    shelve(h, p, uploaded_kind(version->number), version);
}

static spw_status open_stored(const char *path, file *f, spw_error *err) {
    TRY(file_open(f, path, err));
    if (f->size)
        return SPW_OK;
    /* HASHES cannot tell the end of a parcel that has no bytes. */
    file_close(f);
    return FAIL(err, SPW_FORMAT, "%s is empty", path);
}

static spw_status open_file(hub *h, int64_t number, parcel_kind kind, file *f, spw_error *err) {
    if (kind != PARCEL_LAYOUT)
        return open_stored(store_path(&h->store, number, stored_kind_of(kind)).text, f, err);
    TRY(file_create_scratch(f, h->store.folder, err));
    spw_status status = store_write_cover(&h->store, number, f, err);
    if (status != SPW_OK)
        file_close(f);
    return status;
}

spw_status shelf_get(hub *h, int64_t number, parcel_kind kind, parcel **out, spw_error *err) {
    for (size_t i = 0; i < h->shelf_count; i++) {
        if (is_stored_as(&h->shelf[i], number, kind)) {
            *out = parcel_retain(h->shelf[i].parcel);
            return SPW_OK;
        }
    }
    const store_entry *entry = store_find(&h->store, number);
    file f;
    TRY(open_file(h, number, kind, &f, err));
    /* A file keeps its id however often it is opened, so that relays recognise it. */
    TRY(parcel_open(entry->upload + kind - uploaded_kind(number), &f, out, err));
    if (shelve(h, *out, kind, &entry->version))
        return SPW_OK;
    parcel_release(out);
    return FAIL_MEMORY(err);
}

void shelf_withdraw(hub *h, int64_t number, stored_kind kind) {
    for (size_t i = 0; i < h->shelf_count; i++)
        if (is_stored_as(&h->shelf[i], number,
                         kind == STORED_ANCHOR ? PARCEL_ANCHOR : PARCEL_DELTA))
            error_set(&h->shelf[i].parcel->failure, SPW_CANCELLED,
                      "the hub no longer has the file");
}

void shelf_settle(hub *h) {
    for (size_t i = h->shelf_count; i-- > 0;) {
        shelved *item = &h->shelf[i];
        int64_t number = item->version.number;
        const store_entry *entry = store_find(&h->store, number);
        /* A deleted file takes up its space for as long as it is open. */
        if (item->kind != PARCEL_LAYOUT && !(entry && entry->bytes[stored_kind_of(item->kind)]))
            shelf_withdraw(h, number, stored_kind_of(item->kind));
        parcel *p = item->parcel;
        if (p->references == 1) {
            parcel_release(&item->parcel);
            *item = h->shelf[--h->shelf_count];
        } else if (!p->sealed) {
            h->loop.busy |= !parcel_scan(p, p->file.size, true);
        }
    }
}

void shelf_close(hub *h) {
    while (h->shelf_count)
        parcel_release(&h->shelf[--h->shelf_count].parcel);
    free(h->shelf);
}
