// The reference for kernels/attention/. It takes one row at a time, with the whole softmax at once.
#include "backend/attention.hpp"

#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "cpu/attention_mask.hpp"
#include "cpu/elements.hpp"
#include "cpu/elementwise.hpp"

namespace stretto::cpu {
namespace {

using abi::attention::BadIndex;
using abi::attention::Dropout;
using abi::attention::Interval;
using abi::attention::ModPoint;
using abi::attention::Problem;
using abi::attention::RowStatistics;
using abi::attention::Sequence;
using abi::attention::View;
using detail::view_of;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

Matrix head_of(const View& view, int batch, int head) {
  return {static_cast<char*>(view.data) + bytes_of(view.dtype, view.offset(batch, head, 0)),
          view.dtype,
          0,
          0,
          view.row_stride,
          view.column_stride};
}

/// Rows of one head in fp32.
class Rows {
 public:
  Rows(int count, int width) : count_(count), width_(width), values_(static_cast<size_t>(count) * width) {}

  Rows(const Tensor& tensor, int batch, int head, int first, int count)
      : Rows(count, static_cast<int>(tensor.sizes[3])) {
    const Matrix matrix = head_of(view_of(tensor), batch, head);
    for (int row = 0; row < count; ++row) load_row(matrix, first + row, 0, width_, (*this)[row].data());
  }

  void store(const std::optional<Tensor>& tensor, int batch, int head, int first) {
    if (!tensor) return;
    const Matrix matrix = head_of(view_of(*tensor), batch, head);
    for (int row = 0; row < count_; ++row)
      store_row(matrix, first + row, 0, width_, (*this)[row].data(), Store::Overwrite);
  }

  std::span<float> operator[](int row) {
    return std::span(values_).subspan(static_cast<size_t>(row) * width_, width_);
  }

 private:
  int count_;
  int width_;
  std::vector<float> values_;
};

/// The independent sums let the compiler use vector instructions.
float dot(std::span<const float> x, std::span<const float> y) {
  constexpr size_t kSums = 8;
  std::array<float, kSums> sums = {};
  size_t i = 0;
  for (; i + kSums <= x.size(); i += kSums) {
    for (size_t lane = 0; lane < kSums; ++lane) sums[lane] += x[i + lane] * y[i + lane];
  }
  for (; i < x.size(); ++i) sums[i % kSums] += x[i] * y[i];
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

void add_multiple(std::span<float> sum, float factor, std::span<const float> x) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * x[i];
}

std::vector<Sequence> sequences_of(const Attention& call, const Problem& problem,
                                   abi::attention::BoundaryFault* fault) {
  std::vector<Sequence> sequences;
  if (!call.cu_seqlens) {
    for (int batch = 0; batch < problem.batch; ++batch) sequences.push_back(problem.member(batch));
    return sequences;
  }
  const abi::attention::Packing packing = detail::packing_of(call);
  bool is_valid = true;
  for (int index = 0; index < packing.queries.count && is_valid; ++index)
    is_valid = packing.check(index, fault);
  for (int index = 0; index < problem.table_size; ++index)
    sequences.push_back(packing.sequence(problem.band, index, is_valid));
  return sequences;
}

float sink_of(const Attention& call, int head) {
  if (!call.sinks) return -kInfinity;
  return SingleElements::load(call.sinks->data, call.sinks->dtype, head * call.sinks->strides[0]);
}

/// A call's `score_mod` and `mask_mod`.
struct Mods {
  /// See plan_mod for `trained`. `fault` may be null.
  Mods(const Attention& call, const Problem& problem, std::optional<unsigned> trained, BadIndex* fault)
      : fault(fault) {
    if (call.score_mod) score.emplace(detail::plan_mod(*call.score_mod, problem, trained));
    if (call.mask_mod) mask.emplace(*call.mask_mod, call.block_mask, problem, fault);
  }

