// Greedy continuous batching over a paged pool, with no Python. `make native` builds it.
//
// Tokens are picked on the device and stay there, so step N + 1 is launched before step N is read.
// That takes the library's private sampler, and so an artifact of the same release.
#include <mlc_paged.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <deque>
#include <iostream>
#include <numeric>

namespace {

namespace ffi = tvm::ffi;
using mlc_paged::Model;
using mlc_paged::Tensor;
using mlc_paged::detail::Artifact;
using mlc_paged::detail::cuda;
using mlc_paged::detail::fail;
using mlc_paged::detail::field;

constexpr char kUsage[] = R"(usage: run_llama_batched ARTIFACT [OPTIONS] < PROMPTS

Reads one prompt a line, as token ids with spaces between them. Prints the ids that greedy decoding
gives each, a line for each prompt, in the same order.

  --max_tokens N              The most tokens to generate for a prompt. By default 16.
  --max_num_seqs N            The most sequences in one step. By default 256.
  --max_num_batched_tokens N  The most tokens in one step: by default 8192 on a GPU, 512 on the CPU.
  --num_blocks N              The size of the cache. By default what the prompts need, if it is free.
  --ignore_eos                Go on after an end token.
  --log_steps                 Print each step's sequences, tokens and end time on stderr.
)";

int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

// Input ------------------------------------------------------------------------------------------

struct Options {
  std::string artifact;
  int64_t max_tokens = 16, max_num_seqs = 256, max_num_batched_tokens = 0, num_blocks = 0;
  bool ignore_eos = false, log_steps = false, help = false;
};

// The whole number that `word` spells, or -1.
int64_t parse_number(const std::string& word) {
  int64_t number = -1;
  const char* end = word.data() + word.size();
  return std::from_chars(word.data(), end, number).ptr == end ? number : -1;
}

Options parse_options(std::deque<std::string> words) {
  Options options;
  const std::map<std::string, bool*> switches = {{"--ignore-eos", &options.ignore_eos},
                                                 {"--log-steps", &options.log_steps},
                                                 {"--help", &options.help},
                                                 {"-h", &options.help}};
  const std::map<std::string, std::pair<int64_t*, int64_t>> numbers = {
      // and their largest values
      {"--max-tokens", {&options.max_tokens, INT32_MAX}},
      {"--max-num-seqs", {&options.max_num_seqs, 1 << 14}},
      {"--max-num-batched-tokens", {&options.max_num_batched_tokens, 1 << 23}},
      {"--num-blocks", {&options.num_blocks, 1 << 23}}};
  for (; !words.empty(); words.pop_front()) {
    const std::string word = words.front(), typed = word.substr(0, word.find('='));
    std::string flag = typed;
    std::replace(flag.begin(), flag.end(), '_', '-');
    if (numbers.count(flag)) {
      if (word == typed && words.size() == 1) fail(typed, " needs a number after it.");
      if (word == typed) words.pop_front();
      const std::string value = word == typed ? words.front() : word.substr(typed.size() + 1);
      const auto [number, most] = numbers.at(flag);
      *number = parse_number(value);
      if (*number < 1 || *number > most) {
        fail(typed, " must be an integer from 1 to ", most, ", not '", value, "'.");
      }
    } else if (switches.count(flag) && word == typed) {
      *switches.at(flag) = true;
    } else if (options.artifact.empty() && word[0] != '-') {
      options.artifact = word;
    } else {
      fail("Unknown argument '", word, "'. See --help.");
    }
  }
  if (options.artifact.empty() && !options.help) fail("Name an artifact's folder. See --help.");
  return options;
}

struct Sequence {
  size_t line;
  // The prompt, then the output. While its step is in flight, the last is a name: -1 - its row.
  std::vector<int32_t> tokens = {};
  int64_t prompt_length = 0, max_length = 0, num_computed = 0;
  std::vector<int32_t> blocks = {};
  bool is_finished = false;

  int64_t length() const { return tokens.size(); }
};

