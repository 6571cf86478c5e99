/* Hands staged versions to an engine, and tells the hub what the engine has. */
#include "client/follower.h"

#include "base/sized.h"
#include "base/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* An actor whose lease has expired gets no job until the ledger hears from it again. */
#define REPORT_EVERY_MS 3000

static int64_t staged_version(const client *c) {
    return c->weights.staged ? c->weights.held.number : SPW_NO_VERSION;
}

static void on_up(void *owner) {
    spw_follower *f = owner;
    f->report_due_at = 0;
}

static void on_down(void *owner) {
    spw_follower *f = owner;
    leases_on_down(&f->leases);
}

static spw_status on_message(void *owner, const message *m, spw_error *err) {
    spw_follower *f = owner;
    return leases_on_message(&f->leases, m, &f->client.log, err);
}

static void report(spw_follower *f) {
    client *c = &f->client;
    const holding active = f->needs_confirmation ? f->confirmed : f->active;
    if (c->loop.now < f->report_due_at && f->reported_staged == staged_version(c) &&
        f->reported_active.version == active.version &&
        digest_equal(&f->reported_active.digest, &active.digest))
        return;
    f->report_due_at = c->loop.now + REPORT_EVERY_MS;
    f->reported_active = active;
    f->reported_staged = staged_version(c);
    msg_report state = {active, f->reported_staged, .capacity = c->options.capacity};
    state.relay_room = c->relay.room;
    state.has_fetches = true;
    state.fetches.kept_from = relay_kept_from(&c->relay, c->weights.held.number);
    join_meter_report(&c->weights.meter, &state.fetches);
    memcpy(state.failure, f->failure, sizeof state.failure);
    conn_send(c->link.up, &(message){MSG_REPORT, .report = state});
}

static parcel *tick(void *owner) {
    spw_follower *f = owner;
    client *c = &f->client;
    if (!c->link.up)
        return NULL;
    report(f);
    if (c->options.capacity)
        leases_tick(&f->leases, c->task, c->link.up, c->loop.now);
    return NULL;
}

static const client_role role = {{on_up, on_down, on_message}, tick};

spw_status follower_open(const spw_client_options *options, const client_extras *extras,
                         spw_follower **out, spw_error *err) {
    spw_follower *f = calloc(1, sizeof *f);
    if (!f)
        return FAIL_MEMORY(err);
    f->active = f->confirmed = f->previewed = HOLDING_NOTHING;
    spw_status status = client_open(&f->client, options, extras, FOR_FOLLOWER, &role, f, err);
    if (status == SPW_OK)
        *out = f;
    else
        spw_follower_close(f);
    return status;
}

spw_status spw_follower_open(const spw_client_options *options, spw_follower **out,
                             spw_error *err) {
    return follower_open(options, NULL, out, err);
}

static void free_update(spw_follower *f) {
    free(f->update_tensors);
    free(f->update_files);
    free(f->update_places);
    f->update_tensors = NULL;
    f->update_files = NULL;
    f->update_places = NULL;
}

void spw_follower_close(spw_follower *f) {
    if (!f)
        return;
    client_close(&f->client);
    free_update(f);
    leases_free(&f->leases);
    free(f);
}

spw_status spw_follower_get_state(spw_follower *f, spw_follower_state *state, spw_error *err) {
    client *c = &f->client;
    client_lock(c);
    spw_follower_state now = {.connected = c->link.up != NULL,
                              .staged = staged_version(c),
                              .active = f->active.version,
                              .received_bytes = download_received_bytes(&c->download)};
    sized_write(state, &now, sizeof now);
    return client_unlock(c, client_status(c, err));
}

bool follower_is_busy(spw_follower *f) {
    client *c = &f->client;
    client_lock(c);
    const parcel *p = c->download.transfer.parcel;
    bool busy = c->weights.use != WEIGHTS_IDLE && (!p || parcel_complete(p));
    client_unlock(c, SPW_OK);
    return busy;
}

static bool patch_is_sparse(const patch *p) {
    for (size_t i = 0; i < p->count; i++)
        if (p->tensors[i].whole)
            return false;
    return p->tensors != NULL;
}

