/* Makes versions. The caller's thread encodes into a parcel, which the loop sends as it grows. The
 * replica's step stays open until the hub has answered, so that a refusal can be undone. */
#include "client/publisher.h"

#include "base/sized.h"
#include "checkpoint/checkpoint.h"

#include <stdlib.h>

/* ---- On the loop's thread ---- */

static void on_up(void *owner) {
    spw_publisher *p = owner;
    p->hub_reads_integers = conn_features(p->client.link.up) & FEATURE_INTEGERS;
    batch_list_on_up(&p->batches);
    curves_on_up(&p->curves);
}

static void on_down(void *owner) {
    upload_on_down(&((spw_publisher *)owner)->upload);
}

static spw_status on_message(void *owner, const message *m, spw_error *err) {
    spw_publisher *p = owner;
    switch (m->type) {
    case MSG_NEWEST:
        if (upload_on_newest(&p->upload, &m->newest))
            weights_set_held(&p->client.weights, &m->newest.version);
        return SPW_OK;
    case MSG_OUTDATED:
        p->upload.outdated = true;
        return SPW_OK;
    case MSG_READY:
    case MSG_COMMITTED:
    case MSG_WITHDRAWN:
        return upload_on_message(&p->upload, m, err);
    case MSG_HASHES: /* of a download that has ended */
        return SPW_OK;
    default:
        return batch_list_on_message(&p->batches, m, err);
    }
}

static parcel *tick(void *owner) {
    spw_publisher *p = owner;
    conn *hub = p->client.link.up;
    if (hub) {
        /* The offer goes first, so that the hub knows which version the jobs wait for. */
        upload_tick(&p->upload, hub);
        curves_tick(&p->curves, hub);
        batch_list_tick(&p->batches, &p->client.options, hub);
    }
    return p->upload.parcel;
}

static const client_role role = {{on_up, on_down, on_message}, tick};

/* ---- On the caller's thread ---- */

/* Needs the lock. */
static bool is_behind(const spw_publisher *p) {
    return p->upload.of_part ? !p->upload.knows_newest : p->client.weights.following;
}

spw_status spw_publisher_open(const spw_client_options *given, spw_publisher **out,
                              spw_error *err) {
    spw_client_options options;
    TRY(sized_read(&options, sizeof options, given, err));
    spw_publisher *p = calloc(1, sizeof *p);
    if (!p)
        return FAIL_MEMORY(err);
    p->upload.of_part = options.parts > 1;
    spw_status status = client_open(&p->client, given, NULL, FOR_PUBLISHER, &role, p, err);
    if (status == SPW_OK)
        *out = p;
    else
        spw_publisher_close(p);
    return status;
}

void spw_publisher_close(spw_publisher *p) {
    if (!p)
        return;
    client_stop(&p->client);
    upload_finish(&p->upload, NULL, NULL);
    batch_list_free(&p->batches);
    client_close(&p->client);
    free(p);
}

/* Undoes the step. A part then asks the hub for its newest version, and a whole publisher catches
 * up. */
static void abandon(spw_publisher *p, const spw_error *why) {
    client *c = &p->client;
    /* A mismatch means that the hub got other weights, so the copy here is not trusted. */
    if (p->upload.of_part || why->status == SPW_MISMATCH)
        replica_clear(&c->weights.replica);
    replica_abort(&c->weights.replica);
    client_lock(c);
    upload_finish(&p->upload, why, c->link.up);
    if (!p->upload.of_part)
        weights_follow_again(&c->weights);
    client_unlock(c, SPW_OK);
}

static spw_status refusal(const spw_error *why, spw_error *err) {
    return FAIL(err, SPW_REFUSED, "the version was not published: %s", why->message);
}

static spw_status await_answer(spw_publisher *p, int64_t deadline, spw_error *err) {
    client *c = &p->client;
    outgoing_upload *u = &p->upload;
    client_lock(c);
    while (!upload_is_answered(u))
        if (!client_wait(c, deadline))
            return client_unlock(c, client_timed_out(c, "the hub to store the version", err));
    spw_error why = u->parcel->failure;
    const spw_version committed = u->committed;
    client_unlock(c, SPW_OK);
    if (committed.number == SPW_NO_VERSION) {
        abandon(p, &why);
        return refusal(&why, err);
    }
    replica_commit(&c->weights.replica);
    client_lock(c);
    weights_set_held(&c->weights, &committed);
    upload_finish(u, NULL, NULL);
    return client_unlock(c, SPW_OK);
}

