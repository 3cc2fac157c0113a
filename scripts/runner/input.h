// Reads the runner's flags and prompts.
#pragma once

#include <mlc_paged.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdio>
#include <deque>

namespace runner {

using mlc_paged::detail::Artifact;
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

struct Options {
  std::string artifact;
  int64_t max_tokens = 16, max_num_seqs = 256, max_num_batched_tokens = 0, num_blocks = 0;
  bool ignore_eos = false, log_steps = false, help = false;
};

// The whole number that `word` spells, or -1.
inline int64_t parse_number(const std::string& word) {
  int64_t number = -1;
  const char* end = word.data() + word.size();
  return std::from_chars(word.data(), end, number).ptr == end ? number : -1;
}

inline Options parse_options(std::deque<std::string> words) {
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
  int32_t state = -1;  // while it runs, its slot for recurrent layers
  bool is_finished = false;

  int64_t length() const { return tokens.size(); }
};

// Goes a byte at a time, so that endless or binary input is refused at its first fault.
inline std::vector<Sequence> read_prompts(const Artifact& artifact, int64_t max_tokens) {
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

}  // namespace runner
