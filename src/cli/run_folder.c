/* hub, backup, rotate, invite and revoke: the commands that work on a run's folder. */
#include "cli/commands.h"
#include "hub/access/invitations.h"
#include "hub/hub.h"

#include <inttypes.h>

spw_status run_hub(const arguments *args, spw_error *err) {
    hub_options options = {.folder = args->text[FLAG_DIR],
                           .listen = args->text[FLAG_LISTEN],
                           .advertise = args->text[FLAG_ADVERTISE],
                           .http = args->text[FLAG_HTTP],
                           .max_disk = args->number[FLAG_MAX_DISK],
                           .max_streams = (uint32_t)args->number[FLAG_MAX_STREAMS],
                           .threads = (uint32_t)args->number[FLAG_THREADS],
                           .log = {.write = console_log},
                           .bucket = args->text[FLAG_BUCKET],
                           .bucket_grace_ms = (int64_t)args->number[FLAG_BUCKET_GRACE],
                           .cancel = console_cancel_flag()};
    hub *h;
    TRY(hub_open(&options, &h, err));
    spw_status status = SPW_OK;
    while (status == SPW_OK && !console_interrupted())
        status = hub_wait(h, CONSOLE_POLL_MS, err);
    hub_close(h);
    return status;
}

spw_status run_backup(const arguments *args, spw_error *err) {
    progress work = {.report = console_file_options(args).progress};
    int64_t newest;
    TRY(hub_backup(args->text[FLAG_DIR], args->text[FLAG_OUT], &(logger){.write = console_log},
                   &work, &newest, err));
    console_clear_progress();
    if (args->text[FLAG_JSON])
        return console_print_json(
            json_pack("{s:o}", "version", newest < 0 ? json_null() : json_integer(newest)), err);
    if (newest == SPW_NO_VERSION)
        puts("backed up a run with no version yet");
    else
        printf("backed up version %" PRId64 "\n", newest);
    return SPW_OK;
}

static spw_status rotate_status_token(const char *run, spw_error *err) {
    /* Loading the tokens checks that this is a run's folder. */
    TRY(identity_load_tokens(run, &(role_tokens){0}, err));
    TRY(identity_renew_status_token(run, err));
    puts("the new token is in " STATUS_TOKEN_FILE);
    return SPW_OK;
}

spw_status run_rotate(const arguments *args, spw_error *err) {
    if (strcmp(args->operands[0], "status") == 0)
        return rotate_status_token(args->text[FLAG_DIR], err);
    role r = 0;
    while (r < ROLE_COUNT && strcmp(args->operands[0], role_name(r)) != 0)
        r++;
    if (r == ROLE_COUNT)
        return FAIL(err, WRONG_USAGE, "the role is trainer, actor or status");
    TRY(identity_rotate(args->text[FLAG_DIR], r, err));
    printf("the new token is in %s.url\n", role_name(r));
    return SPW_OK;
}

spw_status run_invite(const arguments *args, spw_error *err) {
    url invited;
    TRY(invitations_add(args->text[FLAG_DIR], args->operands[0], &invited, err));
    puts(url_format(&invited).text);
    return SPW_OK;
}

spw_status run_revoke(const arguments *args, spw_error *err) {
    TRY(invitations_remove(args->text[FLAG_DIR], args->operands[0], err));
    printf("revoked the invitation of %s\n", args->operands[0]);
    return SPW_OK;
}
