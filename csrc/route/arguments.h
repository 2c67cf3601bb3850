// What the routing kernels take.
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

// In the tokens' type or in float32, as whole vectors.
struct RouterRows {
  const void* data;
  int64_t stride;
  Scalar type;
  int rows;
};

struct LogitsParams {
  HalfRows x;
  int tokens;
  RouterRows router;
  RouterRows gate;  // of the shared expert: one row, or none
  Array bias;       // of the router's logits; data is null when there is none
  // [kLogitParts, tokens, the router's rows and the gate's]. Each part sums some of K, so that more SMs load weights.
  float* logits;
};

struct GateLogits {
  const float* data;  // null without a gate
  int parts;
  int64_t part_stride;
  int64_t token_stride;
};

// The routing for a layer whose last experts are slices of its shared expert: a token's routed slots, and one for each
// of those.
struct Slots {
  int* ids;
  float* weights;
  int count;  // of a token; 0 when there are none to write
  int routed_experts;
  GateLogits gate;
};

struct AppendParams {
  Array ids;
  Array weights;
  int tokens;
  int top_k;
  float scale;  // of the routed weights
  Slots slots;
};

struct RouteParams {
  ExpertValues logits;  // of the first token
  int64_t token_stride;
  int64_t part_stride;  // if not 0, the logits are sums of kLogitParts float32 parts
  ExpertValues bias;    // data is null when there is none
  float* weights;
  int* ids;
  int tokens;
  int experts;
  int top_k;  // no more than the kept groups hold
  Groups groups;
  Scoring scoring;
  bool renormalizes;
  float scale;
  Slots slots;
};

void launch_logits(const LogitsParams& params, int device, Stream stream);
void launch_append(const AppendParams& params, int device, Stream stream);
void launch_route(const RouteParams& params, int device, Stream stream);

}  // namespace fp8moe::route