static bool is_new_to_preview(const spw_follower *f) {
    const spw_version *held = &f->client.weights.held;
    return f->previewed.version != held->number ||
           !digest_equal(&f->previewed.digest, &held->digest);
}

static bool update_is_readable(const spw_follower *f) {
    const client *c = &f->client;
    if (!c->weights.staged || c->weights.taken || c->weights.reader == READER_READING)
        return false;
    if (f->patch_outdated || f->needs_contents || (f->uses_previews && is_new_to_preview(f)))
        return c->weights.use == WEIGHTS_IDLE;
    /* A sparse patch does not point into the weights, so it can be read during the next step. */
    return c->weights.use == WEIGHTS_IDLE ||
           (c->weights.use == WEIGHTS_STEPPING && patch_is_sparse(&c->weights.patch));
}

bool follower_has_update(const spw_follower *f) {
    return update_is_readable(f) && leases_allow_update(&f->leases, f->must_drain);
}

static holding staged_weights(const client *c) {
    return (holding){true, c->weights.held.number, c->weights.held.digest};
}

static spw_status describe_update(spw_follower *f, const patch *changes, spw_error *err) {
    const model *weights = follower_weights(f);
    const manifest *m = &weights->manifest;
    f->update_tensors = calloc(m->tensor_count + 1, sizeof *f->update_tensors);
    f->update_files = calloc(m->file_count + 1, sizeof *f->update_files);
    f->update_places = calloc(m->tensor_count + 1, sizeof *f->update_places);
    if (!f->update_tensors || !f->update_files || !f->update_places) {
        free_update(f);
        return FAIL_MEMORY(err);
    }
    bool at_rest = f->client.weights.use == WEIGHTS_IDLE;
    for (size_t i = 0; i < m->tensor_count; i++) {
        const tensor_info *t = &m->tensors[i];
        tensor_patch owed = patch_of_tensor(changes, i);
        f->update_tensors[i] =
            (spw_tensor_update){.tensor = {t->name, t->type->name, t->shape, t->rank},
                                .whole = owed.whole ? weights->places[i].memory : NULL,
                                .bytes = t->bytes,
                                .count = owed.count,
                                .indices = owed.indices,
                                .values = owed.values,
                                .contents = at_rest ? weights->places[i].memory : NULL};
        if (weights->places[i].shared)
            f->update_places[i] =
                (spw_place){weights->places[i].shared->fd, weights->places[i].offset};
    }
    for (size_t i = 0; i < m->file_count; i++)
        f->update_files[i] = (spw_file){m->files[i].name, m->files[i].data, m->files[i].size};
    f->update_version = f->client.weights.held;
    f->update = (spw_update){
        &f->update_version, f->update_tensors,
        m->tensor_count,    f->update_files,
        m->file_count,      f->client.weights.replica.shared ? f->update_places : NULL};
    return SPW_OK;
}

static spw_status require_no_update(const spw_follower *f, spw_error *err) {
    return f->client.weights.reader == READER_READING
               ? FAIL(err, SPW_INVALID, "the last update has not been ended")
               : SPW_OK;
}

static spw_status await_update(spw_follower *f, bool preview, int64_t deadline, spw_error *err) {
    client *c = &f->client;
    TRY(require_no_update(f, err));
    f->uses_previews |= preview;
    for (;;) {
        const bool wanted =
            preview ? is_new_to_preview(f) : leases_allow_update(&f->leases, f->must_drain);
        if (wanted && update_is_readable(f))
            break;
        if (c->weights.reader != READER_READING)
            weights_set_reader(&c->weights, wanted ? READER_WAITING : READER_AWAY);
        if (!client_wait(c, deadline))
            return client_timed_out(c, "a new version", err);
    }
    if (f->patch_outdated)
        patch_free(&c->weights.patch);
    f->patch_outdated = false;
    TRY(describe_update(f, &c->weights.patch, err));
    weights_set_reader(&c->weights, READER_READING);
    f->previewing = preview;
    f->previewed = staged_weights(c);
    return SPW_OK;
}

