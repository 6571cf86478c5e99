/* The hub's uploads to a bucket, as fluid flows, chosen by the real rules. No request fails. */
#include "sim/world.h"

#include "protocol/limits.h"

#define ROUNDING 1e-11
#define PARTS_AT_ONCE 8
#define PLANNED_UPLOADS 8
#define LINK_BYTES 400
#define GRACE_SECONDS 3600

static bool has_bucket(const world *w) {
    return w->scenario->wan && w->scenario->wan->sync.bucket;
}

static const sim_upload *find_upload(const bucket_model *b, upload_name name) {
    for (size_t i = 0; i < b->count; i++)
        if (b->uploads[i].name.kind == name.kind && b->uploads[i].name.number == name.number)
            return &b->uploads[i];
    return NULL;
}

static bool is_stored(const bucket_model *b, upload_name name) {
    return contents_find(&b->contents, name.kind, name.number);
}

/* False if there is no room for another. */
static bool send(bucket_model *b, sim_upload upload) {
    if (is_stored(b, upload.name) || find_upload(b, upload.name))
        return true;
    if (b->count == SIM_UPLOADS)
        return false;
    b->uploads[b->count++] = upload;
    return true;
}

static void store(world *w, upload_name name, double size) {
    bucket_contents *c = &w->wan.bucket.contents;
    const bucket_file f = {.kind = name.kind,
                           .bytes = (uint64_t)size,
                           .entry.version = store_model_version(w, name.number)};
    const bucket_needs needs = {.hub = &w->hub.catalog};
    const int64_t seconds = 1 + w->now / 1000;
    world_allocated(w, contents_add(c, &f, NULL) == SPW_OK &&
                           contents_retire(c, &needs, seconds, NULL) == SPW_OK);
    contents_drop_retired(c, seconds - GRACE_SECONDS);
    meter_requests(w, 0, (double)parts_in(f.bytes) + 1);
}

void bucket_model_open(world *w) {
    if (has_bucket(w))
        store(w, (upload_name){PARCEL_ANCHOR, 0}, (double)w->scenario->anchor_bytes);
}

void bucket_model_on_publish(world *w) {
    if (has_bucket(w))
        send(&w->wan.bucket, (sim_upload){{PARCEL_DELTA, (int64_t)w->wan.newest},
                                          .size = (double)w->scenario->delta_bytes,
                                          .made_from = w->now,
                                          .made_until = w->wan.extracted_at});
}

bool bucket_model_lacks_newest(const world *w) {
    return find_upload(&w->wan.bucket, (upload_name){PARCEL_DELTA, (int64_t)w->wan.newest});
}

/* ---- Followers ------------------------------------------------------------------------------- */

static upload_name name_of(const transfer *t) {
    return (upload_name){t->kind, t->file.to.number};
}

static double best_rate(const world *w) {
    const wan_scenario *s = w->scenario->wan;
    return link_goodput(fmin(s->uplink, s->bucket.write_bandwidth));
}

/* The rule only asks whether there is more than one. */
static size_t count_fetchers(const world *w) {
    size_t count = 0;
    for (const host *h = w->hosts; h < w->hosts + w->scenario->host_count && count < 2; h++)
        count += h->id && !h->recipient.relay;
    return count;
}

void bucket_model_choose(world *w, host *h) {
    transfer *t = &h->transfer;
    bucket_model *b = &w->wan.bucket;
    const yielding *y = &w->wan.yielding;
    t->via_bucket = false;
    if (!has_bucket(w) || t->kind == PARCEL_BASE || t->kind == PARCEL_SNAPSHOT)
        return;
    flows_assign_sources(w);
    const offload_request request = {
        .fetchers = count_fetchers(w),
        .is_step = t->kind == PARCEL_DELTA,
        .is_stored = is_stored(b, name_of(t)),
        .step_bytes = w->scenario->delta_bytes,
        .rate = (uint64_t)best_rate(w),
        .step_ms = y->previous_began_at ? y->began_at - y->previous_began_at : 0};
    t->chases_upload = !request.is_stored;
    t->via_bucket = (t->bypassing || !h->recipient.relay) && offload_reads_bucket(&request) &&
                    send(b, (sim_upload){name_of(t), .size = t->size, .made_from = t->made_from,
                                         .made_until = t->made_until});
    meter_requests(w, t->via_bucket ? (double)parts_in((uint64_t)t->size) : 0, 0);
}

