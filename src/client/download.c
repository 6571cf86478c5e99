#include "client/download.h"

#include "base/text.h"
#include "codec/record.h"

#include <assert.h>

/* A shorter transfer says more about the round trip than about bandwidth. */
#define LEAST_MEASURED_BYTES (8 * PIECE_BYTES)

void download_ask(download *d, const msg_need *need, const spw_version *held) {
    assert(!d->transfer.parcel);
    d->transfer = (transfer){.open = true, .held = *held, .version = version_none()};
    conn_send(d->link->up, &(message){MSG_NEED, .need = *need});
}

static spw_status reopen(const void *path, file *out, spw_error *err) {
    return file_reopen(out, path, err);
}

static spw_status share(const void *leftover, file *out, spw_error *err) {
    return file_share(out, &((const parcel *)leftover)->file, err);
}

static spw_status open_parcel(download *d, const msg_offer *offer, spw_error *err) {
    loop *l = d->link->loop;
    parcel **out = &d->transfer.parcel;
    if (!download_resumes(offer->kind) || (!d->resume_file && !d->leftover))
        return parcel_open(l, offer->parcel, open_scratch_file, d->scratch, out, err);
    if (d->resume_file)
        return parcel_open(l, offer->parcel, reopen, d->resume_file, out, err);
    /* Tasks run in order, so the worker duplicates the descriptor before it closes the file. */
    const spw_status status = parcel_open(l, offer->parcel, share, d->leftover, out, err);
    parcel_release(&d->leftover);
    return status;
}

static spw_status take_offer(download *d, const msg_offer *offer, spw_error *err) {
    transfer *t = &d->transfer;
    if (!t->open || t->parcel || t->current ||
        (offer->via == VIA_BUCKET && !(conn_features(d->link->up) & FEATURE_BUCKET)))
        return message_unexpected(MSG_OFFER, err);
    if (open_parcel(d, offer, err) != SPW_OK) {
        link_fail(d->link, err);
        return SPW_OK;
    }
    t->offer = *offer;
    t->parcel->unhashed = offer->kind == PARCEL_SNAPSHOT;
    t->parcel->size_limit = offer->dense_bytes + offer->dense_bytes / 8 + MAX_RECORD_BYTES;
    if (offer->via == VIA_BUCKET)
        bucket_reader_want(&d->bucket, t->parcel);
    else
        source_want(d->source, t->parcel);
    if (offer->via != VIA_UNKNOWN || relay_is_worth_asking(t->held.number, offer->newest))
        source_set_bypass(d->source, offer->via >= VIA_HUB);
    relay_keep(d->relay, t->parcel, offer->kind, &t->held);
    return SPW_OK;
}

/* Messages about a parcel may still arrive after this side has abandoned it. */
static bool is_fetching(const transfer *t, uint64_t id) {
    return t->open && t->parcel && t->parcel->id == id;
}

/* A parcel that is complete and committed can be applied without the hub. */
static bool needs_the_hub(const transfer *t) {
    return t->parcel && !(parcel_complete(t->parcel) && t->version.number != SPW_NO_VERSION);
}

spw_status download_on_message(download *d, const message *m, spw_error *err) {
    transfer *t = &d->transfer;
    if (m->type == MSG_OFFER)
        return take_offer(d, &m->offer, err);
    if (m->type == MSG_HASHES && is_fetching(t, m->hashes.parcel))
        return parcel_take_hashes(t->parcel, &m->hashes, err);
    if (m->type == MSG_LINK) {
        bucket_reader_take_link(&d->bucket, &m->link);
    } else if (m->type == MSG_CURRENT) {
        t->offer.newest = m->current;
        t->current = t->open && !t->parcel;
    } else if (m->type == MSG_COMMITTED && is_fetching(t, m->committed.parcel)) {
        t->version = m->committed.version;
        t->strong_hash = m->committed.strong_hash;
    } else if (m->type == MSG_WITHDRAWN && is_fetching(t, m->withdrawn.parcel) &&
               needs_the_hub(t)) {
        error_set(&t->parcel->failure, SPW_CANCELLED, "%s", m->withdrawn.why.message);
    }
    return SPW_OK;
}

/* Hashes arrive long before their pieces, so they show early that a file will not fit. */
static void require_disk(parcel *p) {
    const uint64_t known = parcel_known_bytes(p);
    if (p->opened && known - min_u64(known, p->leftover_bytes) > p->room.free)
        error_set(&p->failure, SPW_IO,
                  "No space left on device for a download of %s%s: there is room for %s at %s",
                  p->sealed ? "" : "over ", human_bytes(known).text,
                  human_bytes(p->room.free + p->leftover_bytes).text, p->file.path);
}

static void measure_bandwidth(download *d) {
    transfer *t = &d->transfer;
    uint64_t received = download_received_bytes(d);
    if (!t->first_piece_at && t->parcel->seen) {
        t->first_piece_at = d->link->loop->now;
        t->bytes_before = received;
    }
    if (parcel_complete(t->parcel) && !t->bandwidth &&
        received - t->bytes_before >= LEAST_MEASURED_BYTES)
        t->bandwidth = (received - t->bytes_before) * 1000 /
                       (uint64_t)(d->link->loop->now - t->first_piece_at + 1);
}

void download_tick(download *d) {
    parcel *p = d->transfer.parcel;
    bucket_reader_tick(&d->bucket);
    if (!p || parcel_failed(p))
        return;
    if (d->bucket.has_left) {
        bucket_reader_want(&d->bucket, NULL);
        source_want(d->source, p);
    }
    require_disk(p);
    measure_bandwidth(d);
    if (d->transfer.bandwidth)
        d->source->bandwidth = d->transfer.bandwidth;
    /* A relay that sends a bad piece is dropped. A bad piece from the hub fails the parcel. */
    if (p->forged && !source_uses_relay(d->source))
        error_set(&p->failure, SPW_FORMAT, "a piece from the hub does not match its hash");
}

void download_on_down(download *d) {
    transfer *t = &d->transfer;
    t->open = false;
    if (needs_the_hub(t))
        parcel_fail(t->parcel, &(spw_error){SPW_UNREACHABLE, "the connection was lost"});
}

void download_end(download *d, const spw_error *why) {
    transfer *t = &d->transfer;
    if (why && t->parcel) {
        parcel_fail(t->parcel, why);
        if (!d->resume_file && !d->leftover && t->parcel->opened && download_resumes(t->offer.kind))
            d->leftover = parcel_retain(t->parcel);
    }
    source_want(d->source, NULL);
    bucket_reader_want(&d->bucket, NULL);
    parcel_release(&t->parcel);
    t->open = false;
}

void download_close(download *d) {
    bucket_reader_close(&d->bucket);
    parcel_release(&d->transfer.parcel);
    parcel_release(&d->leftover);
}
