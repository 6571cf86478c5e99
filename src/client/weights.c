#include "client/weights.h"

#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "codec/survey.h"
#include "net/arrival.h"

#include <assert.h>

#define MAX_FAILURES_IN_A_ROW 5

/* The catch-up thread's private state. The thread holds the loop's lock except while it works on
 * the weights, and its waits end when the connection does. */
typedef struct {
    client_weights *weights;
    msg_need need;
    /* The hub's newest version when this side fell behind. Earlier ones are not offered for use. */
    int64_t goal;
    unsigned failures;
} catch_up;

static bool is_alive(const client_weights *w) {
    return !w->link->loop->stopping && w->link->failure.status == SPW_OK;
}

static void wait_for_change(client_weights *w) {
    monitor_wait(&w->link->loop->lock);
}

/* Waits for an open update to end, then releases the lock. False if the client is closing. */
static bool begin_work(client_weights *w, weights_use use) {
    /* A caller that waits for an update goes before the next step, or it might never get a turn. */
    while (!w->link->loop->stopping &&
           (w->reader == READER_READING ||
            (w->use == WEIGHTS_IDLE && w->reader == READER_WAITING && w->staged && !w->taken)))
        wait_for_change(w);
    if (w->link->loop->stopping)
        return false;
    w->use = use;
    loop_unlock(w->link->loop);
    return true;
}

static void forget_if_empty(client_weights *w) {
    if (w->replica.holds_weights)
        return;
    patch_free(&w->patch);
    w->held = version_none();
    w->staged = false;
}

static void end_work(client_weights *w) {
    loop_lock(w->link->loop);
    forget_if_empty(w);
    w->use = WEIGHTS_IDLE;
}

static spw_status load_checkpoint(client_weights *w, const char *path, spw_error *err) {
    model checkpoint;
    TRY(checkpoint_open(&checkpoint, path, w->link->log, err));
    spw_status status = replica_load(&w->replica, &checkpoint, err);
    model_free(&checkpoint);
    return status;
}

static void load_starting_weights(client_weights *w) {
    if (!begin_work(w, WEIGHTS_EXCLUSIVE))
        return;
    spw_error err;
    if (w->kept && load_checkpoint(w, w->kept, &err) != SPW_OK)
        log_line(w->link->log, "replacing a damaged model: %s", err.message);
    bool failed = !w->replica.holds_weights && w->seed && load_checkpoint(w, w->seed, &err);
    end_work(w);
    if (failed)
        link_fail(w->link, &err);
}

/* Sends a NEED, and waits for the answer. */
static void ask(catch_up *u) {
    client_weights *w = u->weights;
    const transfer *t = &w->download->transfer;
    u->need.held = (holding){w->replica.holds_weights, w->held.number, w->replica.digest};
    download_ask(w->download, &u->need);
    loop_wake(w->link->loop);
    while (is_alive(w) && t->open && !t->parcel && !t->current)
        wait_for_change(w);
}

static void drop_weights(client_weights *w) {
    if (!w->replica.holds_weights || !begin_work(w, WEIGHTS_EXCLUSIVE))
        return;
    replica_clear(&w->replica);
    end_work(w);
}

/* An anchor replaces everything, so the old weights need not be kept for undoing. */
static void drop_weights_for_anchor(client_weights *w) {
    if (w->replica.holds_weights && w->held.number == SPW_NO_VERSION)
        log_line(w->link->log,
                 "fetching a whole model: the weights here (digest %s) are from another run, "
                 "damaged, or too old",
                 digest_hex(&w->replica.digest).text);
    drop_weights(w);
}

