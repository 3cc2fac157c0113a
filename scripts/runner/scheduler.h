// Picks each step's tokens, and shares out the blocks.
#pragma once

#include <algorithm>
#include <deque>
#include <numeric>

#include "input.h"

namespace runner {

inline int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
inline int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

// The tokens of one sequence that a step computes.
struct Span {
  Sequence* seq;
  int64_t start, end;
  bool is_sampled;  // or else more of the prompt follows
};
using Step = std::vector<Span>;

// First come, first served. When blocks run out, the youngest sequence gives its own up and starts
// again later. Steps run in order, so a block is free once no later step needs it.
class Scheduler {
 public:
  Scheduler(std::vector<Sequence>& seqs, const Options& options, int64_t block_size)
      : options_(options),
        block_size_(block_size),
        free_blocks_(options.num_blocks),
        free_states_(options.max_num_seqs) {
    std::iota(free_states_.rbegin(), free_states_.rend(), 0);
    std::iota(free_blocks_.rbegin(), free_blocks_.rend(), 0);
    for (Sequence& seq : seqs) waiting_.push_back(&seq);
  }

  Step schedule() {
    Step step;
    int64_t budget = options_.max_num_batched_tokens;
    while (budget && int64_t(step.size()) < options_.max_num_seqs) {
      if (step.size() == running_.size()) {
        if (waiting_.empty() || !grow(*waiting_.front())) break;
        running_.push_back(waiting_.front());
        waiting_.pop_front();
        running_.back()->state = free_states_.back();
        free_states_.pop_back();
      }
      Sequence& seq = *running_[step.size()];
      if (!grow(seq)) {
        waiting_.push_front(running_.back());
        release(*running_.back());
        continue;
      }
      const int64_t end = std::min(seq.length(), seq.num_computed + budget);
      step.push_back({&seq, seq.num_computed, end, end == seq.length()});
      budget -= end - seq.num_computed;
      seq.num_computed = end;
    }
    return step;
  }

  void release(Sequence& seq) {
    free_blocks_.insert(free_blocks_.end(), seq.blocks.rbegin(), seq.blocks.rend());
    seq.blocks = {};
    seq.num_computed = 0;
    if (seq.state >= 0) free_states_.push_back(seq.state);
    seq.state = -1;
    running_.erase(std::remove(running_.begin(), running_.end(), &seq), running_.end());
  }

  // After an end token, which can arrive when the sequence has just been preempted.
  void drop(Sequence& seq) {
    release(seq);
    const auto last = waiting_.begin() + std::min<int64_t>(waiting_.size(), options_.max_num_seqs);
    waiting_.erase(std::remove(waiting_.begin(), last, &seq), last);
  }

 private:
  // Gives `seq` blocks for all of its tokens, if that many are free.
  bool grow(Sequence& seq) {
    const size_t needed = ceil_div(seq.length(), block_size_);
    if (needed > seq.blocks.size() + free_blocks_.size()) return false;
    for (; seq.blocks.size() < needed; free_blocks_.pop_back()) {
      seq.blocks.push_back(free_blocks_.back());
    }
    return true;
  }

  const Options options_;
  const int64_t block_size_;
  std::vector<int32_t> free_blocks_, free_states_;
  std::deque<Sequence*> waiting_;
  std::vector<Sequence*> running_;  // oldest first
};

}  // namespace runner
