// tools/cuda_calls.py has the reason for each call that is neither decoded nor listed here.
#include "unknown_calls.hpp"

#include <algorithm>

namespace allotrace {
namespace {

// The last callback of CUPTI 13.5. Ids are only ever appended.
constexpr CUpti_CallbackId kLastReviewed = 876;

// What these do is not in their parameters.
constexpr std::string_view kUnreadable[] = {"cuLaunch",
                                            "cuLaunchGrid",
                                            "cuLaunchGridAsync",
                                            "cuLaunchCooperativeKernelMultiDevice",
                                            "cuStreamBeginCaptureToCig",
                                            "cuStreamEndCaptureToCig",
                                            "cuLogicalEndpointBindAddr",
                                            "cuLogicalEndpointBindMem",
                                            "cuGraphicsMapResources",
                                            "cuGraphicsUnmapResources"};

void record_unknown(Call& call, const void*) {
  call.add(Op::Call, flag::Truncated);
  if (call.api().announced_in.exchange(Recorder::get().epoch()) == Recorder::get().epoch()) return;
  Recorder::get().notice("allotrace does not know what " + call.api().text +
                         " does. Findings about what it may have ordered or written are only notes.");
}

}  // namespace

const Decoder* decoder_for_unknown(const std::string& name, CUpti_CallbackId id) {
  static const Decoder* const unknown = new Decoder{record_unknown, {}};
  // Ids that are kept for later have a name such as cuda876.
  const bool is_new = id > kLastReviewed && name.rfind("cuda", 0) != 0 && name.find("Get") == name.npos;
  return is_new || std::count(std::begin(kUnreadable), std::end(kUnreadable), name) ? unknown : nullptr;
}

}  // namespace allotrace