/* These are estimates: an anchor's size is not known yet, and other processes may free memory. */
static void warn_of_little_room(const client_weights *w, const parcel *p) {
    const disk_room *disk = &p->room;
    uint64_t model_bytes = w->replica.next.manifest.tensor_bytes;
    uint64_t on_disk = model_bytes / 3 * 2 + w->models_on_disk * model_bytes;
    uint64_t in_ram =
        model_bytes + model_bytes / 100 * 15 + 128 * MIB + (disk->in_ram ? on_disk : 0);
    uint64_t free_ram = ram_room_read("").free;
    if (on_disk - min_u64(on_disk, p->leftover_bytes) > disk->free)
        log_line(w->link->log,
                 "this model may not fit on disk: it needs about %s at %s, where %s is free",
                 human_bytes(on_disk).text, p->file.path, human_bytes(disk->free).text);
    if (in_ram > free_ram)
        log_line(w->link->log, "this model may not fit in RAM: it needs up to %s%s, and %s is free",
                 human_bytes(in_ram).text, disk->in_ram ? " with its files on tmpfs" : "",
                 human_bytes(free_ram).text);
}

static spw_status decode(catch_up *u, const parcel *p, parcel_kind kind, delta_header *layout,
                         spw_error *err) {
    client_weights *w = u->weights;
    arrival in;
    int64_t began = clock_ms();
    TRY(arrival_start(&in, w->link->loop, p, err));
    if (kind == PARCEL_LAYOUT)
        return delta_read_header(&in.reader, layout, err);
    TRY(replica_begin_records(&w->replica, &in.reader, err));
    if (kind == PARCEL_ANCHOR)
        warn_of_little_room(w, p);
    TRY(replica_finish_records(&w->replica, &in.reader, err));
    int64_t busy_ms = clock_ms() - began - in.waited_ms;
    if (kind == PARCEL_DELTA && busy_ms > 0)
        u->need.decode_rate = w->replica.stats.dense_bytes * 1000 / (uint64_t)busy_ms;
    return SPW_OK;
}

/* Segments arrive before the hub has verified them, so they are kept only once it commits. */
static spw_status await_commit(client_weights *w, spw_error *err) {
    const transfer *t = &w->download->transfer;
    while (!w->link->loop->stopping && t->version.number == SPW_NO_VERSION &&
           !parcel_failed(t->parcel))
        wait_for_change(w);
    if (t->version.number == SPW_NO_VERSION)
        return FAIL(err, SPW_CANCELLED, "the version was not committed");
    return SPW_OK;
}

static bool is_content_error(spw_status status) {
    return status == SPW_FORMAT || status == SPW_MISMATCH;
}

static spw_status check_against_commit(client_weights *w, spw_status decoded, spw_error *err) {
    const transfer *t = &w->download->transfer;
    /* If the hub refuses it too, the fault is the publisher's, and the weights here are sound. */
    if (decoded == SPW_OK || (is_content_error(decoded) && !parcel_failed(t->parcel)))
        TRY(await_commit(w, err));
    TRY(decoded);
    const spw_digest *got =
        t->kind == PARCEL_LAYOUT ? &w->replica.digest : &w->replica.stats.digest;
    if (!digest_equal(got, &t->version.digest))
        return FAIL(err, SPW_MISMATCH, "the weights have digest %s, and the hub's have %s",
                    digest_hex(got).text, digest_hex(&t->version.digest).text);
    return SPW_OK;
}

static spw_status commit_or_undo(client_weights *w, spw_status status, delta_header *layout,
                                 spw_error *err) {
    if (status == SPW_OK && w->replica.stepping) {
        patch_add_step(&w->patch, &w->replica);
        replica_commit(&w->replica);
    } else if (status == SPW_OK) {
        status = replica_adopt_layout(&w->replica, &layout->manifest, err);
    }
    /* After a mismatch, the copy here is the likeliest thing to be wrong. */
    if (status == SPW_MISMATCH)
        replica_clear(&w->replica);
    replica_abort(&w->replica);
    return status;
}

