#include "cli/args.h"

#include "base/pool.h"
#include "base/text.h"
#include "cli/suggest.h"
#include "protocol/address.h"
#include "protocol/limits.h"

#include <ctype.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

typedef enum {
    SWITCH,
    TEXT,
    ADDRESS,
    NATURAL,
    POSITIVE,
    SECONDS,
    SIZE,
    ENCODING,
    LOG_FORMAT
} value_kind;

static const struct {
    const char *name, *placeholder, *help;
    value_kind kind;
    uint64_t most;
} flags[FLAG_COUNT] = {
    [FLAG_OUT] = {"-o", "PATH", "where the result goes", TEXT, 0},
    [FLAG_HUB] = {"--hub", "URL", "the hub's URL, or @FILE that holds it (default: $SPARROW_HUB)",
                  TEXT, 0},
    [FLAG_DIR] = {"--dir", "FOLDER", "the folder to work in", TEXT, 0},
    [FLAG_TRAIN_DIR] = {"--dir", "TRAIN", "export latest, best or a STEP from these checkpoints",
                        TEXT, 0},
    [FLAG_MODEL] = {"--model", "NAME", "with --dir: the model that the run began from", TEXT, 0},
    [FLAG_LISTEN] = {"--listen", "HOST:PORT", "the address to listen on; port 0 takes a free one",
                     ADDRESS, 0},
    [FLAG_ADVERTISE] = {"--advertise", "HOST:PORT",
                        "the address that others dial, if it is not the one listened on", ADDRESS,
                        0},
    [FLAG_HTTP] = {"--http", "HOST:PORT",
                   "serve the status page and metrics here (default: 127.0.0.1:7490)", ADDRESS, 0},
    [FLAG_MAX_DISK] = {"--max-disk", "SIZE",
                       "the most that versions may take, such as 80G (default: 4 models)", SIZE,
                       INT64_MAX},
    [FLAG_MAX_STREAMS] = {"--max-streams", "N",
                          "the most streams of all followers together (default: 256)", POSITIVE,
                          4096},
    [FLAG_BUCKET] = {"--bucket", "URL",
                     "the run's bucket, as s3://BUCKET/PREFIX, with the usual AWS settings", TEXT,
                     0},
    [FLAG_BUCKET_GRACE] = {"--bucket-grace", "SECONDS",
                           "how long the bucket keeps what is no longer needed (default: 3600)",
                           SECONDS, INT32_MAX},
    [FLAG_STEP] = {"--step", "N", "the trainer's own label for this version", NATURAL, INT64_MAX},
    [FLAG_ALLOW_REMOVAL] = {"--allow-removal", "",
                            "let the version lack tensors that its parent has", SWITCH, 0},
    [FLAG_UNTIL] = {"--until", "VERSION", "exit once at or past this version", NATURAL, INT64_MAX},
    [FLAG_SEED] = {"--seed", "CHECKPOINT",
                   "start from a local copy of some version, or of the base model", TEXT, 0},
    [FLAG_NAME] = {"--name", "NAME", "what the hub calls this follower (default: the host's name)",
                   TEXT, 0},
    [FLAG_REGION] = {"--region", "NAME",
                     "followers in one region share a relay; auto goes by address", TEXT, 0},
    [FLAG_RELAY] = {"--relay", "HOST:PORT", "offer to serve the region, listening here", ADDRESS,
                    0},
    [FLAG_EXEC] = {"--exec", "CMD",
                   "run in sh after each switch, with $SPARROW_MODEL, _VERSION and _DIGEST", TEXT,
                   0},
    [FLAG_ENCODING] = {"--encoding", "NAME", "adaptive (the default), varint or dense", ENCODING,
                       0},
    [FLAG_THREADS] = {"--threads", "N", "threads for the codec (default: one a core, up to 8)",
                      POSITIVE, POOL_MAX_THREADS},
    [FLAG_STREAMS] = {"--streams", "N", "parallel connections (default: 8)", POSITIVE, MAX_STREAMS},
    [FLAG_TIMEOUT] = {"--timeout", "SECONDS", "how long to wait for a hub that does not answer",
                      SECONDS, INT32_MAX},
    [FLAG_WATCH] = {"--watch", "", "show it afresh each second, until interrupted", SWITCH, 0},
    [FLAG_JSON] = {"--json", "", "print the result as JSON", SWITCH, 0},
    [FLAG_LOG] = {"--log", "FORMAT", "how events are written to stderr: text (the default) or json",
                  LOG_FORMAT, 0},
};

