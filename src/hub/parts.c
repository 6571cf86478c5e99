/* The loop's half of an upload in parts. Each part of a sharded publisher sends its portion of the
 * version as a parcel of its own. The version fails for all once it has failed for one. */
#include "hub/state.h"

#include <stdlib.h>

static bool is_part(const peer *p) {
    return p->hello.parts > 1;
}

/* Whether the upload under way is in parts, and of the present publisher. */
static bool is_gathering(const hub *h) {
    return h->intake.portions && h->intake.session == h->publisher_client;
}

static bool is_sending(const peer *p) {
    const intake *in = &p->hub->intake;
    return p->hello.part < in->portion_count &&
           p->streams.receiving.parcel == in->portions[p->hello.part].parcel;
}

/* One that is here in full is committed all the same: the keeper may be past turning back. */
static void fail_portions(intake *in, const spw_error *why) {
    bool complete = true;
    for (size_t i = 0; i < in->portion_count; i++)
        complete &= parcel_complete(in->portions[i].parcel);
    for (size_t i = 0; !complete && i < in->portion_count; i++)
        if (!parcel_failed(in->portions[i].parcel))
            in->portions[i].parcel->failure = *why;
}

static void give_up(hub *h, uint64_t round, const spw_error *why) {
    intake *in = &h->intake;
    if (round > in->given_up.round)
        in->given_up = (msg_give_up){round, *why};
    if (is_gathering(h) && in->taken.round <= round)
        fail_portions(in, why);
}

void parts_on_new_publisher(hub *h) {
    spw_error why;
    error_set(&why, SPW_CANCELLED, "another publisher has taken over");
    fail_portions(&h->intake, &why);
    h->intake.given_up = (msg_give_up){0};
}

static void take_give_up(peer *p, msg_give_up lost) {
    error_prefix(&lost.why, "part %u", p->hello.part);
    give_up(p->hub, lost.round, &lost.why);
    p->part = (part_requests){.asks_newest = true, .given_up = lost.round};
}

spw_status parts_on_message(peer *p, const message *m, spw_error *err) {
    parcel *own = p->streams.receiving.parcel;
    if (m->type == MSG_HASHES)
        return own && m->hashes.parcel == own->id ? parcel_take_hashes(own, &m->hashes, err)
                                                  : SPW_OK;
    if (m->type == MSG_GIVE_UP) {
        take_give_up(p, m->give_up);
        return SPW_OK;
    }
    p->part.offer = m->upload;
    p->part.has_offer = m->upload.of_part;
    return m->upload.of_part ? SPW_OK : message_malformed(err);
}

void parts_close_upload(intake *in) {
    for (size_t i = 0; i < in->portion_count; i++)
        parcel_release(&in->portions[i].parcel);
    free(in->portions);
    in->portions = NULL;
    in->portion_count = 0;
}

static spw_status open_portions(hub *h, const peer *first, spw_error *err) {
    intake *in = &h->intake;
    in->portions = calloc(first->hello.parts, sizeof *in->portions);
    if (!in->portions)
        return FAIL_MEMORY(err);
    while (in->portion_count < first->hello.parts) {
        upload_portion *next = &in->portions[in->portion_count++];
        file spool;
        next->seen_at = h->loop.now;
        TRY(file_create_scratch(&spool, h->store.folder, err));
        TRY(parcel_open(first->part.offer.parcel, &spool, &next->parcel, err));
    }
    in->session = h->publisher_client;
    in->merged_bytes = DELTA_PREAMBLE_BYTES;
    return intake_open_upload(h, &first->part.offer, true, err);
}

/* A part that is back on a new connection goes on from the hashes that the hub has. */
static void join_upload(peer *p) {
    intake *in = &p->hub->intake;
    const msg_upload *own = &p->part.offer;
    if (p->hello.parts != in->portion_count || own->step != in->taken.step ||
        own->encoding != in->taken.encoding || own->allow_removal != in->taken.allow_removal) {
        spw_error why;
        error_set(&why, SPW_INVALID,
                  "the parts disagree about their number, or the version's step or options");
        give_up(p->hub, own->round, &why);
        withdrawn_send(p->control, own->parcel, &why);
        return;
    }
    parcel *sent = in->portions[p->hello.part].parcel;
    streams_want(&p->streams, sent);
    conn_send(p->control,
              &(message){MSG_READY, .ready = {own->parcel, true, sent->hashed, sent->sealed}});
}

