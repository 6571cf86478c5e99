#include "client/weights.h"

#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "codec/survey.h"
#include "net/arrival.h"
#include "net/strong_hash.h"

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
    bool seed_is_untried; /* the weights here were kept from an earlier process */
} catch_up;

static bool is_alive(const client_weights *w) {
    return !w->link->loop->stopping && w->link->failure.status == SPW_OK;
}

/* This work only reads the weights, so an engine may read them meanwhile. */
static bool work_in_background(client_weights *w) {
    if (snapshot_writer_work(&w->snapshots, &w->held))
        return true;
    if (!w->kept_folder.writer)
        return false;
    loop_unlock_unchanged(w->link->loop);
    kept_folder_continue(&w->kept_folder);
    loop_lock(w->link->loop);
    return true;
}

static void wait_for_change(client_weights *w) {
    if (w->use != WEIGHTS_IDLE || !work_in_background(w))
        monitor_wait(&w->link->loop->lock);
}

static bool must_wait_to_work(const client_weights *w) {
    if (w->use != WEIGHTS_IDLE)
        return w->reader == READER_READING;
    /* A caller that waits for an update goes before the next step, or it might never get a turn. */
    return w->reader == READER_READING || (w->reader == READER_WAITING && w->staged && !w->taken) ||
           snapshot_writer_must_begin(&w->snapshots, &w->held) ||
           history_is_full(&w->replica.history);
}

