#include "hub/mirror/mirror.h"

#include "bucket/rebuild.h"
#include "bucket/signing.h"

#include <inttypes.h>

#define DEFAULT_GRACE_MS (SIGNATURE_SECONDS * 1000)
#define PLAN_EVERY_MS 100
#define REST_AFTER_DROP_MS 1000
/* The rest of the list is for versions as they arrive, and for what followers need. */
#define MOST_PLANNED_UPLOADS 8

/* ---- Starting and stopping ------------------------------------------------------------------- */

static spw_status name_bucket(const mirror *m, spw_status status, spw_error *err) {
    const bucket_settings *b = &m->state.settings;
    if (status != SPW_OK && status != SPW_CANCELLED)
        error_prefix(err, "cannot use %s at %s", b->url, b->host);
    return status;
}

spw_status mirror_prepare(mirror *m, const mirror_options *options, spw_error *err) {
    mirror_state *s = &m->state;
    TRY(bucket_settings_load(options->url, &s->settings, err));
    s->log = options->log;
    s->run = options->run;
    m->client.cancel = options->cancel;
    m->claim = (bucket_claim){options->run, options->log, options->threads,
                              .session = {&s->settings, &m->client, COMMAND_PATIENCE_MS}};
    m->sweeper.grace_ms = options->grace_ms ? options->grace_ms : DEFAULT_GRACE_MS;
    if (!s->settings.is_secure)
        log_line(s->log,
                 "the bucket at %s is reached without TLS, so the run's secrets and weights travel "
                 "in the clear",
                 s->settings.host);
    return name_bucket(m, claim_prepare(&m->claim, err), err);
}

spw_status mirror_open(mirror *m, storage *s, const incoming_upload *u, deriver *d,
                       spw_error *err) {
    m->state.loop = s->loop;
    m->state.storage = s;
    m->upload = u;
    m->deriver = d;
    m->uploads.state = m->sweeper.state = &m->state;
    m->sweeper.recorder = &m->recorder;
    m->sweeper.uploads = &m->uploads;
    m->awaited = m->missed = SPW_NO_VERSION;
    d->has_bucket = true;
    bucket_index index = {0};
    /* Rebuilding the newest version may have outlasted a session token. */
    spw_status status = bucket_keys_load(&m->state.settings.keys, err);
    if (status == SPW_OK)
        status = name_bucket(m, claim_confirm(&m->claim, s, &index, err), err);
    if (status == SPW_OK)
        status = recorder_open(&m->recorder, &m->state, &index, err);
    index_free(&index);
    https_close(&m->client);
    m->is_open = status == SPW_OK;
    return status;
}

void mirror_close(mirror *m) {
    sweeper_close(&m->sweeper);
    uploads_close(&m->uploads);
    /* With only a part of the contents, its last write would lose files. */
    if (!m->is_open)
        m->recorder.is_replaced = true;
    const bool lacks_versions = m->is_open && !m->recorder.is_replaced &&
                                m->recorder.stored < storage_newest(m->state.storage);
    recorder_close(&m->recorder);
    if (lacks_versions)
        log_line(m->state.log,
                 "%s lacks version %" PRId64 ": keep %s, and start the hub on it again to send it",
                 m->state.settings.url, storage_newest(m->state.storage), m->state.run);
    contents_free(&m->state.contents);
    https_close(&m->client);
}

/* ---- For followers --------------------------------------------------------------------------- */

uint64_t mirror_find_stored(const mirror *m, const parcel *p, upload_name name) {
    const bucket_file *f = contents_find(&m->state.contents, name.kind, name.number);
    /* An anchor that was written again, by another zstd, has other bytes. */
    return f && f->bytes == (p->sealed ? p->size : p->file.size) ? f->id : 0;
}

static bool is_verified(const mirror *m, const parcel *p, upload_name name) {
    return p == m->upload->parcel || name.kind == PARCEL_CUMULATIVE;
}

