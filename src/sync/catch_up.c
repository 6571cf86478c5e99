/* The thread that brings a client's weights up to date, one parcel at a time. It holds the loop's
 * lock except while it works on the weights. Its waits end when the connection does. */
#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "codec/survey.h"
#include "sync/arrival.h"
#include "sync/client.h"

#define MAX_FAILURES_IN_A_ROW 5

typedef struct {
    client *client;
    msg_need need;
    /* The hub's newest version when this side fell behind. Earlier ones are not offered for use. */
    int64_t goal;
    unsigned failures;
} catch_up;

static bool is_alive(const client *c) {
    return !c->loop.stopping && client_status(c, NULL) == SPW_OK;
}

static void pause_for_change(client *c) {
    monitor_wait(&c->loop.lock);
}

/* Waits for an open update to end, then lets go of the lock. False if the client is closing. */
static bool begin_work(client *c, weights_use use) {
    /* Between steps, one who waits for an update goes first: there may be no other gap. */
    while (!c->loop.stopping &&
           (c->reading || (c->use == WEIGHTS_IDLE && c->awaited && c->staged && !c->taken)))
        pause_for_change(c);
    if (c->loop.stopping)
        return false;
    c->use = use;
    client_unlock(c, SPW_OK);
    return true;
}

static void forget_if_empty(client *c) {
    if (c->replica.holds_weights)
        return;
    patch_free(&c->patch);
    c->held = version_none();
    c->staged = false;
}

static void end_work(client *c) {
    client_lock(c);
    forget_if_empty(c);
    c->use = WEIGHTS_IDLE;
}

static spw_status load_checkpoint(client *c, const char *path, spw_error *err) {
    model checkpoint;
    TRY(checkpoint_open(&checkpoint, path, &c->log, err));
    spw_status status = replica_load(&c->replica, &checkpoint, err);
    model_free(&checkpoint);
    return status;
}

static void load_starting_weights(client *c) {
    if (!begin_work(c, WEIGHTS_EXCLUSIVE))
        return;
    spw_error err;
    if (c->kept && load_checkpoint(c, c->kept, &err) != SPW_OK)
        log_line(&c->log, "replacing a damaged model: %s", err.message);
    bool failed = !c->replica.holds_weights && c->seed && load_checkpoint(c, c->seed, &err);
    end_work(c);
    if (failed)
        link_fail(&c->link, &err);
}

/* Sends a NEED, and waits for the answer. */
static void ask(catch_up *u) {
    client *c = u->client;
    c->transfer = (transfer){.open = true, .version = version_none()};
    u->need.held = (holding){c->replica.holds_weights, c->held.number, c->replica.digest};
    conn_send(c->link.up, &(message){MSG_NEED, .need = u->need});
    loop_wake(&c->loop);
    while (is_alive(c) && c->transfer.open && !c->transfer.parcel && !c->transfer.current)
        pause_for_change(c);
}

static void drop_weights(client *c) {
    if (!c->replica.holds_weights || !begin_work(c, WEIGHTS_EXCLUSIVE))
        return;
    replica_clear(&c->replica);
    end_work(c);
}

/* An anchor replaces everything, so the old weights need not be kept for undoing. */
static void make_way_for_anchor(client *c) {
    if (c->replica.holds_weights && c->held.number == SPW_NO_VERSION)
        log_line(&c->log,
                 "fetching a whole model: the weights here (digest %s) are from another run, "
                 "damaged, or too old",
                 digest_hex(&c->replica.digest).text);
    drop_weights(c);
}

/* These are estimates: an anchor's size is not known yet, and other processes may free memory. */
static void warn_of_little_room(const client *c, const parcel *p) {
    const disk_room *disk = &c->transfer.disk;
    uint64_t model_bytes = c->replica.next.manifest.tensor_bytes;
    uint64_t on_disk = model_bytes / 3 * 2 + c->models_on_disk * model_bytes;
    uint64_t in_ram =
        model_bytes + model_bytes / 100 * 15 + 128 * MIB + (disk->in_ram ? on_disk : 0);
    uint64_t free_ram = ram_room_read("").free;
    if (on_disk - min_u64(on_disk, p->leftover_bytes) > disk->free)
        log_line(&c->log,
                 "this model may not fit on disk: it needs about %s at %s, where %s is free",
                 human_bytes(on_disk).text, p->file.path, human_bytes(disk->free).text);
    if (in_ram > free_ram)
        log_line(&c->log, "this model may not fit in RAM: it needs up to %s%s, and %s is free",
                 human_bytes(in_ram).text, disk->in_ram ? " with its files on tmpfs" : "",
                 human_bytes(free_ram).text);
}

static spw_status decode(catch_up *u, const parcel *p, parcel_kind kind, delta_header *cover,
                         spw_error *err) {
    client *c = u->client;
    arrival in;
    int64_t began = clock_ms();
    TRY(arrival_start(&in, &c->loop, p, err));
    if (kind == PARCEL_LAYOUT)
        return delta_read_header(&in.reader, cover, err);
    TRY(replica_begin_records(&c->replica, &in.reader, err));
    if (kind == PARCEL_ANCHOR)
        warn_of_little_room(c, p);
    TRY(replica_finish_records(&c->replica, &in.reader, err));
    int64_t busy_ms = clock_ms() - began - in.waited_ms;
    if (kind == PARCEL_DELTA && busy_ms > 0)
        u->need.decode_rate = c->replica.stats.dense_bytes * 1000 / (uint64_t)busy_ms;
    return SPW_OK;
}

