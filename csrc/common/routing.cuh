// From the router's ids to the experts that this GPU holds.
#pragma once

#include "common/convert.cuh"

namespace fp8moe {

// -1 for an id that has no expert here.
template <From kFrom = From::kAnyCache, class Id>
FP8MOE_DEVICE int local_expert(const Routing& routing, Id id) {
  if (id < 0 || id >= routing.id_limit) return -1;
  if (!routing.expert_map.data) return id;
  const int64_t expert = load_integer<kFrom>(routing.expert_map, id);
  return expert >= 0 && expert < routing.experts ? expert : -1;
}

FP8MOE_DEVICE int expert_of_pair(const Routing& routing, uint32_t pair) {
  return local_expert<From::kL2>(routing, load_integer<From::kL2>(routing.ids, pair));
}

// An expert that a call will read, or -1, known before the plan is. `counts`, if set, stands in for the ids.
FP8MOE_DEVICE int some_expert_in_use(const Routing& routing, const int* counts, uint32_t index) {
  if (!counts) return expert_of_pair(routing, index % routing.pairs);
  const int expert = index % routing.experts;
  return counts[expert] > 0 ? expert : -1;
}

}  // namespace fp8moe
