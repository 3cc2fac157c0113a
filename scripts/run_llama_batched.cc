// Greedy continuous batching over a paged pool, with no Python. `make native` builds it.
//
// Tokens are picked on the device and stay there, so step N + 1 is launched before step N is read.
// That takes the library's private sampler, whose inputs its metadata lists by name.
#include <mlc_paged.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <numeric>

#include "runner/executor.h"

namespace {

using namespace runner;

// The widths of the rows that the widest layer makes. Older libraries have only one kind of layer.
int64_t activations_per_token(const Model& model) {
  const auto engine = field<ffi::json::Object>(model.metadata(), "engine");
  if (engine.count("activations_per_token")) return field<int64_t>(engine, "activations_per_token");
  auto config = [&](const char* name) { return field<int64_t>(model.metadata(), name); };
  const int64_t heads = (config("num_heads") + config("num_kv_heads")) * config("head_dim");
  return config("hidden_size") + heads + config("intermediate_size");
}

// Fills in the defaults, and shrinks the limits to what these prompts can use.
// Gives the most blocks that one sequence needs.
int64_t fit_options(Options& options, const Model& model, const std::vector<Sequence>& seqs) {
  const bool on_gpu = model.device().device_type == kDLCUDA;
  auto config = [&](const char* name) { return field<int64_t>(model.metadata(), name); };
  const int64_t block_size = config("block_size");
  // The last token is never an input, so it needs no slot.
  auto blocks_for = [&](const Sequence& seq) { return ceil_div(seq.max_length - 1, block_size); };
  std::vector<int64_t> needs(seqs.size());
  std::transform(seqs.begin(), seqs.end(), needs.begin(), blocks_for);
  std::sort(needs.rbegin(), needs.rend());
  int64_t &rows = options.max_num_seqs, &tokens = options.max_num_batched_tokens;
  rows = std::min<int64_t>(rows, seqs.size());
  const double state_bytes = 4.0 * model.state_elements();
  if (state_bytes) {  // the states take at most a quarter of what is free
    const int64_t affordable = mlc_paged::detail::free_bytes(model.device()) / 4 / state_bytes;
    rows = std::clamp<int64_t>(affordable, 1, rows);
  }
  const int64_t useful = std::accumulate(needs.begin(), needs.begin() + rows, int64_t(0));
  tokens = std::min(tokens ? tokens : on_gpu ? 8192 : 512, useful * block_size);

  // An upper estimate. Pooled buffers come in powers of two, which costs up to 4 times the largest.
  const double working = 24.0 * tokens * activations_per_token(model) +
                         rows * (20.0 * config("vocab_size") + state_bytes) +
                         (on_gpu ? 1 << 29 : 0);
  mlc_paged::detail::require_memory(model.device(), working, "A step",
                                    "Lower --max_num_batched_tokens or --max_num_seqs.");
  if (!options.num_blocks) {
    const double free = mlc_paged::detail::free_bytes(model.device()) - working;
    const int64_t affordable = (on_gpu ? 0.9 : 0.25) * free / config("block_bytes");
    options.num_blocks = std::min({useful, affordable, (int64_t(1) << 31) / block_size});
  }
  for (const Sequence& seq : seqs) {
    if (blocks_for(seq) > options.num_blocks) {
      fail("Line ", seq.line, ": the prompt and its output need ", blocks_for(seq), " blocks, and ",
           "the cache has ", options.num_blocks, ". Lower --max_tokens, or raise --num_blocks.");
    }
  }
  return needs.front();
}

void print_output(const Sequence& seq) {
  for (int64_t i = seq.prompt_length; i < seq.length(); ++i) {
    std::printf("%d%c", seq.tokens[i], i + 1 < seq.length() ? ' ' : '\n');
  }
  if (std::fflush(stdout)) fail("Cannot write the output: ", std::strerror(errno), ".");
}

void generate(Options options) {
  const Artifact artifact(options.artifact);
  std::vector<Sequence> seqs = read_prompts(artifact, options.max_tokens);
  const Model model(artifact);
  const int64_t max_blocks = fit_options(options, model, seqs);
  Executor executor(artifact, model, options, max_blocks);
  Scheduler scheduler(seqs, options, field<int64_t>(model.metadata(), "block_size"));
  const std::vector<int32_t> ends =
      options.ignore_eos ? std::vector<int32_t>() : model.eos_token_ids();
  const auto started = std::chrono::steady_clock::now();

  auto launch = [&](const Step& step) {
    executor.launch(step);
    for (size_t row = 0; row < step.size(); ++row) {
      Sequence& seq = *step[row].seq;
      if (step[row].is_sampled) seq.tokens.push_back(-1 - int32_t(row));
      if (seq.length() == seq.max_length) scheduler.release(seq);
    }
  };
  auto commit = [&](const Step& step) {
    const std::vector<int32_t> tokens = executor.fetch(step.size());
    int64_t num_tokens = 0;
    for (size_t row = 0; row < step.size(); ++row) {
      const auto& [seq, start, end, is_sampled] = step[row];
      num_tokens += end - start;
      if (!is_sampled || seq->is_finished) continue;
      if (tokens[row] < 0) {
        fail("Line ", seq->line, ": the logits are not finite. The weights are damaged, or need ",
             "the range of --quantization q0bf16.");
      }
      seq->tokens[end] = tokens[row];
      if (end + 1 == seq->max_length || std::count(ends.begin(), ends.end(), tokens[row])) {
        seq->is_finished = true;
        seq->tokens.resize(end + 1);
        scheduler.drop(*seq);
      }
    }
    if (options.log_steps) {
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
      std::fprintf(stderr, "seqs %zu tokens %ld seconds %.6f\n", step.size(), num_tokens,
                   elapsed.count());
    }
  };

  Step in_flight;
  for (size_t num_printed = 0; num_printed < seqs.size();) {
    Step next = scheduler.schedule();
    if (!next.empty()) launch(next);
    if (!in_flight.empty()) commit(in_flight);
    in_flight = std::move(next);
    while (num_printed < seqs.size() && seqs[num_printed].is_finished) {
      print_output(seqs[num_printed++]);
    }
  }
  if (!in_flight.empty()) commit(in_flight);  // launched before an end token was seen
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const Options options = parse_options({argv + 1, argv + argc});
    if (options.help) {
      std::cout << kUsage;
    } else {
      generate(options);
    }
    return 0;
  } catch (const ffi::Error& error) {
    std::cerr << "error: " << error.message() << "\n";
  } catch (const std::bad_alloc&) {
    std::cerr << "error: Memory ran out. Lower --num_blocks, or give fewer prompts at a time.\n";
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
  }
  return 1;
}
