#include "crowd.h"

#include "client/source.h"
#include "sim/random.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_LEASES 32
#define PATIENCE_MS 120000
/* One thread cannot make a thousand handshakes at once within their time limit. */
#define MAX_CONNECTING 32

typedef enum {
    GRANTED,
    RUNNING,
    SENT
} stage;

typedef struct {
    uint64_t id;
    stage stage;
    int64_t ends_at, sent_at;
    holding started_on;
} held_lease;

typedef struct {
    crowd *crowd;
    hub_link link;
    source source;
    holding active, offered;
    parcel *parcel;
    held_lease leases[MAX_LEASES];
    size_t lease_count;
    int64_t free_since[CROWD_CAPACITY]; /* of the slots that are free, oldest first */
    size_t free_slots;
    int64_t renew_at;
} member;

struct crowd {
    loop loop;
    SSL_CTX *tls;
    logger log;
    rng random;
    crowd_tally tally;
    uint8_t result[CROWD_RESULT_BYTES];
    size_t count;
    member members[];
};

static void note_wait(buffer *waits, int64_t ms) {
    buffer_put_u32(waits, (uint32_t)ms);
}

static void report_and_ask(member *m) {
    const msg_report report = {
        .active = m->active, .staged = m->active.version, .capacity = CROWD_CAPACITY};
    const msg_need need = {.held = m->active, .target = SPW_NO_VERSION};
    conn_send(m->link.up, &(message){MSG_REPORT, .report = report});
    conn_send(m->link.up, &(message){MSG_NEED, .need = need});
}

static void on_up(void *owner) {
    member *m = owner;
    report_and_ask(m);
    conn_send(m->link.up, &(message){MSG_JOIN, .join = {0}});
    m->lease_count = 0;
    for (m->free_slots = 0; m->free_slots < CROWD_CAPACITY; m->free_slots++)
        m->free_since[m->free_slots] = 0;
}

static void end_fetch(member *m) {
    source_want(&m->source, NULL);
    parcel_release(&m->parcel);
    m->offered = HOLDING_NOTHING;
}

static void on_down(void *owner) {
    member *m = owner;
    m->crowd->tally.disconnections++;
    end_fetch(m);
    source_reset(&m->source);
}

/* Pieces are checked against their hashes, and then thrown away. */
static spw_status begin_fetch(member *m, uint64_t id, spw_error *err) {
    file sink = {.path = strdup("/dev/null"), .fd = open("/dev/null", O_RDWR | O_CLOEXEC)};
    TRY(parcel_adopt(&m->crowd->loop, id, &sink, &m->parcel, err));
    source_want(&m->source, m->parcel);
    return SPW_OK;
}

static void free_slot(member *m) {
    m->free_since[m->free_slots++] = m->crowd->loop.now;
}

static void end_lease(member *m, uint64_t id, const msg_verdict *verdict) {
    crowd *c = m->crowd;
    held_lease *l = m->leases, *end = m->leases + m->lease_count;
    while (l < end && l->id != id)
        l++;
    if (l == end)
        return;
    if (!verdict) {
        c->tally.revoked++;
    } else if (verdict->refusal[0]) {
        c->tally.refused++;
    } else {
        c->tally.acknowledged++;
        note_wait(&c->tally.acknowledgement_waits, clock_ms() - l->sent_at);
    }
    if (l->stage == RUNNING)
        free_slot(m);
    memmove(l, l + 1, (size_t)(end - l - 1) * sizeof *l);
    m->lease_count--;
}

static spw_status on_message(void *owner, const message *said, spw_error *err) {
    member *m = owner;
    if (said->type == MSG_OFFER)
        return begin_fetch(m, said->offer.parcel, err);
    if (said->type == MSG_HASHES && m->parcel)
        return parcel_take_hashes(m->parcel, &said->hashes, err);
    if (said->type == MSG_SOURCE)
        source_assign(&m->source, &said->source);
    else if (said->type == MSG_COMMITTED)
        m->offered =
            (holding){true, said->committed.version.number, said->committed.version.digest};
    else if (said->type == MSG_GRANT && m->lease_count < MAX_LEASES)
        m->leases[m->lease_count++] = (held_lease){.id = said->grant.lease};
    else if (said->type == MSG_VERDICT)
        end_lease(m, said->verdict.lease, &said->verdict);
    else if (said->type == MSG_REVOKE)
        end_lease(m, said->revoke, NULL);
    else
        return message_unexpected(said->type, err);
    return SPW_OK;
}