// Goes a byte at a time, so that endless or binary input is refused at its first fault.
std::vector<Sequence> read_prompts(const Artifact& artifact, int64_t max_tokens) {
  constexpr size_t kMaxWord = 20;
  const auto vocab_size = field<int64_t>(artifact.metadata, "vocab_size");
  const auto max_seq_len = field<int64_t>(artifact.metadata, "max_seq_len");
  std::vector<Sequence> seqs;
  std::string word;
  size_t line = 1;
  for (int byte = 0, previous = 0; byte != EOF; previous = byte) {
    byte = getchar_unlocked();
    if (byte != EOF && !std::isspace(byte)) {
      word = mlc_paged::detail::without_bom(word + char(byte));
      if (word.size() <= kMaxWord) continue;
    }
    if (!word.empty()) {
      const int64_t id = word.size() > kMaxWord ? -1 : parse_number(word);
      if (id < 0 || id >= vocab_size) {
        std::replace_if(word.begin(), word.end(), [](uint8_t c) { return !std::isprint(c); }, '?');
        fail("Line ", line, ": '", word, "' is not a token id. Give ASCII integers from 0 to ",
             vocab_size - 1, ", with spaces between them.");
      }
      if (seqs.size() + 1 < line) {
        fail("Line ", seqs.size() + 1, " is empty. Give it a token, or remove it.");
      }
      if (seqs.size() < line) seqs.push_back({line});
      Sequence& seq = seqs.back();
      seq.tokens.push_back(id);
      seq.max_length = std::min(++seq.prompt_length + max_tokens, max_seq_len);
      if (seq.prompt_length >= max_seq_len) {
        fail("Line ", line, ": a prompt and its output can have ", max_seq_len, " tokens. Shorten ",
             "the prompt, or build with a larger --max_seq_len if the model allows.");
      }
      word.clear();
    }
    line += byte == '\r' || (byte == '\n' && previous != '\r');
  }
  if (std::ferror(stdin)) fail("Cannot read the prompts: ", std::strerror(errno), ".");
  if (seqs.empty()) fail("There are no prompts on stdin. Give a line of token ids for each.");
  return seqs;
}

// A model's vocabulary can be padded past its tokenizer's. Those ids are never picked.
int64_t count_allowed_tokens(const Artifact& artifact) {
  const auto vocab_size = field<int64_t>(artifact.metadata, "vocab_size");
  for (const auto& file : artifact.tokenizer_files) {
    if (file.first.filename() != "tokenizer.json") continue;
    return mlc_paged::detail::reading(file.first, [&] {
      const ffi::Any tokenizer = mlc_paged::detail::read_json(file.first);
      const ffi::Any vocab = field(field(tokenizer, "model"), "vocab");
      int64_t size = 0;
      if (const auto pieces = vocab.as<ffi::json::Array>()) {
        size = pieces->size();
      } else {
        for (const auto& entry : vocab.cast<ffi::json::Object>()) {
          size = std::max(size, entry.second.cast<int64_t>() + 1);
        }
      }
      for (const ffi::Any& added : field<ffi::json::Array>(tokenizer, "added_tokens")) {
        size = std::max(size, field<int64_t>(added, "id") + 1);
      }
      return std::min(size, vocab_size);
    });
  }
  return vocab_size;
}

// Scheduling -------------------------------------------------------------------------------------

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
      : options_(options), block_size_(block_size), free_blocks_(options.num_blocks) {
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
  std::vector<int32_t> free_blocks_;
  std::deque<Sequence*> waiting_;
  std::vector<Sequence*> running_;  // oldest first
};

// The device -------------------------------------------------------------------------------------

// Runs steps. On CUDA a decode step is one copy in, one graph and one copy out.
class Executor {
 public:
  Executor(const Artifact& artifact, const Model& model, const Options& options, int64_t max_blocks)
      : model_(model),
        on_gpu_(artifact.on_gpu()),
        block_size_(field<int64_t>(model.metadata(), "block_size")),
        num_allowed_(count_allowed_tokens(artifact)),
        resolve_tokens_(artifact.function("_resolve_tokens")),
        sample_(artifact.function("_sample")),
        cache_(model.allocate_kv_cache(options.num_blocks)) {
    const ffi::Any engine = field(model.metadata(), "engine");
    const auto names = field<ffi::Array<ffi::String>>(engine, "sample_fields");
    num_fields_ = names.size();
    for (const char* name : {"logit_row", "cell", "out", "given", "num_logprobs"}) {
      const int64_t place = std::find(names.begin(), names.end(), name) - names.begin();
      if (place == num_fields_) {
        fail(artifact.folder.string(), " is from another release. ", artifact.recompile());
      }
      fields_.push_back(place);
    }
    const int64_t rows = padded_rows(options.max_num_seqs);
    const int64_t tokens = std::max(rows, options.max_num_batched_tokens);
    const int64_t words = layout(rows, tokens, padded_width(max_blocks)).back();
    const int64_t width = round_up(field<int64_t>(model.metadata(), "vocab_size"),
                                   field<int64_t>(engine, "row_alignment"));
    using mlc_paged::detail::empty;
    constexpr DLDataType kInt{kDLInt, 32, 1}, kFloat{kDLFloat, 32, 1};
    const DLDevice device = model.device(), host{on_gpu_ ? kDLCUDAHost : kDLCPU, 0};
    inputs_ = empty({words}, kInt, device);
    results_ = empty({kResultWords * rows}, kInt, device);
    board_ = model.upload(std::vector<int32_t>(rows));
    scratch_ = empty({rows, width}, kFloat, device);
    for (Transfer& transfer : transfers_) {
      transfer = {empty({words}, kInt, host), empty({kResultWords * rows}, kInt, host)};
      if (on_gpu_) cuda("cudaEventCreate", &transfer.done);
    }
    if (on_gpu_) {
      cuda("cudaStreamCreate",
           &stream_);  // it waits for the default stream, which clears the cache
      mlc_paged::detail::runtime("TVMSetStream", int(kDLCUDA), 0, stream_);
    }
  }