uint64_t mirror_send(mirror *m, parcel *p, upload_name name) {
    const uint64_t id = uploads_find_parcel(&m->uploads, p);
    return id ? id : uploads_add(&m->uploads, p, name, is_verified(m, p, name));
}

bool mirror_progress(const mirror *m, uint64_t id, uint64_t *parts) {
    if (uploads_progress(&m->uploads, id, parts))
        return mirror_health(m) == BUCKET_UP;
    *parts = MAX_FILE_PARTS;
    return contents_find_id(&m->state.contents, id);
}

void mirror_write_link(const mirror *m, uint64_t id, uint64_t part, buffer *out) {
    const object_key key = part_key(id, part);
    signing_write_url(&m->state.settings, &(s3_call){.method = "GET", .key = key.text}, time(NULL),
                      out);
}

void mirror_doubt(mirror *m, parcel *p, upload_name name, uint64_t id, uint64_t part,
                  bucket_fault fault) {
    const bucket_file *whole = contents_find_id(&m->state.contents, id);
    uint64_t stored = whole ? parts_in(whole->bytes) : 0;
    uploads_progress(&m->uploads, id, &stored);
    m->state.wants_sweep |= fault == BUCKET_LACKS_PART;
    if (fault == BUCKET_PART_IS_WRONG && part < stored)
        uploads_repair(&m->uploads, p, name, is_verified(m, p, name), id, part);
}

/* ---- What goes up ---------------------------------------------------------------------------- */

static void send_unless_stored(mirror *m, parcel *p, upload_name name) {
    if (!mirror_find_stored(m, p, name))
        mirror_send(m, p, name);
}

/* While the bucket is not up, versions go in their order, so that the oldest gap closes first. */
static void send_arriving(mirror *m) {
    const incoming_upload *u = m->upload;
    if (!u->parcel || parcel_failed(u->parcel) || u->began_at == m->last_live ||
        mirror_health(m) != BUCKET_UP)
        return;
    m->last_live = u->began_at;
    send_unless_stored(m, u->parcel,
                       (upload_name){u->number ? PARCEL_DELTA : PARCEL_ANCHOR, u->number});
}

static void send_named(mirror *m, upload_name name) {
    storage *s = m->state.storage;
    if (name.kind == PARCEL_CUMULATIVE) {
        const derived_file *f = deriver_get_cumulative(m->deriver);
        if (f)
            send_unless_stored(m, f->parcel, (upload_name){name.kind, f->leads_to.number});
        return;
    }
    const spw_version *v = &catalog_find_stored(&s->catalog, name.number)->version;
    parcel *p;
    if (storage_fetch(s, name.kind == PARCEL_ANCHOR ? key_of_anchor(v) : key_of_step(v), &p,
                      NULL) != SPW_OK)
        return;
    mirror_send(m, p, name);
    parcel_release(&p);
}

static void plan(mirror *m) {
    const int64_t now = m->state.loop->now;
    if (now < m->plan_at || now - m->uploads.dropped_at < REST_AFTER_DROP_MS)
        return;
    m->plan_at = now + PLAN_EVERY_MS;
    upload_name names[MAX_UPLOADS], next;
    upload_view view = {&m->state.storage->catalog,     &m->state.contents,          names, 0,
                        deriver_is_working(m->deriver), m->deriver->cumulative_bytes};
    for (size_t tries = m->uploads.count; tries < MOST_PLANNED_UPLOADS; tries++) {
        view.count = uploads_list_names(&m->uploads, names);
        if (!offload_next_upload(&view, &next))
            return;
        send_named(m, next);
    }
}

/* ---- Whether it keeps up --------------------------------------------------------------------- */

static bool lacks_only_head(const mirror *m) {
    const catalog_entry *head = catalog_head(&m->state.storage->catalog);
    return head && m->recorder.stored == entry_parent_number(head);
}

