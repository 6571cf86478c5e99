#include "protocol/message.h"

#include "protocol/coder.h"

#include <math.h>

#define MAX_HELLO_BODY (2 * KIB)
#define MAX_STREAM_BODY (PIECE_BYTES + 64)
#define MAX_CONTROL_BODY (MAX_PAYLOAD_BYTES + 64 * KIB)

/* ---- Fields that several messages share ------------------------------------------------------ */

/* A version's number travels plus one, so that "none" is zero. */
static int64_t code_number(coder *c, int64_t number) {
    return (int64_t)code_varint(c, (uint64_t)number + 1, INT64_MAX) - 1;
}

static void code_holding(coder *c, void *item) {
    holding *held = item;
    held->any = code_flag(c, held->any);
    held->version = code_number(c, held->version);
    code_bytes(c, &held->digest, sizeof held->digest);
    if (!held->any)
        held->version = SPW_NO_VERSION;
}

static void code_version(coder *c, spw_version *v) {
    v->size = sizeof *v;
    v->number = code_number(c, v->number);
    code_bytes(c, &v->digest, sizeof v->digest);
    code_bytes(c, &v->parent, sizeof v->parent);
    uint64_t *counts[] = {&v->step, &v->elements, &v->changed, &v->dense_bytes, &v->delta_bytes};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        *counts[i] = code_varint(c, *counts[i], UINT64_MAX);
}

static void code_url(coder *c, url *u) {
    if (c->out)
        buffer_put_text(c->out, url_format(u).text);
    else if (url_parse(read_blob(&c->in), u, NULL) != SPW_OK)
        c->in.failed = true;
}

/* A reason always decodes as a failure, whatever status the other end gave it. */
static void code_reason(coder *c, spw_error *why) {
    uint8_t status = (uint8_t)why->status;
    code_bytes(c, &status, sizeof status);
    slice text =
        code_blob(c, (slice){(const uint8_t *)why->message, strlen(why->message)}, SIZE_MAX);
    if (!c->out)
        error_set(why, status && status <= SPW_CANCELLED ? status : SPW_REFUSED, "%.*s",
                  (int)min_u64(text.size, sizeof why->message), (const char *)text.data);
}

static void code_capabilities(coder *c, capabilities *own) {
    if (!code_optional(c, own->release[0]))
        return;
    code_text(c, own->release, sizeof own->release);
    own->offered = code_varint(c, own->offered, UINT64_MAX);
    own->required = code_varint(c, own->required, UINT64_MAX);
}

static void code_origin(coder *c, base_origin *origin) {
    code_text(c, origin->repository, sizeof origin->repository);
    code_text(c, origin->revision, sizeof origin->revision);
    if (origin->repository[0])
        c->in.failed |= origin_set(origin, origin->repository, origin->revision, NULL) != SPW_OK;
}

static void code_output(coder *c, job_output *output) {
    CODE_LIST(c, output->used, output->used_count, MAX_RESULT_VERSIONS, code_holding);
    output->payload = code_blob(c, output->payload, MAX_PAYLOAD_BYTES);
}

/* ---- Connections ----------------------------------------------------------------------------- */

static void code_hello(coder *c, message *m) {
    msg_hello *h = &m->hello;
    code_varint(c, PROTOCOL_VERSION, PROTOCOL_VERSION);
    h->purpose = (purpose)code_varint(c, h->purpose, FOR_STATUS);
    c->in.failed |= h->purpose < FOR_PUBLISHER;
    code_bytes(c, &h->token, sizeof h->token);
    h->client = code_u64(c, h->client);
    h->returning = code_flag(c, h->returning);
    h->streams = code_count(c, h->streams, MAX_STREAMS);
    code_text(c, h->name, sizeof h->name);
    code_text(c, h->region, sizeof h->region);
    h->offers_relay = code_flag(c, h->offers_relay);
    if (h->offers_relay)
        code_url(c, &h->relay);
    if (h->purpose == FOR_PUBLISHER) {
        h->parts = code_count(c, h->parts, MAX_PARTS);
        h->part = code_count(c, h->part, h->parts ? h->parts - 1 : 0);
    }
    code_capabilities(c, &h->capabilities);
    if (!(h->capabilities.offered & FEATURE_JOINS))
        return;
    if (h->purpose == FOR_PUBLISHER)
        code_origin(c, &h->origin);
    if (h->purpose == FOR_FOLLOWER && (h->auto_region = code_flag(c, h->auto_region)))
        code_url(c, &h->relay);
}

