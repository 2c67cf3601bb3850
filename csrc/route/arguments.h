// What the routing kernel takes.
#pragma once

#include "common/params.h"

namespace fp8moe::route {

// A float for each expert. `stride` counts values.
struct ExpertValues {
  const void* data;
  int64_t stride;
  Scalar type;
};

struct Groups {
  int count;
  int size;
  int kept;
  GroupScore score;
};

struct RouteParams {
  ExpertValues logits;  // of the first token
  int64_t token_stride;
  ExpertValues bias;  // data is null when there is none
  float* weights;
  int* ids;
  int tokens;
  int experts;
  int top_k;  // no more than the kept groups hold
  Groups groups;
  Scoring scoring;
  bool renormalizes;
  float scale;
};

void launch_route(const RouteParams& params, int device, Stream stream);

}  // namespace fp8moe::route
