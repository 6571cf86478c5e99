/* The `sparrow` command. */
#include "cli/commands.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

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
    /* Those with nothing to run belong to the Python package. */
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

static spw_status run(const command *c, int argc, char **argv, bool *misused, spw_error *err) {
    if (!c->run)
        return hand_to_python(argc, argv, err);
    for (int i = 1; i < argc && strcmp(argv[i], "--") != 0; i++) {
        if (is_help(argv[i])) {
            args_print_help(c);
            return SPW_OK;
        }
    }
    arguments args;
    *misused = true;
    TRY(args_parse(c, argc - 1, argv + 1, &args, err));
    *misused = false;
    raise_descriptor_limit();
    console_catch_signals();
    return c->run(&args, err);
}

static spw_status dispatch(int argc, char **argv, bool *misused, spw_error *err) {
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (strcmp(argv[0], commands[i].name) == 0)
            return run(&commands[i], argc, argv, misused, err);
    if (is_help(argv[0]) || strcmp(argv[0], "help") == 0)
        print_overview(stdout);
    else if (strcmp(argv[0], "--version") == 0)
        printf("sparrow %s\n", spw_release());
    else
        *misused = true;
    if (*misused)
        return FAIL(err, SPW_INVALID, "there is no command \"%.*s\": see sparrow --help",
                    (int)strcspn(argv[0], "=:"), argv[0]);
    return SPW_OK;
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_overview(stderr);
        return EXIT_USAGE;
    }
    spw_error err;
    bool misused = false;
    spw_status status = dispatch(argc - 1, argv + 1, &misused, &err);
    if (status == SPW_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = FAIL_ERRNO(&err, SPW_IO, "cannot write to standard output");
    if (status == SPW_OK)
        return EXIT_SUCCESS;
    console_log(NULL, err.message);
    /* Dying of the signal tells a calling shell to stop its loop too. */
    if (console_interrupted())
        raise(console_interrupted());
    return misused ? EXIT_USAGE : EXIT_FAILURE;
}
