#include "testing.h"

#include <string.h>

_Thread_local spw_error test_error;

void check_status(spw_status got, spw_status wanted, const char *words, const char *source,
                  int line) {
    if (got == wanted && (got == SPW_OK || strstr(test_error.message, words)))
        return;
    print_error("wanted status %d \"%s\", got %d \"%s\"\n", wanted, words, got,
                got == SPW_OK ? "" : test_error.message);
    _fail(source, line);
}