/* Until this publisher has taken the run over, the one before it may make versions. */
static void catch_up_if_outdated(spw_publisher *p) {
    if (!p->upload.outdated || is_behind(p))
        return;
    p->upload.outdated = false;
    if (p->upload.of_part)
        upload_ask_newest(&p->upload);
    else
        weights_follow_again(&p->client.weights);
    loop_wake(&p->client.loop);
}

spw_status spw_publisher_wait(spw_publisher *p, uint32_t timeout_ms, spw_version *newest,
                              spw_error *err) {
    client *c = &p->client;
    int64_t deadline = clock_ms() + timeout_ms;
    if (p->upload.stage == UPLOAD_ENCODING)
        return FAIL(err, SPW_INVALID, "a version is begun: end or cancel it before waiting");
    if (p->upload.stage == UPLOAD_SENDING)
        TRY(await_answer(p, deadline, err));
    client_lock(c);
    for (catch_up_if_outdated(p); is_behind(p); catch_up_if_outdated(p))
        if (!client_wait(c, deadline))
            return client_unlock(c, client_timed_out(c, "the hub's newest weights", err));
    sized_write(newest, &c->weights.held, sizeof c->weights.held);
    return client_unlock(c, SPW_OK);
}

static spw_status append_record(void *context, slice record, spw_error *err) {
    spw_publisher *p = context;
    outgoing_upload *u = &p->upload;
    TRY(file_write(&u->parcel->file, u->written, record.data, record.size, err));
    client_lock(&p->client);
    upload_grow(u, record.size, false);
    return client_unlock(&p->client, parcel_failed(u->parcel) ? refusal(&u->parcel->failure, err)
                                                              : client_status(&p->client, err));
}

static spw_status open_upload(spw_publisher *p, const manifest *next,
                              const spw_publish_options *options, spw_error *err) {
    client *c = &p->client;
    const spw_version *held = &c->weights.held;
    /* All parts derive the same id from their session and round. */
    uint64_t id =
        (uint64_t)hash_bytes(&p->upload.round, sizeof p->upload.round, c->options.session);
    if (!p->upload.of_part)
        TRY(random_fill(&id, sizeof id, err));
    file spool;
    parcel *opened;
    TRY(file_create_scratch(&spool, c->scratch, err));
    spw_status status = delta_file_start(&spool, err);
    if (status == SPW_OK)
        status = parcel_adopt(&c->loop, id, &spool, &opened, err);
    file_close(&spool);
    TRY(status);
    const bool has_use_for_integers = held->number != SPW_NO_VERSION &&
                                      c->options.encoding == SPW_ADAPTIVE &&
                                      manifest_has_integer_weights(next);
    client_lock(c);
    c->weights.replica.without_integers = !(has_use_for_integers && p->hub_reads_integers);
    upload_begin(
        &p->upload, opened,
        (msg_upload){.parent = {held->number != SPW_NO_VERSION, held->number, held->digest},
                     .step = options->step,
                     .encoding = c->options.encoding,
                     .allow_removal = options->allow_removal,
                     .has_integers = !c->weights.replica.without_integers});
    return client_unlock(c, SPW_OK);
}

static spw_status open_round(spw_publisher *p, spw_error *err) {
    client_lock(&p->client);
    spw_status status = client_status(&p->client, err);
    if (status == SPW_OK && (is_behind(p) || p->upload.stage != UPLOAD_NONE))
        status = FAIL(err, SPW_INVALID, "spw_publisher_wait() must succeed before each version");
    if (status == SPW_OK && p->upload.of_part)
        upload_begin_round(&p->upload);
    return client_unlock(&p->client, status);
}

/* Passes on the result of a step in making a version, and cancels the version if it failed. */
static spw_status or_cancel(spw_publisher *p, spw_status status, const spw_error *why,
                            spw_error *err) {
    if (status == SPW_OK)
        return SPW_OK;
    if (p->upload.stage == UPLOAD_ENCODING)
        abandon(p, why);
    return error_copy(err, why);
}

static spw_status begin(spw_publisher *p, const manifest *next, const spw_publish_options *options,
                        spw_error *err) {
    replica *r = &p->client.weights.replica;
    if (options->step > INT64_MAX)
        return FAIL(err, SPW_INVALID, "a step's label must be below 2^63");
    if (!options->allow_removal)
        TRY(manifest_check_nothing_is_lost(&r->weights.manifest, next, err));
    TRY(open_upload(p, next, options, err));
    return replica_begin_encoding(r, next, p->client.options.encoding,
                                  (record_sink){append_record, p}, err);
}

