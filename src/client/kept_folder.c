#include "client/kept_folder.h"

#include "base/text.h"
#include "codec/survey.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* The number is the format's version. Nothing outside this folder is touched. */
#define INNER_FOLDER "weights-1"
#define ANCHOR_ENDING ".anchor"
#define DELTA_ENDING ".delta"
/* A restart replays at most this many steps, and a few more that came while an anchor was written.
 */
#define MOST_STEPS 64
#define LEAST_STEPS 4
#define COPY_BYTES (256 * KIB)

typedef struct {
    char text[PATH_MAX + 32];
} kept_path;

static kept_path path_of(const kept_folder *k, int64_t number, const char *ending) {
    kept_path path;
    snprintf(path.text, sizeof path.text, "%s/%012" PRId64 "%.8s", k->path, number, ending);
    return path;
}

spw_status kept_folder_open(kept_folder *k, const char *folder, const logger *log, spw_error *err) {
    *k = (kept_folder){.log = log, .last.number = SPW_NO_VERSION};
    if (!*folder)
        return FAIL(err, SPW_INVALID, "the folder to keep has an empty name");
    TRY(path_join(k->path, folder, INNER_FOLDER, err));
    TRY(path_join(k->download, k->path, ".download", err));
    TRY(folder_create(k->path, 0777, err));
    TRY(folder_lock(&k->lock, k->path, err));
    return output_sweep(k->path, err);
}

static void stop_writing(kept_folder *k) {
    gradual_close(k->writer);
    k->writer = NULL;
    file_close(&k->anchor);
    output_discard(&k->output, NULL);
}

void kept_folder_close(kept_folder *k) {
    stop_writing(k);
    file_close(&k->lock);
}

/* ---- Listing and deleting -------------------------------------------------------------------- */

/* The anchor of `first` and the deltas up to `last`. */
typedef struct {
    const kept_folder *folder;
    int64_t first, last;
} chain;

static spw_status note_anchor(void *context, const char *name, spw_error *err) {
    (void)err;
    if (text_ends_with(name, ANCHOR_ENDING))
        ((chain *)context)->first = strtoll(name, NULL, 10);
    return SPW_OK;
}

static spw_status remove_if_outside(void *context, const char *name, spw_error *err) {
    const chain *c = context;
    const int64_t number = strtoll(name, NULL, 10);
    char path[PATH_MAX];
    TRY(path_join(path, c->folder->path, name, err));
    if (text_ends_with(name, ANCHOR_ENDING)
            ? number != c->first
            : text_ends_with(name, DELTA_ENDING) && (number <= c->first || number > c->last))
        path_remove(path);
    return SPW_OK;
}

static void keep_only(const kept_folder *k, int64_t first, int64_t last) {
    folder_visit(k->path, remove_if_outside, &(chain){k, first, last}, NULL);
}

static void forget(kept_folder *k) {
    stop_writing(k);
    keep_only(k, SPW_NO_VERSION, SPW_NO_VERSION);
    k->last.number = SPW_NO_VERSION;
}

/* ---- Loading --------------------------------------------------------------------------------- */

/* A delta is checked first, since a failure while it is applied would cost the weights. */
static spw_status replay(const char *path, replica *r, uint64_t *bytes, spw_error *err) {
    if (r->holds_weights) {
        delta_survey survey;
        TRY(survey_delta(path, &survey, err));
        survey_free(&survey);
    }
    TRY(replica_apply_file(r, path, err));
    *bytes += r->stats.delta_bytes;
    return SPW_OK;
}

