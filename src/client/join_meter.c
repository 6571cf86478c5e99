#include "client/join_meter.h"

#include "base/text.h"

#include <stdio.h>

#define SAMPLE_EVERY_MS 1000
#define LOG_EVERY_MS 10000

static int64_t now_of(const join_meter *m) {
    return m->download->link->loop->now;
}

static void log_start(const join_meter *m, const msg_offer *offer) {
    const source *from = m->download->source;
    const bool is_near = source_uses_relay(from);
    const uint64_t bytes = offer->bytes + offer->later_bytes;
    log_line(m->log, "joining: fetching %s%s%s from %s%s",
             offer->kind == PARCEL_CUMULATIVE ? "the changes since the base model"
             : offer->kind == PARCEL_DELTA    ? "the steps that it lacks"
                                              : "the whole model",
             offer->bytes ? ", about " : "", offer->bytes ? human_bytes(bytes).text : "",
             is_near                      ? "the relay at "
             : m->download->bucket.parcel ? "the bucket"
                                          : "the hub",
             is_near ? address_format(&from->relay_url.address).text : "");
}

/* The hub offers a second anchor only if the first one's steps are gone, or would take longer. */
static void note_anchor(join_meter *m, uint64_t id) {
    if (m->last_anchor && m->last_anchor != id && !m->told_of_slow_link) {
        log_line(m->log, "the link cannot keep up: the run moves on faster than a whole model and "
                         "its steps arrive, so this follower skips versions");
        m->told_of_slow_link = true;
    }
    m->last_anchor = id;
}

void join_meter_begin(join_meter *m) {
    const msg_offer *offer = &m->download->transfer.offer;
    const bool is_step = offer->kind == PARCEL_DELTA;
    if (offer->kind == PARCEL_ANCHOR)
        note_anchor(m, offer->parcel);
    if (is_step && m->has_joined && !m->is_joining)
        return;
    if (!m->is_joining) {
        m->is_joining = true;
        m->began_at = m->sampled_at = m->logged_at = now_of(m);
        m->before = m->received;
        m->finished_bytes = m->rate = m->sampled_bytes = 0;
    }
    if (offer->kind == PARCEL_LAYOUT || offer->kind == PARCEL_BASE || (is_step && m->told_of_files))
        return;
    m->told_of_files = true;
    log_start(m, offer);
}

static void count_bytes(join_meter *m) {
    const source *from = m->download->source;
    *(source_uses_relay(from) ? &m->received.relay : &m->received.hub) +=
        from->streams.receiving.bytes - m->received.hub - m->received.relay;
    m->received.bucket = m->download->bucket.bytes;
    m->received.base = max_u64(m->received.base, m->base->bytes);
}

void join_meter_end(join_meter *m, const spw_error *failure, bool is_staged) {
    const transfer *t = &m->download->transfer;
    if (failure ? failure->status != SPW_CANCELLED : t->offer.kind == PARCEL_DELTA)
        m->last_anchor = 0;
    if (!m->is_joining || failure)
        return;
    m->finished_bytes += parcel_ready_bytes(t->parcel);
    if (!is_staged)
        return;
    count_bytes(m);
    m->is_joining = m->told_of_files = false;
    m->has_joined = true;
    char from_bucket[64] = "";
    if (m->received.bucket > m->before.bucket)
        snprintf(from_bucket, sizeof from_bucket, "%s from the bucket, ",
                 human_bytes(m->received.bucket - m->before.bucket).text);
    log_line(m->log,
             "joined in %.1f s, with %s%s from the hub, %s from a relay and %s from Hugging Face",
             (double)(now_of(m) - m->began_at) / 1000, from_bucket,
             human_bytes(m->received.hub - m->before.hub).text,
             human_bytes(m->received.relay - m->before.relay).text,
             human_bytes(m->received.base - m->before.base).text);
}

static void measure(join_meter *m) {
    const transfer *t = &m->download->transfer;
    const bool uses_base = m->base->fetch >= FETCH_WANTED;
    if (!t->parcel)
        return;
    m->bytes = m->finished_bytes + parcel_ready_bytes(t->parcel) + (uses_base ? m->base->bytes : 0);
    m->total = m->finished_bytes + max_u64(t->offer.bytes, parcel_known_bytes(t->parcel)) +
               t->offer.later_bytes + (uses_base ? m->base->total : 0);
    const int64_t elapsed = now_of(m) - m->sampled_at;
    if (elapsed < SAMPLE_EVERY_MS)
        return;
    const uint64_t rate =
        (m->bytes - min_u64(m->bytes, m->sampled_bytes)) * 1000 / (uint64_t)elapsed;
    m->rate = m->rate ? (7 * m->rate + rate) / 8 : rate;
    m->sampled_at = now_of(m);
    m->sampled_bytes = m->bytes;
}

void join_meter_tick(join_meter *m) {
    count_bytes(m);
    if (!m->is_joining)
        return;
    measure(m);
    if (now_of(m) - m->logged_at < LOG_EVERY_MS || !m->download->transfer.parcel)
        return;
    m->logged_at = now_of(m);
    log_line(m->log, "joining: %s of %s from %s, %s", human_bytes(m->bytes).text,
             human_bytes(m->total).text,
             m->base->fetch == FETCH_WANTED           ? "Hugging Face"
             : m->download->bucket.parcel             ? "the bucket"
             : source_uses_relay(m->download->source) ? "a relay"
                                                      : "the hub",
             human_time_left(m->total - m->bytes, m->rate).text);
}

void join_meter_report(const join_meter *m, fetch_report *out) {
    out->relay_bytes = m->received.relay;
    out->base_bytes = m->received.base;
    out->bucket_bytes = m->received.bucket;
    if (!m->is_joining)
        return;
    out->join_bytes = m->bytes;
    out->join_total = min_u64(m->total, INT64_MAX);
    out->join_rate = m->rate;
}
