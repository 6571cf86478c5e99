/* Expat's archive calls this for its hash tables' salt. glibc's own is from 2.36, and would keep
 * the wheel off Ubuntu 22.04. */
#include <stdlib.h>
#include <sys/random.h>

void arc4random_buf(void *out, size_t size) {
    if (getrandom(out, size, 0) != (ssize_t)size)
        abort();
}
