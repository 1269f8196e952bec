// The matrix product that every dense CPU kernel is built on. Operands should sit in cache.
#pragma once

#include "cpu/base/narrow.h"

namespace pdconv::cpu {

// Where one term of a sum of products starts in A and in B.
struct Term {
  Index a = 0;
  Index b = 0;
};

// C = relu?(bias + sum over terms of A[term.a:] B[term.b:]) + addend, with A rows x depth and B
// depth x columns. Terms are how a convolution's taps, or a tile's rows, join one product.
// Narrow operands count their depth and strides in words. Quads take the scales that follow
// B and A themselves, whatever the terms.
template <class R, class Operand = R>
struct Product {
  Index rows = 0;
  Index columns = 0;
  Index depth = 0;
  const Operand* a = nullptr;
  Index a_row = 0;  // any strides, so A may be transposed
  Index a_depth = 1;
  const Operand* b = nullptr;  // its rows and `bias` are read up to a whole vector
  Index b_depth = 0;
  R* c = nullptr;
  Index c_row = 0;
  const R* bias = nullptr;
  bool relu = false;
  const R* addend = nullptr;  // may be C itself
  Index addend_row = 0;
  const R* gate = nullptr;  // a ReLU's output: C becomes zero where this is
  Index gate_row = 0;
  // Only narrow operands take these: a scale that all of A's rows share, and a C and an addend in
  // bf16 in place of the others.
  const R* a_scale = nullptr;
  BFloat16* rounded_c = nullptr;
  const BFloat16* rounded_addend = nullptr;
  const Term* terms = &kOneTerm;
  Index term_count = 1;
  // Repeats it all, this far on in A, in B, and in C with its bias, addend and gate.
  Index groups = 1;
  Index a_group = 0;
  Index b_group = 0;
  Index c_group = 0;

  void add_to_c() {
    addend = c;
    addend_row = c_row;
  }

  Product group(Index g) const {
    Product p = *this;
    const auto moved = [&](auto* beside_c) { return beside_c ? beside_c + g * c_group : nullptr; };
    p.groups = 1;
    p.a += g * a_group;
    p.b += g * b_group;
    p.c = moved(c);
    p.bias = moved(bias);
    p.addend = moved(addend);
    p.gate = moved(gate);
    p.rounded_c = moved(rounded_c);
    p.rounded_addend = moved(rounded_addend);
    return p;
  }

  static constexpr Term kOneTerm = {};
};

template <class R, class Operand>
void multiply(const Product<R, Operand>& product);

}  // namespace pdconv::cpu
