#include "client/bucket_reader.h"

#include "base/text.h"
#include "net/https_worker.h"

#include <stdio.h>
#include <stdlib.h>

#define FIRST_RETRY_MS 50
#define MOST_RETRY_DOUBLINGS 4
/* The bucket is left once every request has failed for this long. */
#define FAILING_MS 3000
/* It is also left if, over this long, it gives less than the slowest link would, or a small share
 * of what it gave before. */
#define MEASUREMENT_MS 10000
#define LEAST_BYTES_PER_SECOND (32 * KIB)
#define SLOWDOWN 16

/* The fields from `parcel` on are the worker's while it is busy. */
typedef struct part_read {
    https_worker worker;
    bucket_reader *reader;
    parcel *parcel;
    char *url;
    uint64_t part, offset, end; /* in the file; `offset` is where `piece` begins */
    size_t filled;
    uint8_t piece[PIECE_BYTES];
    https_response response;
    spw_error failure;
} part_read;

static loop *loop_of(const bucket_reader *r) {
    return r->link->loop;
}

/* ---- On a worker ----------------------------------------------------------------------------- */

static spw_status hand_over_piece(part_read *read, spw_error *err) {
    loop *l = loop_of(read->reader);
    parcel *p = read->parcel;
    const size_t index = read->offset / PIECE_BYTES;
    loop_lock(l);
    while (l->unwritten_bytes > MAX_UNWRITTEN_BYTES && !l->stopping && !read->worker.cancelled)
        monitor_wait(&l->lock);
    const bool is_wanted = !l->stopping && !read->worker.cancelled && !parcel_failed(p);
    const bool was_forged = p->forged;
    if (is_wanted) {
        parcel_take_piece(p, index, (slice){read->piece, read->filled});
        read->reader->bytes += read->filled;
    }
    const bool is_wrong = p->forged && !was_forged;
    p->forged = was_forged;
    loop_unlock_unchanged(l);
    read->offset += read->filled;
    read->filled = 0;
    return !is_wanted ? FAIL(err, SPW_CANCELLED, "nobody needs it any more")
           : is_wrong ? FAIL(err, SPW_MISMATCH, "it sent a piece that is not the hub's")
                      : SPW_OK;
}

static spw_status take_data(void *owner, slice data, spw_error *err) {
    part_read *read = owner;
    for (reader in = reader_of(data); in.left;) {
        const size_t size = min_u64(PIECE_BYTES, read->end - read->offset);
        const size_t taken = min_u64(size - read->filled, in.left);
        if (!size)
            return FAIL(err, SPW_UNREACHABLE, "it sent more than was asked for");
        read_into(&in, read->piece + read->filled, taken);
        read->filled += taken;
        if (read->filled == size)
            TRY(hand_over_piece(read, err));
    }
    return SPW_OK;
}

static spw_status read_part(part_read *read, spw_error *err) {
    const uint64_t start = read->part * PART_BYTES;
    const https_request request = {"GET",
                                   read->url,
                                   .from = read->offset - start,
                                   .to = read->end - start,
                                   .take = take_data,
                                   .owner = read};
    TRY(https_perform(&read->worker.client, &request, &read->response, err));
    if (read->response.status / 100 != 2)
        return FAIL(err, SPW_UNREACHABLE, "it answers %ld", read->response.status);
    return read->offset < read->end ? FAIL(err, SPW_MISMATCH, "it sent too few bytes") : SPW_OK;
}

static void run_read(task *t) {
    part_read *read = CONTAINER_OF(t, part_read, worker.task);
    read->failure.status = read_part(read, &read->failure);
}

/* ---- On the loop ----------------------------------------------------------------------------- */

static void drop_link(bucket_reader *r, uint64_t part) {
    free(r->links[part % LINK_WINDOW]);
    r->links[part % LINK_WINDOW] = NULL;
}

static void stop(bucket_reader *r) {
    for (size_t i = 0; i < MAX_STREAMS && r->reads[i]; i++)
        https_worker_cancel(&r->reads[i]->worker);
    for (size_t i = 0; i < LINK_WINDOW; i++)
        drop_link(r, i);
    parcel_release(&r->parcel);
}

void bucket_reader_want(bucket_reader *r, parcel *p) {
    stop(r);
    r->parcel = p ? parcel_retain(p) : NULL;
    r->has_left = r->has_asked = r->needs_new_links = false;
    r->first = r->failures = 0;
    r->failing_since = r->retry_at = r->busy_ms = 0;
    r->measured_from = r->bytes;
}

static void leave(bucket_reader *r, uint64_t part, bucket_fault fault, const char *why) {
    message m = {MSG_BUCKET_FAILED, .bucket_failed = {r->parcel->id, part, fault}};
    snprintf(m.bucket_failed.why, sizeof m.bucket_failed.why, "%.*s", MAX_FAILURE_TEXT, why);
    log_line(r->link->log, "leaving the bucket for the hub: %s", why);
    if (r->link->up)
        conn_send(r->link->up, &m);
    stop(r);
    r->has_left = true;
}

static void note_failure(bucket_reader *r, const part_read *read) {
    const int64_t now = loop_of(r)->now;
    const long answer = read->response.status;
    r->failing_since = r->failing_since ? r->failing_since : now;
    r->retry_at = now + (FIRST_RETRY_MS << min_u64(r->failures++, MOST_RETRY_DOUBLINGS));
    /* These are the answers to a link, or to the hub's session token, that has expired. */
    r->needs_new_links |= answer == 400 || answer == 403;
    if (read->failure.status == SPW_MISMATCH || answer == 416)
        leave(r, read->part, BUCKET_PART_IS_WRONG, read->failure.message);
    else if (answer == 404)
        leave(r, read->part, BUCKET_LACKS_PART, "it lacks a part of the file");
    else if (now - r->failing_since > FAILING_MS + conn_allowance_ms(r->link->up))
        leave(r, read->part, BUCKET_UNREACHABLE, read->failure.message);
}

