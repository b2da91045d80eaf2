#pragma once

// The families of benchmarks. A new one is a file with such a function, and a call in suite.cpp.

#include "bench/target.hpp"

namespace millrace::bench {

// For each model of device.

void add_ceilings(Target& target);
void add_kernels(Target& target);
void add_products(Target& target);
void add_launches(Target& target);
void add_own_products(Target& target, const Settings& settings);
void add_own_norms(Target& target, const Settings& settings);

// Once. The target is the first of the devices, which are distinct.

void add_copies(Target& target, const Devices& devices);
void add_hand_overs(Target& target, const Devices& devices);
void add_steps(Target& target, const Devices& devices);
void add_planning(Registry& registry);

}  // namespace millrace::bench