static void code_welcome(coder *c, message *m) {
    code_capabilities(c, &m->welcome);
}

static void code_deny(coder *c, message *m) {
    code_reason(c, &m->deny);
}

static slice code_rest(coder *c, slice bytes) {
    if (!c->out)
        return read_slice(&c->in, c->in.left);
    buffer_put(c->out, bytes.data, bytes.size);
    return bytes;
}

static void code_status(coder *c, message *m) {
    m->status = code_rest(c, m->status);
}

static void code_fragment(coder *c, message *m) {
    m->fragment = code_rest(c, m->fragment);
}

static void code_notice(coder *c, message *m) {
    code_text(c, m->notice, sizeof m->notice);
}

/* ---- Catching up ----------------------------------------------------------------------------- */

static void code_need(coder *c, message *m) {
    msg_need *n = &m->need;
    code_holding(c, &n->held);
    n->target = code_number(c, n->target);
    n->last_failed = code_flag(c, n->last_failed);
    n->bandwidth = code_varint(c, n->bandwidth, INT64_MAX);
    n->decode_rate = code_varint(c, n->decode_rate, INT64_MAX);
    if (!code_optional(c, n->base))
        return;
    n->base = (base_access)code_varint(c, n->base, BASE_AT_HAND);
    n->lacking = code_blob(c, n->lacking, MAX_LACKING_BYTES);
}

static void code_current(coder *c, message *m) {
    m->current = code_number(c, m->current);
}

static void code_offer(coder *c, message *m) {
    msg_offer *o = &m->offer;
    o->parcel = code_u64(c, o->parcel);
    o->kind = (parcel_kind)code_varint(c, o->kind, PARCEL_SNAPSHOT);
    o->newest = code_number(c, o->newest);
    if (!code_optional(c, o->bytes || o->via))
        return;
    o->via = (parcel_source)code_varint(c, o->via, VIA_BUCKET);
    o->bytes = code_varint(c, o->bytes, INT64_MAX);
    o->later_bytes = code_varint(c, o->later_bytes, INT64_MAX);
    o->dense_bytes = code_varint(c, o->dense_bytes, INT64_MAX);
    if (o->kind != PARCEL_BASE)
        return;
    code_origin(c, &o->origin);
    o->anchor_bytes = code_varint(c, o->anchor_bytes, INT64_MAX);
    o->hub_bandwidth = code_varint(c, o->hub_bandwidth, INT64_MAX);
}

static void code_hash(coder *c, void *item) {
    code_bytes(c, item, sizeof(sha256));
}

static void code_hashes(coder *c, message *m) {
    m->hashes.parcel = code_u64(c, m->hashes.parcel);
    m->hashes.size = code_varint(c, m->hashes.size, MAX_PIECES * PIECE_BYTES);
    CODE_LIST(c, m->hashes.items, m->hashes.count, MAX_HASHES, code_hash);
}

static void code_committed(coder *c, message *m) {
    m->committed.parcel = code_u64(c, m->committed.parcel);
    code_version(c, &m->committed.version);
    m->committed.has_strong_hash = code_optional(c, m->committed.has_strong_hash);
    if (m->committed.has_strong_hash)
        code_hash(c, &m->committed.strong_hash);
}

