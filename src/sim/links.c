/* Links and streams. docs/reference/planning.md gives the measurements behind the constants. */
#include "sim/wan.h"

#include <math.h>

#define HEADER_FACTOR 1.04
#define BUSY_SHARE 0.92
#define WINDOW_BYTES 3.5e6 /* what Linux's default buffers keep in flight */
#define SEGMENT_BYTES 1448.0
#define FIRST_WINDOW_BYTES (10 * SEGMENT_BYTES)

double link_goodput(double bandwidth) {
    return bandwidth * BUSY_SHARE / HEADER_FACTOR;
}

double link_stream_limit(const wan_region *region) {
    if (region->round_trip_ms == 0)
        return WAN_UNLIMITED;
    /* A window with a loss in it holds the buffer for a second round trip. */
    double spoiled = 1 - pow(1 - region->loss, WINDOW_BYTES / SEGMENT_BYTES);
    double window = WINDOW_BYTES / (1 + spoiled);
    /* The Mathis formula. It is only for CUBIC, as BBR does not treat loss as congestion. */
    if (region->cubic && region->loss > 0)
        window = fmin(window, SEGMENT_BYTES * sqrt(1.5 / region->loss));
    return fmin(WAN_UNLIMITED, 1000 * window / region->round_trip_ms);
}

double link_restart_ms(const wan_region *region, uint32_t streams) {
    if (!region->cubic || region->round_trip_ms == 0)
        return 0;
    double rate = fmin(link_goodput(region->bandwidth) / streams, link_stream_limit(region));
    double doublings = log2(rate * region->round_trip_ms / 1000 / FIRST_WINDOW_BYTES);
    /* The rounds of slow start together carry as much as one round trip at the full rate. */
    return fmax(0, doublings - 1) * region->round_trip_ms;
}

double link_fair_level(const double *demands, size_t count, double capacity) {
    /* Each round shares what the flows below the level leave unused among the other flows. */
    double level = 0;
    for (size_t above = SIZE_MAX;;) {
        size_t hungry = 0;
        double left = capacity;
        for (size_t i = 0; i < count; i++) {
            hungry += demands[i] > level;
            left -= demands[i] > level ? 0 : demands[i];
        }
        if (!hungry)
            return INFINITY;
        if (hungry >= above)
            return level;
        above = hungry;
        level = left / (double)hungry;
    }
}
