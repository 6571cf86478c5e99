#include "scale.h"

#include <err.h>
#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <stdlib.h>
#include <time.h>

static json_t *settings;

/* Before main(), since the hub's is the product's own. */
__attribute__((constructor)) static void load_settings(void) {
    const char *text = getenv("EMULATION");
    settings = text ? json_loads(text, 0, NULL) : NULL;
    if (!settings)
        errx(2, "$EMULATION must hold the settings, as JSON");
}

double setting(const char *name) {
    const json_t *value = json_object_get(settings, name);
    if (!json_is_number(value))
        errx(2, "$EMULATION has no number \"%s\"", name);
    return json_number_value(value);
}

const char *setting_text(const char *name) {
    const char *value = json_string_value(json_object_get(settings, name));
    if (!value)
        errx(2, "$EMULATION has no text \"%s\"", name);
    return value;
}

double scaled_now(void) {
    return driver_clock() * setting("speedup");
}

void scaled_wait_until(double at) {
    double whole, fraction = modf(at / setting("speedup"), &whole);
    struct timespec until = {(time_t)whole, (long)(fraction * 1e9)};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {
    }
}
