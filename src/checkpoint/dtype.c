#include "checkpoint/dtype.h"

#include "base/bytes.h"

static const dtype dtypes[] = {
    {"BF16", 16, 2, 7, 8},       {"F16", 16, 2, 10, 5},       {"F32", 32, 4, 23, 8},
    {"F8_E4M3", 8, 1, 3, 4},     {"F8_E4M3FNUZ", 8, 1, 3, 4}, {"F8_E5M2", 8, 1, 2, 5},
    {"F8_E5M2FNUZ", 8, 1, 2, 5}, {"F8_E8M0", 8, 1, 0, 8},     {"F4", 4, 1, 0, 0},
    {"F6_E2M3", 6, 1, 0, 0},     {"F6_E3M2", 6, 1, 0, 0},     {"BOOL", 8, 1, 0, 0},
    {"U8", 8, 1, 0, 0},          {"I8", 8, 1, 0, 0},          {"U16", 16, 2, 0, 0},
    {"I16", 16, 2, 0, 0},        {"U32", 32, 4, 0, 0},        {"I32", 32, 4, 0, 0},
    {"U64", 64, 8, 0, 0},        {"I64", 64, 8, 0, 0},        {"F64", 64, 8, 0, 0},
    {"C64", 64, 8, 0, 0},
};

const dtype *dtype_named(const char *name) {
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        if (strcmp(dtypes[i].name, name) == 0)
            return &dtypes[i];
    return NULL;
}
