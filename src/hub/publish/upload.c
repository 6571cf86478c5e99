#include "hub/publish/upload.h"

#include <assert.h>
#include <stdlib.h>

static spw_status open_parcels(incoming_upload *u, storage *s, uint32_t parts, spw_error *err) {
    if (parts && !(u->portions = calloc(parts, sizeof *u->portions)))
        return FAIL_MEMORY(err);
    while (u->portion_count < parts) {
        upload_portion *next = &u->portions[u->portion_count++];
        next->seen_at = u->began_at;
        TRY(parcel_open(s->loop, u->offer.parcel, open_scratch_file, s->blobs.folder, &next->parcel,
                        err));
    }
    return storage_open_incoming(s, u->offer.parcel, parts > 0, &u->parcel, err);
}

spw_status upload_open(incoming_upload *u, storage *s, const msg_upload *offer, const peer *from,
                       spw_error *err) {
    assert(!u->parcel);
    const catalog_entry *head = catalog_head(&s->catalog);
    if (offer->parent.version != storage_newest(s) ||
        (head && !digest_equal(&offer->parent.digest, &head->version.digest)))
        return FAIL(err, SPW_REFUSED, "it does not follow the hub's newest version");
    *u = (incoming_upload){.offer = *offer,
                           .number = storage_next_number(s),
                           .began_at = s->loop->now,
                           .session = peer_session(from),
                           .merged_bytes = DELTA_PREAMBLE_BYTES,
                           .progress_at = s->loop->now};
    if (!head)
        u->origin = from->hello.origin;
    const spw_status status = open_parcels(u, s, peer_is_part(from) ? from->hello.parts : 0, err);
    if (status != SPW_OK)
        upload_close(u);
    return status;
}

void upload_close(incoming_upload *u) {
    for (size_t i = 0; i < u->portion_count; i++)
        parcel_release(&u->portions[i].parcel);
    free(u->portions);
    parcel_release(&u->parcel);
    *u = (incoming_upload){0};
}

/* The parcels that the publisher sends are the portions, or else the delta itself. */
static size_t count_sent(const incoming_upload *u) {
    return u->portions ? u->portion_count : u->parcel != NULL;
}

static parcel *sent_parcel(const incoming_upload *u, size_t index) {
    return u->portions ? u->portions[index].parcel : u->parcel;
}

bool upload_is_arriving(const incoming_upload *u) {
    for (size_t i = 0; i < count_sent(u); i++)
        if (!parcel_complete(sent_parcel(u, i)) && !parcel_failed(sent_parcel(u, i)))
            return true;
    return false;
}

void upload_cancel(incoming_upload *u, const spw_error *why) {
    bool complete = true;
    for (size_t i = 0; i < count_sent(u); i++)
        complete &= parcel_complete(sent_parcel(u, i));
    for (size_t i = 0; !complete && i < count_sent(u); i++)
        parcel_fail(sent_parcel(u, i), why);
}

static void note_connected_parts(incoming_upload *u, const roster *r, int64_t now) {
    bool anyone = false;
    for (size_t i = 0; i < r->count; i++) {
        const peer *p = r->peers[i];
        if (peer_is_part(p) && peer_session(p) == u->session && p->hello.part < u->portion_count) {
            u->portions[p->hello.part].seen_at = now;
            anyone = true;
        }
    }
    /* When the first part returns after all were away, restart every part's timeout. */
    for (size_t i = 0; anyone && u->all_parts_away && i < u->portion_count; i++)
        u->portions[i].seen_at = now;
    u->all_parts_away = !anyone;
}

static spw_status check_sent(const incoming_upload *u, size_t part, int64_t now, spw_error *err) {
    const parcel *sent = sent_parcel(u, part);
    if (parcel_failed(sent) || parcel_complete(sent))
        return error_copy(err, &sent->failure);
    const bool stalled = now - u->progress_at > UPLOAD_STALL_MS;
    if (!u->portions && sent->forged)
        return FAIL(err, SPW_FORMAT, "a piece does not match its hash");
    if (!u->portions)
        return stalled ? FAIL(err, SPW_TIMEOUT, "nothing of it came for %d minutes",
                              UPLOAD_STALL_MS / 60000)
                       : SPW_OK;
    if (sent->forged)
        return FAIL(err, SPW_FORMAT, "a piece from part %zu does not match its hash", part);
    if (now - u->portions[part].seen_at > PART_PATIENCE_MS)
        return FAIL(err, SPW_UNREACHABLE, "part %zu of %zu has not been connected for %d seconds",
                    part, u->portion_count, PART_PATIENCE_MS / 1000);
    if (stalled)
        return FAIL(err, SPW_TIMEOUT, "nothing came from part %zu of %zu for %d minutes", part,
                    u->portion_count, UPLOAD_STALL_MS / 60000);
    return SPW_OK;
}

void upload_watch(incoming_upload *u, const roster *r, int64_t now) {
    if (u->portions)
        note_connected_parts(u, r, now);
    size_t ready = 0;
    for (size_t i = 0; i < count_sent(u); i++)
        ready += sent_parcel(u, i)->ready;
    if (ready != u->ready_before)
        u->progress_at = now;
    u->ready_before = ready;
    spw_error why;
    for (size_t i = 0; i < count_sent(u); i++) {
        if (check_sent(u, i, now, &why) != SPW_OK) {
            upload_cancel(u, &why);
            return;
        }
    }
}

void upload_note_merged(incoming_upload *u, uint64_t bytes) {
    u->merged_bytes += bytes;
    parcel_scan(u->parcel, u->merged_bytes, false);
}

void upload_answer(const peer *to, uint64_t id, const spw_version *committed,
                   const spw_error *why) {
    if (committed)
        peer_send(to, &(message){MSG_COMMITTED, .committed = {id, *committed}});
    else
        peer_send(to, &(message){MSG_WITHDRAWN, .withdrawn = {id, *why}});
}

bool upload_answer_repeat(const peer *to, const msg_upload *offer, const storage *s) {
    const catalog_entry *head = catalog_head(&s->catalog);
    if (!head || head->upload != offer->parcel)
        return false;
    upload_answer(to, offer->parcel, &head->version, NULL);
    return true;
}