_Static_assert(FLAG_COUNT <= 32, "a set of flags is an unsigned");

static bool takes(const command *c, flag f) {
    return (c->required | c->optional | FLAG(LOG)) >> f & 1;
}

/* Parses a decimal number with an optional suffix. The nth of `suffixes` multiplies by 1000^n. */
static bool parse_scaled(const char *text, double unit, const char *suffixes, uint64_t *value) {
    size_t digits = strspn(text, "0123456789.");
    char *end;
    double number = strtod(text, &end) * unit;
    if (digits == 0 || end != text + digits)
        return false;
    const char *suffix = *end ? strchr(suffixes, toupper((unsigned char)*end)) : NULL;
    if (suffix)
        end += toupper((unsigned char)end[1]) == 'B' ? 2 : 1;
    for (const char *s = suffixes; suffix && s <= suffix; s++)
        number *= 1000;
    *value = number < 1e19 ? (uint64_t)number : UINT64_MAX;
    return *end == '\0' && *value > 0;
}

static spw_status parse_value(flag f, const char *text, uint64_t *value, spw_error *err) {
    static const char *const encodings[] = {"adaptive", "varint", "dense"};
    const char *name = flags[f].name;
    const uint64_t most = flags[f].most, least = flags[f].kind == POSITIVE;
    switch (flags[f].kind) {
    case NATURAL:
    case POSITIVE:
        if (text_to_u64(text, value) && *value >= least && *value <= most)
            return SPW_OK;
        return FAIL(err, WRONG_USAGE,
                    "%s takes a whole number from %" PRIu64 " to %" PRIu64 ", not \"%s\"", name,
                    least, most, text);
    case SECONDS:
        if (parse_scaled(text, 1000, "", value) && *value <= most)
            return SPW_OK;
        return FAIL(err, WRONG_USAGE, "%s takes seconds from 0.001 to %" PRIu64 ", not \"%s\"",
                    name, most / 1000, text);
    case SIZE:
        if (parse_scaled(text, 1, "KMGT", value) && *value <= most)
            return SPW_OK;
        return FAIL(err, WRONG_USAGE, "%s takes bytes, as in 500M or 1.5T, not \"%s\"", name, text);
    case ADDRESS:
        if (address_parse(text, &(address){0}, err) == SPW_OK)
            return SPW_OK;
        error_prefix(err, "%s", name);
        return WRONG_USAGE;
    case ENCODING:
        for (*value = 0; *value < COUNT_OF(encodings); ++*value)
            if (strcmp(text, encodings[*value]) == 0)
                return SPW_OK;
        return FAIL(err, WRONG_USAGE, "%s takes adaptive, varint or dense, not \"%s\"", name, text);
    case LOG_FORMAT:
        if (strcmp(text, "text") == 0 || strcmp(text, "json") == 0)
            return SPW_OK;
        return FAIL(err, WRONG_USAGE, "%s takes text or json, not \"%s\"", name, text);
    default:
        return *text ? SPW_OK : FAIL(err, WRONG_USAGE, "%s is empty", name);
    }
}

/* The value is left out of the message: it could be a URL with a token. */
static spw_status refuse_flag(const command *c, const char *word, size_t length, spw_error *err) {
    suggestion meant = {.typed = word, .length = length};
    for (flag f = 0; f < FLAG_COUNT; f++)
        if (takes(c, f))
            suggestion_consider(&meant, flags[f].name);
    suggestion_consider(&meant, "--help");
    if (meant.name)
        return FAIL(err, WRONG_USAGE, "%s has no flag %.*s: did you mean %s?", c->name, (int)length,
                    word, meant.name);
    return FAIL(err, WRONG_USAGE, "%s has no flag %.*s: see sparrow %s --help", c->name,
                (int)length, word, c->name);
}

/* getopt_long() returns this plus the `flag` for a long flag, clear of any short flag's letter. */
#define LONG_FLAG 256

static void list_long_flags(const command *c, struct option *options) {
    for (flag f = 0; f < FLAG_COUNT; f++)
        if (takes(c, f) && f != FLAG_OUT)
            *options++ = (struct option){flags[f].name + strlen("--"), flags[f].kind != SWITCH,
                                         NULL, LONG_FLAG + (int)f};
    *options = (struct option){0};
}

