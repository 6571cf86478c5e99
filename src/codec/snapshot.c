#include "codec/snapshot.h"

#include <assert.h>

spw_status snapshot_open(snapshot *s, replica *r, spw_error *err) {
    assert(r->holds_weights && !r->stepping);
    *s = (snapshot){.digest = r->digest, .era = r->history.era, .first_step = r->history.count};
    TRY(manifest_copy(&s->manifest, &r->weights.manifest, err));
    TRY(history_add_reader(&r->history, &r->weights.manifest, err));
    s->replica = r;
    return SPW_OK;
}

void snapshot_close(snapshot *s) {
    if (s->replica && s->era == s->replica->history.era)
        history_remove_reader(&s->replica->history);
    manifest_free(&s->manifest);
    *s = (snapshot){0};
}

spw_status snapshot_view(const snapshot *s, const block *b, uint8_t *scratch, const uint8_t **data,
                         spw_error *err) {
    const history *h = &s->replica->history;
    assert(!s->replica->stepping);
    if (s->era != h->era)
        return FAIL(err, SPW_CANCELLED, "the weights have been replaced since");
    const size_t index = (size_t)(b->tensor - s->manifest.tensors);
    *data = s->replica->weights.places[index].memory + block_offset(b);
    if (s->first_step == h->count)
        return SPW_OK;
    *data = memcpy(scratch, *data, block_bytes(b));
    for (size_t step = h->count; step-- > s->first_step;)
        TRY(journal_undo_range(&h->steps[step], &h->tensors.tensors[index], b->first, b->length,
                               scratch, err));
    return SPW_OK;
}

bool next_block(const manifest *m, segment_cursor *at, block *out) {
    while (at->tensor < m->tensor_count && at->first == tensor_length(&m->tensors[at->tensor]))
        *at = (segment_cursor){at->tensor + 1, 0};
    if (at->tensor == m->tensor_count)
        return false;
    const tensor_info *t = &m->tensors[at->tensor];
    *out = (block){.tensor = t,
                   .first = at->first,
                   .length = min_u64(block_max_length(t->type), tensor_length(t) - at->first)};
    at->first += out->length;
    return true;
}