static supply made_of(const world *w, const sim_upload *u) {
    if (w->now >= u->made_until)
        return (supply){u->size, INFINITY, w->wan.bucket.limit};
    const double rate = u->size / (double)(u->made_until - u->made_from);
    return (supply){rate * (double)(w->now - u->made_from), rate,
                    u->name.kind == PARCEL_DELTA ? WAN_EXTRACTION : WAN_DECODING};
}

supply bucket_model_supply(const world *w, const transfer *t) {
    const sim_upload *u = find_upload(&w->wan.bucket, name_of(t));
    if (!u)
        return (supply){t->size, 0, t->limit};
    const supply made = made_of(w, u);
    return (supply){u->done, u->rate, u->rate >= made.rate ? made.limit : w->wan.bucket.limit};
}

double bucket_model_read_rate(const world *w, const host *h) {
    const wan_bucket *spec = &w->scenario->wan->bucket;
    const wan_region *region = region_of(w, h);
    const double part_seconds = (double)PART_BYTES / link_stream_limit(region) +
                                (region->round_trip_ms + spec->request_ms) / 1000;
    return fmin(link_goodput(spec->read_bandwidth),
                w->scenario->wan->sync.streams * (double)PART_BYTES / part_seconds) /
           1000;
}

/* The last parts become readable together, once they are whole. */
int64_t bucket_model_delay_ms(const world *w, const host *h) {
    const transfer *t = &h->transfer;
    if (!t->via_bucket)
        return 0;
    const double request_ms = w->scenario->wan->bucket.request_ms;
    const double rate =
        fmin(bucket_model_read_rate(w, h), link_goodput(region_of(w, h)->bandwidth) / 1000);
    const double tail_ms =
        t->chases_upload ? request_ms + fmin(t->size, PARTS_AT_ONCE * PART_BYTES) / rate : 0;
    return llround(tail_ms + request_ms + region_of(w, h)->round_trip_ms);
}

/* ---- Uploads --------------------------------------------------------------------------------- */

static bool is_live(const world *w, const sim_upload *u) {
    return u->name.kind == PARCEL_DELTA && u->name.number >= (int64_t)w->hub.head;
}

/* Every follower gets a step's hashes and links from the hub. */
static double overhead_of(const world *w, const sim_upload *u) {
    const double share = 32.0 / PIECE_BYTES + (double)LINK_BYTES / PART_BYTES;
    return is_live(w, u) ? share * (double)w->scenario->host_count : 0;
}

static bool has_reached(const sim_upload *u, double bytes) {
    return u->done >= bytes - ROUNDING * u->size;
}

void bucket_model_advance(world *w, double elapsed_ms) {
    bucket_model *b = &w->wan.bucket;
    for (sim_upload *u = b->uploads; u < b->uploads + b->count; u++) {
        const double gained = fmax(0, fmin(u->rate * elapsed_ms, made_of(w, u).bytes - u->done));
        u->done += gained;
        meter_written(w, gained, gained * overhead_of(w, u));
    }
}

static void plan(world *w) {
    bucket_model *b = &w->wan.bucket;
    const made_file *last = &w->wan.cumulative;
    upload_name names[SIM_UPLOADS], next;
    for (size_t i = 0; i < b->count; i++)
        names[i] = b->uploads[i].name;
    const upload_view view = {&w->hub.catalog,
                              &b->contents,
                              names,
                              b->count,
                              w->scenario->wan->sync.joins,
                              last->exists ? joins_cumulative_bytes(w, last->version) : 0};
    if (b->count >= PLANNED_UPLOADS || !offload_next_upload(&view, &next))
        return;
    if (next.kind != PARCEL_CUMULATIVE)
        send(b, (sim_upload){next, .size = (double)(next.kind == PARCEL_ANCHOR
                                                        ? w->scenario->anchor_bytes
                                                        : w->scenario->delta_bytes)});
    else if (joins_make_cumulative(w))
        send(b, (sim_upload){{next.kind, last->version},
                             .size = (double)joins_cumulative_bytes(w, last->version),
                             .made_from = last->began_at,
                             .made_until = last->began_at + joins_cumulative_ms(w)});
}

