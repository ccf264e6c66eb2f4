#pragma once

// The library's C ABI. Every other symbol is hidden.
#define FUSION_PASS_EXPORT extern "C" __attribute__((visibility("default")))
