#include "driver.h"

#include "base/text.h"

#include <err.h>
#include <limits.h>
#include <time.h>

static void log_to_stderr(void *user, const char *line) {
    (void)user;
    fprintf(stderr, "%s\n", line);
}

static bool take(const char *argument, const char *prefix, const char **value) {
    if (!text_starts_with(argument, prefix))
        return false;
    *value = argument + strlen(prefix);
    return true;
}

driver_settings driver_parse(int argc, char **argv) {
    spw_client_options o = {.size = sizeof o, .log = log_to_stderr, .timeout_ms = PATIENCE_MS};
    const char *mirror = NULL;
    for (char **next = argv + 1; next < argv + argc; next++)
        if (!take(*next, "hub=", &o.hub) && !take(*next, "name=", &o.name) &&
            !take(*next, "scratch=", &o.scratch) && !take(*next, "seed=", &o.seed) &&
            !take(*next, "region=", &o.region) && !take(*next, "relay=", &o.relay) &&
            !take(*next, "keep=", &o.keep) && !take(*next, "mirror=", &mirror))
            errx(2, "unknown setting: %s", *next);
    setvbuf(stdout, NULL, _IOLBF, 0);
    return (driver_settings){o, mirror && strcmp(mirror, "yes") == 0};
}

void driver_check(spw_status status, const spw_error *err) {
    if (status != SPW_OK)
        errx(1, "%s", err->message);
}

const char *driver_next_order(void) {
    static char line[PATH_MAX];
    if (!fgets(line, sizeof line, stdin))
        return NULL;
    line[strcspn(line, "\n")] = '\0';
    return line;
}

double driver_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

hash_text driver_hash(slice data) {
    sha256 hash = sha256_of(data);
    hash_text out;
    hex_encode(hash.bytes, sizeof hash, out.text);
    return out;
}
