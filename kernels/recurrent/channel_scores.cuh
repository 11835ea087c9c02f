// The prepare kernel's products when each key channel has its own decay, as in Kimi Delta Attention.
//
// E then lies inside the sums over channels, and exp(-G) would overflow. So each warp takes a block of 16
// tokens, and decays them only from or to a frame nearby, which is a value of G. Frames are even integers, so
// moving an operand to another one multiplies it by powers of two and rounds nothing.
//
// A block that decays mildly has one frame, in its middle. Any other reads from its start and writes to its
// end, which leaves out its own scores. For those its tokens are paired in spans of 1, 2, 4 and 8, and
// between two such spans E is split at the last token of the earlier one. Then no factor is large, whatever
// the gates.
#pragma once

#include "kernels/recurrent/decay_gate.cuh"
#include "kernels/recurrent/products.cuh"
#include "kernels/recurrent/transfers.cuh"

namespace stretto::device::recurrent {

template <Decays kDecays>
class ChannelScores {
 public:
  STRETTO_DEVICE explicit ChannelScores(ChannelPrepareStorage& shared)
      : shared_(shared), warp_(uniform_warp_index()) {}

  /// Each lane sums the log decays of four channels over the warp's tokens.
  STRETTO_DEVICE void sum_decays(const PrepareParams& params, const Chunk& chunk, int head) {
    using Raw = cute::conditional_t<kDecays == Decays::Given, uint4, uint2>;
    constexpr int kElementBytes = sizeof(Raw) / kChannels;
    const abi::View& view = params.gates.log_decay;
    const int channel = kChannels * lane_index();
    const bool exists = channel < params.problem.key_size;
    const int tokens = exists ? chunk.tokens() - kBlock * warp_ : 0;
    const char* next =
        static_cast<const char*>(view.data) +
        (view.offset(chunk.span.batch, chunk.first + kBlock * warp_, head) + channel) * kElementBytes;
    Raw raw[kBlock];
#pragma unroll
    for (int token = 0; token < kBlock; ++token, next += view.head_stride * kElementBytes)
      raw[token] = load_if(token < tokens, reinterpret_cast<const Raw*>(next));
    ChannelGate<kDecays> gates[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i)
      gates[i] = {params.gate, head * params.problem.key_size + channel + i, exists};
    Four sums = {};
#pragma unroll
    for (int token = 0; token < kBlock; ++token) {
      const Four x = Four::unpacked(raw[token]);
      exponents_[token] = sums = Four::of([&](int i) {
        return fmaf(PreciseMath::maximum(gates[i].log_decay(x[i]), kMinLogDecay),
                    token < tokens ? kLog2E : 0.0F, sums[i]);
      });
    }
    reinterpret_cast<Four*>(shared_.totals[warp_])[lane_index()] = sums;
    __syncthreads();
  }

  /// Finds Q Kᵀ and K Kᵀ below the diagonal, both with E, and the sums of `PrepareStorage`. It also stores
  /// the mainloop's decays, and its decayed queries and keys.
  STRETTO_DEVICE void multiply(Triangle& scores, Triangle& key_scores, const Records& records,
                               abi::Index record) {
    const Frames frames = find_frames(records.channel_decays[record]);
    write_own_products();
    BlockScores own = {};
    if (!frames.is_mild) {
      add_spans<1>(own);
      add_spans<2>(own);
      add_spans<4>(own);
      add_spans<8>(own);
    }
    decay_rows(frames, records.decayed_keys[record]);
    __syncthreads();
    if (frames.is_mild) add_block(own, warp_);
    scores.own.assign([&](int pair) { return own[0][pair]; });
    key_scores.own.assign([&](int pair) { return own[1][pair]; });
#pragma unroll
    for (int block = 0; block < kPanelBlocks - 1; ++block) {
      BlockScores sums = {};
      if (block < warp_) add_block(sums, block);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores.earlier.set(4 * block + i, sums[0][i]);
        key_scores.earlier.set(4 * block + i, sums[1][i]);
      }
    }
  }

 private:
  static constexpr int kChannels = kKeySize / abi::kWarpLanes;
  static constexpr int kSides = 2;  // The queries and the keys.
  using BlockScores = float2[kSides][4];

  /// A value for each of a lane's channels.
  struct alignas(16) Four {
    float at[kChannels];