static void code_snapshot(coder *c, message *m) {
    m->snapshot.parcel = code_u64(c, m->snapshot.parcel);
    code_holding(c, &m->snapshot.weights);
}

static void code_withdrawn(coder *c, message *m) {
    m->withdrawn.parcel = code_u64(c, m->withdrawn.parcel);
    code_reason(c, &m->withdrawn.why);
}

static void code_fetches(coder *c, fetch_report *f) {
    f->kept_from = code_number(c, f->kept_from);
    uint64_t *counts[] = {&f->relay_bytes, &f->base_bytes, &f->join_bytes, &f->join_total,
                          &f->join_rate};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        *counts[i] = code_varint(c, *counts[i], INT64_MAX);
    if (code_optional(c, f->bucket_bytes))
        f->bucket_bytes = code_varint(c, f->bucket_bytes, INT64_MAX);
}

static void code_report(coder *c, message *m) {
    code_holding(c, &m->report.active);
    m->report.staged = code_number(c, m->report.staged);
    m->report.capacity = code_count(c, m->report.capacity, UINT32_MAX);
    if (!code_optional(c, m->report.failure[0] || m->report.relay_room || m->report.has_fetches))
        return;
    code_text(c, m->report.failure, sizeof m->report.failure);
    m->report.relay_room = code_count(c, m->report.relay_room, UINT32_MAX);
    m->report.has_fetches = code_optional(c, m->report.has_fetches);
    if (m->report.has_fetches)
        code_fetches(c, &m->report.fetches);
}

static void code_source(coder *c, message *m) {
    m->source.hub_streams = code_count(c, m->source.hub_streams, MAX_STREAMS);
    m->source.relay = code_varint(c, m->source.relay, UINT64_MAX);
    if (m->source.relay)
        code_url(c, &m->source.relay_url);
    if (code_optional(c, m->source.relay_streams || m->source.relay_patience_ms))
        m->source.relay_streams = code_count(c, m->source.relay_streams, MAX_STREAMS);
    if (code_optional(c, m->source.relay_patience_ms))
        m->source.relay_patience_ms = code_count(c, m->source.relay_patience_ms, UINT32_MAX);
}

static void code_pass(coder *c, void *item) {
    code_bytes(c, item, sizeof(token));
}

static void code_passes(coder *c, message *m) {
    CODE_LIST(c, m->passes.items, m->passes.count, MAX_PASSES, code_pass);
}

static void code_relay_failed(coder *c, message *m) {
    m->relay_failed = code_u64(c, m->relay_failed);
}

static void code_want_links(coder *c, message *m) {
    m->want_links.parcel = code_u64(c, m->want_links.parcel);
    m->want_links.first = code_varint(c, m->want_links.first, MAX_FILE_PARTS);
    m->want_links.again = code_flag(c, m->want_links.again);
}

static void code_link(coder *c, message *m) {
    m->link.parcel = code_u64(c, m->link.parcel);
    m->link.part = code_varint(c, m->link.part, MAX_FILE_PARTS);
    m->link.url = code_blob(c, m->link.url, MAX_LINK_BYTES);
}

static void code_bucket_failed(coder *c, message *m) {
    msg_bucket_failed *f = &m->bucket_failed;
    f->parcel = code_u64(c, f->parcel);
    f->part = code_varint(c, f->part, MAX_FILE_PARTS);
    f->fault = (bucket_fault)code_varint(c, f->fault, BUCKET_PART_IS_WRONG);
    code_text(c, f->why, sizeof f->why);
}

/* ---- Publishing ------------------------------------------------------------------------------ */

