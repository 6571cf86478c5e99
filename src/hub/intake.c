/* Fetches the publisher's upload into the store's incoming file, for the keeper to commit. */
#include "hub/state.h"

#include <inttypes.h>

static void fail_upload(intake *in, const spw_error *why) {
    if (in->parcel && !in->kept && !parcel_failed(in->parcel))
        in->parcel->failure = *why;
}

void intake_on_publisher_gone(hub *h) {
    spw_error why;
    error_set(&why, SPW_CANCELLED, "the publisher was lost");
    h->intake.has_offer = false;
    /* One that is here in full is committed all the same: the keeper may be past turning back. */
    if (h->intake.parcel && !h->intake.portions && !parcel_complete(h->intake.parcel))
        fail_upload(&h->intake, &why);
}

uint64_t intake_bytes(const intake *in) {
    if (!in->parcel || in->kept)
        return 0;
    if (in->portions)
        return in->merged_bytes;
    return in->parcel->sealed ? in->parcel->size : in->parcel->hashed * PIECE_BYTES;
}

spw_status intake_on_message(peer *p, const message *m, spw_error *err) {
    hub *h = p->hub;
    intake *in = &h->intake;
    if (m->type == MSG_UPLOAD) {
        in->offer = m->upload;
        in->has_offer = true;
        return SPW_OK;
    }
    uint64_t id = m->type == MSG_WITHDRAWN ? m->withdrawn.parcel : m->hashes.parcel;
    bool current = in->parcel && in->parcel->id == id && p->streams.receiving.parcel == in->parcel;
    if (m->type == MSG_WITHDRAWN) {
        in->has_offer &= in->offer.parcel != id;
        if (current && !parcel_complete(in->parcel))
            fail_upload(in, &m->withdrawn.why);
        return SPW_OK;
    }
    if (!current)
        return SPW_OK;
    TRY(parcel_take_hashes(in->parcel, &m->hashes, err));
    spw_error why;
    if (delivery_make_room(h, true, &why) != SPW_OK)
        fail_upload(in, &why);
    return SPW_OK;
}

static void note_start(hub *h) {
    intake *in = &h->intake;
    in->timed[(size_t)in->number % TIMED_UPLOADS].number = in->number;
    in->timed[(size_t)in->number % TIMED_UPLOADS].began_at = h->loop.now;
    yielding_on_upload(&h->yielding, in->number, h->loop.now);
}

spw_status intake_open_upload(hub *h, const msg_upload *offer, bool merged, spw_error *err) {
    intake *in = &h->intake;
    const catalog_entry *head = catalog_head(&h->catalog);
    if (offer->parent.version != catalog_head_number(&h->catalog) ||
        (head && !digest_equal(&offer->parent.digest, &head->version.digest)))
        return FAIL(err, SPW_REFUSED, "it does not follow the hub's newest version");
    const blob_path path = store_incoming_path(&h->store);
    file incoming;
    if (merged)
        path_remove(path.text);
    TRY(merged ? delta_file_create(&incoming, path.text, err)
               : file_reopen(&incoming, path.text, err));
    TRY(parcel_open(offer->parcel, &incoming, &in->parcel, err));
    in->taken = *offer;
    in->number = catalog_head_number(&h->catalog) + 1;
    in->progress_at = h->loop.now;
    in->ready_before = 0;
    note_start(h);
    return SPW_OK;
}

static void start_upload(hub *h) {
    intake *in = &h->intake;
    const catalog_entry *head = catalog_head(&h->catalog);
    conn *publisher = h->publisher->control;
    spw_error why;
    in->has_offer = false;
    if (head && head->upload == in->offer.parcel) {
        committed_send(publisher, head->upload, &head->version);
    } else if (intake_open_upload(h, &in->offer, false, &why) != SPW_OK) {
        withdrawn_send(publisher, in->offer.parcel, &why);
    } else {
        streams_want(&h->publisher->streams, in->parcel);
        conn_send(publisher, &(message){MSG_READY, .ready.parcel = in->offer.parcel});
    }
}

static void end_upload(hub *h) {
    intake *in = &h->intake;
    const catalog_entry *entry = catalog_find(&h->catalog, in->number);
    peer *sender =
        h->publisher && h->publisher->streams.receiving.parcel == in->parcel ? h->publisher : NULL;
    if (entry) {
        const spw_version *v = &entry->version;
        log_line(&h->log, "version %" PRId64 ": %.3f%% changed, %" PRIu64 " bytes, digest %s",
                 v->number, v->elements ? 100.0 * (double)v->changed / (double)v->elements : 0,
                 v->delta_bytes, digest_hex(&v->digest).text);
        /* The shelf seals a merged one, at this size. */
        in->parcel->file.size = v->delta_bytes;
        shelf_put(h, in->parcel, v);
        if (sender)
            committed_send(sender->control, in->parcel->id, v);
    } else {
        const spw_error *why = &in->parcel->failure;
        log_line(&h->log, "version %" PRId64 " was not published: %s", in->number, why->message);
        /* What has come is kept only for a publisher that may come back for the rest. */
        if (sender) {
            path_remove(store_incoming_path(&h->store).text);
            withdrawn_send(sender->control, in->parcel->id, why);
        }
    }
    if (sender)
        streams_want(&sender->streams, NULL);
    if (in->portions)
        parts_end_upload(h, entry ? &entry->version : NULL);
    parcel_release(&in->parcel);
    in->kept = false;
}

static void watch_upload(hub *h) {
    intake *in = &h->intake;
    spw_error why = {0};
    if (in->parcel->ready != in->ready_before || parcel_complete(in->parcel))
        in->progress_at = h->loop.now;
    in->ready_before = in->parcel->ready;
    if (in->parcel->forged)
        error_set(&why, SPW_FORMAT, "a piece does not match its hash");
    else if (h->loop.now - in->progress_at > UPLOAD_STALL_MS)
        error_set(&why, SPW_TIMEOUT, "nothing of it came for %d minutes", UPLOAD_STALL_MS / 60000);
    if (why.status != SPW_OK)
        fail_upload(in, &why);
}

void intake_settle(hub *h) {
    intake *in = &h->intake;
    if (in->parcel && in->kept)
        end_upload(h);
    if (in->portions)
        parts_watch_upload(h);
    else if (in->parcel)
        watch_upload(h);
    else if (in->has_offer)
        start_upload(h);
    if (h->publisher && h->publisher->hello.parts <= 1)
        streams_settle(&h->publisher->streams);
    parts_settle(h);
}
