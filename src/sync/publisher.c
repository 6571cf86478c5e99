/* Makes versions. The caller's thread encodes into a parcel, which the loop sends as it grows. The
 * replica's step stays open until the hub has answered, so that a refusal can be undone. */
#include "sync/publisher.h"

#include "base/sized.h"
#include "checkpoint/checkpoint.h"

#include <stdlib.h>

/* With the lock. */
static bool is_behind(const spw_publisher *p) {
    return publisher_is_part(p) ? !p->part.knows_newest : p->client.following;
}

spw_status spw_publisher_open(const spw_client_options *options, spw_publisher **out,
                              spw_error *err) {
    spw_publisher *p = calloc(1, sizeof *p);
    if (!p)
        return FAIL_MEMORY(err);
    spw_status status =
        client_open(&p->client, options, NULL, FOR_PUBLISHER, &publisher_role, p, err);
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
    parcel_release(&p->upload.parcel);
    submissions_free(p);
    client_close(&p->client);
    free(p);
}

/* Tells the other parts, by way of the hub, which answers with its newest version. */
static void give_up_round(spw_publisher *p, const spw_error *why) {
    upload *u = &p->upload;
    replica_clear(&p->client.replica);
    client_lock(&p->client);
    if (u->parcel)
        u->parcel->failure = *why;
    parcel_release(&u->parcel);
    u->stage = UPLOAD_NONE;
    p->part = (part_state){.round = p->part.round, .given_up = {p->part.round, *why}};
    client_unlock(&p->client, SPW_OK);
}

/* Undoes the step, then has the catch-up thread check what the hub holds. */
static void abandon(spw_publisher *p, const spw_error *why) {
    client *c = &p->client;
    upload *u = &p->upload;
    if (publisher_is_part(p)) {
        give_up_round(p, why);
        return;
    }
    /* The hub could not reproduce these weights, so the copy here is not to be trusted. */
    if (why->status == SPW_MISMATCH)
        replica_clear(&c->replica);
    replica_abort(&c->replica);
    client_lock(c);
    if (c->link.up && u->offered)
        conn_send(c->link.up, &(message){MSG_WITHDRAWN, .withdrawn = {u->parcel->id, *why}});
    u->parcel->failure = *why;
    parcel_release(&u->parcel);
    u->stage = UPLOAD_NONE;
    c->held = c->replica.holds_weights ? c->held : version_none();
    c->following = true;
    client_unlock(c, SPW_OK);
}

static spw_status refusal(const spw_error *why, spw_error *err) {
    return FAIL(err, SPW_REFUSED, "the version was not published: %s", why->message);
}

static spw_status await_answer(spw_publisher *p, int64_t deadline, spw_error *err) {
    client *c = &p->client;
    upload *u = &p->upload;
    client_lock(c);
    while (!upload_is_answered(u))
        if (!client_wait(c, deadline))
            return client_unlock(c, client_timed_out(c, "the hub to store the version", err));
    spw_error why = u->parcel->failure;
    if (u->committed.number == SPW_NO_VERSION) {
        client_unlock(c, SPW_OK);
        abandon(p, &why);
        return refusal(&why, err);
    }
    replica_commit(&c->replica);
    c->held = u->committed;
    parcel_release(&u->parcel);
    u->stage = UPLOAD_NONE;
    return client_unlock(c, SPW_OK);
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
    while (is_behind(p))
        if (!client_wait(c, deadline))
            return client_unlock(c, client_timed_out(c, "the hub's newest weights", err));
    sized_write(newest, &c->held, sizeof c->held);
    return client_unlock(c, SPW_OK);
}

static spw_status append_record(void *context, slice record, spw_error *err) {
    spw_publisher *p = context;
    upload *u = &p->upload;
    TRY(file_write(&u->parcel->file, u->written, record.data, record.size, err));
    client_lock(&p->client);
    u->written += record.size;
    return client_unlock(&p->client, parcel_failed(u->parcel) ? refusal(&u->parcel->failure, err)
                                                              : client_status(&p->client, err));
}

static spw_status open_upload(spw_publisher *p, const spw_publish_options *options,
                              spw_error *err) {
    client *c = &p->client;
    upload u = {.stage = UPLOAD_ENCODING,
                .step = options->step,
                .allow_removal = options->allow_removal,
                .written = DELTA_PREAMBLE_BYTES,
                .parent = {c->held.number != SPW_NO_VERSION, c->held.number, c->held.digest},
                .committed = version_none()};
    /* All parts arrive at the same id. */
    uint64_t id = (uint64_t)hash_bytes(&p->part.round, sizeof p->part.round, c->options.session);
    file spool;
    if (!publisher_is_part(p))
        TRY(random_fill(&id, sizeof id, err));
    TRY(file_create_scratch(&spool, c->scratch, err));
    TRY(parcel_open(id, &spool, &u.parcel, err));
    spw_status status = delta_file_start(&u.parcel->file, err);
    if (status != SPW_OK) {
        parcel_release(&u.parcel);
        return status;
    }
    client_lock(c);
    p->upload = u;
    return client_unlock(c, SPW_OK);
}

/* From here on a failure spends the round, so that all parts count rounds alike. */
static spw_status open_round(spw_publisher *p, spw_error *err) {
    client_lock(&p->client);
    spw_status status = client_status(&p->client, err);
    if (status == SPW_OK && (is_behind(p) || p->upload.stage != UPLOAD_NONE))
        status = FAIL(err, SPW_INVALID, "spw_publisher_wait() must succeed before each version");
    if (status == SPW_OK && publisher_is_part(p)) {
        p->part.round++;
        p->upload.stage = UPLOAD_ENCODING;
    }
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
    replica *r = &p->client.replica;
    if (options->step > INT64_MAX)
        return FAIL(err, SPW_INVALID, "a step's label must be below 2^63");
    if (!options->allow_removal)
        TRY(manifest_check_nothing_is_lost(&r->weights.manifest, next, err));
    TRY(open_upload(p, options, err));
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
    replica *r = &p->client.replica;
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
    replica *r = &p->client.replica;
    TRY(publisher_is_part(p) ? encoder_flush(r->encoder, err)
                             : encoder_finish(r->encoder, &r->stats, err));
    client_lock(&p->client);
    p->upload.stage = UPLOAD_SENDING;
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
    if (publisher_is_part(p))
        return FAIL(err, SPW_INVALID, "a checkpoint needs a whole publisher, not a part of one");
    TRY(checkpoint_open(&next, checkpoint, &p->client.log, err));
    spw_status status = open_round(p, &why);
    if (status == SPW_OK)
        status = begin(p, &next.manifest, &options, &why);
    replica *r = &p->client.replica;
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
