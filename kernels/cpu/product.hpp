#pragma once

#include "kernels/cpu/blas.hpp"

namespace millrace::cpu {

/// result = left * right, or += if asked, on the calling thread. Sizes and strides must fit an int.
void multiply(const Product& product);

/// One of its two methods. It needs a multiple of 16 columns.
void multiply_in_registers(const Product& product);

}  // namespace millrace::cpu
