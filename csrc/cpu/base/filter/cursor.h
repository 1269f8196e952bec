// Steps through runs of vectors.
#pragma once

#include "view.h"

namespace pdconv::cpu {

// Every `nth` vector of a run from `first` on or, `downward`, that vector of every `nth` run.
struct Place {
  Index line;
  Index first = 0;
  Index nth = 1;
  bool downward = false;
};

// The next vector is `step` on, and the next run starts `row` after this one.
template <class T>
struct Cursor {
  T* data = nullptr;
  Index step = 0;
  Index row = 0;

  Cursor at(const Place& place) const {
    const Index along = place.downward ? row : step;
    const Index across = place.downward ? step : row;
    return {data + place.line * across + place.first * along, along * place.nth, across};
  }
};

}  // namespace pdconv::cpu
