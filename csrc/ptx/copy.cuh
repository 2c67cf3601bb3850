// Copies to and from shared memory, and hints to the caches.
#pragma once

#include "ptx/barrier.cuh"

namespace fp8moe::ptx {

FP8MOE_DEVICE uint64_t l2_policy(bool read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

// TMA. Addresses and size are multiples of 16.
FP8MOE_DEVICE void copy_bulk(void* target, const void* source, uint32_t bytes, Mbarrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      :
      : "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}

FP8MOE_DEVICE void store_bulk(void* target, const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               :
               : "l"(target), "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

// Until at most kPending of this thread's bulk stores have yet to read their source.
template <int kPending>
FP8MOE_DEVICE void wait_for_store_sources() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

FP8MOE_DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

FP8MOE_DEVICE void prefetch_bulk(const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
}

// Keeps the compiler from taking an address apart, and adding the parts again at every use.
FP8MOE_DEVICE const uint8_t* opaque(const uint8_t* address) {
  asm("" : "+l"(address));
  return address;
}

// The same for a shared address, none of which lies in the first KB, and for ptxas too. Given a cache hint and a target
// with a term that the whole warp shares, it makes an illegal instruction of cp.async for Hopper.
FP8MOE_DEVICE uint32_t opaque(uint32_t address) {
  asm("max.u32 %0, %0, 16;" : "+r"(address));
  return address;
}

// Keeps the work on a value before this point.
FP8MOE_DEVICE void pin(int& value) { asm volatile("" : "+r"(value)); }

template <class T>
FP8MOE_DEVICE void pin(T*& address) {
  asm volatile("" : "+l"(address));
}

// A place in shared memory whose address stays in a register, where ptxas would work it out again at every use.
template <class T>
FP8MOE_DEVICE T* pinned(T* shared) {
  return static_cast<T*>(__cvta_shared_to_generic(opaque(shared_address(shared))));
}

FP8MOE_DEVICE void copy_vector(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(shared_address(target)), "l"(source)
               : "memory");
}

// From `first_row + row * stride`, in one instruction that cannot be hoisted out of a loop. ptxas would make three of a
// mad.wide. With `zeros`, nothing is read.
FP8MOE_DEVICE void gather_vector(uint32_t target, const void* first_row, uint32_t row, uint32_t stride, bool zeros) {
  asm volatile(
      "{ .reg .pred z; .reg .b32 low, high; .reg .b64 source; setp.ne.u32 z, %4, 0; mov.b64 {low, high}, %1;"
      "  mad.lo.cc.u32 low, %2, %3, low; madc.hi.u32 high, %2, %3, high; mov.b64 source, {low, high};"
      "  cp.async.cg.shared.global.L2::256B [%0], [source], 16, z; }"
      :
      : "r"(target), "l"(first_row), "r"(row), "r"(stride), "r"(uint32_t{zeros})
      : "memory");
}

FP8MOE_DEVICE void copy_float(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source) : "memory");
}

// With `zeros`, the source is not read and may be any address.
template <bool kReadOnce>
FP8MOE_DEVICE void copy_or_zero_if(bool condition, uint32_t target, const void* source, bool zeros) {
#define FP8MOE_COPY(hint, policy, ...)                                                                     \
  asm volatile(                                                                                            \
      "{ .reg .pred p, z; setp.ne.u32 p, %2, 0; setp.ne.u32 z, %3, 0;"                                     \
      "  @p cp.async.cg.shared.global" hint " [%0], [%1], 16, z" policy "; }"                              \
      :                                                                                                    \
      : "r"(target), "l"(source), "r"(uint32_t{condition}), "r"(uint32_t{zeros})__VA_OPT__(, ) __VA_ARGS__ \
      : "memory")
  if constexpr (kReadOnce) {
    FP8MOE_COPY(".L2::cache_hint", ", %4", "l"(l2_policy(true)));
  } else {
    FP8MOE_COPY("", "");
  }
#undef FP8MOE_COPY
}

FP8MOE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most kPending of this thread's committed groups are in flight.
template <int kPending>
FP8MOE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

FP8MOE_DEVICE void prefetch_line(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// Drops the 128-byte line that holds `address` from L2 without writing it back. Its contents are then undefined.
FP8MOE_DEVICE void discard_line(const void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(reinterpret_cast<uintptr_t>(address) / 128 * 128) : "memory");
}

FP8MOE_DEVICE void prefetch_to_l1(const void* source) { asm volatile("prefetch.global.L1 [%0];" ::"l"(source)); }

// stmatrix: lane 8m + r names where row r of the m-th 8x8 matrix of 16-bit values goes.
FP8MOE_DEVICE void store_matrices(uint32_t row, uint32_t m0, uint32_t m1, uint32_t m2, uint32_t m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row), "r"(m0), "r"(m1), "r"(m2), "r"(m3)
               : "memory");
}

FP8MOE_DEVICE void store_matrices_transposed(uint32_t row, uint32_t m0, uint32_t m1, uint32_t m2, uint32_t m3) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row), "r"(m0), "r"(m1), "r"(m2), "r"(m3)
               : "memory");
}

FP8MOE_DEVICE void store_matrices_transposed(void* row, uint32_t m0, uint32_t m1) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               :
               : "r"(shared_address(row)), "r"(m0), "r"(m1)
               : "memory");
}

}  // namespace fp8moe::ptx
