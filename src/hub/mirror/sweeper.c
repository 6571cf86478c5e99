#include "hub/mirror/sweeper.h"

#include <inttypes.h>
#include <stdlib.h>

#define SWEEP_EVERY_MS 600000
#define LEAST_REST_MS 5000
#define PATIENCE_MS 10000
#define MAX_LISTED_PARTS ((size_t)1 << 23)

typedef struct part_name {
    uint64_t id, part;
} part_name;

static int by_name(const void *a, const void *b) {
    const part_name *x = a, *y = b;
    return x->id != y->id ? (x->id > y->id) - (x->id < y->id)
                          : (x->part > y->part) - (x->part < y->part);
}

static s3_session session_of(sweeper *w) {
    return (s3_session){&w->settings, &w->worker.client, PATIENCE_MS};
}

/* ---- On the worker --------------------------------------------------------------------------- */

/* Objects with other names are not Sparrow's, and are left alone. */
static spw_status note_part(void *context, const char *name, spw_error *err) {
    sweeper *w = context;
    part_name found;
    if (!part_key_parse(name, &found.id, &found.part))
        return SPW_OK;
    if (w->count == MAX_LISTED_PARTS)
        return FAIL(err, SPW_REFUSED, "it has more than the limit of %zu parts", MAX_LISTED_PARTS);
    if (!ARRAY_RESERVE(w->parts, w->capacity, w->count))
        return FAIL_MEMORY(err);
    w->parts[w->count++] = found;
    return SPW_OK;
}

/* A listing may be wrong, so a part counts as lost only if it cannot be read either. */
static spw_status check_whole(sweeper *w, const bucket_file *f, bool *is_whole, spw_error *err) {
    const s3_session session = session_of(w);
    part_name name = {f->id, 0};
    while (name.part < parts_in(f->bytes) && w->count &&
           bsearch(&name, w->parts, w->count, sizeof name, by_name))
        name.part++;
    *is_whole = true;
    if (name.part == parts_in(f->bytes))
        return SPW_OK;
    buffer body = {0};
    s3_tag tag = {0};
    const spw_status status =
        s3_get(&session, part_key(name.id, name.part).text, PART_BYTES, &body, &tag, err);
    buffer_free(&body);
    *is_whole = tag.text[0];
    return status;
}

/* `lost` starts with every file. */
static spw_status survey(sweeper *w, spw_error *err) {
    const s3_session session = session_of(w);
    TRY(pins_read(&session, &w->pins, err));
    TRY(s3_list(&session, PARTS_FOLDER, note_part, w, err));
    if (w->count)
        qsort(w->parts, w->count, sizeof *w->parts, by_name);
    for (size_t i = w->lost.count; i-- > 0;) {
        bool is_whole;
        TRY(check_whole(w, &w->lost.files[i], &is_whole, err));
        if (is_whole)
            contents_remove(&w->lost, &w->lost.files[i]);
    }
    return SPW_OK;
}

static void run_survey(task *t) {
    sweeper *w = CONTAINER_OF(t, sweeper, worker.task);
    w->failure.status = survey(w, &w->failure);
}

static spw_status delete_part(const s3_session *s, void *context, size_t index, spw_error *err) {
    const part_name *name = &((const sweeper *)context)->parts[index];
    return s3_delete(s, part_key(name->id, name->part).text, err);
}

static void run_deletions(task *t) {
    sweeper *w = CONTAINER_OF(t, sweeper, worker.task);
    const s3_session session = session_of(w);
    w->failure.status = s3_in_parallel(&session, w->count, delete_part, w, &w->failure);
}

/* ---- On the loop ----------------------------------------------------------------------------- */

static void end_sweep(task *t) {
    sweeper *w = CONTAINER_OF(t, sweeper, worker.task);
    if (w->failure.status != SPW_OK && w->failure.status != SPW_CANCELLED)
        log_line(w->state->log, "old files stay in %s for now: %s", w->settings.url,
                 w->failure.message);
    w->ended_at = w->state->loop->now;
    w->awaited_round = 0;
    free(w->parts);
    w->parts = NULL;
    w->count = w->capacity = 0;
    contents_free(&w->lost);
}

static void forget_lost(const sweeper *w) {
    mirror_state *s = w->state;
    for (size_t i = 0; i < w->lost.count; i++) {
        const bucket_file *f = contents_find_id(&s->contents, w->lost.files[i].id);
        if (f)
            contents_remove(&s->contents, f);
    }
    if (w->lost.count)
        log_line(s->log, "%s has lost parts of %zu files; those that the run needs go up again",
                 w->settings.url, w->lost.count);
}

/* Nothing is deleted until the index is known to be this hub's still. A
 * successor's parts are then not in the listing, since it writes the index before any of them. */
static void on_surveyed(task *t) {
    sweeper *w = CONTAINER_OF(t, sweeper, worker.task);
    mirror_state *s = w->state;
    if (w->failure.status != SPW_OK) {
        end_sweep(t);
        return;
    }
    s->pins = w->pins;
    forget_lost(w);
    if (mirror_retire(s) == SPW_OK)
        contents_drop_retired(&s->contents, w->began - (w->grace_ms + 999) / 1000);
    s->is_unrecorded = true;
    w->awaited_round = w->recorder->started + 1;
}

/* A bucket that is full may refuse the index, which then still names files that are to go. */
static bool is_needed(const sweeper *w, uint64_t id) {
    const bucket_file *named = contents_find_id(&w->recorder->written, id);
    uint64_t parts;
    return (named && !named->retired_at) || contents_find_id(&w->state->contents, id) ||
           uploads_progress(w->uploads, id, &parts);
}

static void start_deleting(sweeper *w) {
    size_t doomed = 0;
    bool is_kept = false;
    for (size_t i = 0; i < w->count; i++) {
        const part_name name = w->parts[i];
        if (i == 0 || name.id != w->parts[i - 1].id)
            is_kept = is_needed(w, name.id);
        if (!is_kept)
            w->parts[doomed++] = name;
    }
    w->count = doomed;
    w->settings = w->state->settings;
    https_worker_submit(&w->worker, w->state->loop, run_deletions, end_sweep);
}

static void start_survey(sweeper *w) {
    mirror_state *s = w->state;
    w->settings = s->settings;
    w->began = time(NULL);
    s->wants_sweep = false;
    if (contents_copy(&w->lost, &s->contents, &w->failure) != SPW_OK ||
        !https_worker_submit(&w->worker, s->loop, run_survey, on_surveyed))
        end_sweep(&w->worker.task);
}

void sweeper_tick(sweeper *w) {
    const mirror_state *s = w->state;
    https_worker_tick(&w->worker);
    if (w->worker.busy)
        return;
    const uint64_t rest_ms = min_u64(s->wants_sweep ? LEAST_REST_MS : SWEEP_EVERY_MS,
                                     max_u64((uint64_t)w->grace_ms, 1000));
    if (w->awaited_round && w->recorder->confirmed >= w->awaited_round)
        start_deleting(w);
    else if (!w->awaited_round &&
             (!w->ended_at || (uint64_t)(s->loop->now - w->ended_at) >= rest_ms))
        start_survey(w);
}

void sweeper_close(sweeper *w) {
    https_worker_close(&w->worker);
    free(w->parts);
    contents_free(&w->lost);
}
