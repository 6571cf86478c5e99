#include "delivery/offload.h"

#include "store/retention.h"

/* A new start is due once the steps since the last take this many times its size, so starts add an
 * eighth to the uplink's load. Only steps that are next to nothing reach the limit on their number.
 */
#define STEPS_PER_START_BYTE 8
#define MOST_STEPS 1024
#define RESERVED_NUMBERS 1000

#define LEAST_RETRY_MS 50
#define LONGEST_RETRY_MS 10000
#define FAILING_MS 3000
#define LATE_MS 5000
/* A version may always take as long as this many copies would. */
#define LEAST_COPIES 4
#define SLOWEST_RATE 125000
#define FIRST_REST_MS 10000
#define MOST_REST_DOUBLINGS 6

/* One fetcher is served sooner directly, as long as the uplink has time for a second copy. */
bool offload_reads_bucket(const offload_request *r) {
    const bool is_busy =
        r->rate && r->step_ms && 2 * r->step_bytes * 1000 / r->rate > (uint64_t)r->step_ms;
    return !r->is_step || r->is_stored || r->fetchers > 1 || is_busy;
}

/* ---- What goes up ---------------------------------------------------------------------------- */

static bool is_under_way(const upload_view *v, bool is_start, int64_t number) {
    for (size_t i = 0; i < v->count; i++)
        if ((v->under_way[i].kind != PARCEL_DELTA) == is_start &&
            (number == SPW_NO_VERSION || v->under_way[i].number == number))
            return true;
    return false;
}

/* The steps that the bucket lacks on the way to the hub's newest version. */
typedef struct {
    uint64_t bytes; /* UINT64_MAX if the hub lacks one too */
    int64_t oldest;
} gap;

static gap find_gap(const upload_view *v, int64_t stored) {
    gap g = {0, SPW_NO_VERSION};
    for (int64_t number = catalog_head_number(v->hub);
         number > stored && !is_under_way(v, true, number);) {
        const bucket_file *there = contents_find(v->bucket, PARCEL_DELTA, number);
        const catalog_entry *entry = there ? &there->entry : catalog_find(v->hub, number);
        if (!entry || number == 0)
            return (gap){UINT64_MAX, SPW_NO_VERSION};
        if (!there && !is_under_way(v, false, number)) {
            const catalog_file *step = catalog_find_file(v->hub, key_of_step(&entry->version));
            if (!step)
                return (gap){UINT64_MAX, SPW_NO_VERSION};
            g = (gap){g.bytes + step->bytes, number};
        }
        number = entry_parent_number(entry);
    }
    return g;
}

static bool choose(upload_name *out, parcel_kind kind, int64_t number) {
    *out = (upload_name){kind, number};
    return true;
}

/* A chain is renewed with a cumulative delta where it can be, since that is a tenth of an anchor.
 */
static bool choose_renewal(const upload_view *v, const catalog_file *anchor, int64_t stored,
                           upload_name *out) {
    const bucket_chain chain = contents_chain(v->bucket, stored);
    if (!chain.start)
        return false;
    const uint64_t cumulative =
        chain.start->kind == PARCEL_CUMULATIVE ? chain.start->bytes : v->cumulative_bytes;
    const bool derives =
        v->hub_can_derive && catalog_base(v->hub) && cumulative < anchor->bytes / 2;
    const uint64_t bytes = derives && chain.steps >= MAX_CHAIN ? cumulative : anchor->bytes;
    if (chain.steps < MOST_STEPS && chain.step_bytes < STEPS_PER_START_BYTE * bytes)
        return false;
    if (derives && chain.steps >= MAX_CHAIN)
        return choose(out, PARCEL_CUMULATIVE, SPW_NO_VERSION);
    const int64_t number = anchor->key.to.number;
    return number > chain.start->entry.version.number && number <= stored &&
           choose(out, PARCEL_ANCHOR, number);
}

bool offload_next_upload(const upload_view *v, upload_name *out) {
    const catalog_file *anchor = catalog_anchor_for(v->hub, catalog_head_number(v->hub));
    if (!anchor)
        return false;
    const int64_t stored = contents_newest(v->bucket), start = anchor->key.to.number;
    const bool sends_a_start = is_under_way(v, true, SPW_NO_VERSION);
    const gap g = find_gap(v, stored);
    if (g.bytes > anchor->bytes + catalog_bytes_since(v->hub, start))
        return !sends_a_start && choose(out, PARCEL_ANCHOR, start);
    if (g.oldest != SPW_NO_VERSION)
        return choose(out, PARCEL_DELTA, g.oldest);
    if (sends_a_start)
        return false;
    if (catalog_base(v->hub) && !contents_find(v->bucket, PARCEL_ANCHOR, 0))
        return choose(out, PARCEL_ANCHOR, 0);
    return choose_renewal(v, anchor, stored, out);
}

/* A successor begins at a round number. With no version to resume from it can only begin at zero,
 * so a run does not go past that until the bucket has it. */
int64_t offload_last_reserved(const bucket_contents *bucket, int64_t next) {
    if (next <= 1 && contents_newest(bucket) == SPW_NO_VERSION)
        return 0;
    return (next / RESERVED_NUMBERS + 2) * RESERVED_NUMBERS - 1;
}

/* ---- Whether it works ------------------------------------------------------------------------ */

void streak_extend(failure_streak *s, int64_t now) {
    s->since = s->since ? s->since : now;
    s->retry_at = now + (int64_t)min_u64(max_u64((uint64_t)(now - s->since) / 2, LEAST_RETRY_MS),
                                         LONGEST_RETRY_MS);
}

static bool has_lasted(const failure_streak *s, int64_t now) {
    return s->since && now - s->since > FAILING_MS;
}

bucket_state health_state(const bucket_health *h, int64_t now) {
    return has_lasted(&h->parts, now) || has_lasted(&h->index, now) ? BUCKET_FAILING
           : now < h->slow_until                                    ? BUCKET_SLOW
                                                                    : BUCKET_UP;
}

void health_note_rate(bucket_health *h, uint64_t bytes, int64_t ms) {
    h->best_rate = max_u64(h->best_rate, bytes * 1000 / (uint64_t)(ms + 1));
}

void health_note_wait(bucket_health *h, uint64_t bytes, size_t fetchers, int64_t waited_ms,
                      int64_t now) {
    const uint64_t copy_ms = bytes * 1000 / max_u64(h->best_rate, SLOWEST_RATE);
    if ((uint64_t)waited_ms <= LATE_MS + copy_ms * max_u64(fetchers, LEAST_COPIES))
        return;
    h->slow_until = now + offload_rest_ms(++h->late_in_a_row);
    /* The uplink itself may have slowed. If it has not, direct sends will show its rate again. */
    h->best_rate /= 2;
}

int64_t offload_rest_ms(unsigned failures) {
    return (int64_t)FIRST_REST_MS << min_u64(failures - 1, MOST_REST_DOUBLINGS);
}
