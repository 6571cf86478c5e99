/* diff, apply and digest. */
#include "checkpoint/digest.h"
#include "cli/commands.h"

spw_status run_diff(const arguments *args, spw_error *err) {
    spw_file_options options = console_file_options(args);
    spw_delta_stats stats = {.size = sizeof stats};
    TRY(spw_diff(args->operands[0], args->operands[1], args->text[FLAG_OUT], &options, &stats,
                 err));
    console_clear_progress();
    if (args->text[FLAG_JSON])
        return console_print_json(stats_as_json(&stats), err);
    stats_print(&stats);
    return SPW_OK;
}

static spw_status print_digest(const arguments *args, const spw_digest *digest, spw_error *err) {
    console_clear_progress();
    if (args->text[FLAG_JSON])
        return console_print_json(json_pack("{s:s}", "digest", digest_hex(digest).text), err);
    puts(digest_hex(digest).text);
    return SPW_OK;
}

spw_status run_apply(const arguments *args, spw_error *err) {
    spw_file_options options = console_file_options(args);
    spw_digest digest;
    TRY(spw_apply(args->operands[0], (const char *const *)args->operands + 1,
                  args->operand_count - 1, args->text[FLAG_OUT], &options, &digest, err));
    return print_digest(args, &digest, err);
}

spw_status run_digest(const arguments *args, spw_error *err) {
    spw_file_options options = console_file_options(args);
    spw_digest digest;
    TRY(spw_digest_checkpoint(args->operands[0], &options, &digest, err));
    return print_digest(args, &digest, err);
}
