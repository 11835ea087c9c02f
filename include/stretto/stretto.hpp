// All of Stretto's C++ interface.
#pragma once

#include "stretto/linear.hpp"
#include "stretto/run.hpp"