  void launch(const Step& step) {
    int64_t rows = step.size(), tokens = 0, width = 0;
    for (const Span& span : step) {
      tokens += span.end - span.start;
      width = std::max<int64_t>(width, span.seq->blocks.size());
    }
    const bool is_decode = tokens == rows;
    if (is_decode) rows = tokens = padded_rows(rows);
    width = padded_width(width);
    const Transfer& transfer = transfers_[num_launched_++ % 2];
    const Layout starts = layout(rows, tokens, width);
    pack(step, rows, tokens, width, static_cast<int32_t*>(transfer.inputs.data_ptr()));
    copy(inputs_, transfer.inputs, starts.back());

    auto work = [&] {
      auto part = [&](Part which, int64_t size) {
        return inputs_.as_strided(ffi::Shape{size}, ffi::Shape{1}, starts[which]);
      };
      const Tensor ids = part(kIds, tokens), positions = part(kPositions, tokens),
                   seq_lens = part(kSeqLens, rows), slots = part(kSlots, tokens),
                   tables = inputs_.as_strided(ffi::Shape{rows, width}, ffi::Shape{width, 1},
                                               starts[kTables]);
      resolve_tokens_(board_, ids);
      const Tensor logits = is_decode
                                ? model_.decode(ids, positions, seq_lens, cache_, slots, tables)
                                : model_.prefill(ids, positions, seq_lens, cache_, slots, tables,
                                                 part(kQueryLens, rows));
      sample_(logits, inputs_, rows, num_allowed_, board_, scratch_, results_);
    };
    if (!on_gpu_ || !is_decode) {
      work();
    } else if (void*& graph = graphs_[{rows, width}]; graph) {
      cuda("cudaGraphLaunch", graph, stream_);
    } else {
      work();  // this also fills TVM's pool, since nothing can be allocated during capture
      graph = capture(work);
    }
    copy(transfer.results, results_, kResultWords * rows);
    if (on_gpu_) cuda("cudaEventRecord", transfer.done, stream_);
  }

  // Waits for the oldest unread step, which must be one of the last two, and gives its rows'
  // tokens.
  std::vector<int32_t> fetch(size_t rows) {
    const Transfer& transfer = transfers_[num_fetched_++ % 2];
    if (on_gpu_) cuda("cudaEventSynchronize", transfer.done);
    std::vector<int32_t> tokens(rows);
    for (size_t row = 0; row < rows; ++row) {
      tokens[row] = static_cast<int32_t*>(transfer.results.data_ptr())[kResultWords * row];
    }
    return tokens;
  }

 private:
  // A step's inputs are one int32 buffer. Its layout is where each part starts, and then the end.
  enum Part { kSamples, kIds, kPositions, kSlots, kSeqLens, kQueryLens, kTables, kNumParts };
  using Layout = std::array<int64_t, kNumParts + 1>;
  static constexpr int64_t kAlignment = 16;   // words: TVM wants tensors on 64-byte boundaries
  static constexpr int64_t kResultWords = 2;  // a token and its logit

  struct Transfer {  // on the host, and pinned for a GPU
    Tensor inputs, results;
    void* done = nullptr;
  };

  // A GPU pads steps to a few shapes, whose graphs it can replay.
  int64_t padded_rows(int64_t rows) const {
    if (!on_gpu_ || rows <= 2) return rows;
    return round_up(rows, rows <= 4 ? 4 : rows <= 256 ? 8 : 32);
  }

