/* The loop's half of catching up: takes the hub's answer to a NEED, and fetches the parcel. */
#include "base/text.h"
#include "sync/client.h"

/* A shorter transfer says more about the round trip than about bandwidth. */
#define LEAST_MEASURED_BYTES (8 * PIECE_BYTES)

static spw_status open_spool(client *c, file *spool, spw_error *err) {
    if (c->resume_file)
        return file_reopen(spool, c->resume_file, err);
    if (!c->leftover.path)
        return file_create_scratch(spool, c->scratch, err);
    *spool = c->leftover;
    c->leftover = (file){0};
    return SPW_OK;
}

static spw_status take_offer(client *c, const msg_offer *offer, spw_error *err) {
    transfer *t = &c->transfer;
    if (!t->open || t->parcel || t->current)
        return message_unexpected(MSG_OFFER, err);
    /* A cover must not overwrite a download that is yet to be resumed. */
    file spool;
    if ((offer->kind == PARCEL_LAYOUT ? file_create_scratch(&spool, c->scratch, err)
                                      : open_spool(c, &spool, err)) != SPW_OK ||
        parcel_open(offer->parcel, &spool, &t->parcel, err) != SPW_OK) {
        link_fail(&c->link, err);
        return SPW_OK;
    }
    t->kind = offer->kind;
    t->head = offer->newest;
    t->disk = disk_room_read(&t->parcel->file);
    source_want(&c->source, t->parcel);
    if (relay_is_worth_asking(c->held.number, offer->newest))
        source_end_bypass(&c->source);
    relay_stock(&c->relay, t->parcel);
    return SPW_OK;
}

/* The hashes run far ahead of the pieces, so they tell early that a file will not fit. */
static void require_disk(transfer *t) {
    parcel *p = t->parcel;
    uint64_t known = p->sealed ? p->size : p->hashed * PIECE_BYTES;
    if (known - min_u64(known, p->leftover_bytes) > t->disk.free && !parcel_failed(p))
        error_set(&p->failure, SPW_IO,
                  "No space left on device for a download of %s%s: there is room for %s at %s",
                  p->sealed ? "" : "over ", human_bytes(known).text,
                  human_bytes(t->disk.free + p->leftover_bytes).text, p->file.path);
}

/* The hub may go on about a parcel for a moment after this side has given it up. */
static bool is_fetching(const transfer *t, uint64_t id) {
    return t->open && t->parcel && t->parcel->id == id;
}

spw_status transfer_on_message(client *c, const message *m, spw_error *err) {
    transfer *t = &c->transfer;
    if (m->type == MSG_OFFER)
        return take_offer(c, &m->offer, err);
    if (m->type == MSG_HASHES && is_fetching(t, m->hashes.parcel)) {
        TRY(parcel_take_hashes(t->parcel, &m->hashes, err));
        require_disk(t);
    } else if (m->type == MSG_CURRENT) {
        t->head = m->current;
        t->current = t->open && !t->parcel;
    } else if (m->type == MSG_COMMITTED && is_fetching(t, m->committed.parcel)) {
        t->version = m->committed.version;
    } else if (m->type == MSG_WITHDRAWN && is_fetching(t, m->withdrawn.parcel)) {
        error_set(&t->parcel->failure, SPW_CANCELLED, "%s", m->withdrawn.why.message);
    }
    return SPW_OK;
}

static void measure_bandwidth(client *c) {
    transfer *t = &c->transfer;
    uint64_t received = c->source.streams.receiving.bytes;
    if (!t->first_piece_at && t->parcel->seen) {
        t->first_piece_at = c->loop.now;
        t->bytes_before = received;
    }
    if (parcel_complete(t->parcel) && !t->bandwidth &&
        received - t->bytes_before >= LEAST_MEASURED_BYTES)
        t->bandwidth =
            (received - t->bytes_before) * 1000 / (uint64_t)(c->loop.now - t->first_piece_at + 1);
}

void transfer_settle(client *c) {
    parcel *p = c->transfer.parcel;
    if (!p || parcel_failed(p))
        return;
    measure_bandwidth(c);
    /* A relay's forgery is dealt with by changing the source, so this one is the hub's. */
    if (p->forged && (!c->source.relay || c->source.bypassing))
        error_set(&p->failure, SPW_FORMAT, "a piece from the hub does not match its hash");
}

void transfer_break(client *c) {
    transfer *t = &c->transfer;
    t->open = false;
    /* One that is here in full, and committed, needs the hub no more. */
    if (t->parcel && !parcel_failed(t->parcel) &&
        !(parcel_complete(t->parcel) && t->version.number != SPW_NO_VERSION))
        error_set(&t->parcel->failure, SPW_UNREACHABLE, "the connection was lost");
}
