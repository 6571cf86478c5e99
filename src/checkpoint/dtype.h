/* The element types of safetensors. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *name;
    uint8_t bits;
    /* Bytes in the unit that the codec compares. Types under 8 bits are handled as bytes. */
    uint8_t width;
    /* The position of a float's exponent. Zero bits if the codec does not use the exponent. */
    uint8_t exponent_shift, exponent_bits;
} dtype;

/* Whether quantized weights can be stored in it, other than as floats with an exponent. */
static inline bool dtype_is_code(const dtype *type) {
    return type->exponent_bits == 0 && type->width <= 4;
}

/* NULL if there is no such type. Types are compared by address. */
const dtype *dtype_named(const char *name);
