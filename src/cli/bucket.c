#include "cli/bucket.h"

#include "bucket/pins.h"
#include "bucket/rebuild.h"
#include "checkpoint/checkpoint.h"
#include "cli/commands.h"

#include <inttypes.h>

typedef struct {
    bucket_settings settings;
    https_client client;
    s3_session session;
} open_bucket;

static spw_status bucket_open(open_bucket *b, const arguments *args, spw_error *err) {
    const int64_t timeout_ms = (int64_t)args->number[FLAG_TIMEOUT];
    b->client = (https_client){.cancel = console_cancel_flag()};
    b->session =
        (s3_session){&b->settings, &b->client, timeout_ms ? timeout_ms : COMMAND_PATIENCE_MS};
    return bucket_settings_load(args->text[FLAG_BUCKET], &b->settings, err);
}

/* Returns `status`, and names the bucket in its error. */
static spw_status bucket_close(open_bucket *b, spw_status status, spw_error *err) {
    https_close(&b->client);
    if (status != SPW_OK && status != SPW_CANCELLED)
        error_prefix(err, "%s at %s", b->settings.url, b->settings.host);
    return status;
}

/* ---- export ---------------------------------------------------------------------------------- */

static spw_status fetch(rebuilder *r, int64_t number, spw_error *err) {
    bucket_index index = {0};
    spw_status status = rebuild_read_index(r->session, &index, err);
    if (status == SPW_OK)
        status = rebuild_version(
            r, &index.contents,
            number == SPW_NO_VERSION ? contents_newest(&index.contents) : number, err);
    console_clear_progress();
    index_free(&index);
    return status;
}

static spw_status fetch_and_save(const arguments *args, int64_t number, replica *weights,
                                 pending_output *out, spw_error *err) {
    open_bucket b;
    progress work = {.report = console_file_options(args).progress};
    TRY(replica_open(weights, (unsigned)args->number[FLAG_THREADS], out->folder, err));
    TRY(bucket_open(&b, args, err));
    /* The output's own name is free until the last file has been applied. */
    rebuilder r = {&b.session, weights, out->path, .work = &work};
    TRY(bucket_close(&b, fetch(&r, number, err), err));
    TRY(checkpoint_save(&weights->weights, out->path, err));
    TRY(console_check_interrupt(err));
    TRY(output_commit(out, err));
    return version_print(args, &r.held.version, err);
}

spw_status bucket_export(const arguments *args, int64_t number, pending_output *out,
                         spw_error *err) {
    replica weights = {0};
    const spw_status status = fetch_and_save(args, number, &weights, out, err);
    replica_close(&weights);
    return status;
}

/* ---- pin and unpin --------------------------------------------------------------------------- */

static spw_status change_pin(const arguments *args, bool pins, spw_error *err) {
    uint64_t number;
    open_bucket b;
    if (!text_to_u64(args->operands[0], &number) || number >= INT64_MAX)
        return FAIL(err, WRONG_USAGE, "a version is a whole number from 0");
    TRY(bucket_open(&b, args, err));
    TRY(bucket_close(&b, (pins ? pins_add : pins_remove)(&b.session, (int64_t)number, err), err));
    printf("%s version %" PRIu64 "\n", pins ? "pinned" : "unpinned", number);
    return SPW_OK;
}

spw_status run_pin(const arguments *args, spw_error *err) {
    return change_pin(args, true, err);
}

spw_status run_unpin(const arguments *args, spw_error *err) {
    return change_pin(args, false, err);
}