/* Segments come before the hub has checked them, so they count only once it has committed. */
static spw_status await_commit(client *c, spw_error *err) {
    const transfer *t = &c->transfer;
    while (!c->loop.stopping && t->version.number == SPW_NO_VERSION && !parcel_failed(t->parcel))
        pause_for_change(c);
    if (t->version.number == SPW_NO_VERSION)
        return FAIL(err, SPW_CANCELLED, "the version was not committed");
    return SPW_OK;
}

static bool blames_contents(spw_status status) {
    return status == SPW_FORMAT || status == SPW_MISMATCH;
}

static spw_status confirm(client *c, spw_status decoded, spw_error *err) {
    const transfer *t = &c->transfer;
    /* If the hub refuses it too, the fault is the publisher's, and the weights here are sound. */
    if (decoded == SPW_OK || (blames_contents(decoded) && !parcel_failed(t->parcel)))
        TRY(await_commit(c, err));
    TRY(decoded);
    const spw_digest *got =
        t->kind == PARCEL_LAYOUT ? &c->replica.digest : &c->replica.stats.digest;
    if (!digest_equal(got, &t->version.digest))
        return FAIL(err, SPW_MISMATCH, "the weights have digest %s, and the hub's have %s",
                    digest_hex(got).text, digest_hex(&t->version.digest).text);
    return SPW_OK;
}

static spw_status conclude(client *c, spw_status status, delta_header *cover, spw_error *err) {
    if (status == SPW_OK && c->replica.stepping) {
        patch_add_step(&c->patch, &c->replica);
        replica_commit(&c->replica);
    } else if (status == SPW_OK) {
        status = replica_adopt_layout(&c->replica, &cover->manifest, err);
    }
    /* After a mismatch, the copy here is the likeliest thing to be wrong. */
    if (status == SPW_MISMATCH)
        replica_clear(&c->replica);
    replica_abort(&c->replica);
    return status;
}

static spw_status apply_transfer(catch_up *u, spw_error *err) {
    client *c = u->client;
    const parcel *p = c->transfer.parcel;
    const parcel_kind kind = c->transfer.kind;
    if (kind == PARCEL_ANCHOR)
        make_way_for_anchor(c);
    if (!begin_work(c, WEIGHTS_STEPPING))
        return FAIL(err, SPW_CANCELLED, "shutting down");
    delta_header cover = {0};
    spw_status status = decode(u, p, kind, &cover, err);
    client_lock(c);
    status = confirm(c, status, err);
    if (begin_work(c, WEIGHTS_EXCLUSIVE)) {
        status = conclude(c, status, &cover, err);
        end_work(c);
    } else {
        status = FAIL(err, SPW_CANCELLED, "shutting down");
    }
    manifest_free(&cover.manifest);
    return status;
}

static void note_success(catch_up *u) {
    client *c = u->client;
    const transfer *t = &c->transfer;
    if (u->goal == SPW_NO_VERSION || t->head < u->goal)
        u->goal = c->target != SPW_NO_VERSION ? c->target : t->head;
    c->held = t->version;
    c->staged = c->held.number >= u->goal;
    c->taken = false;
    u->goal = c->staged ? SPW_NO_VERSION : u->goal;
    u->failures = 0;
    c->following = c->held.number != c->target;
    if (t->bandwidth)
        u->need.bandwidth =
            u->need.bandwidth ? (u->need.bandwidth + t->bandwidth) / 2 : t->bandwidth;
    if (c->resume_file && t->kind != PARCEL_LAYOUT)
        path_remove(c->resume_file);
}

static void note_failure(catch_up *u, const spw_error *why) {
    client *c = u->client;
    parcel *p = c->transfer.parcel;
    if (!parcel_failed(p))
        p->failure = *why;
    if (!c->resume_file && !c->leftover.path)
        file_share(&c->leftover, &p->file, NULL);
    if (why->status == SPW_CANCELLED || why->status == SPW_UNREACHABLE)
        return;
    u->need.last_failed = blames_contents(why->status);
    if (u->need.last_failed && ++u->failures < MAX_FAILURES_IN_A_ROW)
        log_line(&c->log, "fetching again, as a version did not apply: %s", why->message);
    else
        link_fail(&c->link, why);
}

static void note_current(client *c) {
    /* A run's first version has no base, whatever a seed or a lost hub has left here. */
    if (c->transfer.head == SPW_NO_VERSION)
        drop_weights(c);
    c->following = false;
}

static void take_one_step(catch_up *u) {
    client *c = u->client;
    ask(u);
    u->need.last_failed = false;
    spw_error err;
    if (c->transfer.current)
        note_current(c);
    else if (c->transfer.parcel && apply_transfer(u, &err) == SPW_OK)
        note_success(u);
    else if (c->transfer.parcel)
        note_failure(u, &err);
    source_want(&c->source, NULL);
    parcel_release(&c->transfer.parcel);
    c->transfer.open = false;
    monitor_notify(&c->loop.lock);
    loop_wake(&c->loop);
}

void *catch_up_run(void *argument) {
    client *c = argument;
    catch_up u = {.client = c, .need.target = c->target, .goal = SPW_NO_VERSION};
    client_lock(c);
    load_starting_weights(c);
    while (is_alive(c)) {
        if (c->following && c->link.up)
            take_one_step(&u);
        else
            pause_for_change(c);
    }
    client_unlock(c, SPW_OK);
    return NULL;
}
