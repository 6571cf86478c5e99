/* The loop's half of publishing: offers the version under way, and takes the hub's answer. */
#include "sync/publisher.h"

static void on_up(void *owner) {
    submissions_on_up(owner);
}

static void on_down(void *owner) {
    spw_publisher *p = owner;
    p->upload.offered = p->upload.accepted = p->part.told = false;
}

static spw_status take_newest(spw_publisher *p, reader *body, spw_error *err) {
    uint64_t round = read_varint(body);
    spw_version newest = version_read(body);
    TRY(message_check(body, err));
    if (!p->part.knows_newest && round == p->part.given_up.round) {
        p->client.held = newest;
        p->part.knows_newest = true;
    }
    return SPW_OK;
}

static void take_ready(spw_publisher *p, reader *body) {
    upload *u = &p->upload;
    if (publisher_is_part(p)) {
        u->announcer.told = read_bounded(body, u->parcel->ready);
        u->announcer.finished = read_u8(body);
    }
    u->accepted = !body->failed;
}

static spw_status on_frame(void *owner, unsigned type, reader *body, spw_error *err) {
    spw_publisher *p = owner;
    if (type == MSG_NEWEST && publisher_is_part(p))
        return take_newest(p, body, err);
    if (type != MSG_READY && type != MSG_COMMITTED && type != MSG_WITHDRAWN)
        return type == MSG_HASHES ? SPW_OK : submissions_on_frame(p, type, body, err);
    upload *u = &p->upload;
    uint64_t id = read_u64(body);
    if (u->parcel && id == u->parcel->id) {
        if (type == MSG_READY) {
            take_ready(p, body);
        } else if (type == MSG_WITHDRAWN) {
            u->parcel->failure = reason_read(body);
        } else {
            spw_version version = version_read(body);
            u->committed = body->failed ? version_none() : version;
        }
    }
    return message_check(body, err);
}

static void send_give_up(part_state *part, conn *hub) {
    buffer *out = conn_begin(hub, MSG_GIVE_UP);
    buffer_put_varint(out, part->given_up.round);
    reason_put(out, &part->given_up.why);
    conn_end(hub);
    part->told = true;
}

static void send_offer(spw_publisher *p, conn *hub) {
    upload *u = &p->upload;
    buffer *out = conn_begin(hub, MSG_UPLOAD);
    buffer_put_u64(out, u->parcel->id);
    holding_put(out, &u->parent);
    buffer_put_varint(out, u->step);
    if (publisher_is_part(p)) {
        buffer_put_varint(out, p->part.round);
        buffer_put_u8(out, (uint8_t)p->client.options.encoding);
        buffer_put_u8(out, u->allow_removal);
    }
    conn_end(hub);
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

const client_role publisher_role = {{on_up, on_down, on_frame}, settle, find_upload};