static spw_status apply_transfer(catch_up *u, spw_error *err) {
    client_weights *w = u->weights;
    const parcel *p = w->download->transfer.parcel;
    const parcel_kind kind = w->download->transfer.kind;
    if (kind == PARCEL_ANCHOR)
        drop_weights_for_anchor(w);
    if (!begin_work(w, WEIGHTS_STEPPING))
        return FAIL(err, SPW_CANCELLED, "shutting down");
    delta_header layout = {0};
    spw_status status = decode(u, p, kind, &layout, err);
    loop_lock(w->link->loop);
    status = check_against_commit(w, status, err);
    if (begin_work(w, WEIGHTS_EXCLUSIVE)) {
        status = commit_or_undo(w, status, &layout, err);
        if (status == SPW_OK && w->download->resume_file && kind != PARCEL_LAYOUT)
            path_remove(w->download->resume_file);
        end_work(w);
    } else {
        status = FAIL(err, SPW_CANCELLED, "shutting down");
    }
    manifest_free(&layout.manifest);
    return status;
}

static void note_success(catch_up *u) {
    client_weights *w = u->weights;
    const transfer *t = &w->download->transfer;
    if (u->goal == SPW_NO_VERSION || t->head < u->goal)
        u->goal = w->target != SPW_NO_VERSION ? w->target : t->head;
    w->held = t->version;
    w->staged = w->held.number >= u->goal;
    w->taken = false;
    u->goal = w->staged ? SPW_NO_VERSION : u->goal;
    u->failures = 0;
    w->following = w->held.number != w->target;
    if (t->bandwidth)
        u->need.bandwidth =
            u->need.bandwidth ? (u->need.bandwidth + t->bandwidth) / 2 : t->bandwidth;
}

static void note_failure(catch_up *u, const spw_error *why) {
    client_weights *w = u->weights;
    if (why->status == SPW_CANCELLED || why->status == SPW_UNREACHABLE)
        return;
    u->need.last_failed = is_content_error(why->status);
    if (u->need.last_failed && ++u->failures < MAX_FAILURES_IN_A_ROW)
        log_line(w->link->log, "fetching again, as a version did not apply: %s", why->message);
    else
        link_fail(w->link, why);
}

static void note_current(client_weights *w) {
    /* A run's first version has no base, whatever a seed or a lost hub has left here. */
    if (w->download->transfer.head == SPW_NO_VERSION)
        drop_weights(w);
    w->following = false;
}

static void take_one_step(catch_up *u) {
    client_weights *w = u->weights;
    ask(u);
    u->need.last_failed = false;
    const transfer *t = &w->download->transfer;
    spw_error err;
    const bool failed = t->parcel && apply_transfer(u, &err) != SPW_OK;
    if (t->current)
        note_current(w);
    else if (failed)
        note_failure(u, &err);
    else if (t->parcel)
        note_success(u);
    download_end(w->download, failed ? &err : NULL);
    monitor_notify(&w->link->loop->lock);
    loop_wake(w->link->loop);
}

static void *catch_up_run(void *argument) {
    client_weights *w = argument;
    catch_up u = {.weights = w, .need.target = w->target, .goal = SPW_NO_VERSION};
    loop_lock(w->link->loop);
    load_starting_weights(w);
    while (is_alive(w)) {
        if (w->following && w->link->up)
            take_one_step(&u);
        else
            wait_for_change(w);
    }
    loop_unlock(w->link->loop);
    return NULL;
}

spw_status weights_start(client_weights *w, spw_error *err) {
    w->held = version_none();
    TRY(thread_start(&w->thread, catch_up_run, w, err));
    w->started = true;
    return SPW_OK;
}

void weights_join(client_weights *w) {
    if (w->started)
        pthread_join(w->thread, NULL);
    w->started = false;
}

void weights_close(client_weights *w) {
    patch_free(&w->patch);
    replica_close(&w->replica);
}

void weights_set_reader(client_weights *w, reader_state state) {
    assert(loop_is_held(w->link->loop));
    assert(state != READER_READING || (w->staged && w->use != WEIGHTS_EXCLUSIVE));
    w->reader = state;
}

void weights_set_taken(client_weights *w, bool taken) {
    assert(loop_is_held(w->link->loop));
    w->taken = taken;
}

void weights_set_held(client_weights *w, const spw_version *v) {
    assert(loop_is_held(w->link->loop) && !w->following);
    w->held = *v;
}

void weights_follow_again(client_weights *w) {
    assert(loop_is_held(w->link->loop) && !w->following);
    forget_if_empty(w);
    w->following = true;
}
