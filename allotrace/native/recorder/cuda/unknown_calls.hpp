// Driver calls that may allocate, write or order work, and that no decoder reads.
#pragma once

#include "call.hpp"

namespace allotrace {

// The decoder for a driver call that has none of its own; null if the call is known to do none of those things.
const Decoder* decoder_for_unknown(const std::string& name, CUpti_CallbackId id);

}  // namespace allotrace
