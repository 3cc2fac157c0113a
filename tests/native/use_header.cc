// Calls each function of the header as test_header.py calls CompiledModel's, and prints the
// results.
#include <mlc_paged.h>

#include <iostream>

int main(int, char** argv) {
  const mlc_paged::Model model(argv[1]);
  const int block = model.metadata()["block_size"].cast<int>();
  auto up = [&](std::vector<int32_t> values, int columns = 0) {
    return model.upload(values, columns);
  };
  auto print = [&](const mlc_paged::Tensor& logits) {
    for (float value : model.download(logits)) std::printf("%.9g ", value);
    std::printf("\n");
  };
  std::printf("%zu %d\n", model.weights().size(), model.eos_token_ids().at(0));

  const mlc_paged::Tensor cache = model.allocate_kv_cache(3);
  print(model.prefill(up({5, 6, 7, 8, 9}), up({0, 1, 2, 0, 1}), up({3, 2}), cache,
                      up({0, 1, 2, block, block + 1}), up({0, 1}, 1), up({3, 2})));
  model.copy_blocks(cache, up({0, 2}, 2));
  print(model.decode(up({10}), up({3}), up({4}), cache, up({2 * block + 3}), up({2}, 1)));
  print(model.decode_multi_query(up({11, 12}, 2), up({2, 3}), up({4}), cache,
                                 up({block + 2, block + 3}), up({1}, 1)));
  print(model.evaluate_multi_query(up({13, 14}), up({3, 4}), up({5}), cache, up({3, 4}), up({0}, 1),
                                   up({2})));

  auto refused = [](auto call) {
    try {
      call();
    } catch (const mlc_paged::Error& error) {
      std::cerr << error.what() << "\n";
    }
  };
  refused([&] { model.allocate_kv_cache(0); });
  refused([&] { up({1, 2, 3}, 2); });
  refused([&] { model.decode(up({1, 2}), up({0}), up({1}), cache, up({0}), up({0}, 1)); });
}
