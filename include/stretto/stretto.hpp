// All of Stretto's C++ interface.
#pragma once

#include "stretto/attention.hpp"
#include "stretto/layer.hpp"
#include "stretto/linear.hpp"
#include "stretto/loss.hpp"
#include "stretto/moe.hpp"
#include "stretto/muon.hpp"
#include "stretto/padding.hpp"
#include "stretto/paged_attention.hpp"
#include "stretto/quantize.hpp"
#include "stretto/recurrent.hpp"
#include "stretto/run.hpp"
#include "stretto/sampling.hpp"
#include "stretto/serve.hpp"
