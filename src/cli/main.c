/* The `sparrow` command. */
#include "cli/commands.h"
#include "cli/suggest.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

#define ANY_CLIENT (FLAG(HUB) | FLAG(TIMEOUT) | FLAG(JSON))
#define FETCHING_CLIENT (ANY_CLIENT | FLAG(SEED) | FLAG(STREAMS) | FLAG(THREADS) | FLAG(NAME))

static const command commands[] = {
    {"diff", "BASE NEXT -o STEP.delta", "Write the delta between two checkpoints",
     "step-40/ step-41/ -o 41.delta", 2, 2, FLAG(OUT), FLAG(ENCODING) | FLAG(THREADS) | FLAG(JSON),
     run_diff},
    {"apply", "BASE STEP.delta... -o OUT", "Rebuild a checkpoint from its base and deltas",
     "step-40/ 41.delta 42.delta -o step-42/", 2, SIZE_MAX, FLAG(OUT), FLAG(THREADS) | FLAG(JSON),
     run_apply},
    {"digest", "CHECKPOINT", "Print the digest of a checkpoint's weights", "model.safetensors", 1,
     1, 0, FLAG(THREADS) | FLAG(JSON), run_digest},
    {"inspect", "STEP.delta", "Check a delta, and show what it holds", "41.delta", 1, 1, 0,
     FLAG(JSON), run_inspect},
    {"hub", "--dir RUN --listen HOST:PORT", "Store and serve a run's versions and jobs",
     "--dir run/ --listen 0.0.0.0:7400 --advertise hub.example.com:7400", 0, 0,
     FLAG(DIR) | FLAG(LISTEN),
     FLAG(ADVERTISE) | FLAG(HTTP) | FLAG(MAX_DISK) | FLAG(MAX_STREAMS) | FLAG(BUCKET) |
         FLAG(BUCKET_GRACE) | FLAG(THREADS),
     run_hub},
    {"publish", "CHECKPOINT", "Make a checkpoint the next version",
     "step-41/ --hub @run/trainer.url --seed step-40/", 1, 1, 0,
     FETCHING_CLIENT | FLAG(STEP) | FLAG(ALLOW_REMOVAL) | FLAG(ENCODING), run_publish},
    {"follow", "--dir MODEL", "Keep MODEL/current at the newest version",
     "--dir /dev/shm/model --hub @actor.url", 0, 0, FLAG(DIR),
     FETCHING_CLIENT | FLAG(UNTIL) | FLAG(REGION) | FLAG(RELAY) | FLAG(ADVERTISE) | FLAG(EXEC),
     run_follow},
    {"export", "VERSION|latest|best -o OUT",
     "Save a model folder, from a hub, a bucket or checkpoints",
     "41 -o step-41/ --hub @run/actor.url", 1, 1, FLAG(OUT),
     FETCHING_CLIENT | FLAG(BUCKET) | FLAG(TRAIN_DIR) | FLAG(MODEL), run_export},
    {"pin", "VERSION --bucket URL", "Keep a version in the bucket until it is unpinned",
     "41 --bucket s3://models/run-7", 1, 1, FLAG(BUCKET), 0, run_pin},
    {"unpin", "VERSION --bucket URL", "Let a pinned version be deleted",
     "41 --bucket s3://models/run-7", 1, 1, FLAG(BUCKET), 0, run_unpin},
    {"status", "", "Show how a run is going: what is slow, and why", "--hub @run/actor.url --watch",
     0, 0, 0, ANY_CLIENT | FLAG(WATCH), run_status},
    {"backup", "--dir RUN -o OUT", "Copy a run's folder, also while its hub runs",
     "--dir run/ -o /mnt/backup/run-41/", 0, 0, FLAG(DIR) | FLAG(OUT), FLAG(JSON), run_backup},
    {"rotate", "trainer|actor|status --dir RUN", "Replace a role's token, and lock out the old one",
     "actor --dir run/", 1, 1, FLAG(DIR), 0, run_rotate},
    {"invite", "NAME --dir RUN", "Print an actor's URL for one host, which can be revoked alone",
     "gpu-7 --dir run/ > gpu-7.url", 1, 1, FLAG(DIR), 0, run_invite},
    {"revoke", "NAME --dir RUN", "Shut out the host that has this invitation", "gpu-7 --dir run/",
     1, 1, FLAG(DIR), 0, run_revoke},
    {"plan", "SCENARIO", "Simulate a run on your links and machines, before renting them",
     "examples/scenarios/paper-8b.jsonc", 1, 1, 0, FLAG(JSON), run_plan},
    /* Commands with no `run` function are implemented by the Python package. */
    {.name = "train", .summary = "Train a model on the rollouts of a hub's actors"},
    {.name = "actor", .summary = "Generate rollouts for a hub, with transformers, vLLM or SGLang"},
    {.name = "demo", .summary = "Train a small model with a hub and two actors on this machine"},
};