static void code_upload(coder *c, message *m) {
    msg_upload *u = &m->upload;
    u->parcel = code_u64(c, u->parcel);
    code_holding(c, &u->parent);
    u->step = code_varint(c, u->step, INT64_MAX);
    if (!code_optional(c, u->of_part || u->has_integers))
        return;
    u->round = code_varint(c, u->round, UINT64_MAX);
    u->encoding = (spw_encoding)code_varint(c, u->encoding, SPW_DENSE);
    u->allow_removal = code_flag(c, u->allow_removal);
    if (code_optional(c, u->has_integers))
        u->has_integers = code_flag(c, u->has_integers);
    u->of_part = u->round || !u->has_integers;
}

static void code_ready(coder *c, message *m) {
    msg_ready *r = &m->ready;
    r->parcel = code_u64(c, r->parcel);
    r->for_part = code_optional(c, r->for_part);
    if (!r->for_part)
        return;
    r->known_hashes = code_varint(c, r->known_hashes, MAX_PIECES);
    r->knows_all = code_flag(c, r->knows_all);
}

static void code_give_up(coder *c, message *m) {
    m->give_up.round = code_varint(c, m->give_up.round, UINT64_MAX);
    code_reason(c, &m->give_up.why);
    if (m->give_up.round == 0)
        m->give_up.why = (spw_error){0};
}

static void code_newest(coder *c, message *m) {
    m->newest.round = code_varint(c, m->newest.round, UINT64_MAX);
    code_version(c, &m->newest.version);
}

/* ---- Streams --------------------------------------------------------------------------------- */

static void code_range(coder *c, void *item) {
    piece_range *range = item;
    range->begin = c->position + code_varint(c, range->begin - c->position, MAX_PIECES);
    range->end = c->position = range->begin + code_varint(c, range->end - range->begin, MAX_PIECES);
}

static void code_want(coder *c, message *m) {
    m->want.serial = code_varint(c, m->want.serial, UINT64_MAX);
    m->want.parcel = code_u64(c, m->want.parcel);
    CODE_LIST(c, m->want.ranges, m->want.count, MAX_WANTED_RANGES, code_range);
}

static void code_piece(coder *c, message *m) {
    m->piece.parcel = code_u64(c, m->piece.parcel);
    m->piece.index = code_varint(c, m->piece.index, MAX_PIECES);
    m->piece.data = code_blob(c, m->piece.data, PIECE_BYTES);
}

static void code_missing(coder *c, message *m) {
    m->missing = code_u64(c, m->missing);
}

/* ---- Jobs ------------------------------------------------------------------------------------ */

static void code_task(coder *c, char task[MAX_NAME + 1]) {
    if (code_optional(c, task[0]))
        code_text(c, task, MAX_NAME + 1);
}

static void code_job(coder *c, void *item) {
    submitted_job *job = item;
    job->answered = code_flag(c, job->answered);
    job->payload = code_blob(c, job->payload, MAX_PAYLOAD_BYTES);
}

static void code_submit(coder *c, message *m) {
    msg_submit *s = &m->submit;
    s->max_attempts = code_count(c, s->max_attempts, UINT32_MAX);
    s->lease_ms = code_count(c, s->lease_ms, UINT32_MAX);
    s->deadline_ms = code_count(c, s->deadline_ms, UINT32_MAX);
    s->in_flight = code_flag(c, s->in_flight);
    s->batch = code_varint(c, s->batch, INT64_MAX);
    s->min_version = code_varint(c, s->min_version, INT64_MAX);
    s->first_index = code_count(c, s->first_index, INT32_MAX);
    CODE_LIST(c, s->jobs, s->count, MAX_OPEN_JOBS, code_job);
    if (code_optional(c, s->task[0] || s->conversations.size))
        code_text(c, s->task, sizeof s->task);
    if (code_optional(c, s->conversations.size)) {
        s->conversations = code_blob(c, s->conversations, s->count * sizeof(uint64_t));
        c->in.failed |=
            s->conversations.size && s->conversations.size < s->count * sizeof(uint64_t);
    }
}

static void code_index(coder *c, void *item) {
    uint32_t *index = item;
    *index = code_count(c, *index, INT32_MAX);
}