void kept_folder_load(kept_folder *k, replica *r) {
    chain found = {k, SPW_NO_VERSION, SPW_NO_VERSION};
    spw_error why;
    spw_status status = folder_visit(k->path, note_anchor, &found, &why);
    if (status == SPW_OK && found.first >= 0)
        status = replay(path_of(k, found.first, ANCHOR_ENDING).text, r, &k->anchor_bytes, &why);
    for (found.last = found.first;
         status == SPW_OK && r->holds_weights && found.last < INT64_MAX;) {
        const kept_path next = path_of(k, found.last + 1, DELTA_ENDING);
        if (!path_exists(next.text))
            break;
        status = replay(next.text, r, &k->step_bytes, &why);
        found.last += status == SPW_OK;
    }
    if (status != SPW_OK)
        log_line(k->log, "a kept file will be fetched again: %s", why.message);
    if (!r->holds_weights) {
        forget(k);
        return;
    }
    keep_only(k, found.first, found.last);
    k->last = (spw_version_id){found.last, r->digest};
    k->steps = (uint64_t)(found.last - found.first);
}

/* ---- Writing --------------------------------------------------------------------------------- */

static void give_up(kept_folder *k, const spw_error *why) {
    /* A step that changes the tensors cancels an anchor, and the next attempt will succeed. */
    if (why->status != SPW_CANCELLED) {
        log_line(k->log, "keeping no weights for the next %d versions: %s", MOST_STEPS,
                 why->message);
        k->resting_until = k->last.number + MOST_STEPS;
    }
    forget(k);
}

static spw_status copy_file(const file *from, file *to, spw_error *err) {
    uint8_t *chunk = malloc(COPY_BYTES);
    spw_status status = chunk ? SPW_OK : FAIL_MEMORY(err);
    while (status == SPW_OK && to->size < from->size) {
        const size_t size = min_u64(COPY_BYTES, from->size - to->size);
        status = file_read(from, to->size, chunk, size, err);
        if (status == SPW_OK)
            status = file_append(to, chunk, size, err);
    }
    free(chunk);
    return status;
}

void kept_folder_add(kept_folder *k, const spw_version *v, const file *delta) {
    if (k->last.number == SPW_NO_VERSION ||
        (v->number == k->last.number && digest_equal(&v->digest, &k->last.digest)))
        return;
    if (!delta || v->number != k->last.number + 1 || !digest_equal(&v->parent, &k->last.digest)) {
        forget(k);
        return;
    }
    file copy = {0};
    spw_error why;
    k->last = (spw_version_id){v->number, v->digest};
    k->steps++;
    k->step_bytes += delta->size;
    if (file_create(&copy, path_of(k, v->number, DELTA_ENDING).text, 0666, &why) != SPW_OK ||
        copy_file(delta, &copy, &why) != SPW_OK)
        give_up(k, &why);
    file_close(&copy);
}

void kept_folder_renew(kept_folder *k, const spw_version *v, replica *r) {
    const bool is_due = k->last.number == SPW_NO_VERSION || k->steps >= MOST_STEPS ||
                        (k->steps >= LEAST_STEPS && k->step_bytes >= k->anchor_bytes / 2);
    if (!is_due || k->writer || v->number < k->resting_until)
        return;
    k->last = (spw_version_id){v->number, v->digest};
    k->writing = v->number;
    k->steps = k->step_bytes = 0;
    const gradual_config config = {.replica = r, .sink = delta_file_sink(&k->anchor)};
    spw_error why;
    if (output_begin(&k->output, path_of(k, v->number, ANCHOR_ENDING).text, &why) != SPW_OK ||
        delta_file_create(&k->anchor, k->output.path, &why) != SPW_OK ||
        gradual_open(&config, &k->writer, &why) != SPW_OK)
        give_up(k, &why);
}

void kept_folder_continue(kept_folder *k) {
    bool finished;
    spw_error why;
    if (gradual_continue(k->writer, &finished, &why) != SPW_OK ||
        (finished && output_commit(&k->output, &why) != SPW_OK)) {
        give_up(k, &why);
    } else if (finished) {
        k->anchor_bytes = k->anchor.size;
        stop_writing(k);
        keep_only(k, k->writing, k->last.number);
    }
}
