/* What the emulation's programs share: their settings, and a clock that runs fast. */
#pragma once

#include "driver.h"

/* Members of the JSON object in $EMULATION. One that is missing ends the program. */
double setting(const char *name);
const char *setting_text(const char *name);

/* Seconds of the full-size run, of which "speedup" pass in each real one. */
double scaled_now(void);
void scaled_wait_until(double at);
