/* publish: a checkpoint as the next version. */
#include "checkpoint/checkpoint.h"
#include "cli/commands.h"

/* A person at a prompt should not wait as long as a training run would. */
#define PATIENCE_MS 10000

static spw_status wait_for_hub(spw_publisher *p, spw_version *newest, spw_error *err) {
    spw_status status;
    while ((status = spw_publisher_wait(p, CONSOLE_POLL_MS, newest, err)) == SPW_TIMEOUT)
        TRY(console_check_interrupt(err));
    return status;
}

static spw_status publish(spw_publisher *p, const arguments *args, spw_error *err) {
    spw_publish_options options = {.size = sizeof options,
                                   .progress = console_file_options(args).progress,
                                   .step = args->number[FLAG_STEP],
                                   .allow_removal = args->text[FLAG_ALLOW_REMOVAL] != NULL};
    spw_version v = {.size = sizeof v};
    TRY(wait_for_hub(p, &v, err));
    options.step = args->text[FLAG_STEP] ? options.step : (uint64_t)(v.number + 1);
    TRY(spw_publisher_checkpoint(p, args->operands[0], &options, err));
    TRY(wait_for_hub(p, &v, err));
    console_clear_progress();
    return version_print(args, &v, err);
}

spw_status run_publish(const arguments *args, spw_error *err) {
    /* A mistyped path fails before the hub's weights are downloaded. */
    model checkpoint;
    TRY(checkpoint_open(&checkpoint, args->operands[0], NULL, err));
    model_free(&checkpoint);

    spw_client_options options = console_client_options(args);
    options.timeout_ms = options.timeout_ms ? options.timeout_ms : PATIENCE_MS;
    spw_publisher *p;
    TRY(spw_publisher_open(&options, &p, err));
    spw_status status = publish(p, args, err);
    spw_publisher_close(p);
    return status;
}
