// The orders that the solver derives for the attention kernels. `make schedules` writes this file.
//
// Cycles are those of the solver's model, for one iteration of all groups. They were not measured.
#pragma once

#include "cuda/attention/schedules.hpp"

namespace stretto::cuda::attention::tables {

// clang-format off
constexpr SolvedTables kSolved[] = {
    // forward:64:none, proposal 16, takes 1536 cycles, and 1504 cycles were proved impossible.
    {{false, 64, 64, 192, 128, ScoreCost::None},
     {{"open_keys take_turn scores output@1 pass_turn store_statistics@1 wait(scores) maxima "
       "low_exponentials wait(output) high_exponentials rescale round store_output@1"}}},
    // forward:64:light, proposal 2, takes 3072 cycles, and 3040 cycles were proved impossible.
    {{false, 64, 64, 192, 128, ScoreCost::Light},
     {{"take_turn output@1 open_keys scores pass_turn wait(output) store_statistics@1 wait(scores) maxima "
       "rescale low_exponentials high_exponentials round store_output@1"}}},
    // forward:64:heavy, proposal 7, takes 4128 cycles, and 4096 cycles were proved impossible.
    {{false, 64, 64, 192, 128, ScoreCost::Heavy},
     {{"open_keys take_turn output@1 wait(output) scores pass_turn store_statistics@1 wait(scores) maxima "
       "low_exponentials high_exponentials round rescale store_output@1"}}},
    // forward:128:none, proposal 16, takes 2048 cycles, and 2016 cycles were proved impossible.
    {{false, 128, 128, 128, 128, ScoreCost::None},
     {{"open_keys take_turn scores output@1 pass_turn store_statistics@1 wait(scores) maxima "
       "low_exponentials high_exponentials wait(output) rescale round store_output@1"}}},
    // forward:128:light, proposal 2, takes 2176 cycles, and 2144 cycles were proved impossible.
    {{false, 128, 128, 128, 128, ScoreCost::Light},
     {{"open_keys take_turn scores output@1 pass_turn store_statistics@1 wait(scores) maxima wait(output) "
       "low_exponentials high_exponentials round rescale store_output@1"}}},
    // forward:128:heavy, proposal 0, takes 3456 cycles, and 3424 cycles were proved impossible.
    {{false, 128, 128, 128, 128, ScoreCost::Heavy},
     {{"open_keys take_turn scores rescale@1 output@1 pass_turn store_statistics@1 wait(scores) maxima "
       "wait(output) low_exponentials high_exponentials round store_output@1"}}},
    // forward:192/128:none, proposal 16, takes 2560 cycles, and 2528 cycles were proved impossible.
    {{false, 192, 128, 128, 128, ScoreCost::None},
     {{"open_keys take_turn scores output@1 pass_turn store_statistics@1 wait(scores) maxima "
       "low_exponentials wait(output) high_exponentials rescale round store_output@1"}}},
    // forward:192/128:light, proposal 2, takes 2560 cycles, and 2528 cycles were proved impossible.
    {{false, 192, 128, 128, 128, ScoreCost::Light},
     {{"open_keys take_turn scores output@1 pass_turn store_statistics@1 wait(scores) maxima wait(output) "
       "low_exponentials high_exponentials round rescale store_output@1"}}},
    // forward:192/128:heavy, proposal 0, takes 3456 cycles, and 3424 cycles were proved impossible.
    {{false, 192, 128, 128, 128, ScoreCost::Heavy},
     {{"open_keys take_turn scores rescale@1 output@1 pass_turn store_statistics@1 wait(scores) maxima "
       "wait(output) low_exponentials high_exponentials round store_output@1"}}},
    // forward:192:none, proposal 42, takes 2304 cycles, and 2272 cycles were proved impossible.
    {{false, 192, 192, 128, 96, ScoreCost::None},
     {{"open_keys take_turn scores output@1 pass_turn store_statistics@1 wait(scores) maxima "
       "low_exponentials high_exponentials wait(output) round rescale store_output@1"}}},
    // forward:192:light, proposal 0, takes 2304 cycles, and 2272 cycles were proved impossible.
    {{false, 192, 192, 128, 96, ScoreCost::Light},
     {{"open_keys take_turn scores output@1 pass_turn store_statistics@1 wait(scores) maxima wait(output) "
       "rescale low_exponentials high_exponentials round store_output@1"}}},
    // forward:192:heavy, proposal 0, takes 2688 cycles, and 2656 cycles were proved impossible.
    {{false, 192, 192, 128, 96, ScoreCost::Heavy},
     {{"open_keys take_turn scores rescale@1 output@1 pass_turn store_statistics@1 wait(scores) maxima "
       "wait(output) low_exponentials high_exponentials round store_output@1"}}},
    // forward:256:none, proposal 22, takes 2048 cycles, and 2016 cycles were proved impossible.
    {{false, 256, 256, 128, 64, ScoreCost::None},
     {{"open_keys take_turn scores output@1 pass_turn store_statistics@1 wait(scores) maxima "
       "low_exponentials high_exponentials wait(output) round rescale store_output@1"}}},
    // forward:256:light, proposal 0, takes 2048 cycles, and 2016 cycles were proved impossible.
    {{false, 256, 256, 128, 64, ScoreCost::Light},
     {{"open_keys take_turn scores output@1 pass_turn store_statistics@1 wait(scores) maxima wait(output) "
       "rescale low_exponentials high_exponentials round store_output@1"}}},
    // forward:256:heavy, proposal 2, takes 2048 cycles, and 2016 cycles were proved impossible.
    {{false, 256, 256, 128, 64, ScoreCost::Heavy},
     {{"open_keys take_turn scores rescale@1 output@1 pass_turn store_statistics@1 wait(scores) maxima "
       "wait(output) low_exponentials high_exponentials round store_output@1"}}},
    // backward:64:none, proposal 19, takes 2560 cycles, and 2528 cycles were proved impossible.
    {{true, 64, 64, 128, 128, ScoreCost::None},
     {{"take_turn grad_value@1 grad_key@1 open_grad_scores@2 piece@2 publish_grad_scores@1 open_query "
       "wait(grad_value) wait(grad_key) scores load_statistics open_sum@2 open_grad_out wait(piece) "
       "write_piece@2 grad_probabilities pass_turn wait(scores) probabilities wait(grad_probabilities) "
       "grad_scores",
       "open_query scores open_grad_out grad_probabilities load_statistics wait(scores) probabilities "
       "wait(grad_probabilities) grad_scores",
       "open_grad_scores@2 piece@2 wait(piece) release_grad_scores@2 open_sum@2 write_piece@2 "
       "publish_grad_scores@1 grad_value@1 open_grad_scores@1 piece@1 grad_key@1 wait(grad_value) "
       "wait(piece) release_keys@1 release_grad_out@1 release_grad_scores@1 open_sum@1 write_piece@1 "
       "wait(grad_key) release_query@1"}}},
    // backward:64:light, proposal 2, takes 2560 cycles, and 2528 cycles were proved impossible.
    {{true, 64, 64, 128, 128, ScoreCost::Light},
     {{"take_turn grad_value@1 piece@2 open_grad_out grad_key@1 publish_grad_scores@1 open_query "
       "load_statistics wait(grad_value) scores wait(piece) write_piece@2 wait(grad_key) "
       "grad_probabilities pass_turn wait(scores) probabilities wait(grad_probabilities) open_sum@1 "
       "grad_scores open_grad_scores@1",
       "open_query scores open_grad_out grad_probabilities load_statistics wait(scores) probabilities "
       "wait(grad_probabilities) grad_scores",
       "piece@2 wait(piece) release_grad_scores@2 write_piece@2 publish_grad_scores@1 grad_value@1 "
       "open_grad_scores@1 piece@1 grad_key@1 wait(grad_value) wait(piece) release_keys@1 "
       "release_grad_out@1 release_grad_scores@1 open_sum@1 write_piece@1 wait(grad_key) release_query@1"}}},
    // backward:64:heavy, proposal 12, takes 2688 cycles, and 2656 cycles were proved impossible.
    {{true, 64, 64, 128, 128, ScoreCost::Heavy},
     {{"take_turn grad_value@1 publish_grad_scores@1 open_grad_scores@2 open_query piece@2 open_grad_out "
       "load_statistics grad_key@1 open_sum@2 wait(grad_value) scores wait(piece) write_piece@2 "
       "wait(grad_key) grad_probabilities pass_turn wait(scores) probabilities wait(grad_probabilities) "
       "grad_scores",
       "open_query scores open_grad_out grad_probabilities load_statistics wait(scores) probabilities "
       "wait(grad_probabilities) grad_scores",
       "open_grad_scores@2 piece@2 wait(piece) release_grad_scores@2 open_sum@2 write_piece@2 "
       "publish_grad_scores@1 grad_value@1 open_grad_scores@1 piece@1 grad_key@1 wait(grad_value) "
       "wait(piece) release_keys@1 release_grad_out@1 release_grad_scores@1 open_sum@1 write_piece@1 "
       "wait(grad_key) release_query@1"}}},
    // backward:128:none, proposal 39, takes 2560 cycles, and 2528 cycles were proved impossible.
    {{true, 128, 128, 64, 128, ScoreCost::None},
     {{"take_turn piece@2 grad_key@1 grad_value@1 open_sum@2 wait(piece) write_piece@2 open_query "
       "wait(grad_key) wait(grad_value) scores load_statistics open_grad_out grad_probabilities pass_turn "
       "wait(scores) probabilities open_grad_scores@1 wait(grad_probabilities) grad_scores "
       "publish_grad_scores",
       "open_query scores open_grad_out grad_probabilities load_statistics wait(scores) probabilities "
       "wait(grad_probabilities) grad_scores publish_grad_scores",
       "piece@2 wait(piece) release_grad_scores@2 open_sum@2 write_piece@2 grad_value@1 open_grad_scores@1 "
       "piece@1 grad_key@1 wait(grad_value) wait(piece) release_keys@1 release_grad_out@1 "
       "release_grad_scores@1 open_sum@1 write_piece@1 wait(grad_key) release_query@1"}}},
    // backward:128:light, proposal 17, takes 2560 cycles, and 2528 cycles were proved impossible.
    {{true, 128, 128, 64, 128, ScoreCost::Light},
     {{"take_turn piece@2 grad_key@1 grad_value@1 wait(piece) publish_grad_scores@1 open_sum@2 "
       "write_piece@2 open_query load_statistics wait(grad_key) wait(grad_value) scores open_grad_out "
       "grad_probabilities pass_turn wait(scores) probabilities wait(grad_probabilities) grad_scores "
       "open_grad_scores@1",
       "open_query scores open_grad_out grad_probabilities load_statistics wait(scores) probabilities "
       "wait(grad_probabilities) grad_scores",
       "piece@2 wait(piece) release_grad_scores@2 open_sum@2 write_piece@2 publish_grad_scores@1 "
       "grad_value@1 open_grad_scores@1 piece@1 grad_key@1 wait(grad_value) wait(piece) release_keys@1 "
       "release_grad_out@1 release_grad_scores@1 open_sum@1 write_piece@1 wait(grad_key) release_query@1"}}},
    // backward:128:heavy, proposal 23, takes 2560 cycles, and 2528 cycles were proved impossible.
    {{true, 128, 128, 64, 128, ScoreCost::Heavy},
     {{"take_turn grad_key@1 grad_value@1 open_grad_scores@2 wait(grad_key) piece@2 open_query "
       "wait(grad_value) scores load_statistics open_sum@2 wait(piece) write_piece@2 open_grad_out "
       "grad_probabilities pass_turn wait(scores) probabilities wait(grad_probabilities) grad_scores "
       "publish_grad_scores",
       "open_query scores open_grad_out grad_probabilities load_statistics wait(scores) probabilities "
       "wait(grad_probabilities) grad_scores publish_grad_scores",
       "open_grad_scores@2 piece@2 wait(piece) release_grad_scores@2 open_sum@2 write_piece@2 grad_value@1 "
       "open_grad_scores@1 piece@1 grad_key@1 wait(grad_value) wait(piece) release_keys@1 "
       "release_grad_out@1 release_grad_scores@1 open_sum@1 write_piece@1 wait(grad_key) release_query@1"}}},
    // backward:192/128:none, proposal 4, takes 2048 cycles, and 2016 cycles were proved impossible.
    {{true, 192, 128, 64, 64, ScoreCost::None},
     {{"piece@1 open_query scores load_statistics note_step reopen_grad_scores@1 open_grad_out "
       "second_piece@1 open_sum@1 wait(piece) write_piece@1 wait(scores) probabilities grad_value "
       "wait(second_piece) publish_weights open_second_sum@1 write_second_piece@1 wait(grad_value) "
       "open_grad_scores"},
      {"open_grad_out grad_probabilities open_query piece@1 take_weights wait(grad_probabilities) "
       "grad_scores grad_key wait(piece) write_piece@1 publish_grad_scores open_grad_scores open_sum "
       "wait(grad_key)"}}},
    // backward:192/128:light, proposal 1, takes 2048 cycles, and 2016 cycles were proved impossible.
    {{true, 192, 128, 64, 64, ScoreCost::Light},
     {{"piece@2 open_query load_statistics scores note_step open_grad_out reopen_grad_scores@2 "
       "second_piece@2 open_sum@2 wait(piece) write_piece@2 wait(scores) probabilities grad_value "
       "open_second_sum@2 wait(second_piece) write_second_piece@2 publish_weights open_grad_scores@1 "
       "wait(grad_value)"},
      {"piece@1 open_grad_out grad_probabilities open_query wait(piece) write_piece@1 take_weights "
       "wait(grad_probabilities) grad_scores grad_key publish_grad_scores open_sum open_grad_scores "
       "wait(grad_key)"}}},
    // backward:192/128:heavy, proposal 1, takes 2048 cycles, and 2016 cycles were proved impossible.
    {{true, 192, 128, 64, 64, ScoreCost::Heavy},
     {{"piece@2 open_query note_step scores load_statistics reopen_grad_scores@2 second_piece@2 "
       "open_grad_out open_sum@2 wait(piece) write_piece@2 wait(scores) probabilities grad_value "
       "open_second_sum@2 wait(second_piece) write_second_piece@2 publish_weights open_grad_scores@1 "
       "wait(grad_value)"},
      {"piece@1 open_grad_out grad_probabilities open_query wait(piece) write_piece@1 take_weights "
       "wait(grad_probabilities) grad_scores grad_key publish_grad_scores open_grad_scores open_sum "
       "wait(grad_key)"}}},
    // backward:192:none, proposal 0, takes 2240 cycles, and 2208 cycles were proved impossible.
    {{true, 192, 192, 64, 64, ScoreCost::None},
     {{"open_grad_out piece@1 open_query scores load_statistics note_step open_sum@1 wait(piece) "
       "write_piece@1 reopen_grad_scores@1 second_piece@1 wait(scores) probabilities grad_value "
       "publish_weights open_second_sum@1 wait(second_piece) write_second_piece@1 open_grad_scores "
       "wait(grad_value)"},
      {"piece@1 open_grad_out grad_probabilities open_query take_weights wait(piece) "
       "wait(grad_probabilities) grad_scores grad_key write_piece@1 publish_grad_scores open_grad_scores "
       "open_sum wait(grad_key)"}}},
    // backward:192:light, proposal 0, takes 2240 cycles, and 2208 cycles were proved impossible.
    {{true, 192, 192, 64, 64, ScoreCost::Light},
     {{"open_query note_step piece@1 scores load_statistics open_sum@1 open_grad_out wait(piece) "
       "write_piece@1 reopen_grad_scores@1 second_piece@1 wait(scores) probabilities grad_value "
       "publish_weights open_second_sum@1 wait(second_piece) write_second_piece@1 open_grad_scores "
       "wait(grad_value)"},
      {"open_grad_out grad_probabilities open_query piece@1 take_weights wait(grad_probabilities) "
       "wait(piece) grad_scores grad_key publish_grad_scores write_piece@1 open_grad_scores open_sum "
       "wait(grad_key)"}}},
    // backward:192:heavy, proposal 1, takes 2240 cycles, and 2208 cycles were proved impossible.
    {{true, 192, 192, 64, 64, ScoreCost::Heavy},
     {{"reopen_grad_scores@2 second_piece@2 open_query load_statistics scores note_step open_grad_out "
       "open_second_sum@2 wait(second_piece) open_grad_scores@1 write_second_piece@2 piece@1 wait(scores) "
       "probabilities grad_value publish_weights open_sum@1 wait(piece) write_piece@1 wait(grad_value)"},
      {"open_grad_out grad_probabilities piece@1 open_query wait(grad_probabilities) take_weights "
       "grad_scores wait(piece) grad_key write_piece@1 publish_grad_scores open_grad_scores open_sum "
       "wait(grad_key)"}}},
    // backward:256:none, proposal 1, takes 2976 cycles, and 2944 cycles timed out.
    {{true, 256, 256, 64, 64, ScoreCost::None},
     {{"reopen_grad_scores@2 second_piece@2 open_query note_step load_statistics open_second_sum@2 "
       "wait(second_piece) write_second_piece@2 scores open_sum@1 wait(scores) probabilities "
       "publish_weights open_grad_scores@1 open_grad_out grad_value piece@1 wait(grad_value) wait(piece) "
       "write_piece@1"},
      {"open_grad_out grad_probabilities open_query open_sum take_weights wait(grad_probabilities) "
       "grad_scores grad_key publish_grad_scores open_grad_scores piece wait(grad_key) wait(piece) "
       "write_piece reopen_grad_scores second_piece open_second_sum wait(second_piece) write_second_piece"}}},
    // backward:256:light, proposal 19, takes 3104 cycles, and 3072 cycles timed out.
    {{true, 256, 256, 64, 64, ScoreCost::Light},
     {{"piece@1 open_sum@1 wait(piece) write_piece@1 open_query scores load_statistics note_step "
       "wait(scores) probabilities open_grad_out grad_value publish_weights reopen_grad_scores@1 "
       "second_piece@1 open_second_sum@1 wait(grad_value) wait(second_piece) write_second_piece@1 "
       "open_grad_scores"},
      {"reopen_grad_scores@2 second_piece@2 open_second_sum@2 open_grad_out wait(second_piece) "
       "write_second_piece@2 grad_probabilities open_query wait(grad_probabilities) take_weights "
       "grad_scores grad_key publish_grad_scores open_grad_scores@1 piece@1 open_sum@1 wait(grad_key) "
       "wait(piece) write_piece@1"}}},
    // backward:256:heavy, proposal 1, takes 3104 cycles, and 3072 cycles timed out.
    {{true, 256, 256, 64, 64, ScoreCost::Heavy},
     {{"open_query scores note_step open_grad_out load_statistics wait(scores) probabilities grad_value "
       "publish_weights open_second_sum@1 reopen_grad_scores@1 second_piece@1 wait(grad_value) "
       "wait(second_piece) write_second_piece@1 open_grad_scores piece open_sum wait(piece) write_piece"},
      {"open_grad_out grad_probabilities open_query open_second_sum@1 take_weights "
       "wait(grad_probabilities) grad_scores reopen_grad_scores@1 second_piece@1 grad_key "
       "publish_grad_scores wait(second_piece) open_grad_scores wait(grad_key) write_second_piece@1 piece "
       "open_sum wait(piece) write_piece"}}},
};
// clang-format on

}  // namespace stretto::cuda::attention::tables