static void code_forget(coder *c, message *m) {
    m->forget.batch = code_varint(c, m->forget.batch, UINT64_MAX);
    CODE_LIST(c, m->forget.indices, m->forget.count, MAX_OPEN_JOBS, code_index);
}

static void code_batch(coder *c, void *item) {
    uint64_t *batch = item;
    *batch = code_varint(c, *batch, UINT64_MAX);
}

static void code_keep(coder *c, message *m) {
    CODE_LIST(c, m->keep.batches, m->keep.count, MAX_OPEN_BATCHES, code_batch);
}

static void code_outcome(coder *c, message *m) {
    msg_outcome *o = &m->outcome;
    o->batch = code_varint(c, o->batch, UINT64_MAX);
    o->index = code_varint(c, o->index, UINT64_MAX);
    o->dropped = code_flag(c, o->dropped);
    code_text(c, o->text, sizeof o->text);
    if (o->dropped)
        return;
    code_output(c, &o->output);
    if (code_optional(c, o->lease))
        o->lease = code_u64(c, o->lease);
}

static void code_refuse(coder *c, message *m) {
    msg_refuse *r = &m->refuse;
    r->batch = code_varint(c, r->batch, UINT64_MAX);
    r->index = code_varint(c, r->index, INT32_MAX);
    r->lease = code_u64(c, r->lease);
    code_text(c, r->why, sizeof r->why);
}

static void code_scoring(coder *c, message *m) {
    m->scoring = code_flag(c, m->scoring);
}

static void code_point(coder *c, void *item) {
    curve_point *point = item;
    point->step = code_varint(c, point->step, INT64_MAX);
    code_bytes(c, &point->value, sizeof point->value);
    c->in.failed |= !isfinite(point->value);
}

static void code_curve(coder *c, message *m) {
    m->curve.kind = (spw_curve)code_count(c, m->curve.kind, CURVE_KINDS - 1);
    code_point(c, &m->curve.latest);
    CODE_LIST(c, m->curve.points, m->curve.count, MAX_CURVE_POINTS, code_point);
}

static void code_fleet(coder *c, message *m) {
    m->fleet = code_varint(c, m->fleet, UINT64_MAX);
}

static void code_await(coder *c, message *m) {
    m->await = code_varint(c, m->await, INT64_MAX);
}

static void code_lease(coder *c, void *item) {
    code_bytes(c, item, sizeof(uint64_t));
}

static void code_join(coder *c, message *m) {
    m->join.draining = code_flag(c, m->join.draining);
    CODE_LIST(c, m->join.leases, m->join.count, MAX_HELD_LEASES, code_lease);
    code_task(c, m->join.task);
}

static void code_grant(coder *c, message *m) {
    msg_grant *g = &m->grant;
    g->lease = code_u64(c, g->lease);
    g->batch = code_varint(c, g->batch, UINT64_MAX);
    g->index = code_varint(c, g->index, UINT64_MAX);
    g->min_version = code_varint(c, g->min_version, INT64_MAX);
    g->in_flight = code_flag(c, g->in_flight);
    g->payload = code_blob(c, g->payload, MAX_PAYLOAD_BYTES);
}

static void code_revoke(coder *c, message *m) {
    m->revoke = code_u64(c, m->revoke);
}

static void code_recall(coder *c, message *m) {
    m->recall = code_u64(c, m->recall);
}

static void code_progress(coder *c, message *m) {
    m->progress.lease = code_u64(c, m->progress.lease);
    m->progress.tokens = code_count(c, m->progress.tokens, UINT32_MAX);
}

static void code_result(coder *c, message *m) {
    m->result.lease = code_u64(c, m->result.lease);
    m->result.tokens = code_count(c, m->result.tokens, UINT32_MAX);
    code_output(c, &m->result.output);
}