bool mirror_is_behind(const mirror *m) {
    const catalog_entry *head = catalog_head(&m->state.storage->catalog);
    return head &&
           (m->recorder.stored < entry_parent_number(head) || m->recorder.stored < m->missed);
}

static bool lacks_numbers(const mirror *m) {
    return storage_next_number(m->state.storage) > m->recorder.last_reserved;
}

bool mirror_holds_publisher(const mirror *m) {
    return m->is_open &&
           (lacks_numbers(m) || (lacks_only_head(m) && mirror_health(m) == BUCKET_UP));
}

/* The wait is for the publisher's answer, or else for followers who read the newest version. */
static bool is_awaited(const mirror *m, const uplink_demand *demand, int64_t number) {
    if (mirror_health(m) != BUCKET_UP || number <= m->recorder.stored)
        return false;
    return lacks_only_head(m) ||
           (demand->has_readers && !contents_find(&m->state.contents, PARCEL_DELTA, number));
}

static void watch_newest(mirror *m, const uplink_demand *demand, bool yields) {
    mirror_state *s = &m->state;
    const catalog *c = &s->storage->catalog;
    const int64_t now = s->loop->now;
    if (m->awaited != SPW_NO_VERSION && m->awaited <= m->recorder.stored)
        s->health.late_in_a_row = 0;
    const catalog_entry *entry = catalog_find(c, m->awaited);
    if (entry && !yields && is_awaited(m, demand, m->awaited)) {
        health_note_wait(&s->health, entry->version.delta_bytes, demand->fetchers,
                         now - m->awaited_since, now);
        return;
    }
    m->awaited =
        is_awaited(m, demand, catalog_head_number(c)) ? catalog_head_number(c) : SPW_NO_VERSION;
    m->awaited_since = now;
}

/* What the hub sends itself, in place of a slow bucket, shows what the uplink can do. */
static void measure_direct(mirror *m, const uplink_demand *demand) {
    const int64_t now = m->state.loop->now;
    if (demand->sends_live && !m->direct_since && mirror_health(m) == BUCKET_SLOW) {
        m->direct_since = now;
        m->direct_before = demand->step_bytes;
    } else if (!demand->sends_live && m->direct_since) {
        health_note_rate(&m->state.health, demand->step_bytes - m->direct_before,
                         now - m->direct_since);
        m->direct_since = 0;
    }
}

static void log_changes(mirror *m) {
    const mirror_state *s = &m->state;
    const bucket_state state = mirror_health(m);
    m->missed = state == BUCKET_UP ? m->missed : storage_newest(s->storage);
    /* A rest ends by the clock, which does not show that the store answers. */
    const bucket_state known = state == BUCKET_UP && mirror_is_behind(m) ? m->told_state : state;
    if (known != m->told_state && state == BUCKET_UP)
        log_line(s->log, "using %s again", s->settings.url);
    else if (known != m->told_state)
        log_line(s->log, "going on without %s for now: %s", s->settings.url,
                 state == BUCKET_SLOW ? "it is too slow" : s->last_failure.message);
    m->told_state = known;
    const bool is_stopped = lacks_numbers(m) && state != BUCKET_UP;
    if (is_stopped && !m->told_of_numbers)
        log_line(s->log, "the next version must wait for the bucket: %s",
                 m->recorder.last_reserved
                     ? "this hub has used all the numbers that it reserved there"
                     : "it lacks the first");
    m->told_of_numbers = is_stopped;
}

void mirror_tick(mirror *m, const uplink_demand *demand) {
    if (!m->is_open)
        return;
    const bool yields = !demand->has_readers && m->state.loop->now < demand->yields_until;
    send_arriving(m);
    plan(m);
    uploads_tick(&m->uploads, yields);
    recorder_tick(&m->recorder);
    sweeper_tick(&m->sweeper);
    watch_newest(m, demand, yields);
    measure_direct(m, demand);
    log_changes(m);
}
