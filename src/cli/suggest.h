/* Guesses which command or flag a mistyped word was meant to be. */
#pragma once

#include <stddef.h>

/* Set `typed` and `length`, pass in each candidate, then read `name`: NULL if none is close. */
typedef struct {
    const char *typed;
    size_t length;
    const char *name;
    size_t distance;
} suggestion;

void suggestion_consider(suggestion *s, const char *name);