static void code_fail(coder *c, message *m) {
    m->fail.lease = code_u64(c, m->fail.lease);
    m->fail.tokens = code_count(c, m->fail.tokens, UINT32_MAX);
    code_text(c, m->fail.why, sizeof m->fail.why);
}

static void code_verdict(coder *c, message *m) {
    m->verdict.lease = code_u64(c, m->verdict.lease);
    code_text(c, m->verdict.refusal, sizeof m->verdict.refusal);
}

/* ---- The table ------------------------------------------------------------------------------- */

static const struct {
    unsigned senders;
    feature_set features;               /* that both ends must have offered */
    void (*code)(coder *c, message *m); /* NULL if the body is empty */
} rules[MSG_TYPE_COUNT] = {
    [MSG_HELLO] = {FROM_STRANGER, 0, code_hello},
    [MSG_WELCOME] = {FROM_HUB | FROM_STREAM, 0, code_welcome},
    [MSG_DENY] = {FROM_HUB | FROM_STREAM, 0, code_deny},
    [MSG_STATUS] = {FROM_HUB, 0, code_status},
    [MSG_REPLACED] = {FROM_HUB, 0, NULL},
    [MSG_FRAGMENT] = {FROM_HUB | FROM_FOLLOWER | FROM_TRAINER, FEATURE_FRAGMENTS, code_fragment},
    [MSG_NOTICE] = {FROM_HUB, FEATURE_REFUSAL, code_notice},
    [MSG_NEED] = {FROM_FOLLOWER | FROM_PUBLISHER, 0, code_need},
    [MSG_CURRENT] = {FROM_HUB, 0, code_current},
    [MSG_OFFER] = {FROM_HUB, 0, code_offer},
    [MSG_HASHES] = {FROM_HUB | FROM_PUBLISHER | FROM_PART, 0, code_hashes},
    [MSG_COMMITTED] = {FROM_HUB, 0, code_committed},
    [MSG_WITHDRAWN] = {FROM_HUB | FROM_PUBLISHER, 0, code_withdrawn},
    [MSG_REPORT] = {FROM_FOLLOWER, 0, code_report},
    [MSG_SOURCE] = {FROM_HUB, 0, code_source},
    [MSG_RELAY_FAILED] = {FROM_FOLLOWER, 0, code_relay_failed},
    [MSG_UPLOAD] = {FROM_PUBLISHER | FROM_PART, 0, code_upload},
    [MSG_READY] = {FROM_HUB, 0, code_ready},
    [MSG_GIVE_UP] = {FROM_PART, 0, code_give_up},
    [MSG_NEWEST] = {FROM_HUB, 0, code_newest},
    [MSG_PASSES] = {FROM_HUB, FEATURE_PASSES, code_passes},
    [MSG_OUTDATED] = {FROM_HUB, FEATURE_OUTDATED, NULL},
    [MSG_SNAPSHOT] = {FROM_HUB, FEATURE_JOINS, code_snapshot},
    [MSG_WANT_LINKS] = {FROM_FOLLOWER, FEATURE_BUCKET, code_want_links},
    [MSG_LINK] = {FROM_HUB, FEATURE_BUCKET, code_link},
    [MSG_BUCKET_FAILED] = {FROM_FOLLOWER, FEATURE_BUCKET, code_bucket_failed},
    [MSG_WANT] = {FROM_STREAM, 0, code_want},
    [MSG_PIECE] = {FROM_STREAM, 0, code_piece},
    [MSG_MISSING] = {FROM_STREAM, 0, code_missing},
    [MSG_SUBMIT] = {FROM_TRAINER, 0, code_submit},
    [MSG_KEEP] = {FROM_TRAINER, 0, code_keep},
    [MSG_OUTCOME] = {FROM_HUB, 0, code_outcome},
    [MSG_FLEET] = {FROM_HUB, 0, code_fleet},
    [MSG_AWAIT] = {FROM_TRAINER, 0, code_await},
    [MSG_REFUSE] = {FROM_TRAINER, FEATURE_REFUSAL, code_refuse},
    [MSG_SCORING] = {FROM_TRAINER, FEATURE_CURVES, code_scoring},
    [MSG_CURVE] = {FROM_TRAINER, FEATURE_CURVES, code_curve},
    [MSG_FORGET] = {FROM_TRAINER, FEATURE_SINGLES, code_forget},
    [MSG_JOIN] = {FROM_FOLLOWER, 0, code_join},
    [MSG_GRANT] = {FROM_HUB, 0, code_grant},
    [MSG_REVOKE] = {FROM_HUB, 0, code_revoke},
    [MSG_PROGRESS] = {FROM_FOLLOWER, 0, code_progress},
    [MSG_RESULT] = {FROM_FOLLOWER, 0, code_result},
    [MSG_FAIL] = {FROM_FOLLOWER, 0, code_fail},
    [MSG_VERDICT] = {FROM_HUB, 0, code_verdict},
    [MSG_DRAIN] = {FROM_FOLLOWER, 0, NULL},
    [MSG_LEAVE] = {FROM_FOLLOWER | FROM_HUB, 0, NULL},
    [MSG_RECALL] = {FROM_HUB, FEATURE_RECALL, code_recall},
    [MSG_HAND_BACK] = {FROM_FOLLOWER, FEATURE_RECALL, code_recall},
};

