#include "hub/publish/parts.h"

/* Whether the upload under way is sharded, and belongs to this part's publisher. */
static bool is_receiving_parts(const sharded_publisher *s, const peer *p) {
    return s->upload->portions && s->upload->session == peer_session(p);
}

static msg_give_up *given_up_by(const sharded_publisher *s, const peer *p) {
    return &contest_entrant(s->contest, peer_session(p))->given_up;
}

static void give_up(sharded_publisher *s, const peer *p, uint64_t round, const spw_error *why) {
    if (round > given_up_by(s, p)->round)
        *given_up_by(s, p) = (msg_give_up){round, *why};
    if (is_receiving_parts(s, p) && s->upload->offer.round <= round)
        upload_cancel(s->upload, why);
}

void parts_on_leave(sharded_publisher *s, const peer *p) {
    s->requests[p->slot] = (part_requests){0};
}

spw_status parts_on_message(sharded_publisher *s, peer *p, const message *m, spw_error *err) {
    part_requests *asked = &s->requests[p->slot];
    parcel *own = p->streams.receiving.parcel;
    if (m->type == MSG_HASHES)
        return own && m->hashes.parcel == own->id ? parcel_take_hashes(own, &m->hashes, err)
                                                  : SPW_OK;
    if (m->type == MSG_GIVE_UP) {
        spw_error why = m->give_up.why;
        error_prefix(&why, "part %u", p->hello.part);
        give_up(s, p, m->give_up.round, &why);
        *asked = (part_requests){.asks_newest = true, .given_up = m->give_up.round};
        return SPW_OK;
    }
    asked->offer = m->upload;
    asked->has_offer = m->upload.of_part;
    return m->upload.of_part ? SPW_OK : message_malformed(err);
}

static void refuse(sharded_publisher *s, const peer *p, const msg_upload *offer,
                   const spw_error *why) {
    give_up(s, p, offer->round, why);
    upload_answer(p, offer->parcel, NULL, why);
}

/* A part that reconnects resumes after the hashes that the hub already has. */
static void join_upload(sharded_publisher *s, peer *p, const msg_upload *own) {
    const incoming_upload *u = s->upload;
    if (p->hello.parts != u->portion_count || own->step != u->offer.step ||
        own->encoding != u->offer.encoding || own->allow_removal != u->offer.allow_removal ||
        own->has_integers != u->offer.has_integers) {
        refuse(s, p, own,
               &(spw_error){
                   SPW_INVALID,
                   "the parts disagree about their number, or the version's step or options"});
        return;
    }
    parcel *sent = u->portions[p->hello.part].parcel;
    streams_want(&p->streams, sent);
    peer_send(p, &(message){MSG_READY, .ready = {own->parcel, true, sent->hashed, sent->sealed}});
}

/* False if the offer must wait for another upload to end. */
static bool answer_offer(sharded_publisher *s, peer *p, const msg_upload *offer) {
    incoming_upload *u = s->upload;
    spw_error why;
    if (upload_answer_repeat(p, offer, s->storage))
        return true;
    if (offer->round <= given_up_by(s, p)->round)
        upload_answer(p, offer->parcel, NULL, &given_up_by(s, p)->why);
    else if (!u->parcel && contest_allows_upload(s->contest, peer_session(p)) &&
             upload_open(u, s->storage, offer, p, &why) != SPW_OK)
        refuse(s, p, offer, &why);
    else if (is_receiving_parts(s, p) && u->offer.parcel == offer->parcel &&
             !parcel_failed(u->portions[0].parcel))
        join_upload(s, p, offer);
    else
        return false;
    return true;
}

void parts_on_upload_end(sharded_publisher *s, const spw_version *committed) {
    const incoming_upload *u = s->upload;
    for (size_t i = 0; i < s->roster->count; i++) {
        peer *p = s->roster->peers[i];
        if (p->hello.part >= u->portion_count ||
            p->streams.receiving.parcel != u->portions[p->hello.part].parcel)
            continue;
        streams_want(&p->streams, NULL);
        /* A round counts as failed only once a part has been told. Until then it can be retried. */
        if (committed)
            upload_answer(p, u->offer.parcel, committed, NULL);
        else
            refuse(s, p, &u->offer, &u->parcel->failure);
    }
}

void parts_tick(sharded_publisher *s, bool may_answer) {
    for (size_t i = 0; i < s->roster->count; i++) {
        peer *p = s->roster->peers[i];
        part_requests *asked = &s->requests[p->slot];
        if (!peer_is_part(p))
            continue;
        /* The answer cannot go stale: its own session's upload cannot commit without this part. */
        if (asked->asks_newest && (!s->upload->parcel || is_receiving_parts(s, p))) {
            const catalog_entry *head = catalog_head(&s->storage->catalog);
            const msg_newest newest = {asked->given_up, head ? head->version : version_none()};
            peer_send(p, &(message){MSG_NEWEST, .newest = newest});
            asked->asks_newest = false;
        }
        if (asked->has_offer && may_answer)
            asked->has_offer = !answer_offer(s, p, &asked->offer);
        streams_tick(&p->streams);
    }
}