/* False if the offer must wait for another upload to end. */
static bool answer_offer(peer *p) {
    hub *h = p->hub;
    intake *in = &h->intake;
    const msg_upload *offer = &p->part.offer;
    const catalog_entry *head = catalog_head(&h->catalog);
    spw_error why;
    if (head && head->upload == offer->parcel) {
        committed_send(p->control, offer->parcel, &head->version);
    } else if (offer->round <= in->given_up.round) {
        withdrawn_send(p->control, offer->parcel, &in->given_up.why);
    } else if (!in->parcel && open_portions(h, p, &why) != SPW_OK) {
        parts_close_upload(in);
        give_up(h, offer->round, &why);
        withdrawn_send(p->control, offer->parcel, &why);
    } else if (is_gathering(h) && in->taken.parcel == offer->parcel &&
               !parcel_failed(in->portions[0].parcel)) {
        join_upload(p);
    } else {
        return false;
    }
    return true;
}

static void tell_newest(peer *p) {
    const catalog_entry *head = catalog_head(&p->hub->catalog);
    const spw_version newest = head ? head->version : version_none();
    conn_send(p->control, &(message){MSG_NEWEST, .newest = {p->part.given_up, newest}});
    p->part.asks_newest = false;
}

void parts_end_upload(hub *h, const spw_version *committed) {
    intake *in = &h->intake;
    for (size_t i = 0; i < h->peer_count; i++) {
        peer *p = h->peers[i];
        if (!is_sending(p))
            continue;
        streams_want(&p->streams, NULL);
        if (committed) {
            committed_send(p->control, in->taken.parcel, committed);
        } else {
            /* Only now is it lost for good: parts that were not told may offer it again. */
            give_up(h, in->taken.round, &in->parcel->failure);
            withdrawn_send(p->control, in->taken.parcel, &in->parcel->failure);
        }
    }
    if (!committed)
        path_remove(store_incoming_path(&h->store).text);
    parts_close_upload(in);
}

static void note_who_is_here(hub *h) {
    intake *in = &h->intake;
    bool anyone = false;
    for (size_t i = 0; is_gathering(h) && i < h->peer_count; i++) {
        const msg_hello *who = &h->peers[i]->hello;
        if (is_part(h->peers[i]) && who->part < in->portion_count) {
            in->portions[who->part].seen_at = h->loop.now;
            anyone = true;
        }
    }
    /* After an outage of them all, the first one back must not find the others' time run out. */
    for (size_t i = 0; anyone && in->deserted && i < in->portion_count; i++)
        in->portions[i].seen_at = h->loop.now;
    in->deserted = !anyone;
}

static spw_status check_portion(const hub *h, size_t part, spw_error *err) {
    const intake *in = &h->intake;
    const parcel *sent = in->portions[part].parcel;
    if (parcel_failed(sent))
        return error_copy(err, &sent->failure);
    if (parcel_complete(sent))
        return SPW_OK;
    if (sent->forged)
        return FAIL(err, SPW_FORMAT, "a piece from part %zu does not match its hash", part);
    if (h->loop.now - in->portions[part].seen_at > PART_PATIENCE_MS)
        return FAIL(err, SPW_UNREACHABLE, "part %zu of %zu has not been connected for %d seconds",
                    part, in->portion_count, PART_PATIENCE_MS / 1000);
    if (h->loop.now - in->progress_at > UPLOAD_STALL_MS)
        return FAIL(err, SPW_TIMEOUT, "nothing came from part %zu of %zu for %d minutes", part,
                    in->portion_count, UPLOAD_STALL_MS / 60000);
    return SPW_OK;
}

void parts_watch_upload(hub *h) {
    intake *in = &h->intake;
    note_who_is_here(h);
    size_t ready = 0;
    for (size_t i = 0; i < in->portion_count; i++)
        ready += in->portions[i].parcel->ready;
    if (ready != in->ready_before)
        in->progress_at = h->loop.now;
    in->ready_before = ready;
    spw_error why;
    for (size_t i = 0; i < in->portion_count; i++) {
        if (check_portion(h, i, &why) != SPW_OK) {
            fail_portions(in, &why);
            break;
        }
    }
    h->loop.busy |= !parcel_scan(in->parcel, in->merged_bytes, false);
}

void parts_settle(hub *h) {
    for (size_t i = 0; i < h->peer_count; i++) {
        peer *p = h->peers[i];
        if (!is_part(p))
            continue;
        /* An upload in its own session cannot commit without the part that asks. */
        if (p->part.asks_newest && (!h->intake.parcel || is_gathering(h)))
            tell_newest(p);
        if (p->part.has_offer)
            p->part.has_offer = !answer_offer(p);
        streams_settle(&p->streams);
    }
}