/* Checks and stores the flag that getopt_long() found in `word`. */
static spw_status take_flag(const command *c, const char *word, int found, arguments *out,
                            spw_error *err) {
    const int code = found == '?' || found == ':' ? optopt : found;
    const flag f = code >= LONG_FLAG ? (flag)(code - LONG_FLAG) : FLAG_OUT;
    const size_t length = strcspn(word, "=");
    /* An abbreviation is refused, or a later release's flag could make a script ambiguous. */
    if (!takes(c, f) || length != strlen(flags[f].name) || !text_starts_with(word, flags[f].name))
        return refuse_flag(c, word, length, err);
    if (out->text[f])
        return FAIL(err, WRONG_USAGE, "%s is given twice", flags[f].name);
    if (found == '?' || found == ':')
        return FAIL(err, WRONG_USAGE, "%s %s", flags[f].name,
                    found == ':' ? "needs a value" : "takes no value");
    if (flags[f].kind == SWITCH) {
        out->text[f] = "";
        return SPW_OK;
    }
    out->text[f] = word[length] ? word + length + 1 : optarg;
    return parse_value(f, out->text[f], &out->number[f], err);
}

static spw_status check_companions(const command *c, const arguments *args, spw_error *err) {
    const char *hub = getenv("SPARROW_HUB");
    if ((c->optional & FLAG(HUB)) && !args->text[FLAG_HUB] && !args->text[FLAG_BUCKET] &&
        !args->text[FLAG_TRAIN_DIR] && !(hub && *hub))
        return FAIL(err, WRONG_USAGE, "%s needs --hub URL, --hub @FILE or $SPARROW_HUB%s", c->name,
                    c->optional & FLAG(TRAIN_DIR) ? ", or a trainer's --dir" : "");
    if (args->text[FLAG_TRAIN_DIR] && (args->text[FLAG_HUB] || args->text[FLAG_BUCKET]))
        return FAIL(err, WRONG_USAGE, "--dir reads checkpoints alone: give no --hub or --bucket");
    if (args->text[FLAG_BUCKET] && (args->text[FLAG_HUB] || args->text[FLAG_SEED]))
        return FAIL(err, WRONG_USAGE, "--bucket reads the bucket alone: give no --hub or --seed");
    if (args->text[FLAG_BUCKET_GRACE] && !args->text[FLAG_BUCKET])
        return FAIL(err, WRONG_USAGE, "--bucket-grace is for a hub with --bucket");
    if (args->text[FLAG_RELAY] && !args->text[FLAG_REGION])
        return FAIL(err, WRONG_USAGE, "--relay needs a --region to serve");
    if ((c->optional & FLAG(RELAY)) && args->text[FLAG_ADVERTISE] && !args->text[FLAG_RELAY])
        return FAIL(err, WRONG_USAGE, "--advertise is for a follower with --relay");
    return SPW_OK;
}

spw_status args_parse(const command *c, int argc, char **argv, arguments *out, spw_error *err) {
    struct option options[FLAG_COUNT + 1];
    list_long_flags(c, options);
    *out = (arguments){.operands = argv + 1};
    /* "-" makes getopt_long() return operands in order, as code 1. ":" silences its messages. */
    for (int at = 1, found; (found = getopt_long(argc, argv, "-:o:", options, NULL)) != -1;
         at = optind) {
        if (found == 1)
            out->operands[out->operand_count++] = optarg;
        else
            TRY(take_flag(c, argv[at], found, out, err));
    }
    while (optind < argc)
        out->operands[out->operand_count++] = argv[optind++];
    if (out->operand_count < c->least_operands || out->operand_count > c->most_operands)
        return FAIL(err, WRONG_USAGE, "usage: sparrow %s %s", c->name, c->synopsis);
    for (flag f = 0; f < FLAG_COUNT; f++)
        if ((c->required >> f & 1) && !out->text[f])
            return FAIL(err, WRONG_USAGE, "%s needs %s %s", c->name, flags[f].name,
                        flags[f].placeholder);
    return check_companions(c, out, err);
}

/* The layout matches argparse's, which the Python commands use. */
void args_print_help(const command *c) {
    printf("usage: sparrow %s %s%s[OPTIONS]\n\n%s.\n\noptions:\n", c->name, c->synopsis,
           *c->synopsis ? " " : "", c->summary);
    for (flag f = 0; f < FLAG_COUNT; f++)
        if (takes(c, f))
            printf("  %s %-*s %s\n", flags[f].name, 22 - (int)strlen(flags[f].name),
                   flags[f].placeholder, flags[f].help);
    printf("\nexample:\n  sparrow %s %s\n", c->name, c->example);
}
