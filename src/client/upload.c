#include "client/upload.h"

#include "codec/record.h"

#include <assert.h>

void upload_begin_round(outgoing_upload *u) {
    u->round++;
    u->stage = UPLOAD_ENCODING;
}

void upload_begin(outgoing_upload *u, parcel *p, msg_upload offer) {
    assert(!u->parcel);
    offer.parcel = p->id;
    offer.of_part = u->of_part;
    offer.round = u->round;
    u->stage = UPLOAD_ENCODING;
    u->parcel = p;
    u->offer = offer;
    u->written = DELTA_PREAMBLE_BYTES;
    u->offered = u->accepted = false;
    u->committed = version_none();
}

void upload_grow(outgoing_upload *u, uint64_t bytes, bool last) {
    assert(u->stage == UPLOAD_ENCODING);
    u->written += bytes;
    u->stage = last ? UPLOAD_SENDING : UPLOAD_ENCODING;
    parcel_scan(u->parcel, u->written, last);
}

void upload_ask_newest(outgoing_upload *u) {
    u->told_given_up = u->knows_newest = false;
}

void upload_finish(outgoing_upload *u, const spw_error *why, conn *hub) {
    if (why && u->of_part) {
        /* The hub tells the other parts, and answers this one with its newest version. */
        u->given_up = (msg_give_up){u->round, *why};
        upload_ask_newest(u);
    } else if (why && hub && u->offered) {
        conn_send(hub, &(message){MSG_WITHDRAWN, .withdrawn = {u->parcel->id, *why}});
    }
    if (why && u->parcel)
        parcel_fail(u->parcel, why);
    parcel_release(&u->parcel);
    u->stage = UPLOAD_NONE;
}

void upload_on_down(outgoing_upload *u) {
    u->offered = u->accepted = u->told_given_up = false;
}

bool upload_on_newest(outgoing_upload *u, const msg_newest *newest) {
    if (!u->of_part || u->knows_newest || newest->round != u->given_up.round)
        return false;
    u->knows_newest = true;
    return true;
}

static bool is_sending(const outgoing_upload *u, uint64_t id) {
    return u->parcel && u->parcel->id == id;
}

spw_status upload_on_message(outgoing_upload *u, const message *m, spw_error *err) {
    if (m->type == MSG_READY && is_sending(u, m->ready.parcel)) {
        if (m->ready.known_hashes > u->parcel->ready)
            return message_malformed(err);
        u->announcer = (announcer){.told = m->ready.known_hashes, .finished = m->ready.knows_all};
        u->accepted = true;
    } else if (m->type == MSG_COMMITTED && is_sending(u, m->committed.parcel)) {
        u->committed = m->committed.version;
    } else if (m->type == MSG_WITHDRAWN && is_sending(u, m->withdrawn.parcel)) {
        parcel_fail(u->parcel, &m->withdrawn.why);
    }
    return SPW_OK;
}

void upload_tick(outgoing_upload *u, conn *hub) {
    if (u->of_part && !u->told_given_up)
        conn_send(hub, &(message){MSG_GIVE_UP, .give_up = u->given_up});
    u->told_given_up = true;
    if (!u->parcel || upload_is_answered(u))
        return;
    if (!u->offered)
        conn_send(hub, &(message){MSG_UPLOAD, .upload = u->offer});
    u->offered = true;
    if (u->accepted)
        parcel_announce(u->parcel, &u->announcer, hub);
}
