/* The hub's status, for a person to read. */
#pragma once

#include <jansson.h>
#include <stdio.h>

void status_write_text(const json_t *status, FILE *to);
