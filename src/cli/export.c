/* export: any retained version as a plain model folder. */
#include "base/output.h"
#include "base/text.h"
#include "checkpoint/checkpoint.h"
#include "cli/commands.h"
#include "client/follower.h"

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

spw_status run_export(const arguments *args, spw_error *err) {
    uint64_t number;
    if (!text_to_u64(args->operands[0], &number) || number >= INT64_MAX)
        return FAIL(err, WRONG_USAGE, "a version is a whole number from 0");
    pending_output out;
    TRY(folder_check_vacant(args->text[FLAG_OUT], err));
    TRY(output_begin(&out, args->text[FLAG_OUT], err));
    spw_client_options options = console_client_options(args);
    options.whole_tensors = true;
    options.scratch = out.folder;
    spw_follower *f;
    TRY(follower_open(&options, &(client_extras){.target = (int64_t)number}, &f, err));
    spw_status status = fetch_and_save(f, args, &out, err);
    spw_follower_close(f);
    output_discard(&out, err);
    return status;
}