static void print_overview(FILE *to) {
    fprintf(to, "usage: sparrow COMMAND [--help]\n\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(to, "  %-8s %s\n", commands[i].name, commands[i].summary);
    fprintf(to, "\nA checkpoint is a .safetensors file or a Hugging Face model folder.\n");
}

static bool is_help(const char *word) {
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

/* Shards and connections each take a descriptor, and the usual soft limit is 1,024. */
static void raise_descriptor_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static spw_status run(const command *c, int argc, char **argv, spw_error *err) {
    if (!c->run)
        return hand_to_python(argc, argv, err);
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++) {
        if (is_help(argv[i])) {
            args_print_help(c);
            return SPW_OK;
        }
    }
    arguments args;
    TRY(args_parse(c, argc, argv, &args, err));
    if (args.text[FLAG_TRAIN_DIR]) /* A trainer's checkpoints need PyTorch. */
        return hand_to_python(argc, argv, err);
    raise_descriptor_limit();
    console_catch_signals();
    return c->run(&args, err);
}

static spw_status refuse_command(const char *word, spw_error *err) {
    /* The word is cut at '=' or ':', since the rest could be a URL's token. */
    suggestion meant = {.typed = word, .length = strcspn(word, "=:")};
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        suggestion_consider(&meant, commands[i].name);
    suggestion_consider(&meant, "--help");
    suggestion_consider(&meant, "--version");
    if (meant.name)
        return FAIL(err, WRONG_USAGE, "there is no command \"%.*s\": did you mean %s?",
                    (int)meant.length, word, meant.name);
    return FAIL(err, WRONG_USAGE, "there is no command \"%.*s\": see sparrow --help",
                (int)meant.length, word);
}

static spw_status dispatch(int argc, char **argv, spw_error *err) {
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(argv[0], commands[i].name) == 0)
            return run(&commands[i], argc, argv, err);
    if (is_help(argv[0]) || strcmp(argv[0], "help") == 0)
        print_overview(stdout);
    else if (strcmp(argv[0], "--version") == 0)
        printf("sparrow %s\n", spw_release());
    else
        return refuse_command(argv[0], err);
    return SPW_OK;
}

/* Checked before parsing, so that usage errors are also written as JSON. */
static bool wants_json_log(int argc, char **argv) {
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++)
        if (strcmp(argv[i], "--log=json") == 0 ||
            (strcmp(argv[i - 1], "--log") == 0 && strcmp(argv[i], "json") == 0))
            return true;
    return false;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    if (argc == 3 && strcmp(argv[1], "help") == 0) {
        argv[1] = argv[2];
        argv[2] = "--help";
    }
    if (wants_json_log(argc, argv))
        console_log_as_json(argv[1]);
    spw_error err;
    spw_status status = dispatch(argc - 1, argv + 1, &err);
    if (status == SPW_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = FAIL_ERRNO(&err, SPW_IO, "cannot write to standard output");
    if (status == SPW_OK)
        return EXIT_SUCCESS;
    console_fail(err.message);
    /* Dying from the signal, rather than exiting, makes a calling shell stop its loop too. */
    if (console_interrupted())
        raise(console_interrupted());
    return status == WRONG_USAGE ? EXIT_USAGE : EXIT_FAILURE;
}