  std::optional<ModEvaluator> score;
  std::optional<RowMask> mask;
  BadIndex* fault;
};

/// The logits of one query, over the keys in its band.
struct ScoredRow {
  ScoredRow(const Attention& call, const Problem& problem, Mods& mods, const Sequence& sequence, int head,
            int row, std::span<const float> query, Rows& all_keys)
      : keys(sequence.keys_of(row, 1)),
        visible(keys.size(), true),
        logits(keys.size()),
        slopes(keys.size(), 1.0F),
        kept(keys.size(), 1.0F) {
    if (keys.size() == 0) return;
    const ModPoint first{sequence.batch, head,
                         problem.band.first_position(sequence.queries, sequence.keys) + row, keys.first};
    if (mods.mask) visible = mods.mask->visible(first, keys.size());
    std::vector<float> mask(keys.size());
    const bool is_boolean = call.attn_mask && call.attn_mask->dtype == DType::Bool;
    if (call.attn_mask)
      load_row(head_of(view_of(call.attn_mask), sequence.batch, head), row, keys.first, keys.size(),
               mask.data());
    for (int i = 0; i < keys.size(); ++i) {
      if (is_boolean && mask[i] == 0) visible[i] = false;
      if (!visible[i]) continue;
      logits[i] = dot(query, all_keys[keys.first + i]) * problem.scale;
      if (!call.softcap) continue;
      const float capped = std::tanh(logits[i] / problem.softcap);
      slopes[i] = 1 - capped * capped;
      logits[i] = capped * problem.softcap;
    }
    if (mods.score) modify(*mods.score, first, mods.fault);
    for (int i = 0; i < keys.size(); ++i) {
      logits[i] = visible[i] ? logits[i] + (is_boolean ? 0 : mask[i]) : -kInfinity;
      visible[i] = logits[i] != -kInfinity;
    }
    if (call.dropout_p == 0) return;
    const Dropout& dropout = problem.dropout;
    const unsigned hash =
        Dropout::row_hash(dropout.head_hash(sequence.batch, head), sequence.query_start + row);
    for (int i = 0; i < keys.size(); ++i)
      kept[i] = dropout.keeps(hash, keys.first + i) ? dropout.rescale : 0.0F;
  }

  void modify(ModEvaluator& mod, const ModPoint& first, BadIndex* fault) {
    scores = logits;
    std::ranges::copy(mod.run(first, keys.size(), scores), logits.begin());
    for (int i = 0; i < keys.size() && fault != nullptr && fault->source == BadIndex::None; ++i) {
      const std::optional<BadIndex> bad = mod.bad_index(i);
      if (!visible[i] || !bad) continue;
      *fault = *bad;
      fault->source = BadIndex::ScoreMod;
    }
  }

  [[nodiscard]] float largest() const {
    return std::accumulate(logits.begin(), logits.end(), -kInfinity, larger);
  }

  /// On the CPU the statistics are always the largest logit and a natural logarithm.
  [[nodiscard]] RowStatistics statistics(float sink) const {
    const float maximum = larger(largest(), sink);
    if (maximum == -kInfinity) return {0.0F, kInfinity};
    double sum = std::exp(sink - maximum);
    for (const float logit : logits) sum += std::exp(logit - maximum);
    return {maximum, static_cast<float>(std::log(sum))};
  }

