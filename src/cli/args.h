/* Commands and their flags. */
#pragma once

#include "base/bytes.h"

enum {
    EXIT_USAGE = 2
};

typedef enum {
    FLAG_OUT,
    FLAG_HUB,
    FLAG_DIR,
    FLAG_TRAIN_DIR,
    FLAG_MODEL,
    FLAG_LISTEN,
    FLAG_ADVERTISE,
    FLAG_HTTP,
    FLAG_MAX_DISK,
    FLAG_MAX_STREAMS,
    FLAG_BUCKET,
    FLAG_BUCKET_GRACE,
    FLAG_STEP,
    FLAG_ALLOW_REMOVAL,
    FLAG_UNTIL,
    FLAG_SEED,
    FLAG_NAME,
    FLAG_REGION,
    FLAG_RELAY,
    FLAG_EXEC,
    FLAG_ENCODING,
    FLAG_THREADS,
    FLAG_STREAMS,
    FLAG_TIMEOUT,
    FLAG_WATCH,
    FLAG_JSON,
    FLAG_LOG, /* every command accepts this flag */
    FLAG_COUNT
} flag;

/* The status that exits with EXIT_USAGE. No call of the library returns it. */
#define WRONG_USAGE ((spw_status)15)

#define FLAG(name) (1U << FLAG_##name)

typedef struct {
    char **operands;
    size_t operand_count;
    const char *text[FLAG_COUNT]; /* NULL if the flag was not given */
    uint64_t number[FLAG_COUNT];  /* checked, and zero if not given; times are in milliseconds */
} arguments;

typedef struct {
    const char *name, *synopsis, *summary, *example;
    size_t least_operands, most_operands;
    unsigned required, optional; /* sets of FLAG() */
    spw_status (*run)(const arguments *args, spw_error *err);
} command;

/* Reorders `argv`, which begins with the command's name. It can be called once in a process. */
spw_status args_parse(const command *c, int argc, char **argv, arguments *out, spw_error *err);

void args_print_help(const command *c);