    template <class Function>
    static STRETTO_DEVICE Four of(Function function) {
      return {{function(0), function(1), function(2), function(3)}};
    }
    static STRETTO_DEVICE Four unpacked(uint4 words) {
      return {{__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z),
               __uint_as_float(words.w)}};
    }
    static STRETTO_DEVICE Four unpacked(uint2 words) {
      const float2 first = unpack<kBFloat16>(words.x);
      const float2 second = unpack<kBFloat16>(words.y);
      return {{first.x, first.y, second.x, second.y}};
    }
    STRETTO_DEVICE float operator[](int i) const { return at[i]; }
    STRETTO_DEVICE Four operator*(const Four& other) const {
      return of([&](int i) { return at[i] * other[i]; });
    }
    STRETTO_DEVICE Four operator-(const Four& other) const {
      return of([&](int i) { return at[i] - other[i]; });
    }
    STRETTO_DEVICE Four powers() const {
      return of([&](int i) { return power_of_two(at[i]); });
    }
    STRETTO_DEVICE uint2 packed() const {
      return {pack<kBFloat16>(at[0], at[1]), pack<kBFloat16>(at[2], at[3])};
    }
  };

  struct Frames {
    bool is_mild;
    Four read;  // These two count from the block's start.
    Four write;
    uint2 from_start;  // The decay up to the frame for reading.
    Four to_end;       // The decay from the frame for writing on.
  };

  STRETTO_DEVICE Panel* queries() const { return shared_.common.operands; }
  STRETTO_DEVICE Panel* keys() const { return shared_.common.operands + kKeyPanels; }

  STRETTO_DEVICE Panel* written_keys() const { return shared_.common.workspace; }

  /// The lane's channels of one of the warp's tokens, in a tile in either memory.
  STRETTO_DEVICE uint2& own_part(void* tile, int token) const {
    const int first =
        lane_index() / 16 * kPanelBytes + kBlock * warp_ * abi::kSwizzleBytes + lane_index() % 16 * 8;
    return *reinterpret_cast<uint2*>(static_cast<char*>(tile) + (first ^ token % 8 * 16) +
                                     token * abi::kSwizzleBytes);
  }

  /// It also writes the factors that bring each block's keys into the warp's frame for reading.
  STRETTO_DEVICE Frames find_frames(ChannelDecays& decays) const {
    Frames frames;
    Four start = {};
    Four read;
    Four writes[kPanelBlocks];
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      const Four total = reinterpret_cast<const Four*>(shared_.totals[block])[lane_index()];
      const bool is_mild = __all_sync(kAllLanes, is_mild_decay(total[0]) && is_mild_decay(total[1]) &&
                                                     is_mild_decay(total[2]) && is_mild_decay(total[3]));
      const auto frame_at = [&](float share) {
        return Four::of([&](int i) { return 2 * rintf((start[i] + share * total[i]) / 2); });
      };
      writes[block] = frame_at(is_mild ? 0.5F : 1.0F);
      if (block == warp_) {
        read = is_mild ? writes[block] : frame_at(0);
        frames = {is_mild, read - start, writes[block] - start, read.powers().packed(), writes[block]};
      }
      start = Four::of([&](int i) { return start[i] + total[i]; });
    }
    frames.to_end = (start - frames.to_end).powers();
    if (warp_ == 0)
      reinterpret_cast<Four*>(decays.at)[lane_index()] = Four::of([&](int i) { return exp2f(start[i]); });