/* Waits for an open update to end, then releases the lock. False if the client is closing. */
static bool begin_work(client_weights *w, weights_use use) {
    while (!w->link->loop->stopping && must_wait_to_work(w))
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

static void load_starting_weights(catch_up *u) {
    client_weights *w = u->weights;
    if (!begin_work(w, WEIGHTS_EXCLUSIVE))
        return;
    spw_error err;
    if (w->kept_folder.lock.path)
        kept_folder_load(&w->kept_folder, &w->replica);
    if (w->kept && load_checkpoint(w, w->kept, &err) != SPW_OK)
        log_line(w->link->log, "replacing a damaged model: %s", err.message);
    u->seed_is_untried = w->replica.holds_weights && w->seed;
    bool failed = !w->replica.holds_weights && w->seed && load_checkpoint(w, w->seed, &err);
    end_work(w);
    if (failed)
        link_fail(w->link, &err);
}

/* Kept weights that the hub has no steps from must not hide a seed that it has. */
static spw_status turn_to_seed(catch_up *u, spw_error *err) {
    client_weights *w = u->weights;
    u->seed_is_untried = false;
    log_line(w->link->log, "loading the seed, as the kept weights are from another run or too old");
    if (begin_work(w, WEIGHTS_EXCLUSIVE)) {
        replica_clear(&w->replica);
        const spw_status status = load_checkpoint(w, w->seed, err);
        end_work(w);
        if (status != SPW_OK)
            link_fail(w->link, err);
    }
    return FAIL(err, SPW_CANCELLED, "the seed comes first");
}

/* Sends a NEED, and waits for the answer. */
static void ask(catch_up *u) {
    client_weights *w = u->weights;
    const transfer *t = &w->download->transfer;
    u->need.held = (holding){w->replica.holds_weights, w->held.number, w->replica.digest};
    base_model_describe(&w->base, &u->need);
    download_ask(w->download, &u->need, &w->held);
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

static spw_status decode(catch_up *u, const parcel *p, const msg_offer *offer, delta_header *layout,
                         spw_error *err) {
    client_weights *w = u->weights;
    const parcel_kind kind = offer->kind;
    arrival in;
    int64_t began = clock_ms();
    TRY(arrival_start(&in, w->link->loop, p, err));
    if (kind == PARCEL_LAYOUT || kind == PARCEL_BASE)
        return delta_read_header(&in.reader, layout, err);
    TRY(replica_begin_records(&w->replica, &in.reader, err));
    if (kind == PARCEL_SNAPSHOT && w->replica.next.manifest.tensor_bytes != offer->dense_bytes)
        return FAIL(err, SPW_MISMATCH, "it is of another model");
    if (kind == PARCEL_ANCHOR || kind == PARCEL_SNAPSHOT)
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
    const spw_digest *got = w->replica.stepping ? &w->replica.stats.digest : &w->replica.digest;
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
    w->replica.without_undo = false;
    return status;
}

/* The weights are not staged yet, so no engine has seen them. */
static spw_status check_snapshot(replica *r, const sha256 *vouched, spw_error *err) {
    sha256 found;
    spw_status status = strong_hash_of(r, &found, err);
    if (status == SPW_OK && !sha256_equal(&found, vouched))
        status = FAIL(err, SPW_MISMATCH, "it is not what the hub vouches for");
    if (status != SPW_OK)
        replica_clear(r);
    return status;
}

/* A cumulative delta changes too much for an undo journal, and the base can be loaded again. */
static bool begin_without_undo(client_weights *w) {
    if (!begin_work(w, WEIGHTS_EXCLUSIVE))
        return false;
    patch_free(&w->patch);
    w->replica.without_undo = true;
    return true;
}

static spw_status apply_transfer(catch_up *u, spw_error *err) {
    client_weights *w = u->weights;
    const transfer *t = &w->download->transfer;
    const parcel *p = t->parcel;
    const msg_offer offer = t->offer;
    if (offer.kind == PARCEL_ANCHOR && u->seed_is_untried)
        return turn_to_seed(u, err);
    /* If the relay turns out to have no snapshot, the weights here may need only a few steps. */
    while (offer.kind == PARCEL_SNAPSHOT && is_alive(w) && !p->ready && !parcel_failed(p))
        wait_for_change(w);
    TRY(error_copy(err, &p->failure));
    if (offer.kind == PARCEL_ANCHOR || offer.kind == PARCEL_SNAPSHOT)
        drop_weights_for_anchor(w);
    if (!(offer.kind == PARCEL_CUMULATIVE ? begin_without_undo(w)
                                          : begin_work(w, WEIGHTS_STEPPING)))
        return FAIL(err, SPW_CANCELLED, "shutting down");
    delta_header layout = {0};
    spw_status status = decode(u, p, &offer, &layout, err);
    loop_lock(w->link->loop);
    status = check_against_commit(w, status, err);
    const sha256 vouched = t->strong_hash;
    if (begin_work(w, WEIGHTS_EXCLUSIVE)) {
        status = commit_or_undo(w, status, &layout, err);
        if (status == SPW_OK && offer.kind == PARCEL_SNAPSHOT)
            status = check_snapshot(&w->replica, &vouched, err);
        if (status == SPW_OK && w->download->resume_file && offer.kind != PARCEL_LAYOUT &&
            offer.kind != PARCEL_BASE)
            path_remove(w->download->resume_file);
        end_work(w);
    } else {
        status = FAIL(err, SPW_CANCELLED, "shutting down");
    }
    manifest_free(&layout.manifest);
    return status;
}

static spw_status load_base(client_weights *w, const char *checkpoint, spw_error *err) {
    const transfer *t = &w->download->transfer;
    const spw_digest digest = t->version.digest;
    const parcel *p = t->parcel;
    if (!begin_work(w, WEIGHTS_EXCLUSIVE))
        return FAIL(err, SPW_CANCELLED, "shutting down");
    arrival in;
    spw_status status = arrival_start(&in, w->link->loop, p, err);
    if (status == SPW_OK)
        status = base_model_load(&w->base, checkpoint, &in.reader, &digest, &w->replica, err);
    if (status == SPW_OK)
        patch_free(&w->patch);
    end_work(w);
    return status;
}

/* Whatever is wrong with a base, the hub can still send an anchor. */
static spw_status apply_base(catch_up *u, spw_error *err) {
    client_weights *w = u->weights;
    const transfer *t = &w->download->transfer;
    TRY(await_commit(w, err));
    if (w->replica.holds_weights && digest_equal(&w->replica.digest, &t->version.digest))
        return apply_transfer(u, err);
    if (u->seed_is_untried)
        return turn_to_seed(u, err);
    while (is_alive(w) && base_model_must_wait(&w->base, t, w->link->loop->now))
        wait_for_change(w);
    const char *checkpoint = base_model_checkpoint(&w->base);
    if (!checkpoint)
        return FAIL(err, SPW_CANCELLED, "there is no base model at hand");
    const spw_status status = load_base(w, checkpoint, err);
    if (status == SPW_OK)
        return SPW_OK;
    if (status != SPW_TIMEOUT && status != SPW_CANCELLED && status != SPW_UNREACHABLE)
        base_model_reject(&w->base, err->message);
    return err->status = SPW_CANCELLED;
}

static void note_success(catch_up *u) {
    client_weights *w = u->weights;
    const transfer *t = &w->download->transfer;
    if (u->goal == SPW_NO_VERSION || t->offer.newest < u->goal)
        u->goal = w->target != SPW_NO_VERSION ? w->target : t->offer.newest;
    u->seed_is_untried = false;
    w->held = t->version;
    w->staged = w->held.number >= u->goal;
    w->taken = false;
    u->goal = w->staged ? SPW_NO_VERSION : u->goal;
    /* The base is loaded again after each cumulative delta that fails. */
    u->failures = t->offer.kind == PARCEL_BASE ? u->failures : 0;
    if (w->staged || t->offer.kind == PARCEL_CUMULATIVE)
        base_model_forget(&w->base);
    w->following = w->held.number != w->target;
    if (t->bandwidth)
        u->need.bandwidth =
            u->need.bandwidth ? (u->need.bandwidth + t->bandwidth) / 2 : t->bandwidth;
}

static void note_failure(catch_up *u, const spw_error *why) {
    client_weights *w = u->weights;
    if (why->status == SPW_CANCELLED || why->status == SPW_UNREACHABLE)
        return;
    const parcel_kind kind = w->download->transfer.offer.kind;
    /* A forged header can also ask for too much memory. */
    if (kind == PARCEL_SNAPSHOT && why->status != SPW_IO) {
        spw_error fault = *why;
        error_prefix(&fault, "its snapshot is false");
        source_give_up_relay(w->download->source, fault.message);
        return;
    }
    u->need.last_failed = is_content_error(why->status);
    if (kind == PARCEL_CUMULATIVE && u->failures)
        base_model_forget(&w->base);
    if (u->need.last_failed && ++u->failures < MAX_FAILURES_IN_A_ROW)
        log_line(w->link->log, "fetching again, as a version did not apply: %s", why->message);
    else
        link_fail(w->link, why);
}

static void note_current(client_weights *w) {
    /* A run's first version has no base, whatever a seed or a lost hub has left here. */
    if (w->download->transfer.offer.newest == SPW_NO_VERSION)
        drop_weights(w);
    w->following = false;
}

/* It comes after the engine has been told, so that it delays no version. */
static void keep_on_disk(client_weights *w) {
    const transfer *t = &w->download->transfer;
    const spw_version held = w->held;
    const file delta = {t->parcel->file.path, t->parcel->file.fd, t->parcel->size};
    const bool is_step = t->offer.kind == PARCEL_DELTA, is_staged = w->staged;
    monitor_notify(&w->link->loop->lock);
    loop_unlock(w->link->loop);
    kept_folder_add(&w->kept_folder, &held, is_step ? &delta : NULL);
    if (is_staged)
        kept_folder_renew(&w->kept_folder, &held, &w->replica);
    loop_lock(w->link->loop);
}

/* Returns `err` if the parcel was not applied, and otherwise NULL. */
static const spw_error *take_parcel(catch_up *u, spw_error *err) {
    client_weights *w = u->weights;
    const bool is_base = w->download->transfer.offer.kind == PARCEL_BASE;
    join_meter_begin(&w->meter);
    const spw_error *failure =
        (is_base ? apply_base : apply_transfer)(u, err) == SPW_OK ? NULL : err;
    if (failure)
        note_failure(u, failure);
    else
        note_success(u);
    join_meter_end(&w->meter, failure, w->staged);
    if (!failure && w->kept_folder.lock.path)
        keep_on_disk(w);
    return failure;
}

static void take_one_step(catch_up *u) {
    client_weights *w = u->weights;
    ask(u);
    u->need.last_failed = false;
    const transfer *t = &w->download->transfer;
    spw_error err;
    if (t->current)
        note_current(w);
    download_end(w->download, t->parcel ? take_parcel(u, &err) : NULL);
    monitor_notify(&w->link->loop->lock);
    loop_wake(w->link->loop);
}

static void *catch_up_run(void *argument) {
    client_weights *w = argument;
    catch_up u = {.weights = w, .need.target = w->target, .goal = SPW_NO_VERSION};
    loop_lock(w->link->loop);
    load_starting_weights(&u);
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
    kept_folder_close(&w->kept_folder);
    base_model_forget(&w->base);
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
