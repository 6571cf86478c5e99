#include "hub/publish/publish.h"

#include <inttypes.h>

spw_status publish_open(publishing *p, const roster *r, storage *s, const logger *log,
                        uint32_t threads, spw_error *err) {
    p->log = log;
    p->roster = p->parts.roster = r;
    p->storage = p->parts.storage = s;
    p->parts.upload = &p->upload;
    p->parts.contest = &p->contest;
    p->contest = (contest){.roster = r, .storage = s, .upload = &p->upload};
    return verifier_open(&p->verifier, s, &p->upload, log, threads, err);
}

void publish_close(publishing *p) {
    contest_close(&p->contest);
    upload_close(&p->upload);
    verifier_close(&p->verifier);
}

/* Whether this is a whole publisher that is sending the upload under way. */
static bool is_sender(const publishing *p, const peer *who) {
    return who && p->upload.parcel && who->streams.receiving.parcel == p->upload.parcel;
}

void publish_on_leave(publishing *p, const peer *gone) {
    parts_on_leave(&p->parts, gone);
    contest_on_leave(&p->contest, gone);
    p->offers[gone->slot].waits = false;
    if (is_sender(p, gone))
        upload_cancel(&p->upload, &(spw_error){SPW_CANCELLED, "the publisher was lost"});
}

void publish_drop_abandoned(publishing *p) {
    if (!roster_has_session(p->roster, p->upload.session))
        upload_cancel(&p->upload, &(spw_error){SPW_CANCELLED, "it gave way to another publisher"});
}

static spw_status take_hashes(publishing *p, const msg_hashes *hashes, spw_error *err) {
    parcel *sent = p->upload.parcel;
    TRY(parcel_take_hashes(sent, hashes, err));
    spw_error why;
    if (storage_reserve(p->storage, WRITING_UPLOAD, parcel_known_bytes(sent), true, &why) != SPW_OK)
        parcel_fail(sent, &why);
    return SPW_OK;
}

spw_status publish_on_message(publishing *p, peer *from, const message *m, spw_error *err) {
    if (peer_is_part(from))
        return parts_on_message(&p->parts, from, m, err);
    struct waiting_offer *own = &p->offers[from->slot];
    if (m->type == MSG_UPLOAD) {
        *own = (struct waiting_offer){true, m->upload};
    } else if (m->type == MSG_WITHDRAWN) {
        own->waits &= own->offer.parcel != m->withdrawn.parcel;
        if (is_sender(p, from) && p->upload.offer.parcel == m->withdrawn.parcel)
            upload_cancel(&p->upload, &m->withdrawn.why);
    } else if (is_sender(p, from) && p->upload.offer.parcel == m->hashes.parcel) {
        return take_hashes(p, &m->hashes, err);
    }
    return SPW_OK;
}

static void answer_offer(publishing *p, peer *publisher) {
    const msg_upload *offer = &p->offers[publisher->slot].offer;
    const uint64_t session = peer_session(publisher);
    const bool repeated = upload_answer_repeat(publisher, offer, p->storage);
    p->offers[publisher->slot].waits = !repeated && !contest_allows_upload(&p->contest, session);
    if (repeated || p->offers[publisher->slot].waits)
        return;
    spw_error why;
    if (upload_open(&p->upload, p->storage, offer, publisher, &why) != SPW_OK) {
        upload_answer(publisher, offer->parcel, NULL, &why);
        return;
    }
    streams_want(&publisher->streams, p->upload.parcel);
    peer_send(publisher, &(message){MSG_READY, .ready.parcel = offer->parcel});
}

static void end_upload(publishing *p) {
    incoming_upload *u = &p->upload;
    const catalog_entry *entry = catalog_find(&p->storage->catalog, u->number);
    const spw_version *v = entry ? &entry->version : NULL;
    peer *publisher = roster_find(p->roster, u->session);
    peer *sender = is_sender(p, publisher) ? publisher : NULL;
    if (v)
        log_line(p->log, "version %" PRId64 ": %.3f%% changed, %" PRIu64 " bytes, digest %s",
                 v->number, v->elements ? 100.0 * (double)v->changed / (double)v->elements : 0,
                 v->delta_bytes, digest_hex(&v->digest).text);
    else
        log_line(p->log, "version %" PRId64 " was not published: %s", u->number,
                 u->parcel->failure.message);
    /* The partial file is kept only if an unsharded publisher disconnected, as it may resume. */
    if (!v && (sender || u->portions))
        storage_discard_incoming(p->storage);
    if (sender) {
        upload_answer(sender, u->offer.parcel, v, &u->parcel->failure);
        streams_want(&sender->streams, NULL);
    }
    parts_on_upload_end(&p->parts, v);
    contest_on_upload_end(&p->contest, v != NULL);
    storage_end_reservation(p->storage, WRITING_UPLOAD);
    upload_close(u);
}

void publish_tick(publishing *p, bool awaits_bucket) {
    const roster *r = p->roster;
    /* Nobody hears that a version is committed until the takeover that it caused is on disk. */
    const bool may_answer = !r->takeover_unsaved && !awaits_bucket;
    p->upload.is_committed =
        p->upload.parcel && !r->takeover_unsaved && p->upload.number == storage_newest(p->storage);
    if (may_answer && verifier_take_ended_upload(&p->verifier))
        end_upload(p);
    contest_tick(&p->contest);
    for (size_t i = 0; i < r->count; i++) {
        peer *publisher = r->peers[i];
        if (!peer_publishes(publisher) || peer_is_part(publisher))
            continue;
        if (p->offers[publisher->slot].waits && !p->upload.parcel && may_answer)
            answer_offer(p, publisher);
        streams_tick(&publisher->streams);
    }
    upload_watch(&p->upload, p->roster, p->storage->loop->now);
    parts_tick(&p->parts, may_answer);
    verifier_tick(&p->verifier, &p->upload);
}
