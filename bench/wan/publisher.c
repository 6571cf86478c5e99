/* Publishes each checkpoint that an order names, as "STEP PATH". It reports the hub's newest
 * version at the start and after each order. */
#include "checkpoint/digest.h"
#include "driver.h"

#include <stdlib.h>

/* A hub that restarts or loses the connection gives up an upload, which can then be repeated. */
#define MAX_ATTEMPTS 20

static spw_status await_newest(spw_publisher *p, double began, spw_error *err) {
    spw_version v = {.size = sizeof v};
    TRY(spw_publisher_wait(p, PATIENCE_MS, &v, err));
    printf("{\"version\":%" PRId64 ",\"step\":%" PRIu64 ",\"digest\":\"%s\",\"bytes\":%" PRIu64
           ",\"began\":%.6f,\"at\":%.6f}\n",
           v.number, v.step, digest_hex(&v.digest).text, v.delta_bytes, began, driver_clock());
    return SPW_OK;
}

static spw_status publish(spw_publisher *p, const char *order, spw_error *err) {
    char *rest;
    spw_publish_options options = {.size = sizeof options, .step = strtoull(order, &rest, 10)};
    double began = driver_clock();
    TRY(spw_publisher_wait(p, PATIENCE_MS, NULL, err));
    TRY(spw_publisher_checkpoint(p, rest + strspn(rest, " "), &options, err));
    return await_newest(p, began, err);
}

int main(int argc, char **argv) {
    driver_settings settings = driver_parse(argc, argv);
    spw_publisher *p;
    spw_error err;
    driver_check(spw_publisher_open(&settings.options, &p, &err), &err);
    driver_check(await_newest(p, driver_clock(), &err), &err);
    for (const char *order; (order = driver_next_order());) {
        spw_status status;
        for (int tried = 1; (status = publish(p, order, &err)) == SPW_REFUSED; tried++) {
            if (tried == MAX_ATTEMPTS)
                break;
            fprintf(stderr, "trying again: %s\n", err.message);
        }
        driver_check(status, &err);
    }
    spw_publisher_close(p);
    return 0;
}