static void on_read(task *t) {
    part_read *read = CONTAINER_OF(t, part_read, worker.task);
    bucket_reader *r = read->reader;
    const bool counts = !read->worker.cancelled && read->failure.status != SPW_CANCELLED;
    if (counts && read->failure.status != SPW_OK)
        note_failure(r, read);
    else if (counts)
        r->failing_since = r->failures = 0;
    free(read->url);
    parcel_release(&read->parcel);
}

void bucket_reader_take_link(bucket_reader *r, const msg_link *m) {
    if (!r->parcel || r->parcel->id != m->parcel)
        return;
    if (!m->url.size) {
        stop(r);
        r->has_left = true;
    } else if (m->part >= r->first && m->part < r->first + LINK_WINDOW) {
        drop_link(r, m->part);
        r->links[m->part % LINK_WINDOW] = strndup((const char *)m->url.data, m->url.size);
    }
}

static void ask_for_links(bucket_reader *r) {
    for (; r->first < r->parcel->ready / PART_PIECES; r->first++)
        drop_link(r, r->first);
    if (r->has_asked && !r->needs_new_links && r->first < r->asked_first + LINK_WINDOW / 4)
        return;
    for (size_t i = 0; r->needs_new_links && i < LINK_WINDOW; i++)
        drop_link(r, i);
    conn_send(r->link->up, &(message){MSG_WANT_LINKS,
                                      .want_links = {r->parcel->id, r->first, r->needs_new_links}});
    r->has_asked = true;
    r->needs_new_links = false;
    r->asked_first = r->first;
}

/* NULL if the part is being read already, or every worker is busy. */
static part_read *find_reader(bucket_reader *r, uint64_t part) {
    part_read *idle = NULL;
    size_t count = 0;
    for (; count < MAX_STREAMS && r->reads[count]; count++) {
        part_read *read = r->reads[count];
        if (read->worker.busy && read->parcel == r->parcel && read->part == part)
            return NULL;
        idle = idle || read->worker.busy ? idle : read;
    }
    if (!idle && count < r->link->hello.streams)
        idle = r->reads[count] = calloc(1, sizeof *idle);
    return idle;
}

static void start_read(bucket_reader *r, uint64_t part) {
    parcel *p = r->parcel;
    const uint64_t end = min_u64((part + 1) * PART_BYTES, parcel_known_bytes(p));
    uint64_t offset = part * PART_BYTES;
    while (offset < end && parcel_has(p, offset / PIECE_BYTES))
        offset += PIECE_BYTES;
    part_read *read = offset < end ? find_reader(r, part) : NULL;
    char *link = read ? strdup(r->links[part % LINK_WINDOW]) : NULL;
    if (!link)
        return;
    read->reader = r;
    read->parcel = parcel_retain(p);
    read->url = link;
    read->part = part;
    read->offset = offset;
    read->end = end;
    read->filled = 0;
    if (https_worker_submit(&read->worker, loop_of(r), run_read, on_read))
        return;
    free(link);
    parcel_release(&read->parcel);
    leave(r, part, BUCKET_UNREACHABLE, "no thread can be started");
}

static void measure_rate(bucket_reader *r, int64_t elapsed_ms) {
    r->busy_ms += (int64_t)min_u64((uint64_t)elapsed_ms, 4 * LOOP_TICK_MS);
    if (r->busy_ms < MEASUREMENT_MS + conn_allowance_ms(r->link->up))
        return;
    const uint64_t rate = (r->bytes - r->measured_from) * 1000 / (uint64_t)r->busy_ms;
    const bool is_slow = rate < max_u64(LEAST_BYTES_PER_SECOND, r->best_rate / SLOWDOWN);
    /* Its own link may be what has slowed, so the best rate is forgotten by degrees. */
    r->best_rate = max_u64(rate, r->best_rate / 2);
    r->busy_ms = 0;
    r->measured_from = r->bytes;
    char why[64];
    snprintf(why, sizeof why, "it sends only %s a second", human_bytes(rate).text);
    if (is_slow)
        leave(r, r->first, BUCKET_UNREACHABLE, why);
}

static bool is_reading(const bucket_reader *r) {
    return r->parcel && r->link->up && !parcel_failed(r->parcel) && !parcel_complete(r->parcel);
}

void bucket_reader_tick(bucket_reader *r) {
    const int64_t now = loop_of(r)->now, elapsed_ms = now - r->ticked_at;
    bool is_busy = false;
    r->ticked_at = now;
    for (size_t i = 0; i < MAX_STREAMS && r->reads[i]; i++) {
        https_worker_tick(&r->reads[i]->worker);
        is_busy |= r->reads[i]->worker.busy;
    }
    if (is_reading(r) && is_busy && loop_of(r)->unwritten_bytes <= MAX_UNWRITTEN_BYTES)
        measure_rate(r, elapsed_ms);
    if (!is_reading(r) || now < r->retry_at || !parcel_knows_what_it_lacks(r->parcel))
        return;
    ask_for_links(r);
    for (uint64_t part = r->first; part < r->first + LINK_WINDOW; part++)
        if (r->links[part % LINK_WINDOW])
            start_read(r, part);
}

void bucket_reader_close(bucket_reader *r) {
    stop(r);
    for (size_t i = 0; i < MAX_STREAMS && r->reads[i]; i++) {
        https_worker_close(&r->reads[i]->worker);
        free(r->reads[i]);
        r->reads[i] = NULL;
    }
}
