// Runs an mlc-paged artifact from C++17, with TVM's runtime libraries alone.
//
//   c++ -std=c++17 -O2 main.cc $(mlc-paged cxxflags)
//
// docs/native.md is the manual, and docs/library.md defines the arguments of the forward functions.
// Everything in mlc_paged::detail is private and can change.
#pragma once

#include "mlc_paged/artifact.h"

namespace mlc_paged {

using Tensor = tvm::ffi::Tensor;

// What a model with recurrent layers takes besides its cache.
struct States {
  Tensor values;  // from allocate_states
  Tensor reads;   // [B]: the slot that each sequence starts from, or -1
  Tensor writes;  // [T]: the slot for the state after each token, or -1
};

// An artifact, loaded on the CPU or the first GPU. Use it from one thread at a time.
//
// Indices are int32 tensors on the model's device. Their shapes are checked, and their values are
// trusted. On CUDA a call only launches its kernels, on TVM's current stream.
class Model {
 public:
  // Throws Error if the artifact is damaged, or is built for another machine or TVM version.
  explicit Model(const std::filesystem::path& artifact) : Model(detail::Artifact(artifact)) {}
  explicit Model(detail::Artifact artifact)
      : artifact_(std::move(artifact)), weights_(artifact_.load_weights()) {}

  DLDevice device() const { return artifact_.device; }
  // What get_metadata gives, parsed.
  const tvm::ffi::json::Object& metadata() const { return artifact_.metadata; }
  const std::vector<int32_t>& eos_token_ids() const { return artifact_.manifest.eos_token_ids; }
  // In the order of the metadata.
  const tvm::ffi::Array<Tensor>& weights() const { return weights_; }

  // Indices on the device: a vector, or a matrix with this many columns.
  Tensor upload(const std::vector<int32_t>& values, int64_t columns = 0) const {
    const int64_t count = values.size();
    if (!count || columns < 0 || (columns && count % columns)) {
      detail::fail("Cannot upload ", count, " indices with columns=", columns,
                   ". Give one or more whole rows.");
    }
    const auto shape = columns ? tvm::ffi::Shape{count / columns, columns} : tvm::ffi::Shape{count};
    const Tensor tensor = detail::empty(shape, {kDLInt, 32, 1}, device());
    void* host = const_cast<int32_t*>(values.data());
    detail::runtime("TVMTensorCopyFromBytes", tensor, host, 4 * count);
    return tensor;
  }

  // Logits on the host, row after row. Waits for the call that makes them.
  std::vector<float> download(const Tensor& logits) const {
    if (artifact_.on_gpu()) detail::cuda("cudaDeviceSynchronize");
    std::vector<float> values(logits.numel());
    void* host = values.data();
    detail::runtime("TVMTensorCopyToBytes", logits, host, 4 * values.size());
    return values;
  }

  // Opaque. Its memory is freed with the last copy of the handle.
  Tensor allocate_kv_cache(int64_t num_blocks) const {
    const int64_t most = (int64_t(1) << 31) / detail::field<int64_t>(metadata(), "block_size");
    if (num_blocks < 1 || num_blocks > most) {
      detail::fail("num_blocks must be from 1 to ", most, ", not ", num_blocks, ".");
    }
    detail::require_memory(device(), num_blocks * detail::field<double>(metadata(), "block_bytes"),
                           std::to_string(num_blocks) + " blocks", "Ask for fewer.");
    return run("allocate_kv_cache", num_blocks).cast<Tensor>();
  }

  // The floats in a sequence's state, or 0 if the model has no recurrent layers.
  int64_t state_elements() const {
    return metadata().count("state_elements") ? detail::field<int64_t>(metadata(), "state_elements")
                                              : 0;
  }

  // Opaque. A slot must be written before it is read.
  Tensor allocate_states(int64_t num_states) const {
    if (!state_elements()) detail::fail("This model has no recurrent layers.");
    if (num_states < 1) detail::fail("num_states must be at least 1, not ", num_states, ".");
    detail::require_memory(device(), 4.0 * num_states * state_elements(),
                           std::to_string(num_states) + " states", "Ask for fewer.");
    return detail::empty({num_states, state_elements()}, {kDLFloat, 32, 1}, device());
  }

  // Copies each (source, destination) of `pairs` [P, 2] in every layer, in order.
  void copy_blocks(const Tensor& kv_cache, const Tensor& pairs) const {
    run("copy_blocks", kv_cache, pairs);
  }

  // For the forward calls that follow, if the model has recurrent layers.
  void set_states(States states) { states_ = std::move(states); }

  // Logits [B, V] of each sequence's last token.
  Tensor prefill(const Tensor& input_ids, const Tensor& positions, const Tensor& seq_lens,
                 const Tensor& kv_cache, const Tensor& slot_mapping, const Tensor& block_tables,
                 const Tensor& query_lens) const {
    return forward("prefill", input_ids, positions, seq_lens, kv_cache, slot_mapping, block_tables,
                   query_lens);
  }

  // Logits [T, V] of every token.
  Tensor evaluate_multi_query(const Tensor& input_ids, const Tensor& positions,
                              const Tensor& seq_lens, const Tensor& kv_cache,
                              const Tensor& slot_mapping, const Tensor& block_tables,
                              const Tensor& query_lens) const {
    return forward("evaluate_multi_query", input_ids, positions, seq_lens, kv_cache, slot_mapping,
                   block_tables, query_lens);
  }

  // Logits [B, V] of one new token a sequence.
  Tensor decode(const Tensor& input_ids, const Tensor& positions, const Tensor& seq_lens,
                const Tensor& kv_cache, const Tensor& slot_mapping,
                const Tensor& block_tables) const {
    return forward("decode", input_ids, positions, seq_lens, kv_cache, slot_mapping, block_tables);
  }

  // Logits [B, Q, V] of Q new tokens a sequence.
  Tensor decode_multi_query(const Tensor& input_ids, const Tensor& positions,
                            const Tensor& seq_lens, const Tensor& kv_cache,
                            const Tensor& slot_mapping, const Tensor& block_tables) const {
    const auto most = detail::field<int64_t>(metadata(), "max_decode_queries");
    if (input_ids.ndim() != 2 || input_ids.size(1) > most) {
      detail::fail("input_ids must have shape [B, Q], with Q from 1 to ", most, ".");
    }
    return forward("decode_multi_query", input_ids, positions, seq_lens, kv_cache, slot_mapping,
                   block_tables);
  }

 private:
  template <typename... Args>
  tvm::ffi::Any run(const char* name, const Args&... args) const {
    if (!artifact_.on_gpu()) detail::use_all_cores();
    try {
      return artifact_.function(name)(args...);
    } catch (const tvm::ffi::Error& error) {
      detail::fail(name, " failed: ", error.message());
    }
  }

  template <typename... Args>
  Tensor forward(const char* name, const Args&... args) const {
    if (!state_elements()) return run(name, args..., weights_).template cast<Tensor>();
    if (!states_.values.defined()) detail::fail("This model needs set_states before ", name, ".");
    return run(name, args..., states_.values, states_.reads, states_.writes, weights_)
        .template cast<Tensor>();
  }

  detail::Artifact artifact_;
  tvm::ffi::Array<Tensor> weights_;
  States states_;
};

}  // namespace mlc_paged