  int64_t padded_width(int64_t width) const {
    int64_t padded = 128;
    while (padded < width) padded *= 4;
    return on_gpu_ ? padded : width;
  }

  Layout layout(int64_t rows, int64_t tokens, int64_t width) const {
    const int64_t sizes[] = {rows * num_fields_, tokens, tokens, tokens, rows, rows, rows * width};
    Layout starts{};
    for (int i = 0; i < kNumParts; ++i) starts[i + 1] = starts[i] + round_up(sizes[i], kAlignment);
    return starts;
  }

  void pack(const Step& step, int64_t rows, int64_t tokens, int64_t width, int32_t* words) const {
    const Layout starts = layout(rows, tokens, width);
    auto part = [&](Part which) { return words + starts[which]; };
    std::fill_n(words, starts.back(), 0);
    std::fill_n(part(kSlots), tokens, -1);
    for (int64_t row = 0, token = 0; row < rows; ++row) {
      const bool is_padding = row >= int64_t(step.size());
      // In the order of `fields_`. With every other field 0, the sampler is greedy.
      const int64_t settings[] = {!is_padding && step[row].is_sampled ? row : -1, row,
                                  kResultWords * row, -1, -1};
      for (size_t i = 0; i < fields_.size(); ++i) {
        part(kSamples)[row * num_fields_ + fields_[i]] = settings[i];
      }
      if (is_padding) continue;
      const Span& span = step[row];
      const std::vector<int32_t>& blocks = span.seq->blocks;
      part(kSeqLens)[row] = span.end;
      part(kQueryLens)[row] = span.end - span.start;
      std::copy(blocks.begin(), blocks.end(), part(kTables) + row * width);
      for (int64_t position = span.start; position < span.end; ++position, ++token) {
        part(kIds)[token] = span.seq->tokens[position];
        part(kPositions)[token] = position;
        part(kSlots)[token] = blocks[position / block_size_] * block_size_ + position % block_size_;
      }
    }
  }

  void copy(const Tensor& to, const Tensor& from, size_t words) const {
    constexpr int kInferDirection = 4;  // cudaMemcpyDefault
    if (on_gpu_) {
      cuda("cudaMemcpyAsync", to.data_ptr(), from.data_ptr(), 4 * words, kInferDirection, stream_);
    } else {
      std::memcpy(to.data_ptr(), from.data_ptr(), 4 * words);
    }
  }

  // A graph keeps the addresses of TVM's pooled temporaries. Other steps may borrow them between
  // replays, since all run on one stream and none keeps any.
  template <typename Work>
  void* capture(Work work) const {
    constexpr int kThreadLocal = 1;  // cudaStreamCaptureModeThreadLocal
    void *graph = nullptr, *executable = nullptr;
    cuda("cudaStreamBeginCapture", stream_, kThreadLocal);
    try {
      work();
    } catch (...) {
      cuda("cudaStreamEndCapture", stream_, &graph);  // or no tensor could be freed
      throw;
    }
    cuda("cudaStreamEndCapture", stream_, &graph);
    cuda("cudaGraphInstantiate", &executable, graph, 0ULL);
    cuda("cudaGraphDestroy", graph);
    return executable;
  }

  const Model& model_;
  const bool on_gpu_;
  const int64_t block_size_, num_allowed_;
  const ffi::Function resolve_tokens_, sample_;
  int64_t num_fields_ = 0, num_launched_ = 0, num_fetched_ = 0;
  std::vector<int64_t> fields_;  // the places in a sampler's row of those that are not 0
  Tensor cache_, inputs_, results_, scratch_;
  Tensor board_;  // the last step's tokens, by row
  Transfer transfers_[2];
  void* stream_ = nullptr;
  std::map<std::pair<int64_t, int64_t>, void*> graphs_;  // by rows and table width
};

// Generating -------------------------------------------------------------------------------------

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
  const int64_t useful = std::accumulate(needs.begin(), needs.begin() + rows, int64_t(0));
  tokens = std::min(tokens ? tokens : on_gpu ? 8192 : 512, useful * block_size);

  // An upper estimate. Pooled buffers come in powers of two, which costs up to 4 times the largest.
  const int64_t heads = (config("num_heads") + config("num_kv_heads")) * config("head_dim");
  const double working =
      24.0 * tokens * (config("hidden_size") + heads + config("intermediate_size")) +
      20.0 * rows * config("vocab_size") + (on_gpu ? 1 << 29 : 0);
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
