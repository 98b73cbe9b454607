// The room that a run had: its pools' limits, and the device's free memory. A library is asked for its limit when that
// matters, which is when its pool has taken a slab or has failed, so it makes no difference how the limit was set.
#pragma once

#include <string>

#include "recorder/thread.hpp"

namespace allotrace::limits {

// After a call of CUDA's has succeeded.
void after_call(Thread& thread, const Event& event);

// After a pool's allocation has been written, whether it failed or not.
void after_request(Thread& thread, const Event& event);

// One of RMM's types, by its mangled name, which holds the namespace of the release.
void learn_rmm_type(const std::string& name);

// Lives while a request passes through one of RMM's resources, which may be a pool or a limiting adaptor.
class RmmResource {
 public:
  RmmResource(const char* kind, const void* resource, bool is_upstream);
  RmmResource(const RmmResource&) = delete;
  ~RmmResource();
};

struct Pending {
  int rmm_depth = 0;
  PoolLimitsRecord rmm;  // of the resources that this request has passed through
  const void* rmm_pool = nullptr;
};

// Lives while one of RMM's pools asks another for a slab. That request has the lender's limits, and not the borrower's.
class SlabRequest {
 public:
  SlabRequest();
  SlabRequest(const SlabRequest&) = delete;
  ~SlabRequest();

 private:
  const Pending borrowers_;
};

}  // namespace allotrace::limits
