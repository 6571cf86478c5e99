#include "codec/history.h"

spw_status history_add_reader(history *h, const manifest *m, spw_error *err) {
    if (h->readers == 0)
        TRY(manifest_copy(&h->tensors, m, err));
    h->readers++;
    return SPW_OK;
}

void history_remove_reader(history *h) {
    if (--h->readers == 0)
        history_forget(h);
}

void history_forget(history *h) {
    while (h->count)
        journal_close(&h->steps[--h->count]);
    manifest_free(&h->tensors);
    h->era++;
    h->readers = 0;
    h->bytes = 0;
}

static bool changes_in_place(const history *h, const model *next) {
    bool same = next->manifest.tensor_count == h->tensors.tensor_count;
    for (size_t i = 0; same && i < next->manifest.tensor_count; i++)
        same = next->places[i].borrowed;
    return same;
}

void history_add_step(history *h, journal *undo, const model *next) {
    h->last_step_bytes = journal_bytes(undo);
    if (h->readers == 0)
        return;
    if (h->count == MAX_HISTORY_STEPS || !changes_in_place(h, next)) {
        history_forget(h);
        return;
    }
    h->bytes += h->last_step_bytes;
    journal_move(&h->steps[h->count++], undo, &next->manifest, &h->tensors);
}

bool history_is_full(const history *h) {
    return h->readers && (h->count == MAX_HISTORY_STEPS ||
                          h->bytes + h->last_step_bytes > change_budget(&h->tensors));
}