static void send_progress(const member *m, const held_lease *l) {
    conn_send(m->link.up, &(message){MSG_PROGRESS, .progress = {l->id, 0}});
}

static void start_job(member *m, held_lease *l) {
    crowd *c = m->crowd;
    if (m->free_since[0])
        note_wait(&c->tally.lease_waits, c->loop.now - m->free_since[0]);
    memmove(m->free_since, m->free_since + 1, --m->free_slots * sizeof *m->free_since);
    l->stage = RUNNING;
    l->started_on = m->active;
    l->ends_at = c->loop.now + random_between(&c->random, 500, 1500);
    send_progress(m, l);
}

static void finish_job(member *m, held_lease *l) {
    const holding used[] = {l->started_on, m->active};
    const job_output output = {used,
                               1 + (l->started_on.version != m->active.version),
                               {m->crowd->result, CROWD_RESULT_BYTES}};
    conn_send(m->link.up, &(message){MSG_RESULT, .result = {l->id, 1000, output}});
    l->stage = SENT;
    l->sent_at = clock_ms();
    free_slot(m);
}

static void tick_member(member *m) {
    crowd *c = m->crowd;
    link_tick(&m->link);
    if (!m->link.up)
        return;
    source_tick(&m->source, NULL);
    if (m->parcel && m->offered.any && parcel_complete(m->parcel)) {
        c->tally.versions_fetched++;
        c->tally.bytes_fetched += m->parcel->size;
        m->active = m->offered;
        end_fetch(m);
        report_and_ask(m);
    }
    bool renewing = c->loop.now >= m->renew_at;
    m->renew_at = renewing ? c->loop.now + RENEW_EVERY_MS : m->renew_at;
    for (held_lease *l = m->leases; l < m->leases + m->lease_count; l++) {
        if (l->stage == RUNNING && l->ends_at <= c->loop.now)
            finish_job(m, l);
        else if (l->stage == RUNNING && renewing)
            send_progress(m, l);
        else if (l->stage == GRANTED && m->free_slots)
            start_job(m, l);
    }
}

static bool is_connected(const member *m) {
    return m->link.up && streams_open_count(&m->source.streams);
}

static void tick(void *owner) {
    crowd *c = owner;
    size_t connecting = 0;
    for (member *m = c->members; m < c->members + c->count; m++)
        if (is_connected(m) || connecting++ < MAX_CONNECTING)
            tick_member(m);
}

static spw_status start(crowd *c, const char *hub, size_t count, const spw_version *first,
                        spw_error *err) {
    static const link_handler handler = {on_up, on_down, on_message};
    TRY(random_fill(c->result, sizeof c->result, err));
    TRY(loop_open(&c->loop, tick, c, err));
    TRY(tls_open_client(&c->tls, err));
    while (c->count < count) {
        member *m = &c->members[c->count++];
        *m = (member){.crowd = c,
                      .active = {true, first->number, first->digest},
                      .link = {.loop = &c->loop,
                               .tls = c->tls,
                               .log = &c->log,
                               .handler = &handler,
                               .owner = m,
                               .timeout_ms = PATIENCE_MS,
                               .hello = {.purpose = FOR_FOLLOWER, .streams = 1}}};
        snprintf(m->link.hello.name, sizeof m->link.hello.name, "actor-%zu", c->count);
        TRY(link_open(&m->link, hub, err));
        TRY(source_open(&m->source, &m->link, err));
    }
    return loop_start(&c->loop, CLIENT_WORKERS, err);
}

spw_status crowd_open(const char *hub, size_t count, const spw_version *first, crowd **out,
                      spw_error *err) {
    *out = calloc(1, sizeof **out + count * sizeof(member));
    return *out ? start(*out, hub, count, first, err) : FAIL_MEMORY(err);
}

crowd_tally crowd_take_tally(crowd *c) {
    monitor_lock(&c->loop.lock);
    crowd_tally tally = c->tally;
    c->tally = (crowd_tally){0};
    for (const member *m = c->members; m < c->members + c->count; m++)
        tally.connected += is_connected(m);
    monitor_unlock(&c->loop.lock);
    return tally;
}

void crowd_close(crowd *c) {
    if (!c)
        return;
    loop_stop(&c->loop);
    for (member *m = c->members; m < c->members + c->count; m++) {
        streams_reset(&m->source.streams);
        parcel_release(&m->parcel);
        link_close(&m->link);
    }
    loop_close(&c->loop);
    tls_close(c->tls);
    buffer_free(&c->tally.lease_waits);
    buffer_free(&c->tally.acknowledgement_waits);
    free(c);
}
