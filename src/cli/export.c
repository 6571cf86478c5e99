/* export: any retained version as a plain model folder. */
#include "base/output.h"
#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/json.h"
#include "cli/bucket.h"
#include "cli/commands.h"
#include "client/follower.h"
#include "client/query.h"

static spw_status fetch_and_save(spw_follower *f, const arguments *args, pending_output *out,
                                 spw_error *err) {
    const spw_update *update;
    spw_status status;
    while ((status = spw_follower_begin_update(f, CONSOLE_POLL_MS, &update, err)) == SPW_TIMEOUT)
        TRY(console_check_interrupt(err));
    TRY(status);
    TRY(checkpoint_save(follower_weights(f), out->path, err));
    TRY(console_check_interrupt(err));
    TRY(output_commit(out, err));
    return version_print(args, update->version, err);
}

static spw_status ask_newest(const spw_client_options *options, int64_t *number, spw_error *err) {
    json_t *status;
    TRY(query_status_object(options->hub, options->timeout_ms, &status, err));
    /* With no version this gives zero, and the hub then says that none has been published. */
    *number = json_integer_value(json_object_get(json_object_get(status, "version"), "number"));
    json_decref(status);
    return SPW_OK;
}

static spw_status export_from_hub(const arguments *args, int64_t number, pending_output *out,
                                  spw_error *err) {
    spw_client_options options = console_client_options(args);
    options.whole_tensors = true;
    options.scratch = out->folder;
    spw_follower *f;
    if (number == SPW_NO_VERSION)
        TRY(ask_newest(&options, &number, err));
    TRY(follower_open(&options, &(client_extras){.target = number}, &f, err));
    const spw_status status = fetch_and_save(f, args, out, err);
    spw_follower_close(f);
    return status;
}

spw_status run_export(const arguments *args, spw_error *err) {
    const bool is_latest = strcmp(args->operands[0], "latest") == 0;
    uint64_t number = 0;
    if (args->text[FLAG_MODEL] || strcmp(args->operands[0], "best") == 0)
        return FAIL(err, WRONG_USAGE,
                    "best and --model are for a trainer's checkpoints: give --dir");
    if (!is_latest && (!text_to_u64(args->operands[0], &number) || number >= INT64_MAX))
        return FAIL(err, WRONG_USAGE, "a version is a whole number from 0, or latest");
    pending_output out;
    TRY(folder_check_vacant(args->text[FLAG_OUT], err));
    TRY(output_begin(&out, args->text[FLAG_OUT], err));
    const spw_status status = (args->text[FLAG_BUCKET] ? bucket_export : export_from_hub)(
        args, is_latest ? SPW_NO_VERSION : (int64_t)number, &out, err);
    output_discard(&out, err);
    return status;
}