bool message_is_allowed(unsigned type, unsigned senders, feature_set features) {
    return type < MSG_TYPE_COUNT && (rules[type].senders & senders) &&
           (rules[type].features & ~features) == 0;
}

bool message_follows_jobs(message_type type) {
    switch (type) {
    case MSG_SUBMIT:
    case MSG_KEEP:
    case MSG_OUTCOME:
    case MSG_AWAIT:
    case MSG_REFUSE:
    case MSG_FORGET:
    case MSG_GRANT:
    case MSG_REVOKE:
    case MSG_RESULT:
    case MSG_LEAVE:
    case MSG_RECALL:
        return true;
    default:
        return false;
    }
}

size_t message_size_limit(unsigned senders) {
    return senders == FROM_STRANGER ? MAX_HELLO_BODY
           : senders == FROM_STREAM ? MAX_STREAM_BODY
                                    : MAX_CONTROL_BODY;
}

void message_encode(const message *m, buffer *out) {
    message copy = *m; /* coding assigns to each field */
    if (rules[m->type].code)
        rules[m->type].code(&(coder){.out = out}, &copy);
}

/* The rest of a HELLO can be decoded only if the protocol's version matches. */
static spw_status check_protocol(reader hello, spw_error *err) {
    const uint64_t version = read_varint(&hello);
    if (version == PROTOCOL_VERSION)
        return SPW_OK;
    return FAIL(err, SPW_DENIED, "it speaks protocol %d (Sparrow %s), and this client %llu",
                PROTOCOL_VERSION, spw_release(), (unsigned long long)version);
}

spw_status message_decode(unsigned type, slice body, message *out, buffer *lists, spw_error *err) {
    if (type >= MSG_TYPE_COUNT || !rules[type].senders)
        return message_unexpected(type, err);
    coder c = {.in = reader_of(body), .lists = lists};
    if (type == MSG_HELLO)
        TRY(check_protocol(c.in, err));
    memset(out, 0, sizeof *out);
    out->type = (message_type)type;
    buffer_clear(lists);
    if (rules[type].code)
        rules[type].code(&c, out);
    return c.in.failed ? message_malformed(err) : buffer_status(lists, err);
}

spw_status message_unexpected(unsigned type, spw_error *err) {
    return FAIL(err, SPW_FORMAT, "a message of type %u came where none is allowed", type);
}

spw_status message_malformed(spw_error *err) {
    return FAIL(err, SPW_FORMAT, "a malformed message came");
}
