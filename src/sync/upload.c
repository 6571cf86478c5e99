/* The loop's half of publishing: offers the version under way, and takes the hub's answer. */
#include "sync/publisher.h"

static void on_up(void *owner) {
    submissions_on_up(owner);
}

static void on_down(void *owner) {
    spw_publisher *p = owner;
    p->upload.offered = p->upload.accepted = p->part.told = false;
}

static void take_newest(spw_publisher *p, const msg_newest *newest) {
    if (!p->part.knows_newest && newest->round == p->part.given_up.round) {
        p->client.held = newest->version;
        p->part.knows_newest = true;
    }
}

static spw_status take_ready(upload *u, const msg_ready *ready, spw_error *err) {
    if (ready->known_hashes > u->parcel->ready)
        return message_malformed(err);
    if (ready->for_part)
        u->announcer = (announcer){.told = ready->known_hashes, .finished = ready->knows_all};
    u->accepted = true;
    return SPW_OK;
}

static bool is_sending(const upload *u, uint64_t id) {
    return u->parcel && u->parcel->id == id;
}

static spw_status on_message(void *owner, const message *m, spw_error *err) {
    spw_publisher *p = owner;
    upload *u = &p->upload;
    switch (m->type) {
    case MSG_NEWEST:
        if (!publisher_is_part(p))
            return message_unexpected(m->type, err);
        take_newest(p, &m->newest);
        return SPW_OK;
    case MSG_READY:
        return is_sending(u, m->ready.parcel) ? take_ready(u, &m->ready, err) : SPW_OK;
    case MSG_COMMITTED:
        if (is_sending(u, m->committed.parcel))
            u->committed = m->committed.version;
        return SPW_OK;
    case MSG_WITHDRAWN:
        if (is_sending(u, m->withdrawn.parcel))
            u->parcel->failure = m->withdrawn.why;
        return SPW_OK;
    case MSG_HASHES:
        return SPW_OK;
    default:
        return submissions_on_message(p, m, err);
    }
}

static void send_give_up(part_state *part, conn *hub) {
    conn_send(hub, &(message){MSG_GIVE_UP, .give_up = part->given_up});
    part->told = true;
}

static void send_offer(spw_publisher *p, conn *hub) {
    upload *u = &p->upload;
    const msg_upload offer = {.parcel = u->parcel->id,
                              .parent = u->parent,
                              .step = u->step,
                              .of_part = publisher_is_part(p),
                              .round = p->part.round,
                              .encoding = p->client.options.encoding,
                              .allow_removal = u->allow_removal};
    conn_send(hub, &(message){MSG_UPLOAD, .upload = offer});
    u->offered = true;
    u->announcer = (announcer){0};
}

static void settle(void *owner) {
    spw_publisher *p = owner;
    upload *u = &p->upload;
    conn *hub = p->client.link.up;
    submissions_settle(p);
    if (hub && publisher_is_part(p) && !p->part.told)
        send_give_up(&p->part, hub);
    if (!u->parcel || upload_is_answered(u) || !hub)
        return;
    if (!u->offered)
        send_offer(p, hub);
    p->client.loop.busy |= !parcel_scan(u->parcel, u->written, u->stage == UPLOAD_SENDING);
    if (u->accepted)
        parcel_announce(u->parcel, &u->announcer, hub);
}

static parcel *find_upload(void *owner, uint64_t id) {
    parcel *p = ((spw_publisher *)owner)->upload.parcel;
    return p && p->id == id ? p : NULL;
}

const client_role publisher_role = {{on_up, on_down, on_message}, settle, find_upload};
