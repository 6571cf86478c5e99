#include "cli/suggest.h"

#include "base/bytes.h"

#include <ctype.h>

#define LONGEST_WORD 32

/* The edit distance: letters to insert, delete, replace or swap with a neighbour. */
static size_t edits_between(const char *typed, size_t length, const char *name) {
    size_t edits[LONGEST_WORD + 1][LONGEST_WORD + 1], name_length = strlen(name);
    if (length > LONGEST_WORD || name_length > LONGEST_WORD)
        return SIZE_MAX;
    for (size_t i = 0; i <= length; i++) {
        for (size_t j = 0; j <= name_length; j++) {
            size_t least = i + j;
            if (i && j) {
                bool differs = tolower((unsigned char)typed[i - 1]) != name[j - 1];
                least = min_u64(edits[i - 1][j - 1] + differs,
                                1 + min_u64(edits[i - 1][j], edits[i][j - 1]));
            }
            if (i > 1 && j > 1 && typed[i - 1] == name[j - 2] && typed[i - 2] == name[j - 1])
                least = min_u64(least, edits[i - 2][j - 2] + 1);
            edits[i][j] = least;
        }
    }
    return edits[length][name_length];
}

void suggestion_consider(suggestion *s, const char *name) {
    size_t dashes = min_u64(strspn(s->typed, "-"), s->length), length = s->length - dashes;
    const char *typed = s->typed + dashes, *bare = name + strspn(name, "-");
    size_t distance = edits_between(typed, length, bare);
    bool is_close = distance <= max_u64(length, strlen(bare)) / 3;
    bool starts_alike = length > 1 && strncmp(typed, bare, min_u64(length, strlen(bare))) == 0;
    if ((is_close || starts_alike) && (!s->name || distance < s->distance)) {
        s->name = name;
        s->distance = distance;
    }
}