static spw_status open_update(spw_follower *f, bool preview, uint32_t timeout_ms,
                              const spw_update **update, spw_error *err) {
    client_lock(&f->client);
    spw_status status = await_update(f, preview, clock_ms() + timeout_ms, err);
    if (f->client.weights.reader == READER_WAITING)
        weights_set_reader(&f->client.weights, READER_AWAY);
    *update = status == SPW_OK ? &f->update : NULL;
    return client_unlock(&f->client, status);
}

spw_status spw_follower_begin_update(spw_follower *f, uint32_t timeout_ms,
                                     const spw_update **update, spw_error *err) {
    return open_update(f, false, timeout_ms, update, err);
}

spw_status spw_follower_preview_update(spw_follower *f, uint32_t timeout_ms,
                                       const spw_update **update, spw_error *err) {
    return open_update(f, true, timeout_ms, update, err);
}

static spw_status begin_view(spw_follower *f, spw_error *err) {
    client *c = &f->client;
    TRY(require_no_update(f, err));
    if (!c->weights.staged || c->weights.use != WEIGHTS_IDLE)
        return FAIL(err, SPW_TIMEOUT, "no version is whole in memory just now");
    TRY(describe_update(f, &(patch){0}, err));
    weights_set_reader(&c->weights, READER_READING);
    f->previewing = true;
    return SPW_OK;
}

spw_status spw_follower_view_weights(spw_follower *f, const spw_update **update, spw_error *err) {
    client_lock(&f->client);
    spw_status status = begin_view(f, err);
    *update = status == SPW_OK ? &f->update : NULL;
    return client_unlock(&f->client, status);
}

static void note_engine_holds(spw_follower *f, holding weights) {
    f->active = weights;
    weights_set_taken(&f->client.weights, weights.any);
    f->previewed = HOLDING_NOTHING;
    f->needs_contents = false;
    leases_note_update(&f->leases, &f->active);
}

static void note_activation(spw_follower *f, int64_t version, const char *failure) {
    if (failure || f->failure[0])
        f->report_due_at = 0;
    f->failure[0] = '\0';
    if (!failure)
        return;
    snprintf(f->failure, sizeof f->failure, "version %" PRId64 " is not active: %s", version,
             failure);
    text_make_printable(f->failure);
}

void follower_require_confirmation(spw_follower *f) {
    client_lock(&f->client);
    f->needs_confirmation = true;
    client_unlock(&f->client, SPW_OK);
}

void follower_confirm(spw_follower *f, const char *failure) {
    client_lock(&f->client);
    if (!failure)
        f->confirmed = f->active;
    note_activation(f, f->active.version, failure);
    client_unlock(&f->client, SPW_OK);
}

void spw_follower_end_update(spw_follower *f, int applied) {
    client *c = &f->client;
    client_lock(c);
    if (follower_is_activating(f)) {
        if (applied && !c->options.whole_tensors)
            patch_mark_written(&c->weights.patch, &follower_weights(f)->manifest);
        else
            patch_free(&c->weights.patch);
        note_engine_holds(f, applied ? staged_weights(c) : HOLDING_NOTHING);
        if (!f->needs_confirmation)
            note_activation(f, f->update_version.number,
                            applied ? NULL : "its engine did not load it");
    }
    if (c->weights.reader == READER_READING)
        weights_set_reader(&c->weights, READER_AWAY);
    f->previewing = false;
    free_update(f);
    client_unlock(c, SPW_OK);
}

void spw_follower_require_contents(spw_follower *f) {
    client_lock(&f->client);
    f->needs_contents = true;
    client_unlock(&f->client, SPW_OK);
}

spw_status spw_follower_reset_engine(spw_follower *f, uint32_t capacity, int must_drain,
                                     spw_error *err) {
    client *c = &f->client;
    if (!capacity)
        return FAIL(err, SPW_INVALID, "an engine's capacity is at least 1");
    client_lock(c);
    spw_status status = require_no_update(f, err);
    if (status == SPW_OK) {
        c->options.capacity = capacity;
        f->must_drain = must_drain;
        /* The weights' thread may be writing the patch, so it is freed at the next update. */
        f->patch_outdated = true;
        f->report_due_at = 0;
        note_engine_holds(f, HOLDING_NOTHING);
    }
    return client_unlock(c, status);
}