  Interval keys;
  std::vector<bool> visible;
  std::vector<float> scores;  // What `score_mod` was given.
  std::vector<float> logits;
  std::vector<float> slopes;  // Of the soft cap.
  std::vector<float> kept;    // Dropout's factors.
};

float probability(float logit, RowStatistics row) { return std::exp(logit - row.offset - row.log_sum); }

void store_dense(const std::vector<double>& values, const Tensor& tensor) {
  const abi::attention::ModTable table = detail::table_of(tensor);
  for (int64_t entry = 0; entry < std::ssize(values); ++entry)
    SingleElements::store(table.data, tensor.dtype, table.offset_of(entry),
                          static_cast<float>(values[entry]));
}

class Backward {
 public:
  explicit Backward(const detail::AttentionBackwardParams& params)
      : params_(params),
        call_(params.call),
        problem_(detail::problem_of(call_)),
        mods_(call_, problem_, params.trained_tables(), nullptr),
        grad_sinks_(problem_.heads) {
    for (const std::optional<Tensor>& table : params.gradients.tables)
      grad_tables_.emplace_back(table ? table->elements() : 0);
    if (!params.gradients.attn_mask) return;
    const auto& sizes = call_.attn_mask->sizes;
    grad_mask_.resize(sizes[0] * sizes[1], Rows(problem_.queries, problem_.keys));
  }

  void run() {
    for (const Sequence& sequence : sequences_of(call_, problem_, nullptr)) {
      for (int kv_head = 0; kv_head < problem_.kv_heads; ++kv_head) run_kv_head(sequence, kv_head);
    }
    if (const std::optional<Tensor>& sinks = params_.gradients.sinks) {
      for (int head = 0; head < problem_.heads; ++head)
        SingleElements::store(sinks->data, sinks->dtype, head * sinks->strides[0],
                              static_cast<float>(grad_sinks_[head]));
    }
    for (int index = 0; index < std::ssize(grad_mask_); ++index) {
      const auto heads = static_cast<int>(call_.attn_mask->sizes[1]);
      grad_mask_[index].store(params_.gradients.attn_mask, index / heads, index % heads, 0);
    }
    for (size_t table = 0; table < grad_tables_.size(); ++table) {
      if (const std::optional<Tensor>& gradient = params_.gradients.tables[table])
        store_dense(grad_tables_[table], *gradient);
    }
  }

 private:
  struct KvHead {
    Rows keys;
    Rows values;
    Rows grad_keys;
    Rows grad_values;
  };

  void run_kv_head(const Sequence& sequence, int kv_head) {
    KvHead kv{{call_.key, sequence.batch, kv_head, sequence.key_start, sequence.keys},
              {call_.value, sequence.batch, kv_head, sequence.key_start, sequence.keys},
              {sequence.keys, problem_.head_size},
              {sequence.keys, problem_.value_size}};
    for (int head = kv_head * problem_.group; head < (kv_head + 1) * problem_.group; ++head) {
      for (int row = 0; row < sequence.queries; ++row) run_row(sequence, head, row, kv);
    }
    kv.grad_keys.store(params_.gradients.key, sequence.batch, kv_head, sequence.key_start);
    kv.grad_values.store(params_.gradients.value, sequence.batch, kv_head, sequence.key_start);
  }

  void run_row(const Sequence& sequence, int head, int row, KvHead& kv) {
    const int token = sequence.query_start + row;
    const abi::Index index = problem_.row_index(sequence.batch, head, token);
    const RowStatistics statistics =
        static_cast<const RowStatistics*>(params_.outputs.statistics.data)[index];
    Rows query(call_.query, sequence.batch, head, token, 1);
    Rows out(params_.outputs.out, sequence.batch, head, token, 1);
    Rows grad_out(params_.grad_out, sequence.batch, head, token, 1);
    Rows grad_query(1, problem_.head_size);
    if (statistics.log_sum != kInfinity) {
      float delta = dot(out[0], grad_out[0]);
      if (const View& lse = params_.grad_lse; lse.data != nullptr)
        delta -= SingleElements::load(lse.data, lse.dtype, lse.offset(sequence.batch, head, token));
      grad_sinks_[head] -= probability(sink_of(call_, head), statistics) * delta;
      const ScoredRow scored(call_, problem_, mods_, sequence, head, row, query[0], kv.keys);
      std::vector<float> grad_logits(scored.keys.size());
      for (int i = 0; i < scored.keys.size(); ++i) {
        if (!scored.visible[i]) continue;
        const int key = scored.keys.first + i;
        const float weight = probability(scored.logits[i], statistics);
        grad_logits[i] = weight * (scored.kept[i] * dot(grad_out[0], kv.values[key]) - delta);
        add_multiple(kv.grad_values[key], weight * scored.kept[i], grad_out[0]);
        if (!grad_mask_.empty()) grad_mask_of(sequence.batch, head)[row][key] += grad_logits[i];
      }
      const std::span<const float> grad_scores =
          mods_.score && !grad_logits.empty()
              ? mods_.score->run_backward(grad_logits, scored.visible, grad_tables_)
              : grad_logits;
      for (int i = 0; i < scored.keys.size(); ++i) {
        if (!scored.visible[i]) continue;
        const float grad_dot = grad_scores[i] * scored.slopes[i] * problem_.scale;
        add_multiple(kv.grad_keys[scored.keys.first + i], grad_dot, query[0]);
        add_multiple(grad_query[0], grad_dot, kv.keys[scored.keys.first + i]);
      }
    }
    grad_query.store(params_.gradients.query, sequence.batch, head, token);
  }