bool bucket_model_settle(world *w) {
    bucket_model *b = &w->wan.bucket;
    const size_t before = b->count;
    b->count = 0;
    for (size_t i = 0; i < before; i++) {
        if (has_reached(&b->uploads[i], b->uploads[i].size))
            store(w, b->uploads[i].name, b->uploads[i].size);
        else
            b->uploads[b->count++] = b->uploads[i];
    }
    const bool any_ended = b->count < before;
    if (has_bucket(w) && (any_ended || b->planned_at_head != w->hub.head))
        plan(w);
    b->planned_at_head = w->hub.head;
    return any_ended;
}

static bool is_read(const world *w) {
    for (const host *h = w->hosts; h < w->hosts + w->scenario->host_count; h++) {
        const transfer *t = &h->transfer;
        if (t->via_bucket && (t->state == TRANSFER_ASKING || t->state == TRANSFER_FLOWING) &&
            find_upload(&w->wan.bucket, name_of(t)))
            return true;
    }
    return false;
}

static bool yields(const world *w) {
    return w->now < yielding_ends_at(&w->wan.yielding) && !is_read(w);
}

/* Of the uplink, with the hashes. It is infinite unless the upload has caught up with its making.
 */
static double demand_of(const world *w, const sim_upload *u) {
    const supply made = made_of(w, u);
    return has_reached(u, made.bytes) ? made.rate * (1 + overhead_of(w, u)) : INFINITY;
}

double bucket_model_demand(const world *w) {
    const bucket_model *b = &w->wan.bucket;
    double demand = 0;
    for (const sim_upload *u = b->uploads; u < b->uploads + b->count; u++)
        demand += demand_of(w, u);
    return demand == 0 || yields(w) ? 0
                                    : fmin(demand, link_goodput(w->scenario->wan->uplink) / 1000);
}

/* The newest version has all but one of the writers, and older files go in their order. */
void bucket_model_set_rates(world *w, double given) {
    bucket_model *b = &w->wan.bucket;
    const wan_bucket *spec = &w->scenario->wan->bucket;
    double room = fmin(link_goodput(spec->write_bandwidth) / 1000,
                       PARTS_AT_ONCE * PART_BYTES / spec->request_ms);
    bool has_cold = false;
    for (const sim_upload *u = b->uploads; u < b->uploads + b->count; u++)
        has_cold |= !is_live(w, u);
    b->limit = room < given ? WAN_BUCKET : WAN_UPLINK;
    for (int live = 1; live >= 0; live--) {
        const double share = live && has_cold ? 1 - 1.0 / PARTS_AT_ONCE : 1;
        for (sim_upload *u = b->uploads; u < b->uploads + b->count; u++) {
            if (is_live(w, u) != live)
                continue;
            const double weight = 1 + overhead_of(w, u);
            u->rate = fmax(0, fmin(fmin(demand_of(w, u), share * given) / weight, share * room));
            given -= u->rate * weight;
            room -= u->rate;
        }
    }
}

double bucket_model_next_change_ms(const world *w) {
    const bucket_model *b = &w->wan.bucket;
    double soonest =
        b->count && yields(w) ? (double)(yielding_ends_at(&w->wan.yielding) - w->now) : INFINITY;
    for (const sim_upload *u = b->uploads; u < b->uploads + b->count; u++) {
        const supply made = made_of(w, u);
        if (w->now < u->made_until)
            soonest = fmin(soonest, (double)(u->made_until - w->now));
        if (u->rate > 0)
            soonest = fmin(soonest, (u->size * (1 - ROUNDING / 2) - u->done) / u->rate);
        if (u->rate > made.rate && !has_reached(u, made.bytes))
            soonest = fmin(soonest, (made.bytes - u->done) / (u->rate - made.rate));
    }
    return soonest;
}