static spw_status describe(manifest *m, const spw_tensor *tensors, size_t count,
                           const spw_publish_options *options, spw_error *err) {
    m->lone_file = options->file_count == 0;
    TRY(manifest_add_shard(m, DEFAULT_SHARD, "{\"format\":\"pt\"}", err));
    for (const spw_tensor *t = tensors; t < tensors + count; t++) {
        const dtype *type = dtype_named(t->dtype);
        if (!type)
            return FAIL(err, SPW_INVALID, "tensor \"%s\" has the unknown dtype %s", t->name,
                        t->dtype);
        TRY(manifest_add_tensor(m, t->name, type, t->shape, t->rank, 0, err));
    }
    for (size_t i = 0; i < options->file_count; i++) {
        const spw_file *f = &options->files[i];
        TRY(manifest_add_file(m, f->name, (slice){f->data, f->size}, err));
    }
    return manifest_seal(m, err);
}

spw_status spw_publisher_begin(spw_publisher *p, const spw_tensor *tensors, size_t tensor_count,
                               const spw_publish_options *given, spw_error *err) {
    spw_publish_options options;
    spw_error why;
    manifest next = {0};
    TRY(sized_read(&options, sizeof options, given, err));
    TRY(or_cancel(p, open_round(p, &why), &why, err));
    if (p->client.options.part)
        options.file_count = 0;
    spw_status status = describe(&next, tensors, tensor_count, &options, &why);
    if (status == SPW_OK)
        status = begin(p, &next, &options, &why);
    else if (status == SPW_FORMAT)
        status = why.status = SPW_INVALID;
    manifest_free(&next);
    return or_cancel(p, status, &why, err);
}

static spw_status check_begun(const spw_publisher *p, spw_error *err) {
    return p->upload.stage == UPLOAD_ENCODING ? SPW_OK
                                              : FAIL(err, SPW_INVALID, "no version is begun");
}

static spw_status put(spw_publisher *p, const char *name, uint64_t offset, const void *data,
                      size_t size, spw_error *err) {
    TRY(check_begun(p, err));
    replica *r = &p->client.weights.replica;
    const tensor_info *tensor = manifest_tensor(&r->next.manifest, name);
    if (!tensor)
        return FAIL(err, SPW_INVALID, "tensor \"%s\" is not among those of this version", name);
    unsigned width = tensor->type->width;
    if (offset % width || size % width || (size && !data))
        return FAIL(err, SPW_INVALID, "a piece of tensor \"%s\" is not whole elements", name);
    return encoder_put(r->encoder, tensor, offset / width, size / width, data, err);
}

spw_status spw_publisher_put(spw_publisher *p, const char *tensor, uint64_t offset,
                             const void *data, size_t size, spw_error *err) {
    spw_error why;
    return or_cancel(p, put(p, tensor, offset, data, size, &why), &why, err);
}

static spw_status end(spw_publisher *p, spw_error *err) {
    TRY(check_begun(p, err));
    replica *r = &p->client.weights.replica;
    TRY(p->upload.of_part ? encoder_flush(r->encoder, err)
                          : encoder_finish(r->encoder, &r->stats, err));
    client_lock(&p->client);
    upload_grow(&p->upload, 0, true);
    return client_unlock(&p->client, SPW_OK);
}

spw_status spw_publisher_end(spw_publisher *p, spw_error *err) {
    spw_error why;
    return or_cancel(p, end(p, &why), &why, err);
}

void spw_publisher_cancel(spw_publisher *p) {
    spw_error why;
    or_cancel(p, FAIL(&why, SPW_CANCELLED, "the publisher cancelled it"), &why, NULL);
}

spw_status spw_publisher_checkpoint(spw_publisher *p, const char *checkpoint,
                                    const spw_publish_options *given, spw_error *err) {
    spw_publish_options options;
    spw_error why;
    model next;
    TRY(sized_read(&options, sizeof options, given, err));
    if (p->upload.of_part)
        return FAIL(err, SPW_INVALID, "a checkpoint needs a whole publisher, not a part of one");
    TRY(checkpoint_open(&next, checkpoint, &p->client.log, err));
    spw_status status = open_round(p, &why);
    if (status == SPW_OK)
        status = begin(p, &next.manifest, &options, &why);
    replica *r = &p->client.weights.replica;
    if (status == SPW_OK) {
        r->progress = (progress){options.progress, options.user, 0, next.manifest.tensor_bytes};
        status = encoder_put_model(r->encoder, &next, &why);
        if (status == SPW_OK)
            status = end(p, &why);
        r->progress = (progress){0};
    }
    model_free(&next);
    return or_cancel(p, status, &why, err);
}