  Rows& grad_mask_of(int batch, int head) {
    const auto& sizes = call_.attn_mask->sizes;
    return grad_mask_[batch % sizes[0] * sizes[1] + head % sizes[1]];
  }

  const detail::AttentionBackwardParams& params_;
  const Attention& call_;
  Problem problem_;
  Mods mods_;
  std::vector<double> grad_sinks_;
  std::vector<std::vector<double>> grad_tables_;
  std::vector<Rows> grad_mask_;
};

void forward_row(const detail::AttentionForwardParams& params, const Problem& problem, Mods& mods,
                 const Sequence& sequence, int head, int row, Rows& keys, Rows& values) {
  const int token = sequence.query_start + row;
  Rows query(params.call.query, sequence.batch, head, token, 1);
  const ScoredRow scored(params.call, problem, mods, sequence, head, row, query[0], keys);
  const RowStatistics statistics = scored.statistics(sink_of(params.call, head));
  Rows out(1, problem.value_size);
  for (int i = 0; i < scored.keys.size(); ++i) {
    if (!scored.visible[i]) continue;
    add_multiple(out[0], probability(scored.logits[i], statistics) * scored.kept[i],
                 values[scored.keys.first + i]);
  }
  out.store(params.outputs.out, sequence.batch, head, token);
  const abi::Index index = problem.row_index(sequence.batch, head, token);
  static_cast<RowStatistics*>(params.outputs.statistics.data)[index] = statistics;
  static_cast<float*>(params.outputs.lse.data)[index] =
      statistics.log_sum == kInfinity ? -kInfinity : statistics.offset + statistics.log_sum;
  if (const std::optional<Tensor>& maxima = params.outputs.max_scores)
    static_cast<float*>(maxima->data)[index] = scored.largest();
}

}  // namespace

void launch(Host /*host*/, const detail::AttentionForwardParams& params) {
  const Problem problem = detail::problem_of(params.call);
  Mods mods(params.call, problem, std::nullopt, params.bad_index);
  for (const Sequence& sequence : sequences_of(params.call, problem, params.fault)) {
    for (int kv_head = 0; kv_head < problem.kv_heads; ++kv_head) {
      Rows keys(params.call.key, sequence.batch, kv_head, sequence.key_start, sequence.keys);
      Rows values(params.call.value, sequence.batch, kv_head, sequence.key_start, sequence.keys);
      for (int head = kv_head * problem.group; head < (kv_head + 1) * problem.group; ++head) {
        for (int row = 0; row < sequence.queries; ++row)
          forward_row(params, problem, mods, sequence, head, row, keys, values);
      }
    }
  }
}

void launch(Host /*host*/, const detail::AttentionBackwardParams& params) { Backward(params).run(); }

}  // namespace stretto::cpu
