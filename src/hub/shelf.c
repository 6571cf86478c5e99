/* The stored files that are being served. All who fetch one share its parcel and its hashes. */
#include "hub/state.h"
#include "store/layout.h"

#include <stdlib.h>

static bool is_stored_as(const shelved *item, file_key key) {
    return key_equal(&item->key, &key) && !parcel_failed(item->parcel);
}

static bool shelve(hub *h, parcel *p, file_key key) {
    if (!ARRAY_RESERVE(h->shelf, h->shelf_capacity, h->shelf_count))
        return false;
    h->shelf[h->shelf_count++] = (shelved){parcel_retain(p), key};
    return true;
}

void shelf_put(hub *h, parcel *p, const spw_version *version) {
    shelve(h, p, key_of_step(version));
}

static spw_status open_stored(const char *path, file *f, spw_error *err) {
    TRY(file_open(f, path, err));
    if (f->size)
        return SPW_OK;
    /* HASHES cannot tell the end of a parcel that has no bytes. */
    file_close(f);
    return FAIL(err, SPW_FORMAT, "%s is empty", path);
}

static spw_status open_file(hub *h, file_key key, file *f, spw_error *err) {
    if (!key_is_layout(&key))
        return open_stored(store_path(&h->store, key).text, f, err);
    TRY(file_create_scratch(f, h->store.folder, err));
    const layout_plan plan = layout_plan_for(&h->catalog, key.to.number);
    spw_status status = layout_write(&h->store, &plan, f, err);
    if (status != SPW_OK)
        file_close(f);
    return status;
}

spw_status shelf_get(hub *h, file_key key, parcel **out, spw_error *err) {
    for (size_t i = 0; i < h->shelf_count; i++) {
        if (is_stored_as(&h->shelf[i], key)) {
            *out = parcel_retain(h->shelf[i].parcel);
            return SPW_OK;
        }
    }
    const catalog_entry *entry = catalog_find(&h->catalog, key.to.number);
    const file_key step = key_of_step(&entry->version);
    file f;
    TRY(open_file(h, key, &f, err));
    /* A file keeps its id however often it is opened, so that relays recognise it. */
    TRY(parcel_open(entry->upload + parcel_kind_of(&key) - parcel_kind_of(&step), &f, out, err));
    if (shelve(h, *out, key))
        return SPW_OK;
    parcel_release(out);
    return FAIL_MEMORY(err);
}

void shelf_withdraw(hub *h, file_key key) {
    for (size_t i = 0; i < h->shelf_count; i++)
        if (is_stored_as(&h->shelf[i], key))
            error_set(&h->shelf[i].parcel->failure, SPW_CANCELLED,
                      "the hub no longer has the file");
}

void shelf_settle(hub *h) {
    for (size_t i = h->shelf_count; i-- > 0;) {
        shelved *item = &h->shelf[i];
        /* A deleted file takes up its space for as long as it is open. */
        if (!key_is_layout(&item->key) && !catalog_find_file(&h->catalog, item->key))
            shelf_withdraw(h, item->key);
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
