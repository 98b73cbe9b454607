// CUPTI takes one subscriber in a process. This is that subscriber, and it serves the recorder and one guest.
#pragma once

#include <cupti_callbacks.h>

namespace allotrace::subscription {

enum Client : uint8_t { kRecorder = 1, kGuest = 2 };

constexpr CUpti_CallbackId kMaxCallbacks = 2048;

// False if the library is no CUPTI.
bool use_library(void* library);
// Whether this cuptiSubscribe is that library's.
bool uses(decltype(&cuptiSubscribe) subscribe);

// CUPTI is subscribed to for as long as either client has joined.
CUptiResult join(Client client, CUpti_CallbackFunc callback, void* argument);
void leave(Client client);
bool has(Client client);
CUpti_SubscriberHandle handle();

// A client gets only the callbacks that it has enabled, and cannot disable the other's.
CUptiResult enable(Client client, bool is_wanted, CUpti_CallbackDomain domain, CUpti_CallbackId id);

}  // namespace allotrace::subscription
