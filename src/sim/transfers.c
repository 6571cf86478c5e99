/* A version's way over a WAN, from the end of training until each actor has staged it. */
#include "sim/world.h"

#include "protocol/limits.h"

#include <stdio.h>

/* ---- At an actor ---- */

static void set_ready(world *w, host *h, bool is_ready) {
    is_ready &= w->scenario->wan->sync.joins;
    w->wan.sources_are_assigned &= h->recipient.is_ready == is_ready;
    h->recipient.is_ready = is_ready;
}

static void finish(world *w, void *owner) {
    host *h = owner;
    transfer *t = &h->transfer;
    flows_change(w);
    meter_host_phase(w, h, WAN_STAGE, false);
    t->state = TRANSFER_IDLE;
    t->held = t->version;
    if (t->held >= t->goal) {
        if (t->has_joined && t->kind == PARCEL_DELTA)
            meter_synced(w, w->steps[t->held - 1].trained_at);
        t->goal = 0;
        set_ready(w, h, true);
        host_stage(w, h, t->held);
    }
    t->has_joined |= t->held >= w->hub.head;
    t->took_snapshot &= t->held < w->hub.head;
    transfer_begin(w, h);
}

void transfer_arrived(world *w, host *h) {
    const wan_sync *sync = &w->scenario->wan->sync;
    transfer *t = &h->transfer;
    int64_t flowed_ms = w->now - t->began_at;
    int64_t decode_ms = t->kind == PARCEL_DELTA ? sync->decode_ms : sync->anchor_decode_ms;
    int64_t left_ms = (decode_ms > flowed_ms ? decode_ms - flowed_ms : 0) + sync->stage_ms +
                      (t->kind == PARCEL_SNAPSHOT ? sync->strong_hash_ms : 0) +
                      bucket_model_delay_ms(w, h);
    t->state = TRANSFER_STAGING;
    t->done = t->size;
    t->rate = 0;
    t->bandwidth = flowed_ms ? (uint64_t)(1000 * t->size / (double)flowed_ms) : 0;
    meter_waited(w, WAN_DECODING, (double)left_ms);
    meter_host_phase(w, h, WAN_FETCH, false);
    meter_host_phase(w, h, WAN_STAGE, true);
    h->fetch.callback = finish;
    wake_after(w, &h->fetch, h->spec->latency_ms + left_ms);
}

static void start_flowing(world *w, void *owner) {
    transfer *t = &((host *)owner)->transfer;
    flows_change(w);
    t->state = TRANSFER_FLOWING;
    t->began_at = w->now;
    t->relay_has_it = false;
    t->missing_at = w->now + MISSING_GRACE_MS;
}

static void take_offer(world *w, host *h) {
    transfer *t = &h->transfer;
    t->version = (uint64_t)t->file.to.number;
    if (t->kind != PARCEL_DELTA)
        set_ready(w, h, false);
    /* A host that is behind stages nothing until it has the version that was newest at first. */
    t->goal = t->goal ? t->goal : w->hub.head;
    memmove(t->recent + 1, t->recent, sizeof t->recent - sizeof *t->recent);
    t->recent[0] = t->kind <= PARCEL_ANCHOR ? t->file : (file_key){0};
}

void transfer_begin(world *w, host *h) {
    transfer *t = &h->transfer;
    if (!h->id || t->state > TRANSFER_WAITING || t->held == w->wan.newest)
        return;
    t->state = TRANSFER_WAITING;
    if (!joins_choose(w, h))
        return;
    flows_change(w);
    take_offer(w, h);
    bucket_model_choose(w, h);
    t->state = TRANSFER_ASKING;
    t->done = t->rate = 0;
    t->limit = WAN_ROUND_TRIPS;
    /* NEED, OFFER and WANT each cross the link. A host that was waiting has already sent NEED. */
    int64_t crossings = t->version == w->wan.newest && w->now == w->wan.began_at ? 2 : 3;
    int64_t delay = crossings * h->spec->latency_ms +
                    llround(link_restart_ms(region_of(w, h), w->scenario->wan->sync.streams));
    meter_waited(w, WAN_ROUND_TRIPS, (double)(delay + h->spec->latency_ms));
    meter_host_phase(w, h, WAN_FETCH, true);
    h->fetch.callback = t->kind == PARCEL_BASE ? finish : start_flowing;
    wake_after(w, &h->fetch, delay + (t->kind == PARCEL_BASE ? joins_fetch_base_ms(w, h) : 0));
}

void transfer_restart(world *w, host *h) {
    wake_cancel(w, &h->fetch);
    h->transfer.state = TRANSFER_IDLE;
    h->transfer.relay = NULL;
    transfer_begin(w, h);
}

void transfer_reset(world *w, host *h, uint64_t held) {
    flows_change(w);
    h->transfer = (transfer){.held = held, .has_joined = held != LEDGER_NO_VERSION};
    snprintf(h->region_name, sizeof h->region_name, "%u", h->place->region % WAN_MAX_REGIONS);
    h->recipient =
        (recipient){.number = h->id,
                    .region = h->region_name,
                    .offers_relay = w->scenario->wan->sync.relays && !region_of(w, h)->is_lone,
                    .wanted_streams = w->scenario->wan->sync.streams};
    set_ready(w, h, held != LEDGER_NO_VERSION);
    w->wan.sources_are_assigned = false;
    meter_host_phase(w, h, WAN_FETCH, false);
    meter_host_phase(w, h, WAN_STAGE, false);
}

/* ---- At the trainer and the hub ---- */

static void extracted(world *w, void *owner) {
    (void)owner;
    flows_change(w);
    meter_phase(w, WAN_EXTRACT, false);
}

static void resume_training(world *w, void *owner) {
    (void)owner;
    w->trainer.training = false;
    trainer_model_poll(w);
}

static void committed(world *w, void *owner) {
    (void)owner;
    hub_model_publish(w);
    if (w->wan.trainer_waits)
        transfer_publish(w);
}

void transfer_publish(world *w) {
    const wan_sync *sync = &w->scenario->wan->sync;
    wan_model *m = &w->wan;
    meter_phase(w, WAN_TRAIN, false);
    meter_phase(w, WAN_EXTRACT, true);
    if (!m->trainer_waits)
        w->steps[m->newest].trained_at = w->now;
    /* The hub takes one version at a time, and answers once the bucket has it. */
    m->trainer_waits = m->newest != w->hub.head || bucket_model_lacks_newest(w);
    if (m->trainer_waits)
        return;
    flows_change(w);
    const int64_t extract_ms = sync->stall_ms + sync->extract_ms;
    m->newest++;
    yielding_on_upload(&m->yielding, (int64_t)m->newest, w->now);
    m->began_at = w->now;
    m->extracted_at = w->now + extract_ms;
    bucket_model_on_publish(w);
    m->committed.callback = committed;
    m->extracted.callback = extracted;
    wake_after(w, &m->committed, extract_ms > sync->decode_ms ? extract_ms : sync->decode_ms);
    wake_after(w, &m->extracted, extract_ms);
    m->resumed.callback = resume_training;
    wake_after(w, &m->resumed, sync->stall_ms ? sync->stall_ms : sync->extract_ms);
    for (size_t i = 0; i < w->scenario->host_count; i++)
        transfer_begin(w, &w->hosts[i]);
}
