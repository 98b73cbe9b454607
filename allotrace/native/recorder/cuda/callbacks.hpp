// What happens as a CUDA call begins and as it returns.
#pragma once

#include "call.hpp"

namespace allotrace {

void on_enter(Thread& thread, Api& api, const CUpti_CallbackData& data);
void on_exit(Thread& thread, Api& api, const CUpti_CallbackData& data);

}  // namespace allotrace