#pragma unroll
    for (int block = 0; block < kPanelBlocks; ++block) {
      reinterpret_cast<uint2*>(shared_.moves[warp_][block])[lane_index()] =
          Four::of([&](int i) { return power_of_two((read[i] - writes[block][i]) / 2); }).packed();
    }
    return frames;
  }

  /// One instruction multiplies eight queries and eight keys by eight of either.
  static STRETTO_DEVICE void add_halves(float2 (&sums)[kSides], const Block& queries, const Block& keys,
                                        int half, const Block& right, int right_half) {
    add_warp_product<kBFloat16>(sums[0], sums[1],
                                {queries.at[half], keys.at[half], queries.at[half + 2], keys.at[half + 2]},
                                right.at[right_half], right.at[right_half + 2]);
  }

  /// Each token's products with itself.
  STRETTO_DEVICE void write_own_products() const {
    float2 products[3][4] = {};  // Q Qᵀ, K Kᵀ and Q Kᵀ.
#pragma unroll
    for (int column = 0; column < kKeySize / kBlock; ++column) {
      const Block q = Block::load(queries(), warp_, column);
      const Block k = Block::load(keys(), warp_, column);
      add_block_product(products[0], q, q);
      add_block_product(products[1], k, k);
      add_block_product(products[2], q, k);
    }
    const auto own = [](float2 pair) { return select(diagonal_distance() == 0, pair.x, pair.y); };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (holds_diagonal())
        shared_.common.write_sums(row_of(half), own(products[0][3 * half]), own(products[1][3 * half]),
                                  own(products[2][3 * half]));
    }
  }

  /// The scores between spans of `kSize` of the warp's tokens. The larger sizes must come later.
  template <int kSize>
  STRETTO_DEVICE void add_spans(BlockScores& own) const {
    Panel* decayed_queries = written_keys() + kKeyPanels;
    Panel* decayed_keys = written_keys();
#pragma unroll
    for (int token = 0; token < kBlock; ++token) {
      const int split = token / (2 * kSize) * 2 * kSize + kSize - 1;
      const Four decays = (exponents_[max(token, split)] - exponents_[min(token, split)]).powers();
      own_part(decayed_keys, token) = (Four::unpacked(own_part(keys(), token)) * decays).packed();
      if (token > split)
        own_part(decayed_queries, token) = (Four::unpacked(own_part(queries(), token)) * decays).packed();
    }
    __syncwarp();
    float2 sums[2][kSides] = {};
#pragma unroll 2
    for (int column = 0; column < kKeySize / kBlock; ++column) {
      const Block q = Block::load(decayed_queries, warp_, column);
      const Block k = Block::load(decayed_keys, warp_, column);
      if constexpr (kSize < 8) add_halves(sums[0], q, k, 0, k, 0);
      add_halves(sums[1], q, k, 1, k, kSize < 8 ? 1 : 0);
    }
    __syncwarp();
    // Two tokens first share a span of twice the size that their highest differing bit gives.
    const bool is_theirs = kSize == 1 || (Fragment::lane_row() ^ Fragment::lane_column()) >= kSize;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if constexpr (kSize < 8) {
        own[side][0] = select(is_theirs, sums[0][side], own[side][0]);
        own[side][3] = select(is_theirs, sums[1][side], own[side][3]);
      } else {
        own[side][1] = sums[1][side];
      }
    }
  }

  /// Brings the warp's queries and keys into its frames, and stores them as the mainloop needs them.
  STRETTO_DEVICE void decay_rows(const Frames& frames, DecayedKeys& record) const {
    const auto from_start = [&](uint2 rows) {
      return uint2{times_in_bfloat16(rows.x, frames.from_start.x),
                   times_in_bfloat16(rows.y, frames.from_start.y)};
    };
    __syncwarp();
#pragma unroll
    for (int token = 0; token < kBlock; ++token) {
      const Four key = Four::unpacked(own_part(keys(), token));
      const Four read = (exponents_[token] - frames.read).powers();
      const Four written = key * (frames.write - exponents_[token]).powers();
      const uint2 query_row = (Four::unpacked(own_part(queries(), token)) * read).packed();
      const uint2 key_row = (key * read).packed();
      own_part(queries(), token) = query_row;
      own_part(keys(), token) = key_row;
      own_part(written_keys(), token) = written.packed();
      __stwb(&own_part(&record.queries, token), from_start(query_row));
      __stwb(&own_part(&record.keys, token), from_start(key_row));
      __stwb(&own_part(&record.written_keys, token), (written * frames.to_end).packed());
    }
  }

  /// Adds the warp's queries and keys, times the keys of a block.
  STRETTO_DEVICE void add_block(BlockScores& sums, int block) const {
#pragma unroll 4
    for (int column = 0; column < kKeySize / kBlock; ++column) {
      Block written = Block::load(written_keys(), block, column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned move = shared_.moves[warp_][block][(column * kBlock + column_of(i)) / 2];
        written.at[i] = times_in_bfloat16(times_in_bfloat16(written.at[i], move), move);
      }
      add_block_product(sums[0], Block::load(queries(), warp_, column), written);
      add_block_product(sums[1], Block::load(keys(), warp_, column), written);
    }
  }

  ChannelPrepareStorage& shared_;
  int warp_;
  Four exponents_[kBlock];  // G, counted from the block's start.
};

}  // namespace stretto::device::recurrent
