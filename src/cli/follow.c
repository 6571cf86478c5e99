/* follow: keeps a model folder at the newest version. */
#include "base/room.h"
#include "cli/commands.h"
#include "cli/hook.h"
#include "cli/model_folder.h"
#include "client/follower.h"

#include <stdlib.h>

/* With --until and --timeout, a reachable hub that sends nothing new also times out. */
static spw_status await_update(spw_follower *f, const arguments *args, const spw_update **update,
                               spw_error *err) {
    int64_t patience = args->text[FLAG_UNTIL] ? (int64_t)args->number[FLAG_TIMEOUT] : 0;
    int64_t progress_at = clock_ms();
    spw_follower_state state = {.size = sizeof state};
    spw_status status;
    while ((status = spw_follower_begin_update(f, CONSOLE_POLL_MS, update, err)) == SPW_TIMEOUT) {
        TRY(console_check_interrupt(err));
        const spw_follower_state before = state;
        TRY(spw_follower_get_state(f, &state, err));
        if (state.connected && !before.connected && state.active == SPW_NO_VERSION)
            console_log(NULL, "connected; waiting for the hub's newest weights");
        if (state.received_bytes != before.received_bytes || !state.connected ||
            follower_is_busy(f))
            progress_at = clock_ms();
        if (patience && clock_ms() - progress_at > patience)
            return FAIL(err, SPW_TIMEOUT, "version %s has not come, nor any other, for %s seconds",
                        args->text[FLAG_UNTIL], args->text[FLAG_TIMEOUT]);
    }
    return status;
}

static spw_status announce(const model_folder *folder, const arguments *args, const spw_version *v,
                           spw_error *err) {
    TRY(version_print(args, v, err));
    fflush(stdout);
    char path[PATH_MAX];
    TRY(path_join(path, folder->path, folder->shown, err));
    return args->text[FLAG_EXEC] ? hook_run(args->text[FLAG_EXEC], path, v, err) : SPW_OK;
}

static spw_status follow(spw_follower *f, model_folder *folder, const arguments *args,
                         spw_error *err) {
    follower_require_confirmation(f);
    for (;;) {
        const spw_update *update;
        TRY(await_update(f, args, &update, err));
        const spw_version v = *update->version;
        spw_status status = model_folder_show(folder, follower_weights(f), &v, err);
        spw_follower_end_update(f, status == SPW_OK);
        TRY(status);
        status = announce(folder, args, &v, err);
        if (status != SPW_CANCELLED)
            follower_confirm(f, status == SPW_OK ? NULL : err->message);
        if (args->text[FLAG_UNTIL] && v.number >= (int64_t)args->number[FLAG_UNTIL])
            return status;
        /* It goes on after a failed --exec, which may well succeed for the next version. */
        if (status != SPW_OK)
            console_log(NULL, err->message);
        TRY(console_check_interrupt(err));
    }
}

/* Its own folder, which may be all that it can write. NULL means the default, which is better if
 * the user has set it, or if it spares a folder that is in RAM. */
static const char *choose_scratch(const model_folder *folder) {
    const char *chosen = getenv("TMPDIR");
    if (chosen && *chosen)
        return NULL;
    file tried = {0};
    const bool spares_ram =
        disk_room_read(&folder->lock).in_ram && file_create_scratch(&tried, NULL, NULL) == SPW_OK;
    file_close(&tried);
    return spares_ram ? NULL : folder->path;
}

spw_status run_follow(const arguments *args, spw_error *err) {
    model_folder folder;
    spw_follower *f = NULL;
    const size_t made = folder_count_missing(args->text[FLAG_DIR]);
    spw_status status = model_folder_open(&folder, args->text[FLAG_DIR], err);
    spw_client_options options = console_client_options(args);
    options.whole_tensors = true;
    client_extras extras = {.resume_file = folder.download,
                            .kept = folder.shown[0] ? folder.current : NULL,
                            .target = SPW_NO_VERSION,
                            .models_on_disk = 2};
    if (status == SPW_OK) {
        options.scratch = choose_scratch(&folder);
        status = follower_open(&options, &extras, &f, err);
    }
    if (status == SPW_OK)
        status = follow(f, &folder, args, err);
    spw_follower_close(f);
    if (folder.lock.path)
        folder_remove_empty(args->text[FLAG_DIR], made);
    model_folder_close(&folder);
    /* Without --until, being told to stop is the normal way to end. */
    return status == SPW_CANCELLED && !args->text[FLAG_UNTIL] ? SPW_OK : status;
}
