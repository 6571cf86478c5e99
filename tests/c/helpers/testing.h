/* cmocka, and what every test needs beside it. */
#pragma once

#include "base/error.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

/* For calls under the two checks below. */
extern _Thread_local spw_error test_error;

#define assert_ok(call) check_status(call, SPW_OK, "", __FILE__, __LINE__)
/* The message must contain `words`. */
#define assert_fails(call, status, words) check_status(call, status, words, __FILE__, __LINE__)

void check_status(spw_status got, spw_status wanted, const char *words, const char *source,
                  int line);
